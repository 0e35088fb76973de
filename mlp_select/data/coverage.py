"""How much of the best speed a subset of the kernels can reach, and the subsets that reach most."""

from collections.abc import Sequence

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, efficiency_of
from mlp_select.problems.predicates import can_run_table

_LEAST_MEAN_GAIN = 1e-4  # A kernel is kept if it adds this much mean efficiency.
SIZE_GAIN = 0.05  # It is also kept if it adds this much on a single problem.
_MOST_CELLS = 20_000_000  # A larger table is thinned to this many cells, to bound the memory.
_MOST_FOR_SWAPS = 32  # With more kernels than this, swapping one gains next to nothing.


def row_weights(benchmarks: Benchmarks) -> np.ndarray:
    """Return each problem's weight. Only half follows the calls, so no problem is given up."""
    even = np.full(len(benchmarks.sizes), 1 / len(benchmarks.sizes))
    if benchmarks.calls is None or not benchmarks.calls.any():
        return even
    return (even + benchmarks.calls / benchmarks.calls.sum()) / 2


def efficiency_table(benchmarks: Benchmarks, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return what each kernel would score as the pick `[rows, columns]`, and the rows' weights."""
    rows = np.arange(
        0, len(benchmarks.sizes), 1 + len(benchmarks.sizes) * len(columns) // _MOST_CELLS
    )
    speed, weights = benchmarks.speed[np.ix_(rows, columns)], row_weights(benchmarks)[rows]
    runs = can_run_table([benchmarks.solutions[i].rule for i in columns], benchmarks.sizes[rows])
    efficiency = efficiency_of(speed, benchmarks.best[rows, None]) * runs
    return efficiency, (weights / weights.sum()).astype(np.float32)


def _gains(efficiency: np.ndarray, chosen: Sequence[int]) -> np.ndarray:
    reached = efficiency[:, chosen].max(axis=1, keepdims=True, initial=0)
    return np.maximum(efficiency - reached, 0)


def greedy(
    efficiency: np.ndarray,
    weights: np.ndarray,
    start: Sequence[int],
    most: int,
    size_gain: float = SIZE_GAIN,
) -> list[int]:
    """Add to `start` whichever kernel gains the most, until there are `most` or none gains much."""
    chosen = list(start[:most])
    gains = _gains(efficiency, chosen)
    while len(chosen) < most:
        best = int((mean := weights @ gains).argmax())
        if mean[best] < _LEAST_MEAN_GAIN:
            best = int((largest := gains.max(axis=0)).argmax())
            if largest[best] < size_gain:
                break
        chosen.append(best)
        rows = np.flatnonzero(gains[:, best])
        gains[rows] = np.maximum(gains[rows] - gains[rows, best][:, None], 0)
    return chosen


def best_subset(
    efficiency: np.ndarray,
    weights: np.ndarray,
    required: Sequence[int],
    most: int,
    size_gain: float,
) -> list[int]:
    """Choose kernels with `greedy`, and then swap one for another for as long as that helps."""
    chosen = greedy(efficiency, weights, required, most, size_gain)
    improved = len(chosen) == most <= _MOST_FOR_SWAPS
    while improved:
        improved = False
        for slot in range(len(required), len(chosen)):
            mean = weights @ _gains(efficiency, chosen[:slot] + chosen[slot + 1 :])
            if mean.max() > mean[chosen[slot]] + 1e-6:
                chosen[slot], improved = int(mean.argmax()), True
    return chosen
