"""The start of `tune`: a campaign for each problem type, with the stock picks timed."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlp_select.data.timings.timing import Runner
from mlp_select.errors import InputError
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel
from mlp_select.tensile.stock import StockLibrary
from mlp_select.tensile.stock.call import parse_problem
from mlp_select.tensile.stock.version import too_old
from mlp_select.tuning.backends.command import command_runner
from mlp_select.tuning.backends.hipblaslt.bench import Bench, BenchRunner
from mlp_select.tuning.backends.hipblaslt.bench_yaml import call_entry, layout_entry
from mlp_select.tuning.campaign import Campaign, as_size
from mlp_select.tuning.candidates import Calls, candidates_for
from mlp_select.tuning.check import REPEATS
from mlp_select.tuning.job.folder import Progress
from mlp_select.tuning.job.plan import TuneOptions, lookup_for
from mlp_select.tuning.job.result import Outcome
from mlp_select.tuning.timings_file import Changed, TimingsFile, check_names


class Task(NamedTuple):
    campaign: Campaign
    calls: np.ndarray  # of the campaign's first sizes, which are the workload's own
    unseen: np.ndarray
    seconds: float  # that those calls take
    overhead: float = 0  # the seconds expected for its stock picks and its check


def _task(
    calls: Calls, kernels: Sequence[Kernel], run: Runner, file: TimingsFile, options: TuneOptions
) -> Task:
    sizes, demand, unseen, _ = candidates_for(calls, options.vary, options.config.seed)
    has_stock = options.command is None
    campaign = Campaign(
        calls.problem, tuple(kernels), sizes, demand, run, file, len(calls.sizes), has_stock
    )
    return Task(campaign, calls.counts, unseen, float(calls.seconds.sum()))


def command_task(
    calls: Calls,
    words: Sequence[str],
    kernels: Sequence[Kernel],
    file: TimingsFile,
    options: TuneOptions,
) -> Task:
    check_names(kernels)
    stated = parse_problem(None, options.gpu).device
    run = command_runner(
        words, timeout=options.timeout, on_device=lambda device: file.on_device(device | stated)
    )
    return _task(calls, kernels, run, file, options)


def _with_stock_times(calls: Calls, campaign: Campaign) -> Calls:
    """In the order of their measured time. Where stock has no pick, the guess stays."""
    campaign.time_stock(calls.sizes)
    timed = {x.size: x.seconds for x in campaign.timings if x.stage == "stock" and x.seconds}
    measured = np.array([timed.get(as_size(size), np.nan) for size in calls.sizes]) * calls.counts
    calls = calls._replace(seconds=np.where(np.isnan(measured), calls.seconds, measured))
    return calls.take(np.argsort(-calls.seconds, kind="stable"))


def _with_check_time(tasks: Sequence[Task], launch: float) -> Iterator[Task]:
    """Foreseen from how long the stock picks took, and a `launch` of the program for one timing."""
    further = sum(len(task.calls) - 1 for task in tasks)
    each = sum(max(task.overhead - launch, 0) for task in tasks) / max(further, 1)
    for task in tasks:
        one_pass = launch + each * (len(task.calls) + len(task.unseen) - 1)
        yield task._replace(overhead=task.overhead + 2 * REPEATS * one_pass)


def bench_tasks(
    types: Sequence[Calls],
    program: Path,
    install: StockLibrary,
    tuned: Path,
    file: TimingsFile,
    progress: Progress,
    options: TuneOptions,
    say: Callable[[str], None],
) -> tuple[list[Task], list[Outcome]]:
    """The tasks, the heaviest first, and the problem types that cannot be tuned."""
    bench = Bench(program, options.workspace, options.timeout)
    stated = parse_problem(None, options.gpu).device
    launched = time.monotonic()
    device = bench.device(next(iter(install.folders.values())))
    launch = time.monotonic() - launched
    architecture = install.architecture(device.architecture)
    file.on_device(device | stated)
    progress.on_library(install.fingerprint(architecture), file)

    def task_for(calls: Calls) -> Task:
        problem, lookup = lookup_for(calls.problem, device, install, options)
        if sign := too_old(lookup.shard(lookup.open_shards[-1])):
            raise InputError(f"the install cannot load a network, which needs ROCm 7.0: {sign}")
        names = {kernel.index: kernel.plain_name for kernel in lookup.kernels}
        for kernel in {x.kernel for x in file.of(problem) if x.kernel}:
            if names.get(kernel.index, kernel.plain_name) != kernel.plain_name:
                raise Changed(f"solution {kernel.index} had another name when it was timed")
        logged = {
            as_size(size): call_entry(problem, arguments) | layout_entry(arguments)
            for size, arguments in zip(calls.sizes, calls.arguments, strict=True)
        }
        run = BenchRunner(
            bench,
            lookup,
            call_entry(problem, calls.arguments[0]),
            logged,
            stock=install.folders[architecture],
            tuned=tuned,
            on_device=lambda own: file.on_device(own | stated),
        )
        calls = calls._replace(problem=replace(problem, device=Device()))
        say(f"{problem.type_label}: timing the stock picks")
        kernels = [kernel for name in lookup.open_shards for kernel in lookup.shards[name]]
        start = time.monotonic()
        calls = _with_stock_times(calls, _task(calls, kernels, run, file, options).campaign)
        taken, task = time.monotonic() - start, _task(calls, kernels, run, file, options)
        shards = {x.name: name for name in lookup.open_shards for x in lookup.shards[name]}
        return task._replace(campaign=replace(task.campaign, shards=shards), overhead=taken)

    tasks, skipped = [], []
    for calls in types:
        try:
            tasks.append(task_for(calls))
        except Changed:
            raise
        except InputError as error:
            skipped.append(Outcome(calls.problem, str(error)))
    return sorted(_with_check_time(tasks, launch), key=lambda task: -task.seconds), skipped
