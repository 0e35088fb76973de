"""Which sizes are worth timing: those that bring the most demand close to a measurement."""

import heapq
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from mlp_select.errors import InputError, option
from mlp_select.gemm.sizes import as_sizes, find_rows
from mlp_select.surrogate.sampling import alignment

MOST_CANDIDATES = 3000  # the distances between them are held in memory


def places(sizes: np.ndarray) -> np.ndarray:
    """Sizes as points, in octaves. Alignment counts half, up to the widest vector load."""
    return np.hstack([np.log2(sizes), np.log2(np.minimum(alignment(sizes[:, [0, 1, 3]]), 16)) / 2])


def covering(points: np.ndarray, demand: np.ndarray, known: np.ndarray, count: int) -> list[int]:
    """Up to `count` rows of `points`, the most useful first.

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
    sizes: ArrayLike,
    calls: ArrayLike | None,
    rng: np.random.Generator,
    without: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct sizes and their summed calls, the highest first, and not too many."""
    given = as_sizes(sizes).reshape(-1, 4).astype(np.int64)
    demand = np.ones(len(given)) if calls is None else np.asarray(calls, np.float64).ravel()
    if len(demand) != len(given) or not (np.isfinite(demand) & (demand >= 0)).all():
        raise InputError(f"{option('calls')} must be {len(given)} numbers from 0 up, one a size")
    distinct, inverse = np.unique(given, axis=0, return_inverse=True)
    total = np.bincount(inverse, demand, len(distinct)).astype(np.float64)
    rows = np.lexsort((rng.random(len(total)), -total))
    if without is not None:
        rows = rows[find_rows(distinct[rows], without) < 0]
    return distinct[rows[:MOST_CANDIDATES]], total[rows[:MOST_CANDIDATES]]


def choose_sizes(
    sizes: np.ndarray,
    demand: np.ndarray,
    known: np.ndarray,
    count: int,
    describe: Callable[[np.ndarray], np.ndarray] = places,
) -> list[int]:
    """Up to `count` rows of `sizes` that are not among the sizes `known`, the most useful first."""
    rows = np.flatnonzero(find_rows(sizes, known) < 0)
    return rows[covering(describe(sizes[rows]), demand[rows], describe(known), count)].tolist()
