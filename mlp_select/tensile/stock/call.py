"""The type of call that a library is asked about, and the predicates that do not need its size."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from mlp_select.errors import InputError, option, quote
from mlp_select.gemm.device import Device
from mlp_select.gemm.elements import element_type, type_label
from mlp_select.gemm.epilogue import label
from mlp_select.gemm.problem import Problem
from mlp_select.tensile.predicates import Predicate
from mlp_select.tensile.stock.devices import chips_of, cu_count_of, parse_device
from mlp_select.tensile.types import Operands

# A kernel that is built with one of these features serves only calls that have it, and the reverse.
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
    "FusedGemmA2A": "fusedgemma2a",
    "FusedA2ATileDivisible": "fusedgemma2a",
}
# A kernel that is built with one of these also serves calls without it.
_CAPABILITIES = {"UseBias": "bias", "UseScaleCD": "scaled-cd", "UseScaleAlphaVec": "scaled-alpha"}
# Older runtimes cannot load this one, so it is evaluated but never written into our rows.
_NEWER_CAPABILITIES = {"UseGateResidual": "usegateresidual"}
_SCALE_MODES = {"Scalar": "scaled", "Vector": "scaled-vector"}
_ACTIVATIONS = {"relu", "gelu", "silu", "clamp", "sigmoid", "tanh", "dgelu", "drelu"}
_ANY_ACTIVATION = "activation"
_WORDS = {*_SWITCHES.values(), *_CAPABILITIES.values(), *_SCALE_MODES.values(), *_ACTIVATIONS}
_WORDS |= {*_NEWER_CAPABILITIES.values()}
_FEATURES = {*_WORDS, _ANY_ACTIVATION, "swish", "xf32"}
_COMPUTE_INPUT = re.compile(r"(?:math=|f32_(?:fast_)?)(\w+)")  # As in the compute type f32_bf16_r.
# Words of a problem's label that do not narrow a library's choice, such as a build.
_IGNORED = re.compile(r"|plain|cij\w*|\w*tunableop\w*|per-cu|\d[\w.-]*")


class Switches(NamedTuple):
    """The environment variables that change a library's picks. Each field is named for one."""

    solution_selection_method: int = 0  # 1 asks for the rows of networks, and 2 for Stream-K's.
    prediction_lib: int = 0  # It skips the tables of exact sizes and of ranges.
    gridbased_kdtree: int = 0  # It searches the GridBased tables in another way.

    @staticmethod
    def variable(field: str) -> str:
        return f"TENSILE_{field.upper()}"

    @property
    def settings(self) -> list[str]:
        """The variables that are set, each as `NAME=value`."""
        return [f"{self.variable(x)}={value}" for x, value in self._asdict().items() if value]

    @classmethod
    def of_environment(cls) -> "Switches":
        """Return the values in this process. As in C, text that starts with no number is 0."""
        texts = (os.environ.get(cls.variable(field), "") for field in cls._fields)
        numbers = (re.match(r"\s*([-+]?\d{1,9})", text, re.ASCII) for text in texts)
        return cls(*(int(found[1]) if found else 0 for found in numbers))


@dataclass(frozen=True)
class CallType:
    """A GEMM call without its size. Its operands are packed, and alpha and beta are 1."""

    transposes: str
    a: str
    b: str
    out: str
    features: frozenset[str]  # The words of `Problem.epilogue`.
    device: Device
    inputs: frozenset[str]  # The types that A and B may be converted to. Empty allows any.
    switches: Switches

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


def calls_for(problem: Problem) -> list[CallType]:
    """Return the types of call that `problem` can mean, the likelier first.

    Whatever the problem leaves out is as in a plain GEMM.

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
    device = replace(problem.device, cu_count=cu_count_of(problem.device))
    stated = (found[1] for word in features if (found := _COMPUTE_INPUT.fullmatch(word)))
    options = [{element_type(name).label} for name in stated]
    if not options and a.label == b.label:
        options = [{a.label}]
    elif not options:
        options = [{min(a, b, key=lambda x: x.bytes).label}, set()]
    switches = Switches.of_environment()
    common = problem.transposes, a.label, b.label, out.label, features, device
    return [CallType(*common, frozenset(inputs), switches) for inputs in options]


def parse_problem(problem_type: str | None, gpu: str | None) -> Problem:
    """Return the problem that words such as `NN fp16*fp8>fp16 bias` and `gfx942 304cu` name."""
    transposes, types, features = "", "", []
    for word in re.split(r"[\s,+]+", (problem_type or "").strip().lower()):
        if re.fullmatch("[nt]{2}", word):
            transposes = word.upper()
        elif word in _FEATURES or "=" in word or _COMPUTE_INPUT.fullmatch(word):
            features.append(word)
        elif _IGNORED.fullmatch(word):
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
        device=parse_device(gpu or ""),
    )


def _types_fit(names: list[str], call: CallType) -> bool:
    a, b, c, d, *inputs = (element_type(name).label for name in names)
    converted = not call.inputs or call.inputs >= set(inputs)
    return (a, b, c, d) == (call.a, call.b, call.c, call.out) and converted


def _activation_fits(value: str, call: CallType) -> bool:
    return value.lower().endswith("all") or call.activations == {value.lower()} - {"none"}


def _xcc_fits(value: list[int], call: CallType) -> bool:
    chiplets, group = value
    group = (call.device.cu_count or 0) if group == -1 else group
    return chiplets <= 1 or (chiplets & (chiplets - 1) == 0 and group % chiplets == 0)


def _switch_fits(word: str, value: object, call: CallType) -> bool:
    return bool(value) == (word in call.features)


def _capability_fits(word: str, value: object, call: CallType) -> bool:
    return bool(value) or word not in call.features


def _processor_fits(value: str, call: CallType) -> bool:
    """Compare architectures. A stepping such as gfx1250-strict also meets the rows of gfx1250."""
    return value in (call.device.architecture, call.device.architecture.partition("-")[0])


# For each predicate that a type of call settles, whether the call passes it, given its value.
TESTS: dict[str, Callable[[Any, CallType], bool]] = {
    "Processor": _processor_fits,
    "CUCount": lambda value, call: value == call.device.cu_count,
    "PciChipId": lambda value, call: value in chips_of(call.device),
    "PciChipID": lambda value, call: value in chips_of(call.device),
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
    "ExperimentalMLP": lambda _, call: call.switches.solution_selection_method == 1,
    "ExperimentalStreamK": lambda _, call: call.switches.solution_selection_method == 2,
    **{name: partial(_switch_fits, word) for name, word in _SWITCHES.items()},
    **{name: partial(_capability_fits, word) for name, word in _CAPABILITIES.items()},
    **{name: partial(_capability_fits, word) for name, word in _NEWER_CAPABILITIES.items()},
}


def features_of(predicates: Mapping[str, Any]) -> list[str]:
    """Return the words for what a shard is built with, given its predicates' values by name."""
    word_of = _CAPABILITIES | _NEWER_CAPABILITIES | _SWITCHES
    words = [word for name, word in word_of.items() if predicates.get(name)]
    words.append(_SCALE_MODES.get(predicates.get("UseScaleAB", ""), ""))
    activation = str(predicates.get("Activation", "None")).lower()
    words.append(_ANY_ACTIVATION if activation.endswith("all") else activation)
    if predicates.get("F32XdlMathOp") == "XFloat32":
        words.append("xf32")
    return [word for word in dict.fromkeys(words) if word not in ("", "none")]


def narrowing(call: CallType) -> list[Predicate]:
    """Return predicates that this call passes, and that calls with further features fail."""
    lacking = (name for name, word in _CAPABILITIES.items() if word not in call.features)
    predicates: list[Predicate] = [
        {"type": name, "value": False if name == "UseScaleCD" else 0} for name in lacking
    ]
    predicates.append({"type": "UseScaleAB", "value": call.scale_mode})
    if _ANY_ACTIVATION not in call.activations:
        allowed = ["None", *(name.capitalize() for name in sorted(call.activations))]
        predicates.append({"type": "ActivationEnumWhiteList", "value": allowed})
    return predicates
