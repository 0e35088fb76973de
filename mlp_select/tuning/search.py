"""The search: in each round, choose new sizes, and ask a `Tuner` which kernels to time at them.

The sizes that are worth timing first are those that bring the most demand near a measurement.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.timings_table import Table
from mlp_select.errors import InputError, option
from mlp_select.problems.kernel_list import KernelList, Kernels
from mlp_select.problems.sampling import necessary
from mlp_select.problems.sizes import find_rows
from mlp_select.problems.space import GEMM, Space
from mlp_select.tuning.campaign import Budget, Campaign, Round, run_stage
from mlp_select.tuning.candidates import Candidates
from mlp_select.tuning.policy import Batch, Cell
from mlp_select.tuning.tuner import Tuner

MOST_CANDIDATES = 3000  # The distances between all candidates are held in memory.
_HEAVY_SHARE = 0.95  # The sizes that make up this much of a workload's time are searched first.


def covering(points: np.ndarray, demand: np.ndarray, known: np.ndarray, count: int) -> list[int]:
    """Return up to `count` rows of `points`, the most useful first.

    Each is the one that most lowers the squared distance from a point to the nearest chosen or
    `known` one, summed with the weights `demand`. A gain can only shrink, so few are recomputed.

    >>> covering(np.array([[0.0], [1], [3], [9]]), np.ones(4), np.array([[0.0]]), 2)
    [3, 2]
    """
    if not len(points):
        return []
    apart = cdist(points, points, "sqeuclidean")
    gap = KDTree(known).query(points)[0] ** 2 if len(known) else apart.max(axis=1) + 1
    queue = [(-np.inf, row) for row in range(len(points))]
    chosen: list[int] = []
    while queue and len(chosen) < count:
        _, row = heapq.heappop(queue)
        gain = demand @ np.maximum(gap - apart[row], 0)
        if queue and gain < -queue[0][0]:
            heapq.heappush(queue, (-gain, row))
        else:
            chosen.append(row)
            gap = np.minimum(gap, apart[row])
    return chosen


def most_wanted(
    sizes: Any,
    calls: ArrayLike | None,
    rng: np.random.Generator,
    without: np.ndarray | None = None,
    space: Space = GEMM,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the most called of the distinct `sizes`, encoded, and their summed calls.

    The encoded sizes `without` are left out, and at most `MOST_CANDIDATES` are kept.
    """
    given = space.rows(sizes).reshape(-1, len(space.names))
    demand = np.ones(len(given)) if calls is None else np.asarray(calls, np.float64).ravel()
    if len(demand) != len(given) or not (np.isfinite(demand) & (demand >= 0)).all():
        raise InputError(f"{option('calls')} must be {len(given)} numbers from 0 up, one a size")
    distinct, inverse = np.unique(given, axis=0, return_inverse=True)
    total = np.bincount(inverse, demand, len(distinct)).astype(np.float64)
    rows = np.lexsort((rng.random(len(total)), -total))
    if without is not None:
        rows = rows[find_rows(distinct[rows], without) < 0]
    return distinct[rows[:MOST_CANDIDATES]], total[rows[:MOST_CANDIDATES]]


def size_order(candidates: Candidates, known: np.ndarray, space: Space = GEMM) -> list[int]:
    """Return the rows outside the mask `known`, in the order in which they are worth timing."""
    sizes, demand, called = candidates.sizes, candidates.demand, candidates.called
    before = np.cumsum(demand[:called]) - demand[:called]
    heavy = np.flatnonzero((before < _HEAVY_SHARE * demand[:called].sum()) & ~known[:called])
    covered = known.copy()
    covered[heavy] = True
    points, rest = space.aligned_points(sizes), np.flatnonzero(~covered)
    ranked = covering(points[rest], demand[rest], points[covered], len(rest))
    return [*heavy.tolist(), *rest[ranked].tolist()]


# These were chosen on replays of the A100, the H100 and the simulated tables.
_ROUNDS = 16  # A round takes this part of the budget. The first rounds are smaller.
_FIRST_ROUNDS = 48  # The first round takes this part.
# A round has between this many timings for each GPU.
_LEAST_ROUND = 32
_MOST_ROUND = 2000
_FEWEST_ROUNDS = 8  # A budget of few timings has smaller rounds, of at least this many timings.
_LEAST_WIDTH = 3
_WIDTH_FACTOR = 0.55  # A new size gets this many kernels, times the root of their number.
_FIRST_WIDER = 3  # The first sizes get this many times as many kernels, since nothing is known.
_NEW_SHARE = 0.9  # This much of a round goes to new sizes, while there are any.
_PATIENCE = 4  # The search ends once this many rounds for each GPU have gained next to nothing.
_LEAST_GAIN = 0.001  # Less than this share of the speed is next to nothing.
_LEAST_SIZES = 100  # The search does not end so before it has been to this many sizes.
_SIZES_TO_CHOOSE_A_GROUP = 50
# A short budget with many failures is spent on the leading kernels, after a start with all of them.
_TIMINGS_FOR_A_KERNEL = 12  # With fewer timings for each kernel, the budget is short.
_RARE_FAILURES = 0.02  # A larger share of failures is many.
_OPEN_SHARE = 0.35  # All kernels are open for this share of the budget.
_LEADING = 0.98  # A leading kernel has reached this efficiency somewhere.


def _width(kernels: int, total: float) -> int:
    """Return how many kernels to time at a new size, if `total` timings are taken in all.

    Many sizes with few kernels each teach more than the reverse.

    >>> _width(54, 5000), _width(10_000, 5000), _width(10_000, 100)
    (4, 35, 5)
    """
    usual = min(_WIDTH_FACTOR * kernels**0.5, total**0.5 / 2)
    return min(kernels, max(int(usual), _LEAST_WIDTH))


def plan_round(
    order: Sequence[int],
    kernels: int,
    count: int,
    total: float,
    *,
    first: bool,
    workers: int = 1,
) -> tuple[list[int], int]:
    """Return the new rows of a round of `count` timings, and how many kernels each should get.

    All kernels of one size are timed on one GPU, so there is a multiple of `workers` of rows.
    `first` says that nothing is known yet, not even from a prior.
    """
    each = _width(kernels, total)
    if first:
        each = max(min(_FIRST_WIDER * each, kernels, count // (2 * workers)), each)
    share = 1 if first or each == kernels else _NEW_SHARE
    return list(order[: min(workers * math.ceil(count * share / each / workers), count)]), each


def _in_leading_group(campaign: Campaign, table: Table) -> np.ndarray:
    """Return a mask of the cells that are worth timing, given that a selector keeps to one group.

    Once a group leads, the others serve only the workload's own sizes.
    """
    benchmarks = table.benchmarks
    groups = np.array([campaign.timer.shards.get(name, "") for name in benchmarks.kernels])
    if len(set(groups)) == 1 or table.searched.sum() < _SIZES_TO_CHOOSE_A_GROUP:
        return np.ones(benchmarks.speed.shape, bool)
    efficiency = benchmarks.take(table.searched).efficiency
    leader = max(np.unique(groups), key=lambda x: efficiency[:, groups == x].max(axis=1).mean())
    is_called = np.arange(len(benchmarks.sizes)) < campaign.candidates.called
    return is_called[:, None] | (groups == leader)


def _among_leaders(campaign: Campaign, table: Table, used: int, total: float) -> np.ndarray:
    """Return a mask of the cells that are worth timing, given that kernels can fail.

    Where no rule and no prior tells a kernel's limits, only many timings of it do. So if timings
    are too few to go round, the later ones go to the kernels that lead somewhere.
    """
    known = table.benchmarks
    is_scarce = used >= _OPEN_SHARE * total and total < _TIMINGS_FOR_A_KERNEL * len(known.solutions)
    if (
        campaign.timer.has_stock
        or not is_scarce
        or (known.speed < 0).sum() <= _RARE_FAILURES * used
    ):
        return np.ones(known.speed.shape, bool)
    is_open = (np.arange(len(known.sizes)) < campaign.candidates.called) | (
        table.searched & (known.best <= 0)
    )
    return is_open[:, None] | (known.efficiency >= _LEADING).any(axis=0)


def _necessary_cells(table: Table, wanted: np.ndarray) -> list[Cell]:
    """Return a cell for each kernel that the constraints make necessary, and that has not run.

    A selector keeps only kernels that have run.
    """
    known, searched = table.benchmarks, table.searched[:, None]
    if not known.constraints or not searched.any():
        return []
    ran, is_open = (known.speed > 0).any(axis=0), wanted & known.allowed & np.isnan(known.speed)
    columns = np.flatnonzero(ran | is_open.any(axis=0) & ~(known.speed < 0).any(axis=0))
    kernels, kept = (
        KernelList(known.solutions[i] for i in columns),
        np.flatnonzero(np.take(ran, columns)),
    )
    added = columns[necessary(known.sizes, known.constraints, kernels, known.space, kept.tolist())]
    rows = (is_open[:, added] * (1 + searched)).argmax(axis=0)
    return list(zip(rows.tolist(), added.tolist(), strict=True))


def _gain(before: Benchmarks, cells: Sequence[Cell], after: Benchmarks) -> float:
    """Return the share of speed that a round found, over what would have been picked without it."""
    if after.kernels != before.kernels:  # The table lists other kernels, so the columns have moved.
        return math.inf
    expected = np.fmax(before.best, 0 if after.baseline is None else after.baseline)
    favourite = dict(reversed(cells))
    for row, column in favourite.items():
        if (before.speed[row] > 0).sum() <= 1:
            expected[row] = np.fmax(expected[row], after.speed[row, column])
    rows = [row for row in favourite if after.best[row] > 0]
    if not rows or after.calls is None:
        return math.inf
    return np.average(1 - expected[rows] / after.best[rows], weights=after.calls[rows] + 1e-30)


class _Search:
    """The stage that searches. It remembers which sizes are next, and what its rounds gained."""

    def __init__(self, campaign: Campaign, max_timings: float, workers: int) -> None:
        self._campaign, self._max_timings, self._workers = campaign, max_timings, workers
        self._earlier = campaign.count("search")
        table = campaign.table()
        known = table.benchmarks
        done = table.searched & (known.best > 0) | table.fatal
        self._order = size_order(campaign.candidates, done, known.space)
        self._tuner: Tuner | None = None
        self._rounds: list[tuple[Benchmarks, list[Cell]]] = []  # What each knew, and what it chose.
        self._judged = self._idle_rounds = 0

    def __call__(self, state: Round) -> list[Cell]:
        for before, cells in self._rounds[: state.done - self._judged]:
            self._take_stock(before, cells, state.table)
        del self._rounds[: state.done - self._judged]
        self._judged = state.done
        while self._idle_rounds < _PATIENCE * self._workers:
            if cells := self._choose(state):
                self._rounds.append((state.table.benchmarks, cells))
                return cells
            if self._rounds:  # The round that is under way may bring more to do.
                break
            self._take_stock(state.table.benchmarks, [], state.table)
        return []

    def _take_stock(self, before: Benchmarks, cells: Sequence[Cell], after: Table) -> None:
        """Come back to the sizes that no kernel has run yet, and count a round without gain."""
        no_kernel_yet = (after.benchmarks.best <= 0) & ~after.fatal
        self._order += [row for row in dict(cells) if no_kernel_yet[row]]
        is_early = self._order and (
            self._order[0] < self._campaign.candidates.called or after.searched.sum() < _LEAST_SIZES
        )
        gained = cells and _gain(before, cells, after.benchmarks) >= _LEAST_GAIN
        self._idle_rounds = 0 if gained or is_early else self._idle_rounds + 1

    def _round_size(self, used: int, total: float) -> int:
        usual = min(total / _ROUNDS, max(used / 2, total / _FIRST_ROUNDS))
        for_small_budget = max(self._max_timings / _FEWEST_ROUNDS, _FEWEST_ROUNDS)
        least = min(_LEAST_ROUND * self._workers, for_small_budget)
        most = min(_MOST_ROUND * self._workers, self._max_timings - used)
        return int(min(max(usual, least), most))

    def _choose(self, state: Round) -> list[Cell]:
        campaign, known = self._campaign, state.table.benchmarks
        tuner = self._tuner = self._tuner or tuner_for(
            known, campaign.timer.kernels, campaign.prior, campaign.seed
        )
        used, total = self._earlier + state.used, self._earlier + state.affordable
        count = self._round_size(used, total)
        is_blind = not used and not tuner.has_prior
        new, each = plan_round(
            self._order, len(known.solutions), count, total, first=is_blind, workers=self._workers
        )
        del self._order[: len(new)]
        wanted = (state.asked == 0) & ~state.table.fatal[:, None]
        needed = _necessary_cells(state.table, wanted)
        wanted &= _in_leading_group(campaign, state.table)
        if not tuner.has_prior:
            wanted &= _among_leaders(campaign, state.table, used, total)
        rng = np.random.default_rng([campaign.seed, used])
        batch = Batch(count, new, each, wanted, campaign.candidates.called)
        return list(dict.fromkeys([*needed, *tuner.ask_batch(known, batch, rng)]))


def tuner_for(table: Benchmarks, kernels: Kernels, prior: Benchmarks | None, seed: int) -> Tuner:
    """Return a tuner for some kernels, and the space and the GPU of a table."""
    return Tuner(kernels, dims=table.space, prior=prior, device=table.device, seed=seed)


def search(
    campaign: Campaign,
    budget: Budget,
    *,
    workers: int = 1,
    sure_rounds: int = 1,
    on_round: Callable[[], None] = lambda: None,
) -> None:
    """Time pairs until the budget is spent, or nothing more is gained.

    The search's timings from earlier runs count against the budget, and no pair is asked for twice.
    If there are none, `sure_rounds` run whatever the deadline, so that a selector can be fitted.
    """
    earlier, choose = campaign.count("search"), _Search(campaign, budget.timings, workers)
    budget = budget._replace(
        timings=budget.timings - earlier, sure_rounds=0 if earlier else sure_rounds
    )
    run_stage(campaign, "search", choose, budget, workers=workers, on_round=on_round)
