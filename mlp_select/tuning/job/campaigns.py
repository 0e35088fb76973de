"""The start of `tune`: a campaign for each problem type, its first timings, and its covered sizes.

The first timings show the pace, and stop a run that cannot succeed. The covered sizes are those
that the final check can afford to time at that pace, and only they may change.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from mlp_select.data.timings import Pair
from mlp_select.errors import InputError, first_few, option
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import Size, label
from mlp_select.rocm.call import Call
from mlp_select.tuning.backends.backend import Backend, Unsupported
from mlp_select.tuning.campaign import Budget, Campaign, as_size
from mlp_select.tuning.candidates import CalledSize, Calls, Row, heaviest_first
from mlp_select.tuning.job.budget import (
    SEARCH_SHARE,
    Pace,
    budget_shares,
    checked_counts,
    covered_sizes,
    require_enough,
)
from mlp_select.tuning.job.options import TuneOptions
from mlp_select.tuning.search import search
from mlp_select.tuning.timings_file import TimingsFile
from mlp_select.workloads.serving import as_served, has_own_kernel, is_worked_out

Say = Callable[[str], None]  # This tells the user what is being done.
Skipped = list[tuple[Calls, str]]  # These problem types cannot be timed, for these reasons.


def named_by(backend: Backend, types: Sequence[Calls]) -> list[Calls]:
    """Return the workload's problem types as the backend names them. It may refuse the mix."""
    own = [calls for calls in types if calls.counted]
    problems = backend.problems([calls.problem for calls in own])
    named = [replace(calls, problem=x) for calls, x in zip(own, problems, strict=True)]
    return [*named, *(calls for calls in types if not calls.counted)]


def completed(types: Iterable[Calls], backend: Backend) -> tuple[list[Calls], Skipped]:
    """Name each problem type in full, and merge those that turn out to be the same."""
    merged: dict[Problem, list[tuple[Row, CalledSize]]] = defaultdict(list)
    skipped = []
    for calls in types:
        try:
            problem = replace(backend.kernels(calls.problem)[0], device=Device())
        except Unsupported as error:
            skipped.append((calls, str(error)))
        else:
            merged[problem] += calls.by_size.items()
    return heaviest_first(Calls.of(*item) for item in merged.items()), skipped


def as_served_on(device: Device, types: Iterable[Calls], options: TuneOptions) -> list[Calls]:
    """Give a model's layers the strides that vLLM gives them on this device.

    Where vLLM runs a kernel of its own, a size counts for nothing. Another server may still call
    it, so it stays in, to be kept from getting slower.
    """

    def served(problem: Problem, size: Row, own: CalledSize) -> CalledSize:
        call = as_served(Call(problem, cast(Size, size), 1, own.arguments, layer=own.layer), device)
        is_elsewhere = is_worked_out(call) and has_own_kernel(problem, call.size, device)
        return own._replace(
            arguments=call.arguments, is_counted=own.is_counted and not is_elsewhere
        )

    if options.command is not None:
        return list(types)
    types = [
        Calls.of(x.problem, ((size, served(x.problem, size, y)) for size, y in x.by_size.items()))
        for x in types
    ]
    if not any(calls.counted for calls in types):
        raise InputError(
            "vLLM runs every one of these sizes with kernels of its own, so tuning hipBLASLt gains "
            f"nothing there; name larger counts in {option('tokens')}, or pass a log of the server"
        )
    return types


def start_campaigns(
    types: Iterable[Calls], backend: Backend, file: TimingsFile, options: TuneOptions, pace: Pace
) -> tuple[list[Campaign], Skipped]:
    """Return a campaign for each problem type that the backend can time, and the other types."""
    campaigns = []
    types, skipped = completed(as_served_on(file.device or Device(), types, options), backend)
    for calls in types:
        logged = {size: x.arguments for size, x in calls.by_size.items()}
        try:
            timer = backend.timer(calls.problem, logged, file.of(calls.problem))
        except Unsupported as error:
            skipped.append((calls, str(error)))
        else:
            timer = pace.watch(timer, backend.workers)
            campaigns.append(
                Campaign(calls, timer, file, vary=options.vary, seed=options.config.seed)
            )
    if not any(campaign.calls.counted for campaign in campaigns):
        raise InputError("\n".join(f"{x.problem.type_label}: {why}" for x, why in skipped))
    return campaigns, skipped


def with_coverage(campaigns: Sequence[Campaign], pace: Pace, budget: float) -> list[Campaign]:
    """Give each campaign as many sizes to cover as the check can afford at this pace."""
    checked_before = {
        (campaign.problem, x.size)
        for campaign in campaigns
        for x in campaign.file.of(campaign.problem)
        if x.stage == "after" and x.size in campaign.calls.by_size
    }
    types = [campaign.calls for campaign in campaigns]
    shares = budget_shares([calls.work.sum() for calls in types], budget)
    count = pace.affordable(budget, int(np.count_nonzero(shares)))
    covered = covered_sizes(types, count, checked_before)
    return [
        replace(campaign, covered=sizes) for campaign, sizes in zip(campaigns, covered, strict=True)
    ]


def division(campaigns: Sequence[Campaign], budget: float) -> tuple[np.ndarray, list[int]]:
    """Return each campaign's share of the search, and how many sizes the check times for each."""
    types = [campaign.calls for campaign in campaigns]
    shares = budget_shares([calls.work.sum() for calls in types], budget)
    return shares, checked_counts(types, [campaign.covered for campaign in campaigns], shares)


_SAMPLE = 4  # This many timings of each problem type on each GPU show the pace.


def _stock_runs(campaign: Campaign, workers: int) -> bool:
    """Time the stock picks at the heaviest sizes, and return whether they run any of the workload.

    If none of those runs, sizes from all over the workload are tried.
    """
    counted = list(campaign.calls.counted)
    heaviest = list(map(as_size, campaign.candidates.sizes[: _SAMPLE * workers]))
    spread = [x for x in counted[:: -max(len(counted) // _SAMPLE, 1)] if x not in heaviest]
    batches = (campaign.time([*map(Pair, x)], "stock") for x in (heaviest, spread))
    return any(x.seconds and x.size in campaign.calls.counted for batch in batches for x in batch)


def _first_round(campaign: Campaign, options: TuneOptions, workers: int) -> None:
    """Search for one round, and time a few pairs again, now that no compiler is waited for."""
    if not campaign.searched:
        deadline = time.monotonic() + SEARCH_SHARE * options.budget
        search(
            campaign, Budget(deadline, options.max_timings or math.inf, rounds=1), workers=workers
        )
    own = {kernel.key: kernel for kernel in campaign.table().benchmarks.solutions}
    ran = (x for x in campaign.timings if x.seconds and x.kernel and x.kernel.key in own)
    pairs = dict.fromkeys(Pair(x.size, own[x.kernel.key]) for x in ran if x.kernel)
    list(
        campaign.timer.crashes.noting(campaign.timer.run)(
            list(pairs)[: _SAMPLE * workers], "confirm"
        )
    )


def _with_stock_times(
    campaigns: Sequence[Campaign], budget: float, pace: Pace, workers: int, say: Say
) -> list[Campaign]:
    """Time the stock picks at the sizes that the check will cover."""
    runs = []
    for campaign in campaigns:
        say(f"{campaign.problem.type_label}: timing the stock picks")
        runs.append(_stock_runs(campaign, workers))
    if not any(runs):
        failed = (label(x.size) for campaign in campaigns for x in reversed(campaign.timings))
        raise InputError(
            "the stock library runs none of the workload's sizes that were tried, such as "
            f"{first_few(dict.fromkeys(failed), 2)}, so there is nothing to compare a tuned one "
            f"with. Check the GPU, {option('workspace')}, and that {option('bench')} and "
            f"{option('library')} are of one ROCm"
        )
    for campaign in with_coverage(campaigns, pace, budget):
        campaign.time_stock(np.array(campaign.covered))
    return [campaign.with_measured_times() for campaign in campaigns]


def with_first_timings(
    campaigns: Sequence[Campaign],
    options: TuneOptions,
    pace: Pace,
    workers: int,
    start: float,
    say: Say,
) -> list[Campaign]:
    """Return the campaigns with their covered sizes, those whose calls take the most time first.

    `start` is the monotonic time at which the run began.

    Raises:
        InputError: No stock pick runs, or the budget is too short at this pace.
    """
    budget = options.budget
    if campaigns[0].timer.has_stock:
        campaigns = _with_stock_times(campaigns, budget, pace, workers, say)
    else:
        for campaign in with_coverage(campaigns, pace, budget):
            _first_round(campaign, options, workers)
    campaigns = sorted(campaigns, key=lambda campaign: -campaign.calls.work.sum())
    # Waiting for a kernel that hangs is no cost that a budget could be chosen for.
    spent = 0 if any(x.timer.crashes.count for x in campaigns) else time.monotonic() - start

    def needed(budget: float) -> float:
        shares, counts = division(with_coverage(campaigns, pace, budget), budget)
        searching = np.count_nonzero(shares) * pace.least_search
        return spent + searching + pace.after_search(budget, counts)

    require_enough(budget, needed)
    return with_coverage(campaigns, pace, budget)
