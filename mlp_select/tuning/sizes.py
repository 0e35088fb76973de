"""Choose the sizes that are worth timing: those that bring the most demand near a measurement."""

import heapq
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from mlp_select.errors import InputError, option
from mlp_select.problems.sizes import find_rows
from mlp_select.problems.space import GEMM, Space

MOST_CANDIDATES = 3000  # The distances between all candidates are held in memory.
_HEAVY_SHARE = 0.95  # The sizes that make up this much of a workload's time are searched first.


def covering(points: np.ndarray, demand: np.ndarray, known: np.ndarray, count: int) -> list[int]:
    """Return up to `count` rows of `points`, the most useful first.

    Each is the one that most lowers the squared distance from a point to the nearest chosen or
    `known` one, summed with the weights `demand`. A gain can only shrink, so few are recomputed.

    >>> covering(np.array([[0.0], [1], [3], [9]]), np.ones(4), np.array([[0.0]]), 2)
    [3, 2]
    """
    if not len(points):
        return []
    apart = cdist(points, points, "sqeuclidean")
    gap = KDTree(known).query(points)[0] ** 2 if len(known) else apart.max(axis=1) + 1
    queue = [(-np.inf, row) for row in range(len(points))]
    chosen: list[int] = []
    while queue and len(chosen) < count:
        _, row = heapq.heappop(queue)
        gain = demand @ np.maximum(gap - apart[row], 0)
        if queue and gain < -queue[0][0]:
            heapq.heappush(queue, (-gain, row))
        else:
            chosen.append(row)
            gap = np.minimum(gap, apart[row])
    return chosen


def most_wanted(
    sizes: Any,
    calls: ArrayLike | None,
    rng: np.random.Generator,
    without: np.ndarray | None = None,
    space: Space = GEMM,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the most called of the distinct `sizes`, encoded, and their summed calls.

    The encoded sizes `without` are left out, and at most `MOST_CANDIDATES` are kept.
    """
    given = space.rows(sizes).reshape(-1, len(space.names))
    demand = np.ones(len(given)) if calls is None else np.asarray(calls, np.float64).ravel()
    if len(demand) != len(given) or not (np.isfinite(demand) & (demand >= 0)).all():
        raise InputError(f"{option('calls')} must be {len(given)} numbers from 0 up, one a size")
    distinct, inverse = np.unique(given, axis=0, return_inverse=True)
    total = np.bincount(inverse, demand, len(distinct)).astype(np.float64)
    rows = np.lexsort((rng.random(len(total)), -total))
    if without is not None:
        rows = rows[find_rows(distinct[rows], without) < 0]
    return distinct[rows[:MOST_CANDIDATES]], total[rows[:MOST_CANDIDATES]]


def size_order(
    sizes: np.ndarray, demand: np.ndarray, called: int, known: np.ndarray, space: Space = GEMM
) -> list[int]:
    """Return the rows outside the mask `known`, in the order in which they are worth timing.

    The first `called` sizes are a workload's own, the heaviest first.
    """
    before = np.cumsum(demand[:called]) - demand[:called]
    heavy = np.flatnonzero((before < _HEAVY_SHARE * demand[:called].sum()) & ~known[:called])
    covered = known.copy()
    covered[heavy] = True
    points, rest = space.aligned_points(sizes), np.flatnonzero(~covered)
    ranked = covering(points[rest], demand[rest], points[covered], len(rest))
    return [*heavy.tolist(), *rest[ranked].tolist()]
