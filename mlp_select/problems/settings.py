"""What tells the kernels of one family apart: settings such as `BLOCK_M=64`, and their shape.

A kernel's shape says how it divides a GEMM into tiles. It comes from the settings or the name.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

Setting = bool | int | float | str | None

_WORDS: dict[str, Setting] = {"true": True, "false": False, "none": None}
_INTEGER = re.compile(r"(0|-?[1-9]\d{0,18})(?:[.,]0+)?", re.ASCII)
_FRACTION = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?", re.ASCII)
_PAIR = re.compile(r"(?<![\w:])([A-Za-z_]\w*)\s*(?:=|: )\s*(\([^()]*\)|\[[^\[\]]*\]|[^\s,;|#]+)")


def typed(text: str) -> Setting:
    """Return the value that the text of a setting spells.

    A table with a gap in a column saves 64 as 64.0, so both are the integer.

    >>> [typed(text) for text in ("64", "64.0", "0.5", "TRUE", "007", "row")]
    [64, 64, 0.5, True, '007', 'row']
    """
    if integer := _INTEGER.fullmatch(text):
        return int(integer[1])
    if _FRACTION.fullmatch(text) and not text.lstrip("-").isdigit() and math.isfinite(float(text)):
        return float(text)
    return _WORDS.get(text.lower(), text)


def _plain(value: object) -> Setting:
    """Return a value that JSON and YAML can hold. Any other object becomes its text."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, str):
        return value  # type: ignore[return-value]
    return value if type(value) is float and math.isfinite(value) else str(value)


class Settings(Mapping[str, Setting]):
    """An immutable mapping of settings. Its order is by name, whatever order it was given in.

    >>> str(Settings({"num_warps": 4, "BLOCK_M": 64}))
    'BLOCK_M=64,num_warps=4'
    """

    def __init__(self, values: Mapping[str, object] | None = None) -> None:
        items = sorted((values or {}).items(), key=lambda item: str(item[0]).lower())
        self._values = {str(name): _plain(value) for name, value in items}

    def __getitem__(self, name: str) -> Setting:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return repr(self._values)

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self._values.items())


def parse_settings(text: str) -> dict[str, Setting]:
    """Return the settings in a text that `str(Settings(...))` wrote."""
    pairs = (pair.partition("=") for pair in re.split(r",(?=[^,=]+=)", text))
    return {name: typed(value) for name, equals, value in pairs if equals}


def split_name(name: str) -> tuple[str, dict[str, Setting]]:
    """Return what is left of a kernel's name without the settings in it, and those settings.

    >>> split_name("gemm#splitK=4"), split_name("BLOCK_M: 64, num_warps: 4")
    (('gemm', {'splitK': 4}), ('', {'BLOCK_M': 64, 'num_warps': 4}))
    """
    if "=" not in name and ": " not in name:
        return name, {}
    pairs = _PAIR.findall(name)
    settings = {setting: typed(value) for setting, value in pairs}
    if len(settings) < len(pairs):  # A name that states a setting twice is only a name.
        return name, {}
    rest = re.sub(r"[\s,;|]*(#|$)", r"\1", _PAIR.sub("", name))
    return "#".join(filter(None, rest.split("#"))), settings


_LARGEST = 1 << 20  # A larger number in a name is an id, not a tile.

# What kernel libraries call each field, in lower case and without punctuation.
_SPELLINGS = {
    "tile_m": "macrotile0 blockm blocksizem tilem tilesizem bm ctam mperblock mblock",
    "tile_n": "macrotile1 blockn blocksizen tilen tilesizen bn ctan nperblock nblock",
    "depth": "depthu blockk blocksizek tilek tilesizek bk ctak kperblock kblock",
    "split": "globalsplitu gsu splitk splitkslices ksplit numksplit kbatch",
    "stream_k": "streamk",
    "warps": "numwarps warps",
    "stages": "numstages stages",
}
_FIELD_OF = {word: field for field, words in _SPELLINGS.items() for word in words.split()}
_NAMED_NUMBER = re.compile(
    "(?<![a-z])(" + "|".join("[-_ ]?".join(word) for word in _FIELD_OF) + r")[-_=: ]*(\d{1,7})"
)
_TENSILE_TILE = re.compile(r"_MT(\d{1,7})x(\d{1,7})x(\d{1,7})")
_TENSILE_SPLIT = re.compile(r"_GSU(\d{1,7})")
_TENSILE_STREAM_K = re.compile(r"_SK(\d)")
_TILE = re.compile(r"(?<!\d)(\d{2,3})x(\d{2,3})[x_](\d{1,3})(?!\d)")  # This is CUTLASS's way.


class KernelShape(NamedTuple):
    """How a kernel divides its work. A field that is None is unknown.

    >>> shape_in_name("Cijk_Ailk_Bljk_HHS_BH_MT128x64x32_GSU4")[:4]
    (128, 64, 32, 4)
    >>> shape_in_name("BLOCK_M=64,BLOCK_N=32,num_warps=4").tile_n
    32
    """

    tile_m: int | None = None
    tile_n: int | None = None
    depth: int | None = None  # One step of the main loop covers this much of K.
    split: int | None = None  # This many workgroups share the K of one tile.
    stream_k: int | None = None  # It is not 0 if the work is spread evenly, whatever the tiles.
    warps: int | None = None
    stages: int | None = None


UNKNOWN_SHAPE = KernelShape()


def _field_of(name: str) -> str | None:
    return _FIELD_OF.get(re.sub(r"[\W_]", "", name.lower()))


def is_shape_parameter(name: str) -> bool:
    """Return whether kernel libraries use this name for a field of `KernelShape`."""
    return _field_of(name) is not None


def shape_of(parameters: Mapping[str, object], known: KernelShape = UNKNOWN_SHAPE) -> KernelShape:
    """Return the shape that named parameters state, such as those of a Triton config.

    Other names and values are ignored, and `known` fills in what the parameters leave out.
    """
    fields = {}
    for name, value in parameters.items():
        field = _field_of(name)
        least = 0 if field == "stream_k" else 1
        if field and isinstance(value, int) and least <= value <= _LARGEST:
            fields[field] = int(value)
    return known._replace(**fields) if fields else known


def shape_in_name(name: str) -> KernelShape:
    """Return the shape that a name states in the style of Tensile, Triton or CUTLASS."""
    if tile := _TENSILE_TILE.search(name):
        found = {"gsu": _TENSILE_SPLIT.search(name), "streamk": _TENSILE_STREAM_K.search(name)}
        numbers = {word: int(match[1]) for word, match in found.items() if match}
    else:
        tile = _TILE.search(name)
        numbers = {word: int(number) for word, number in _NAMED_NUMBER.findall(name.lower())}
    in_tile = dict(zip(("bm", "bn", "bk"), map(int, tile.groups()), strict=True)) if tile else {}
    return shape_of(in_tile | numbers)
