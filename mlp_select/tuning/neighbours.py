"""Trying the kernels that win somewhere at each of the workload's own sizes.

The search samples. This step fills its gaps, so that a size gets the best of the kernels that end
up in the selector, and not just the best of the few that were drawn for it.
"""

import math
import time

import numpy as np
from scipy.spatial.distance import cdist

from mlp_select.data.timings import Pair
from mlp_select.data.timings_table import Table
from mlp_select.problems.predicates import can_run_table
from mlp_select.tuning.campaign import Campaign, as_size

_WINNING = 0.98  # A kernel that comes this close to the best at some size may end up deployed.
_NEIGHBOURS = 4  # The winners of this many nearest sizes are tried before any others.
_MOST_FREE_ROUNDS = 6  # A winner travels on by that many sizes in each round.
# One more wave of tiles can double a kernel's time. So a kernel is worth a timing if it reached
# this efficiency at the nearest size, or half as much for each octave that this size is away.
_LEAST_EFFICIENCY = 0.45
_LEAST_FOR_A_SIZE = 10  # However few timings the search had, each size gets this many on average.
_LEAST_BATCH = 200  # A batch of timings is at least this large, since each starts a process.


def _open_cells(table: Table, called: int) -> np.ndarray:
    """Return a mask `[called, kernels]` of the untried pairs whose kernel wins at some size."""
    benchmarks = table.benchmarks
    winners = np.flatnonzero((benchmarks.efficiency >= _WINNING).any(axis=0))
    rules = [benchmarks.solutions[column].rule for column in winners]
    is_open = np.zeros((called, len(benchmarks.solutions)), bool)
    is_open[:, winners] = np.isnan(benchmarks.speed[:called, winners]) & ~table.fatal[:called, None]
    if benchmarks.space.is_gemm:
        is_open[:, winners] &= can_run_table(rules, benchmarks.sizes[:called])
    return is_open


def _next_door(table: Table, distances: np.ndarray) -> np.ndarray:
    """Return a mask `[called, kernels]` of the kernels that win at each size's nearest sizes."""
    benchmarks = table.benchmarks
    known = np.flatnonzero(table.searched & (benchmarks.best > 0))
    nearest = known[np.argsort(distances[:, known], axis=1)[:, : _NEIGHBOURS + 1]]
    wins = np.zeros((len(distances), len(benchmarks.solutions)), bool)
    np.put_along_axis(wins, benchmarks.winners[nearest], True, axis=1)
    return wins


def _priority(table: Table, distances: np.ndarray, is_open: np.ndarray) -> np.ndarray:
    """Return `[called, kernels]`: how close each open kernel came at its nearest timed size.

    It is 0 for a pair that is not worth a timing.
    """
    benchmarks, priority = table.benchmarks, np.zeros(is_open.shape)
    for column in np.flatnonzero(is_open.any(axis=0)):
        timed = np.flatnonzero(benchmarks.speed[:, column] > 0)
        efficiency = benchmarks.efficiency[timed[distances[:, timed].argmin(axis=1)], column]
        is_hopeless = efficiency < _LEAST_EFFICIENCY * 0.5 ** distances[:, timed].min(axis=1)
        priority[:, column] = np.where(is_hopeless, 0, efficiency)
    return priority * is_open


def try_winners(
    campaign: Campaign, deadline: float, max_timings: float = math.inf, *, last: float = math.inf
) -> int:
    """Time the winning kernels at the campaign's `called` sizes, and return how many were timed.

    The winners of the nearest sizes come first, and may go on until the deadline `last`. The
    others follow by demand and promise, until the `deadline` or `max_timings` of them.
    """
    called, taken, free_rounds = campaign.called, 0, _MOST_FREE_ROUNDS
    max_timings = max(max_timings, _LEAST_FOR_A_SIZE * called)
    octaves = np.log2(campaign.sizes + 1.0)
    distances = cdist(octaves[:called], octaves, "cityblock")
    asked: set[Pair] = set()
    while ((table := campaign.table()).benchmarks.best > 0).any():
        kernels, is_open = table.benchmarks.solutions, _open_cells(table, called)
        for row, column in np.argwhere(is_open) if asked else ():
            is_open[row, column] = Pair(as_size(campaign.sizes[row]), kernels[column]) not in asked
        cells = np.argwhere(is_open & _next_door(table, distances))
        is_free = bool(free_rounds and len(cells)) and time.monotonic() < last
        if is_free:
            free_rounds -= 1
        elif time.monotonic() < deadline and max_timings > 0:
            # The power makes a kernel at 0.9 of the best twice as urgent as one at 0.8.
            urgency = _priority(table, distances, is_open) ** 6 * campaign.demand[:called, None]
            count = int(min(max(_LEAST_BATCH, taken), max_timings, int(np.count_nonzero(urgency))))
            cells = np.column_stack(
                np.divmod(np.argsort(-urgency, axis=None)[:count], len(kernels))
            )
            max_timings -= count
        else:
            break
        if not (pairs := [Pair(as_size(campaign.sizes[i]), kernels[j]) for i, j in cells]):
            break
        asked.update(pairs)
        taken += len(campaign.time(pairs, "neighbour", last if is_free else deadline))
    return taken
