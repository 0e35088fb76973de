"""The score of `ms.tune`: how much faster a selector's picks are than the best single kernel.

The fastest of many noisy timings is partly luck, so the timings that a selector was fitted to
flatter it. A few problems are therefore kept from most of the search. A selector that is fitted at
that point picks for them, and its picks are timed beside the single kernel. Then the search goes on
with all problems, so the final selector has lost none.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import t as student

from mlp_select.data.timings import Pair, Stage
from mlp_select.model.pick import NONE
from mlp_select.model.selector import Selector
from mlp_select.tuning.campaign import Budget, Campaign, as_size
from mlp_select.tuning.candidates import Row
from mlp_select.tuning.paired import CONFIDENCE

STAGE: Stage = "rival"  # The timings for the score are recorded as this.

# These were set by judgement, so that the score costs the selector little.
_PROBLEMS_FOR_ONE = 8  # One problem is held out for every so many.
_TIMINGS_FOR_ONE = 24  # And at most one for every so many timings.
_ROOT_SHARE = 0.45  # And at most this share of the root of their number.
_MOST_HELD_OUT = 30
_LEAST_HELD_OUT = 3  # Fewer would say nothing, so then none is held out.


@dataclass(frozen=True)
class Gain:
    """A selector's speed beside that of the best single kernel.

    Attributes:
        best_single: The name of the kernel that the fit expects to do best on all problems.
        speedup: How many times as fast the picks are, as a geometric mean over the problems at
            which both ran. It is None if there is no such problem.
        interval: The 95% confidence interval of that mean, or None if only one problem has both.
        problems: The number of those problems.
        held_out: Whether the picks are from before the search came to those problems. If not,
            luck in the timings and the choice of what was timed flatter `speedup`.
        failures: At how many further problems the pick could not run, or there was none.
        single_failures: At how many the best single kernel could not run.
    """

    best_single: str
    speedup: float | None
    interval: tuple[float, float] | None
    problems: int
    held_out: bool
    failures: int
    single_failures: int


class HeldOut(NamedTuple):
    """The problems to score on."""

    rows: np.ndarray  # Their rows among the candidates.
    until: int | None = None  # An earlier run has scored on them after this many timings.


def hold_out(campaign: Campaign, timings_left: float) -> HeldOut:
    """Return problems that have no timing yet, or those of an earlier run if it had more."""
    sizes, timings = list(map(as_size, campaign.candidates.sizes)), campaign.timings
    seen, order = (
        {x.size for x in timings},
        np.random.default_rng(campaign.seed).permutation(len(sizes)),
    )
    by_timings = min(timings_left / _TIMINGS_FOR_ONE, _ROOT_SHARE * max(timings_left, 0) ** 0.5)
    count = min(len(sizes) / _PROBLEMS_FOR_ONE, by_timings, _MOST_HELD_OUT)
    held = HeldOut(np.array([x for x in order if sizes[x] not in seen][: max(int(count), 0)], int))
    starts = [
        i for i in range(1, len(timings)) if timings[i - 1].stage != timings[i].stage == STAGE
    ]
    if starts:
        scored = {x.size for x in timings[starts[-1] :] if x.stage == STAGE}
        if len(rows := np.flatnonzero([size in scored for size in sizes])) > len(held.rows):
            held = HeldOut(rows, starts[-1])
    return held if len(held.rows) >= _LEAST_HELD_OUT else HeldOut(held.rows[:0])


def _rivals(selector: Selector, sizes: np.ndarray) -> list[tuple[Pair, Pair]]:
    """Return each problem with its pick, and with the best single kernel, which a fit lists first.

    A kernel is None where there is no pick, or the single one breaks a constraint.
    """
    picks, valid = selector.in_numpy.pick(sizes), selector.in_numpy.valid(sizes)[:, 0]
    return [
        (
            Pair(size, None if pick == NONE else selector.solutions[pick]),
            Pair(size, selector.solutions[0] if is_valid else None),
        )
        for size, pick, is_valid in zip(map(as_size, sizes), picks, valid, strict=True)
    ]


def _seconds(campaign: Campaign) -> dict[tuple[Row, str], float]:
    """Return the latest time of each problem and kernel's name, which is infinite for a failure."""
    own = campaign.timer.kernels.own(x.kernel for x in campaign.timings)
    timed = ((x, own.get(x.kernel.key)) for x in campaign.timings if x.kernel)
    return {(x.size, kernel.name): x.seconds or math.inf for x, kernel in timed if kernel}


def _gain(
    selector: Selector, sizes: np.ndarray, seconds: Mapping[tuple[Row, str], float], held_out: bool
) -> Gain:
    def time_of(pair: Pair) -> float:
        return seconds.get((pair.size, pair.kernel.name), math.nan) if pair.kernel else math.inf

    times = np.array([list(map(time_of, both)) for both in _rivals(selector, sizes)])
    picked, single = times[np.isfinite(times).all(axis=1)].T
    logs, interval = np.log(single / picked), None
    if len(logs) > 1:
        error = (
            student.ppf((1 + CONFIDENCE) / 2, len(logs) - 1) * logs.std(ddof=1) / len(logs) ** 0.5
        )
        interval = math.exp(logs.mean() - error), math.exp(logs.mean() + error)
    speedup = math.exp(logs.mean()) if len(logs) else None
    failures = np.isinf(times).sum(axis=0).tolist()
    return Gain(selector.kernels[0], speedup, interval, len(logs), held_out, *failures)


def held_out_gain(
    campaign: Campaign, selector: Selector, sizes: np.ndarray, budget: Budget
) -> Gain:
    """Time the picks and the best single kernel at `sizes`, within the budget, and compare them."""
    known, rivals = _seconds(campaign), _rivals(selector, sizes)
    # Each side goes first in turn, so that neither always meets a cold cache.
    pairs = dict.fromkeys(x for i, both in enumerate(rivals) for x in both[:: (-1) ** i])
    due = [x for x in pairs if x.kernel and (x.size, x.kernel.name) not in known]
    campaign.time(due[: int(np.clip(budget.timings, 0, len(due)))], STAGE, budget.deadline)
    return _gain(selector, sizes, _seconds(campaign), held_out=True)


def gain_in_search(campaign: Campaign, selector: Selector) -> Gain:
    """Compare the picks and the best single kernel wherever the search has timed both."""
    return _gain(selector, selector.provenance.sizes, _seconds(campaign), held_out=False)
