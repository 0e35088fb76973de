"""The problem of each row: a GEMM's size, or the values of the named dimensions."""

from functools import partial
from typing import NamedTuple

import numpy as np

from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import Coded
from mlp_select.data.readers.tables.layout import Layout
from mlp_select.data.readers.tables.table import Table
from mlp_select.errors import InputError
from mlp_select.files.fields import plain_spaces
from mlp_select.space.dimension import Dimension
from mlp_select.space.space import GEMM, Space

# A dimension with over this many numbers for each word is a number, and the words are typing
# errors. One such as `window`, with "none", 128 and 256, is a category.
_NUMBERS_FOR_EACH_WORD = 4


class Sizes(NamedTuple):
    """The problems of a table's rows."""

    coded: Coded
    space: Space
    is_usable: np.ndarray  # It is false for each row whose size is dropped.
    columns: tuple[str, ...]  # These are the names of the dimensions in the table.


def _dimension(name: str, rows: Table, column: int) -> Dimension:
    def filled(cell: str) -> str:
        if not (text := plain_spaces(cell)):
            raise InputError("a dimension has no value")
        return text

    cells = rows.parsed(column, filled).values
    numbers = sum(map(rows.number_format.is_number, cells))
    is_number = numbers > _NUMBERS_FOR_EACH_WORD * (len(cells) - numbers)
    return Dimension(name) if is_number else Dimension.of(name, cells)


def sizes_of(table: Table, layout: Layout, log: ReadLog) -> Sizes:
    """Parse the dimensions. Each distinct cell is parsed once, so the time is linear in rows."""
    codes, rows = table.distinct([i for i in layout.size if i is not None])
    numbers, space = table.number_format, GEMM
    if layout.dims:
        space = Space(tuple(_dimension(name, rows, i) for i, name in enumerate(layout.dims)))
        parsers = [partial(numbers.encoded, dimension) for dimension in space.dimensions]
    else:
        parsers = [partial(x) for x in (numbers.whole, numbers.whole, numbers.batch, numbers.whole)]
        parsers = [parse for parse, i in zip(parsers, layout.size, strict=True) if i is not None]
    # These are Python's integers, since a GEMM's dimension may be past 2^63.
    parsed = (rows.parsed(i, parse) for i, parse in enumerate(parsers))
    columns = [np.array(values, object)[own].tolist() for own, values in parsed]
    if None in layout.size:
        columns.insert(layout.size.index(None), [1] * len(rows))
    sizes = list(zip(*columns, strict=True))
    is_usable = np.ones(len(table), bool)
    if space.is_gemm and (dropped := [i for i, x in enumerate(sizes) if not ReadLog().admits(x)]):
        counts = np.bincount(codes)
        is_usable = ~np.isin(codes, dropped)
        for i in dropped:
            log.admits(sizes[i], int(rows.lines[i]), counts[i])
            sizes[i] = (1, 1, 1, 1)
    codes, sizes = Coded(codes, sizes).merged()  # 64 and 64.0 are one size.
    return Sizes(Coded(codes, np.array(sizes, np.int64)), space, is_usable, tuple(rows.header))
