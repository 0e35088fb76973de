"""Gradient descent: steps inside `lax.scan`, with each batch split over all devices."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mlp_select.errors import TrainingError
from mlp_select.network.flax_module import MLPNet
from mlp_select.network.weights import Network
from mlp_select.training.config import Config
from mlp_select.training.losses import Loss, lost_speed

_SCAN_STEPS = 100  # between two reports of progress
_EXPLOSION = 1000  # a loss of this many times the first one has diverged
_BATCH = "batch"


class Lessons(NamedTuple):
    inputs: np.ndarray  # [rows, width]
    efficiency: np.ndarray  # [rows, kernels]
    weights: np.ndarray  # [rows]: how often each is drawn


def _optimiser(config: Config, steps: int) -> optax.GradientTransformation:
    rate = optax.warmup_cosine_decay_schedule(0, config.learning_rate, steps // 20, steps + 1)
    kernels_only = partial(jax.tree.map, lambda weights: weights.ndim == 2)
    adamw = optax.adamw(rate, b2=0.99, weight_decay=config.weight_decay, mask=kernels_only)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


@partial(jax.jit, static_argnames=("graph", "config", "steps", "loss"))
def _scan(
    state: Any,
    scaler: Any,
    batches: Any,
    *,
    graph: Any,
    config: Config,
    steps: int,
    loss: Loss | None,
) -> tuple[Any, tuple[jax.Array, jax.Array]]:
    """Take a step for each batch. Gives each step's loss and lost efficiency."""
    optimiser = _optimiser(config, steps)
    loss = loss or partial(
        lost_speed, temperature=config.temperature, regret_weight=config.regret_weight
    )

    def objective(
        params: Any, inputs: jax.Array, efficiency: jax.Array, progress: jax.Array
    ) -> Any:
        logits = nnx.merge(graph, params, scaler, copy=True).from_features(inputs)
        picked = jnp.where(logits == logits.max(axis=1, keepdims=True), efficiency, 0).max(axis=1)
        return loss(logits, efficiency, progress).mean(), (efficiency.max(axis=1) - picked).mean()

    def step(state: Any, batch: Any) -> tuple[Any, Any]:
        params, optimiser_state = state
        report, gradients = jax.value_and_grad(objective, has_aux=True)(params, *batch)
        updates, optimiser_state = optimiser.update(gradients, optimiser_state, params)
        return (optax.apply_updates(params, updates), optimiser_state), report

    return jax.lax.scan(step, state, batches)


def _placed(tree: Any, mesh: Mesh, *axes: str | None) -> Any:
    """Every process has the same arrays, and hands its own devices their share."""
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__), tree
    )


def train_head(
    head: Network,
    lessons: Lessons,
    config: Config,
    steps: int,
    *,
    loss: Loss | None,
    progress: Callable[[float], None],
    rng: np.random.Generator,
) -> tuple[Network, tuple[float, ...]]:
    """The trained head, and the efficiency that it lost on the batches along the way."""
    mesh = Mesh(np.array(jax.devices()), (_BATCH,))
    batch_size = config.batch_size + -config.batch_size % mesh.size
    graph, params, scaler = nnx.split(MLPNet(head), nnx.Param, ...)  # type: ignore[misc]
    shapes = jax.eval_shape(_optimiser(config, steps).init, params)  # Adam starts at all zeros
    state = _placed((params, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)), mesh)
    scaler, cumulative = _placed(scaler, mesh), np.cumsum(lessons.weights)
    static = {"graph": graph, "config": config.replace(seed=0), "steps": steps, "loss": loss}

    def batches_from(start: int) -> tuple[Any, ...]:
        done = np.arange(start, min(start + _SCAN_STEPS, steps), dtype=np.float32) / steps
        rows = np.searchsorted(cumulative, rng.random((len(done), batch_size)) * cumulative[-1])
        taught = (lessons.inputs[rows], lessons.efficiency[rows])
        return (*_placed(taught, mesh, None, _BATCH), _placed(done, mesh))

    curve, ceiling, batches = [], None, batches_from(0)
    for start in range(0, steps, _SCAN_STEPS):
        state, report = _scan(state, scaler, batches, **static)
        batches = batches_from(start + _SCAN_STEPS)  # drawn while the devices work
        losses, lost = jax.device_get(report)
        ceiling = ceiling or _EXPLOSION * (1 + abs(losses[0]))
        if not (losses <= ceiling).all():
            break
        curve.append(round(float(lost.mean()), 6))
        progress(min(start + _SCAN_STEPS, steps) / steps)
    trained = jax.device_get(nnx.merge(graph, *jax.device_get((state[0], scaler))).weights())
    if not (losses <= ceiling).all() or not all(
        np.isfinite(x).all() for x in jax.tree.leaves(trained)
    ):
        raise TrainingError(
            f"training diverged by step {min(start + _SCAN_STEPS, steps)}: the loss went to "
            f"{losses.max():.3g}; lower the learning rate, now {config.learning_rate:g}"
        )
    return trained, tuple(curve)
