"""The loop: choose sizes, choose kernels for them, time those, and learn from the answers."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.cells import CANNOT_RUN
from mlp_select.data.timings.table import Table
from mlp_select.data.timings.timing import Pair
from mlp_select.tuning.campaign import Campaign, as_size
from mlp_select.tuning.pairs import choose_pairs, width
from mlp_select.tuning.sizes import choose_sizes

_ROUNDS = 10  # for the whole budget, and the first ones are smaller
_LEAST_ROUND, _MOST_ROUND = 32, 2000  # timings
_FIRST_PACE = 1.0  # timings a second, until a round has shown it
_FIRST_WIDER = 3  # times as many kernels at the first sizes, where nothing is known
_NEW_SHARE = 0.9  # of a round goes to new sizes, while there are any
_HEAVY_SHARE = 0.95  # of a workload's time: those sizes come before any that only add coverage
_LEAST_GAIN, _PATIENCE = 0.001, 3  # the search ends after this many rounds that gain less,
_LEAST_SIZES = 100  # but not before it has been to this many sizes
_SIZES_TO_CHOOSE_A_SHARD = 50
# On a simulated table of 600 kernels, these took the unusable picks from 9% to 1%. With more
# timings for each kernel, or with no failures, narrowing only lost speed.
_LEADERS_BONUS, _NARROWING_SHARE, _TIMINGS_FOR_A_KERNEL, _RARE_FAILURES = 0.2, 0.6, 12, 0.02


def size_order(sizes: np.ndarray, demand: np.ndarray, called: int, known: np.ndarray) -> list[int]:
    """The rows that are not `known` (a mask), in the order in which they are worth timing.

    The first `called` sizes are a workload's own, the heaviest first.
    """
    before = np.cumsum(demand[:called]) - demand[:called]
    heavy = np.flatnonzero((before < _HEAVY_SHARE * demand[:called].sum()) & ~known[:called])
    covered = np.concatenate([sizes[known], sizes[heavy]])
    return [*heavy.tolist(), *choose_sizes(sizes, demand, covered, len(sizes))]


def plan_round(
    order: Sequence[int], kernels: int, count: int, total: float, *, first: bool
) -> tuple[np.ndarray, int]:
    """The new rows of a round of `count` timings, and how many kernels each of them gets."""
    each = width(kernels, total)
    if first:
        each = max(min(_FIRST_WIDER * each, kernels, count // 2), each)
    share = 1 if first or each == kernels else _NEW_SHARE
    return np.array(order[: math.ceil(count * share / each)], np.int64), each


def _wanted(campaign: Campaign, table: Table) -> np.ndarray | None:
    """A network picks within one shard. Once one leads, others serve only the workload's sizes."""
    shards = np.array([campaign.shards.get(name, "") for name in table.benchmarks.kernels])
    if len(set(shards)) == 1 or table.searched.sum() < _SIZES_TO_CHOOSE_A_SHARD:
        return None
    efficiency = table.benchmarks.take(table.searched).efficiency
    leader = max(np.unique(shards), key=lambda x: efficiency[:, shards == x].max(axis=1).mean())
    is_called = np.arange(len(campaign.sizes)) < campaign.called
    return is_called[:, None] | (shards == leader)


def _leaders_bonus(table: Benchmarks, used: int, total: float) -> float:
    """Where no rule tells a kernel's limits, only many timings of it do.

    So if kernels fail, and timings are too few to go round, the field narrows as they are spent.
    """
    fail = (table.speed == CANNOT_RUN).sum() > _RARE_FAILURES * used
    if not fail or total > _TIMINGS_FOR_A_KERNEL * len(table.solutions):
        return 0
    return _LEADERS_BONUS * min(used / total / _NARROWING_SHARE, 1)


def _gain(before: Benchmarks, after: Benchmarks, cells: Sequence[tuple[int, int]]) -> float:
    """How much speed a round found, over what would have been picked without it."""
    if after.kernels != before.kernels:  # one was left out, so the columns have moved
        return math.inf
    expected, favourite = before.best.copy(), dict(reversed(cells))
    for row, column in favourite.items():
        if (before.speed[row] > 0).sum() <= 1:
            expected[row] = np.fmax(expected[row], after.speed[row, column])
    rows = [row for row in favourite if after.best[row] > 0]
    if not rows or after.calls is None:
        return math.inf
    return np.average(1 - expected[rows] / after.best[rows], weights=after.calls[rows] + 1e-30)


def search(
    campaign: Campaign,
    *,
    max_timings: float = math.inf,
    deadline: float = math.inf,
    seed: int = 0,
    on_round: Callable[[int], None] = lambda timings: None,
) -> None:
    """Time pairs until `max_timings` or the `deadline` is reached, or nothing more is gained.

    Earlier timings in the campaign's file count, and no pair is asked for twice. `on_round` is
    told how many there are. If there are none, one round is run whatever the deadline.
    """
    used = sum(x.stage == "search" for x in campaign.timings)
    idle, pace = 0, _FIRST_PACE
    table = campaign.table()
    done = table.searched & (table.benchmarks.best > 0) | table.fatal
    order = size_order(campaign.sizes, campaign.demand, campaign.called, done)
    while used < max_timings and idle < _PATIENCE and table.benchmarks.solutions:
        now = time.monotonic()
        if now > deadline and used:
            return
        total = min(max_timings, used + pace * max(deadline - now, 0))
        count = min(total / _ROUNDS, max(used, total / _ROUNDS / 2), _MOST_ROUND)
        count = int(min(max(count, _LEAST_ROUND), max_timings - used))

        kernels = len(table.benchmarks.solutions)
        new, each = plan_round(order, kernels, count, total, first=not used)
        order = order[len(new) :]
        if campaign.has_stock:
            campaign.time_stock(campaign.sizes[new], deadline if used else math.inf)
            table = campaign.table()
        before, rng = table.benchmarks, np.random.default_rng([seed, used])
        cells = choose_pairs(
            before,
            new[~table.fatal[new]],
            count,
            each,
            rng,
            wanted=_wanted(campaign, table),
            leaders_bonus=0 if campaign.has_stock else _leaders_bonus(before, used, total),
        )
        pairs = [Pair(as_size(before.sizes[i]), before.solutions[j]) for i, j in cells]
        taken = len(campaign.time(pairs, "search", deadline if used else math.inf))
        used, pace = used + taken, max(taken, 1) / (time.monotonic() - now)
        on_round(used)

        table = campaign.table()
        no_kernel_yet = (table.benchmarks.best <= 0) & ~table.fatal
        order += [row for row in dict(cells) if no_kernel_yet[row]]
        too_early = order and (order[0] < campaign.called or table.searched.sum() < _LEAST_SIZES)
        gained = cells and _gain(before, table.benchmarks, cells) >= _LEAST_GAIN
        idle = 0 if gained or too_early else idle + 1
