"""Evaluate a library's predicates, as far as a GPU, a type of call and a size settle them.

A GPU's model is told from its marketing name or its chip id.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from mlp_select.errors import InputError, option, quote
from mlp_select.problems.elements import element_type, type_label
from mlp_select.problems.epilogue import label
from mlp_select.problems.predicates import passes
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import Size
from mlp_select.rocm.matching import Verdict
from mlp_select.rocm.predicates import SIZE_PREDICATES, Predicate, rule_of, size_tests, terms
from mlp_select.rocm.types import Operands

# hipblaslt-bench prints the model, but not its compute units. A partitioned GPU has fewer.
_CU_COUNTS = {"MI300X": 304, "MI325X": 304, "MI300A": 228, "MI308X": 80, "MI250X": 110}
_CU_COUNTS |= {"MI250": 104, "MI210": 104, "MI350X": 256, "MI355X": 256}
# PCI chip ids, from libdrm's amdgpu.ids. The first of each model is the plain, physical GPU.
_CHIPS = {
    "MI210": (0x740F,),
    "MI300A": (0x74A0,),
    "MI300X": (0x74A1, 0x74A9, 0x74B5, 0x74BD),
    "MI308X": (0x74A2, 0x74A8, 0x74B6, 0x74BC),
    "MI325X": (0x74A5,),
    "MI350X": (0x75A0, 0x75B0),
    "MI355X": (0x75A3, 0x75B3),
}
_MODEL_OF_CHIP = {chip: model for model, chips in _CHIPS.items() for chip in chips}
_FALLBACK_CHIP = 0x75A0  # Every gfx950 chip also runs the kernels of this one.

_INSTINCT = r"MI\d{2,3}[A-Z]?"
_RADEON = r"RX ?\d{4}[A-Z]?(?: ?(?:XTX|XT|GRE))?|[RVW]\d{3,4}[A-Z]?|\d{4}S"
_MODEL = re.compile(rf"(?<![A-Z\d])(?:{_INSTINCT}|{_RADEON})(?![A-Z\d])", re.IGNORECASE)
_CHIP = re.compile(r"\b(?:0x)?([0-9a-f]{4})\b", re.IGNORECASE)
# Words of a marketing name that say nothing about which kernels the GPU gets.
_BRANDING = frozenset("amd instinct radeon pro ai graphics device vf hf oam".split())  # noqa: SIM905


def device_named(name: str, architecture: str = "") -> Device:
    """Return the device with this marketing name. The model may stand anywhere in the name.

    A name that gives no model, or a choice of two, leaves the model unknown.

    >>> [device_named(x).model for x in ("AMD Instinct MI300X VF", "AMD Radeon Graphics")]
    ['MI300X', '']
    """
    models = {found.upper().replace(" ", "") for found in _MODEL.findall(name)}
    model = models.pop() if len(models) == 1 else ""
    if model not in _CU_COUNTS and f"{model}X" in _CU_COUNTS:  # As in "AMD Instinct MI355 OAM".
        model += "X"
    return Device(architecture, model)


def parse_device(gpu: str) -> Device:
    """Return the device that a user's words name, such as `gfx942 304cu` or `MI300X VF`."""
    device = device_named(gpu)
    for word in re.findall(r"[^\s,/]+", _MODEL.sub(" ", gpu).lower()):
        if word.startswith("gfx"):
            device = replace(device, architecture=word.partition(":")[0])
        elif re.fullmatch(r"[1-9]\d{0,3}cus?", word):
            device = replace(device, cu_count=int(word.rstrip("cus")))
        elif chip := _CHIP.fullmatch(word):
            device = replace(device, names=(f"Device {chip[1]}",))
        elif word not in _BRANDING:
            raise InputError(
                f"{option('gpu')}: expected words such as gfx942, 304cu, MI300X or a chip id, "
                f"found {quote(word)}"
            )
    return device


def _stated_chips(device: Device) -> list[int]:
    return [int(chip, 16) for chip in _CHIP.findall(" ".join(device.names))]


def cu_count_of(device: Device) -> int | None:
    """Return the device's compute units: as stated, or else by its model or its chip id."""
    models = [device_named(device.model).model, *map(_MODEL_OF_CHIP.get, _stated_chips(device))]
    return device.cu_count or next((_CU_COUNTS[x] for x in models if x in _CU_COUNTS), None)


def chips_of(device: Device) -> set[int]:
    """Return the chip ids whose rows this device meets. Only gfx950 libraries have such rows."""
    stated = [chip for chip in _stated_chips(device) if chip >> 8 == _FALLBACK_CHIP >> 8]
    return {_FALLBACK_CHIP, *(stated or _CHIPS.get(device.model.upper(), ())[:1])}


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


# Every call that `CallType` can describe passes these. The workspace is checked separately.
_ALWAYS = frozenset(
    """TruePred EqualityMatching RangeMatching GridBasedMatching PredictionMatching FreeSizeMatching
    KernelLanguageCompatible ActivationComputeType DataTypeE BiasDataTypeWhiteList BiasSrcWhiteList
    GateResidualDataTypeWhiteList SupportDeviceUserArguments DeterministicMode CDStridesEqual
    LDCEqualsLDD DataTypeMXSA DataTypeMXSB WorkspaceCheck""".split()  # noqa: SIM905
)
_NEVER = frozenset({"FalsePred", "ExperimentalDTree"})
_UNIT_STRIDES = frozenset({"StrideAEqual", "StrideBEqual", "StrideCEqual", "StrideDEqual"})

_IN_RULE = SIZE_PREDICATES - _NEVER

Condition = Callable[[Size], Verdict]


def all_hold(verdicts: Iterable[Verdict]) -> Verdict:
    """Return False if any verdict is False, or else None if any is unknown, or else True."""
    result: Verdict = True
    for verdict in verdicts:
        if verdict is False:
            return False
        if verdict is None:
            result = None
    return result


def _not(verdict: Verdict) -> Verdict:
    return None if verdict is None else not verdict


def _term_for_call(term: Predicate, call: CallType) -> Verdict:
    name, value = term["type"], term.get("value")
    if name in TESTS:
        return bool(TESTS[name](value, call))
    if name == "Or":
        return _not(all_hold(_not(for_call(child, call)) for child in value or ()))
    if name == "Not":
        return _not(for_call(term["value"], call))
    if name in _UNIT_STRIDES and (term.get("index"), value) == (0, 1):
        return True
    if name in _NEVER:
        return False
    return True if name in _ALWAYS else None


def for_call(predicate: Predicate, call: CallType) -> Verdict:
    """Return the verdict for all sizes, or None if it depends on the size or is unknown."""
    return all_hold(_term_for_call(term, call) for term in terms(predicate))


def _compound_condition(term: Predicate, call: CallType) -> Condition:
    if term["type"] == "Not":
        inner = condition(term["value"], call)
        return lambda size: _not(inner(size))
    if term["type"] == "Or":
        options = [condition(child, call) for child in term["value"]]
        return lambda size: _not(all_hold(_not(option(size)) for option in options))
    return lambda size: None


def condition(predicate: Predicate, call: CallType) -> Condition:
    """Return the verdict as a function of a size that fits in int32."""
    verdicts = [(term, _term_for_call(term, call)) for term in terms(predicate)]
    if any(verdict is False for _, verdict in verdicts):
        return lambda size: False
    unsettled = [term for term, verdict in verdicts if verdict is None]
    parts = [_compound_condition(x, call) for x in unsettled if x["type"] not in SIZE_PREDICATES]
    if tests := list(size_tests(unsettled)):
        rule = rule_of(tests, call.operands)
        parts.insert(0, lambda size: bool(passes(rule, size)))
    return lambda size: all_hold(part(size) for part in parts)


def call_verdicts(predicate: Predicate, call: CallType) -> list[tuple[str, Verdict]]:
    """Return the name and the verdict of each term that a solution's `Rule` does not hold."""
    others = (x for x in terms(predicate) if x["type"] not in _IN_RULE)
    return [(term["type"], _term_for_call(term, call)) for term in others]
