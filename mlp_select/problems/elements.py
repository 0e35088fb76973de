"""Element types, under the names that Tensile, hipBLASLt, PyTorch, Triton and CUTLASS give them."""

import re
from functools import lru_cache
from typing import NamedTuple


class ElementType(NamedTuple):
    """The type of a matrix's elements."""

    label: str
    bytes: float
    letters: str = ""  # Tensile's kernel names spell the type with these letters.
    spellings: tuple[str, ...] = ()  # These are in lower case, without what `_DECORATION` matches.


_FP8 = ElementType(
    "fp8", 1, "F8", ("float8", "f8", "e4m3", "fe4m3", "fp8_e4m3", "float8_e4m3", "float8_e4m3fn")
)
_BF8 = ElementType("bf8", 1, "B8", ("bfloat8", "e5m2", "fe5m2", "fp8_e5m2", "float8_e5m2"))
# A mixed type stands for both inputs at once.
_FP8_BF8 = ElementType("fp8bf8", 1, "F8B8", ("float8bfloat8",))
_BF8_FP8 = ElementType("bf8fp8", 1, "B8F8", ("bfloat8float8",))
_MIXED = {_FP8_BF8: (_FP8, _BF8), _BF8_FP8: (_BF8, _FP8)}

# The keys are Tensile's codes. An 8-bit float has two, for the FNUZ and the OCP encoding. Which is
# which has changed between versions, and a GPU has only one, so the two share a label.
BY_CODE = {
    0: ElementType("fp32", 4, "S", ("float", "f32", "float32", "single")),
    1: ElementType("fp64", 8, "D", ("double", "f64", "float64")),
    2: ElementType("complex64", 8, "C", ("complexfloat", "complex<float>", "f32_c", "cf32")),
    3: ElementType("complex128", 16, "Z", ("complexdouble", "complex<double>", "f64_c", "cf64")),
    4: ElementType("fp16", 2, "H", ("half", "f16", "float16")),
    5: ElementType("int8x4", 4, "4xi8"),
    6: ElementType("int32", 4, "I", ("i32", "s32")),
    7: ElementType("bf16", 2, "B", ("bfloat16",)),
    8: ElementType("int8", 1, "I8", ("i8", "s8")),
    9: ElementType("int64", 8, "I64", ("i64", "s64")),
    10: ElementType("xf32", 4, "X", ("xfloat32", "tf32")),
    **dict.fromkeys((11, 15), _FP8),
    **dict.fromkeys((12, 16), _BF8),
    **dict.fromkeys((13, 17), _FP8_BF8),
    **dict.fromkeys((14, 18), _BF8_FP8),
    19: ElementType("fp6", 0.75, "F6", ("float6", "f6", "e2m3")),
    20: ElementType("bf6", 0.75, "B6", ("bfloat6", "e3m2")),
    21: ElementType("fp4", 0.5, "F4", ("float4", "f4", "e2m1", "float4_e2m1fn_x2")),
}
_BY_SPELLING = {name: x for x in BY_CODE.values() for name in (x.label, *x.spellings)}
_COMPLEX = {"complex64": "f32_c", "complex128": "f64_c"}
_FNUZ_ARCHITECTURES = ("gfx940", "gfx941", "gfx942")
_DECORATION = re.compile(r"^(c_|torch\.|tl\.|c10::|at::)|(_?fnuz)?(_r)?$")


@lru_cache(maxsize=256)
def _named(name: str) -> ElementType:
    name = _DECORATION.sub("", name.strip().lower())
    return _BY_SPELLING.get(name, ElementType(name, 1))


def element_type(code_or_name: object) -> ElementType:
    """Return the type for a code or a name. An unknown one keeps its name, and has one byte.

    >>> [element_type(x).label for x in (7, "bf16_r", "torch.bfloat16", "Float8_fnuz")]
    ['bf16', 'bf16', 'bf16', 'fp8']
    """
    if isinstance(code_or_name, int):
        return BY_CODE.get(code_or_name) or ElementType(f"type{code_or_name}", 1)
    return _named(str(code_or_name or ""))


def is_known(name: str) -> bool:
    """Return whether this is the name of an element type that is listed here."""
    return element_type(name).label in _BY_SPELLING


def bench_spelling(name: str, architecture: str = "") -> str:
    """Spell a type for hipblaslt-bench. An 8-bit float is FNUZ if its name or the GPU says so.

    >>> bench_spelling("Half"), bench_spelling("fp8", "gfx942"), bench_spelling("fp8", "gfx950")
    ('f16_r', 'f8_fnuz_r', 'f8_r')
    """
    label = element_type(name).label
    if label in _COMPLEX:
        return _COMPLEX[label]
    stem = re.sub("^fp", "f", re.sub("^int", "i", label))
    is_fnuz = "fnuz" in name.lower() or architecture in _FNUZ_ARCHITECTURES
    return f"{stem}_fnuz_r" if is_fnuz and label in ("fp8", "bf8") else f"{stem}_r"


def inputs(a: ElementType, b: ElementType) -> tuple[ElementType, ElementType]:
    """Return the types of A and B, where either may be given as a mixed type."""
    return _MIXED.get(a, (a, a))[0], _MIXED.get(b, (b, b))[1]


def type_label(a: str, b: str, out: str) -> str:
    """Return `Problem.types` for these element types. It is empty if one of them is unknown."""
    if not (a and b and out):
        return ""
    both = a if a == b else f"{a}*{b}"
    return both if both == out else f"{both}>{out}"


def labels_in(types: str) -> tuple[str, str, str]:
    """Return the types of A, B and the output in a `type_label`, however each is spelled.

    >>> labels_in("half*f8>half")
    ('fp16', 'fp8', 'fp16')
    """
    both, _, out = types.partition(">")
    a, _, b = both.partition("*")
    return element_type(a).label, element_type(b or a).label, element_type(out or a).label
