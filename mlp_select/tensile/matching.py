"""How Tensile's tables of sizes pick, in a built library or in a logic file."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np

from mlp_select.gemm.sizes import Size
from mlp_select.tensile.gridbased import Grid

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
