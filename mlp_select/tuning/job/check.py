"""`check_tuned`: time a tuned library against the stock one again, and change nothing."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlp_select.data.timings import TIMINGS, WORKLOAD, parse_file
from mlp_select.errors import InputError, within
from mlp_select.files.text import PathLike
from mlp_select.problems.problem_type import Device
from mlp_select.problems.space import GEMM
from mlp_select.rocm.stock.folder import read_manifest
from mlp_select.tuning.backends.options import TIMED_WITH
from mlp_select.tuning.campaign import Campaign
from mlp_select.tuning.candidates import as_workload
from mlp_select.tuning.job.budget import Pace
from mlp_select.tuning.job.campaigns import named_by, start_campaigns
from mlp_select.tuning.job.folder import LIBRARY, PROGRESS, BudgetLog, checked_calls
from mlp_select.tuning.job.measuring import Stopwatch, rows_of
from mlp_select.tuning.job.options import choose_backend, read_request, workspace_made_for
from mlp_select.tuning.job.result import TunedType, TunedWorkload, with_untimed
from mlp_select.tuning.paired import Compared
from mlp_select.tuning.timings_file import TimingsFile
from mlp_select.tuning.verify import unsound
from mlp_select.workloads.workload import Sources, Workload, read_workload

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


def _result_of(
    campaign: Campaign, rows: Sequence[Compared], unproven: Sequence[Compared]
) -> TunedType:
    timings = campaign.timings
    faults = unsound(timings)
    kernels = {x.after.key: x.after.kernel for x in unproven if x.problem == campaign.problem}
    return TunedType(
        campaign.calls,
        network=True,
        dimension=campaign.candidates.dimension,
        timings=len(timings),
        left_out=list(faults.values()),
        crashes=[x for x in timings if x.is_crash],
        unverified=[x for x in kernels.values() if x and x.key not in faults],
        rows=[row for row in rows if row.problem == campaign.problem],
    )


def check_tuned(
    folder: PathLike,
    workload: Sources | None = None,
    *,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> TunedWorkload:
    """Do what `mlp-select check` does: time a tuned library against stock, and change nothing.

    Args:
        folder: A folder that `tune_workload` wrote, or a library that `deploy` wrote.
        workload: Whatever `read_workload` takes. The default is what the folder was tuned for.
        progress: Is called with what is being done.
        **options: The command's flags, with underscores: `tp`, `devices`, `library` and so on.
            The bench's settings are by default those that the folder was tuned with.

    Returns:
        What was measured: whether it `passed`, the `speedup` and its `interval`, and any sizes
        that are `failing`.

    Raises:
        InputError: The folder is stale, which means that the install is not the one that it was
            made from; or an input is not valid; or the benchmark program is broken.

    For example::

        assert ms.check_tuned("tuned").passed
    """
    folder = Path(folder)
    library = library_in(folder)
    options = own_options(library) | {x: y for x, y in options.items() if y is not None}
    types, asked = read_request(own_workload(folder) if workload is None else workload, options)
    if asked.workspace is None:
        known = (x for x in (workspace_made_for(library), asked.callers_workspace) if x is not None)
        asked = replace(asked, workspace=min(known, default=None))
    types = [calls for calls in types if calls.counted]
    backend, say = choose_backend(asked), progress or (lambda _: None)

    start, file, pace = time.monotonic(), TimingsFile(), Pace()
    deployed = backend.load(library)
    backend.start(file.on_device)
    campaigns, skipped = start_campaigns(named_by(backend, types), backend, file, asked, pace)
    campaigns = [replace(campaign, covered=list(campaign.calls.by_size)) for campaign in campaigns]
    rows = [row for campaign in campaigns for row in rows_of(campaign, deployed)]
    say(f"timing {len(rows):,} sizes through both libraries")
    watch = Stopwatch(campaigns, pace, say)
    rows = watch.measure(rows)
    unproven = watch.unproven(rows)
    return TunedWorkload(
        folder,
        file.device or Device(),
        asked.space,
        backend.rival,
        with_untimed([_result_of(campaign, rows, unproven) for campaign in campaigns], skipped),
        backend.settings,
        backend.notes,
        time.monotonic() - start,
        asked.subject,
        job="check",
    )
