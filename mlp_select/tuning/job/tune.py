"""`tune_workload`: from a workload to a selector for each problem type, deployed and checked."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.packing import kept_prior
from mlp_select.data.timings import (
    SELECTORS,
    TIMINGS,
    set_aside,
    store_constraints,
    stored_constraints,
)
from mlp_select.errors import first_few, option, quote
from mlp_select.files.atomic import write_file
from mlp_select.files.text import PathLike
from mlp_select.problems.problem_type import Device
from mlp_select.problems.workspace import PYTORCH_WORKSPACE
from mlp_select.rocm.stock.conditions import parse_problem
from mlp_select.storage.folder import save
from mlp_select.training.fit import prior_used
from mlp_select.training.priors import prior_for, prior_remark, read_priors
from mlp_select.tuning.backends.backend import Backend
from mlp_select.tuning.backends.process import refuted
from mlp_select.tuning.campaign import Campaign
from mlp_select.tuning.candidates import Calls, candidates_for
from mlp_select.tuning.job.budget import (
    LAST_OPTIONAL,
    Pace,
    budget_shares,
    checked_counts,
    covered_sizes,
)
from mlp_select.tuning.job.campaigns import (
    Say,
    as_served_on,
    completed,
    named_by,
    start_campaigns,
    with_first_timings,
)
from mlp_select.tuning.job.final_check import Checked, check, named
from mlp_select.tuning.job.fitting import FittedType, fit_all
from mlp_select.tuning.job.folder import (
    LIBRARY,
    REPORT,
    TRIAL,
    BudgetLog,
    earlier_calls,
    opened,
    store_calls,
)
from mlp_select.tuning.job.options import (
    TuneOptions,
    choose_backend,
    read_request,
    workspace_made_for,
)
from mlp_select.tuning.job.report import render_tuning
from mlp_select.tuning.job.result import TunedType, TunedWorkload, with_untimed
from mlp_select.tuning.verify import unsound, without_verdict
from mlp_select.workloads.workload import Sources

log = logging.getLogger(__name__)

# This is told what is being done, and how many seconds of the budget are left.
OnStep = Callable[[str, float], None]


def _serving_earlier_callers(options: TuneOptions, output: Path) -> TuneOptions:
    """Keep to the workspace of the workloads that a folder serves already, if that is less."""
    earlier = None if options.restart else workspace_made_for(output / LIBRARY)
    own = PYTORCH_WORKSPACE if options.callers_workspace is None else options.callers_workspace
    is_less = earlier is not None and earlier < own and options.workspace is None
    return replace(options, callers_workspace=earlier) if is_less else options


def tune_workload(
    workload: Sources,
    output: PathLike,
    *,
    prior: PathLike | Benchmarks | None = None,
    progress: OnStep | None = None,
    **options: Any,
) -> TunedWorkload:
    """Do what `mlp-select tune` does: time kernels, train, deploy, and check the result.

    Called again on the same `output`, it goes on from there. It trains with JAX, which takes most
    of a GPU's memory, so set `JAX_PLATFORMS=cpu` first.

    Args:
        workload: Whatever `read_workload` takes: logs, traces, a model's config or lists of sizes.
        output: The folder for the library, the selectors, the timings and the report.
        prior: A tuned folder, timings, winners or a selector from another build or GPU.
        progress: Is called with what is being done, and the seconds of the budget that are left.
        **options: The command's flags, with underscores: `budget`, `max_timings`, `tp`, `devices`,
            `config`, `command` and so on. docs/tuning.md lists them.

    Returns:
        What was measured. Its `line` switches the library on, and is None if none was checked.

    Raises:
        InputError: An input is not valid, the benchmark program is broken, the budget is too short,
            or the folder holds timings of another GPU or build.

    For example::

        tuned = ms.tune_workload("config.json", "tuned", tp=8, budget="20m")
        print(tuned.speedup, tuned.interval, tuned.line)
    """
    types, asked = read_request(workload, options)
    asked = _serving_earlier_callers(asked, folder := Path(output))
    priors = [] if prior is None else read_priors(prior, asked.space)
    backend = choose_backend(asked)
    start, used_before, pace = time.monotonic(), 0.0, Pace()

    def say(text: str) -> None:
        if progress is not None:
            progress(text, max(asked.budget - used_before - (time.monotonic() - start), 0))

    types = named_by(backend, types)
    backend.check_output(folder / LIBRARY)
    if lifted := [x for x in stored_constraints(folder) if x not in asked.constraints]:
        log.warning("the last run's constraints no longer hold: %s", first_few(map(quote, lifted)))
    with opened(folder, asked.space, restart=asked.restart) as (file, budget_log):
        if len(file):
            say(f"going on from {len(file):,} timings")
        budget_log.on_library(backend.start(file.on_device), file)
        notes = budget_log.on_settings(backend.settings)
        store_constraints(folder, asked.constraints)
        types = [*types, *earlier_calls(folder, file)]
        every_campaign, skipped = start_campaigns(types, backend, file, asked, pace)
        # Without a library, the problem types of other workloads have nothing to do with this one.
        campaigns = [
            campaign
            for campaign in every_campaign
            if campaign.calls.counted or campaign.timer.has_stock
        ]
        _forget_false_refusals(campaigns, budget_log, say)
        used_before = sum(budget_log.seconds(BudgetLog.key(x.calls, x.timer)) for x in campaigns)
        campaigns = _with_priors(campaigns, priors, folder)
        campaigns = with_first_timings(campaigns, asked, pace, backend.workers, start, say)
        fitted = fit_all(campaigns, backend, asked, budget_log, pace, start, say)
        untimed, deadline = [calls for calls, _ in skipped], start + LAST_OPTIONAL * asked.budget
        try:
            checked = check(fitted, untimed, backend, folder, pace, asked.budget, deadline, say)
        finally:
            shutil.rmtree(folder / TRIAL, ignore_errors=True)

        results = with_untimed([_result_of(x, checked, folder) for x in fitted], skipped)
        result = TunedWorkload(
            folder,
            file.device or Device(),
            asked.space,
            backend.rival,
            [x for x in results if x.calls.counted or file.of(x.calls.problem)],
            backend.settings,
            [*notes, *backend.notes, *_notes_on(fitted, checked)],
            time.monotonic() - start,
            asked.subject,
        )
        if result.speedup is None or all(x.reason for x in result.types):
            return _without_output(result)
        if asked.space.is_gemm:
            tuned_before = [calls for calls in untimed if file.of(calls.problem)]
            store_calls(folder, [*(campaign.calls for campaign in every_campaign), *tuned_before])
        say("writing the result")
        return _published(result, checked, backend)


def _forget_false_refusals(campaigns: Sequence[Campaign], budget_log: BudgetLog, say: Say) -> None:
    """Search again where a broken program, not a kernel, made an earlier run's refusals."""
    for campaign in campaigns:
        if false := refuted(campaign.timer, campaign.file.of(campaign.problem)):
            say(
                f"{campaign.problem.type_label}: {len(false):,} earlier refusals were the program's"
            )
            campaign.file.forget(campaign.problem, false)
            budget_log.record(BudgetLog.key(campaign.calls, campaign.timer), 0)


def _with_priors(
    campaigns: Sequence[Campaign], priors: Sequence[Benchmarks], folder: Path
) -> list[Campaign]:
    def prior_of(campaign: Campaign) -> Benchmarks | None:
        problem = campaign.problem
        return kept_prior(
            folder / TIMINGS, problem, campaign.file.space, prior_for(priors, problem)
        )

    campaigns = [replace(campaign, prior=prior_of(campaign)) for campaign in campaigns]
    for campaign in (x for x in campaigns if priors and x.prior is None and x.calls.counted):
        log.warning("%s has nothing for %s", option("from"), campaign.problem.type_label)
    return campaigns


def _result_of(fitted: FittedType, checked: Checked, folder: Path) -> TunedType:
    campaign, problem = fitted.campaign, fitted.campaign.problem
    path, reason, network = None, fitted.reason, problem in checked.selectors
    handed_back = {x.size: x for x in checked.handed_back.values() if x.problem == problem}
    timings = campaign.timings
    wanted = {x.kernel.key: x.kernel for x in timings if x.kernel and x.stage == "verify"}
    if fitted.selector and campaign.timer.verifies:
        wanted |= {x.key: x for x in fitted.selector.solutions}
    if problem not in checked.selectors:
        reason = reason or "none of its best kernels proved to be right and to run without a crash"
    else:
        position = list(checked.selectors).index(problem)
        path = Path(named(checked.selectors, folder)[position][0])
        if checked.deployment is not None:
            entry = checked.deployment.entries[position]
            network = entry.network_rows > 0
            # Keeping the stock pick at every size is a result, not a failure.
            reason = None if handed_back else entry.reason
    return TunedType(
        campaign.calls,
        reason,
        selector=path,
        network=network,
        dimension=campaign.candidates.dimension,
        timings=len(timings),
        searched=campaign.searched,
        left_out=list(unsound(timings).values()),
        crashes=[x for x in timings if x.is_crash],
        unverified=without_verdict(wanted.values(), timings),
        rows=[row for row in checked.rows if row.problem == problem],
        handed_back=handed_back,
        prior_used=prior_used(fitted.selector) if fitted.selector else None,
    )


def _notes_on(fitted: Sequence[FittedType], checked: Checked) -> Iterator[str]:
    """Yield which times were not believed, and what deploying has to say."""
    for campaign, selector, *_ in fitted:
        if selector and (is_used := prior_used(selector)) is not None:
            yield f"{campaign.problem.type_label}: {prior_remark(is_used)}".removeprefix(
                "unknown: "
            )
        table = campaign.table()
        if names := dict.fromkeys(table.benchmarks.kernels[i] for i in table.rejected.nonzero()[1]):
            yield f"{table.rejected.sum():,} impossible times were ignored, of {first_few(names)}"
    for entry in () if checked.deployment is None else checked.deployment.entries:
        yield from (f"{entry.problem.type_label}: {note}" for note in entry.notes)


def _without_output(result: TunedWorkload) -> TunedWorkload:
    """Nothing was checked, so what an earlier run has written stays, with its report."""
    result = replace(result, types=[replace(x, selector=None) for x in result.types])
    if not (result.folder / REPORT).exists():
        result = replace(result, report=result.folder / REPORT)
        write_file(result.folder / REPORT, render_tuning(result.to_dict()).encode(), force=True)
    return result


def _published(result: TunedWorkload, checked: Checked, backend: Backend) -> TunedWorkload:
    """Write the library, the selectors and the report that have passed the check."""
    folder, deployment = result.folder, checked.deployment
    if deployment is not None:
        libpath = Path(os.path.abspath(folder / LIBRARY))  # noqa: PTH100 (the user's links stay)
        deployment = replace(deployment, libpath=libpath)
    result = replace(result, deployment=deployment, report=folder / REPORT)
    # The page is made first, so that an interruption hardly ever parts the library from it.
    page = render_tuning(result.to_dict()).encode()
    selectors = named(checked.selectors, folder)
    backend.deploy(selectors, folder / LIBRARY, final=True)
    write_file(folder / REPORT, page, force=True)
    # A later `deploy` of the folder's selectors must give this library, and no unchecked type.
    if deployment and {*(folder / SELECTORS).glob("[!.]*/")} - {Path(x) for x, _ in selectors}:
        set_aside(folder, [SELECTORS])
    for path, selector in selectors:
        save(selector, Path(path), force=True)
    return result


def plan_tuning(
    workload: Sources, *, prior: PathLike | None = None, **given: Any
) -> dict[str, Any]:
    """Return what `tune_workload` would do, as plain data. Its times are guesses."""
    types, options = read_request(workload, given)
    if prior is not None:
        read_priors(prior, options.space)  # A dry run reports a prior that cannot be read.
    backend = choose_backend(options)
    setup, pace = backend.setup(), Pace()
    types = as_served_on(parse_problem(None, options.gpu).device, types, options)
    types, skipped = completed(named_by(backend, [x for x in types if x.counted]), backend)
    covered = covered_sizes(types, pace.affordable(options.budget, len(types)))
    work = [float(calls.work.sum()) for calls in types]
    shares = budget_shares(work, options.budget)
    seconds = pace.search_seconds(options.budget, checked_counts(types, covered, shares))

    def entry(calls: Calls, checked: Sequence[Any] = (), share: float = 0) -> dict[str, Any]:
        candidates = candidates_for(calls, options.vary, options.config.seed, space=options.space)
        own = sum(calls.by_size[size].work for size in checked) / calls.work.sum()
        return {
            "problem_type": calls.problem.type_label,
            "sizes": len(calls.sizes),
            "calls": round(sum(x.calls for x in calls.by_size.values())),
            "guessed_share": 0.0,
            "checked_sizes": len(checked),
            "checked_share": float(own),
            "varies": candidates.dimension,
            "sizes_around": (len(candidates.sizes) - candidates.called) * bool(share),
            "unseen_sizes": len(
                candidates.unseen[: pace.unseen(options.budget, len(types)) if share else 0]
            ),
            "kernels": None,
            "seconds": share * seconds,
            "reason": None,
        }

    problems: list[dict[str, Any]] = [
        entry(calls, sizes if share else (), share)
        | {
            "guessed_share": own / sum(work),
            "kernels": len(backend.kernels(calls.problem)[1]) or None,
        }
        for calls, sizes, own, share in zip(types, covered, work, shares.tolist(), strict=True)
    ]
    problems += [
        entry(calls) | {"reason": f"{calls.problem.type_label}: {why}"} for calls, why in skipped
    ]
    checked = {
        "sizes": sum(x["checked_sizes"] for x in problems),
        "share": min(sum(x["checked_share"] * x["guessed_share"] for x in problems), 1.0),
    }
    sizes = sum(x["sizes"] for x in problems)
    return {
        **options.subject._asdict(),
        "program": setup.program,
        "library": setup.library,
        "budget": options.budget,
        "settings": dict(backend.settings),
        "missing": list(setup.missing),
        "coverage": {
            "sizes": sizes,
            "searched": checked,
            "checked": checked,
            "left_alone": {"sizes": sizes - checked["sizes"], "share": 1 - checked["share"]},
        },
        "problems": problems,
    }
