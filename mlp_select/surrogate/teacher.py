"""The teacher: the surrogate that labels unmeasured problems, for the network to imitate.

A small network does not generalise from a few hundred problems, but it copies a teacher well. The
teacher blends the kernel model's prediction, the mean over similar measured problems, each
kernel's overall mean, and a prior if there is one. `fit_teacher.py` fits it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.problems.kernel import Kernel
from mlp_select.problems.predicates import can_run_table
from mlp_select.surrogate.blend import LOCAL_ONLY, Blend, Parts
from mlp_select.surrogate.forests import Forest
from mlp_select.surrogate.kernel_model import KernelModel
from mlp_select.surrogate.overhang import overhang
from mlp_select.surrogate.pair_inputs import HOPELESS, Slowdown, slowdown_of
from mlp_select.surrogate.prediction import Prediction
from mlp_select.surrogate.targets import Targets

# These were chosen on the A100 tables, whole and thinned, with checks on the others.
_UNTRIED_DISCOUNT = 0.3  # The share of its score that a kernel loses if it was never tried.
_FEW_TIMINGS = 20  # With this many timings, a quarter of that discount is left.
_OVERALL_WEIGHT = 1e-3  # The weight of a kernel's overall mean, beside 1 for similar problems.
_MODEL_CHANCE_WEIGHT = 0.1  # The weight of the kernel model's chance of running, beside the same.

# These were set by judgement.
_LEAST_TRUST = 0.25  # A prior is trusted if this share of what it says reaches the predictions.
_PAST_LIMIT_CHANCE = 0.1  # The chance of running that is left past a prior's or a tile's limit.


class Teacher(NamedTuple):
    """A `Surrogate` that is fitted to a whole table. A part that is not needed is None."""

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

    def predict(self, sizes: np.ndarray, columns: np.ndarray | None = None) -> Prediction:
        """Return what to expect of the kernels in `columns`, or of all, on these problems."""
        parts, runs = self.parts(
            sizes, np.arange(len(self.kernels)) if columns is None else columns
        )
        return Prediction(parts.mean(self.blend), parts.spread(self.blend), runs)

    def label(self, sizes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the expected efficiency `[sizes, columns]`, in which a failure counts as 0."""
        efficiency, _, runs = self.predict(sizes, columns)
        return efficiency * runs

    def parts(self, sizes: np.ndarray, columns: np.ndarray) -> tuple[Parts, np.ndarray]:
        """Return the predictions before they are blended, and the chance of running."""
        targets = self.targets.of_kernels(columns)
        allowed = can_run_table([self.kernels[i].rule for i in columns], sizes)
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
