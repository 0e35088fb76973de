"""What `mlp-select tune` is asked to do, and what it makes of that before it times anything."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlp_select.data.notes import warn_about
from mlp_select.errors import InputError, option, quote, within
from mlp_select.gemm.device import Device
from mlp_select.gemm.problem import Problem, listing
from mlp_select.gemm.sizes import DIMENSIONS
from mlp_select.gemm.workspace import LEAST_WORKSPACE
from mlp_select.tensile.stock import Lookup, StockLibrary, find_library, open_library
from mlp_select.tensile.stock.call import parse_problem
from mlp_select.tensile.stock.catalogue import completed
from mlp_select.tensile.stock.folder import NoSuchProblem
from mlp_select.training.config import Config
from mlp_select.tuning.backends.command import read_kernels, split_command
from mlp_select.tuning.backends.hipblaslt.bench import find_bench
from mlp_select.tuning.candidates import Calls, by_problem, candidates_for
from mlp_select.workloads.workload import read_workload

# Of the budget. The rest is for the stock picks at the start, and the check at the end.
SEARCH_AND_CONFIRM_SHARE = 0.8
_LEAST_SEARCH_AND_CONFIRM_SHARE = 0.4
_SECONDS_FOR_A_SIZE, _LEAST_SIZES = 6, 100  # of the budget, for each size that is checked
_SMALL_SHARE = 0.01  # of the workload's time; such a problem type is tuned only
_LEAST_SECONDS = 60  # if its part of the budget comes to this much
_UNITS = {"h": 3600, "m": 60, "s": 1, "": 1}
_DURATION = r"(\d{1,9}(?:\.\d+)?) *(h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?|$) *"


def as_seconds(name: str, text: str) -> float:
    """A duration with its units. A bare number is seconds.

    >>> as_seconds("budget", "1h 30min"), as_seconds("budget", "45")
    (5400.0, 45.0)
    """
    typed = text.strip().lower()
    seconds = sum(float(x) * _UNITS[unit[:1]] for x, unit in re.findall(_DURATION, typed))
    if not seconds or re.sub(_DURATION, "", typed):
        raise InputError(f"{option(name)} must be a time such as 90s or 30m, found {quote(text)}")
    return seconds


@dataclass(frozen=True)
class TuneOptions:
    """docs/tuning.md explains each, under the flag of the same name."""

    budget: float = 1800  # seconds
    max_timings: int | None = None
    timeout: float | None = None  # seconds
    bench: Path | None = None
    library: Path | None = None
    workspace: int = LEAST_WORKSPACE  # bytes
    command: str | None = None
    kernels: Path | None = None
    problem_type: str | None = None
    gpu: str | None = None
    vary: str | None = None
    restart: bool = False
    config: Config = field(default_factory=Config)

    def __post_init__(self) -> None:
        if (self.command is None) != (self.kernels is None):
            raise InputError(f"{option('command')} and {option('kernels')} go together")
        if self.command is not None and (self.bench or self.library):
            raise InputError(
                f"{option('command')} times your own kernels, so it takes neither "
                f"{option('bench')} nor {option('library')}"
            )
        if self.vary is not None:
            names = {name.lower(): name for name in DIMENSIONS}
            if self.vary.lower() not in names:
                raise InputError(
                    f"{option('vary')} must be M, N, batch or K, found {quote(self.vary)}"
                )
            object.__setattr__(self, "vary", names[self.vary.lower()])

    def install(self) -> StockLibrary:
        """The stock library, also where the variable names a tuned copy from an earlier run."""
        return (find_library() if self.library is None else open_library(self.library)).source


def read_calls(workload: Path, options: TuneOptions) -> list[Calls]:
    """The workload's problem types. A list of sizes gets the one that the options name."""
    read = read_workload(workload, problem_type=options.problem_type)
    warn_about(read.notes)
    if not (types := by_problem(read)):
        raise InputError(f"{workload}: every call count is 0")
    if options.command is not None and len(types) > 1:
        raise InputError(
            f"{workload} has several problem types, and {option('command')} times one. Choose "
            f"with one of:\n{listing(x.problem for x in types)}"
        )
    if options.command is None and options.problem_type and types[0].problem == Problem():
        named = replace(parse_problem(options.problem_type, None), device=Device())
        return [types[0]._replace(problem=named)]
    return types


def heaviest(types: Sequence[Calls], budget: float) -> list[Calls]:
    """With no more sizes than can be timed before and after. Each type keeps at least one."""
    most = max(int(budget / _SECONDS_FOR_A_SIZE), _LEAST_SIZES)
    seconds = np.concatenate([x.seconds for x in types])
    kept = np.argsort(np.argsort(-seconds, kind="stable")) < most
    masks = np.split(kept, np.cumsum([len(x.sizes) for x in types[:-1]], dtype=int))
    return [x.take(np.arange(max(mask.sum(), 1))) for x, mask in zip(types, masks, strict=True)]


def budget_shares(seconds: Sequence[float], budget: float) -> np.ndarray:
    """Each problem type's part, by the root of its time, as a light one also needs a start."""
    shares = np.sqrt(seconds) / np.sqrt(seconds).sum()
    is_small = np.array(seconds) < min(_SMALL_SHARE * sum(seconds), max(seconds))
    shares[is_small & (shares * budget < _LEAST_SECONDS)] = 0
    return shares / shares.sum()


def search_and_confirm_seconds(budget: float, overhead: float) -> float:
    """Less than the usual share if the stock picks and the check, the `overhead`, need more.

    >>> [search_and_confirm_seconds(100, x) for x in (5, 30, 200)]
    [80.0, 70.0, 40.0]
    """
    share = min(1 - overhead / budget, SEARCH_AND_CONFIRM_SHARE)
    return budget * max(share, _LEAST_SEARCH_AND_CONFIRM_SHARE)


def lookup_for(
    problem: Problem, device: Device, install: StockLibrary, options: TuneOptions
) -> tuple[Problem, Lookup]:
    """The problem type in full, on the device, and the library as its calls meet it."""
    stated = parse_problem(None, options.gpu).device
    if stated.architecture and device.architecture not in ("", stated.architecture):
        raise InputError(f"{option('gpu')} is {stated.label}, but this GPU is {device.label}")
    problem = completed(replace(problem, device=device | stated), install)
    problem = replace(problem, epilogue=problem.epilogue or "plain")
    lookup = install.lookup(problem, workspace=options.workspace)
    if not lookup.kernels:
        raise NoSuchProblem(f"{install.root} has no kernels for the {problem}")
    return problem, lookup


def plan(workload: Path, options: TuneOptions) -> dict[str, Any]:
    """What a run would do, as plain data. It starts no program, and writes nothing."""
    types = heaviest(read_calls(workload, options), options.budget)
    seconds = [float(x.seconds.sum()) for x in types]
    shares = budget_shares(seconds, options.budget)
    program, install, missing = None, None, []
    try:
        command = options.command
        program = str(find_bench(options.bench)) if command is None else split_command(command)[0]
    except InputError as error:
        missing.append(str(error))
    try:
        install = options.install() if options.command is None else None
    except InputError as error:
        if options.library is not None:
            raise
        missing.append(str(error))

    problems = []
    for calls, own, share in zip(types, seconds, shares.tolist(), strict=True):
        problem, kernels, reason = calls.problem, None, None
        if options.kernels is not None:
            kernels = len(read_kernels(options.kernels))
        elif install is not None:
            try:
                with within(problem.type_label):
                    problem, lookup = lookup_for(problem, Device(), install, options)
                kernels = len(lookup.kernels)
            except InputError as error:
                reason = str(error)
        candidates = candidates_for(calls, options.vary, options.config.seed)
        problems.append(
            {
                "problem_type": problem.type_label,
                "sizes": len(calls.sizes),
                "calls": int(calls.counts.sum()),
                "guessed_share": own / sum(seconds),
                "varies": candidates.dimension,
                "sizes_around": len(candidates.sizes) - len(calls.sizes),
                "unseen_sizes": len(candidates.unseen),
                "kernels": kernels,
                "seconds": share * SEARCH_AND_CONFIRM_SHARE * options.budget,
                "reason": reason,
            }
        )
    return {
        "program": program,
        "library": install and str(install.root),
        "budget": options.budget,
        "missing": missing,
        "problems": problems,
    }
