"""The job of `check`: time a tuned library against the stock one again, and change nothing."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlp_select.data.timings import TIMINGS, WORKLOAD, parse_file
from mlp_select.errors import InputError, within
from mlp_select.problems.problem_type import Device
from mlp_select.problems.space import GEMM
from mlp_select.rocm.stock.folder import read_manifest
from mlp_select.tuning.backends.backend import Backend
from mlp_select.tuning.backends.options import TIMED_WITH
from mlp_select.tuning.candidates import Calls, as_workload
from mlp_select.tuning.job.budget import Pace
from mlp_select.tuning.job.folder import LIBRARY, PROGRESS, BudgetLog, checked_calls
from mlp_select.tuning.job.measuring import Stopwatch, rows_of
from mlp_select.tuning.job.options import TuneOptions
from mlp_select.tuning.job.result import TunedType, TunedWorkload, with_untimed
from mlp_select.tuning.job.tasks import Say, TypeTask, named_by, start_tasks
from mlp_select.tuning.paired import Compared
from mlp_select.tuning.timings_file import TimingsFile
from mlp_select.tuning.verify import unsound
from mlp_select.workloads.workload import Workload, read_workload

log = logging.getLogger(__name__)


def library_in(folder: Path) -> Path:
    """Return the library of a folder that `tune` wrote, or the folder if it is a library itself."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    if (folder / LIBRARY).is_dir():
        return folder / LIBRARY
    if (folder / TIMINGS).exists():
        raise InputError(
            f"{folder}: has no {LIBRARY} to check. Either no run of tune has ended there, "
            "or it tuned kernels of your own"
        )
    return folder


def own_options(library: Path) -> dict[str, Any]:
    """Return the options with which `tune` timed a library, as far as they were given."""
    manifest = read_manifest(library)
    if manifest is not None and isinstance(stored := manifest.details.get("timed_with"), dict):
        return {name: stored.get(name) for name in TIMED_WITH}
    if library.name != LIBRARY:
        return {}
    settings = BudgetLog(library.parent / PROGRESS).settings  # An earlier release has only these.
    iterations = settings.get("iterations")
    return {
        "rotating": settings.get("rotating_mib"),
        "iterations": iterations if isinstance(iterations, int) else None,
        "initialization": settings.get("initialization"),
    }


def own_workload(folder: Path) -> Workload:
    """Return the workloads that the folder was tuned for."""
    if (folder / WORKLOAD).exists():
        return read_workload(folder / WORKLOAD)
    timings = defaultdict(list)
    if (folder / TIMINGS).exists():  # An earlier release kept only the timings.
        with within(folder / TIMINGS):
            for record in parse_file(folder / TIMINGS, GEMM).records:
                timings[replace(record.problem, device=Device())].append(record.timing(GEMM))
    if not (types := checked_calls(timings)):
        raise InputError(f"{folder}: holds no workload, so name one after it")
    log.warning("%s holds no call counts, so every size counts once; or name a workload", folder)
    return as_workload(types)


def _result_of(task: TypeTask, rows: Sequence[Compared], unproven: Sequence[Compared]) -> TunedType:
    timings = task.campaign.timings
    faults = unsound(timings)
    kernels = {x.after.key: x.after.kernel for x in unproven if x.problem == task.problem}
    return TunedType(
        task.calls,
        network=True,
        dimension=task.candidates.dimension,
        timings=len(timings),
        left_out=list(faults.values()),
        crashes=[x for x in timings if x.is_crash],
        unverified=[x for x in kernels.values() if x and x.key not in faults],
        rows=[row for row in rows if row.problem == task.problem],
    )


def recheck(
    types: Sequence[Calls], folder: Path, backend: Backend, options: TuneOptions, say: Say
) -> TunedWorkload:
    """Time all of these calls through the folder's library and through the stock one."""
    start, file, pace = time.monotonic(), TimingsFile(), Pace()
    deployed = backend.load(library_in(folder))
    backend.start(file.on_device)
    tasks, skipped = start_tasks(named_by(backend, types), backend, file, options, pace)
    tasks = [replace(task, covered=list(task.calls.by_size)) for task in tasks]
    rows = [row for task in tasks for row in rows_of(task, deployed)]
    say(f"timing {len(rows):,} sizes through both libraries")
    watch = Stopwatch(tasks, pace, say)
    rows = watch.measure(rows)
    unproven = watch.unproven(rows)
    return TunedWorkload(
        folder,
        file.device or Device(),
        options.space,
        backend.rival,
        with_untimed([_result_of(task, rows, unproven) for task in tasks], skipped),
        backend.settings,
        backend.notes,
        time.monotonic() - start,
        job="check",
    )
