"""The job of `tune`: from a workload to a selector for each problem type, deployed and checked."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path
from threading import Event

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.library import with_library
from mlp_select.data.timings.table import faulty
from mlp_select.errors import InputError, TrainingError
from mlp_select.exporters.deploy.folder import replaceable_files
from mlp_select.files.atomic import write_file
from mlp_select.gemm.device import Device
from mlp_select.inference.selector import Selector
from mlp_select.report.tune import render_tuning
from mlp_select.store.folder import save
from mlp_select.tensile.stock import StockLibrary
from mlp_select.training.fit import fit
from mlp_select.tuning.backends.command import read_kernels, split_command
from mlp_select.tuning.backends.hipblaslt.bench import find_bench
from mlp_select.tuning.campaign import Campaign
from mlp_select.tuning.confirm import confirm
from mlp_select.tuning.job.check import Fitted, against_best_single, deploy_and_check
from mlp_select.tuning.job.folder import LIBRARY, REPORT, SELECTORS, Progress, opened
from mlp_select.tuning.job.plan import (
    TuneOptions,
    budget_shares,
    heaviest,
    read_calls,
    search_and_confirm_seconds,
)
from mlp_select.tuning.job.result import Outcome, Tuning
from mlp_select.tuning.job.start import Task, bench_tasks, command_task
from mlp_select.tuning.search import search

_SEARCH_SHARE = 0.7  # of a problem type's time; the rest confirms the finalists

# Is told what is being done, and how many seconds of the budget are left.
Status = Callable[[str, float], None]


@contextmanager
def _trainer(
    options: TuneOptions, install: StockLibrary | None
) -> Iterator[Callable[[Benchmarks, Path], Future[Selector]]]:
    """Fits and saves selectors in a thread, while the GPU times the next problem type."""
    stopped = Event()

    def stop_if_told(_: float) -> None:
        if stopped.is_set():
            raise CancelledError

    def job(benchmarks: Benchmarks, folder: Path) -> Selector:
        if install is not None:
            benchmarks = with_library(benchmarks, install)
        selector = fit(benchmarks, options.config, progress=stop_if_told)
        save(selector, folder, force=True)
        return selector

    pool = ThreadPoolExecutor(1)
    try:
        yield lambda benchmarks, folder: pool.submit(copy_context().run, job, benchmarks, folder)
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)


def _take_timings(
    campaign: Campaign,
    seconds: float,
    timings: float,
    options: TuneOptions,
    progress: Progress,
    say: Callable[[str], None],
) -> None:
    """Search and confirm for `seconds`, of which an earlier run may have used some."""
    start, name = time.monotonic() - progress.seconds(campaign), campaign.problem.type_label

    def on_round(used: int) -> None:
        progress.record(campaign, time.monotonic() - start)
        sizes = len({x.size for x in campaign.timings if x.stage == "search"})
        say(f"{name}: {used:,} timings at {sizes:,} sizes")

    try:
        deadline, seed = start + _SEARCH_SHARE * seconds, options.config.seed
        search(campaign, max_timings=timings, deadline=deadline, seed=seed, on_round=on_round)
        say(f"{name}: confirming the finalists")
        confirm(campaign, start + seconds)
    except KeyboardInterrupt:
        progress.record(campaign, time.monotonic() - start)
        raise
    progress.record(campaign, time.monotonic() - start, finished=_limits(options))


def _limits(options: TuneOptions) -> list[float]:
    return [options.budget, options.max_timings or 0]


def _fit_all(
    tasks: Sequence[Task],
    folder: Path,
    options: TuneOptions,
    install: StockLibrary | None,
    progress: Progress,
    say: Callable[[str], None],
) -> list[Fitted]:
    """The heaviest problem type goes first. What one leaves of its time goes to the next."""
    shares = budget_shares([task.seconds for task in tasks], options.budget)
    left = search_and_confirm_seconds(options.budget, sum(task.overhead for task in tasks))
    outcomes, futures = [], {}
    with _trainer(options, install) as train:
        for i, (campaign, *_) in enumerate(tasks):
            outcome = Outcome(campaign.problem, "it takes too little time for this budget")
            if shares[i]:
                if not progress.is_finished(campaign, _limits(options)):
                    timings = np.ceil((options.max_timings or math.inf) * shares[i])
                    seconds = left * shares[i] / shares[i:].sum()
                    _take_timings(campaign, seconds, timings, options, progress, say)
                left -= progress.seconds(campaign)
                outcome = Outcome(campaign.problem, "no kernel could run any of its sizes")
                if len((benchmarks := campaign.benchmarks()).sizes):
                    path = folder / SELECTORS / campaign.problem.key
                    outcome = Outcome(campaign.problem, selector=path)
                    futures[i] = train(benchmarks, path)
            left_out = tuple(faulty(campaign.timings).values())
            outcomes.append(replace(outcome, timings=len(campaign.timings), left_out=left_out))
        say("training")
        selectors = {}
        for i, future in futures.items():
            try:
                selectors[i] = future.result()
            except (InputError, TrainingError) as error:
                outcomes[i] = replace(outcomes[i], reason=str(error), selector=None)
    return [
        Fitted(task.campaign, task.calls, task.unseen, selectors.get(i), outcomes[i])
        for i, task in enumerate(tasks)
    ]


def tune_workload(
    workload: Path, folder: Path, options: TuneOptions, status: Status = lambda text, left: None
) -> Tuning:
    """What `mlp-select tune` does. Called again on the same `folder`, it goes on from there."""
    start = time.monotonic()
    types = heaviest(read_calls(workload, options), options.budget)
    install, earlier = None, 0.0

    def say(text: str) -> None:
        status(text, max(options.budget - earlier - (time.monotonic() - start), 0))

    if options.command is None or options.kernels is None:
        program, install = find_bench(options.bench), options.install()
        replaceable_files(folder / LIBRARY, install, force=False)  # refused now, not at the end
    else:
        words, kernels = split_command(options.command), read_kernels(options.kernels)
    with opened(folder, restart=options.restart) as (file, progress):
        if len(file):
            say(f"going on from {len(file):,} timings")
        skipped: list[Outcome] = []
        if install is None:
            tasks = [command_task(types[0], words, kernels, file, options)]
        else:
            tasks, skipped = bench_tasks(
                types, program, install, folder / LIBRARY, file, progress, options, say
            )
        if not tasks:
            raise InputError("\n".join(f"{x.problem.type_label}: {x.reason}" for x in skipped))
        earlier = sum(progress.seconds(task.campaign) for task in tasks)
        fitted = _fit_all(tasks, folder, options, install, progress, say)
        if install is None:
            say("timing the picks beside the best single kernel")
            outcomes, deployment = [against_best_single(fitted[0])], None
        else:
            outcomes, deployment = deploy_and_check(
                fitted, folder / LIBRARY, install, options.workspace, say
            )
        tuning = Tuning(
            folder,
            file.device or Device(),
            "the best single kernel" if install is None else "the stock library",
            (*outcomes, *skipped),
            deployment,
            time.monotonic() - start,
        )
        write_file(folder / REPORT, render_tuning(tuning.to_dict()).encode(), force=True)
    return tuning
