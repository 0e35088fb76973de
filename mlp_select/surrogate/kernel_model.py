"""The teacher that knows the kernels: an analytical time, corrected by a small network.

One model serves all pairs of size and kernel, so a timing of one kernel informs its relatives.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from mlp_select.gemm.kernels import Kernel
from mlp_select.surrogate.cost_model import USUAL_CU_COUNT, CostModel, Timings, fit_cost_model
from mlp_select.surrogate.features import name_features, pair_features
from mlp_select.surrogate.regressor import Regressor, Slope, fit_regressor
from mlp_select.surrogate.targets import Targets
from mlp_select.surrogate.tiling import Shapes, dimensions, shapes_of

_GROUPS, _MEMBERS = 32, 8  # a batch has this many sizes, each with this many kernels
_SURVEYED_GROUPS = 256  # for the analytical model, and to scale the features
_STEPS_AT_ONCE = 50  # batches whose features are computed together
_PAIRS_AT_ONCE = 4096  # in prediction, so that the arrays stay in the cache
# These three were chosen on the A100 and the simulated tables; the results are flat around them.
_SLOW_KERNEL_WEIGHT = 0.02  # a timing is drawn in proportion to its efficiency squared, plus this
_SHARED_ERROR_WEIGHT = 0.2  # an error that all kernels share at a size changes no pick
_NOISE = 0.03  # errors in log time count squared below this, and linearly above


class Pairs(NamedTuple):
    """Turns pairs of size and kernel into a regressor's inputs."""

    shapes: Shapes
    kernel_inputs: np.ndarray  # [kernels, features]
    cost_model: CostModel
    low: np.ndarray  # each pair feature's range in training. It is not extrapolated past that
    high: np.ndarray
    mean: np.ndarray
    gain: np.ndarray  # the inverse of its spread, and 0 if it has none

    def inputs(self, sizes: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`[features, pairs]` and the analytical log time, for `[rows, 4]` by `[rows or 1, n]`."""
        x, log_time = pair_features(sizes[:, None], self.shapes.take(columns), self.cost_model)
        x = x.reshape(len(x), -1)
        np.clip(x, self.low, self.high, out=x)
        x -= self.mean
        x *= self.gain
        return x, log_time


class KernelModel(NamedTuple):
    pairs: Pairs
    correction: Regressor  # of the analytical log time
    failure: Regressor | None = None  # the logit of failing to run

    def predict(self, sizes: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log of the time, and the chance of running, `[sizes, columns]` each."""
        networks = [x for x in (self.correction, self.failure) if x is not None]
        split = len(self.pairs.mean)
        by_kernel = [(self.pairs.kernel_inputs[columns] @ x.first[split:]).T for x in networks]
        log_time, failure = np.full((2, len(sizes), len(columns)), -np.inf, np.float32)
        step = max(_PAIRS_AT_ONCE // len(columns), 1)
        for rows in (slice(start, start + step) for start in range(0, len(sizes), step)):
            x, analytical = self.pairs.inputs(sizes[rows], columns[None])
            for network, own, out in zip(networks, by_kernel, (log_time, failure), strict=False):
                first = network.first[:split].T @ x
                first += np.tile(own, len(analytical))
                out[rows] = network.from_first_layer(first).reshape(analytical.shape)
            log_time[rows] += analytical
        return log_time, expit(-failure)


def _draws(weights: np.ndarray, groups: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Endless rows `[groups, 1]` and columns `[groups, members]`. Each row is as likely."""
    rows, columns = np.nonzero(weights)
    shares = weights[rows, columns] / weights.sum(axis=1, dtype=float)[rows]
    ends = np.cumsum(shares)
    while True:
        within = (np.arange(_MEMBERS) + rng.random((groups, _MEMBERS))) / _MEMBERS
        position = rng.integers(round(ends[-1]), size=(groups, 1)) + within
        cells = np.searchsorted(ends, position).clip(max=len(ends) - 1)
        yield np.stack([rows[cells], columns[cells]])


def _timing_weights(targets: Targets) -> np.ndarray:
    return np.where(targets.known, targets.efficiency**2 + _SLOW_KERNEL_WEIGHT, 0)


def measured_time(targets: Targets, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """In the unit of `KernelModel.predict`, for cells that are known."""
    work = dimensions(targets.sizes[rows]).prod(axis=0, dtype=float)
    speed = targets.efficiency[rows, columns].clip(min=1e-3) * targets.best[rows]
    return work / speed


def describe_pairs(
    targets: Targets, kernels: Sequence[Kernel], cu_count: int | None, rng: np.random.Generator
) -> Pairs:
    """Fit the analytical model, and scale the features."""
    shapes = shapes_of(kernels)
    if not shapes.known.any():
        cu_count = cu_count or USUAL_CU_COUNT
    rows, columns = next(_draws(_timing_weights(targets), _SURVEYED_GROUPS, rng))
    time = measured_time(targets, rows, columns)
    timings = Timings(targets.sizes[rows[:, :1]], shapes.take(columns), time)
    cost_model = fit_cost_model(timings, cu_count)
    rows, columns = next(_draws(targets.known | targets.failed, 8 * _SURVEYED_GROUPS, rng))
    x = pair_features(targets.sizes[rows[:, :1]], shapes.take(columns), cost_model)[0]
    x = x.reshape(len(x), -1)
    low, high, mean, spread = (f(x, axis=1)[:, None] for f in (np.min, np.max, np.mean, np.std))
    gain = (low < high) / np.maximum(spread, 0.1)  # a rare flag is not blown up
    importance = (targets.efficiency**4).sum(axis=0)
    identity = np.arange(len(kernels))[:, None] == np.argsort(-importance, kind="stable")[:96]
    words = name_features(kernels)
    ones = np.ones((len(kernels), 1))
    kernel_inputs = np.hstack([ones, words - words.mean(axis=0), identity], dtype="f")
    return Pairs(shapes, kernel_inputs, cost_model, low, high, mean, gain)


def _time_slope(predicted: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Of a smooth absolute error, less most of what a size's kernels share."""

    def centred(x: np.ndarray) -> np.ndarray:
        return x - x.sum(axis=1, keepdims=True) * ((1 - _SHARED_ERROR_WEIGHT) / _MEMBERS)

    error = centred(predicted - target)
    return centred(error / np.sqrt(error**2 + _NOISE**2))


def _failure_slope(logit: np.ndarray, failed: np.ndarray) -> np.ndarray:
    return expit(logit) - failed


def _fit(
    pairs: Pairs, targets: Targets, steps: int, rng: np.random.Generator, *, failures: bool
) -> Regressor:
    weights = targets.known | targets.failed if failures else _timing_weights(targets)

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for rows, columns in _draws(weights, _STEPS_AT_ONCE * _GROUPS, rng):
            x, analytical = pairs.inputs(targets.sizes[rows[:, 0]], columns)
            x = np.hstack([x.T, pairs.kernel_inputs[columns.ravel()]])
            if failures:
                y = targets.failed[rows, columns]
            else:
                y = np.log(measured_time(targets, rows, columns)) - analytical
            yield from zip(
                np.split(x, _STEPS_AT_ONCE), np.split(y.astype("f"), _STEPS_AT_ONCE), strict=True
            )

    # What is particular to a kernel starts at 0, and so stays small where timings are few.
    spreads = np.zeros(len(pairs.mean) + pairs.kernel_inputs.shape[1], np.float32)
    spreads[: len(pairs.mean)] = 0.5 * len(pairs.mean) ** -0.5
    slope: Slope = _failure_slope if failures else _time_slope
    return fit_regressor(batches(), spreads, steps, slope, rng)


def fit_speed(pairs: Pairs, targets: Targets, steps: int, rng: np.random.Generator) -> KernelModel:
    return KernelModel(pairs, _fit(pairs, targets, steps, rng, failures=False))


def with_failures(
    model: KernelModel, targets: Targets, steps: int, rng: np.random.Generator
) -> KernelModel:
    """The model, which now also knows where kernels cannot run."""
    return model._replace(failure=_fit(model.pairs, targets, steps, rng, failures=True))
