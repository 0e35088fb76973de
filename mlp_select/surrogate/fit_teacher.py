"""Fit the teacher's parts to a table, and choose their blend by cross-validation."""

from collections.abc import Sequence

import numpy as np

from mlp_select.gemm.kernels import Kernel
from mlp_select.surrogate import forests, kernel_model
from mlp_select.surrogate.blend import BLENDS, LOCAL_ONLY, preferred
from mlp_select.surrogate.forests import Forest
from mlp_select.surrogate.pair_inputs import Slowdown, fit_pair_inputs
from mlp_select.surrogate.targets import Targets
from mlp_select.surrogate.teacher import Teacher, confidence

# These were chosen on the A100 tables, whole and thinned, with checks on the others.
_SHARPNESS = 6  # Trees split on efficiency to this power, so that they separate the good kernels.
_LEAST_STEPS, _MOST_STEPS, _TIMINGS_FOR_A_STEP = 150, 2000, 6  # For the kernel model.
_INNER_FOLDS, _ENOUGH_SCORED = 4, 250  # Folds are scored until this many problems are.
_INNER_EFFORT = 0.25  # A fold gets this share of the steps, and half this share of the trees.
_MOST_SCORED = 1000


def _speed_forest(
    targets: Targets, filled: np.ndarray, trees: float, rng: np.random.Generator
) -> Forest:
    split_on = filled**_SHARPNESS
    return forests.grow(
        forests.FOR_SPEED, targets.space, targets.sizes, split_on, round(trees), rng
    )


def _with_gaps_filled(teacher: Teacher) -> tuple[Targets, np.ndarray]:
    """Estimate the untried cells, and measure efficiency against the best of all cells.

    The best of a few timings is not the best speed. Efficiency against it flatters the kernels that
    were tried, and most of all those that were always tried.

    Returns:
        The corrected targets, and their efficiency with the estimates in its gaps.
    """
    targets = teacher.targets
    if teacher.model is None or not targets.untried.any():
        return targets, targets.efficiency
    log_time, chance = teacher.model.predict(targets.sizes, np.arange(len(teacher.kernels)))
    speed = np.exp(log_time.min(axis=1, keepdims=True) - log_time)
    weights = targets.efficiency**2
    measured, predicted = (
        (weights * x).sum(axis=1, keepdims=True) for x in (targets.efficiency, speed)
    )
    guess = speed * (measured / predicted.clip(min=1e-9)) * confidence(targets)
    guess *= teacher.chance_of_running(targets, targets.sizes, chance)
    filled = np.where(targets.untried, guess, targets.efficiency)
    headroom = filled.max(axis=1).clip(min=1)
    corrected = targets._replace(
        efficiency=targets.efficiency / headroom[:, None], best=targets.best * headroom
    )
    return corrected, filled / headroom[:, None]


def _inner_scores(
    teacher: Teacher, filled: np.ndarray, trees: int, steps: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the efficiency of each blend's picks on held-out problems, `[blends, problems]`.

    A pick is among the kernels that were timed on the problem, since no other can be scored.
    """
    targets, model, scores = teacher.targets, teacher.model, []
    trees, steps = round(trees * _INNER_EFFORT / 2), round(steps * _INNER_EFFORT)
    for fold in np.array_split(rng.permutation(len(targets.sizes)), _INNER_FOLDS):
        rest = np.delete(np.arange(len(targets.sizes)), fold)
        train, test = targets.take(rest), targets.take(fold[:_MOST_SCORED])
        inner = Teacher(
            train,
            teacher.kernels,
            model=model and kernel_model.fit_speed(model.inputs, train, steps, rng),
            speed_forest=_speed_forest(train, filled[rest], trees, rng),
            prior=teacher.prior,
        )
        parts = inner.parts(test.sizes, np.arange(len(teacher.kernels)))[0]
        picks = [np.where(test.known, parts.mean(x), -1).argmax(axis=1) for x in BLENDS]
        scores.append(test.efficiency[np.arange(len(test.sizes)), picks])
        if sum(x.shape[1] for x in scores) >= _ENOUGH_SCORED:
            break
    return np.hstack(scores)


def fit_teacher(
    targets: Targets,
    kernels: Sequence[Kernel],
    *,
    timed: bool,
    cu_count: int | None,
    trees: int,
    rng: np.random.Generator,
    prior: Slowdown | None = None,
) -> Teacher:
    """Fit a teacher.

    Args:
        targets: The measurements.
        kernels: The kernel of each column of `targets`.
        timed: Whether the measurements are timings, and not only winners.
        cu_count: The GPU's number of compute units. None searches for it.
        trees: The size of the forests.
        rng: The source of randomness.
        prior: What another GPU or build says about these kernels.
    """
    teacher = Teacher(targets, kernels, prior=None if timed else prior)
    if targets.failed.any():
        kinds, space = forests.FOR_FAILURES, targets.space
        forest = forests.grow(kinds, space, targets.sizes, targets.failed, trees // 3, rng)
        teacher = teacher._replace(failure_forest=forest)
    steps = int(np.clip(targets.known.sum() / _TIMINGS_FOR_A_STEP, _LEAST_STEPS, _MOST_STEPS))
    if timed and targets.known.any():
        inputs = fit_pair_inputs(targets, kernels, cu_count, prior, rng)
        model = kernel_model.fit_speed(inputs, targets, steps, rng)
        if targets.failed.any() and targets.untried.any():
            model = kernel_model.with_failures(model, targets, steps, rng)
        teacher = teacher._replace(model=model)
    targets, filled = _with_gaps_filled(teacher)
    teacher = teacher._replace(targets=targets)

    blend = LOCAL_ONLY
    if (teacher.model or teacher.prior) and len(targets.sizes) >= _INNER_FOLDS:
        blend = preferred(_inner_scores(teacher, filled, trees, steps, rng))
    if blend.local:
        forest = _speed_forest(targets, filled, trees * blend.local, rng)
        teacher = teacher._replace(speed_forest=forest)
    if not blend.model and not (teacher.model and teacher.model.failure):
        teacher = teacher._replace(model=None, prior=None)
    return teacher._replace(blend=blend)
