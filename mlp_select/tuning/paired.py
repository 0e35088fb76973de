"""Paired timings: the same sizes before and after tuning, timed in turns.

A GPU's speed drifts with its temperature and with other users' work. So a time is only ever
compared with the other side's time of the same round, which was taken moments earlier or later.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from scipy.stats import quantile_test

from mlp_select.data.timings import Pair, Stage, Timing
from mlp_select.problems.kernel import Kernel, KernelKey
from mlp_select.problems.problem_type import Problem

CONFIDENCE = 0.95
# A round whose two times multiply to this much more than those of a quiet round was disturbed.
_DISTURBED = 1.1
_LEAST_QUIET_ROUNDS = 3  # With three, the median ignores the round in which the GPU slowed down.
_RESOLUTION = 1.002  # An interval reaches at least this far, since programs round their times.
_ESTIMATE_ERROR = 1.5  # The time of the sizes that were never timed may be off by this factor.

# Times these pairs of a problem type. A pair that could not be measured gets no timing.
TimePairs = Callable[[Problem, Sequence[Pair], Stage], Sequence[Timing]]

# A size is in the workload, or stands for sizes that tuning never saw, or belongs to another
# workload that the same library serves. Only the first kind counts towards the speed-up.
Role = Literal["workload", "unseen", "other"]


class Side(NamedTuple):
    """One size's timings before tuning, or after it."""

    asked: Kernel | None = None  # None asks a library for its own pick.
    kernel: Kernel | None = None  # The kernel that ran.
    seconds: tuple[float, ...] = ()  # One for each round, and NaN for a round with no time.
    refusals: int = 0
    has_fault: bool = False  # Whether it hung, crashed or gave a wrong or impossible result.

    @property
    def ran(self) -> bool:
        return not all(map(math.isnan, self.seconds))

    @property
    def key(self) -> KernelKey | None:
        return None if self.kernel is None else self.kernel.key

    @property
    def is_given_up(self) -> bool:
        return self.has_fault or self.refusals > 1

    def after_round(self, timing: Timing | None) -> "Side":
        """Return this side with one more round, for which `timing` may be missing."""
        if timing is None:
            return self._replace(seconds=(*self.seconds, math.nan))
        return Side(
            self.asked,
            self.kernel or timing.kernel,
            (*self.seconds, timing.seconds or math.nan),
            self.refusals + (timing.status == "cannot_run"),
            self.has_fault or timing.is_fault,
        )


_UNTIMED = Side()


@dataclass(frozen=True)
class Compared:
    """One size's timings on both sides."""

    problem: Problem
    size: tuple[int, ...]
    role: Role = "workload"
    calls: float = 1
    before: Side = _UNTIMED
    after: Side = _UNTIMED

    @property
    def key(self) -> tuple[Problem, tuple[int, ...]]:
        return self.problem, self.size

    @property
    def changed(self) -> bool:
        """Whether the two sides ran different kernels."""
        return self.before.key != self.after.key

    @cached_property
    def times(self) -> np.ndarray:
        """The seconds `[rounds, (before, after)]` of the rounds in which both sides ran."""
        times = np.array([self.before.seconds, self.after.seconds]).T
        return times[~np.isnan(times).any(axis=1)]

    @cached_property
    def speedup(self) -> float | None:
        """The median speed-up of the quiet rounds, or None if too few rounds have both times.

        Disturbances only slow a GPU down. Rounds are chosen by the product of their two times,
        which favours neither side.
        """
        if 2 * len(self.times) < max(len(self.before.seconds), 1):
            return None
        before, after = np.log(self.times).T
        level = before + after
        is_quiet = level <= np.sort(level)[:_LEAST_QUIET_ROUNDS].max() + math.log(_DISTURBED)
        return math.exp(np.median((before - after)[is_quiet]))

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.speedup is None:
            return None
        return median_interval(self.times[:, 0] / self.times[:, 1], self.speedup)

    @cached_property
    def seconds(self) -> tuple[float | None, float | None]:
        """The typical time of a call before and after. Their ratio is `speedup`."""
        if self.speedup is None:
            return _typical(self.before.seconds), _typical(self.after.seconds)
        before = _typical(self.before.seconds)
        return before, before and before / self.speedup

    def afresh(self) -> "Compared":
        """Return the same comparison with no timings."""
        return replace(self, before=Side(self.before.asked), after=Side(self.after.asked))


def _typical(seconds: Sequence[float]) -> float | None:
    """Return the mean without the two extremes, or None if there is no time."""
    known = sorted(x for x in seconds if not math.isnan(x))
    middle = known[1:-1] or known
    return sum(middle) / len(middle) if middle else None


def median_interval(values: np.ndarray, estimate: float) -> tuple[float, float]:
    """Return the sign test's interval for the median of `values`, widened to hold `estimate`.

    It assumes nothing about the noise but that a value is as likely to be too high as too low.
    It needs six values to reach `CONFIDENCE`; of fewer, it is their whole range.

    >>> median_interval(np.array([0.7, 1.1, 1.2, 1.2, 1.2, 1.2, 1.2, 1.2, 1.3, 1.9]), 1.2)
    (1.1, 1.3)
    """
    interval = quantile_test(values).confidence_interval(CONFIDENCE)
    low, high = np.where(np.isnan(interval), (values.min(), values.max()), interval).tolist()
    return min(low, estimate / _RESOLUTION), max(high, estimate * _RESOLUTION)


def _blocks(rows: Sequence[Compared], most: int) -> Iterator[list[int]]:
    """Yield the positions of the rows in groups of up to `most`, each of one problem type."""
    positions = defaultdict(list)
    for i, row in enumerate(rows):
        positions[row.problem].append(i)
    for own in positions.values():
        yield from (x.tolist() for x in np.array_split(own, math.ceil(len(own) / most)))


def _time_block(rows: Sequence[Compared], time: TimePairs, after_first: bool) -> list[Compared]:
    alive = [row for row in rows if not (row.before.is_given_up or row.after.is_given_up)]
    turns: list[tuple[Stage, list[Pair]]] = [
        ("before", [Pair(row.size, row.before.asked) for row in alive]),
        ("after", [Pair(row.size, row.after.asked) for row in alive]),
    ]
    taken = {
        (stage, timing.size): timing
        for stage, pairs in (reversed(turns) if after_first else turns)
        for timing in time(rows[0].problem, pairs, stage)
    }
    return [
        replace(
            row,
            before=row.before.after_round(taken.get(("before", row.size))),
            after=row.after.after_round(taken.get(("after", row.size))),
        )
        for row in rows
    ]


def _balanced_order(rounds: int, rng: random.Random) -> list[bool]:
    """Return for each round whether the second side goes first, which it does in half of them."""
    order = [False, True] * (rounds // 2) + [rng.random() < 0.5] * (rounds % 2)
    return rng.sample(order, rounds)


def time_rounds(
    rows: Sequence[Compared], rounds: int, time: TimePairs, block: int, rng: random.Random
) -> list[Compared]:
    """Return the rows with `rounds` more rounds, in which the sides take turns every `block` sizes.

    Each side goes first equally often, which cancels a steady drift. The order is random, since
    some periodic disturbance keeps step with any fixed one.
    """
    rows = list(rows)
    blocks = [(positions, _balanced_order(rounds, rng)) for positions in _blocks(rows, block)]
    for number in range(rounds):
        for positions, order in blocks:
            timed = _time_block([rows[i] for i in positions], time, order[number])
            for i, row in zip(positions, timed, strict=True):
                rows[i] = row
    return rows


class Total(NamedTuple):
    """The time of all calls before and after, with an interval for their ratio."""

    before: float
    after: float
    interval: tuple[float, float]

    @property
    def speedup(self) -> float:
        return self.before / self.after


def total(rows: Sequence[Compared], unchanged: float = 0, unknown: float = 0) -> Total | None:
    """Add up rows that were timed in the same rounds, or return None if none has a speed-up.

    Each round gives one estimate of the whole, and the interval comes from those. `unchanged` is
    the estimated time of further calls, which count alike on both sides. `unknown` is the
    part of that which is a mere guess, and may be nothing.
    """
    if not (rows := [row for row in rows if row.speedup]):
        return None
    calls = np.array([row.calls for row in rows])
    typical = np.array([row.seconds for row in rows], np.float64)
    times = np.array([(row.before.seconds, row.after.seconds) for row in rows])
    times = np.where(np.isnan(times).any(axis=1, keepdims=True), typical[..., None], times)
    before, after = calls @ typical + unchanged
    before_by_round, after_by_round = np.tensordot(calls, times, axes=1)
    bounds = [
        bound
        for rest in ((unchanged - unknown) / _ESTIMATE_ERROR, unchanged * _ESTIMATE_ERROR)
        for bound in median_interval(
            (before_by_round + rest) / (after_by_round + rest), before / after
        )
    ]
    return Total(float(before), float(after), (float(min(bounds)), float(max(bounds))))
