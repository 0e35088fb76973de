"""Tensile's GridBased rule, which gives a size the kernel of a nearby row in a table."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np

from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.predicates import ANY_SIZE, can_run
from mlp_select.gemm.sizes import as_int32

_Key = tuple[int, ...]


def _group(rows: list[_Key], start: int, size: _Key) -> tuple[int, int]:
    """Return the rows from `start` on whose M, then N, then batch is the size's, rounded up."""
    low, high = start, len(rows)
    prefix: _Key = ()
    for wanted in size[:3]:
        found = min(bisect_left(rows, (*prefix, wanted), low, high), high - 1)
        value = rows[found][len(prefix)]
        low, high = (bisect_left(rows, (*prefix, x), low, high) for x in (value, value + 1))
        prefix = (*prefix, value)
    return low, high


def _search(rows: list[_Key], size: _Key, usable: Callable[[int], bool]) -> int | None:
    start = low = 0
    while start < len(rows):
        low, start = _group(rows, start, size)
        by_distance = sorted(range(low, start), key=lambda i: (abs(rows[i][3] - size[3]), -i))
        if (row := next(filter(usable, by_distance), None)) is not None:
            return row
    return next(filter(usable, reversed(range(low))), None)


class Grid:
    """A table's sizes `[rows, 4]`, sorted as Tensile's loader sorts them."""

    def __init__(self, sizes: np.ndarray) -> None:
        self._order = np.lexsort(sizes.T[::-1]).tolist()
        self._rows = list(map(tuple, sizes[self._order].tolist()))
        self._has_batches = bool((sizes[:, 2] > 1).any())

    def row(self, size: Sequence[int], usable: Callable[[int], bool]) -> int | None:
        """Return the row that answers for a size, among those whose kernel is `usable` for it."""

        def search(key: _Key) -> int | None:
            return _search(self._rows, key, lambda row: usable(self._order[row]))

        m, n, batch, k = size
        row = search((m, n, batch, k)) if self._has_batches or batch == 1 else None
        if batch > 1 and (row is None or self._rows[row][2] == 1):
            row = search((m * batch, n, 1, k) if m > n else (m, n * batch, 1, k))
        return None if row is None else self._order[row]


def gridbased_picks(
    grid: np.ndarray, winners: np.ndarray, kernels: Sequence[Kernel], sizes: np.ndarray
) -> np.ndarray:
    """Return each size's position in `kernels`, or -1. `winners` has one for each `grid` row."""
    table, kernel_of = Grid(grid), winners.tolist()

    def pick(size: list[int], in_int32: list[int]) -> int:
        def usable(row: int) -> bool:
            rule = kernels[kernel_of[row]].rule
            return rule is ANY_SIZE or bool(can_run(rule, in_int32))

        row = table.row(size, usable)
        return -1 if row is None else kernel_of[row]

    return np.array(list(map(pick, sizes.tolist(), as_int32(sizes).tolist())), np.int64)
