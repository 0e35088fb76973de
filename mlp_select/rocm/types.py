"""Read Tensile's problem types from a `ProblemType` mapping or from a kernel's name."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from mlp_select.errors import InputError, quote
from mlp_select.problems import epilogue
from mlp_select.problems.elements import BY_CODE, ElementType, element_type, inputs, type_label
from mlp_select.problems.problem_type import Problem

_BY_LETTERS = {kind.letters.upper(): kind for kind in BY_CODE.values()}
_LETTER = "(" + "|".join(sorted(_BY_LETTERS, key=len, reverse=True)) + ")N?"
_TYPE_WORDS = re.compile(
    rf"_(?:{_LETTER}{_LETTER}_)?(?:{_LETTER}{_LETTER}{_LETTER}|{_LETTER}B?H?)(?:_|$)", re.IGNORECASE
)
_INDICES = re.compile(r"(C([i-z]+)_A([i-z]+)C?_B([i-z]+)C?)(?=_|$)", re.IGNORECASE)
_TILE = re.compile(r"_[Mm][Tt]\d")
_TRANSPOSES = {
    "ijk": ({"ilk": "N", "lik": "T"}, {"ljk": "N", "jlk": "T"}),
    "ij": ({"ik": "N", "ki": "T"}, {"kj": "N", "jk": "T"}),
}
# Each of these keys of a `ProblemType` adds this word to the epilogue if it is on.
_SWITCHES = {
    "UseBias": "bias",
    "GroupedGemm": "grouped",
    "Gradient": "gradient",
    "UseScaleCD": "scaled-cd",
    "UseScaleAlphaVec": "scaled-alpha",
    "UseScaleDVec": "scaled-alpha",  # This was its name in 2023.
    "OutputAmaxD": "amax",
    "UseE": "aux",
    "Sparse": "sparse",
    "SwizzleTensorA": "swizzle-a",
    "SwizzleTensorB": "swizzle-b",
    "ComplexConjugateA": "conjugate-a",
    "ComplexConjugateB": "conjugate-b",
    "StochasticRounding": "stochastic",
}
# Each of these keys becomes part of the problem type only if it has another value than this.
_USUAL = {"UseBeta": 1, "StridedBatched": 1, "ActivationNoGuard": 0, "BiasSrc": "D"}
_NEWER_SWITCH = re.compile(r"Use[A-Z]\w*|Fused\w*|Output\w*")
_NOT_NEWER = frozenset({*_SWITCHES, *_USUAL, "UseScaleAB"})
_MX_BLOCK = 32  # This many elements share a scale in the microscaling formats.


class Operands(NamedTuple):
    """What the size predicates need from a problem type."""

    transpose_a: bool
    transpose_b: bool
    a: ElementType
    b: ElementType
    out: ElementType
    compute: ElementType

    @property
    def problem(self) -> Problem:
        """The problem type with these transposes and types."""
        transposes = "NT"[self.transpose_a] + "NT"[self.transpose_b]
        a, b = inputs(self.a, self.b)
        return Problem(transposes, type_label(a.label, b.label, self.out.label))


def operands(problem_type: Any) -> Operands:
    """Return the operands in the `ProblemType` of a solution or logic file."""
    if not isinstance(problem_type, Mapping):
        raise InputError(f"ProblemType must be a mapping, found {quote(problem_type)}")
    get = problem_type.get
    data = get("DataType")
    keys = ("DataTypeA", "DataTypeB", "DestDataType", "ComputeDataType")
    a, b, out, compute = [element_type(get(key, data)) for key in keys]
    a, b = inputs(a, b)
    if get("HighPrecisionAccumulate") and compute.bytes < 4:
        compute = element_type(0)
    transpose_a = not get("TLUA", not get("TransposeA"))
    return Operands(transpose_a, bool(get("TLUB", get("TransposeB"))), a, b, out, compute)


def _switch_words(given: Mapping[str, Any]) -> Iterator[str]:
    for key, word in _SWITCHES.items():
        if value := given.get(key):
            yield word
            if value != 1:  # It applies along another dimension, or to the other operand.
                yield f"{key}={value}"
    yield from (f"{x}={given[x]}" for x, usual in _USUAL.items() if given.get(x, usual) != usual)
    for key in given.keys() - _NOT_NEWER:
        if given[key] == 1 and _NEWER_SWITCH.fullmatch(str(key)):
            yield key.lower()


def _scale_words(given: Mapping[str, Any]) -> Iterator[str]:
    if mode := given.get("UseScaleAB"):
        yield "scaled" if mode in (True, "Scalar") else f"scaled-{mode}".lower()
    a, b = (given.get(f"MXBlock{operand}") or 0 for operand in "AB")
    if a or b:
        yield "scaled-block"
        if (a, b) != (_MX_BLOCK, _MX_BLOCK):
            yield f"blocks={a}/{b}"


def _activation_words(given: Mapping[str, Any]) -> Iterator[str]:
    kind = str(given.get("ActivationType") or "none").lower()
    if not given.get("Activation", kind != "none"):
        return
    yield epilogue.ANY_ACTIVATION if kind in ("none", "all", "hipblaslt_all") else kind
    if kind == "all":  # These are more activations than hipBLASLt can ask for.
        yield "activations=all"


def _type_words(given: Mapping[str, Any], types: Operands) -> Iterator[str]:
    """Yield words for the types other than those of A, B and D, where they are unusual."""
    if element_type(given.get("F32XdlMathOp")).label == "xf32":
        yield "xf32"
    yield epilogue.compute_word(types.compute.label, types.a.label, types.out.label)
    math = element_type(given.get("DataType"))
    widest = max(types.a, types.b, key=lambda kind: kind.bytes)
    if math.label and math != widest and inputs(math, math) != (types.a, types.b):
        yield f"math={math.label}"
    if given.get("UseE") and (aux := element_type(given.get("DataTypeE"))) != types.out:
        yield f"aux-type={aux.label}"
    if given.get("UseBias") and isinstance(listed := given.get("BiasDataTypeList"), list):
        labels = {element_type(code).label for code in listed}
        if labels and labels != {x.label for x in (math, types.compute, types.out) if x.bytes > 1}:
            yield f"bias-types={'/'.join(sorted(labels))}"


def built_problem(problem_type: Any) -> Problem:
    """Return the problem that a `ProblemType` states. Mappings of one type give equal problems.

    How a kernel takes its arguments (`SupportUserArgs`) is no part of it.
    """
    types = operands(problem_type)
    words = (
        *_switch_words(problem_type),
        *_scale_words(problem_type),
        *_activation_words(problem_type),
        *_type_words(problem_type, types),
    )
    return replace(types.problem, epilogue=epilogue.label(words), built=True)


def _types_in(words: str) -> str:
    """Return the types in a name: `_BBS_BH` is bf16, `_SB` fp32, `_HF8_HHS` fp16 times fp8."""
    if not (found := _TYPE_WORDS.match(words)):
        return ""
    a, b, both, out, _, only = found.groups()
    letters = (a or both or only, b or both or only, out or only)
    of_a, of_b, of_out = (_BY_LETTERS[x.upper()] for x in letters)
    of_a, of_b = inputs(of_a, of_b)
    return type_label(of_a.label, of_b.label, of_out.label)


def name_prefix(kernel_name: str) -> str:
    """Return the part of a Tensile kernel's name that gives its problem type, or else ""."""
    if kernel_name[:2].lower() != "ci":
        return ""
    tile = _TILE.search(kernel_name)
    return kernel_name[: tile.start()] if tile else "_".join(kernel_name.split("_")[:4])


@lru_cache(maxsize=1024)
def problem_of_prefix(prefix: str) -> Problem:
    """Return the problem type that a `name_prefix` gives."""
    if not (found := _INDICES.match(prefix)):
        return Problem()
    c, a, b = (indices.lower() for indices in found.groups()[1:])
    of_a, of_b = _TRANSPOSES.get(c, ({}, {}))
    if a not in of_a or b not in of_b:
        raise InputError(f"{found[1]} is a general contraction, not a GEMM")
    return Problem(of_a[a] + of_b[b], _types_in(prefix[found.end() :]), family=prefix)
