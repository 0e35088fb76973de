"""Dividing the budget: between the problem types, and between searching and checking."""

import math
import time
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from mlp_select.data.timings.timing import Pair, Runner, Stage, Timing
from mlp_select.gemm.problem import Problem
from mlp_select.tuning.candidates import UNSEEN, Calls, Row

SCREENING_ROUNDS = 4  # These rounds of the check decide which sizes are handed back.
REPORTED_ROUNDS = 6  # These give the reported figures. Fewer cannot give a 95% interval.
_TIMINGS_TO_CHECK = 2 * (SCREENING_ROUNDS + REPORTED_ROUNDS)

_CHECK_SHARE = 0.5  # The check of the workload's sizes may take this share of the budget.
_LEAST_COVERED, _LEAST_UNSEEN = 32, 6  # This many sizes are checked however short the budget is.
_SEARCH_SHARES = (0.3, 0.8)  # The search gets what the check leaves, within these shares.
# A problem type with less than this share of the workload's time is searched only if its part of
# the budget comes to this many seconds.
_SMALL_SHARE, _LEAST_SECONDS = 0.01, 60
_BLOCKS = (16, 256)  # The check times between this many sizes in one process.
_TIMING_TO_LAUNCH = 4  # Within that, a process times for this many times as long as it starts up.


@dataclass
class Pace:
    """How long the backend takes to start a batch, and to take each timing in it.

    It starts with a guess for `hipblaslt-bench`, which the first batches replace.
    """

    launch: float = 0.0
    each: float = 0.15
    batches: int = 0
    timings: int = 0

    def watch(self, run: Runner) -> Runner:
        """Return a runner that does the same, and updates this pace."""

        def watched(pairs: Sequence[Pair], stage: Stage) -> Generator[Timing, None, None]:
            start, arrivals = time.monotonic(), []
            try:
                with closing(run(pairs, stage)) as timings:
                    for timing in timings:
                        if timing.seconds:
                            arrivals.append(time.monotonic() - start)
                        yield timing
            finally:
                if len(arrivals) > 1 and stage != "verify":  # That stage waits for the CPU.
                    self._add(arrivals)

        return watched

    def _add(self, arrivals: Sequence[float]) -> None:
        gaps = len(arrivals) - 1
        self.batches, self.timings = self.batches + 1, self.timings + gaps
        self.each += (arrivals[-1] - arrivals[0] - gaps * self.each) / self.timings
        self.launch += (max(arrivals[0] - self.each, 0) - self.launch) / self.batches

    @property
    def block(self) -> int:
        """How many sizes one side of the check times before the other has its turn."""
        return int(np.clip(_TIMING_TO_LAUNCH * self.launch / max(self.each, 1e-9), *_BLOCKS))

    def affordable(self, budget: float) -> int:
        """Return how many sizes the check can time within its share of the budget."""
        for_one = _TIMINGS_TO_CHECK * (self.each + self.launch / self.block)
        return max(int(_CHECK_SHARE * budget / max(for_one, 1e-9)), _LEAST_COVERED)

    def unseen(self, budget: float, types: int) -> int:
        """Return how many unseen sizes the check times for each of the problem types."""
        return int(np.clip(self.affordable(budget) // (4 * types), _LEAST_UNSEEN, UNSEEN))

    def search_seconds(self, budget: float, covered: Sequence[int]) -> float:
        """Return the part of the budget that the check leaves, given each type's covered sizes."""
        unseen = 2 * SCREENING_ROUNDS * self.unseen(budget, len(covered)) * len(covered)
        launches = _TIMINGS_TO_CHECK * sum(math.ceil(x / self.block) for x in covered)
        timings = (_TIMINGS_TO_CHECK + 1) * sum(covered) + unseen
        left = 1 - (launches * self.launch + timings * self.each) / budget
        return budget * float(np.clip(left, *_SEARCH_SHARES))


def operands(problem: Problem) -> tuple[str, str]:
    """Return what problem types have in common if a library may serve them from the same rows."""
    return problem.transposes, problem.types


def covered_sizes(
    types: Sequence[Calls], count: int, checked_before: Collection[tuple[Problem, Row]] = ()
) -> list[list[Row]]:
    """Return for each problem type the sizes that may change, since the check will time them.

    These are the `count` heaviest sizes of all types, each type's heaviest, and those that an
    earlier run has checked. Types with the same operands cover a size together or not at all.
    """
    ranked = sorted(
        ((calls.problem, size, x.work) for calls in types for size, x in calls.by_size.items()),
        key=lambda item: -item[2],
    )
    chosen = [*checked_before, *((calls.problem, next(iter(calls.by_size))) for calls in types)]
    chosen += [(problem, size) for problem, size, _ in ranked[:count]]
    shared = {(operands(problem), size) for problem, size in chosen}
    return [[x for x in calls.by_size if (operands(calls.problem), x) in shared] for calls in types]


def budget_shares(work: Sequence[float], budget: float) -> np.ndarray:
    """Return each problem type's share of the search, given the time that its calls take.

    A share goes by the square root of that time, since a light type also needs a start.

    >>> budget_shares([9, 1, 0.001], 600).tolist()
    [0.75, 0.25, 0.0]
    """
    if not sum(work):
        return np.zeros(len(work))
    shares = np.sqrt(work) / np.sqrt(work).sum()
    is_small = np.array(work) < min(_SMALL_SHARE * sum(work), max(work))
    roots = np.where(is_small & (shares * budget < _LEAST_SECONDS), 0, np.sqrt(work))
    return roots / roots.sum()
