"""What `select` says: the picks of a network or of a stock library as plain data, with reasons."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlp_select.data.formats.calls import parse_size
from mlp_select.errors import InputError, option, quote
from mlp_select.model.pick import NONE
from mlp_select.model.selector import Selector, logit_positions
from mlp_select.problems.predicates import can_run, passes
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import DIMENSIONS, as_int32, as_sizes, clamp, label
from mlp_select.problems.space import GEMM, Space
from mlp_select.problems.workspace import BENCH_WORKSPACE, as_bytes
from mlp_select.rocm.stock.conditions import parse_problem
from mlp_select.rocm.stock.folder import NoSuchProblem, open_library
from mlp_select.storage.folder import is_selector_folder, load_folder
from mlp_select.storage.library import CANNOT_EVALUATE, Library, installed, warn_if_stale

log = logging.getLogger(__name__)


class Request(NamedTuple):
    """GEMM sizes, each with its problem type as far as its file tells."""

    sizes: np.ndarray
    problems: Sequence[Problem]
    workspace: int | None = None  # The least that a log states.


def _is_file(argument: str) -> bool:
    return os.path.exists(argument)  # noqa: PTH110 (Path.exists raises on a name that is too long)


def _request(argument: str, problem: Problem, problem_type: str | None) -> Request:
    if not _is_file(argument):
        try:
            return Request(as_sizes([parse_size(argument)]), [Problem()])
        except InputError as error:
            raise InputError(f"{argument}: neither a file nor a size: {error}") from None
    # The readers of files take longer to import than a pick takes.
    from mlp_select.data.notes import warn_about
    from mlp_select.workloads.workload import read_rows

    workload = read_rows(argument, problem_type=problem_type)
    warn_about(workload.notes)
    if others := int((~workload.fits(problem)).sum()):
        log.warning(
            "%s: %d sizes are not of the selector's %s; see %s",
            argument,
            others,
            problem,
            option("problem_type"),
        )
    return Request(workload.sizes, workload.problems, workload.least_workspace())


def read_sizes(arguments: Sequence[str], problem: Problem, problem_type: str | None) -> Request:
    """Return the GEMM sizes that the arguments spell out, or that the files they name hold."""
    if all(re.fullmatch(r"(\w+=)?\d+,?", argument) for argument in arguments):
        arguments = [" ".join(arguments)]  # This is one size, typed with spaces.
    parts = [_request(argument, problem, problem_type) for argument in arguments]
    problems = [own for part in parts for own in part.problems]
    workspace = min((x.workspace for x in parts if x.workspace is not None), default=None)
    return Request(np.concatenate([part.sizes for part in parts]), problems, workspace)


def _typed_values(text: str, space: Space) -> dict[str, str] | list[str]:
    """Split `a=1,b=x` into values by name, or `1,x` into values in the order of the dimensions."""
    if "=" not in text:
        return text.split(",")
    # A category may hold a comma or a space, so only one that a name follows separates.
    names = "|".join(map(re.escape, space.names))
    pairs = re.split(rf"[,;]\s*(?=[^,;=]+=)|\s+(?=(?i:{names})\s*=)", text.strip(" ,;"))
    values: dict[str, str] = {}
    for name, _, value in (pair.partition("=") for pair in pairs):
        if (name := name.strip()) in values:
            raise InputError(f"the dimension {quote(name)} is given twice")
        values[name] = value.strip(" ,;")
    return values


def _named_problems(argument: str, space: Space) -> np.ndarray:
    if _is_file(argument):
        from mlp_select.data.formats.calls import read_problems

        return read_problems(Path(argument), space)
    try:
        return np.array([space.row(_typed_values(argument, space))], np.int64)
    except InputError as error:
        cause = "" if "=" in argument else "neither a file nor a problem such as name=value: "
        raise InputError(f"{argument}: {cause}{error}") from None


def read_named_problems(arguments: Sequence[str], space: Space) -> np.ndarray:
    """Return the encoded problems that the arguments spell out, or that their files hold."""
    if len(space.names) > 1 and all(x.count("=") == 1 and not _is_file(x) for x in arguments):
        arguments = [",".join(x.strip(" ,;") for x in arguments)]  # One problem, typed with spaces.
    return np.concatenate([_named_problems(argument, space) for argument in arguments])


PickRecord = dict[str, Any]  # One entry of `select --json`. docs/reference.md lists its keys.

_NEAREST = 3  # An explanation lists this many of the measured problems.
_ROWS_AT_ONCE = 8192  # This bounds the memory that the logits take.


def _described(space: Space, row: Sequence[int]) -> PickRecord:
    """Return the keys that say which problem a record is about."""
    if space.is_gemm:
        return {"size": row}
    return {"problem": dict(zip(space.names, space.decode(row), strict=True))}


def _measured_ranges(selector: Selector) -> list[tuple[int, str, int, int]]:
    """Return each number's position and name, and the least and most that training saw of it."""
    space, measured = selector.space, selector.provenance.sizes
    names = DIMENSIONS if space.is_gemm else space.names
    return [
        (i, names[i], int(measured[:, i].min()), int(measured[:, i].max()))
        for i, dimension in enumerate(space.dimensions)
        if len(measured) and not dimension.categories
    ]


def _nearest(selector: Selector, row: Sequence[int]) -> list[PickRecord]:
    """Return the nearest measured problems. Those that differ in fewer categories come first."""
    space, measured = selector.space, selector.provenance.sizes
    is_category = np.array([bool(dimension.categories) for dimension in space.dimensions])
    here, there = (np.log2(np.maximum(x, 0.5)) for x in (row, measured))  # 0 is an octave below 1.
    octaves = np.linalg.norm((there - here)[:, ~is_category], axis=1)
    nearest = np.lexsort([octaves, (measured != row)[:, is_category].sum(axis=1)])[:_NEAREST]
    return [
        {**_described(space, measured[i].tolist()), "octaves": float(octaves[i])} for i in nearest
    ]


def _runtime_surprises(selector: Selector, size: np.ndarray, logits: np.ndarray) -> Iterator[str]:
    """Yield the reasons why Tensile's runtime may pick otherwise than a user expects."""
    if (seen := clamp(size[None])[0]).tolist() != size.tolist():
        ranged = selector.ranges and selector.ranges.box_of(as_int32(size).tolist()) is not None
        rest = ", and which range the size is in" if ranged else ""
        yield f"past Tensile's clamp: the network sees {label(seen)}{rest}"
    if not passes(selector.solutions[logits.argmax()].rule, as_int32(size).tolist()):
        yield "the top score's kernel rejects this size, so the runtime falls back"


def _explain(
    record: PickRecord, selector: Selector, row: Sequence[int], ranked: Sequence[int]
) -> None:
    """Add the scores of the ranked kernels, and the nearest measured problems, to a record."""
    (logits,) = selector.in_numpy.logits(row)
    record["logits"] = scores = logits[ranked].tolist()
    record["margin"] = scores[0] - scores[1] if len(ranked) > 1 else None
    record["nearest"] = _nearest(selector, row)
    if selector.space.is_gemm:
        record["warnings"] += _runtime_surprises(selector, np.array(row), logits)


def _picks_and_rankings(
    selector: Selector, problems: np.ndarray, top: int
) -> Iterator[tuple[int, list[int]]]:
    """Yield the position of each problem's pick, and those of its ranked kernels."""
    for part in np.array_split(problems, 1 + len(problems) // _ROWS_AT_ONCE):
        picks = logit_positions(selector, selector.in_numpy.pick(part))
        rankings = logit_positions(selector, selector.in_numpy.top_k(part, top))
        for pick, ranking in zip(picks.tolist(), rankings.tolist(), strict=True):
            yield pick, [position for position in ranking if position != NONE]


def network_picks(
    selector: Selector, problems: np.ndarray, top: int, explain: bool
) -> list[PickRecord]:
    """Return each problem's pick, and the best `top` kernels that can run it."""
    measured_ranges, records = _measured_ranges(selector), []
    picks = _picks_and_rankings(selector, problems, top)
    for row, (pick, ranked) in zip(problems.tolist(), picks, strict=True):
        kernel = None if pick == NONE else selector.solutions[pick]
        warnings = [
            f"{name} = {row[i]} is outside the measured range, {least} to {most}"
            for i, name, least, most in measured_ranges
            if not least <= row[i] <= most
        ]
        record = {
            **_described(selector.space, row),
            "kernel": kernel and kernel.name,
            "settings": kernel and kernel.known_settings,
            "index": kernel and selector.table[pick],
            "ranked": [selector.kernels[position] for position in ranked],
            "warnings": warnings,
        }
        if explain:
            _explain(record, selector, row, ranked)
        if kernel is None and not selector.in_numpy.valid([row]).any():
            warnings.append("no kernel meets the selector's constraints")
        elif kernel is None:
            warnings.append("no kernel accepts this size; the runtime reads out of bounds")
        elif pick not in ranked and not can_run(kernel.rule, as_int32(np.array(row)).tolist()):
            warnings.append("the pick needs more than the 128 MiB workspace limit")
        records.append(record)
    return records


def _no_pick(size: Sequence[int], status: str, reason: str) -> PickRecord:
    nothing: PickRecord = {"kernel": None, "settings": None, "index": None, "ranked": []}
    return {"size": size, **nothing, "status": status, "warnings": [reason]}


def library_pick(library: Library, size: Sequence[int]) -> PickRecord:
    """Return the library's pick for one size, or the reason why there is none."""
    index = library.lookup.pick(size)
    if index is None:
        return _no_pick(size, "unknown", CANNOT_EVALUATE)
    if index == NONE:
        return _no_pick(size, "none", "the library has no solution for this size")
    kernel = library.lookup.kernel(index)
    found = {"kernel": kernel.name, "settings": kernel.known_settings, "index": index}
    status, warnings = library.outlook(index, size)
    return {"size": size, **found, "ranked": [kernel.name], "status": status, "warnings": warnings}


def installed_picks(
    folder: Path,
    request: Request,
    problem_type: str | None,
    gpu: str | None,
    workspace: int | str | None,
) -> list[PickRecord]:
    """Look up each size under its own problem type, which the library may not have."""
    warn_if_stale(stock := open_library(folder))
    given = parse_problem(problem_type, gpu)
    limit = next(
        as_bytes(x) for x in (workspace, request.workspace, BENCH_WORKSPACE) if x is not None
    )

    @cache
    def library(problem: Problem) -> Library | NoSuchProblem:
        try:
            return installed(stock, Problem(device=given.device) | problem | given, limit)
        except NoSuchProblem as error:
            return error

    found = list(map(library, request.problems))
    if isinstance(found[0], NoSuchProblem) and not any(isinstance(x, Library) for x in found):
        raise found[0]
    return [
        library_pick(x, size) if isinstance(x, Library) else _no_pick(size, "none", str(x))
        for x, size in zip(found, request.sizes.tolist(), strict=True)
    ]


_EXPLAINED = 4  # An explanation ranks this many kernels, unless `top` says otherwise.


@dataclass(frozen=True)
class SelectOptions:
    """The flags of `select`. `workspace` is what callers give an installed library."""

    top: int | None = None
    explain: bool = False
    problem_type: str | None = None
    gpu: str | None = None
    workspace: int | str | None = None


class Selection(NamedTuple):
    """A pick for each problem that was asked for, in order."""

    picks: list[PickRecord]
    ranks: int = 0  # How many kernels were to be ranked.
    of_a_build: bool = False  # Whether `index` is a solution index of an installed library.
    space: Space = GEMM


def _problems(selector: Selector, arguments: Sequence[str], options: SelectOptions) -> np.ndarray:
    if selector.space.is_gemm:
        return read_sizes(arguments, selector.problem, options.problem_type).sizes
    return read_named_problems(arguments, selector.space)


def _of_selector(selector: Selector, arguments: Sequence[str], options: SelectOptions) -> Selection:
    ranks = max(options.top or _EXPLAINED, 2) if options.explain else options.top or 0
    problems = _problems(selector, arguments, options)
    picks = network_picks(selector, problems, ranks or 1, options.explain)
    return Selection(picks, min(ranks, len(selector.kernels)), space=selector.space)


def _refuse_workspace(options: SelectOptions) -> None:
    if options.workspace is not None:
        raise InputError(f"{option('workspace')} is only for an installed library")


def _warn_of_ranks(options: SelectOptions) -> None:
    if options.explain or (options.top or 1) > 1:
        log.warning(
            "a library's tables have no runners-up and no scores, so only its pick is shown"
        )


def select(path: Path, arguments: Sequence[str], options: SelectOptions) -> Selection:
    """Pick with whatever `path` holds. `arguments` are typed problems, or files of them."""
    if is_selector_folder(path):
        _refuse_workspace(options)
        return _of_selector(load_folder(path, parameters=False), arguments, options)
    # The usual case above is over sooner than these are imported.
    from mlp_select.rocm.stock.folder import is_library_folder
    from mlp_select.storage.library import Library
    from mlp_select.storage.loading import load_for

    if is_library_folder(path):
        _warn_of_ranks(options)
        request = read_sizes(arguments, Problem(), options.problem_type)
        picks = installed_picks(path, request, options.problem_type, options.gpu, options.workspace)
        return Selection(picks, of_a_build=True)
    picker = load_for(path, None, problem_type=options.problem_type, gpu=options.gpu)
    _refuse_workspace(options)
    if not isinstance(picker, Library):
        return _of_selector(picker, arguments, options)
    _warn_of_ranks(options)
    sizes = read_sizes(arguments, picker.problem, options.problem_type).sizes
    return Selection([library_pick(picker, size) for size in sizes.tolist()])
