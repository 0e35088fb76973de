"""The part of the teacher that knows the kernels: an estimate of time, corrected by a network.

One model serves all pairs of problem and kernel, so a timing of one kernel informs its relatives.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import expit

from mlp_select.surrogate import pair_inputs
from mlp_select.surrogate.pair_inputs import PairInputs, slowdown_of
from mlp_select.surrogate.pair_network import (
    GROUPS,
    INPUT_BUCKET,
    MEMBERS,
    STEPS_AT_ONCE,
    PairNetwork,
    averaged,
    fit_pair_network,
)
from mlp_select.surrogate.targets import Targets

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
    error = pair_inputs.centred(predicted - log_time)  # type: ignore[arg-type]
    return jnp.sqrt(error**2 + _NOISE**2).sum()


def _failure_loss(logits: jax.Array, failed: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits, failed).sum()


def _fit(
    inputs: PairInputs, targets: Targets, steps: int, rng: np.random.Generator, *, failures: bool
) -> PairNetwork:
    weights = targets.known | targets.failed if failures else pair_inputs.timing_weights(targets)
    of_kernel, of_pair = inputs.kernel_inputs.shape[1], inputs.scaling.shape[1]
    padding = -(of_kernel + of_pair) % INPUT_BUCKET
    padded = np.pad(inputs.kernel_inputs, ((0, 0), (0, of_pair + padding)))

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for rows, columns in pair_inputs.draws(weights, STEPS_AT_ONCE * GROUPS, rng):
            sizes = targets.sizes[rows[:, 0]]
            pair_x, estimate = inputs.of(sizes, columns, slowdown_of(inputs.prior, sizes, columns))
            x = padded.take(columns.ravel(), axis=0)
            x[:, of_kernel : of_kernel + of_pair] = pair_x.T
            if failures:
                y = targets.failed[rows, columns]
            else:
                y = np.log(pair_inputs.measured_time(targets, rows, columns)) - estimate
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
