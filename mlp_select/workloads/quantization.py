"""How each layer of a model is quantised, as vLLM 0.36 works it out on ROCm.

A checkpoint states its quantisation in one of several dialects. Each has a reader here, which gives
the `Scheme` of a module by its name. One that is not known is an error, since a wrong type would
have us tune GEMMs that the server never calls.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from mlp_select.errors import InputError, first_few, quote

Config = Mapping[str, Any]
Scale = Literal["tensor", "row", "block"]  # What one scale covers. A row is a channel or a token.


class Scheme(NamedTuple):
    """The types in which a layer multiplies. An empty one is the model's own."""

    weights: str = ""
    activations: str = ""
    weight_scale: Scale = "block"
    activation_scale: Scale = "block"
    block: tuple[int, ...] = ()  # This is the shape of a block of weights, for FP8 alone.
    is_padded: bool = False  # The server may pad the rows of the weights.

    @property
    def is_fp8(self) -> bool:
        return self.weights == self.activations == "fp8"

    def __str__(self) -> str:
        if self.is_fp8:
            return "block-scaled FP8" if self.weight_scale == "block" else "FP8"
        activations = f" and {self.activations} activations" if self.activations else ""
        return f"{self.weights or 'unquantised'} weights{activations}"


UNQUANTIZED = Scheme()


class Module(NamedTuple):
    """A module of a model, under every name by which a config can mean it."""

    names: Sequence[str]
    kind: Literal["linear", "experts", "head"]


Quantization = Callable[[Module], Scheme]


def part(config: Config, *path: str) -> Config:
    """Return the nested mapping at `path`, or an empty one."""
    for name in path:
        config = value if isinstance(value := config.get(name), dict) else {}
    return config


def _names(config: Config, *fields: str) -> list[str]:
    """Return the list of modules in the first of these fields that has one."""
    for field in fields:
        if listed := config.get(field):
            if not isinstance(listed, list) or not all(isinstance(x, str) for x in listed):
                raise InputError(f"`{field}` must be a list of names, found {quote(listed)}")
            return listed
    return []


_MOST_REPEATS = 5  # A pattern with more, or one that repeats a group, can take hours to match.


def _pattern(text: str) -> re.Pattern[str]:
    repeats = max(len(re.findall(r"[*+{]", branch)) for branch in text.split("|"))
    if repeats > _MOST_REPEATS or re.search(r"(?<!\\)\)[*+{]", text):
        raise InputError(f"the pattern {quote(text)} repeats a group, or too many parts")
    try:
        return re.compile(text)
    except re.error as error:
        raise InputError(f"the pattern {quote(text)} is not valid: {error}") from None


def _listed(entries: Sequence[str]) -> Callable[[Module], bool]:
    """Return a test of whether a module is listed by its name, or by a pattern after `re:`."""
    exact = set(entries)
    patterns = [_pattern(x.removeprefix("re:")) for x in entries if x.startswith("re:")]
    return lambda module: any(
        name in exact or any(x.match(name) for x in patterns) for name in module.names
    )


def _mentioned(entries: Sequence[str]) -> Callable[[Module], bool]:
    """Return a test of whether an entry is a part of a module's name, or fits it with wildcards."""
    wild = [x for x in entries if "*" in x or "?" in x]
    return lambda module: any(
        any(x in name for x in entries) or any(fnmatchcase(name, x) for x in wild)
        for name in module.names
    )


def _block(shape: object) -> tuple[int, ...]:
    if not (
        isinstance(shape, list) and len(shape) == 2 and all(type(x) is int and x > 0 for x in shape)
    ):
        raise InputError(f"a block of weights must be like [128, 128], found {quote(shape)}")
    return tuple(shape)


def _all_but(scheme: Scheme, is_skipped: Callable[[Module], bool]) -> Quantization:
    return lambda module: UNQUANTIZED if module.kind == "head" or is_skipped(module) else scheme


def _fp8(config: Config) -> Quantization:
    scheme = Scheme("fp8", "fp8", "tensor", "tensor", is_padded=True)
    if shape := config.get("weight_block_size"):
        scheme = Scheme("fp8", "fp8", block=_block(shape))
    of = _all_but(scheme, _listed(_names(config, "ignored_layers", "modules_to_not_convert")))
    if "mxfp4" not in (config.get("store_dtype"), config.get("expert_dtype")):
        return of
    return lambda x: Scheme("mxfp4") if x.kind == "experts" and of(x).weights else of(x)


def _fbgemm(config: Config) -> Quantization:
    is_listed = _listed(_names(config, "modules_to_not_convert"))
    return _all_but(
        Scheme("fp8", "fp8", "row", "row"), lambda x: x.kind == "experts" or is_listed(x)
    )


def _integer_weights(config: Config) -> Quantization:
    """Read AWQ's and GPTQ's dialect. GPTQ's `dynamic` skips the modules that match after `-:`."""
    scheme = Scheme(f"int{config.get('bits') or config.get('w_bit') or 4}")
    skips = [f"re:{x[2:]}" for x in part(config, "dynamic") if x.startswith("-:")]
    is_skipped, is_kept = _listed(skips), _mentioned(_names(config, "modules_to_not_convert"))
    of = _all_but(scheme, lambda module: is_skipped(module) or is_kept(module))
    return lambda module: scheme if module.kind == "head" and config.get("lm_head") else of(module)


def _bitsandbytes(config: Config) -> Quantization:
    scheme = Scheme(f"bitsandbytes {8 if config.get('load_in_8bit') else 4}-bit")
    return _all_but(scheme, _mentioned(_names(config, "llm_int8_skip_modules")))


def _only_experts(scheme: Scheme) -> Callable[[Config], Quantization]:
    return lambda _: lambda module: scheme if module.kind == "experts" else UNQUANTIZED


_STRATEGIES: dict[object, Scale] = {None: "tensor", "tensor": "tensor", "channel": "row"}


def _compressed_scheme(group: Config) -> Scheme:
    def type_of(operand: Config) -> str:
        kind, bits = operand.get("type", "int"), operand.get("num_bits", 8)
        if operand and (kind not in ("int", "float") or type(bits) is not int):
            raise InputError(f"the type {quote(kind)} with {quote(bits)} bits is not known")
        return f"{'fp' if kind == 'float' else 'int'}{bits}" if operand else ""

    weights, inputs = part(group, "weights"), part(group, "input_activations")
    scheme = Scheme(type_of(weights), type_of(inputs)) if weights else UNQUANTIZED
    if not scheme.is_fp8:
        return scheme
    if weights.get("block_structure"):
        return scheme._replace(block=_block(weights["block_structure"]))
    if (scale := _STRATEGIES.get(weights.get("strategy") and str(weights["strategy"]))) is None:
        return scheme
    is_static = not inputs.get("dynamic") and inputs.get("strategy") in (None, "tensor")
    return Scheme(
        "fp8", "fp8", scale, "tensor" if is_static else "row", is_padded=scale == "tensor"
    )


def _compressed_tensors(config: Config) -> Quantization:
    """A group that names a module goes before one for the class `Linear`, which the head is not."""
    if (sparsity := part(config, "sparsity_config").get("format", "dense")) != "dense":
        raise InputError(f"the sparse format {quote(sparsity)} is not known")
    is_ignored, by_name, of_linear = _listed(_names(config, "ignore")), [], UNQUANTIZED
    for name in (groups := part(config, "config_groups")):
        if not isinstance(group := groups[name], dict):
            raise InputError(f"the group {quote(name)} does not state its types")
        scheme, targets = _compressed_scheme(group), _names(group, "targets") or ["Linear"]
        by_name.append((_listed(targets), scheme))
        of_linear = scheme if "Linear" in targets else of_linear

    def of(module: Module) -> Scheme:
        usual = UNQUANTIZED if module.kind == "head" else of_linear
        named = (scheme for is_target, scheme in by_name if is_target(module))
        return UNQUANTIZED if is_ignored(module) else next(named, usual)

    return of


def _quark_scheme(config: Config) -> Scheme:
    def type_of(name: str) -> str:
        stages = config.get(name)  # A type that is quantised in stages has a list of them.
        first = stages[0] if isinstance(stages, list) and stages else stages
        if first and not (isinstance(first, dict) and isinstance(first.get("dtype"), str)):
            raise InputError(f"`{name}` must state a dtype, found {quote(stages)}")
        return re.sub("^fp8_.*", "fp8", first["dtype"]) if first else ""

    def scale_of(name: str) -> Scale:
        scales: dict[str, Scale] = {"per_tensor": "tensor", "per_channel": "row"}
        return scales.get(str(part(config, name).get("qscheme")), "block")

    scheme = Scheme(type_of("weight"), type_of("input_tensors"))
    if not scheme.is_fp8:
        return scheme if scheme.weights else UNQUANTIZED
    if shape := part(config, "weight").get("block_size"):
        return scheme._replace(block=_block(shape))
    return Scheme("fp8", "fp8", scale_of("weight"), scale_of("input_tensors"))


def _quark(config: Config) -> Quantization:
    if not part(config, "global_quant_config"):
        raise InputError("it has no `global_quant_config`")
    usual, is_excluded = (
        _quark_scheme(config["global_quant_config"]),
        _listed(_names(config, "exclude")),
    )
    layers = part(config, "layer_quant_config")
    by_pattern = {pattern: _quark_scheme(part(layers, pattern)) for pattern in layers}

    def of(module: Module) -> Scheme:
        if module.kind == "head" or is_excluded(module):
            return UNQUANTIZED
        fitting = (x for x in by_pattern if any(fnmatchcase(name, x) for name in module.names))
        return next((by_pattern[pattern] for pattern in fitting), usual)

    return of


_MODELOPT = {
    "FP8": Scheme("fp8", "fp8", "tensor", "tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", "fp8", "row", "row"),
    "FP8_PB_WO": Scheme("fp8", "fp8", block=(128, 128)),
    "W8A16_FP8": Scheme("fp8"),
    "MXFP8": Scheme("mxfp8", "mxfp8"),
    "NVFP4": Scheme("nvfp4", "nvfp4"),
    "W4A16_NVFP4": Scheme("nvfp4"),
    "INT8_PB_WO": Scheme("block-scaled int8"),
}


def _modelopt_scheme(config: Config) -> Scheme:
    if (algorithm := str(config.get("quant_algo")).upper()) not in _MODELOPT:
        raise InputError(
            f"the quant_algo {quote(config.get('quant_algo'))} is not known; those known are "
            f"{', '.join(_MODELOPT)} and MIXED_PRECISION"
        )
    return _MODELOPT[algorithm]


def _modelopt(config: Config) -> Quantization:
    """Read ModelOpt's dialect. It alone quantises the head, unless that is excluded."""
    config = part(config, "quantization") or config
    is_excluded = _mentioned(_names(config, "ignore", "exclude_modules"))
    usual, by_name = UNQUANTIZED, {}
    if str(config.get("quant_algo")).upper() != "MIXED_PRECISION":
        usual = _modelopt_scheme(config)
    elif layers := part(config, "quantized_layers"):
        by_name = {name: _modelopt_scheme(part(layers, name)) for name in layers}
    else:
        raise InputError("MIXED_PRECISION needs `quantized_layers`, which says what each layer has")

    def of(module: Module) -> Scheme:
        named = (by_name[name] for name in module.names if name in by_name)
        return UNQUANTIZED if is_excluded(module) else next(named, usual)

    return of


_DIALECTS: dict[str, Callable[[Config], Quantization]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "compressed_tensors": _compressed_tensors,
    "quark": _quark,
    "modelopt": _modelopt,
    "awq": _integer_weights,
    "gptq": _integer_weights,
    "bitsandbytes": _bitsandbytes,
    "mxfp4": _only_experts(Scheme("mxfp4")),
    "experts_int8": _only_experts(Scheme("int8", weight_scale="row")),
}


def quantization_of(config: object) -> Quantization:
    """Read a `quantization_config`, or the content of `hf_quant_config.json`. None is neither."""
    if config is None or config == {}:
        return lambda _: UNQUANTIZED
    if not isinstance(config, dict):
        raise InputError(f"expected a mapping, found {quote(config)}")
    stated = config.get("quant_method")
    method = re.sub("^(auto|gpt_oss)_|_marlin$", "", str(stated).lower().replace("-", "_"))
    is_modelopt = "quant_algo" in config or "quant_algo" in part(config, "quantization")
    if method.startswith("modelopt") or (is_modelopt and method not in _DIALECTS):
        method = "modelopt"
    if method not in _DIALECTS:
        raise InputError(
            f"the quant_method {quote(stated)} is not known, so the types of the GEMMs are not; "
            f"those known are {first_few(_DIALECTS, len(_DIALECTS))}. For another, pass a "
            "hipBLASLt log or a PyTorch trace of the running model"
        )
    return _DIALECTS[method](config)
