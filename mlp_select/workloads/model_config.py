"""Working out the GEMMs of a served model from its Hugging Face `config.json`.

The linear layers are those of one rank, as vLLM and SGLang build them.
"""

import json
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mlp_select import limits
from mlp_select.data.notes import ReadLog
from mlp_select.errors import InputError, option, quote
from mlp_select.files.text import read_text
from mlp_select.problems import epilogue
from mlp_select.problems.elements import element_type, type_label
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import INT32_MAX
from mlp_select.rocm.call import Call
from mlp_select.workloads.tokens import DECODE_TOKENS, PREFILL_TOKENS

HEAD = "head"

_DENSE = ("llama", "mistral", "ministral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3")
_WITH_EXPERTS = ("mixtral", "qwen2moe", "qwen3moe", "llama4", "gptoss")
_KNOWN = "Llama, Mistral, Mixtral, Qwen 2 and 3, Gemma 1 to 3, and GPT-OSS"
# The language part of these vision models is that of another family.
_SAME_AS = {"qwen2vl": "qwen2", "qwen25vl": "qwen2", "qwen3vl": "qwen3", "qwen3vlmoe": "qwen3moe"}
_SAME_AS |= {"ministral3": "ministral"}
_ENDING = re.compile(r"(For[A-Z]\w*|Model|_text)$")  # As in LlamaForCausalLM and gemma3_text.
_VOCABULARY_PADDING = 64  # vLLM pads the vocabulary to a multiple of this before it splits it.


class LinearLayer(NamedTuple):
    """One GEMM of a model's step, on one rank."""

    name: str
    outputs: int  # The GEMM's M.
    inputs: int  # The GEMM's K.
    calls: int  # How often one step calls it.
    bias: bool = False


def family_of(config: Mapping[str, Any]) -> str:
    """Return the family that the config's `architectures` and `model_type` name."""
    listed = config.get("architectures")
    stated = [*(listed[:1] if isinstance(listed, list) else [listed]), config.get("model_type")]
    names = [str(name) for name in stated if name]
    if not names:
        raise InputError("names no `architectures` or `model_type`, so it is no model's config")
    plain = (_ENDING.sub("", name).replace("_", "").lower() for name in names)
    families = [_SAME_AS.get(name, name) for name in plain]
    if not set(families) <= {*_DENSE, *_WITH_EXPERTS}:
        raise InputError(
            f"the architecture {' or '.join(map(quote, names))} is not known; those known are "
            f"{_KNOWN}. For another, pass a hipBLASLt log or a PyTorch trace of the running model"
        )
    return families[0]


@dataclass(frozen=True)
class Model:
    """The language part of a config, split over `tp` ranks."""

    config: Mapping[str, Any]
    family: str
    tp: int

    def __post_init__(self) -> None:
        if not (isinstance(self.tp, numbers.Integral) and self.tp >= 1):
            raise InputError(
                f"{option('tp')} must be a whole number from 1, found {quote(self.tp)}"
            )

    @property
    def has_experts(self) -> bool:
        return self.family in _WITH_EXPERTS

    def number(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        """Return a field that is a whole number. One that is absent or null has the default."""
        value = default if self.config.get(name) is None else self.config[name]
        if value is None:
            raise InputError(f"the config has no `{name}`")
        if type(value) is not int or not least <= value <= INT32_MAX:
            raise InputError(f"`{name}` must be a whole number from {least}, found {quote(value)}")
        return value

    def split(self, total: int, name: str) -> int:
        """Return one rank's part of `total`."""
        if total % self.tp:
            raise InputError(f"{option('tp', self.tp)} does not divide {name}, which is {total}")
        return total // self.tp


def _attention(model: Model) -> Iterator[LinearLayer]:
    hidden, depth = model.number("hidden_size"), model.number("num_hidden_layers")
    all_heads = model.number("num_attention_heads")
    width = model.number("head_dim", hidden // all_heads)
    heads = model.split(all_heads, "num_attention_heads")
    all_shared = model.number("num_key_value_heads", all_heads)
    # With fewer key-value heads than ranks, each rank holds a copy of one.
    shared = 1 if model.tp % all_shared == 0 else model.split(all_shared, "num_key_value_heads")
    has_bias = bool(model.config.get("attention_bias", model.family == "gptoss"))
    qkv_bias = bool(model.config.get("qkv_bias", has_bias or model.family.startswith("qwen2")))
    yield LinearLayer("qkv", (heads + 2 * shared) * width, hidden, depth, qkv_bias)
    # The ranks' outputs are summed, so only the first rank adds the bias. Most run without it.
    output_bias = has_bias and model.tp == 1 and not model.family.startswith("qwen")
    yield LinearLayer("output", hidden, heads * width, depth, output_bias)


def _mlp(model: Model, field: str, count: int, prefix: str = "") -> Iterator[LinearLayer]:
    if count:
        hidden, width = model.number("hidden_size"), model.split(model.number(field), field)
        bias = bool(model.config.get("mlp_bias"))
        yield LinearLayer(f"{prefix}gate_up", 2 * width, hidden, count, bias)
        yield LinearLayer(f"{prefix}down", hidden, width, count, bias and model.tp == 1)


def _listed_layers(model: Model, name: str, depth: int) -> set[int]:
    listed = model.config.get(name) or []
    if not isinstance(listed, list) or any(type(x) is not int for x in listed):
        raise InputError(f"`{name}` must be a list of layer numbers, found {quote(listed)}")
    return {x for x in listed if 0 <= x < depth}


def _feed_forward(model: Model) -> Iterator[LinearLayer]:
    """Yield the dense MLPs, and the shared experts, which every token passes through."""
    depth = model.number("num_hidden_layers")
    if not model.has_experts:
        yield from _mlp(model, "intermediate_size", depth)
    elif model.family == "llama4":
        sparse = depth // model.number("interleave_moe_layer_step", 1)
        yield from _mlp(model, "intermediate_size_mlp", depth - sparse)
        yield from _mlp(model, "intermediate_size", sparse, "shared_")
    elif model.family.startswith("qwen"):
        step = model.number("decoder_sparse_step", 1)
        listed = _listed_layers(model, "mlp_only_layers", depth)
        sparse = depth // step - sum((x + 1) % step == 0 for x in listed)
        yield from _mlp(model, "intermediate_size", depth - sparse)
        if model.number("shared_expert_intermediate_size", 0, least=0):
            yield from _mlp(model, "shared_expert_intermediate_size", sparse, "shared_")


def linear_layers(model: Model) -> list[LinearLayer]:
    """Return the layers that run as ordinary GEMMs. Routed experts do not."""
    layers = [*_attention(model), *_feed_forward(model)]
    padded = -(-model.number("vocab_size") // _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    words = model.split(padded, "the padded vocab_size")
    return [*layers, LinearLayer(HEAD, words, model.number("hidden_size"), 1)]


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
    layers, element = linear_layers(model), _element(model, log)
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
