"""The part of the teacher that knows the kernels: an estimate of time, corrected by a network.

One model serves all pairs of problem and kernel, so a timing of one kernel informs its relatives.
JAX and optax train the network. Predictions run in NumPy, whose arrays may have any shape without
a compile.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.linalg import block_diag
from scipy.special import expit

from mlp_select.model.network import Array
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.kernel_list import KernelList
from mlp_select.problems.space import Space
from mlp_select.surrogate.features import (
    USUAL_CU_COUNT,
    CostModel,
    Shapes,
    TimedPairs,
    dimensions,
    fit_cost_model,
    name_features,
    pair_features,
    setting_features,
    shapes_of,
)
from mlp_select.surrogate.gradients import COMPILER_OPTIONS, COMPILING, count_parts, mean_over_parts
from mlp_select.surrogate.targets import Targets

GROUPS = 32  # A batch has this many problems.
MEMBERS = 8  # Each of them has this many kernels.
STEPS_AT_ONCE = 50  # One call of the compiled loop takes this many steps.
INPUT_BUCKET = 64  # Inputs are padded to a multiple of this, so that tables share compiled code.

# These come from five-fold runs on the A100 and the simulated tables. Half or twice any of them
# changes the teacher's mean efficiency by less than 0.002.
_WIDTH = 32
_LEARNING_RATE = 0.015
_WEIGHT_DECAY = 0.1
_WARM_UP_STEPS = 30
_ADAM_B2 = 0.99

# The loss of a batch, from the outputs and the targets, which are `[groups, MEMBERS]` each.
PairLoss = Callable[[jax.Array, jax.Array], jax.Array]


class PairNetwork(NamedTuple):
    """`h = relu(x @ first)`, then `(h + relu(h @ second + bias)) @ last`. One input must be 1."""

    first: Array
    second: Array
    bias: Array
    last: Array

    def outputs(self, first_layer: Array, xp: Any = np) -> Any:
        """Return the outputs given `x @ first`, which callers can often compute in parts."""
        hidden = xp.maximum(first_layer, 0)
        return (hidden + xp.maximum(hidden @ self.second + self.bias[None], 0)) @ self.last


def averaged(networks: Sequence[PairNetwork]) -> PairNetwork:
    """Return one wider network whose output is the mean of the outputs of `networks`."""
    first, second, bias, last = zip(*networks, strict=True)
    return PairNetwork(
        np.hstack(first), block_diag(*second), np.hstack(bias), np.hstack(last) / len(networks)
    )


def _network(weights: Array) -> PairNetwork:
    """Split one matrix into the layers. The optimiser compiles faster for a single array."""
    width = weights.shape[1]
    return PairNetwork(weights[: -width - 2], weights[-width - 2 : -2], weights[-2], weights[-1])


def _optimiser(rate: Array | float) -> optax.GradientTransformation:
    return optax.adamw(rate, b2=_ADAM_B2, weight_decay=_WEIGHT_DECAY)


@partial(jax.jit, static_argnames="loss", compiler_options=COMPILER_OPTIONS)
def _take_steps(state: Any, batches: tuple[Any, ...], loss: PairLoss) -> Any:
    def objective(weights: jax.Array, x: jax.Array, targets: jax.Array) -> jax.Array:
        network = _network(weights)
        return loss(network.outputs(x @ network.first, jnp).reshape(targets.shape), targets)

    def step(state: Any, batch: tuple[jax.Array, ...]) -> tuple[Any, None]:
        (weights, moments), (x, targets, rate) = state, batch
        of_part, parts = partial(jax.grad(objective), weights), count_parts(len(x))
        gradient = mean_over_parts(of_part, (x, targets), parts)
        updates, moments = _optimiser(rate).update(gradient, moments, weights)
        return (weights + updates, moments), None

    with jax.default_matmul_precision("highest"):
        return jax.lax.scan(step, state, batches)[0]


def fit_pair_network(
    batches: Iterator[tuple[np.ndarray, np.ndarray]],
    spreads: np.ndarray,
    steps: int,
    loss: PairLoss,
    rng: np.random.Generator,
) -> PairNetwork:
    """Train a network with AdamW.

    Args:
        batches: Endless inputs `[STEPS_AT_ONCE, GROUPS * MEMBERS, inputs]` with their targets
            `[STEPS_AT_ONCE, GROUPS, MEMBERS]`.
        spreads: The standard deviation of each input's first weights.
        steps: How many steps to take. It is rounded up to a multiple of `STEPS_AT_ONCE`.
        loss: The function to minimise.
        rng: The source of the first weights.
    """
    # The last layer starts small, so that the first outputs are about 0.
    later = np.repeat([_WIDTH**-0.5, 0, 0.02 * _WIDTH**-0.5], [_WIDTH, 1, 1])
    scale = np.concatenate([spreads, later], dtype=np.float32)[:, None]
    weights = rng.standard_normal((len(scale), _WIDTH), np.float32) * scale
    moments = jax.eval_shape(_optimiser(0.0).init, weights)
    state = weights, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), moments)

    numbers = np.arange(steps + -steps % STEPS_AT_ONCE, dtype=np.float32)
    rates = _LEARNING_RATE * np.minimum((numbers + 1) / _WARM_UP_STEPS, 1 - numbers / len(numbers))
    for rate, batch in zip(rates.reshape(-1, STEPS_AT_ONCE), batches, strict=False):
        jax.block_until_ready(state)  # Otherwise all batches would pile up in memory.
        with COMPILING:
            state = _take_steps(state, (*batch, rate), loss)
    return _network(np.asarray(state[0]))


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
    """Return the time of cells that are known, in the unit that their speeds imply."""
    speed = targets.efficiency[rows, columns].clip(min=1e-3) * targets.best[rows]
    return targets.space.work(targets.sizes[rows]) / speed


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
            of_problem = self.space.aligned_points(sizes).T[..., None]
            return [*slowdown, *of_problem], [*slowdown, *of_problem]
        shapes = self.shapes.take(columns)
        x, log_time = pair_features(sizes[:, None], shapes, self.cost_model)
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
    words = name_features(kernels)
    # A GEMM's features hold the kernel's shape already.
    settings = [] if targets.space.is_gemm else [setting_features(KernelList(kernels))]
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


_PAIRS_AT_ONCE = 8192  # Predictions go in pieces whose arrays stay in the CPU's cache.
_NOISE = 0.03  # An error in log time counts squared below this, and linearly above it.


class KernelModel(NamedTuple):
    """Predicts the time of any pair, and optionally whether the kernel runs."""

    inputs: PairInputs
    correction: PairNetwork  # It is added to the first estimate of log time.
    failure: PairNetwork | None = None  # It gives the logit of failing to run.

    def predict(
        self, sizes: np.ndarray, columns: np.ndarray, slowdown: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log of the time and the chance of running, `[sizes, columns]` each."""
        networks = [x for x in (self.correction, self.failure) if x is not None]
        own = self.inputs.kernel_inputs[columns]
        by_kernel = [own @ network.first[: own.shape[1]] for network in networks]
        log_time, failure = np.full((2, len(sizes), len(columns)), -np.inf, np.float32)
        step = max(_PAIRS_AT_ONCE // len(columns), 1)
        for rows in (slice(start, start + step) for start in range(0, len(sizes), step)):
            x, estimate = self.inputs.of(sizes[rows], columns[None], slowdown[:, rows])
            for network, shift, out in zip(networks, by_kernel, (log_time, failure), strict=False):
                first = x.T @ network.first[own.shape[1] :][: len(x)]
                first.reshape(-1, *shift.shape)[:] += shift
                out[rows] = network.outputs(first).reshape(estimate.shape)
            log_time[rows] += estimate
        return log_time, expit(-failure)


def _time_loss(predicted: jax.Array, log_time: jax.Array) -> jax.Array:
    """Return the pseudo-Huber loss on log time, after centring each problem's errors."""
    error = centred(predicted - log_time)  # type: ignore[arg-type]
    return jnp.sqrt(error**2 + _NOISE**2).sum()


def _failure_loss(logits: jax.Array, failed: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits, failed).sum()


def _fit(
    inputs: PairInputs, targets: Targets, steps: int, rng: np.random.Generator, *, failures: bool
) -> PairNetwork:
    weights = targets.known | targets.failed if failures else timing_weights(targets)
    of_kernel, of_pair = inputs.kernel_inputs.shape[1], inputs.scaling.shape[1]
    padding = -(of_kernel + of_pair) % INPUT_BUCKET
    padded = np.pad(inputs.kernel_inputs, ((0, 0), (0, of_pair + padding)))

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for rows, columns in draws(weights, STEPS_AT_ONCE * GROUPS, rng):
            sizes = targets.sizes[rows[:, 0]]
            pair_x, estimate = inputs.of(sizes, columns, slowdown_of(inputs.prior, sizes, columns))
            x = padded.take(columns.ravel(), axis=0)
            x[:, of_kernel : of_kernel + of_pair] = pair_x.T
            if failures:
                y = targets.failed[rows, columns]
            else:
                y = np.log(measured_time(targets, rows, columns)) - estimate
            yield (
                x.reshape(STEPS_AT_ONCE, GROUPS * MEMBERS, -1),
                y.astype(np.float32).reshape(STEPS_AT_ONCE, GROUPS, MEMBERS),
            )

    # What is particular to a kernel starts at 0, and so stays small where its timings are few.
    spreads = np.repeat([0, 0.5 * of_pair**-0.5, 0], [of_kernel, of_pair, padding])
    loss = _failure_loss if failures else _time_loss
    return fit_pair_network(batches(), spreads, steps, loss, rng)


def fit_speed(
    inputs: PairInputs, targets: Targets, steps: int, rng: np.random.Generator, networks: int = 1
) -> KernelModel:
    """Fit a model of each pair's time, as the mean of several `networks` with their own seeds."""
    fitted = [_fit(inputs, targets, steps, rng, failures=False) for _ in range(networks)]
    return KernelModel(inputs, averaged(fitted))


def with_failures(
    model: KernelModel, targets: Targets, steps: int, rng: np.random.Generator
) -> KernelModel:
    """Return the model with a second network, which learns where kernels cannot run."""
    return model._replace(failure=_fit(model.inputs, targets, steps, rng, failures=True))
