"""The first timings of `tune`. They show the pace, and stop a run that cannot succeed."""

import math
import time
from collections.abc import Sequence

import numpy as np

from mlp_select.data.timings import Pair
from mlp_select.errors import InputError, first_few, option
from mlp_select.problems.sizes import label
from mlp_select.tuning.campaign import as_size
from mlp_select.tuning.job.budget import SEARCH_SHARE, Pace, require_enough
from mlp_select.tuning.job.tasks import Say, TypeTask, division, with_coverage
from mlp_select.tuning.search import search

_SAMPLE = 4  # This many timings of each problem type on each GPU show the pace.


def _stock_runs(task: TypeTask, workers: int) -> bool:
    """Time the stock picks at the heaviest sizes, and return whether they run any of the workload.

    If none of those runs, sizes from all over the workload are tried.
    """
    counted = list(task.calls.counted)
    heaviest = list(map(as_size, task.campaign.sizes[: _SAMPLE * workers]))
    spread = [x for x in counted[:: -max(len(counted) // _SAMPLE, 1)] if x not in heaviest]
    batches = (task.campaign.time([*map(Pair, x)], "stock") for x in (heaviest, spread))
    return any(x.seconds and x.size in task.calls.counted for batch in batches for x in batch)


def _first_round(task: TypeTask, workers: int) -> None:
    """Search for one round, and time a few pairs again, now that no compiler is waited for."""
    options = task.options
    if not task.searched:
        search(
            task.campaign,
            max_timings=options.max_timings or math.inf,
            deadline=time.monotonic() + SEARCH_SHARE * options.budget,
            seed=options.config.seed,
            workers=workers,
            most_rounds=1,
        )
    own = {kernel.key: kernel for kernel in task.campaign.table().benchmarks.solutions}
    ran = (x for x in task.campaign.timings if x.seconds and x.kernel and x.kernel.key in own)
    pairs = dict.fromkeys(Pair(x.size, own[x.kernel.key]) for x in ran if x.kernel)
    list(task.timer.crashes.noting(task.timer.run)(list(pairs)[: _SAMPLE * workers], "confirm"))


def _with_stock_times(
    tasks: Sequence[TypeTask], pace: Pace, workers: int, say: Say
) -> list[TypeTask]:
    """Time the stock picks at the sizes that the check will cover."""
    runs = []
    for task in tasks:
        say(f"{task.problem.type_label}: timing the stock picks")
        runs.append(_stock_runs(task, workers))
    if not any(runs):
        failed = (label(x.size) for task in tasks for x in reversed(task.campaign.timings))
        raise InputError(
            "the stock library runs none of the workload's sizes that were tried, such as "
            f"{first_few(dict.fromkeys(failed), 2)}, so there is nothing to compare a tuned one "
            f"with. Check the GPU, {option('workspace')}, and that {option('bench')} and "
            f"{option('library')} are of one ROCm"
        )
    for task in with_coverage(tasks, pace, tasks[0].options.budget):
        task.campaign.time_stock(np.array(task.covered))
    return [task.with_measured_times() for task in tasks]


def with_first_timings(
    tasks: Sequence[TypeTask], pace: Pace, workers: int, start: float, say: Say
) -> list[TypeTask]:
    """Return the tasks with their covered sizes, in the order of the time that their calls take.

    `start` is the monotonic time at which the run began.

    Raises:
        InputError: No stock pick runs, or the budget is too short at this pace.
    """
    budget = tasks[0].options.budget
    if tasks[0].timer.has_stock:
        tasks = _with_stock_times(tasks, pace, workers, say)
    else:
        for task in with_coverage(tasks, pace, budget):
            _first_round(task, workers)
    tasks = sorted(tasks, key=lambda task: -task.calls.work.sum())
    # Waiting for a kernel that hangs is no cost that a budget could be chosen for.
    spent = 0 if any(x.timer.crashes.count for x in tasks) else time.monotonic() - start

    def needed(budget: float) -> float:
        shares, counts = division(with_coverage(tasks, pace, budget), budget)
        searching = np.count_nonzero(shares) * pace.least_search
        return spent + searching + pace.after_search(budget, counts)

    require_enough(budget, needed)
    return with_coverage(tasks, pace, budget)
