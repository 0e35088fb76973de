"""The teacher: each kernel's expected efficiency at any size, for the network to imitate.

A network of this size does not generalise from a few hundred sizes, but it copies a teacher well
if that labels many unmeasured ones. The teacher blends three predictions: the kernel model's, the
mean over similar measured sizes, and each kernel's overall mean. Cross-validation sets the blend.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.predicates import can_run_table
from mlp_select.surrogate import forests, kernel_model
from mlp_select.surrogate.forests import Forest
from mlp_select.surrogate.kernel_model import KernelModel
from mlp_select.surrogate.targets import Targets


class Blend(NamedTuple):
    """The shares of the three predictions."""

    model: float
    local: float
    overall: float


# In order of preference, where cross-validation cannot tell them apart: the cautious ones first.
BLENDS = (
    Blend(0, 0, 1),
    Blend(0, 0.2, 0.8),
    Blend(0.5, 0, 0.5),
    Blend(0.7, 0.3, 0),
    Blend(1, 0, 0),
    Blend(0.4, 0.6, 0),
    Blend(0, 0.4, 0.6),
    Blend(0, 0.7, 0.3),
    Blend(0, 1, 0),
)
LOCAL_ONLY = Blend(0, 1, 0)

# The rest were chosen on the A100 tables, whole and thinned, with checks on the others.
_SHARPNESS = 6  # trees split on efficiency to this power, so they separate the good kernels
_DOUBT = 0.3  # the share of its score that a kernel loses if it was never tried
_FEW_TIMINGS = 20  # with this many, a quarter of that doubt is left
_PRIOR = 1e-3  # the weight of a kernel's overall mean, beside 1 for its neighbours
_FAILURE_PRIOR = 0.1  # and that of the kernel model's chance of running
_LEAST_STEPS, _MOST_STEPS, _TIMINGS_FOR_A_STEP = 150, 2000, 6  # of the kernel model
_INNER_FOLDS, _ENOUGH_SCORED = 4, 250  # folds are scored until this many sizes are
_INNER_EFFORT = 0.25  # a fold's share of the trees and of the steps
_MOST_SCORED = 1000
_SMALL_LEAD = 0.01  # of mean efficiency


class Predictions(NamedTuple):
    """`[sizes, kernels]` each."""

    model: np.ndarray
    local: np.ndarray
    overall: np.ndarray

    def blended(self, blend: Blend) -> np.ndarray:
        return blend.model * self.model + blend.local * self.local + blend.overall * self.overall


class Teacher(NamedTuple):
    """Made by `fit_teacher`. A part that the blend or the data has no use for is None."""

    targets: Targets  # with efficiency against the best that any kernel is thought to reach
    kernels: Sequence[Kernel]
    blend: Blend = LOCAL_ONLY
    model: KernelModel | None = None
    speed_forest: Forest | None = None
    failure_forest: Forest | None = None

    @property
    def cu_count(self) -> int | None:
        """The count that the labels follow, stated or found. None if they know nothing of waves."""
        return self.model.pairs.cost_model.cu_count if self.model and self.blend.model else None

    def label(self, sizes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The expected efficiency `[sizes, columns]`, in which a failure counts as 0."""
        return _predictions(self, sizes, columns).blended(self.blend)


def _doubt(targets: Targets) -> np.ndarray:
    """What is left of each kernel's score: a prediction from a few timings is a gamble."""
    timings, untried = targets.known.sum(axis=0), targets.untried.sum(axis=0)
    gaps = untried / np.maximum(timings + untried, 1)
    return (1 - _DOUBT * gaps * (_FEW_TIMINGS / (_FEW_TIMINGS + timings)) ** 2).astype(np.float32)


def _chance_of_running(
    teacher: Teacher, targets: Targets, sizes: np.ndarray, prior: np.ndarray | float
) -> np.ndarray | float:
    if teacher.failure_forest is None:
        return 1.0
    if targets.untried.any() or not targets.allowed.all():
        verdicts = np.hstack([targets.known, targets.known | targets.failed])
        ran, tried = np.hsplit(teacher.failure_forest.average(verdicts, sizes), 2)
        weight = _FAILURE_PRIOR * (1 - tried) + 1e-6
        chance = (ran + weight * prior) / (tried + weight)
    else:
        chance = teacher.failure_forest.average(targets.known, sizes)
    return chance**2 * (3 - 2 * chance)  # limits are sharp, and averaging blurs them


def _local_mean(forest: Forest, targets: Targets, sizes: np.ndarray) -> np.ndarray:
    if targets.known.all():
        return forest.average(targets.efficiency, sizes)
    evidence = np.hstack([targets.efficiency, targets.known, targets.untried])
    total, seen, untried = np.hsplit(forest.average(evidence, sizes), 3)
    where_known = targets.efficiency.sum(axis=0) / targets.known.sum(axis=0, dtype="f").clip(min=1)
    mean = (total + _PRIOR * where_known) / (seen + _PRIOR)
    return mean * (1 - _DOUBT * (untried / (seen + untried + 1e-6)) ** 2)


def _predictions(teacher: Teacher, sizes: np.ndarray, columns: np.ndarray) -> Predictions:
    targets = teacher.targets.of_kernels(columns)
    allowed = can_run_table([teacher.kernels[i].rule for i in columns], sizes)
    model = local = np.zeros(allowed.shape, np.float32)
    log_time, prior = teacher.model.predict(sizes, columns) if teacher.model else (None, 1.0)
    runs = allowed * np.float32(_chance_of_running(teacher, targets, sizes, prior))
    if log_time is not None:
        model = np.exp(log_time.min(axis=1, keepdims=True) - log_time) * runs * _doubt(targets)
        model /= model.max(axis=1, keepdims=True).clip(min=1e-9)
    if teacher.speed_forest is not None:
        local = _local_mean(teacher.speed_forest, targets, sizes) * runs
    # Here a size at which a kernel was not tried counts as 0, so that this is the safe choice.
    runnable = (targets.allowed & ~targets.failed).sum(axis=0, dtype=np.float32)
    return Predictions(model, local, targets.efficiency.sum(axis=0) / runnable.clip(min=1) * runs)


def _completed(teacher: Teacher) -> tuple[Targets, np.ndarray]:
    """The targets against the best that any kernel is thought to reach, and the gaps filled.

    The best of a few timings is not the best. Efficiency against it flatters the kernels that
    were tried, and most of all those that were always tried.
    """
    targets = teacher.targets
    if teacher.model is None or not targets.untried.any():
        return targets, targets.efficiency
    log_time, prior = teacher.model.predict(targets.sizes, np.arange(len(teacher.kernels)))
    speed = np.exp(log_time.min(axis=1, keepdims=True) - log_time)
    weights = targets.efficiency**2
    measured, predicted = (
        (weights * x).sum(axis=1, keepdims=True) for x in (targets.efficiency, speed)
    )
    guess = speed * (measured / predicted.clip(min=1e-9)) * _doubt(targets)
    guess *= _chance_of_running(teacher, targets, targets.sizes, prior)
    filled = np.where(targets.untried, guess, targets.efficiency)
    headroom = filled.max(axis=1).clip(min=1)
    corrected = targets._replace(
        efficiency=targets.efficiency / headroom[:, None], best=targets.best * headroom
    )
    return corrected, filled / headroom[:, None]


def _inner_scores(
    teacher: Teacher, split_on: np.ndarray, trees: int, steps: int, rng: np.random.Generator
) -> np.ndarray:
    """The efficiency of each blend's picks at sizes that it did not learn from, `[blends, sizes]`.

    A pick is among the kernels that were timed at the size: the others cannot be scored.
    """
    targets, scores = teacher.targets, []
    everything = np.arange(len(teacher.kernels))
    for fold in np.array_split(rng.permutation(len(targets.sizes)), _INNER_FOLDS):
        rest = np.delete(np.arange(len(targets.sizes)), fold)
        train, test = targets.take(rest), targets.take(fold[:_MOST_SCORED])
        inner = Teacher(
            train,
            teacher.kernels,
            model=teacher.model and kernel_model.fit_speed(teacher.model.pairs, train, steps, rng),
            speed_forest=forests.grow(forests.FOR_SPEED, train.sizes, split_on[rest], trees, rng),
        )
        parts = _predictions(inner, test.sizes, everything)
        picks = [np.where(test.known, parts.blended(x), -1).argmax(axis=1) for x in BLENDS]
        scores.append(test.efficiency[np.arange(len(test.sizes)), picks])
        if sum(x.shape[1] for x in scores) >= _ENOUGH_SCORED:
            break
    return np.hstack(scores)


def preferred(scores: np.ndarray) -> Blend:
    """The first blend within half a standard error of the best, by `[blends, sizes]` scores.

    The best of many blends leads by luck alone, so a small lead over the first must be clear.
    """
    behind = scores[scores.mean(axis=1).argmax()] - scores
    lead, error = behind.mean(axis=1), behind.std(axis=1) / behind.shape[1] ** 0.5
    if lead[0] < min(_SMALL_LEAD, 2 * error[0]):
        return BLENDS[0]
    return BLENDS[(lead <= 0.5 * error).argmax()]


def fit_teacher(
    targets: Targets,
    kernels: Sequence[Kernel],
    *,
    timed: bool,
    cu_count: int | None,
    trees: int,
    rng: np.random.Generator,
) -> Teacher:
    """A teacher for the kernels of `targets`. If they are not `timed`, only winners are known."""
    teacher = Teacher(targets, kernels)
    if targets.failed.any():
        failed = targets.failed.astype(np.float32)
        forest = forests.grow(forests.FOR_FAILURES, targets.sizes, failed, trees // 3, rng)
        teacher = teacher._replace(failure_forest=forest)
    steps = int(np.clip(targets.known.sum() / _TIMINGS_FOR_A_STEP, _LEAST_STEPS, _MOST_STEPS))
    if timed and targets.known.any():
        pairs = kernel_model.describe_pairs(targets, kernels, cu_count, rng)
        model = kernel_model.fit_speed(pairs, targets, steps, rng)
        if targets.failed.any() and targets.untried.any():
            model = kernel_model.with_failures(model, targets, steps, rng)
        teacher = teacher._replace(model=model)
    targets, filled = _completed(teacher)
    teacher, split_on = teacher._replace(targets=targets), filled**_SHARPNESS
    blend = LOCAL_ONLY
    if teacher.model is not None and len(targets.sizes) >= _INNER_FOLDS:
        effort = round(trees * _INNER_EFFORT / 2), round(steps * _INNER_EFFORT)
        blend = preferred(_inner_scores(teacher, split_on, *effort, rng))
    if blend.local:
        count = round(trees * blend.local)
        forest = forests.grow(forests.FOR_SPEED, targets.sizes, split_on, count, rng)
        teacher = teacher._replace(speed_forest=forest)
    if not blend.model and not (teacher.model and teacher.model.failure):
        teacher = teacher._replace(model=None)
    return teacher._replace(blend=blend)
