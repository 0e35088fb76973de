"""The teacher's small network, which maps a pair of problem and kernel to one number.

JAX and optax train it. Predictions run in NumPy, whose arrays may have any shape without a compile.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.linalg import block_diag

from mlp_select.model.network import Array
from mlp_select.surrogate.gradients import COMPILER_OPTIONS, COMPILING, count_parts, mean_over_parts

GROUPS, MEMBERS = 32, 8  # A batch has this many problems, each with this many kernels.
STEPS_AT_ONCE = 50  # One call of the compiled loop takes this many steps.
INPUT_BUCKET = 64  # Inputs are padded to a multiple of this, so that tables share compiled code.

# These come from five-fold runs on the A100 and the simulated tables. Half or twice any of them
# changes the teacher's mean efficiency by less than 0.002.
_WIDTH = 32
_LEARNING_RATE, _WEIGHT_DECAY, _WARM_UP_STEPS = 0.015, 0.1, 30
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
