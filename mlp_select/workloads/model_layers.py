"""The linear layers of a language model on one rank, as vLLM and SGLang build them.

Both fuse the query, key and value projections into one GEMM, and the gate and up projections
into another. Tensor parallelism splits the outputs of those, and the inputs of the layer after.
"""

import numbers
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlp_select.errors import InputError, option, quote
from mlp_select.gemm.sizes import INT32_MAX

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


def layers_of(model: Model) -> list[LinearLayer]:
    """Return the layers that run as ordinary GEMMs. Routed experts do not."""
    layers = [*_attention(model), *_feed_forward(model)]
    padded = -(-model.number("vocab_size") // _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    words = model.split(padded, "the padded vocab_size")
    return [*layers, LinearLayer(HEAD, words, model.number("hidden_size"), 1)]
