"""The kind of call that a library is asked about, and the predicates that do not need its size."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mlp_select.errors import InputError, option, quote
from mlp_select.gemm.device import Device
from mlp_select.gemm.elements import element_type, type_label
from mlp_select.gemm.epilogue import label
from mlp_select.gemm.problem import Problem
from mlp_select.tensile.types import Operands

Predicate = Mapping[str, Any]  # `type`, and perhaps `index` and `value`

_SWITCHES = {
    "UseE": "aux",
    "UseGradient": "gradient",
    "GroupedGemm": "grouped",
    "Sparse": "sparse",
    "AmaxDCheck": "amax",
    "SwizzleTensorA": "swizzle-a",
    "SwizzleTensorB": "swizzle-b",
    "MXBlockA": "scaled-block",
    "MXBlockB": "scaled-block",
}
# A kernel that is built with one of these also serves calls without it.
_CAPABILITIES = {"UseBias": "bias", "UseScaleCD": "scaled-cd", "UseScaleAlphaVec": "scaled-alpha"}
_SCALE_MODES = {"Scalar": "scaled", "Vector": "scaled-vector"}
_ACTIVATIONS = {"relu", "gelu", "silu", "clamp", "sigmoid", "tanh", "dgelu", "drelu"}
_ANY_ACTIVATION = "activation"
_WORDS = {*_SWITCHES.values(), *_CAPABILITIES.values(), *_SCALE_MODES.values(), *_ACTIVATIONS}
_FEATURES = {*_WORDS, _ANY_ACTIVATION, "swish", "xf32"}
_COMPUTE_INPUT = re.compile(r"(?:math=|f32_(?:fast_)?)(\w+)")  # as in the compute type f32_bf16_r
# Words of a problem's label that do not narrow a library's choice: a family of kernels, a build.
_IDLE = re.compile(r"|plain|cij\w*|\w*tunableop\w*|per-cu|\d[\w.-]*")
_DEFAULT_CHIP = 0x75A0  # other gfx950 chips fall back to its kernels

# hipblaslt-bench names the model, but not these. They hold for a GPU that is not partitioned.
_CU_COUNTS = {"MI300X": 304, "MI325X": 304, "MI300A": 228, "MI308X": 80, "MI250X": 110}
_CU_COUNTS |= {"MI250": 104, "MI210": 104, "MI350X": 256, "MI355X": 256}
_CHIPS = {"MI355X": 0x75A3}


@dataclass(frozen=True)
class Call:
    """A call without its size. Operands are packed, and alpha and beta are 1."""

    transposes: str
    a: str
    b: str
    out: str
    features: frozenset[str]  # the words of `Problem.epilogue`
    device: Device
    inputs: frozenset[str]  # the types that A and B may be converted to; empty for any

    @property
    def operation(self) -> str:
        a = "ilk" if self.transposes[0] == "N" else "lik"
        b = "ljk" if self.transposes[1] == "N" else "jlk"
        return f"Contraction_l_A{a}_B{b}_Cijk_Dijk"

    @property
    def c(self) -> str:
        stated = (x.removeprefix("c-type=") for x in self.features if x.startswith("c-type="))
        return next(stated, self.out)

    @property
    def operands(self) -> Operands:
        a, b, out = map(element_type, (self.a, self.b, self.out))
        compute = a if a.bytes > 4 else element_type("fp32")
        return Operands(self.transposes[0] != "N", self.transposes[1] != "N", a, b, out, compute)

    @property
    def activations(self) -> set[str]:
        words = {"silu" if word == "swish" else word for word in self.features}
        return words & {*_ACTIVATIONS, _ANY_ACTIVATION}

    @property
    def scale_mode(self) -> str:
        return next((mode for mode, word in _SCALE_MODES.items() if word in self.features), "")

    @property
    def chips(self) -> set[int]:
        named = re.findall(r"\b[0-9a-fA-F]{4}\b", " ".join(self.device.names))
        own = _CHIPS.get(self.device.model.upper(), _DEFAULT_CHIP)
        return {_DEFAULT_CHIP, own, *(int(name, 16) for name in named)}


def calls_for(problem: Problem) -> list[Call]:
    """What `problem` can mean, the likelier first. What it leaves out is a plain GEMM's.

    Operands of two widths are converted to the narrower unless the compute type says otherwise.
    A problem type often does not tell, so any other conversion comes second.
    """
    types = re.fullmatch(r"([^*>]+)(?:\*([^*>]+))?(?:>([^*>]+))?", problem.types)
    if not types or not re.fullmatch("[NTC]{2}", problem.transposes):
        raise InputError(
            f"a library needs the transposes and the data types, but the {problem} lacks them"
        )
    a, b, out = (element_type(name or types[1]) for name in types.groups())
    features = frozenset(problem.epilogue.lower().split("+")) - {"", "plain"}
    cu_count = problem.device.cu_count or _CU_COUNTS.get(problem.model.upper())
    device = replace(problem.device, cu_count=cu_count)
    stated = (found[1] for word in features if (found := _COMPUTE_INPUT.fullmatch(word)))
    options = [{element_type(name).label} for name in stated]
    if not options and a.label == b.label:
        options = [{a.label}]
    elif not options:
        options = [{min(a, b, key=lambda x: x.bytes).label}, set()]
    return [
        Call(problem.transposes, a.label, b.label, out.label, features, device, frozenset(inputs))
        for inputs in options
    ]


def parse_problem(problem_type: str | None, gpu: str | None) -> Problem:
    """From words such as `NN fp16*fp8>fp16 bias+relu`, and `gfx942 304cu`."""
    transposes, types, features = "", "", []
    for word in re.split(r"[\s,+]+", (problem_type or "").strip().lower()):
        if re.fullmatch("[nt]{2}", word):
            transposes = word.upper()
        elif word in _FEATURES or "=" in word or _COMPUTE_INPUT.fullmatch(word):
            features.append(word)
        elif _IDLE.fullmatch(word):
            continue
        elif not types and (found := re.fullmatch(r"(\w+)(?:\*(\w+))?(?:>(\w+))?", word)):
            types = type_label(*(element_type(name or found[1]).label for name in found.groups()))
        else:
            raise InputError(
                f"{option('problem_type')}: {quote(word)} is not a transpose, the data types or "
                f"one of {', '.join(sorted(_WORDS))}"
            )
    return Problem(
        transposes,
        types,
        epilogue=label(features) if features else "",
        device=_parse_device(gpu or ""),
    )


def _parse_device(gpu: str) -> Device:
    device = Device()
    for word in re.findall(r"[^\s,]+", gpu.lower()):
        if word.startswith("gfx"):
            device = replace(device, architecture=word.partition(":")[0])
        elif re.fullmatch(r"[1-9]\d{0,3}cus?", word):
            device = replace(device, cu_count=int(word.rstrip("cus")))
        elif re.fullmatch("[0-9a-f]{4}", word):
            device = replace(device, names=(f"Device {word}",))
        elif word.upper() in _CU_COUNTS:
            device = replace(device, model=word.upper())
        elif word not in ("amd", "instinct", "device"):
            raise InputError(
                f"{option('gpu')}: expected words such as gfx942, 304cu, MI300X or a chip id, "
                f"found {quote(word)}"
            )
    return device


def _types_fit(names: list[str], call: Call) -> bool:
    a, b, c, d, *inputs = (element_type(name).label for name in names)
    converted = not call.inputs or call.inputs >= set(inputs)
    return (a, b, c, d) == (call.a, call.b, call.c, call.out) and converted


def _activation_fits(value: str, call: Call) -> bool:
    return value.lower().endswith("all") or call.activations == {value.lower()} - {"none"}


def _xcc_fits(value: list[int], call: Call) -> bool:
    chiplets, group = value
    group = (call.device.cu_count or 0) if group == -1 else group
    return chiplets <= 1 or (chiplets & (chiplets - 1) == 0 and group % chiplets == 0)


def _switch_fits(word: str, value: object, call: Call) -> bool:
    return bool(value) == (word in call.features)


def _capability_fits(word: str, value: object, call: Call) -> bool:
    return bool(value) or word not in call.features


TESTS: dict[str, Callable[[Any, Call], bool]] = {
    "Processor": lambda value, call: value == call.device.architecture,
    "CUCount": lambda value, call: value == call.device.cu_count,
    "PciChipId": lambda value, call: value in call.chips,
    "PciChipID": lambda value, call: value in call.chips,
    "WorkgroupMappingXCCCheck": _xcc_fits,
    "OperationIdentifierEqual": lambda value, call: value == call.operation,
    "TypesEqual": _types_fit,
    "HighPrecisionAccumulate": lambda value, call: value or call.operands.a.bytes >= 4,
    "F32XdlMathOp": lambda value, call: (value == "XFloat32") == ("xf32" in call.features),
    "UseScaleAB": lambda value, call: call.scale_mode in ("", value),
    "Activation": _activation_fits,
    "ActivationEnumWhiteList": lambda value, call: (
        call.activations <= {_ANY_ACTIVATION, *(name.lower() for name in value)}
    ),
    "ActivationNoGuard": lambda value, call: not value,
    "StridedBatched": lambda value, call: bool(value),
    **{name: partial(_switch_fits, word) for name, word in _SWITCHES.items()},
    **{name: partial(_capability_fits, word) for name, word in _CAPABILITIES.items()},
}


def features_of(predicates: Mapping[str, Any]) -> list[str]:
    """The words for what a shard is built with, from the values of its predicates by name."""
    words = [word for name, word in (_CAPABILITIES | _SWITCHES).items() if predicates.get(name)]
    words.append(_SCALE_MODES.get(predicates.get("UseScaleAB", ""), ""))
    activation = str(predicates.get("Activation", "None")).lower()
    words.append(_ANY_ACTIVATION if activation.endswith("all") else activation)
    if predicates.get("F32XdlMathOp") == "XFloat32":
        words.append("xf32")
    return [word for word in dict.fromkeys(words) if word not in ("", "none")]


def narrowing(call: Call) -> list[Predicate]:
    """Predicates that this call passes, and that calls with further features fail."""
    lacking = (name for name, word in _CAPABILITIES.items() if word not in call.features)
    predicates: list[Predicate] = [
        {"type": name, "value": False if name == "UseScaleCD" else 0} for name in lacking
    ]
    predicates.append({"type": "UseScaleAB", "value": call.scale_mode})
    if _ANY_ACTIVATION not in call.activations:
        allowed = ["None", *(name.capitalize() for name in sorted(call.activations))]
        predicates.append({"type": "ActivationEnumWhiteList", "value": allowed})
    return predicates
