"""What `tune` or `check` is asked to do: the options, and the workload as problem types."""

import math
import numbers
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from mlp_select.data.formats.calls import read_named_calls
from mlp_select.data.notes import warn_about
from mlp_select.errors import InputError, option, quote, within
from mlp_select.problems.constraints import as_constraints
from mlp_select.problems.problem_type import Problem, choose
from mlp_select.problems.sizes import DIMENSIONS
from mlp_select.problems.space import Space
from mlp_select.problems.workspace import PYTORCH_WORKSPACE, as_bytes
from mlp_select.rocm.stock.folder import read_manifest
from mlp_select.training.config import Config, load_config
from mlp_select.tuning.backends.backend import Backend
from mlp_select.tuning.backends.command import CommandBackend
from mlp_select.tuning.backends.hipblaslt.backend import HipblasltBackend
from mlp_select.tuning.backends.options import BackendOptions
from mlp_select.tuning.candidates import CalledSize, Calls, by_problem
from mlp_select.tuning.job.budget import operands
from mlp_select.tuning.tuner import check_count
from mlp_select.workloads.workload import Sources, read_workload, workload_name, workload_title

_UNITS = {"h": 3600, "m": 60, "s": 1, "": 1}
_DURATION = r"(\d{1,9}(?:\.\d+)?) *(h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?|$) *"


def as_seconds(name: str, duration: str | float) -> float:
    """Return the seconds of a duration with units. A bare number is seconds.

    >>> as_seconds("budget", "1h 30min"), as_seconds("budget", "45")
    (5400.0, 45.0)
    """
    if isinstance(duration, numbers.Real) and 0 < duration < math.inf:
        return float(duration)
    typed = str(duration).strip().lower()
    seconds = sum(float(x) * _UNITS[unit[:1]] for x, unit in re.findall(_DURATION, typed))
    if not seconds or re.sub(_DURATION, "", typed):
        raise InputError(
            f"{option(name)} must be a time such as 90s or 30m, found {quote(duration)}"
        )
    return seconds


def _dimension(name: str) -> str:
    names = {x.lower(): x for x in DIMENSIONS}
    if name.lower() not in names:
        raise InputError(f"{option('vary')} must be M, N, batch or K, found {quote(name)}")
    return names[name.lower()]


class Subject(NamedTuple):
    """What a report says that a run was for."""

    workload: str = ""
    tp: int | None = None
    caveat: str | None = None  # This says that the workload is a small part of the program's work.


@dataclass(frozen=True)
class TuneOptions(BackendOptions):
    """What `tune` is asked to do. docs/tuning.md explains each field, under its flag."""

    budget: float = 1800  # This is in seconds.
    max_timings: int | None = None
    vary: str | None = None
    restart: bool = False
    config: Config = field(default_factory=Config)
    subject: Subject = field(default_factory=Subject)  # This is worked out, and has no flag.

    @classmethod
    def of(cls, **given: Any) -> "TuneOptions":
        """Return the options from values as a user types them. None stands for the default."""
        values = {name: value for name, value in given.items() if value is not None}
        parsers: dict[str, Any] = {
            "budget": lambda x: as_seconds("budget", x),
            "timeout": lambda x: as_seconds("timeout", x),
            "workspace": as_bytes,
            "vary": _dimension,
            "constraints": as_constraints,
            "config": lambda x: x if isinstance(x, Config) else load_config(x),
            **dict.fromkeys(("bench", "library", "kernels"), Path),
        }
        check_count("max_timings", values.get("max_timings", 1))
        return cls(**{x: parsers[x](y) if x in parsers else y for x, y in values.items()})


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


def read_request(sources: Sources, given: dict[str, Any]) -> tuple[list[Calls], TuneOptions]:
    """Return the workload's problem types, and the options that are not about reading it."""
    reading = {name: given.pop(name, None) for name in _READING}
    if (dims := given.pop("dims", None)) is not None:
        if unused := [name for name, value in reading.items() if value is not None]:
            raise InputError(
                f"{option(unused[0])} is for GEMMs, so it does not go with {option('dims')}"
            )
        calls, space = _read_named(sources, dims)
        return [calls], TuneOptions.of(
            **given, space=space, subject=Subject(workload_name(sources))
        )
    options = TuneOptions.of(**given)
    whole = read_workload(sources, **reading)
    caveats = [x for x in whole.notes if x.kind in ("mostly_elsewhere", "replayed_graphs")]
    warn_about([*caveats, *(x for x in whole.notes if x not in caveats)])
    caveat = caveats[0].text if caveats else None
    options = replace(options, subject=Subject(workload_title(sources), reading["tp"], caveat))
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


def workspace_made_for(library: Path) -> int | None:
    """Return the workspace that a deployed library was made for, or None if there is none."""
    manifest = read_manifest(library)
    return manifest and manifest.details.get("workspace")


def choose_backend(options: BackendOptions) -> Backend:
    """Return the backend that `options` ask for. This starts no program."""
    return HipblasltBackend(options) if options.command is None else CommandBackend(options)
