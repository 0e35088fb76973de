"""Which problems are held out together, and in which fold.

A score on a problem whose near-duplicate was trained on says nothing about new problems. So such
problems form a group, which stays on one side. A group's fold follows from a hash of where it lies,
and not from the rest of the table, so the scores of a growing table compare.
"""

import zlib

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.formats import vllm
from mlp_select.problems.sampling import distinct

# Distances are in steps. A step from x leads to x + 1 + x / 14, so it is 1 for small numbers and 7%
# for large ones. Problems within one step of each other are near-duplicates.
_OFFSET = 14
_STEP = np.log1p(1 / _OFFSET) * 1.001
_OTHER_CATEGORY = 100
_NEIGHBOURS = 12  # Each problem is linked to this many at most, which bounds the memory.
# A chain of near-duplicates that is longer than this is a sweep, in whose gaps new problems lie.
# It is cut into cells.
_LONGEST_CHAIN = 16
_CELL = 2
_LARGEST_FOLD = 0.8  # If the hashes put a larger share in one fold, the groups are dealt in turn.


def _points(table: Benchmarks) -> np.ndarray:
    """Return the problems in steps. vLLM's files are predicted whole, so their tokens are 0."""
    steps = np.log1p(table.sizes / _OFFSET) / _STEP
    if table.problem.family == vllm.FAMILY:
        steps *= np.array(table.space.names) != vllm.DIMENSIONS[-1]
    return np.where(table.space.is_number, steps, _OTHER_CATEGORY * table.sizes)


def _anchors(points: np.ndarray) -> np.ndarray:
    """Return for each point the least one of its near-duplicates, or itself if it is in a sweep."""
    first, inverse = distinct(points)
    points, count = points[first], len(first)
    ranks = [*range(1, _NEIGHBOURS + 2)]
    neighbours = KDTree(points).query(points, ranks, distance_upper_bound=1)[1]
    rows, places = np.nonzero(neighbours < count)
    links = sparse.coo_array((np.ones(len(rows)), (rows, neighbours[rows, places])), (count, count))
    chains = connected_components(links, directed=False)[1]
    order = np.argsort(chains, kind="stable")
    starts = np.flatnonzero(np.diff(chains[order], prepend=-1))
    high, low = (f.reduceat(points[order], starts) for f in (np.maximum, np.minimum))
    is_sweep = (high - low).max(axis=1) > _LONGEST_CHAIN
    return np.where(is_sweep[chains, None], points, points[order[starts]][chains])[inverse]


def _cells(table: Benchmarks) -> np.ndarray:
    """Return each problem's cell. A category goes by its text, since its code may change."""
    cells = (_anchors(_points(table)) // _CELL).astype(np.int64)
    for i, dimension in enumerate(table.space.dimensions):
        if dimension.categories:
            digests = np.array([zlib.crc32(x.encode()) for x in dimension.categories])
            cells[:, i] = digests[table.sizes[:, i]]
    return cells


def groups_of(table: Benchmarks) -> np.ndarray:
    """Return a number from 0 up for each problem, which its near-duplicates share.

    >>> sizes = [[m, 64, 1, 64] for m in (512, 513, 520, 1024)]
    >>> groups_of(Benchmarks(sizes, np.ones((4, 1)), ["a"])).tolist()
    [0, 0, 0, 1]
    """
    return distinct(_cells(table))[1]


def places_of(table: Benchmarks, seed: int) -> np.ndarray:
    """Return a random number from 0 to 1 for each problem, which its whole group shares."""
    cells = _cells(table)
    first, inverse = distinct(cells)
    states = (np.random.SeedSequence([seed, *cell]) for cell in cells[first].tolist())
    return np.array([state.generate_state(1)[0] / 2**32 for state in states])[inverse]


def folds_of(table: Benchmarks, folds: int, seed: int) -> list[np.ndarray]:
    """Return the rows of each fold that has any. There are at least two, if there are two rows."""
    places = places_of(table, seed)
    numbers = (places * folds).astype(np.int64)
    if np.bincount(numbers).max() > _LARGEST_FOLD * len(numbers):
        turns = np.unique(places, return_inverse=True)[1]
        numbers = (turns if turns.any() else distinct(table.sizes)[1]) % folds
    return [np.flatnonzero(numbers == number) for number in np.unique(numbers)]
