"""The job of `tune`: from a workload to a selector for each problem type, deployed and checked."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.timings import SELECTORS, set_aside
from mlp_select.errors import first_few, option
from mlp_select.files.atomic import write_file
from mlp_select.problems.problem_type import Device
from mlp_select.storage.folder import save
from mlp_select.training.priors import prior_for
from mlp_select.tuning.backends.backend import Backend
from mlp_select.tuning.backends.recovery import refuted
from mlp_select.tuning.candidates import Calls
from mlp_select.tuning.job.budget import LAST_OPTIONAL, Pace
from mlp_select.tuning.job.final_check import Checked, check, named
from mlp_select.tuning.job.first_timings import with_first_timings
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
from mlp_select.tuning.job.options import TuneOptions
from mlp_select.tuning.job.report import render_tuning
from mlp_select.tuning.job.result import TunedType, TunedWorkload, with_untimed
from mlp_select.tuning.job.tasks import Say, TypeTask, named_by, start_tasks
from mlp_select.tuning.verify import unsound, without_verdict

log = logging.getLogger(__name__)

# This is told what is being done, and how many seconds of the budget are left.
OnStep = Callable[[str, float], None]


def run_job(
    types: Sequence[Calls],
    folder: Path,
    backend: Backend,
    options: TuneOptions,
    priors: Sequence[Benchmarks] = (),
    on_step: OnStep = lambda text, left: None,
) -> TunedWorkload:
    """Tune these calls into `folder`, going on from whatever earlier runs have left there."""
    start, used_before, pace = time.monotonic(), 0.0, Pace()

    def say(text: str) -> None:
        on_step(text, max(options.budget - used_before - (time.monotonic() - start), 0))

    types = named_by(backend, types)
    backend.check_output(folder / LIBRARY)
    with opened(folder, options.space, restart=options.restart) as (file, budget_log):
        if len(file):
            say(f"going on from {len(file):,} timings")
        budget_log.on_library(backend.start(file.on_device), file)
        notes = budget_log.on_settings(backend.settings)
        types = [*types, *earlier_calls(folder, file)]
        every_task, skipped = start_tasks(types, backend, file, options, pace)
        # Without a library, the problem types of other workloads have nothing to do with this one.
        tasks = [task for task in every_task if task.calls.counted or task.timer.has_stock]
        _forget_false_refusals(tasks, budget_log, say)
        used_before = sum(budget_log.seconds(BudgetLog.key(x.calls, x.timer)) for x in tasks)
        tasks = with_first_timings(_with_priors(tasks, priors), pace, backend.workers, start, say)
        fitted = fit_all(tasks, backend, budget_log, pace, start, say)
        untimed, deadline = [calls for calls, _ in skipped], start + LAST_OPTIONAL * options.budget
        try:
            checked = check(fitted, untimed, backend, folder, pace, deadline, say)
        finally:
            shutil.rmtree(folder / TRIAL, ignore_errors=True)

        results = with_untimed([_result_of(x, checked, folder) for x in fitted], skipped)
        result = TunedWorkload(
            folder,
            file.device or Device(),
            options.space,
            backend.rival,
            [x for x in results if x.calls.counted or file.of(x.calls.problem)],
            backend.settings,
            [*notes, *backend.notes, *_notes_on(fitted, checked)],
            time.monotonic() - start,
        )
        if result.speedup is None or all(x.reason for x in result.types):
            return _without_output(result)
        if options.space.is_gemm:
            tuned_before = [calls for calls in untimed if file.of(calls.problem)]
            store_calls(folder, [*(task.calls for task in every_task), *tuned_before])
        say("writing the result")
        return _published(result, checked, backend)


def _forget_false_refusals(tasks: Sequence[TypeTask], budget_log: BudgetLog, say: Say) -> None:
    """Search again where a broken program, not a kernel, made an earlier run's refusals."""
    for task in tasks:
        if false := refuted(task.timer, task.file.of(task.problem)):
            say(f"{task.problem.type_label}: {len(false):,} earlier refusals were the program's")
            task.file.forget(task.problem, false)
            budget_log.record(BudgetLog.key(task.calls, task.timer), 0)


def _with_priors(tasks: Sequence[TypeTask], priors: Sequence[Benchmarks]) -> list[TypeTask]:
    tasks = [replace(task, prior=prior_for(priors, task.problem)) for task in tasks]
    for task in (x for x in tasks if priors and x.prior is None and x.calls.counted):
        log.warning("%s has nothing for %s", option("from"), task.problem.type_label)
    return tasks


def _result_of(fitted: FittedType, checked: Checked, folder: Path) -> TunedType:
    task, problem = fitted.task, fitted.task.problem
    path, reason, network = None, fitted.reason, problem in checked.selectors
    handed_back = {x.size: x for x in checked.handed_back.values() if x.problem == problem}
    timings = task.campaign.timings
    wanted = {x.kernel.key: x.kernel for x in timings if x.kernel and x.stage == "verify"}
    if fitted.selector and task.timer.verifies:
        wanted |= {x.key: x for x in fitted.selector.solutions}
    if problem not in checked.selectors:
        reason = reason or "none of its best kernels proved to be right and to run without a crash"
    else:
        position = list(checked.selectors).index(problem)
        path = Path(named(checked.selectors, folder)[position][0])
        if checked.deployment is not None:
            entry = checked.deployment.entries[position]
            # If every size was handed back there is nothing to deploy, but that is a result too.
            reason, network = None if handed_back else entry.reason, entry.network_rows > 0
    return TunedType(
        task.calls,
        reason,
        selector=path,
        network=network,
        dimension=task.candidates.dimension,
        timings=len(timings),
        searched=task.searched,
        left_out=list(unsound(timings).values()),
        crashes=[x for x in timings if x.is_crash],
        unverified=without_verdict(wanted.values(), timings),
        rows=[row for row in checked.rows if row.problem == problem],
        handed_back=handed_back,
    )


def _notes_on(fitted: Sequence[FittedType], checked: Checked) -> Iterator[str]:
    """Yield which times were not believed, and what deploying has to say."""
    for task, *_ in fitted:
        table = task.campaign.table()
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
