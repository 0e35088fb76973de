"""A task for each problem type of a workload, and the sizes that its check covers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median_low

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.timings import SEARCH_STAGES
from mlp_select.errors import InputError
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.tuning.backends.backend import Backend, Timer, Unsupported
from mlp_select.tuning.campaign import Campaign
from mlp_select.tuning.candidates import (
    MOST_SEARCHED,
    CalledSize,
    Calls,
    Candidates,
    Row,
    candidates_for,
    heaviest_first,
)
from mlp_select.tuning.job.budget import Pace, budget_shares, checked_counts, covered_sizes
from mlp_select.tuning.job.options import TuneOptions
from mlp_select.tuning.timings_file import TimingsFile

# A time that is this many times longer or shorter than the workload's usual one is not believed.
_WIDEST = 1e5

Say = Callable[[str], None]  # This tells the user what is being done.
Skipped = list[tuple[Calls, str]]  # These problem types cannot be timed, for these reasons.


@dataclass(frozen=True)
class TypeTask:
    """One problem type's calls, and the means of timing them."""

    calls: Calls
    timer: Timer
    file: TimingsFile
    options: TuneOptions
    prior: Benchmarks | None = None
    covered: Sequence[Row] = ()  # The check will time these sizes. The others keep their pick.

    @property
    def problem(self) -> Problem:
        return self.calls.problem

    @property
    def searched(self) -> set[Row]:
        """The sizes at which any kernel but the stock pick has been tried."""
        return {x.size for x in self.file.of(self.problem) if x.stage in SEARCH_STAGES}

    def with_measured_times(self) -> "TypeTask":
        """Return the task with the stock picks' times for its guesses, or else typical times."""
        times = defaultdict(list)
        for x in self.file.of(self.problem):
            if x.seconds and x.stage == ("stock" if self.timer.has_stock else "search"):
                times[x.size].append(x.seconds)
        typical = {size: median_low(own) for size, own in times.items()}
        usual = median_low(typical.values() or [1])
        typical = {x: y for x, y in typical.items() if 1 / _WIDEST < y / usual < _WIDEST}
        return replace(self, calls=self.calls.with_seconds(typical))

    @cached_property
    def candidates(self) -> Candidates:
        by_size = self.calls.by_size
        covered_first = {**{size: by_size[size] for size in self.covered}, **by_size}
        return candidates_for(
            Calls(self.problem, covered_first),
            self.options.vary,
            self.options.config.seed,
            known=self.searched,
            space=self.file.space,
        )

    @cached_property
    def campaign(self) -> Campaign:
        return Campaign(
            self.problem,
            self.timer.kernels,
            self.candidates.sizes,
            self.candidates.demand,
            self.timer.run,
            self.file,
            called=min(len(self.covered), MOST_SEARCHED),
            has_stock=self.timer.has_stock,
            groups=self.timer.shards,
            space=self.file.space,
            prior=self.prior,
            crashes=self.timer.crashes,
        )


def named_by(backend: Backend, types: Sequence[Calls]) -> list[Calls]:
    """Return the workload's problem types as the backend names them. It may refuse the mix."""
    own = [calls for calls in types if calls.counted]
    problems = backend.problems([calls.problem for calls in own])
    named = [replace(calls, problem=x) for calls, x in zip(own, problems, strict=True)]
    return [*named, *(calls for calls in types if not calls.counted)]


def completed(types: Iterable[Calls], backend: Backend) -> tuple[list[Calls], Skipped]:
    """Name each problem type in full, and merge those that turn out to be the same."""
    merged: dict[Problem, list[tuple[Row, CalledSize]]] = defaultdict(list)
    skipped = []
    for calls in types:
        try:
            problem = replace(backend.kernels(calls.problem)[0], device=Device())
        except Unsupported as error:
            skipped.append((calls, str(error)))
        else:
            merged[problem] += calls.by_size.items()
    return heaviest_first(Calls.of(*item) for item in merged.items()), skipped


def start_tasks(
    types: Iterable[Calls], backend: Backend, file: TimingsFile, options: TuneOptions, pace: Pace
) -> tuple[list[TypeTask], Skipped]:
    """Return a task for each problem type that the backend can time, and the other types."""
    tasks = []
    types, skipped = completed(types, backend)
    for calls in types:
        logged = {size: x.arguments for size, x in calls.by_size.items()}
        try:
            timer = backend.timer(calls.problem, logged, file.of(calls.problem))
        except Unsupported as error:
            skipped.append((calls, str(error)))
        else:
            tasks.append(TypeTask(calls, pace.watch(timer, backend.workers), file, options))
    if not any(task.calls.counted for task in tasks):
        raise InputError("\n".join(f"{x.problem.type_label}: {why}" for x, why in skipped))
    return tasks, skipped


def with_coverage(tasks: Sequence[TypeTask], pace: Pace, budget: float) -> list[TypeTask]:
    """Give each task as many sizes to cover as the check can afford at this pace."""
    checked_before = {
        (task.problem, x.size)
        for task in tasks
        for x in task.file.of(task.problem)
        if x.stage == "after" and x.size in task.calls.by_size
    }
    types = [task.calls for task in tasks]
    shares = budget_shares([calls.work.sum() for calls in types], budget)
    count = pace.affordable(budget, int(np.count_nonzero(shares)))
    covered = covered_sizes(types, count, checked_before)
    return [replace(task, covered=sizes) for task, sizes in zip(tasks, covered, strict=True)]


def division(tasks: Sequence[TypeTask], budget: float) -> tuple[np.ndarray, list[int]]:
    """Return each task's share of the search, and the sizes of each type that will be checked."""
    types = [task.calls for task in tasks]
    shares = budget_shares([calls.work.sum() for calls in types], budget)
    return shares, checked_counts(types, [task.covered for task in tasks], shares)
