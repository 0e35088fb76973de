"""Carry what another GPU or build has measured over to the teacher of this one.

The prior gets a teacher of its own. That teacher's predictions become one more input of the new
kernel model and one more part of the blend, so the new timings decide how much of them to use.

A kernel slows down in steps, wherever its workgroups need one more wave. The prior's teacher knows
the shape of those steps, but has them in the wrong places for a GPU with more or fewer compute
units. So it is asked what it would predict for each count, and the count that fits the new timings
is kept.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.problems import sampling
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.kernel_list import KernelList
from mlp_select.problems.space import GEMM, Space
from mlp_select.surrogate.kernel_model import HOPELESS, measured_time, slowdown_of
from mlp_select.surrogate.prior import Prior
from mlp_select.surrogate.targets import Targets, targets_for
from mlp_select.surrogate.teacher import Teacher, fit_teacher

_COUNTS = np.arange(40, 641, 2)  # A newer GPU may also hold twice the workgroups on each unit.
# This many are enough, and take under a second.
_MOST_ROWS = 160
_MOST_TIMINGS = 600
_LEAST_TIMINGS = 30
# These were set by judgement, and checked on the A100 and the H100 tables.
_NOISE = 0.04  # The standard deviation of a fast kernel's log time around what explains it.
_SMOOTHING = 0.25  # Averaging predictions over counts whose logs are this close removes the steps.
_LEAST_EVIDENCE = 5  # A count must explain the timings by this many standard errors.
# If the best count is this many times the prior's, and its half has this share of its evidence,
# then the half is the number of units, and each holds twice the workgroups.
_LEAST_GROWTH = 1.5
_FOR_HALF = 0.7


class Shift(NamedTuple):
    """A prior's teacher for this GPU."""

    teacher: Teacher
    cu_count: int | None = None  # This GPU's number of compute units, if the timings show it.


def _with_count(teacher: Teacher, count: int) -> Teacher:
    model = teacher.model
    assert model is not None and model.inputs.cost_model is not None
    inputs = model.inputs._replace(cost_model=model.inputs.cost_model._replace(cu_count=count))
    return teacher._replace(model=model._replace(inputs=inputs))


def _smooth_effects(sizes: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
    """Return what may differ between GPUs apart from waves, each scaled by its likely size."""
    logs = GEMM.log_numbers(sizes[rows])
    logs = (logs - logs.mean(axis=0)) / (logs.std(axis=0) + 1e-6)
    of_kernel, of_problem = (x[:, None] == np.unique(x) for x in (columns, rows))
    small = [of_problem, *(x * log[:, None] for x in (of_kernel, logs) for log in logs.T)]
    return [np.full(len(rows), 10.0), 0.3 * logs, 0.2 * of_kernel, 0.03 * np.hstack(small)]


def _evidence(
    teacher: Teacher, positions: np.ndarray, targets: Targets, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return for each count how many standard errors of the timings its steps explain."""
    sizes, own = targets.sizes[rows], positions[columns][:, None]

    def predicted(count: int) -> np.ndarray:
        model = _with_count(teacher, count).model
        assert model is not None
        x, estimate = model.inputs.of(sizes, own, slowdown_of(None, sizes, own))
        inputs = np.hstack([model.inputs.kernel_inputs[own[:, 0]], x.T])
        first_layer = inputs @ model.correction.first[: inputs.shape[1]]
        return estimate[:, 0] + model.correction.outputs(first_layer)

    by_count = np.array([predicted(count) for count in _COUNTS.tolist()])
    by_count -= by_count.mean(axis=1, keepdims=True)
    near = (np.abs(np.log(_COUNTS / count)) < _SMOOTHING for count in (60, 120, 240))
    without_steps = [by_count[counts].mean(axis=0) for counts in near]
    effects = np.column_stack([*without_steps, *_smooth_effects(targets.sizes, rows, columns)])
    noise = _NOISE / targets.efficiency[rows, columns].clip(min=1e-3)
    lower = np.linalg.cholesky(effects @ effects.T + np.diag(noise**2))
    log_time = np.log(measured_time(targets, rows, columns))
    errors = solve_triangular(lower, log_time - log_time.mean(), lower=True)
    steps = solve_triangular(lower, by_count.T, lower=True)
    return errors @ steps / (np.linalg.norm(steps, axis=0) * errors.std() + 1e-12)


def shifted(
    teacher: Teacher, positions: np.ndarray, targets: Targets, rng: np.random.Generator
) -> Shift:
    """Return a prior's teacher with its waves where the timings `targets` have them.

    `positions` holds the teacher's column for each kernel of `targets`, or -1.
    """
    own_count = teacher.cu_count or 0
    if own_count < _COUNTS[0]:  # The prior's teacher has found no real waves.
        return Shift(teacher)
    timed = targets.known & (positions >= 0)
    timed[rng.permutation(len(timed))[_MOST_ROWS:]] = False
    rows, columns = rng.permutation(np.argwhere(timed))[:_MOST_TIMINGS].T
    if len(rows) < _LEAST_TIMINGS:
        return Shift(teacher)
    evidence = _evidence(teacher, positions, targets, rows, columns)
    if evidence.max() < _LEAST_EVIDENCE:
        return Shift(teacher)
    best = int(_COUNTS[evidence.argmax()])
    of_half = np.where(np.abs(2 * _COUNTS / best - 1) < 0.06, evidence, 0)
    is_doubled = best > _LEAST_GROWTH * own_count and of_half.max() >= _FOR_HALF * evidence.max()
    return Shift(_with_count(teacher, best), int(_COUNTS[of_half.argmax()]) if is_doubled else best)


log = logging.getLogger(__name__)

_MOST_KERNELS = 128  # Only the prior's best kernels are modelled, because each costs time.


class PriorTeacher(NamedTuple):
    """A teacher that was fitted to a prior, for some of the kernels here."""

    teacher: Teacher
    positions: np.ndarray  # The column in `teacher` of each kernel here, or -1.
    sizes: np.ndarray  # The prior's problems that are valid in the space here.
    cu_count: int | None = None  # The number of compute units here, if the prior has revealed it.

    def shifted_to(self, targets: Targets, rng: np.random.Generator) -> "PriorTeacher":
        """Return this teacher with its waves moved to where the timings here have them."""
        teacher, cu_count = shifted(self.teacher, self.positions, targets, rng)
        return self._replace(teacher=teacher, cu_count=cu_count)

    def slowdown(self, sizes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the log of each pair's time over the best time. This is a `Slowdown`.

        A kernel that the prior does not know gets the value of a typical one.
        """
        first, inverse = sampling.distinct(sizes)
        expected = self.teacher.label(sizes[first], np.arange(len(self.teacher.kernels)))
        expected /= expected.max(axis=1, keepdims=True).clip(min=1e-9)
        logs = np.minimum(-np.log(expected.clip(min=1e-9)), HOPELESS)
        with_typical = np.column_stack([logs, logs.mean(axis=1)])
        return with_typical[inverse[:, None], self.positions[columns]]


def fit_prior(
    prior: Benchmarks,
    kernels: Sequence[Kernel],
    space: Space,
    trees: int,
    rng: np.random.Generator,
    here: Targets | None = None,
) -> PriorTeacher | None:
    """Fit a teacher to what `prior` says about `kernels`.

    Return None if it says nothing, or if the winners among the measurements `here` refute it.
    """
    lined_up = Prior(prior, KernelList(kernels), space)
    if not len((table := lined_up.table).sizes):
        return None
    if here is not None and not lined_up.is_borne_out(here.sizes, here.efficiency.argmax(axis=1)):
        log.warning("the prior is not used: it expects little of the kernels that win here")
        return None
    merit = (table.efficiency**4).sum(axis=0)
    columns = np.sort(np.argsort(-merit, kind="stable")[: min(_MOST_KERNELS, (merit > 0).sum())])
    own = np.flatnonzero(lined_up.columns >= 0)
    table = replace(table, solutions=tuple(kernels[i] for i in own.tolist()))
    teacher = fit_teacher(
        targets_for(table, columns),
        [table.solutions[i] for i in columns],
        timed=table.kind == "timings",
        cu_count=prior.device.cu_count,
        trees=trees,
        rng=rng,
    )
    positions = np.full(len(kernels), -1)
    positions[own[columns]] = np.arange(len(columns))
    return PriorTeacher(teacher, positions, table.sizes[space.is_valid(table.sizes)])
