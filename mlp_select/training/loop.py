"""Train an `MLPNet` by gradient descent: the loss, the learning rate over time, and the loop.

The loss measures lost speed, and not agreement with the winner. The learning rate has a warm-up, a
level stretch, and a linear decay to 0. One compiled loop takes a round of steps, and each batch is
split over all devices.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from mlp_select.errors import TrainingError
from mlp_select.model.flax_module import MLPNet
from mlp_select.surrogate.gradients import COMPILER_OPTIONS, COMPILING, count_parts, mean_over_parts
from mlp_select.training.config import Config

# A loss takes logits and efficiencies `[rows, kernels]` and the progress from 0 to 1. It returns a
# value for each row.
Loss = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def lost_speed(
    logits: jax.Array,
    efficiency: jax.Array,
    progress: jax.Array,
    *,
    temperature: ArrayLike,
    regret_weight: ArrayLike,
    ranking_weight: ArrayLike = 0.0,
) -> jax.Array:
    """Return each row's loss: a cross-entropy, plus the expected loss of speed of a pick.

        CE(softmax(efficiency / temperature), p) + progress * regret_weight * sum(p * (d + d^2))

    `p` is `softmax(logits)`, and `d` is how far a kernel's efficiency is below the row's best.
    The first term finds the good kernels, and treats near-ties as ties. The second is the expected
    loss of a pick. Its square makes one bad pick cost more than several small ones, and a kernel
    that cannot run, whose efficiency is 0, costs the most.

    A `ranking_weight` adds that much of a target in proportion to `efficiency`. This keeps the slow
    kernels in order, and ahead of those that cannot run, for callers who fall back along the list.

    >>> right, wrong = jnp.array([[9.0, 0.0]]), jnp.array([[0.0, 9.0]])
    >>> efficiency, options = jnp.array([[1.0, 0.5]]), dict(temperature=0.02, regret_weight=20)
    >>> [round(lost_speed(x, efficiency, 1.0, **options).item()) for x in (right, wrong)]
    [0, 24]
    """
    gap = efficiency.max(axis=-1, keepdims=True) - efficiency
    shares = efficiency / (efficiency.sum(axis=-1, keepdims=True) + 1e-9)
    target = jax.nn.softmax(-gap / temperature) + ranking_weight * shares
    log_p = jax.nn.log_softmax(logits)
    cross_entropy = -(target * log_p).sum(axis=-1)
    regret = (jnp.exp(log_p) * gap * (1 + gap)).sum(axis=-1)
    return cross_entropy + progress * regret_weight * regret


ROUND = 100  # The loss is checked and progress is reported after this many steps.

# These were chosen on the A100 and the simulated tables.
_LEVEL_SHARE = 1 / 3  # Share of the steps that come before the decay.
_WARM_UP_STEPS = 50
_LEAST_LEVEL_ROUNDS = 4
_SETTLED = 0.001  # The loss has settled if the later half of the rounds gained less than this.
# A large loss may only be pausing, so the rate stays level one round for each this much of it.
_LOSS_FOR_A_ROUND = 0.001


def rate_shares(steps: np.ndarray, total: int) -> np.ndarray:
    """Return the share of the peak learning rate at each of `steps`."""
    warm_up = (steps + 1) / min(_WARM_UP_STEPS, total * _LEVEL_SHARE)
    return np.minimum(warm_up, (1 - steps / total) / (1 - _LEVEL_SHARE)).clip(0, 1)


def progress_at(steps: np.ndarray, total: int) -> np.ndarray:
    """Return the progress that the loss is given, which a cut in `total` does not jolt."""
    level = total * _LEVEL_SHARE
    rising = (steps / min(_LEAST_LEVEL_ROUNDS * ROUND, level)).clip(max=1) * _LEVEL_SHARE
    return np.where(steps < level, rising, steps / total).clip(max=1)


def shortened(total: int, lost: Sequence[float]) -> int:
    """Return the total number of steps, cut so that the decay starts now if the loss has settled.

    `lost` is the efficiency that the picks lost in each round so far.
    """
    rounds = len(lost)
    if rounds < _LEAST_LEVEL_ROUNDS or rounds * ROUND >= total * _LEVEL_SHARE:
        return total
    span = max(rounds // 4, 1)
    halfway, now = np.mean(lost[: rounds // 2 + 1][-span:]), np.mean(lost[-span:])
    has_settled = halfway - now < _SETTLED and now < rounds * _LOSS_FOR_A_ROUND
    return round(rounds * ROUND / _LEVEL_SHARE) if has_settled else total


_DIVERGED_RATIO = 1000  # A loss of this many times the first one means that training has diverged.
_ADAM_B2 = 0.99  # The usual 0.999 adapts too slowly for a few thousand steps.
_MOST_GRADIENT_NORM = 1.0
_BATCH = "batch"
# This efficiency marks a kernel that a constraint rules out, so that its logit does not matter.
INVALID = -1.0
_INVALID_LOGIT = -1e4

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
        logits = jnp.where(
            efficiency == INVALID, _INVALID_LOGIT, nnx.merge(graph, params, fixed)(inputs)
        )
        efficiency = jnp.maximum(efficiency, 0)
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
    shape = (ROUND, config.batch_size + -config.batch_size % mesh.size)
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
        steps, count = done + np.arange(ROUND), min(ROUND, total - done)
        rates = config.learning_rate * rate_shares(steps, total)
        timing = [x.astype(np.float32) for x in (rates, progress_at(steps, total))]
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
        total = config.steps or shortened(total, curve)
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
