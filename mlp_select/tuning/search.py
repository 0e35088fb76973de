"""The search: in rounds, choose sizes, choose kernels for them, time those, and learn."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.timings import Pair
from mlp_select.data.timings_table import Table
from mlp_select.problems.sizes import find_rows
from mlp_select.tuning.campaign import Campaign, as_size
from mlp_select.tuning.pairs import Cell, Planner, width
from mlp_select.tuning.sizes import size_order

# These were chosen on replays of the A100, the H100 and the simulated tables.
_ROUNDS = 16  # A round takes this part of the budget. The first rounds are smaller.
_FIRST_ROUNDS = 48  # The first round takes this part.
_LEAST_ROUND, _MOST_ROUND = 32, 2000  # A round has between this many timings for each GPU.
_FEWEST_ROUNDS = 8  # A budget of few timings has smaller rounds, of at least this many timings.
_FIRST_PACE = 1.0  # Timings a second on each GPU, until a round has shown the pace.
_FIRST_WIDER = 3  # The first sizes get this many times as many kernels, since nothing is known.
_NEW_SHARE = 0.9  # This much of a round goes to new sizes, while there are any.
# The search ends once this many rounds for each GPU have gained less than this share of the speed,
# but not before it has been to this many sizes.
_PATIENCE, _LEAST_GAIN, _LEAST_SIZES = 4, 0.001, 100
_SIZES_TO_CHOOSE_A_GROUP = 50
# With fewer timings than this for each kernel, and more than this share of failures, all kernels
# are open only for this share of the budget. After that they must have reached this efficiency.
_TIMINGS_FOR_A_KERNEL, _RARE_FAILURES, _OPEN_SHARE, _LEADING = 12, 0.02, 0.35, 0.98


class _PlannedRound(NamedTuple):
    before: Benchmarks  # What was known when the round was planned.
    cells: list[Cell]

    @property
    def pairs(self) -> list[Pair]:
        return [
            Pair(as_size(self.before.sizes[i]), self.before.solutions[j]) for i, j in self.cells
        ]


def plan_round(
    order: Sequence[int],
    kernels: int,
    count: int,
    total: float,
    *,
    first: bool,
    has_prior: bool = False,
    workers: int = 1,
) -> tuple[list[int], int]:
    """Return the new rows of a round of `count` timings, and how many kernels each should get.

    All kernels of one size are timed on one GPU, so there is a multiple of `workers` of rows.
    """
    each = width(kernels, total)
    first = first and not has_prior
    if first:
        each = max(min(_FIRST_WIDER * each, kernels, count // (2 * workers)), each)
    share = 1 if first or each == kernels else _NEW_SHARE
    return list(order[: min(workers * math.ceil(count * share / each / workers), count)]), each


def _in_leading_group(campaign: Campaign, table: Table) -> np.ndarray:
    """Return a mask of the cells that are worth timing, given that a selector keeps to one group.

    Once a group leads, the others serve only the workload's own sizes.
    """
    benchmarks = table.benchmarks
    groups = np.array([campaign.groups.get(name, "") for name in benchmarks.kernels])
    if len(set(groups)) == 1 or table.searched.sum() < _SIZES_TO_CHOOSE_A_GROUP:
        return np.ones(benchmarks.speed.shape, bool)
    efficiency = benchmarks.take(table.searched).efficiency
    leader = max(np.unique(groups), key=lambda x: efficiency[:, groups == x].max(axis=1).mean())
    is_called = np.arange(len(campaign.sizes)) < campaign.called
    return is_called[:, None] | (groups == leader)


def _among_leaders(campaign: Campaign, table: Table, used: int, total: float) -> np.ndarray:
    """Return a mask of the cells that are worth timing, given that kernels can fail.

    Where no rule and no prior tells a kernel's limits, only many timings of it do. So if timings
    are too few to go round, the later ones go to the kernels that lead somewhere.
    """
    known = table.benchmarks
    is_scarce = used >= _OPEN_SHARE * total and total < _TIMINGS_FOR_A_KERNEL * len(known.solutions)
    knows_limits = campaign.has_stock or campaign.prior is not None
    if knows_limits or not is_scarce or (known.speed < 0).sum() <= _RARE_FAILURES * used:
        return np.ones(known.speed.shape, bool)
    is_open = (np.arange(len(known.sizes)) < campaign.called) | (table.searched & (known.best <= 0))
    return is_open[:, None] | (known.efficiency >= _LEADING).any(axis=0)


def _gain(done: _PlannedRound, after: Benchmarks) -> float:
    """Return the share of speed that a round found, over what would have been picked without it."""
    before = done.before
    if after.kernels != before.kernels:  # A faulty kernel was left out, so the columns have moved.
        return math.inf
    expected, favourite = before.best.copy(), dict(reversed(done.cells))
    for row, column in favourite.items():
        if (before.speed[row] > 0).sum() <= 1:
            expected[row] = np.fmax(expected[row], after.speed[row, column])
    rows = [row for row in favourite if after.best[row] > 0]
    if not rows or after.calls is None:
        return math.inf
    return np.average(1 - expected[rows] / after.best[rows], weights=after.calls[rows] + 1e-30)


class _Search:
    """The state of one call of `search`."""

    def __init__(
        self, campaign: Campaign, max_timings: float, deadline: float, seed: int, workers: int
    ) -> None:
        self.campaign, self.max_timings, self.deadline = campaign, max_timings, deadline
        self.seed, self.workers = seed, workers
        self.used = sum(x.stage == "search" for x in campaign.timings)
        self.pace, self.idle_rounds = _FIRST_PACE * workers, 0
        self.table = table = campaign.table()
        done = table.searched & (table.benchmarks.best > 0) | table.fatal
        self.order = size_order(
            campaign.sizes, campaign.demand, campaign.called, done, campaign.space
        )
        self.planner: Planner | None = None

    @property
    def is_over(self) -> bool:
        """Whether the budget is spent, nothing more is gained, or no sound kernel is left."""
        is_spent = self.used >= self.max_timings or time.monotonic() > self._cutoff
        is_idle = self.idle_rounds >= _PATIENCE * self.workers
        return is_spent or is_idle or not self.table.benchmarks.solutions

    @property
    def _cutoff(self) -> float:
        """The deadline, which does not hold until there is a timing to fit a selector to."""
        return self.deadline if self.used else math.inf

    def _round_size(self, used: int) -> tuple[int, float]:
        """Return the number of timings for the next round, and the number expected in all."""
        total = min(
            self.max_timings, self.used + self.pace * max(self.deadline - time.monotonic(), 0)
        )
        usual = min(total / _ROUNDS, max(used / 2, total / _FIRST_ROUNDS))
        for_small_budget = max(self.max_timings / _FEWEST_ROUNDS, _FEWEST_ROUNDS)
        least = min(_LEAST_ROUND * self.workers, for_small_budget)
        most = min(_MOST_ROUND * self.workers, self.max_timings - used)
        return int(min(max(usual, least), most)), total

    def prepare(self, pending: Sequence[Pair] = ()) -> Callable[[], _PlannedRound]:
        """Choose a round's new sizes, and return a function that chooses its pairs.

        The function times nothing, so it can run while the pairs `pending` are being timed.
        """
        if self.planner and self.planner.refutes_prior(self.table.benchmarks):
            self.campaign, self.planner = replace(self.campaign, prior=None), None
        campaign, used = self.campaign, self.used + len(pending)
        count, total = self._round_size(used)
        new, each = plan_round(
            self.order,
            len(self.table.benchmarks.solutions),
            count,
            total,
            first=not used,
            has_prior=campaign.prior is not None,
            workers=self.workers,
        )
        del self.order[: len(new)]
        if campaign.has_stock:
            campaign.time_stock(campaign.sizes[new], self._cutoff)
            self.table = campaign.table()
        known, rng = self.table.benchmarks, np.random.default_rng([self.seed, used])
        if not count or not known.solutions:
            return lambda: _PlannedRound(known, [])
        planner = self.planner = self.planner or Planner(known, campaign.prior, self.seed)
        wanted = _in_leading_group(campaign, self.table) & ~self.table.fatal[:, None]
        wanted &= _among_leaders(campaign, self.table, used, total)
        if pending:
            column_of = {kernel.key: i for i, kernel in enumerate(known.solutions)}
            rows = find_rows(np.array([pair.size for pair in pending]), known.sizes)
            for row, (_, kernel) in zip(rows, pending, strict=True):
                if kernel and kernel.key in column_of:
                    wanted[row, column_of[kernel.key]] = False
        return lambda: _PlannedRound(
            known, planner.choose(known, new, count, each, rng, wanted=wanted, own=campaign.called)
        )

    def run(self, planned: _PlannedRound, started: float) -> None:
        """Time a round's pairs, and take stock of what it found."""
        campaign = self.campaign
        sound = {kernel.key for kernel in self.table.benchmarks.solutions}
        pairs = [pair for pair in planned.pairs if pair.kernel and pair.kernel.key in sound]
        if taken := len(campaign.time(pairs, "search", self._cutoff)):
            self.used, self.pace = self.used + taken, taken / max(time.monotonic() - started, 1e-9)

        table = self.table = campaign.table()
        no_kernel_yet = (table.benchmarks.best <= 0) & ~table.fatal
        self.order += [row for row in dict(planned.cells) if no_kernel_yet[row] and taken]
        is_early = self.order and (
            self.order[0] < campaign.called or table.searched.sum() < _LEAST_SIZES
        )
        gained = taken and _gain(planned, table.benchmarks) >= _LEAST_GAIN
        self.idle_rounds = 0 if gained or is_early else self.idle_rounds + 1


def search(
    campaign: Campaign,
    *,
    max_timings: float = math.inf,
    deadline: float = math.inf,
    seed: int = 0,
    on_round: Callable[[int], None] = lambda timings: None,
    workers: int = 1,
    most_rounds: float = math.inf,
) -> None:
    """Time pairs until `max_timings` or the `deadline` is reached, or nothing more is gained.

    Earlier timings in the campaign's file count, and no pair is asked for twice. `on_round` is
    told how many there are. If there are none, one round is run whatever the deadline.

    `workers` is the number of GPUs that share a round. With several, the next round is planned
    while they work, so that they do not wait. A single one waits, and gets better choices.
    """
    state = _Search(campaign, max_timings, deadline, seed, workers)
    upcoming: Future[_PlannedRound] | None = None
    with ThreadPoolExecutor(1) as background:
        while most_rounds and not state.is_over:
            started, most_rounds = time.monotonic(), most_rounds - 1
            planned = upcoming.result() if upcoming else state.prepare()()
            if workers > 1 and most_rounds:
                upcoming = background.submit(state.prepare(planned.pairs))
            state.run(planned, started)
            on_round(state.used)
