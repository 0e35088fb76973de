"""The problem of each row: a GEMM's size, or the values of the named dimensions."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import Coded
from mlp_select.data.readers.tables.layout import Layout
from mlp_select.data.readers.tables.table import InputTable
from mlp_select.errors import first_few, quote
from mlp_select.problems.space import GEMM, Space


class Sizes(NamedTuple):
    """The problems of a table's rows."""

    coded: Coded
    space: Space
    is_usable: np.ndarray  # It is false for each row whose size is dropped.
    columns: tuple[str, ...]  # These are the names of the dimensions in the table.


def sizes_of(table: InputTable, layout: Layout, log: ReadLog) -> Sizes:
    """Parse the dimensions. Each distinct cell is parsed once, so the time is linear in rows."""
    codes, rows = table.distinct([i for i in layout.size if i is not None])
    numbers, space = table.number_format, GEMM
    parsers: list[Callable[[str], int]]
    if layout.dims:
        space = Space(
            tuple(numbers.dimension(x, rows.parsed(i).values) for i, x in enumerate(layout.dims))
        )
        mixed = [x.name for x in space.dimensions if any(map(numbers.is_number, x.categories))]
        log.add("mixed_dimension", count=len(mixed), detail=first_few(map(quote, mixed)))
        parsers = [partial(numbers.encoded, dimension) for dimension in space.dimensions]
    else:
        batch = [] if None in layout.size else [numbers.whole_or_one]
        parsers = [numbers.whole, numbers.whole, *batch, numbers.whole]
    # These are Python's integers, since a GEMM's dimension may be past 2^63.
    parsed = (rows.parsed(i, parse) for i, parse in enumerate(parsers))
    columns = [np.array(values, object)[own].tolist() for own, values in parsed]
    if None in layout.size:
        columns.insert(layout.size.index(None), [1] * len(rows))
    sizes = list(zip(*columns, strict=True))
    is_usable = np.ones(len(table), bool)
    trial = ReadLog()  # Counting rows takes a pass over them, which good sizes are spared.
    if space.is_gemm and (dropped := [i for i, x in enumerate(sizes) if not trial.admits(x)]):
        counts = np.bincount(codes)
        is_usable = ~np.isin(codes, dropped)
        for i in dropped:
            log.admits(sizes[i], int(rows.lines[i]), counts[i])
            sizes[i] = (1, 1, 1, 1)
    codes, sizes = Coded(codes, sizes).merged()  # 64 and 64.0 are one size.
    return Sizes(Coded(codes, np.array(sizes, np.int64)), space, is_usable, tuple(rows.header))
