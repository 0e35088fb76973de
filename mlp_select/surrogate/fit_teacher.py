"""Fit the teacher's parts to a table, and choose their blend by cross-validation."""

from collections.abc import Sequence

import numpy as np

from mlp_select.problems.kernel import Kernel
from mlp_select.surrogate import forests, kernel_model
from mlp_select.surrogate.blend import LOCAL_ONLY, Blend, blends_to_try, preferred
from mlp_select.surrogate.forests import Forest
from mlp_select.surrogate.overhang import overhang_limit
from mlp_select.surrogate.pair_inputs import (
    HOPELESS,
    PairInputs,
    Slowdown,
    fit_pair_inputs,
    slowdown_of,
)
from mlp_select.surrogate.targets import Targets
from mlp_select.surrogate.teacher import Teacher, confidence

# These were chosen on the A100 tables, whole and thinned, with checks on the others.
_SHARPNESS = 6  # Trees split on efficiency to this power, so that they separate the good kernels.
_LEAST_STEPS, _MOST_STEPS, _TIMINGS_FOR_A_STEP = 150, 2000, 6  # For the kernel model.
_INNER_FOLDS, _ENOUGH_SCORED = 4, 250  # Folds are scored until this many problems are.
_INNER_EFFORT = 0.25  # A fold gets this share of the steps, and half this share of the trees.
_MOST_SCORED = 1000
# A search that follows a prior times a few good kernels on each problem, and scores among those
# cannot tell blends apart. These settings did well from the A100 to the H100, in the other
# direction, and from one half of an A100 table to the other, as after an upgrade.
_MOSTLY_UNTRIED, _AFTER_A_GUIDED_SEARCH = 0.5, Blend(0.75, 0.15, 0, 0.1)
_GUIDED_STEPS, _GUIDED_NETWORKS = 1000, 3  # The kernel model is then the mean of several networks.
# With named dimensions, a table of more rows than this gets fewer trees, down to this share of
# them. Its trees are slow to grow.
_ROWS_FOR_ALL_TREES, _LEAST_TREE_SHARE = 3000, 0.7
_SHARPNESS_WITH_NAMED_DIMENSIONS = 12  # It did a little better on convolutions and on attention.
# A timing of this efficiency contradicts a prior that calls the pair hopeless. The prior's limits
# hold unless that happens to this share of all timings, as it does if its kernels are mixed up, or
# to this share of one kernel's tries past its limit.
_CONTRADICTING, _MOST_CONTRADICTED, _MOST_FOR_A_KERNEL = 0.3, 0.1, 0.25


def _prior_limits(targets: Targets, prior: Slowdown) -> np.ndarray | None:
    """Return for each kernel whether to avoid it where the prior does, or None if for no kernel.

    A search that follows a prior hardly tries the pairs that failed there, so the new timings alone
    would never show those limits.
    """
    hopeless = prior(targets.sizes, np.arange(targets.known.shape[1])[None]) >= HOPELESS
    tries = (hopeless & (targets.known | targets.failed)).sum(axis=0)
    contradictions = (hopeless & (targets.efficiency >= _CONTRADICTING)).sum(axis=0)
    if not hopeless.any() or contradictions.sum() > _MOST_CONTRADICTED * targets.known.sum():
        return None
    return contradictions <= _MOST_FOR_A_KERNEL * tries


def _speed_forest(
    targets: Targets, filled: np.ndarray, trees: float, rng: np.random.Generator
) -> Forest:
    space, sizes = targets.space, targets.sizes
    kinds = forests.FOR_GEMMS if space.is_gemm else forests.FOR_OTHER_SPACES
    power = _SHARPNESS if space.is_gemm else _SHARPNESS_WITH_NAMED_DIMENSIONS
    return forests.grow(kinds, space, sizes, filled**power, round(trees), rng)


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
    columns = np.arange(len(teacher.kernels))
    slowdown = slowdown_of(teacher.prior, targets.sizes, columns[None])
    log_time, chance = teacher.model.predict(targets.sizes, columns, slowdown)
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


def _choose_blend(
    teacher: Teacher,
    inputs: PairInputs | None,
    filled: np.ndarray,
    trees: int,
    steps: int,
    rng: np.random.Generator,
) -> Blend:
    """Return the blend whose picks are best on problems that its parts did not learn from.

    A pick is among the kernels that were timed on the problem, since no other can be scored.
    """
    targets, scores = teacher.targets, []
    blends = blends_to_try(
        is_gemm=targets.space.is_gemm, has_model=bool(inputs), has_prior=bool(teacher.prior)
    )
    trees, steps = round(trees * _INNER_EFFORT / 2), round(steps * _INNER_EFFORT)
    for fold in np.array_split(rng.permutation(len(targets.sizes)), _INNER_FOLDS):
        rest = np.delete(np.arange(len(targets.sizes)), fold)
        train, test = targets.take(rest), targets.take(fold[:_MOST_SCORED])
        inner = Teacher(
            train,
            teacher.kernels,
            model=inputs and kernel_model.fit_speed(inputs, train, steps, rng),
            speed_forest=_speed_forest(train, filled[rest], trees, rng),
            prior=teacher.prior,
        )
        parts = inner.parts(test.sizes, np.arange(len(teacher.kernels)))[0]
        picks = [np.where(test.known, parts.mean(x), -1).argmax(axis=1) for x in blends]
        scores.append(test.efficiency[np.arange(len(test.sizes)), picks])
        if sum(x.shape[1] for x in scores) >= _ENOUGH_SCORED:
            break
    return preferred(np.hstack(scores), blends)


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
    teacher = Teacher(targets, kernels, prior=prior)
    if prior is not None and timed:
        teacher = teacher._replace(prior_limits=_prior_limits(targets, prior))
    if not targets.space.is_gemm:
        trees = round(
            trees * np.clip(_ROWS_FOR_ALL_TREES / len(targets.sizes), _LEAST_TREE_SHARE, 1)
        )
    if targets.failed.any():
        kinds, space = forests.FOR_FAILURES, targets.space
        forest = forests.grow(kinds, space, targets.sizes, targets.failed, trees // 3, rng)
        teacher = teacher._replace(
            failure_forest=forest, overhang_limit=overhang_limit(targets, kernels)
        )
    was_guided = prior is not None and targets.untried.mean() > _MOSTLY_UNTRIED
    least_steps, networks = (_GUIDED_STEPS, _GUIDED_NETWORKS) if was_guided else (_LEAST_STEPS, 1)
    steps = int(np.clip(targets.known.sum() / _TIMINGS_FOR_A_STEP, least_steps, _MOST_STEPS))
    has_timings = timed and targets.known.any()
    inputs = fit_pair_inputs(targets, kernels, cu_count, prior, rng) if has_timings else None
    if inputs and targets.untried.any():  # The model must fill the gaps before a blend is chosen.
        model = kernel_model.fit_speed(inputs, targets, steps, rng, networks)
        if targets.failed.any():
            model = kernel_model.with_failures(model, targets, steps, rng)
        teacher = teacher._replace(model=model)
    targets, filled = _with_gaps_filled(teacher)
    teacher = teacher._replace(targets=targets)

    blend = LOCAL_ONLY
    if teacher.model and was_guided:
        blend = _AFTER_A_GUIDED_SEARCH
    elif (inputs or prior) and len(targets.sizes) >= _INNER_FOLDS:
        blend = _choose_blend(teacher, inputs, filled, trees, steps, rng)
    if inputs and blend.model and teacher.model is None:
        teacher = teacher._replace(model=kernel_model.fit_speed(inputs, targets, steps, rng))
    if blend.local:
        forest = _speed_forest(targets, filled, trees * blend.local, rng)
        teacher = teacher._replace(speed_forest=forest)
    if not blend.model and not (teacher.model and teacher.model.failure):
        teacher = teacher._replace(model=None)
    return teacher._replace(blend=blend)
