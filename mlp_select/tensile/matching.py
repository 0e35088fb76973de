"""Tensile's tables of sizes, in a built library or in a logic file, and how each picks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np

from mlp_select.gemm.sizes import Size
from mlp_select.tensile.gridbased import Grid

NO_SOLUTION = -1

# A solution's index, or NO_SOLUTION; or None, where it turns on something that we cannot evaluate.
Pick = int | None
PickFunction = Callable[[Size], Pick]
Verdict = bool | None
CanRun = Callable[[int, Size], Verdict]  # of a solution's index


def cannot_evaluate(size: Size) -> Pick:
    return None


def first_answer(pickers: Sequence[PickFunction]) -> PickFunction:
    """Rows are tried in order, and one that finds nothing passes the size on."""
    return lambda size: next((x for row in pickers if (x := row(size)) != NO_SOLUTION), NO_SOLUTION)


def first_that_runs(indices: Iterable[int], size: Size, can_run: CanRun) -> Pick:
    for index in indices:
        if (verdict := can_run(index, size)) is not False:
            return index if verdict else None
    return NO_SOLUTION


def _equality(
    keys: Sequence[Sequence[int]], indices: Sequence[int], can_run: CanRun
) -> PickFunction:
    entries = defaultdict(list)
    for key, index in zip(keys, indices, strict=True):
        entries[tuple(key)].append(index)
    return lambda size: first_that_runs(entries.get(size, ()), size, can_run)


def _grid(keys: Sequence[Sequence[int]], indices: Sequence[int], can_run: CanRun) -> PickFunction:
    grid = Grid(np.array(keys, np.int64).reshape(len(keys), 4))

    def pick(size: Size) -> Pick:
        may_run = cache(lambda index: can_run(index, size) is not False)
        row = grid.row(size, lambda row: may_run(indices[row]))
        return NO_SOLUTION if row is None else first_that_runs([indices[row]], size, can_run)

    return pick


def _ranges(keys: Sequence[Sequence[int]], indices: Sequence[int], can_run: CanRun) -> PickFunction:
    """A key has a least and a greatest value for each dimension, and -1 is no bound."""
    bounds = np.array(keys, np.int64).reshape(len(keys), 4, 2)
    low, high = bounds[..., 0], bounds[..., 1]

    def pick(size: Size) -> Pick:
        given = np.array([size])
        rows = np.flatnonzero(((low <= given) & ((given <= high) | (high < 0))).all(axis=1))
        holders = {indices[row] for row in rows.tolist()}
        # Which of several ranges the runtime prefers is not known.
        return None if len(holders) > 1 else first_that_runs(holders, size, can_run)

    return pick


def table_picker(
    kind: str, keys: Sequence[Sequence[int]], indices: Sequence[int], can_run: CanRun
) -> PickFunction:
    """For a table of this kind. Origami (`Prediction`) and other models cannot be evaluated."""
    build = {"Equality": _equality, "GridBased": _grid, "Range": _ranges}.get(kind)
    return cannot_evaluate if build is None else build(keys, indices, can_run)
