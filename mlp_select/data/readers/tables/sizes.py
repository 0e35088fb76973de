"""The size of each row."""

from typing import NamedTuple

import numpy as np

from mlp_select.data.notes import ReadLog
from mlp_select.data.readers.csv_text import is_blank
from mlp_select.data.readers.tables.layout import Layout
from mlp_select.data.readers.tables.table import Table, combinations
from mlp_select.gemm.sizes import INT64_MAX, flops

_BATCH = 2


class Sizes(NamedTuple):
    codes: np.ndarray  # for each row a position in `distinct`
    distinct: np.ndarray  # [sizes, 4]
    is_usable: np.ndarray  # [sizes]


def dimensions(table: Table, layout: Layout) -> list[tuple[np.ndarray, list[int]]]:
    """`Table.parsed` for M, N, batch and K. A batch that is absent or blank is 1."""
    whole = table.number_format.whole

    def batch(cell: str) -> int:
        return 1 if is_blank(cell) else whole(cell)

    absent = (np.broadcast_to(np.int32(0), len(table)), [1])
    return [
        absent if i is None else table.parsed(i, batch if place == _BATCH else whole)
        for place, i in enumerate(layout.size)
    ]


def _by_value(codes: np.ndarray, numbers: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """With one code for 64 and 64.0. As Python ints, since a number may be past 2^63."""
    code_of: dict[int, int] = {}
    same = np.array([code_of.setdefault(x, len(code_of)) for x in numbers], np.int32)
    return codes if len(code_of) == len(numbers) else same[codes], np.array(list(code_of), object)


def sizes_of(table: Table, layout: Layout, log: ReadLog) -> Sizes:
    parts = [_by_value(*dimension) for dimension in dimensions(table, layout)]
    codes, firsts = combinations([(own, len(numbers)) for own, numbers in parts], len(table))
    exact = np.stack([numbers[own[firsts]] for own, numbers in parts], axis=1)
    rough = exact.astype(np.float64)
    is_bad = rough.min(axis=1) < 1
    is_large = ~is_bad & (flops(rough) > INT64_MAX)  # that is twice the product
    is_large[is_large] = exact[is_large].prod(axis=1) > INT64_MAX
    for kind, dropped in (("bad_dimension", is_bad), ("too_large", is_large)):
        if dropped.any():
            log.add(kind, table.line(dropped[codes]), np.count_nonzero(dropped[codes]))
    is_usable = ~(is_bad | is_large)
    return Sizes(codes, np.where(is_usable[:, None], exact, 1).astype(np.int64), is_usable)
