"""Dividing the budget: between the problem types, and between searching and checking."""

import math
import time
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from mlp_select.data.timings import Pair, Stage, Timing
from mlp_select.errors import InputError, option
from mlp_select.problems.problem_type import Problem
from mlp_select.tuning.backends.backend import Timer
from mlp_select.tuning.candidates import UNSEEN, Calls, Row

SCREENING_ROUNDS = 4  # These rounds of the check decide which sizes are handed back.
# These give the reported figures. They have 70 balanced orders, so a disturbance favours one side
# in all rounds with a chance of at most 2 in 70. Six rounds have only 20, too few for 95%.
REPORTED_ROUNDS = 8
_ROUNDS = SCREENING_ROUNDS + REPORTED_ROUNDS

# A run keeps its budget within a fifth, which leaves room for these two factors on the budget.
OVERRUN = 1.15  # What the run must do may be planned to take this long.
LAST_OPTIONAL = 1.1  # Rounds that it can do without end by then.
_CHECK_SHARE = 0.55  # The check may take this share of the budget.
# This many sizes are checked however short the budget is.
_LEAST_COVERED = 8
_LEAST_UNSEEN = 6
_MOST_SHARE_TO_FIND = 0.8  # Finding the kernels gets what the check leaves, up to this share.
SEARCH_SHARE = 0.38  # The search's own share is fixed, so that more GPUs mean more timings.
# A problem type's shortest search has one round and the check of its winners' results.
_LEAST_LAUNCHES = 5
_LEAST_TIMINGS = 60
_CPU_SECONDS = 10  # After a short search, training and writing take about this long.
# A problem type with less than this share of the workload's time is searched only if its part of
# the budget comes to this many seconds.
_SMALL_SHARE = 0.01
_LEAST_SECONDS = 60
_BLOCKS = (16, 256)  # The check times between this many sizes in one process.
_TIMING_TO_LAUNCH = 4  # Within that, a process times for this many times as long as it starts up.
# These stages run at the pace of the check. The search is quicker, or waits for a compiler.
_LIKE_THE_CHECK = ("stock", "confirm", "before", "after")


@dataclass
class Pace:
    """How long the backend takes to start a batch, and to take each timing in it.

    It starts with a guess for `hipblaslt-bench`, which the first batches replace.
    """

    launch: float = 0.0
    each: float = 0.15
    batches: int = 0
    timings: int = 0

    def watch(self, timer: Timer, workers: int) -> Timer:
        """Return a timer that does the same, and updates this pace unless the program crashes."""

        def watched(pairs: Sequence[Pair], stage: Stage) -> Generator[Timing, None, None]:
            start, arrivals, crashes = time.monotonic(), [], timer.crashes.count
            is_usual = stage in _LIKE_THE_CHECK
            try:
                with closing(timer.run(pairs, stage)) as timings:
                    for timing in timings:
                        is_usual &= not timing.is_crash
                        if timing.seconds:
                            arrivals.append(time.monotonic() - start)
                        yield timing
            finally:
                if arrivals and is_usual and timer.crashes.count == crashes:
                    self._add(arrivals, workers)

        return timer._replace(run=watched)

    def _add(self, arrivals: Sequence[float], workers: int) -> None:
        gaps = max(len(arrivals) - workers, 0)  # Each GPU's first timing comes with the launch.
        self.batches, self.timings = self.batches + 1, self.timings + gaps
        if gaps:
            self.each += (arrivals[-1] - arrivals[0] - gaps * self.each) / self.timings
        self.launch += (max(arrivals[0] - self.each, 0) - self.launch) / self.batches

    @property
    def block(self) -> int:
        """How many sizes one side of the check times before the other has its turn."""
        return int(np.clip(_TIMING_TO_LAUNCH * self.launch / max(self.each, 1e-9), *_BLOCKS))

    @property
    def least_search(self) -> float:
        """The seconds of one problem type's shortest search."""
        return _LEAST_LAUNCHES * self.launch + _LEAST_TIMINGS * self.each

    def round_seconds(self, counts: Iterable[int]) -> float:
        """Return the time of one round of the check, given the sizes of each problem type."""
        return 2 * sum(math.ceil(x / self.block) * self.launch + x * self.each for x in counts)

    def affordable(self, budget: float, types: int) -> int:
        """Return how many sizes the check can time within its share of the budget."""
        for_sizes = _CHECK_SHARE * budget / _ROUNDS - self.round_seconds([_LEAST_UNSEEN] * types)
        for_one = self.round_seconds([self.block]) / self.block
        return max(int(for_sizes / max(for_one, 1e-9)), _LEAST_COVERED)

    def unseen(self, budget: float, types: int) -> int:
        """Return how many unseen sizes the check times for each of the problem types."""
        return int(np.clip(self.affordable(budget, types) // (4 * types), _LEAST_UNSEEN, UNSEEN))

    def after_search(self, budget: float, covered: Sequence[int]) -> float:
        """Return the seconds to train and to check, given each checked type's covered sizes."""
        unseen = self.unseen(budget, max(len(covered), 1))
        return _CPU_SECONDS + _ROUNDS * self.round_seconds(x + unseen for x in covered)

    def search_seconds(self, budget: float, covered: Sequence[int], spent: float = 0) -> float:
        """Return the part of the budget that is left to search, once `spent` seconds are gone."""
        left = budget - spent - self.after_search(budget, covered)
        return float(np.clip(left, 0, _MOST_SHARE_TO_FIND * budget))


def require_enough(budget: float, needed: Callable[[float], float]) -> None:
    """Refuse a budget that cannot be kept. `needed` gives the least seconds of a run under one."""
    if needed(least := budget) <= OVERRUN * budget:
        return
    while needed(least) > least:
        least = 10 * math.ceil(needed(least) / 10)
    raise InputError(
        f"{option('budget')} of {budget:g} s is too short to tune this workload and check the "
        f"result on this machine. The least that will do is {option('budget', f'{least:g}s')}"
    )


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


def checked_counts(
    types: Sequence[Calls], covered: Sequence[Sequence[Row]], shares: np.ndarray
) -> list[int]:
    """Return the number of covered sizes of each type that is searched, or meets one that is."""
    tuned = {operands(calls.problem) for calls, share in zip(types, shares, strict=True) if share}
    return [len(y) for x, y in zip(types, covered, strict=True) if operands(x.problem) in tuned]
