"""The job of `check`: time a tuned library against the stock one again, and change nothing."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlp_select.data.timings.csv_format import parse_file
from mlp_select.errors import InputError, within
from mlp_select.gemm.device import Device
from mlp_select.space.space import GEMM
from mlp_select.tuning.backends.backend import Backend
from mlp_select.tuning.candidates import Calls, as_workload
from mlp_select.tuning.job.budget import Pace
from mlp_select.tuning.job.folder import LIBRARY, TIMINGS, WORKLOAD, checked_calls
from mlp_select.tuning.job.measuring import Stopwatch, rows_of
from mlp_select.tuning.job.options import TuneOptions
from mlp_select.tuning.job.result import TunedType, TunedWorkload
from mlp_select.tuning.job.tasks import Say, named_by, start_tasks
from mlp_select.tuning.timings_file import TimingsFile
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
    rows = Stopwatch(tasks, pace, say).measure(rows)
    results = [
        TunedType(
            task.calls,
            network=True,
            dimension=task.candidates.dimension,
            timings=len(file.of(task.problem)),
            rows=[row for row in rows if row.problem == task.problem],
        )
        for task in tasks
    ]
    return TunedWorkload(
        folder,
        file.device or Device(),
        options.space,
        backend.rival,
        [*results, *(TunedType(calls, why, is_supported=False) for calls, why in skipped)],
        backend.settings,
        backend.notes,
        time.monotonic() - start,
    )
