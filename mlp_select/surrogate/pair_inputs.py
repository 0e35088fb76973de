"""The inputs of the teacher's network, and the first estimate of time that the network corrects."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.problems.kernel import Kernel
from mlp_select.problems.space import Space
from mlp_select.surrogate import features
from mlp_select.surrogate.cost_model import USUAL_CU_COUNT, CostModel, TimedPairs, fit_cost_model
from mlp_select.surrogate.pair_network import MEMBERS
from mlp_select.surrogate.targets import Targets
from mlp_select.surrogate.tiling import Shapes, dimensions, shapes_of

_SURVEYED_GROUPS = 256  # Problems drawn to fit the cost model. Scaling draws eight times as many.
_MOST_IDENTITIES = 96  # Only the best kernels get an input of their own, because each costs time.
_LEAST_SPREAD = 0.1  # Standardising must not blow up a rare flag.
# These were chosen on the A100 and the simulated tables, and the results are flat around them.
_SLOW_KERNEL_WEIGHT = 0.02  # A timing is drawn in proportion to its efficiency squared, plus this.
SHARED_ERROR_WEIGHT = 0.2  # An error that all kernels share at a problem changes no pick.

# How much slower than the best kernel a prior expects each kernel to be, as a logarithm. It maps
# problems `[rows, dimensions]` and columns `[rows or 1, n]` to `[rows, n]`.
Slowdown = Callable[[np.ndarray, np.ndarray], np.ndarray]
HOPELESS = 2.25  # The largest slowdown, about a tenth of the speed. It includes failing to run.


def slowdown_of(prior: Slowdown | None, sizes: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the prior's slowdown as `[1, rows, n]`, or `[0, rows, n]` if there is no prior."""
    if prior is None:
        return np.zeros((0, len(sizes), columns.shape[1]), np.float32)
    return prior(sizes, columns)[None]


def draws(weights: np.ndarray, groups: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield rows and columns `[2, groups, MEMBERS]`. Each row that has a weight is as likely."""
    rows, columns = np.nonzero(weights)
    shares = weights[rows, columns] / weights.sum(axis=1, dtype=float)[rows]
    ends = np.cumsum(shares)
    while True:
        within = (np.arange(MEMBERS) + rng.random((groups, MEMBERS))) / MEMBERS
        position = rng.integers(round(ends[-1]), size=(groups, 1)) + within
        cells = np.searchsorted(ends, position).clip(max=len(ends) - 1)
        yield np.stack([rows[cells], columns[cells]])


def timing_weights(targets: Targets) -> np.ndarray:
    """Return how much each timing counts. The fast kernels matter most."""
    return np.where(targets.known, targets.efficiency**2 + _SLOW_KERNEL_WEIGHT, 0)


def measured_time(targets: Targets, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the time of cells that are known, in an arbitrary unit."""
    speed = targets.efficiency[rows, columns].clip(min=1e-3) * targets.best[rows]
    if not targets.space.is_gemm:
        return 1 / speed.astype(float)
    return dimensions(targets.sizes[rows]).prod(axis=0, dtype=float) / speed


def centred(x: np.ndarray) -> np.ndarray:
    """Remove most of the mean over the last axis, which holds the kernels of one problem."""
    return x - (1 - SHARED_ERROR_WEIGHT) * x.mean(axis=-1, keepdims=True)


class PairInputs(NamedTuple):
    """Turns pairs of problem and kernel into the inputs of a `PairNetwork`."""

    space: Space
    shapes: Shapes
    kernel_inputs: np.ndarray  # [kernels, inputs]
    cost_model: CostModel | None  # Only GEMMs have one.
    prior: Slowdown | None
    coefficients: np.ndarray | None = None  # They weight the terms of the first estimate.
    # Each feature's lowest and highest value in training, its mean, and one over its spread.
    scaling: np.ndarray = np.zeros((4, 0, 1))

    @property
    def trust(self) -> float:
        """The share of the prior's differences between kernels that the timings bear out."""
        return 0.0 if self.prior is None or self.coefficients is None else self.coefficients[0]

    def unscaled(
        self, sizes: np.ndarray, columns: np.ndarray, slowdown: np.ndarray
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the features and the terms of the first estimate, which broadcast to the pairs."""
        if self.cost_model is None:
            of_problem = features.coordinates(sizes, self.space).T[..., None]
            return [*slowdown, *of_problem], [*slowdown, *of_problem]
        shapes = self.shapes.take(columns)
        x, log_time = features.pair_features(sizes[:, None], shapes, self.cost_model)
        # Where the prior replaces the cost model, these terms supply the time that kernels share.
        logs = [*np.log2(dimensions(sizes))[..., None]] if len(slowdown) else []
        return [*slowdown, *x], [*slowdown, log_time, *logs]

    def of(
        self, sizes: np.ndarray, columns: np.ndarray, slowdown: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs `[features, pairs]` and the first estimate of log time `[rows, n]`.

        The pairs are the problems `[rows, dimensions]` with the kernels `[rows or 1, n]`.
        """
        unscaled, terms = self.unscaled(sizes, columns, slowdown)
        estimate = np.zeros((len(sizes), columns.shape[1]), np.float32)
        if self.coefficients is None:
            estimate += terms[0]
        else:
            for coefficient, term in zip(self.coefficients, [*terms, 1], strict=True):
                estimate += coefficient * term
            unscaled.append(estimate)
        x = np.stack(np.broadcast_arrays(*unscaled), dtype=np.float32).reshape(len(unscaled), -1)
        if self.scaling.size:
            low, high, mean, gain = self.scaling
            np.clip(x, low, high, out=x)  # The network must not extrapolate.
            x -= mean
            x *= gain
        return x, estimate


def _kernel_inputs(kernels: Sequence[Kernel], targets: Targets) -> np.ndarray:
    """Return for each kernel a 1, the words of its name, its settings and its identity."""
    best = np.argsort(-(targets.efficiency**4).sum(axis=0), kind="stable")[:_MOST_IDENTITIES]
    words = features.name_features(kernels)
    # A GEMM's features hold the kernel's shape already.
    settings = [] if targets.space.is_gemm else [features.setting_features(kernels)]
    identity = np.arange(len(kernels))[:, None] == best
    parts = [np.ones((len(kernels), 1)), words - words.mean(axis=0), *settings, identity]
    return np.hstack(parts, dtype=np.float32)


def _least_squares(inputs: PairInputs, targets: Targets, rng: np.random.Generator) -> np.ndarray:
    """Fit the first estimate of log time. This decides how far a prior is trusted."""
    rows, columns = next(draws(timing_weights(targets), 8 * _SURVEYED_GROUPS, rng))
    sizes = targets.sizes[rows[:, 0]]
    terms = inputs.unscaled(sizes, columns, slowdown_of(inputs.prior, sizes, columns))[1]
    log_time = np.log(measured_time(targets, rows, columns))
    y, *x = centred(np.stack(np.broadcast_arrays(log_time, *terms, 1))).reshape(len(terms) + 2, -1)
    return np.linalg.lstsq(np.transpose(x), y, rcond=1e-6)[0].astype(np.float32)


def fit_pair_inputs(
    targets: Targets,
    kernels: Sequence[Kernel],
    cu_count: int | None,
    prior: Slowdown | None,
    rng: np.random.Generator,
) -> PairInputs:
    """Fit the first estimate of time, and the scaling of the features."""
    shapes, cost_model = shapes_of(kernels), None
    if targets.space.is_gemm:
        rows, columns = next(draws(timing_weights(targets), _SURVEYED_GROUPS, rng))
        time = measured_time(targets, rows, columns)
        timings = TimedPairs(targets.sizes[rows[:, :1]], shapes.take(columns), time)
        unknown = None if shapes.known.any() else USUAL_CU_COUNT
        cost_model = fit_cost_model(timings, cu_count or unknown)
    inputs = PairInputs(targets.space, shapes, _kernel_inputs(kernels, targets), cost_model, prior)
    if cost_model is None or prior is not None:
        inputs = inputs._replace(coefficients=_least_squares(inputs, targets, rng))

    rows, columns = next(draws(targets.known | targets.failed, 8 * _SURVEYED_GROUPS, rng))
    sizes = targets.sizes[rows[:, 0]]
    x = inputs.of(sizes, columns, slowdown_of(inputs.prior, sizes, columns))[0]
    low, high, mean, spread = (f(x, axis=1)[:, None] for f in (np.min, np.max, np.mean, np.std))
    gain = (low < high) / np.maximum(spread, _LEAST_SPREAD)
    return inputs._replace(scaling=np.stack([low, high, mean, gain]))
