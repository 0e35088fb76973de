"""Tensile's element types and problem types, as codes, names and letters."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from mlp_select.errors import InputError, quote
from mlp_select.gemm.problem import Problem, type_label


class ElementType(NamedTuple):
    label: str
    bytes: float
    letters: str = ""  # in kernel names
    spellings: tuple[str, ...] = ()  # in runtime files, hipBLASLt's logs and PyTorch


# By Tensile's code. The 8-bit floats have had several codes, which share a label here.
_BY_CODE = {
    0: ElementType("fp32", 4, "S", ("float", "f32", "float32")),
    1: ElementType("fp64", 8, "D", ("double", "f64", "float64")),
    2: ElementType("complex64", 8, "C", ("complexfloat",)),
    3: ElementType("complex128", 16, "Z", ("complexdouble",)),
    4: ElementType("fp16", 2, "H", ("half", "f16", "float16")),
    5: ElementType("int8x4", 4, "4xi8"),
    6: ElementType("int32", 4, "I", ("i32",)),
    7: ElementType("bf16", 2, "B", ("bfloat16",)),
    8: ElementType("int8", 1, "I8", ("i8",)),
    **dict.fromkeys((11, 15), ElementType("fp8", 1, "F8", ("float8", "f8"))),
    **dict.fromkeys((12, 16), ElementType("bf8", 1, "B8", ("bfloat8",))),
}
_BY_LETTERS = {kind.letters.upper(): kind.label for kind in _BY_CODE.values()}
_BY_SPELLING = {name: x for x in _BY_CODE.values() for name in (x.label, *x.spellings)}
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


def element_type(code_or_name: Any) -> ElementType:
    """An unknown type keeps its name as its label, and counts as one byte wide."""
    if isinstance(code_or_name, int):
        return _BY_CODE.get(code_or_name) or ElementType(f"type{code_or_name}", 1)
    name = re.sub(r"^c_|(_fnuz)?(_r)?$", "", str(code_or_name or "").strip().lower())
    return _BY_SPELLING.get(name, ElementType(name, 1))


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
        transposes = "NT"[self.transpose_a] + "NT"[self.transpose_b]
        return Problem(transposes, type_label(self.a.label, self.b.label, self.out.label))


def operands(problem_type: Any) -> Operands:
    """From the `ProblemType` of a solution or logic file."""
    if not isinstance(problem_type, Mapping):
        raise InputError(f"ProblemType must be a mapping, found {quote(problem_type)}")
    get = problem_type.get
    data = get("DataType")
    keys = ("DataTypeA", "DataTypeB", "DestDataType", "ComputeDataType")
    a, b, out, compute = [element_type(get(key, data)) for key in keys]
    if get("HighPrecisionAccumulate") and compute.bytes < 4:
        compute = element_type(0)
    transpose_a = not get("TLUA", not get("TransposeA"))
    return Operands(transpose_a, bool(get("TLUB", get("TransposeB"))), a, b, out, compute)


def _types_in(words: str) -> str:
    """`_BBS_BH...` is bf16, `_SB` fp32, and `_HF8_HHS...` fp16 times fp8."""
    if not (found := _TYPE_WORDS.match(words)):
        return ""
    a, b, inputs, out, _, only = (x and _BY_LETTERS[x.upper()] for x in found.groups())
    return type_label(a or inputs or only, b or inputs or only, out or only)


def name_prefix(kernel_name: str) -> str:
    """The part of a Tensile kernel name that gives its problem type. Empty for other names."""
    if kernel_name[:2].lower() != "ci":
        return ""
    tile = _TILE.search(kernel_name)
    return kernel_name[: tile.start()] if tile else "_".join(kernel_name.split("_")[:4])


@lru_cache(maxsize=1024)
def problem_of_prefix(prefix: str) -> Problem:
    """The problem type that a `name_prefix` gives."""
    if not (found := _INDICES.match(prefix)):
        return Problem()
    c, a, b = (indices.lower() for indices in found.groups()[1:])
    of_a, of_b = _TRANSPOSES.get(c, ({}, {}))
    if a not in of_a or b not in of_b:
        raise InputError(f"{found[1]} is a general contraction, not a GEMM")
    return Problem(of_a[a] + of_b[b], _types_in(prefix[found.end() :]), family=prefix)
