"""An analytical model of a kernel's time: a sum of counted costs, each with a fitted price."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from mlp_select.surrogate.tiling import Shapes, Tiling, dimensions, tiling

USUAL_CU_COUNT = 108  # A middling number of compute units, for tables that say nothing about it.
_CU_COUNTS = range(4, 321, 2)  # GPUs have an even number of compute units, today at most 304.
_SCREENING_GROUPS, _FINALISTS = 64, 10  # All counts are tried on a few groups, the best on all.


class TimedPairs(NamedTuple):
    """Pairs of size and kernel, in groups that share a size."""

    sizes: np.ndarray  # [groups, 1, 4]
    shapes: Shapes  # [groups, members]
    time: np.ndarray  # [groups, members], in any unit.


def costs(sizes: np.ndarray, shapes: Shapes, counts: Tiling) -> list[np.ndarray]:
    """Count what takes time: two costs of launching, three of memory, then the work on tiles."""
    m, n, batch, k = dimensions(sizes)
    is_split = (shapes.split > 1).astype(np.float32)
    area = shapes.tile_m * shapes.tile_n
    products, loads = area * shapes.depth, (shapes.tile_m + shapes.tile_n) * shapes.depth
    in_waves, in_all = counts.waves * counts.steps, counts.load * counts.steps
    launch = [np.ones_like(is_split), is_split]
    memory = [batch * k * (m + n), batch * m * n, batch * m * n * (shapes.split * is_split)]
    each_wave = [counts.waves, counts.waves * area]
    each_step = [in_waves, in_waves * products, in_waves * loads]
    shared_units = [in_all * products, in_all * loads]  # A unit can hold several workgroups.
    latency = [counts.steps, counts.steps * loads]
    return [*launch, *memory, *each_wave, *each_step, *shared_units, *latency]


class CostModel(NamedTuple):
    """The number of compute units, and the time that one unit of each of `costs` takes."""

    cu_count: int
    prices: np.ndarray

    def times(self, sizes: np.ndarray, shapes: Shapes, counts: Tiling) -> list[np.ndarray]:
        """Return the time of launching, the time of memory traffic, and the total time."""
        zeros = np.zeros_like(counts.load)
        parts = [
            price * cost if price else zeros
            for price, cost in zip(self.prices, costs(sizes, shapes, counts), strict=True)
        ]
        launch, memory = sum(parts[:2], zeros), sum(parts[2:5], zeros)
        return [launch, memory, sum(parts[5:], launch + memory)]


def _fit_prices(timings: TimedPairs, cu_count: int, passes: int = 2) -> tuple[CostModel, float]:
    """Fit prices by non-negative least squares. Also return the error left within the groups."""
    sizes, shapes, time = timings
    columns = np.broadcast_arrays(*costs(sizes, shapes, tiling(sizes, shapes, cu_count)))
    relative = (np.stack(columns, axis=-1, dtype=float) / time[..., None]).reshape(time.size, -1)
    ratio = np.ones(time.size)
    for _ in range(passes):  # Reweighting makes too fast and too slow count alike.
        weight = ratio**-0.5
        weighted = relative * weight[:, None]
        norms = np.maximum(np.linalg.norm(weighted, axis=0), np.finfo(float).tiny)
        prices = nnls(weighted / norms, weight, maxiter=1000)[0] / norms
        ratio = np.maximum(relative @ prices, 1e-3)
    error = np.log(ratio).reshape(time.shape).var(axis=1).mean()
    prices[0] = max(prices[0], 1e-3 * time.min())  # No predicted time may be 0.
    return CostModel(cu_count, prices.astype(np.float32)), float(error)


def fit_cost_model(timings: TimedPairs, cu_count: int | None) -> CostModel:
    """Fit the model. Without a `cu_count`, search for the one that explains the timings best."""
    if cu_count is not None:
        return _fit_prices(timings, cu_count)[0]
    first = np.arange(min(len(timings.time), _SCREENING_GROUPS))
    few = TimedPairs(timings.sizes[first], timings.shapes.take(first), timings.time[first])
    ranked = sorted(_CU_COUNTS, key=lambda count: _fit_prices(few, count, passes=1)[1])
    return min((_fit_prices(timings, x) for x in ranked[:_FINALISTS]), key=lambda x: x[1])[0]
