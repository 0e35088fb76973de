"""Train an `MLPNet` by gradient descent.

One compiled loop takes a round of steps, and each batch is split over all devices.
"""

import math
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
from mlp_select.network.flax_module import MLPNet
from mlp_select.surrogate.gradients import COMPILER_OPTIONS, COMPILING, count_parts, mean_over_parts
from mlp_select.training import schedule
from mlp_select.training.config import Config
from mlp_select.training.losses import Loss, lost_speed

_DIVERGED_RATIO = 1000  # A loss of this many times the first one means that training has diverged.
_ADAM_B2 = 0.99  # The usual 0.999 adapts too slowly for a few thousand steps.
_MOST_GRADIENT_NORM = 1.0
_BATCH = "batch"

Tree = TypeVar("Tree")
State = tuple[nnx.State, optax.OptState]


class Optimisation(NamedTuple):
    """How to train a model."""

    config: Config
    most_steps: int  # Without `config.steps`, training ends here or when the loss has settled.
    loss: Loss | None  # None is `lost_speed`.
    ranking_weight: float  # `lost_speed` takes this.
    progress: Callable[[float], None]


class _Hyperparameters(NamedTuple):
    """These are arguments of the compiled code, so that other values need no new compile."""

    weight_decay: np.ndarray
    temperature: np.ndarray
    regret_weight: np.ndarray
    ranking_weight: np.ndarray


class _Round(NamedTuple):
    """The batches of one round. The first axis of each array is the step."""

    inputs: np.ndarray
    efficiency: np.ndarray
    rate: np.ndarray
    progress: np.ndarray


def _optimiser(
    params: nnx.State, rate: jax.Array | float, decay: jax.Array | float
) -> optax.GradientTransformation:
    """Return AdamW without decay of the biases. On one flat array it compiles a third faster."""
    decays = np.concatenate([np.full(x.size, x.ndim == 2, "f") for x in jax.tree.leaves(params)])
    adamw = optax.adamw(rate, b2=_ADAM_B2, weight_decay=decay * decays)
    return optax.chain(optax.clip_by_global_norm(_MOST_GRADIENT_NORM), optax.flatten(adamw))


@partial(jax.jit, static_argnames=("graph", "loss", "parts"), compiler_options=COMPILER_OPTIONS)
def _run_round(
    state: State,
    fixed: nnx.State,
    batches: _Round,
    steps: int,
    hyperparameters: _Hyperparameters,
    graph: nnx.GraphDef[MLPNet],
    loss: Loss | None,
    parts: int,
) -> tuple[State, jax.Array]:
    """Train on the first `steps` batches. Also return each step's loss and lost efficiency."""
    options = hyperparameters._asdict()
    decay = options.pop("weight_decay")
    row_loss: Loss = loss or partial(lost_speed, **options)

    def objective(
        params: nnx.State, progress: jax.Array, inputs: jax.Array, efficiency: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        logits = nnx.merge(graph, params, fixed)(inputs)
        picked = jnp.where(logits == logits.max(axis=1, keepdims=True), efficiency, 0).max(axis=1)
        return row_loss(logits, efficiency, progress).mean(), (
            efficiency.max(axis=1) - picked
        ).mean()

    def step(number: int, carried: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        (params, optimiser_state), reports = carried
        batch = jax.tree.map(lambda x: x[number], batches)
        of_part = partial(jax.value_and_grad(objective, has_aux=True), params, batch.progress)
        report, gradients = mean_over_parts(of_part, (batch.inputs, batch.efficiency), parts)
        optimiser = _optimiser(params, batch.rate, decay)
        updates, optimiser_state = optimiser.update(gradients, optimiser_state, params)
        state = optax.apply_updates(params, updates), optimiser_state
        return state, reports.at[number].set(jnp.stack(report).astype(reports.dtype))

    return jax.lax.fori_loop(0, steps, step, (state, jnp.zeros((len(batches.rate), 2), "float32")))


def _first_state(params: nnx.State) -> State:
    """Return the optimiser's first state. It is all zeros, which need no compiled code."""
    shapes = jax.eval_shape(_optimiser(params, 0.0, 0.0).init, params)
    return params, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def _placed(tree: Tree, mesh: Mesh, *axes: str | None) -> Tree:
    """Put arrays on the devices. Every process has the same arrays, and places its own share."""
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__), tree
    )


def train_model(
    model: MLPNet, draw: Callable[[int], tuple[np.ndarray, np.ndarray]], optimisation: Optimisation
) -> tuple[float, ...]:
    """Train the `nnx.Param`s of `model` in place, on the inputs and efficiencies of `draw(rows)`.

    Returns:
        The efficiency that the picks lost in each round.

    Raises:
        TrainingError: Training diverged.
    """
    config, most_steps, loss, ranking_weight, progress = optimisation
    mesh = Mesh(np.array(jax.devices()), (_BATCH,))
    shape = (schedule.ROUND, config.batch_size + -config.batch_size % mesh.size)
    parts = count_parts(shape[1]) if mesh.size == 1 else 1
    graph, params = nnx.graphdef(model), nnx.state(model, nnx.Param)
    fixed = nnx.state(model, nnx.Not(nnx.Param))
    state, fixed = _placed((_first_state(params), fixed), mesh)
    values = (config.weight_decay, config.temperature, config.regret_weight, ranking_weight)
    hyperparameters = _Hyperparameters(*_placed([np.asarray(x, "f") for x in values], mesh))

    def draw_round() -> list[np.ndarray]:
        return _placed([x.reshape(*shape, -1) for x in draw(math.prod(shape))], mesh, None, _BATCH)

    curve: list[float] = []
    done, total, ceiling, examples = 0, config.steps or most_steps, None, draw_round()
    while done < total:
        steps, count = done + np.arange(schedule.ROUND), min(schedule.ROUND, total - done)
        rates = config.learning_rate * schedule.rates(steps, total)
        timing = [x.astype(np.float32) for x in (rates, schedule.progress_at(steps, total))]
        batches = _Round(*examples, *_placed(timing, mesh))
        with COMPILING:
            state, reports = _run_round(
                state, fixed, batches, count, hyperparameters, graph, loss, parts
            )
        done += count
        examples = draw_round() if done < total else []  # The devices are working meanwhile.
        losses, lost = jax.device_get(reports)[:count].T
        ceiling = ceiling or _DIVERGED_RATIO * (1 + abs(losses[0]))
        if not (losses <= ceiling).all():
            raise _diverged(done, losses.max(), config)
        curve.append(round(float(lost.mean()), 6))
        total = config.steps or schedule.shortened(total, curve)
        progress(done / total)
    params = jax.device_get(state[0])
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(params)):
        raise _diverged(done, np.nan, config)
    nnx.update(model, params)
    return tuple(curve)


def _diverged(step: int, loss: float, config: Config) -> TrainingError:
    return TrainingError(
        f"training diverged by step {step}: the loss went to {loss:.3g}; lower the learning rate, "
        f"now {config.learning_rate:g}"
    )
