"""The teacher: the surrogate that labels unmeasured problems, for the network to imitate.

A small network does not generalise from a few hundred problems, but it copies a teacher well. The
teacher blends the kernel model's prediction, the mean over similar measured problems, each
kernel's overall mean, and a prior if there is one. Cross-validation chooses the blend.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.problems.constraints import may_run
from mlp_select.problems.kernel import Kernel
from mlp_select.surrogate import forests, kernel_model
from mlp_select.surrogate.forests import Forest, overhang, overhang_limit, with_inapplicable
from mlp_select.surrogate.kernel_model import (
    HOPELESS,
    KernelModel,
    PairInputs,
    Slowdown,
    fit_pair_inputs,
    slowdown_of,
)
from mlp_select.surrogate.targets import Targets

_SMALL_LEAD = 0.01  # Of mean efficiency. A smaller lead over the best single kernel must be clear.


class Blend(NamedTuple):
    """The share of each of the `Parts`."""

    model: float
    local: float
    overall: float
    prior: float = 0


LOCAL_ONLY = Blend(0, 1, 0)
BEST_SINGLE_KERNEL = Blend(0, 0, 1)
# Where cross-validation cannot tell two blends apart, the earlier and more cautious one is taken.
BLENDS = (BEST_SINGLE_KERNEL, Blend(0.5, 0, 0.5), Blend(0.7, 0.3, 0), Blend(1, 0, 0), LOCAL_ONLY)
_WITH_PRIOR = (Blend(0.7, 0, 0, 0.3), Blend(0.4, 0.3, 0, 0.3), Blend(0.3, 0, 0, 0.7))


class Parts(NamedTuple):
    """Predictions of the efficiency of kernels that run, `[problems, kernels]` each."""

    model: np.ndarray  # From the kernel model.
    local: np.ndarray  # The mean over similar measured problems.
    overall: np.ndarray  # The mean over all measured problems.
    prior: np.ndarray  # What another GPU or build says.

    def mean(self, blend: Blend) -> np.ndarray:
        """Return the blended prediction."""
        return np.sum([share * x for share, x in zip(blend, self, strict=True) if share], axis=0)


def blends_to_try(*, has_model: bool, has_prior: bool) -> list[Blend]:
    """Return the blends among which cross-validation chooses, in order of preference."""
    blends = [BEST_SINGLE_KERNEL, *(_WITH_PRIOR if has_prior else ()), *BLENDS[1:]]
    if has_model:
        return blends
    return [x._replace(model=0, local=x.local + x.model) for x in blends]


def preferred(scores: np.ndarray, blends: Sequence[Blend] = BLENDS) -> Blend:
    """Return the first blend within half a standard error of the best.

    `scores` is the efficiency of each blend's picks, `[blends, problems]`. The best of many blends
    leads by luck alone, so a lead over the best single kernel, which comes first, must be large or
    clear.
    """
    behind = scores[scores.mean(axis=1).argmax()] - scores
    lead, error = behind.mean(axis=1), behind.std(axis=1) / behind.shape[1] ** 0.5
    if lead[0] < min(_SMALL_LEAD, 2 * error[0]):
        return blends[0]
    return blends[(lead <= 0.5 * error).argmax()]


# These were chosen on the A100 tables, whole and thinned, with checks on the others.
_UNTRIED_DISCOUNT = 0.3  # The share of its score that a kernel loses if it was never tried.
_FEW_TIMINGS = 20  # With this many timings, a quarter of that discount is left.
_OVERALL_WEIGHT = 1e-3  # The weight of a kernel's overall mean, beside 1 for similar problems.
_MODEL_CHANCE_WEIGHT = 0.1  # The weight of the kernel model's chance of running, beside the same.

# These were set by judgement.
_LEAST_TRUST = 0.25  # A prior is trusted if this share of what it says reaches the predictions.
_PAST_LIMIT_CHANCE = 0.1  # The chance of running that is left past a prior's or a tile's limit.


class Teacher(NamedTuple):
    """A model of speed that is fitted to a whole table. A part that is not needed is None."""

    targets: Targets  # Its efficiency is against the best that any kernel is thought to reach.
    kernels: Sequence[Kernel]
    blend: Blend = LOCAL_ONLY
    model: KernelModel | None = None
    speed_forest: Forest | None = None
    failure_forest: Forest | None = None
    prior: Slowdown | None = None
    # For each kernel, whether to avoid it here on the problems where the prior does.
    prior_limits: np.ndarray | None = None
    overhang_limit: float = math.inf  # No kernel ran with a tile of this many times the size.
    constraints: Sequence[str] = ()

    @property
    def cu_count(self) -> int | None:
        """The number of compute units, stated or found. It is None if waves play no part."""
        cost_model = self.model.inputs.cost_model if self.model and self.blend.model else None
        return cost_model.cu_count if cost_model else None

    @property
    def trusts_prior(self) -> bool:
        """Whether the timings bear out the prior's limits, or a good part of its speeds."""
        by_model = self.blend.model * self.model.inputs.trust if self.model else 0
        return self.prior_limits is not None or self.blend.prior + by_model >= _LEAST_TRUST

    def label(self, sizes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the expected efficiency `[sizes, columns]`, in which a failure counts as 0."""
        parts, runs = self.parts(sizes, columns)
        return parts.mean(self.blend) * runs

    def parts(self, sizes: np.ndarray, columns: np.ndarray) -> tuple[Parts, np.ndarray]:
        """Return the predictions before they are blended, and the chance of running."""
        targets = self.targets.of_kernels(columns)
        kernels = [self.kernels[i] for i in columns]
        allowed = may_run(self.constraints, targets.space, kernels, sizes)
        slowdown = slowdown_of(self.prior, sizes, columns[None])
        log_time, chance = None, np.ones(1, np.float32)
        if self.model is not None:
            log_time, chance = self.model.predict(sizes, columns, slowdown)
        runs = allowed * np.float32(self.chance_of_running(targets, sizes, chance))
        if self.prior_limits is not None:
            runs[self.prior_limits[columns] & (slowdown[0] >= HOPELESS)] *= _PAST_LIMIT_CHANCE
        if self.overhang_limit < math.inf:
            is_too_large = overhang(sizes, self.kernels, columns) >= self.overhang_limit
            runs[is_too_large] *= _PAST_LIMIT_CHANCE

        def relative_speed(log_time: np.ndarray) -> np.ndarray:
            speed = np.exp(log_time.min(axis=1, keepdims=True) - log_time) * confidence(targets)
            return speed / (speed * runs).max(axis=1, keepdims=True).clip(min=1e-9)

        local = unused = np.zeros(allowed.shape, np.float32)
        model = unused if log_time is None else relative_speed(log_time)
        prior = unused if self.prior is None else relative_speed(slowdown[0])
        if self.speed_forest is not None:
            local = _local_mean(self.speed_forest, targets, sizes)
        # A problem at which a kernel was not tried counts as 0 here, so this is the safe choice.
        runnable = (targets.allowed & ~targets.failed).sum(axis=0, dtype=np.float32)
        overall = targets.efficiency.sum(axis=0) / runnable.clip(min=1)
        return Parts(model, local, np.broadcast_to(overall, runs.shape), prior), runs

    def chance_of_running(
        self, targets: Targets, sizes: np.ndarray, by_model: np.ndarray
    ) -> np.ndarray | float:
        """Return the forest's chance, which gives way to the model's where little was tried."""
        if self.failure_forest is None:
            return 1.0
        if targets.untried.any() or not targets.allowed.all():
            verdicts = np.hstack([targets.known, targets.known | targets.failed])
            ran, tried = np.hsplit(self.failure_forest.average(verdicts, sizes), 2)
            weight = _MODEL_CHANCE_WEIGHT * (1 - tried) + 1e-6
            chance = (ran + weight * by_model) / (tried + weight)
        else:
            chance = self.failure_forest.average(targets.known, sizes)
        return chance**2 * (3 - 2 * chance)  # Limits are sharp, and averaging blurs them.


def confidence(targets: Targets) -> np.ndarray:
    """Return a factor for each kernel's predicted speed, which is below 1 if it has few timings."""
    timings, untried = targets.known.sum(axis=0), targets.untried.sum(axis=0)
    gaps = untried / np.maximum(timings + untried, 1)
    scarcity = (_FEW_TIMINGS / (_FEW_TIMINGS + timings)) ** 2
    return (1 - _UNTRIED_DISCOUNT * gaps * scarcity).astype(np.float32)


def _local_mean(forest: Forest, targets: Targets, sizes: np.ndarray) -> np.ndarray:
    """Return each kernel's mean efficiency over the similar problems at which it was timed."""
    if targets.known.all():
        return forest.average(targets.efficiency, sizes)
    untried = targets.untried
    tables = [targets.efficiency, targets.known, *([untried] if untried.any() else [])]
    total, seen, *gaps = np.hsplit(forest.average(np.hstack(tables), sizes), len(tables))
    where_known = targets.efficiency.sum(axis=0) / targets.known.sum(axis=0, dtype="f").clip(min=1)
    mean = (total + _OVERALL_WEIGHT * where_known) / (seen + _OVERALL_WEIGHT)
    if gaps:
        mean *= 1 - _UNTRIED_DISCOUNT * (gaps[0] / (seen + gaps[0] + 1e-6)) ** 2
    return mean


# These were chosen on the A100 tables, whole and thinned, with checks on the others.
_SHARPNESS = 6  # Trees split on efficiency to this power, so that they separate the good kernels.
# These set the steps of the kernel model.
_LEAST_STEPS = 150
_MOST_STEPS = 2000
_TIMINGS_FOR_A_STEP = 6
_INNER_FOLDS = 4
_ENOUGH_SCORED = 250  # Folds are scored until this many problems are.
_INNER_EFFORT = 0.25  # A fold gets this share of the steps, and half this share of the trees.
_MOST_SCORED = 1000
# A search that follows a prior times a few good kernels on each problem, and scores among those
# cannot tell blends apart. These settings did well from the A100 to the H100, in the other
# direction, and from one half of an A100 table to the other, as after an upgrade.
_MOSTLY_UNTRIED = 0.5
_AFTER_A_GUIDED_SEARCH = Blend(0.75, 0.15, 0, 0.1)
_GUIDED_STEPS = 1000
_GUIDED_NETWORKS = 3  # The kernel model is then the mean of this many networks.
_ROWS_FOR_ALL_TREES = 3000  # The trees of a table with more rows are slow to grow.
_LEAST_TREE_SHARE = 0.7  # Such a table gets fewer trees, down to this share.
# A timing of this efficiency contradicts a prior that calls the pair hopeless. The prior's limits
# hold unless that happens to this share of all timings, as it does if its kernels are mixed up, or
# to this share of one kernel's tries past its limit.
_CONTRADICTING = 0.3
_MOST_CONTRADICTED = 0.1
_MOST_FOR_A_KERNEL = 0.25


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
    blends = blends_to_try(has_model=bool(inputs), has_prior=bool(teacher.prior))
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
            constraints=teacher.constraints,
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
    constraints: Sequence[str] = (),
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
        constraints: A pair that breaks one of these is labelled as unable to run.
    """
    targets = with_inapplicable(targets, rng)
    teacher = Teacher(targets, kernels, prior=prior, constraints=constraints)
    if prior is not None and timed:
        teacher = teacher._replace(prior_limits=_prior_limits(targets, prior))
    trees = round(trees * np.clip(_ROWS_FOR_ALL_TREES / len(targets.sizes), _LEAST_TREE_SHARE, 1))
    if targets.failed.any():
        kind, space = forests.FOR_FAILURES, targets.space
        forest = forests.grow(kind, space, targets.sizes, targets.failed, trees // 3, rng)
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
