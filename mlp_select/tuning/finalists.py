"""The stages after the search, which settle the best kernels at the workload's own sizes.

The search only samples. So the kernels that win somewhere are tried at each of those sizes, and a
size gets the best of the kernels that end up in the selector.

The fastest of many noisy timings is partly luck, and a kernel's time among other kernels in one
process can be biased. So each finalist is confirmed: it is timed again in processes of its own.

Where no library picks, a selector must beat the best single kernel. That is the one with the least
time for all the workload's calls, which is the measure that is reported.
"""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

from mlp_select.data.benchmarks import CANNOT_RUN, Benchmarks
from mlp_select.data.timings import Pair
from mlp_select.data.timings_table import Table
from mlp_select.problems.kernel import Kernel
from mlp_select.tuning.campaign import Budget, Campaign, Round, as_size, run_stage
from mlp_select.tuning.policy import Cell, neighbours_winners

_WINNING = 0.98  # A kernel that comes this close to the best at some size may end up deployed.
_MOST_FREE_ROUNDS = 6  # A winner travels on by a few sizes in each round.
# One more wave of tiles can double a kernel's time. So a kernel is worth a timing if it reached
# this efficiency at the nearest size, or half as much for each octave that this size is away.
_LEAST_EFFICIENCY = 0.45
_LEAST_FOR_A_SIZE = 10  # However few timings the search had, each size gets this many on average.
_LEAST_BATCH = 200  # A batch of timings is at least this large, since each starts a process.


def _open_cells(state: Round, called: int) -> np.ndarray:
    """Return a mask `[called, kernels]` of the untried pairs whose kernel wins at some size."""
    known = state.table.benchmarks
    is_winner = (known.efficiency >= _WINNING).any(axis=0)
    is_untried = np.isnan(known.speed[:called]) & (state.asked[:called] == 0)
    return is_winner & is_untried & known.allowed[:called] & ~state.table.fatal[:called, None]


def _nearby_winners(called: int, state: Round) -> list[Cell]:
    """Choose for each of the first `called` sizes the winners of its nearest searched sizes."""
    table, is_open = state.table, _open_cells(state, called)
    cells = neighbours_winners(table.benchmarks, np.arange(called), np.flatnonzero(table.searched))
    return sorted(cell for cell in cells if is_open[cell])


def _promising_winners(called: int, demand: np.ndarray, state: Round) -> list[Cell]:
    """Choose other winners, by a size's demand and how close they came at their nearest size."""
    known, is_open = state.table.benchmarks, _open_cells(state, called)
    points, promise = known.space.points(known.sizes), np.zeros(is_open.shape)
    distances = cdist(points[:called], points, "cityblock")
    for column in np.flatnonzero(is_open.any(axis=0)):
        timed = np.flatnonzero(known.speed[:, column] > 0)
        efficiency = known.efficiency[timed[distances[:, timed].argmin(axis=1)], column]
        is_hopeless = efficiency < _LEAST_EFFICIENCY * 0.5 ** distances[:, timed].min(axis=1)
        promise[:, column] = np.where(is_hopeless, 0, efficiency)
    # The power makes a kernel at 0.9 of the best twice as urgent as one at 0.8.
    urgency = promise**6 * is_open * demand[:called, None]
    count = min(max(_LEAST_BATCH, state.used), int(np.count_nonzero(urgency)))
    return [
        divmod(x, len(known.solutions)) for x in np.argsort(-urgency, axis=None)[:count].tolist()
    ]


def try_nearby_winners(campaign: Campaign, deadline: float) -> int:
    """Time at the workload's own sizes what wins at the nearest ones. Return the count."""
    choose = partial(_nearby_winners, campaign.candidates.called)
    return run_stage(campaign, "neighbour", choose, Budget(deadline, rounds=_MOST_FREE_ROUNDS))


def try_other_winners(campaign: Campaign, budget: Budget) -> None:
    """Time at the workload's own sizes the kernels that win anywhere, the most urgent first."""
    called, demand = campaign.candidates.called, campaign.candidates.demand
    budget = budget._replace(timings=max(budget.timings, _LEAST_FOR_A_SIZE * called))
    run_stage(campaign, "neighbour", partial(_promising_winners, called, demand), budget)


_REPEATS = 3  # A median of three ignores one disturbed timing.
_CONFIRMED = 3  # This many kernels are confirmed at each size, beside the stock pick.
# A kernel needs the first share of the best speed to be timed again, and the second for repeats.
_WORTH_CONFIRMING = (0.9, 0.97)


def _due(table: Table, called: int) -> np.ndarray:
    """Return a mask `[rows, kernels]` of the pairs that need another timing.

    A kernel that only comes second, or wins only outside the first `called` sizes, is timed at one
    size to find its bias.
    """
    benchmarks, counts = table.benchmarks, table.confirmations
    efficiency = benchmarks.efficiency * table.searched[:, None]
    due = np.zeros(counts.shape, bool)
    rows = np.arange(called)[:, None]
    leaders = np.argsort(-efficiency[:called], axis=1)[:, :_CONFIRMED]
    needed = np.where(counts[rows, leaders] == 0, *_WORTH_CONFIRMING)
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


def _unconfirmed(called: int, demand: np.ndarray, state: Round) -> list[Cell]:
    """Choose the due cells, kernel by kernel. The kernels that carry the most time go first."""
    due = _due(state.table, called) & (state.asked < _REPEATS)
    weight = demand @ (due / (1 + state.table.confirmations))
    columns = np.argsort(-weight, kind="stable").tolist()
    return [(row, x) for x in columns for row in np.flatnonzero(due[:, x]).tolist()]


def confirm_finalists(campaign: Campaign, budget: Budget) -> None:
    """Time finalists until the best kernels are confirmed ones, or the budget is spent.

    A finalist that falls back lets the next one in.
    """
    choose = partial(_unconfirmed, campaign.candidates.called, campaign.candidates.demand)
    run_stage(campaign, "confirm", choose, budget)


# A kernel is in the running until it takes this many times as long as the leader. That leaves room
# for a GPU that slowed down by 30% between the two kernels' timings.
_IN_THE_RUNNING = 1.35
_FINALISTS = 5
_FINAL_ROUNDS = 3  # The finalists are timed this often at the heaviest sizes.
_HEAVIEST = 6  # At the other sizes one disturbed timing cannot decide, so they are timed once.
_DOUBT = 0.05  # A kernel with few timings is assumed to be poor at this share of the work.
_REFUSAL = 1e3  # A size that a kernel cannot run costs it this many times the whole workload.


def _costs(table: Benchmarks, calls: np.ndarray) -> np.ndarray:
    """Return `[sizes, kernels]`: the time of a size's calls as a share of the best for them all.

    It is NaN for a pair that has no timing. Sizes that no kernel ran cost nothing.
    """
    speed = table.speed[: len(calls)].astype(np.float64)
    if table.constraints:
        speed[~table.allowed[: len(calls)]] = CANNOT_RUN
    runs = (speed > 0).any(axis=1, keepdims=True)
    work = (calls * table.space.work(table.sizes[: len(calls)]))[:, None]
    seconds = work / np.where(speed > 0, speed, np.nan)
    least = np.where(runs, np.fmin.reduce(seconds, axis=1, keepdims=True), 0)
    scale = least.sum() or 1.0
    return np.where(runs, np.where(speed < 0, _REFUSAL * (scale + least), seconds), 0) / scale


def _running(costs: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Return the kernels in the running, those that look best first, and each one's least cost.

    A pair with no timing counts as fast as the best at its size, so no kernel drops out unjustly.
    """
    least, unknown = np.fmin.reduce(costs, axis=1, initial=np.inf), np.isnan(costs)
    bounds = np.where(unknown, least[:, None], costs).sum(axis=0)
    leader = bounds[~unknown.any(axis=0)].min(initial=np.inf)
    # A kernel looks as good as it is at the sizes where it was timed.
    looks = (np.nansum(costs, axis=0) + _DOUBT * _IN_THE_RUNNING) / (least @ ~unknown + _DOUBT)
    return [x for x in np.argsort(looks).tolist() if bounds[x] <= _IN_THE_RUNNING * leader], bounds


def _race(calls: np.ndarray, among: Collection[Kernel] | None, state: Round) -> list[Cell]:
    """Choose ever more sizes for each kernel in the running, the heaviest first."""
    known = state.table.benchmarks
    costs, cells = _costs(known, calls), []
    heaviest = np.argsort(-np.fmin.reduce(costs, axis=1, initial=np.inf), kind="stable")
    is_due = np.isnan(costs) & (state.asked[: len(calls)] == 0)
    for place, column in enumerate(_running(costs)[0]):
        if among is None or known.solutions[column] in among:
            rows = heaviest[is_due[heaviest, column]].tolist()
            cells += [(row, column) for row in (rows[: 2**state.done] if place else rows)]
    return cells


def _finalists(campaign: Campaign, calls: np.ndarray, budget: Budget) -> list[Kernel]:
    """Race the kernels. Once the budget is spent, only those that look best by then go on."""
    run_stage(campaign, "rival", partial(_race, calls, None), budget)
    known = campaign.table().benchmarks
    shortlist = [known.solutions[x] for x in _running(_costs(known, calls))[0][:_FINALISTS]]
    run_stage(campaign, "rival", partial(_race, calls, shortlist), Budget())

    known = campaign.table().benchmarks
    running, bounds = _running(costs := _costs(known, calls))
    complete = [x for x in running if not np.isnan(costs[:, x]).any()]
    close = sorted(complete or running, key=lambda x: bounds[x])
    refusals = (costs >= _REFUSAL).sum(axis=0)
    return [known.solutions[x] for x in close if refusals[x] == refusals[close[0]]][:_FINALISTS]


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


def best_single_kernel(campaign: Campaign, calls: np.ndarray, budget: Budget) -> Kernel | None:
    """Return the kernel that takes the least time for the `calls` of the campaign's first sizes.

    A kernel that runs all of those sizes beats any that does not. None means that no kernel ran.
    """
    finalists = _finalists(campaign, calls, budget)
    if len(finalists) < 2:
        return next(iter(finalists), None)
    return _winner(campaign, calls, finalists)
