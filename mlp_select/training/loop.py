"""Gradient descent: rounds of steps in one compiled loop, each batch split over all devices."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mlp_select.errors import TrainingError
from mlp_select.network.flax_module import Head
from mlp_select.training import schedule
from mlp_select.training.config import Config
from mlp_select.training.losses import Loss, lost_speed

_EXPLOSION = 1000  # a loss of this many times the first one has diverged
_SQUARES_MOMENTUM = 0.99  # Adam's b2; the usual 0.999 is too slow for a few thousand steps
_MOST_GRADIENT = 1.0
_BATCH = "batch"
_COMPILING = threading.Lock()  # fits in other threads wait for the code, and do not compile it too

Tree = TypeVar("Tree")
State = tuple[nnx.State, optax.OptState]


class _Settings(NamedTuple):
    """Arguments, not constants, so that other values need no other compiled code."""

    weight_decay: np.ndarray
    temperature: np.ndarray
    regret_weight: np.ndarray


class _Round(NamedTuple):
    """`[steps, ...]` each."""

    inputs: np.ndarray
    efficiency: np.ndarray
    rate: np.ndarray
    progress: np.ndarray


def _optimiser(rate: jax.Array | float, decay: jax.Array | float) -> optax.GradientTransformation:
    kernels_only = partial(jax.tree.map, lambda weights: weights.ndim == 2)
    adamw = optax.adamw(rate, b2=_SQUARES_MOMENTUM, weight_decay=decay, mask=kernels_only)
    return optax.chain(optax.clip_by_global_norm(_MOST_GRADIENT), adamw)


# Level 1 compiles in 0.6 of the default's time, and the result is as fast.
@partial(
    jax.jit,
    static_argnames=("graph", "loss"),
    compiler_options={"xla_backend_optimization_level": 1},
)
def _run_round(
    state: State,
    batches: _Round,
    steps: int,
    settings: _Settings,
    graph: nnx.GraphDef,
    loss: Loss | None,
) -> tuple[State, jax.Array]:
    """Take the first `steps` batches. Gives each step's loss and lost efficiency."""
    decay, temperature, regret_weight = map(jnp.asarray, settings)
    loss = loss or partial(lost_speed, temperature=temperature, regret_weight=regret_weight)

    def objective(params: nnx.State, batch: _Round) -> tuple[jax.Array, jax.Array]:
        logits, efficiency = nnx.merge(graph, params)(batch.inputs), jnp.asarray(batch.efficiency)
        picked = jnp.where(logits == logits.max(axis=1, keepdims=True), efficiency, 0).max(axis=1)
        lost = (efficiency.max(axis=1) - picked).mean()
        return loss(logits, efficiency, jnp.asarray(batch.progress)).mean(), lost

    def step(number: int, carried: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        (params, optimiser_state), reports = carried
        batch = jax.tree.map(lambda x: x[number], batches)
        report, gradients = jax.value_and_grad(objective, has_aux=True)(params, batch)
        optimiser = _optimiser(batch.rate, decay)
        updates, optimiser_state = optimiser.update(gradients, optimiser_state, params)
        state = optax.apply_updates(params, updates), optimiser_state
        return state, reports.at[number].set(jnp.stack(report).astype(reports.dtype))

    return jax.lax.fori_loop(0, steps, step, (state, jnp.zeros((len(batches.rate), 2), "float32")))


@jax.jit
def _first_state(params: nnx.State) -> State:
    return params, _optimiser(0.0, 0.0).init(params)


def _placed(tree: Tree, mesh: Mesh, *axes: str | None) -> Tree:
    """Every process has the same arrays, and hands its own devices their share."""
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__), tree
    )


def train_head(
    head: Head,
    draw: Callable[[int], tuple[np.ndarray, np.ndarray]],
    config: Config,
    *,
    most_steps: int,
    loss: Loss | None,
    progress: Callable[[float], None],
) -> tuple[float, ...]:
    """Train `head` in place on the inputs and efficiencies that `draw(rows)` gives.

    Without `config.steps` it ends when the loss has settled, or at `most_steps`. The result is the
    efficiency that the picks lost in each round.
    """
    mesh = Mesh(np.array(jax.devices()), (_BATCH,))
    shape = (schedule.ROUND, config.batch_size + -config.batch_size % mesh.size)
    graph, params = nnx.split(head)
    state = _placed(jax.device_get(_first_state(params)), mesh)
    values = (config.weight_decay, config.temperature, config.regret_weight)
    settings = _Settings(*_placed([np.asarray(x, np.float32) for x in values], mesh))

    def draw_round() -> list[np.ndarray]:
        return _placed([x.reshape(*shape, -1) for x in draw(math.prod(shape))], mesh, None, _BATCH)

    curve: list[float] = []
    done, total, ceiling, examples = 0, config.steps or most_steps, None, draw_round()
    while done < total:
        steps, count = done + np.arange(schedule.ROUND), min(schedule.ROUND, total - done)
        rates = config.learning_rate * schedule.rates(steps, total)
        timing = [x.astype(np.float32) for x in (rates, schedule.progress_at(steps, total))]
        batches = _Round(*examples, *_placed(timing, mesh))
        with _COMPILING:
            state, reports = _run_round(state, batches, count, settings, graph, loss)
        done += count
        examples = draw_round() if done < total else []  # while the devices work
        losses, lost = jax.device_get(reports)[:count].T
        ceiling = ceiling or _EXPLOSION * (1 + abs(losses[0]))
        if not (losses <= ceiling).all():
            raise _diverged(done, losses.max(), config)
        curve.append(round(float(lost.mean()), 6))
        total = config.steps or schedule.shortened(total, curve)
        progress(done / total)
    params = jax.device_get(state[0])
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(params)):
        raise _diverged(done, np.nan, config)
    nnx.update(head, params)
    return tuple(curve)


def _diverged(step: int, loss: float, config: Config) -> TrainingError:
    return TrainingError(
        f"training diverged by step {step}: the loss went to {loss:.3g}; lower the learning rate, "
        f"now {config.learning_rate:g}"
    )
