"""Timing the finalists again, each kernel in processes of its own, and checking their results."""

import time
from collections import defaultdict

import numpy as np

from mlp_select.data.timings.table import Table
from mlp_select.data.timings.timing import Pair, kernel_key
from mlp_select.gemm.predicates import can_run_table
from mlp_select.tuning.campaign import Campaign, as_size

REPEATS = 3
_FINALISTS = 3  # at each of the workload's sizes, beside the stock pick
_IN_THE_RUNNING = (0.9, 0.97)  # of the best speed, for a first timing and for repeats
_LEAST_PROCESSES = 12  # whatever the deadline
_SMALL = np.array([512, 512, 1, 4096])  # the CPU multiplies this in under a second
_REMAINDERS = np.array([256, 256, 2, 256])


def _due(table: Table, called: int) -> np.ndarray:
    """`[rows, kernels]`: the pairs that need another timing.

    Away from the workload's own sizes, a kernel that wins is timed at one size, for its bias.
    """
    benchmarks, counts = table.benchmarks, table.confirmations
    efficiency = benchmarks.efficiency * table.searched[:, None]
    due = np.zeros(counts.shape, bool)
    rows = np.arange(called)[:, None]
    leaders = np.argsort(-efficiency[:called], axis=1)[:, :_FINALISTS]
    needed = np.where(counts[rows, leaders] == 0, *_IN_THE_RUNNING)
    due[rows, leaders] = (efficiency[rows, leaders] >= needed) & (counts[rows, leaders] < REPEATS)
    for row in np.flatnonzero(table.stock[:called] >= 0):
        column = table.stock[row]
        due[row, column] |= efficiency[row, column] > 0 and not counts[row, column]
    covered = (due + counts).sum(axis=0) > 0
    for row in np.flatnonzero(efficiency.any(axis=1)):
        if not covered[column := benchmarks.winners[row]]:
            due[row, column] = covered[column] = True
    return due


def _small(size: np.ndarray) -> np.ndarray:
    """A size that the CPU can check, with the same remainders at the edges of the tiles."""
    return np.minimum(size, _SMALL + size % _REMAINDERS)


def _verify(campaign: Campaign, table: Table, due: np.ndarray) -> bool:
    """Check the result of each finalist that is new. False if one of them has gone wrong.

    The library's own pick is the control: if no kernel passes, the check is at fault.
    """
    done = {kernel_key(x.kernel) for x in campaign.timings if x.stage == "verify"}
    kernels = [table.benchmarks.solutions[column] for column in np.flatnonzero(due.any(axis=0))]
    small = _small(campaign.sizes[0])
    pairs = [
        Pair(as_size(small), kernel)
        for kernel in kernels
        if kernel_key(kernel) not in done and can_run_table([kernel.rule], small[None]).all()
    ]
    if not done:
        campaign.time([Pair(as_size(small))], "verify")
    return not any(x.is_fault for x in campaign.time(pairs, "verify"))


def confirm(campaign: Campaign, deadline: float) -> None:
    """Go on until the best kernels are confirmed ones, or until the `deadline`.

    A finalist that falls back lets the next one in. The kernels that carry the most time go first.
    """
    asked: dict[Pair, int] = defaultdict(int)
    processes = 0
    while True:
        table = campaign.table()
        if not (table.benchmarks.best > 0).any():
            return
        due = _due(table, campaign.called)
        if campaign.has_stock and not _verify(campaign, table, due):
            table = campaign.table()
            due = _due(table, campaign.called)
        weight = campaign.demand @ (due / (1 + table.confirmations))
        started = processes
        for column in np.argsort(-weight, kind="stable"):
            if not due[:, column].any():
                continue
            if processes >= _LEAST_PROCESSES and time.monotonic() > deadline:
                return
            kernel = table.benchmarks.solutions[column]
            pairs = [Pair(as_size(size), kernel) for size in campaign.sizes[due[:, column]]]
            if pairs := [pair for pair in pairs if asked[pair] < REPEATS]:
                campaign.time(pairs, "confirm")
                asked.update((pair, asked[pair] + 1) for pair in pairs)
                processes += 1
        if processes == started:
            return
