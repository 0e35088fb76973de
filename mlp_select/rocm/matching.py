"""How Tensile's tables of sizes pick, in a built library or in a logic file.

A table answers a size that it lists, or gives a size the kernel of a nearby row.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np

from mlp_select.problems.kernel import Kernel
from mlp_select.problems.predicates import ANY_SIZE, can_run
from mlp_select.problems.sizes import Size, as_int32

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


NO_SOLUTION = -1

# A pick is a solution's index or NO_SOLUTION. It is None if it depends on something unknown here.
Pick = int | None
PickFunction = Callable[[Size], Pick]
Verdict = bool | None  # None means that it cannot be known.
CanRun = Callable[[int, Size], Verdict]  # It takes a solution's index.


def cannot_evaluate(size: Size) -> Pick:
    """Stand in for a row whose picks cannot be worked out here."""
    return None


def first_answer(pickers: Sequence[PickFunction]) -> PickFunction:
    """Combine rows. They are tried in order, and one that finds nothing passes the size on."""
    return lambda size: next((x for row in pickers if (x := row(size)) != NO_SOLUTION), NO_SOLUTION)


def first_that_runs(indices: Iterable[int], size: Size, can_run: CanRun) -> Pick:
    """Return the first of these solutions that runs the size, or None if that is in doubt."""
    for index in indices:
        if (verdict := can_run(index, size)) is not False:
            return index if verdict else None
    return NO_SOLUTION


def _equality(
    keys: Sequence[Sequence[int]], indices: Sequence[int], can_run: CanRun
) -> PickFunction:
    """Pick from a table of exact sizes. Of entries with one key, only the first is tried."""
    entries: dict[tuple[int, ...], list[int]] = {}
    for key, index in zip(keys, indices, strict=True):
        entries.setdefault(tuple(key), [index])
    return lambda size: first_that_runs(entries.get(size, ()), size, can_run)


def _grid(keys: Sequence[Sequence[int]], indices: Sequence[int], can_run: CanRun) -> PickFunction:
    grid = Grid(np.array(keys, np.int64).reshape(len(keys), 4))

    def pick(size: Size) -> Pick:
        may_run = cache(lambda index: can_run(index, size) is not False)
        row = grid.row(size, lambda row: may_run(indices[row]))
        return NO_SOLUTION if row is None else first_that_runs([indices[row]], size, can_run)

    return pick


def _ranges(keys: Sequence[Sequence[int]], indices: Sequence[int], can_run: CanRun) -> PickFunction:
    """Pick from a table whose keys have each dimension's least and greatest value, or -1.

    Of the ranges that hold a size, only the first in the order of the keys is tried.
    """
    bounds = np.array(keys, np.int64).reshape(len(keys), 4, 2)
    low, high = bounds[..., 0], bounds[..., 1]

    def pick(size: Size) -> Pick:
        given = np.array([size])
        rows = np.flatnonzero(((low <= given) & ((given <= high) | (high < 0))).all(axis=1))
        first = sorted(rows.tolist(), key=lambda row: tuple(keys[row]))[:1]
        return first_that_runs([indices[row] for row in first], size, can_run)

    return pick


def table_picker(
    kind: str, keys: Sequence[Sequence[int]], indices: Sequence[int], can_run: CanRun
) -> PickFunction:
    """Return the function that picks from a table. Models such as Origami cannot be evaluated."""
    build = {"Equality": _equality, "GridBased": _grid, "Range": _ranges}.get(kind)
    return cannot_evaluate if build is None else build(keys, indices, can_run)
