"""What tiles and waves say about a pair, for the online model. This needs a GEMM's dimensions."""

from collections.abc import Sequence

import numpy as np

from mlp_select.problems.kernel import Kernel
from mlp_select.problems.space import Space
from mlp_select.surrogate.cost_model import USUAL_CU_COUNT, CostModel, TimedPairs, fit_cost_model
from mlp_select.surrogate.history import History
from mlp_select.surrogate.tiling import dimensions, shapes_of, tiling

FEATURES = 10  # How many `describe` gives.
_COMPARISONS = 256  # The cost model is fitted to this many pairs of timings.
_MOST_WINNERS = 32  # Kernels whose predicted times stand for a problem's best time.


def has_tiles(kernels: Sequence[Kernel], space: Space) -> bool:
    """Return whether the problems have the numbers M, N and K, and any kernel states its tile."""
    numbers = {x.name.lower() for x in space.dimensions if not x.categories}
    return numbers >= {*"mnk"} and any(x.shape.tile_m and x.shape.tile_n for x in kernels)


class TileModel:
    """The kernels' tiles, with a cost model once there are timings to fit one to."""

    def __init__(self, kernels: Sequence[Kernel], space: Space, cu_count: int | None) -> None:
        self._shapes, self._cu_count = shapes_of(kernels), cu_count
        numbers = {x.name.lower(): i for i, x in enumerate(space.dimensions) if not x.categories}
        self._positions = np.array([numbers.get(x, -1) for x in ("m", "n", "batch", "k")])
        self._cost: CostModel | None = None
        self._winners = np.zeros(0, np.int64)

    def _as_gemm(self, sizes: np.ndarray) -> np.ndarray:
        return np.where(self._positions < 0, 1, np.maximum(sizes[..., self._positions], 1))

    def describe(self, sizes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return `[pairs, FEATURES]`, each scaled so that a difference of 1 is a large one."""
        sizes, shapes = self._as_gemm(sizes), self._shapes.take(columns)
        cu_count = self._cost.cu_count if self._cost else self._cu_count or USUAL_CU_COUNT
        counts = tiling(sizes, shapes, cu_count)
        m, n, _, k = dimensions(sizes)
        features = (
            np.log2(counts.load) / 2,
            np.minimum(counts.load, 4) / 2,
            np.log2(counts.steps) / 3,
            np.log2(m / (counts.tiles_m * shapes.tile_m)),
            np.log2(n / (counts.tiles_n * shapes.tile_n)),
            3 * counts.load / counts.waves,
            np.log2(shapes.tile_m * shapes.tile_n) / 2,
            np.log2(shapes.split),
            k % shapes.depth == 0,
            3 * shapes.known,
        )
        return np.column_stack(features)

    def slowdown(self, sizes: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
        """Return the log of the predicted time of each pair over that of the usual winners.

        `sizes` is `[pairs, dimensions]`, or one problem. Without a cost model there is no answer.
        """
        if (cost := self._cost) is None:
            return None

        def time(at: np.ndarray, of: np.ndarray) -> np.ndarray:
            shapes = self._shapes.take(of)
            return cost.times(at, shapes, tiling(at, shapes, cost.cu_count))[2]

        sizes = self._as_gemm(sizes)
        least = time(sizes[..., None, :], self._winners).min(axis=-1)
        # A kernel without a tile is often a library, which picks a fitting tile for each size.
        return np.log(time(sizes, columns) / least) * self._shapes.known[columns]

    def fit(self, history: History, rows: np.ndarray, rng: np.random.Generator) -> None:
        """Fit the cost model to the winners of the problems `rows`, each against another kernel."""
        rows = np.resize(rows, min(_COMPARISONS, 3 * len(rows)))
        columns, seconds = np.zeros((len(rows), 2), np.int64), np.zeros((len(rows), 2))
        for i, row in enumerate(rows):
            tried, times = history.at(row)
            two = np.argsort(times)[[0, rng.integers(1, history.ran[row])]]
            columns[i], seconds[i] = tried[two], times[two]
        sizes = self._as_gemm(history.sizes[rows])[:, None]
        timings = TimedPairs(sizes, self._shapes.take(columns), seconds / np.median(seconds))
        self._cost = fit_cost_model(timings, self._cu_count)
        winners, wins = np.unique(columns[:, 0], return_counts=True)
        self._winners = winners[np.argsort(-wins, kind="stable")[:_MOST_WINNERS]]
