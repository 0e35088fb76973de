"""Checking a kernel's result against the CPU's, at a size that the kernel runs.

The CPU is slow, so the size is a small one wherever the kernel accepts that.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from mlp_select.data.benchmarks import UNTRIED, Benchmarks
from mlp_select.data.screening import faulty
from mlp_select.data.timings import Pair, Timing
from mlp_select.problems.kernel import Kernel, KernelKey
from mlp_select.problems.predicates import can_run
from mlp_select.tuning.campaign import Campaign, as_size
from mlp_select.tuning.candidates import Row

_SMALL = np.array([512, 512, 1, 4096])  # The CPU multiplies this size in under a second.
_REMAINDERS = np.array([256, 256, 2, 256])  # The tiles of common kernels divide these.
_LARGEST = 50 * _SMALL.prod()  # No size with more products is checked, lest the bench time out.
# A kernel is asked for this many sizes of each kind.
_SMALL_TRIES = 3
_REAL_TRIES = 2


def small_size(size: Sequence[int]) -> Row:
    """Return a size that the CPU can check, with the same remainders at the edges of the tiles.

    >>> small_size((768, 8192, 1, 50257))
    (512, 512, 1, 4177)
    """
    return as_size(np.minimum(size, _SMALL + np.array(size) % _REMAINDERS))


def unsound(timings: Sequence[Timing]) -> dict[KernelKey, Timing]:
    """Return the kernels that must not be deployed, each with the timing that shows it.

    A wrong result counts here even if the check may be to blame for it.
    """
    return {x.kernel.key: x for x in timings if x.kernel and x.status == "wrong"} | faulty(timings)


def verified(timings: Iterable[Timing]) -> set[KernelKey]:
    """Return the kernels that have given a right result."""
    return {x.kernel.key for x in timings if x.kernel and (x.stage, x.status) == ("verify", "ok")}


def without_verdict(kernels: Iterable[Kernel], timings: Sequence[Timing]) -> list[Kernel]:
    """Return those of the kernels that have neither given a right result nor proved unsound."""
    settled = verified(timings) | unsound(timings).keys()
    return [kernel for kernel in kernels if kernel.key not in settled]


def _sizes_for(kernel: Kernel, usual: Row, ran: Iterable[Row]) -> list[Row]:
    """Return the sizes to try: small ones like those that the kernel ran, and then those."""
    ran = sorted(ran, key=lambda size: (math.prod(size), size))
    small = dict.fromkeys([usual, *map(small_size, reversed(ran))])
    accepted = [size for size in small if can_run(kernel.rule, size)]
    real = [size for size in ran if math.prod(size) <= _LARGEST]
    return [*accepted[:_SMALL_TRIES], *real[:_REAL_TRIES]]


def _next_pairs(campaign: Campaign, kernels: Iterable[Kernel], asked: set[Pair]) -> Iterator[Pair]:
    """Yield the next size to try for each of the kernels that has no verdict yet."""
    ran, tried = defaultdict(set), set()
    for x in campaign.timings:
        if x.kernel and x.stage == "verify":
            tried.add((x.size, x.kernel.key))
        elif x.kernel and x.seconds:
            ran[x.kernel.key].add(x.size)
    usual = small_size(campaign.candidates.sizes[0])
    for kernel in without_verdict(kernels, campaign.timings):
        for size in _sizes_for(kernel, usual, ran[kernel.key]):
            if (size, kernel.key) not in tried and Pair(size, kernel) not in asked:
                yield Pair(size, kernel)
                break


def verify(campaign: Campaign, kernels: Iterable[Kernel], deadline: float = math.inf) -> None:
    """Check the results of those kernels that have no verdict yet.

    Where none passes, the library's own pick is checked as a control. If that fails too, the check
    may be at fault, and no kernel is blamed for it.
    """
    kernels = list(campaign.timer.kernels.own(kernels).values())
    asked: set[Pair] = set()
    while time.monotonic() <= deadline and (pairs := [*_next_pairs(campaign, kernels, asked)]):
        asked.update(pairs)
        failed = {x.size for x in campaign.time(pairs, "verify", deadline) if x.is_fault}
        failed -= {x.size for x in campaign.timings if (x.stage, x.status) == ("verify", "ok")}
        campaign.time([Pair(size) for size in sorted(failed)], "verify")


def verify_winners(campaign: Campaign, deadline: float = math.inf) -> Benchmarks:
    """Check the best kernel of each size, and the next best where that one does not pass.

    Return the campaign's benchmarks without the times of the kernels that have not passed.
    """
    refused: set[KernelKey] = set()
    while True:
        table = campaign.benchmarks()
        is_refused = np.array([x.key in refused for x in table.solutions], bool)
        table = replace(table, speed=np.where(is_refused, UNTRIED, table.speed))
        if not len((table := table.take(table.best > 0)).sizes):
            return table
        winners = [table.solutions[column] for column in table.winners]  # The heaviest come first.
        verify(campaign, winners, deadline)
        passed = verified(campaign.timings) - unsound(campaign.timings).keys()
        if not (failed := {x.key for x in winners} - passed):
            return table
        refused |= failed
