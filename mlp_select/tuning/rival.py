"""Finding the best single kernel, which is what a selector must beat where no library picks.

"Best" means the least time for all the workload's calls, which is the measure that is reported.
"""

import itertools
import math
import time
from collections.abc import Sequence

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.timings import Pair
from mlp_select.problems.kernel import Kernel
from mlp_select.tuning.campaign import Campaign, as_size

# A kernel is in the running until it takes this many times as long as the leader. That leaves room
# for a GPU that slowed down by 30% between the two kernels' timings.
_IN_THE_RUNNING = 1.35
_FINALISTS = 5
# The finalists are timed this often at this many of the heaviest sizes, and once at the others,
# where one disturbed timing cannot decide.
_FINAL_ROUNDS, _HEAVIEST = 3, 6
_DOUBT = 0.05  # A kernel with few timings is assumed to be poor at this share of the work.
_REFUSAL = 1e3  # A size that a kernel cannot run costs it this many times the whole workload.


def _costs(table: Benchmarks, calls: np.ndarray) -> np.ndarray:
    """Return `[sizes, kernels]`: the time of a size's calls as a share of the best for them all.

    It is NaN for a pair that has no timing. Sizes that no kernel ran cost nothing.
    """
    speed = table.speed[: len(calls)].astype(np.float64)
    runs = (speed > 0).any(axis=1, keepdims=True)
    work = (calls * table.space.work(table.sizes[: len(calls)]))[:, None]
    seconds = work / np.where(speed > 0, speed, np.nan)
    least = np.where(runs, np.fmin.reduce(seconds, axis=1, keepdims=True), 0)
    scale = least.sum() or 1.0
    return np.where(runs, np.where(speed < 0, _REFUSAL * (scale + least), seconds), 0) / scale


def _finalists(
    campaign: Campaign, calls: np.ndarray, deadline: float, max_timings: float
) -> list[Kernel]:
    """Time each kernel at ever more sizes, the heaviest first, until it is out of the running.

    A pair with no timing counts as fast as the best at its size, so no kernel drops out unjustly.
    Past the `deadline` or `max_timings`, only the kernels that look best by then go on.
    """
    asked: set[Pair] = set()
    shortlist: set[Kernel] = set()
    for step in (2**power for power in itertools.count()):
        table = campaign.table().benchmarks
        costs = _costs(table, calls)
        least, unknown = np.fmin.reduce(costs, axis=1, initial=np.inf), np.isnan(costs)
        bounds = np.where(unknown, least[:, None], costs).sum(axis=0)
        leader = bounds[~unknown.any(axis=0)].min(initial=np.inf)
        # A kernel looks as good as it is at the sizes where it was timed.
        looks = (np.nansum(costs, axis=0) + _DOUBT * _IN_THE_RUNNING) / (least @ ~unknown + _DOUBT)
        running = [x for x in np.argsort(looks) if bounds[x] <= _IN_THE_RUNNING * leader]
        if not shortlist and (time.monotonic() > deadline or len(asked) > max_timings):
            shortlist = {table.solutions[column] for column in running[:_FINALISTS]}
        pairs = []
        for column in (x for x in running if not shortlist or table.solutions[x] in shortlist):
            rows = sorted(np.flatnonzero(unknown[:, column]), key=lambda row: -least[row])
            due = [Pair(as_size(table.sizes[row]), table.solutions[column]) for row in rows]
            pairs += [x for x in due if x not in asked][: None if column == running[0] else step]
        if not pairs:
            break
        taken = campaign.time(pairs, "rival", math.inf if shortlist else deadline)
        is_cut = not shortlist and time.monotonic() > deadline
        asked.update([Pair(x.size, x.kernel) for x in taken] if is_cut else pairs)
    close = sorted(
        [x for x in running if not unknown[:, x].any()] or running, key=lambda x: bounds[x]
    )
    refusals = (costs >= _REFUSAL).sum(axis=0)
    return [table.solutions[x] for x in close if refusals[x] == refusals[close[0]]][:_FINALISTS]


def _winner(campaign: Campaign, calls: np.ndarray, finalists: Sequence[Kernel]) -> Kernel:
    """Time the finalists side by side at each size, so that a drift favours none of them."""
    table = campaign.table().benchmarks
    heaviest = np.argsort(-np.fmin.reduce(_costs(table, calls), axis=1), kind="stable")
    sizes, calls = [as_size(size) for size in table.sizes[heaviest]], calls[heaviest]
    seconds = np.full((_FINAL_ROUNDS, len(sizes), len(finalists)), np.inf)
    row_of = {size: row for row, size in enumerate(sizes)}
    column_of = {kernel.key: column for column, kernel in enumerate(finalists)}
    for turn in range(_FINAL_ROUNDS):
        order = [*finalists[turn:], *finalists[:turn]]
        due = sizes[:_HEAVIEST] if turn else sizes
        for timing in campaign.time([Pair(x, y) for x in due for y in order], "rival"):
            if timing.kernel and timing.seconds:
                seconds[turn, row_of[timing.size], column_of[timing.kernel.key]] = timing.seconds
    runs, complete = np.isfinite(seconds).any(axis=0), np.isfinite(seconds).all(axis=2)
    totals = np.zeros(len(finalists))
    for row in np.flatnonzero(complete.any(axis=0)):
        rounds = seconds[complete[:, row], row]
        level = np.median(rounds, axis=1, keepdims=True)
        totals += calls[row] * np.median(rounds / level, axis=0) * np.median(level)
    return finalists[np.lexsort((totals, -runs.sum(axis=0)))[0]]


def best_single_kernel(
    campaign: Campaign, calls: np.ndarray, deadline: float = math.inf, max_timings: float = math.inf
) -> Kernel | None:
    """Return the kernel that takes the least time for the `calls` of the campaign's first sizes.

    A kernel that runs all of those sizes beats any that does not. None means that no kernel ran.
    """
    finalists = _finalists(campaign, calls, deadline, max_timings)
    if len(finalists) < 2:
        return next(iter(finalists), None)
    return _winner(campaign, calls, finalists)
