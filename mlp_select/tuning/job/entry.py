"""`tune_workload` and `check_tuned`: read the user's files, and run the jobs of `tuning/job/`."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.formats.calls import read_named_calls
from mlp_select.data.notes import warn_about
from mlp_select.errors import InputError, option, within
from mlp_select.files.text import PathLike
from mlp_select.problems.problem_type import Problem, choose
from mlp_select.problems.space import Space
from mlp_select.problems.workspace import PYTORCH_WORKSPACE
from mlp_select.rocm.stock.folder import read_manifest
from mlp_select.training.priors import read_priors
from mlp_select.tuning.backends.choose import choose_backend
from mlp_select.tuning.candidates import CalledSize, Calls, by_problem
from mlp_select.tuning.job.budget import operands
from mlp_select.tuning.job.folder import LIBRARY
from mlp_select.tuning.job.options import TuneOptions
from mlp_select.tuning.job.plan import plan
from mlp_select.tuning.job.recheck import library_in, own_options, own_workload, recheck
from mlp_select.tuning.job.result import TunedWorkload
from mlp_select.tuning.job.workload import OnStep, run_job
from mlp_select.workloads.workload import Sources, read_workload, workload_name

_READING = ("tp", "tokens", "decode_weight")


def _read_named(sources: Sources, dims: str | Sequence[str]) -> tuple[Calls, Space]:
    """Read tables of problems with named dimensions. Until one is timed, all count as equal."""
    listed: Sequence[Any] = sources if isinstance(sources, list | tuple) else [sources]
    tables = [read_named_calls(Path(x) if isinstance(x, str) else x, dims) for x in listed]
    space = reduce(operator.or_, (own for own, _, _ in tables))
    sizes = [
        (tuple(row), CalledSize(count, seconds=1))
        for own, rows, counts in tables
        for row, count in zip(space.recode(rows, own).tolist(), counts.tolist(), strict=True)
        if count
    ]
    if not sizes:
        raise InputError(f"{workload_name(sources)}: every call count is 0")
    return Calls.of(Problem(), sizes), space


def _read(sources: Sources, given: dict[str, Any]) -> tuple[list[Calls], TuneOptions]:
    """Return the workload's problem types, and the options that are not about reading it."""
    reading = {name: given.pop(name, None) for name in _READING}
    if (dims := given.pop("dims", None)) is not None:
        if unused := [name for name, value in reading.items() if value is not None]:
            raise InputError(
                f"{option(unused[0])} is for GEMMs, so it does not go with {option('dims')}"
            )
        calls, space = _read_named(sources, dims)
        return [calls], TuneOptions.of(**given, space=space)
    options = TuneOptions.of(**given)
    whole = read_workload(sources, **reading)
    warn_about(whole.notes)
    problems = set(whole.problems)
    if problems != {Problem()}:  # For a list of sizes, the option names the type and chooses none.
        with within(workload_name(sources)):
            problems = set(choose(problems, options.problem_type, None))
    if not (types := by_problem(whole.take(x in problems for x in whole.problems))):
        raise InputError(f"{workload_name(sources)}: every call count is 0")
    # The types that were not chosen will meet the new library too, so they must not get slower.
    others = by_problem(whole.take(x not in problems for x in whole.problems), is_counted=False)
    shared = {operands(calls.problem) for calls in types}
    met = whole.take(operands(x) in shared for x in whole.problems)
    options = replace(options, callers_workspace=met.least_workspace(PYTORCH_WORKSPACE))
    return [*types, *(calls for calls in others if operands(calls.problem) in shared)], options


def _made_for(library: Path) -> int | None:
    """Return the workspace that a deployed library was made for, or None if there is none."""
    manifest = read_manifest(library)
    return manifest and manifest.details.get("workspace")


def _serving_earlier_callers(options: TuneOptions, output: Path) -> TuneOptions:
    """Keep to the workspace of the workloads that a folder serves already, if that is less."""
    earlier = None if options.restart else _made_for(output / LIBRARY)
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
    types, checked = _read(workload, options)
    checked = _serving_earlier_callers(checked, Path(output))
    priors = [] if prior is None else read_priors(prior, checked.space)
    on_step = progress or (lambda text, left: None)
    return run_job(types, Path(output), choose_backend(checked), checked, priors, on_step)


def plan_tuning(
    workload: Sources, *, prior: PathLike | None = None, **options: Any
) -> dict[str, Any]:
    """Return what `tune_workload` would do, as plain data. It starts no program."""
    types, checked = _read(workload, options)
    if prior is not None:
        read_priors(prior, checked.space)  # A dry run reports a prior that cannot be read.
    return plan(types, choose_backend(checked), checked)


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
    types, checked = _read(own_workload(folder) if workload is None else workload, options)
    if checked.workspace is None:
        known = (x for x in (_made_for(library), checked.callers_workspace) if x is not None)
        checked = replace(checked, workspace=min(known, default=None))
    types = [calls for calls in types if calls.counted]
    return recheck(types, folder, choose_backend(checked), checked, progress or (lambda _: None))
