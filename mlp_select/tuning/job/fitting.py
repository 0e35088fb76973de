"""The middle of `tune`: search each problem type in turn, and fit a selector to its timings."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from threading import Event
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.errors import InputError, TrainingError
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import Kernel
from mlp_select.training.config import Config
from mlp_select.training.fit import fit
from mlp_select.tuning.backends.backend import Backend
from mlp_select.tuning.candidates import Row
from mlp_select.tuning.confirm import confirm_finalists
from mlp_select.tuning.job.budget import OVERRUN, SEARCH_SHARE, Pace
from mlp_select.tuning.job.folder import BudgetLog
from mlp_select.tuning.job.tasks import Say, TypeTask, division, with_coverage
from mlp_select.tuning.neighbours import try_winners
from mlp_select.tuning.rival import best_single_kernel
from mlp_select.tuning.search import search
from mlp_select.tuning.verify import verify, verify_winners

_MOST_SEARCH_SHARE = 0.65  # The search never takes more than this of what the check leaves.
_WINNERS_SHARE = 0.55  # Trying the winners gets this share of the rest, and confirming the other.


class _Limits(NamedTuple):
    """What one problem type may use, together with what earlier runs have used for it."""

    search_seconds: float
    seconds: float  # This includes the search.
    max_timings: float
    last_verified: float  # After this monotonic time, the check of results would break the budget.


class FittedType(NamedTuple):
    """One problem type, once its timings are taken."""

    task: TypeTask
    selector: Selector | None = None
    reason: str | None = None  # This says why there is no selector.
    rival: Kernel | None = None  # The selector is compared with this. None is the stock pick.
    keep_stock: Collection[Row] = ()  # No kernel that may be deployed beats the stock pick here.


@contextmanager
def _trainer(
    config: Config,
) -> Iterator[Callable[[Benchmarks, Benchmarks | None], Future[Selector]]]:
    """Yield a function that fits a selector in a thread, while the GPU times the next type."""
    stopped = Event()

    def stop_if_told(_: float) -> None:
        if stopped.is_set():
            raise CancelledError

    def job(benchmarks: Benchmarks, prior: Benchmarks | None) -> Selector:
        return fit(benchmarks, config, prior=prior, progress=stop_if_told)

    pool = ThreadPoolExecutor(1)
    try:
        yield lambda benchmarks, prior: pool.submit(copy_context().run, job, benchmarks, prior)
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)


def _verify_until(last: float, pace: Pace) -> float:
    """Return when to stop checking results. That always gets some time, or nothing is deployed."""
    return max(last, time.monotonic() + pace.least_search / 2)


def _sound_benchmarks(task: TypeTask, last: float, pace: Pace) -> Benchmarks:
    """Return what to fit a selector to, after a check of the winners' results if there is one."""
    if not task.timer.verifies:
        return task.campaign.benchmarks()
    return verify_winners(task.campaign, _verify_until(last, pace))


def _rival(task: TypeTask, deadline: float, max_timings: float) -> Kernel | None:
    if task.timer.has_stock:
        return None
    sizes = (task.calls.by_size[size] for size in task.covered[: task.campaign.called])
    calls = np.array([x.calls * x.is_counted for x in sizes])
    return best_single_kernel(task.campaign, calls, deadline, max_timings)


def _take_timings(
    tasks: Sequence[TypeTask],
    number: int,
    limits: _Limits,
    pace: Pace,
    workers: int,
    budget_log: BudgetLog,
    say: Say,
) -> FittedType:
    """Search one of the tasks, try its winners everywhere, confirm them, and choose its rival."""
    task, options = tasks[number], tasks[number].options
    key, name = BudgetLog.key(task.calls, task.timer), task.problem.type_label
    start = time.monotonic() - budget_log.seconds(key)
    search_end, end = start + limits.search_seconds, start + limits.seconds
    asked = [options.budget, options.max_timings or 0]
    is_finished = budget_log.is_finished(key, asked)

    def on_round(used: int) -> None:
        budget_log.record(key, time.monotonic() - start)
        say(f"{name}: {used:,} timings at {len(task.searched):,} sizes")

    try:
        if not is_finished:
            search(
                task.campaign,
                max_timings=limits.max_timings,
                deadline=search_end,
                seed=options.config.seed,
                on_round=on_round,
                workers=workers,
            )
            # Where there is no stock pick to time, the search shows which sizes are heavy.
            measured = [x.with_measured_times() for x in tasks]
            task = with_coverage(measured, pace, options.budget)[number]
            say(f"{name}: trying the winners at the other sizes")
            winners_end = search_end + _WINNERS_SHARE * (end - search_end)
            try_winners(task.campaign, winners_end, limits.max_timings, last=end)
            say(f"{name}: confirming the finalists")
            _sound_benchmarks(task, limits.last_verified, pace)  # A wrong one is no finalist.
            confirm_finalists(task.campaign, end)
        if try_winners(task.campaign, -math.inf, last=end):  # Confirming can bring up new winners.
            confirm_finalists(task.campaign, end)
        rival = _rival(task, -math.inf if is_finished else end, limits.max_timings)
    except KeyboardInterrupt:
        budget_log.record(key, time.monotonic() - start, asked if is_finished else None)
        raise
    budget_log.record(key, time.monotonic() - start, asked)
    return FittedType(task, rival=rival)


def fit_all(
    tasks: Sequence[TypeTask],
    backend: Backend,
    budget_log: BudgetLog,
    pace: Pace,
    start: float,
    say: Say,
) -> list[FittedType]:
    """Search and fit the tasks in their order. What one leaves of its time goes to the next.

    `start` is the monotonic time at which the run began.
    """
    options, least = tasks[0].options, pace.least_search
    shares, counts = division(tasks, options.budget)
    left = pace.search_seconds(options.budget, counts, time.monotonic() - start)
    last = start + OVERRUN * options.budget - pace.after_search(options.budget, counts)
    fitted, futures = [], {}
    with _trainer(options.config) as train:
        for i, task in enumerate(tasks):
            if shares[i]:
                timings = np.ceil((options.max_timings or math.inf) * shares[i])
                spare = max(left - least * np.count_nonzero(shares[i:]), 0)
                seconds = least + spare * shares[i] / shares[i:].sum()
                usual = SEARCH_SHARE * options.budget * shares[i]
                limits = _Limits(min(usual, _MOST_SEARCH_SHARE * seconds), seconds, timings, last)
                found = _take_timings(tasks, i, limits, pace, backend.workers, budget_log, say)
                left -= budget_log.seconds(BudgetLog.key(task.calls, task.timer))
                reason = "no kernel ran any of its sizes and gave a right result"
            else:  # It keeps the tuning of an earlier run, if there was one.
                found, reason = FittedType(task), "it takes too little time for this budget"
            table = _sound_benchmarks(found.task, last, pace) if task.searched else None
            if table is not None and len(table.sizes):
                futures[i] = train(backend.describe(table), task.prior)
            fitted.append(found._replace(reason=reason))
        say("training")
        for i, future in futures.items():
            try:
                fitted[i] = fitted[i]._replace(selector=future.result(), reason=None)
            except (InputError, TrainingError) as error:
                fitted[i] = fitted[i]._replace(reason=str(error))
    for task, selector, *_ in fitted:
        if selector is not None and task.timer.verifies:
            verify(task.campaign, selector.solutions, _verify_until(last, pace))
    return fitted
