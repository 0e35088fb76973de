"""Working out the GEMMs of a served model from its Hugging Face `config.json`.

The linear layers are those of one rank, as vLLM and SGLang build them.
"""

import json
import numbers
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mlp_select import limits
from mlp_select.data.notes import ReadLog
from mlp_select.errors import InputError, option, quote, within
from mlp_select.files.text import read_text
from mlp_select.problems import epilogue
from mlp_select.problems.elements import element_type, type_label
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import INT32_MAX
from mlp_select.rocm.call import Call
from mlp_select.workloads.quantization import (
    UNQUANTIZED,
    Module,
    Quantization,
    Scheme,
    part,
    quantization_of,
)
from mlp_select.workloads.serving import has_own_kernel, padded_weights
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
    module: str  # Its name within a decoder layer, as a checkpoint has it.
    places: Sequence[int]  # The numbers of the decoder layers that have it.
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
    quantization: Quantization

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

    @property
    def every_layer(self) -> range:
        """The numbers of the decoder layers."""
        depth = self.number("num_hidden_layers", None if self.family else 1)
        limits.check(depth, limits.MODEL_LAYERS, "layers")
        return range(depth)

    def split(self, total: int, name: str) -> int:
        """Return one rank's part of `total`."""
        if total % self.tp:
            raise InputError(f"{option('tp', self.tp)} does not divide {name}, which is {total}")
        return total // self.tp


def _attention(model: Model) -> Iterator[LinearLayer]:
    hidden, places = model.number("hidden_size"), model.every_layer
    all_heads = model.number("num_attention_heads")
    width = model.number("head_dim", hidden // all_heads)
    heads = model.split(all_heads, "num_attention_heads")
    all_shared = model.number("num_key_value_heads", all_heads)
    # With fewer key-value heads than ranks, each rank holds a copy of one.
    shared = 1 if model.tp % all_shared == 0 else model.split(all_shared, "num_key_value_heads")
    has_bias = bool(model.config.get("attention_bias", model.family == "gptoss"))
    qkv_bias = bool(model.config.get("qkv_bias", has_bias or model.family.startswith("qwen2")))
    outputs = (heads + 2 * shared) * width
    yield LinearLayer("qkv", outputs, hidden, "self_attn.qkv_proj", places, qkv_bias)
    # The ranks' outputs are summed, so only the first rank adds the bias. Most run without it.
    output_bias = has_bias and model.tp == 1 and not model.family.startswith("qwen")
    yield LinearLayer("output", hidden, heads * width, "self_attn.o_proj", places, output_bias)


def _mlp_module(model: Model) -> str:
    return {"llama4": "feed_forward", "mixtral": "block_sparse_moe"}.get(model.family, "mlp")


def _mlp(
    model: Model, field: str, places: Sequence[int], *, is_shared: bool = False
) -> Iterator[LinearLayer]:
    if places:
        hidden, width = model.number("hidden_size"), model.split(model.number(field), field)
        bias, prefix = bool(model.config.get("mlp_bias")), "shared_" * is_shared
        module = _mlp_module(model) + ".shared_expert" * is_shared
        yield LinearLayer(
            f"{prefix}gate_up", 2 * width, hidden, f"{module}.gate_up_proj", places, bias
        )
        bias = bias and model.tp == 1
        yield LinearLayer(f"{prefix}down", hidden, width, f"{module}.down_proj", places, bias)


def _layers_with_experts(model: Model) -> list[int]:
    dense = model.config.get("mlp_only_layers") or []
    if not isinstance(dense, list) or any(type(x) is not int for x in dense):
        raise InputError(f"`mlp_only_layers` must be a list of layer numbers, found {quote(dense)}")
    field = "interleave_moe_layer_step" if model.family == "llama4" else "decoder_sparse_step"
    step, first = model.number(field, 1), model.number("first_k_dense_replace", 0, least=0)
    return [i for i in model.every_layer[first:] if (i + 1) % step == 0 and i not in dense]


def _feed_forward(model: Model) -> Iterator[LinearLayer]:
    """Yield the dense MLPs, and the shared experts, which every token passes through."""
    sparse = _layers_with_experts(model) if model.has_experts else []
    dense = sorted(set(model.every_layer) - set(sparse))
    if model.family == "llama4":
        yield from _mlp(model, "intermediate_size_mlp", dense)
        yield from _mlp(model, "intermediate_size", sparse, is_shared=True)
    else:
        yield from _mlp(model, "intermediate_size", dense)
        if model.number("shared_expert_intermediate_size", 0, least=0):
            yield from _mlp(model, "shared_expert_intermediate_size", sparse, is_shared=True)


def linear_layers(model: Model) -> list[LinearLayer]:
    """Return the layers that run as ordinary GEMMs. Routed experts do not."""
    layers = [*_attention(model), *_feed_forward(model)]
    padded = -(-model.number("vocab_size") // _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    words = model.split(padded, "the padded vocab_size")
    return [*layers, LinearLayer(HEAD, words, model.number("hidden_size"), "lm_head", [0])]


# A vision model has its language part under one of the last two names, by the version of its file.
_ROOTS = ("model.layers", "language_model.model.layers", "model.language_model.layers")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_EXPERT_PARTS = ("", ".0.gate_proj", ".0.w1", ".gate_up_proj")  # Each stands for all the experts.


def _scheme(model: Model, module: str, place: int) -> Scheme:
    """Return how a module of one decoder layer is quantised. A server fuses some from several."""
    if module == "lm_head":
        return model.quantization(Module([module, f"language_model.{module}"], "head"))
    names = [f"{root}.{place}.{module}" for root in _ROOTS]
    if module.endswith(".experts"):
        return model.quantization(Module([x + y for x in names for y in _EXPERT_PARTS], "experts"))
    last = module.rpartition(".")[2]
    parts = ([name.removesuffix(last) + x for name in names] for x in _FUSED.get(last, [last]))
    scheme, *others = {model.quantization(Module([*names, *own], "linear")) for own in parts}
    if others:
        raise InputError(f"the parts of {names[0]} are quantised differently, which vLLM refuses")
    return scheme


def _schemes(model: Model, module: str, places: Sequence[int]) -> Counter[Scheme]:
    """Count the decoder layers in which a module has each scheme."""
    return Counter(_scheme(model, module, place) for place in places)


_TEXT_PARTS = ("text_config", "llm_config", "language_config")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
# The multimodal Gemma 3 configs omit the fields that have the defaults of Transformers' class.
_GEMMA3_DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_GEMMA3_DEFAULTS |= {"vocab_size": 262_208}
_MODELOPT_FILE = "hf_quant_config.json"  # vLLM reads it if the config states no quantisation.
_UNREAD_FILES = ("quantize_config.json", "quant_config.json")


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


def _quantization(config: Mapping[str, Any], text: Mapping[str, Any], folder: Path) -> Quantization:
    """Read the model's quantisation from the first place in which vLLM would find it."""
    for own in (config, text):
        for field in ("quantization_config", "compression_config"):
            if own.get(field):
                with within(field):
                    return quantization_of(own[field])
        if own is config and (folder / _MODELOPT_FILE).exists():
            with within(_MODELOPT_FILE):
                return quantization_of(_load(folder / _MODELOPT_FILE))
    if unread := [name for name in _UNREAD_FILES if (folder / name).exists()]:
        raise InputError(
            f"{unread[0]} beside it says that the model is quantised, but that file is not read; "
            "copy its content into the config as `quantization_config`, with its `quant_method`"
        )
    return quantization_of(None)


def _language_model(path: Path, tp: int, *, any_family: bool = False) -> Model:
    """Return the language part, with what it leaves out taken from the config around it."""
    config = _load(path)
    text = next(filter(None, (part(config, name) for name in _TEXT_PARTS)), {})
    try:
        family = family_of(text if text.get("model_type") or text.get("architectures") else config)
    except InputError:
        if not any_family:
            raise
        family = ""
    defaults = _GEMMA3_DEFAULTS if text and family == "gemma3" else {}
    stated = {name: value for name, value in text.items() if value is not None}
    quantization = _quantization(config, text, path.parent)
    return Model({**defaults, **config, **stated}, family, tp, quantization)


def model_name(path: Path) -> str:
    """Return what a report calls the model of a config."""
    config = _load(path)
    listed = config.get("architectures")
    architecture = listed[0] if isinstance(listed, list) and listed else config.get("model_type")
    return f"{config.get('_name_or_path') or path.absolute().parent.name} ({architecture})"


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


def _problem(scheme: Scheme, element: str, *, bias: bool) -> Problem | None:
    """Return a layer's problem type, or None if hipBLASLt does not run it. `x @ w.T` is TN.

    PyTorch gives hipBLASLt the FP8 layers with a scale for each tensor or for each row. It takes
    rows only on both sides, and into bf16. Otherwise vLLM asks for an unscaled product in fp32,
    and applies the scales and the bias itself.
    """
    scales = {scheme.weight_scale, scheme.activation_scale}
    if scheme == UNQUANTIZED:
        inputs, scaling = element, ""
    elif not scheme.is_fp8 or "block" in scales:
        return None
    elif scales == {"tensor"}:
        inputs, scaling = "fp8", "scaled"
    elif scales == {"row"} and element != "fp16":
        inputs, scaling = "fp8", "scaled-vector"
    else:
        inputs, scaling, element, bias = "fp8", "scaled", "fp32", False
    words = epilogue.label(["bias" if bias else "", scaling])
    return Problem("TN", type_label(inputs, inputs, element), epilogue=words)


def _expert_size(model: Model) -> tuple[str, int]:
    field = (
        "moe_intermediate_size"
        if model.config.get("moe_intermediate_size")
        else "intermediate_size"
    )
    return field, model.number(field)


def _routed_work(model: Model) -> float:
    """Return the multiply-adds of the routed experts for one token, on one rank."""
    chosen = model.number("num_experts_per_tok", model.number("experts_per_token", 1))
    each = 3 * model.number("hidden_size") * _expert_size(model)[1] / model.tp
    return len(_layers_with_experts(model)) * chosen * each


_FP8_PADDING = 256  # vLLM adds this to a row of FP8 weights whose length is a multiple of twice it.


def model_calls(path: Path, tp: int, tokens: Sequence[int] | None, log: ReadLog) -> list[Call]:
    """Return the calls of one step at each token count, on one of `tp` ranks."""
    model, calls = _language_model(path, tp), []
    element, step_tokens = _element(model, log), tokens or (*DECODE_TOKENS, *PREFILL_TOKENS)
    elsewhere: dict[Scheme, list[str]] = defaultdict(list)
    own_work, other_work = 0.0, _routed_work(model) * sum(step_tokens) if model.has_experts else 0.0
    for layer in linear_layers(model):
        # The head sees one token of each sequence, so a prefill step does not make it larger.
        counts = tokens or (DECODE_TOKENS if layer.name == HEAD else step_tokens)
        for scheme, number in _schemes(model, layer.module, layer.places).items():
            work = layer.outputs * layer.inputs * number * sum(counts)
            if (problem := _problem(scheme, element, bias=layer.bias)) is None:
                elsewhere[scheme].append(layer.name)
                other_work += work
                continue
            own_work += work
            is_padded = scheme.is_padded and layer.inputs % (2 * _FP8_PADDING) == 0
            for count in counts:
                size = (layer.outputs, count, 1, layer.inputs)
                arguments = padded_weights(size, _FP8_PADDING) if is_padded else {}
                calls.append(Call(problem, size, number, arguments, 0, layer.name, number))
    _add_notes(model, calls, elsewhere, own_work / (own_work + other_work), log)
    return calls


def _add_notes(
    model: Model,
    calls: Sequence[Call],
    elsewhere: Mapping[Scheme, Sequence[str]],
    share: float,
    log: ReadLog,
) -> None:
    """Say what the calls leave out. They have this `share` of the layers' multiply-adds."""
    others = [
        f"{', '.join(names)}, since hipBLASLt does not run {scheme}"
        for scheme, names in elsewhere.items()
    ]
    if model.has_experts:
        others.append("the routed experts, which Triton or aiter runs, and their routers")
    if not calls:
        raise InputError(f"none of the model's layers is left to tune: {'; '.join(others)}")
    if share < 0.5:
        detail = (
            f"most of this model's work does not go through hipBLASLt. The GEMMs that do are "
            f"{max(share, 0.001):.1%} of its layers' multiply-adds, and every share and gain is of "
            "those alone"
        )
        log.add("mostly_elsewhere", detail=detail)
    if part(model.config, "vision_config") or part(model.config, "audio_config"):
        others.append("the vision or audio encoder")
    left_out = "; ".join(["attention itself, which has its own kernels", *others])
    log.add("left_out", detail=f"left out: {left_out}")
    if fp8 := dict.fromkeys(x.layer for x in calls if x.problem.types.startswith("fp8")):
        detail = f"the model is quantised, so {', '.join(fp8)} are FP8, scaled as vLLM does it; a "
        log.add("quantized", detail=detail + "log of the running server is exact for any server")
    if counts := sorted({x.size[1] for x in calls if has_own_kernel(x.problem, x.size, Device())}):
        detail = f"vLLM runs some layers with kernels of its own at {', '.join(map(str, counts))} "
        log.add("own_kernels", detail=detail + "tokens, so tune and check count no gain there")


class Experts(NamedTuple):
    """A model's routed experts, on one rank."""

    number: int
    intermediate: int
    hidden: int  # It is 0 if the config does not state it.
    is_split: bool  # There are several ranks.
    schemes: Sequence[Scheme]  # There are several if the decoder layers differ.


def routed_experts(path: Path, tp: int) -> Experts:
    """Return the experts of a model of any family."""
    model = _language_model(path, tp, any_family=True)
    if not (counts := [name for name in _EXPERT_COUNTS if model.config.get(name)]):
        raise InputError(f"the model has no experts: found none of {', '.join(_EXPERT_COUNTS)}")
    field, size = _expert_size(model)
    places = _layers_with_experts(model) or model.every_layer
    schemes = list(_schemes(model, f"{_mlp_module(model)}.experts", places))
    hidden = model.number("hidden_size", 0, least=0)
    return Experts(model.number(counts[0]), model.split(size, field), hidden, tp > 1, schemes)
