"""Work out the GEMMs of a served model from its Hugging Face `config.json`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlp_select import limits
from mlp_select.data.notes import ReadLog
from mlp_select.errors import InputError, quote
from mlp_select.files.text import read_text
from mlp_select.gemm import epilogue
from mlp_select.gemm.elements import element_type, type_label
from mlp_select.gemm.problem import Problem
from mlp_select.hipblaslt.call import Call
from mlp_select.workloads.model_layers import HEAD, LinearLayer, Model, family_of, layers_of
from mlp_select.workloads.tokens import DECODE_TOKENS, PREFILL_TOKENS

_TEXT_PARTS = ("text_config", "llm_config", "language_config")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
# The multimodal Gemma 3 configs omit the fields that have the defaults of Transformers' class.
_GEMMA3_DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_GEMMA3_DEFAULTS |= {"vocab_size": 262_208}
# The epilogue of an FP8 GEMM, by what one scale of the weights covers.
_SCALINGS = {"tensor": "scaled", "channel": "scaled-vector"}


def _part(config: Mapping[str, Any], *path: str) -> Mapping[str, Any]:
    """Return the nested mapping at `path`, or an empty one."""
    for name in path:
        config = value if isinstance(value := config.get(name), dict) else {}
    return config


def _load(path: Path) -> Mapping[str, Any]:
    try:
        config = json.loads(read_text(path, limit=limits.CONFIG_BYTES))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"expected a model's config, found {quote(config)}")
    return config


def _language_model(config: Mapping[str, Any], tp: int) -> Model:
    """Return the language part, with what it leaves out taken from the config around it."""
    text = next(filter(None, (_part(config, name) for name in _TEXT_PARTS)), None)
    if text is None:
        return Model(config, family_of(config), tp)
    family = family_of(text if text.get("model_type") or text.get("architectures") else config)
    defaults = _GEMMA3_DEFAULTS if family == "gemma3" else {}
    stated = {name: value for name, value in text.items() if value is not None}
    return Model({**defaults, **config, **stated}, family, tp)


def _element(model: Model, log: ReadLog) -> str:
    """Return the label of the type that activations have."""
    stated = model.config.get("dtype") or model.config.get("torch_dtype")
    label = element_type(str(stated or "bf16")).label
    if label not in ("bf16", "fp16", "fp32"):
        raise InputError(f"`dtype` must be bfloat16, float16 or float32, found {quote(stated)}")
    if not stated:
        log.add("type_assumed", detail="the config has no dtype, so bfloat16 is assumed")
    elif label == "fp32":
        detail = "servers run a float32 model in 16 bits by default; if yours does, change dtype"
        log.add("type_assumed", detail=detail)
    return label


def _fp8_scaling(quantization: Mapping[str, Any]) -> str | None:
    """Return how a quantised layer is scaled, or None if hipBLASLt does not run it.

    PyTorch gives hipBLASLt the layers whose weights and activations are both FP8, with a scale
    for each tensor or each channel. Block scales and integer weights have kernels of their own.
    """
    method, granularity = quantization.get("quant_method"), None
    if method == "fp8" and not quantization.get("weight_block_size"):
        granularity = "tensor"
    elif method == "fbgemm_fp8":
        granularity = "channel"
    elif method == "quark":
        scheme = _part(quantization, "global_quant_config")
        if all("fp8" in str(_part(scheme, x).get("dtype")) for x in ("weight", "input_tensors")):
            granularity = str(scheme["weight"].get("qscheme")).removeprefix("per_")
    elif method == "compressed-tensors" and len(_part(quantization, "config_groups")) == 1:
        scheme = _part(quantization, "config_groups", *quantization["config_groups"])
        operands = [_part(scheme, name) for name in ("weights", "input_activations")]
        if all((x.get("type"), x.get("num_bits")) == ("float", 8) for x in operands):
            granularity = str(operands[0].get("strategy"))
    return _SCALINGS.get(granularity or "")


def _problem(layer: LinearLayer, element: str, scaling: str) -> Problem:
    """Return a layer's problem type. PyTorch's `x @ w.T` reaches hipBLASLt as TN."""
    inputs = "fp8" if scaling else element
    words = epilogue.label(["bias" if layer.bias else "", scaling])
    return Problem("TN", type_label(inputs, inputs, element), epilogue=words)


def model_calls(path: Path, tp: int, tokens: Sequence[int] | None, log: ReadLog) -> Iterator[Call]:
    """Yield the calls of one step at each token count, on one of `tp` ranks."""
    config = _load(path)
    model = _language_model(config, tp)
    layers, element = layers_of(model), _element(model, log)
    left_out = ["attention itself, which has its own kernels"]
    if model.has_experts:
        left_out.append("the routed experts, which Triton or aiter runs, and their routers")
    if _part(config, "vision_config") or _part(config, "audio_config"):
        left_out.append("the vision or audio encoder")
    scaling: str | None = ""
    quantization = _part(model.config, "quantization_config")
    method = quantization.get("quant_method")
    if quantization and (model.family, method) != ("gptoss", "mxfp4"):  # That is for its experts.
        scaling = _fp8_scaling(quantization)
    if scaling is None:
        layers = [layer for layer in layers if layer.name == HEAD]
        left_out.append(
            f"every layer but the head, since hipBLASLt does not run this quantization_config "
            f"({quote(method)})"
        )
    elif scaling:
        detail = "the quantization_config is taken as FP8 for every layer but the head; a log of "
        log.add("quantized", detail=detail + "the running server shows the exact scaling")
    log.add("left_out", detail=f"left out: {'; '.join(left_out)}")
    for layer in layers:
        is_head = layer.name == HEAD
        problem = _problem(layer, element, "" if is_head else scaling or "")
        # The head sees one token of each sequence, so a prefill step does not make it larger.
        for count in tokens or (DECODE_TOKENS if is_head else (*DECODE_TOKENS, *PREFILL_TOKENS)):
            size = (layer.outputs, count, 1, layer.inputs)
            yield Call(problem, size, layer.calls, layer=layer.name, per_step=layer.calls)


def expert_shape(path: Path, tp: int) -> tuple[int, int]:
    """Return a model's number of routed experts, and one expert's intermediate size on one rank."""
    config = _load(path)
    fields = next(filter(None, (_part(config, name) for name in _TEXT_PARTS)), config)
    model = Model(fields, "", tp)
    if not (counts := [name for name in _EXPERT_COUNTS if fields.get(name)]):
        raise InputError(f"the model has no experts: found none of {', '.join(_EXPERT_COUNTS)}")
    width = "moe_intermediate_size" if fields.get("moe_intermediate_size") else "intermediate_size"
    return model.number(counts[0]), model.split(model.number(width), width)
