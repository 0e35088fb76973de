"""The middle of `tune`: search each problem type in turn, and fit a selector to its timings.

A selector keeps to the sound kernels. Those have given a right result, if the backend can check
one. None of them has given a wrong one or brought the program down, for any problem type.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from threading import Event
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import UNTRIED, Benchmarks
from mlp_select.data.packing import pack_timings, unpack_timings
from mlp_select.errors import InputError, TrainingError
from mlp_select.model.network import Layer
from mlp_select.model.selector import Selector
from mlp_select.problems.constraints import applicable
from mlp_select.problems.kernel import Kernel, KernelKey
from mlp_select.problems.workspace import WORKSPACE_ENTRY
from mlp_select.training.config import Config
from mlp_select.training.fit import fit
from mlp_select.tuning.backends.backend import Backend
from mlp_select.tuning.campaign import Budget, Campaign, as_size
from mlp_select.tuning.candidates import Row
from mlp_select.tuning.finalists import (
    best_single_kernel,
    confirm_finalists,
    try_nearby_winners,
    try_other_winners,
)
from mlp_select.tuning.job.budget import OVERRUN, SEARCH_SHARE, Pace
from mlp_select.tuning.job.campaigns import Say, division, with_coverage
from mlp_select.tuning.job.folder import BudgetLog
from mlp_select.tuning.job.options import TuneOptions
from mlp_select.tuning.search import search
from mlp_select.tuning.verify import unsound, verified, verify, verify_winners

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

    campaign: Campaign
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


def _sound_benchmarks(campaign: Campaign, last: float, pace: Pace) -> Benchmarks:
    """Return what to fit a selector to, after a check of the winners' results if there is one."""
    if not campaign.timer.verifies:
        return campaign.benchmarks()
    return verify_winners(campaign, _verify_until(last, pace))


def _rival(campaign: Campaign, budget: Budget) -> Kernel | None:
    if campaign.timer.has_stock:
        return None
    sizes = (
        campaign.calls.by_size[size] for size in campaign.covered[: campaign.candidates.called]
    )
    return best_single_kernel(campaign, np.array([x.calls * x.is_counted for x in sizes]), budget)


def _take_timings(
    campaigns: Sequence[Campaign],
    number: int,
    limits: _Limits,
    options: TuneOptions,
    pace: Pace,
    workers: int,
    budget_log: BudgetLog,
    say: Say,
) -> FittedType:
    """Search one campaign, try its winners everywhere, confirm them, and choose its rival."""
    campaign = campaigns[number]
    key, name = BudgetLog.key(campaign.calls, campaign.timer), campaign.problem.type_label
    start = time.monotonic() - budget_log.seconds(key)
    search_end, end = start + limits.search_seconds, start + limits.seconds
    asked = [options.budget, options.max_timings or 0]
    is_finished = budget_log.is_finished(key, asked)

    def on_round() -> None:
        budget_log.record(key, time.monotonic() - start)
        say(f"{name}: {campaign.count('search'):,} timings at {len(campaign.searched):,} sizes")

    try:
        if not is_finished:
            searching = Budget(search_end, limits.max_timings)
            search(campaign, searching, workers=workers, on_round=on_round)
            # Where there is no stock pick to time, the search shows which sizes are heavy.
            measured = [x.with_measured_times() for x in campaigns]
            campaign = with_coverage(measured, pace, options.budget)[number]
            say(f"{name}: trying the winners at the other sizes")
            winners_end = search_end + _WINNERS_SHARE * (end - search_end)
            try_nearby_winners(campaign, end)
            try_other_winners(campaign, Budget(winners_end, limits.max_timings))
            say(f"{name}: confirming the finalists")
            _sound_benchmarks(campaign, limits.last_verified, pace)  # A wrong one is no finalist.
            confirm_finalists(campaign, Budget(end))
        if try_nearby_winners(campaign, end):  # Confirming can bring up new winners.
            confirm_finalists(campaign, Budget(end))
        rival = _rival(campaign, Budget(-math.inf if is_finished else end, limits.max_timings))
    except KeyboardInterrupt:
        budget_log.record(key, time.monotonic() - start, asked if is_finished else None)
        raise
    budget_log.record(key, time.monotonic() - start, asked)
    return FittedType(campaign, rival=rival)


def _with_workspace(selector: Selector, campaign: Campaign, options: TuneOptions) -> Selector:
    """Record what the callers give, if that is known, so that a later `deploy` keeps within it."""
    if (workspace := options.known_workspace) is None or not campaign.timer.has_stock:
        return selector
    return selector.replace(metadata=selector.metadata.set(WORKSPACE_ENTRY, workspace))


def fit_all(
    campaigns: Sequence[Campaign],
    backend: Backend,
    options: TuneOptions,
    budget_log: BudgetLog,
    pace: Pace,
    start: float,
    say: Say,
) -> list[FittedType]:
    """Search and fit the campaigns in their order. What one leaves of its time goes to the next.

    `start` is the monotonic time at which the run began.
    """
    least = pace.least_search
    shares, counts = division(campaigns, options.budget)
    left = pace.search_seconds(options.budget, counts, time.monotonic() - start)
    last = start + OVERRUN * options.budget - pace.after_search(options.budget, counts)
    fitted, futures = [], {}
    with _trainer(options.config) as train:
        for i, campaign in enumerate(campaigns):
            if shares[i]:
                timings = np.ceil((options.max_timings or math.inf) * shares[i])
                spare = max(left - least * np.count_nonzero(shares[i:]), 0)
                seconds = least + spare * shares[i] / shares[i:].sum()
                usual = SEARCH_SHARE * options.budget * shares[i]
                limits = _Limits(min(usual, _MOST_SEARCH_SHARE * seconds), seconds, timings, last)
                found = _take_timings(
                    campaigns, i, limits, options, pace, backend.workers, budget_log, say
                )
                left -= budget_log.seconds(BudgetLog.key(campaign.calls, campaign.timer))
                reason = "no kernel ran any of its sizes and gave a right result"
            else:  # It keeps the tuning of an earlier run, if there was one.
                found, reason = FittedType(campaign), "it takes too little time for this budget"
            table = _sound_benchmarks(found.campaign, last, pace) if campaign.searched else None
            if table is not None and len(table.sizes):
                futures[i] = train(backend.describe(table), campaign.prior)
            fitted.append(found._replace(reason=reason))
        say("training")
        for i, future in futures.items():
            try:
                selector = _with_workspace(future.result(), fitted[i].campaign, options)
                fitted[i] = fitted[i]._replace(selector=selector, reason=None)
            except (InputError, TrainingError) as error:
                fitted[i] = fitted[i]._replace(reason=str(error))
    for own in fitted:
        if own.selector is not None and own.campaign.timer.verifies:
            verify(own.campaign, own.selector.solutions, _verify_until(last, pace))
    return fitted


_AS_FAST = 0.99  # A kernel with this share of the stock pick's speed may take its place.


def sound_kernels(campaign: Campaign) -> set[KernelKey]:
    """Return the kernels that a campaign's selector may pick, by all timings so far."""
    file, timer = campaign.file, campaign.timer
    tried = timer.kernels.own(x.kernel for x in campaign.timings)
    passed = verified(campaign.timings) if timer.verifies else set(tried)
    return passed - unsound([x for problem in file.problems for x in file.of(problem)]).keys()


def restricted(fitted: FittedType, kept: Collection[KernelKey]) -> FittedType:
    """Return the type with only these kernels in its selector, or with none if none is left.

    The others also leave the selector's timings, from which `deploy` and the exports take picks.
    """
    if (selector := fitted.selector) is None:
        return fitted
    if not (columns := [i for i, kernel in enumerate(selector.solutions) if kernel.key in kept]):
        return fitted._replace(selector=None)
    network, provenance, losers = selector.network, selector.provenance, set()
    if timings := unpack_timings(provenance.packed_timings, selector.space):
        whole = timings.benchmarks
        is_kept = np.array([kernel.key in kept for kernel in whole.solutions])
        part = replace(whole, speed=np.where(is_kept, whole.speed, UNTRIED))
        stock = 0 if whole.baseline is None else np.nan_to_num(whole.baseline)
        losers = set(map(as_size, whole.sizes[part.best < _AS_FAST * stock]))
        provenance = replace(provenance, packed_timings=pack_timings(part.take(part.best > 0)))
    dense = Layer(*(np.asarray(x)[..., columns] for x in network.dense))
    kernels = tuple(selector.solutions[i] for i in columns)
    network = network._replace(dense=dense)
    constraints = applicable(selector.constraints, selector.space, kernels)
    selector = replace(
        selector,
        network=network,
        solutions=kernels,
        table=(),
        provenance=provenance,
        constraints=constraints,
    )
    return fitted._replace(selector=selector, keep_stock=losers)
