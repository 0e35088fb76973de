"""Confirming the finalists: the best kernels are timed again.

The fastest of many noisy timings is partly luck, and a kernel's time among other kernels in one
process can be biased. So each finalist is timed again in processes of its own.
"""

import math
import time
from collections import defaultdict

import numpy as np

from mlp_select.data.timings import Pair
from mlp_select.data.timings_table import Table
from mlp_select.tuning.campaign import Campaign, as_size

_REPEATS = 3  # A median of three ignores one disturbed timing.
_FINALISTS = 3  # This many kernels are confirmed at each size, beside the stock pick.
# A kernel needs the first share of the best speed to be timed again, and the second for repeats.
_IN_THE_RUNNING = (0.9, 0.97)


def _due(table: Table, called: int) -> np.ndarray:
    """Return a mask `[rows, kernels]` of the pairs that need another timing.

    A kernel that only comes second, or wins only outside the first `called` sizes, is timed at one
    size to find its bias.
    """
    benchmarks, counts = table.benchmarks, table.confirmations
    efficiency = benchmarks.efficiency * table.searched[:, None]
    due = np.zeros(counts.shape, bool)
    rows = np.arange(called)[:, None]
    leaders = np.argsort(-efficiency[:called], axis=1)[:, :_FINALISTS]
    needed = np.where(counts[rows, leaders] == 0, *_IN_THE_RUNNING)
    due[rows, leaders] = (efficiency[rows, leaders] >= needed) & (counts[rows, leaders] < _REPEATS)
    for row in np.flatnonzero(table.stock[:called] >= 0).tolist():
        column = table.stock[row]
        due[row, column] |= efficiency[row, column] > 0 and not counts[row, column]
    covered = (due + counts).sum(axis=0) > 0
    runners_up = [(row, x) for row in range(called) for x in leaders[row, :2]]
    for row, column in (*runners_up, *enumerate(benchmarks.winners)):
        if efficiency[row, column] > 0 and not covered[column]:
            due[row, column] = covered[column] = True
    return due


def confirm_finalists(
    campaign: Campaign,
    deadline: float = math.inf,
    *,
    max_timings: float = math.inf,
) -> None:
    """Time finalists until the best kernels are confirmed ones, or a limit is reached.

    A finalist that falls back lets the next one in. The kernels that carry the most time go first.
    Earlier confirmations in the campaign's file count towards `max_timings`.
    """
    asked: dict[Pair, int] = defaultdict(int)
    processes, used = 0, sum(x.stage == "confirm" for x in campaign.timings)
    while True:
        table = campaign.table()
        if not (table.benchmarks.best > 0).any():
            return
        due = _due(table, campaign.called)
        weight = campaign.demand @ (due / (1 + table.confirmations))
        started = processes
        for column in np.argsort(-weight, kind="stable"):
            if not due[:, column].any():
                continue
            if time.monotonic() > deadline or used >= max_timings:
                return
            kernel = table.benchmarks.solutions[column]
            pairs = [Pair(as_size(size), kernel) for size in campaign.sizes[due[:, column]]]
            if pairs := [pair for pair in pairs if asked[pair] < _REPEATS]:
                pairs = pairs[: int(min(len(pairs), max_timings - used))]
                campaign.time(pairs, "confirm", deadline)
                asked.update((pair, asked[pair] + 1) for pair in pairs)
                processes, used = processes + 1, used + len(pairs)
        if processes == started:
            return
