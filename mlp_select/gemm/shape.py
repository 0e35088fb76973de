"""A kernel's shape: how it divides a size into tiles. It comes from parameters or from a name."""

import re
from collections.abc import Mapping
from typing import NamedTuple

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
_PAIR = re.compile(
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
        numbers = {word: int(number) for word, number in _PAIR.findall(name.lower())}
    in_tile = dict(zip(("bm", "bn", "bk"), map(int, tile.groups()), strict=True)) if tile else {}
    return shape_of(in_tile | numbers)
