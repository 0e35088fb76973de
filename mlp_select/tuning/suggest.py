"""Suggest what to benchmark next, for those who take the timings themselves."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from mlp_select.data.benchmarks import UNTRIED, Benchmarks
from mlp_select.data.formats.calls import read_named_calls
from mlp_select.data.long_table import LongTable, pivot
from mlp_select.data.notes import warn_about
from mlp_select.data.read import read_for
from mlp_select.data.sources import Data, ReadOptions
from mlp_select.data.timings import Pair
from mlp_select.errors import InputError, first_few, option
from mlp_select.files.text import PathLike
from mlp_select.model.selector import Selector
from mlp_select.problems import sampling
from mlp_select.problems.constraints import Constraints, as_constraints, check_names
from mlp_select.problems.kernel import Kernel, match
from mlp_select.problems.kernel_list import KernelList, as_kernels
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import find_rows
from mlp_select.problems.space import GEMM, Space
from mlp_select.storage.loading import load
from mlp_select.tuning.backends.command import read_kernels
from mlp_select.tuning.campaign import as_size
from mlp_select.tuning.candidates import Candidates, by_problem, candidates_for
from mlp_select.tuning.policy import MOST_IN_A_TABLE, Batch, worth_listing
from mlp_select.tuning.search import (
    MOST_CANDIDATES,
    covering,
    most_wanted,
    plan_round,
    size_order,
    tuner_for,
)
from mlp_select.workloads.workload import Workload, read_workload

log = logging.getLogger(__name__)

# These were set by judgement.
_FEW_MEASURED = 5  # With this many sizes, all that are invented lie around them and not among them.
_OCTAVES_AROUND = 2


def _points(sizes: np.ndarray, space: Space, selector: Selector | None) -> np.ndarray:
    """Return sizes as points. Those that get different kernels lie three octaves further apart."""
    if selector is None or not len(sizes):
        return space.aligned_points(sizes)
    likely_picks = softmax(np.asarray(selector.logits(sizes)) / 2, axis=1)
    return np.hstack([space.aligned_points(sizes), 2 * likely_picks])


def _invented(measured: np.ndarray, space: Space, rng: np.random.Generator) -> np.ndarray:
    """Return sizes among the measured ones and, since a few of those span little, around them."""
    sizes = sampling.near(measured, np.ones(len(measured)), 2 * MOST_CANDIDATES, rng, space)
    is_moved = rng.random((len(sizes), 1)) < _FEW_MEASURED / len(measured)
    return np.where(is_moved, sampling.moved(sizes, _OCTAVES_AROUND, rng, space), sizes)


def _for_workload(workload: Workload, seed: int) -> Candidates:
    """Return what `tune` would choose among, for the problem type that takes the most time."""
    if not (types := by_problem(workload)):
        raise InputError("the workload has no calls")
    if len(types) > 1:
        log.warning(
            "this is for '%s', which takes the most time; %s chooses among the others: %s",
            types[0].problem.type_label,
            option("problem_type"),
            first_few(f"'{x.problem.type_label}'" for x in types[1:]),
        )
    return candidates_for(types[0], seed=seed)


def suggest(
    selector: Selector | Benchmarks | Workload | Space | None,
    count: int = 20,
    *,
    candidates: Any = None,
    calls: ArrayLike | None = None,
    seed: int = 0,
) -> np.ndarray:
    """Return the unmeasured problems that are most worth benchmarking, as `tune` chooses them.

    Each is the problem that brings the most candidates closer to a measurement.

    Args:
        selector: A selector or a table, which says what has been measured. Before there is one,
            give `candidates` with None for GEMMs or with their `Space`. Or give a `Workload`, to
            get its heaviest sizes and then the same sizes with other token counts.
        count: The most problems to return.
        candidates: The problems to choose among, in any form that `Space.encode` takes. By default
            they are invented near the measured ones.
        calls: How much each candidate matters.
        seed: The seed of the random choices.

    Returns:
        An array `[count, dimensions]`, the most useful first. For a GEMM a row is (M, N, batch, K).
        In another space it is encoded, and `space.decode` gives its values.

    Raises:
        InputError: There is nothing to start from, or a candidate does not fit the space.

    >>> import mlp_select as ms
    >>> sizes = [[64, 64, 1, 64], [80, 64, 1, 64], [96, 64, 1, 64], [4096, 64, 1, 64]]
    >>> ms.suggest(None, 2, candidates=sizes, calls=[1, 50, 1, 1])[:, 0].tolist()
    [80, 4096]
    """
    if count < 1:
        raise InputError(f"the count must be at least 1, found {count}")
    if isinstance(selector, Workload) and candidates is None:
        wanted = _for_workload(selector, seed)
        return wanted.sizes[size_order(wanted, np.zeros(len(wanted.sizes), bool))[:count]]
    space = selector if isinstance(selector, Space) else getattr(selector, "space", GEMM)
    measured = failed = np.zeros((0, len(space.names)), np.int64)
    picker = None
    if isinstance(selector, Benchmarks):
        measured, failed = selector.sizes[selector.best > 0], selector.failed_sizes
    elif isinstance(selector, Selector) and len(selector.provenance.sizes):
        measured, failed = selector.provenance.sizes, selector.provenance.failed_sizes
        picker = selector
    if candidates is None and not len(measured):
        raise InputError("there are no measured sizes to start from; name a workload's sizes")
    rng = np.random.default_rng(seed)
    given = _invented(measured, space, rng) if candidates is None else candidates
    sizes, demand = most_wanted(given, calls, rng, np.concatenate([measured, failed]), space)
    points, known = (_points(x, space, picker) for x in (sizes, measured))
    return sizes[covering(points, demand, known, count)]


def _calls_in(file: PathLike, problem_type: str | None, problem: Problem) -> Workload:
    """Read a workload, and return its calls that may be of this problem type."""
    workload = read_workload(file, problem_type=problem_type)
    warn_about(workload.notes)
    fits = workload.fits(problem)
    if not fits.any():
        raise InputError(f"{file}: no call is of the selector's {problem}")
    if not fits.all():
        log.warning("%s: %d sizes are of another problem type, so left out", file, (~fits).sum())
    return workload.take(fits)


def _table_of_all(
    wanted: Candidates, timed: Benchmarks | None, kernels: Sequence[Kernel], space: Space
) -> Benchmarks:
    """Return a table of the wanted and the timed sizes, by the timed kernels and `kernels`."""
    tables = [x.in_space(space) for x in (timed, timed and timed.failed) if x is not None]
    is_new = match(kernels, [kernel for x in tables for kernel in x.solutions]) < 0
    others = tuple(kernel for kernel, new in zip(kernels, is_new, strict=True) if new)
    untried = np.full((len(wanted.sizes), len(others)), UNTRIED)
    empty = LongTable.dense(Problem(), wanted.sizes, others, untried, space=space)
    problem = timed.problem if timed else Problem()
    table = pivot([empty, *map(LongTable.of, tables)], problem, "timings")
    demand = np.append(wanted.demand, wanted.demand.min())[find_rows(table.sizes, wanted.sizes)]
    return replace(table, calls=demand)


def suggest_pairs(
    count: int,
    *,
    timed: Benchmarks | None,
    kernels: Sequence[Kernel],
    workload: Workload | tuple[np.ndarray, np.ndarray] | None,
    constraints: Sequence[str] = (),
    space: Space = GEMM,
    seed: int = 0,
) -> list[Pair]:
    """Return one round of `tune`: up to `count` untried pairs, of `kernels` and those in `timed`.

    The sizes are those of a `workload`, which may also be problems encoded for `space` and their
    calls. Without one, they are invented near the timed ones.
    """
    rng = np.random.default_rng(seed)
    if isinstance(workload, Workload):
        wanted = _for_workload(workload, seed)
    elif workload is not None:
        wanted = Candidates(*most_wanted(*workload, rng, space=space))
    elif timed is not None:
        invented = _invented(timed.in_space(space).sizes, space, rng)
        wanted = Candidates(*most_wanted(invented, None, rng, space=space))
    else:
        raise InputError(f"there are no sizes to start from; name a {option('workload')}")
    if timed is None and not kernels:
        raise InputError(f"pairs need kernels: give {option('kernels')} or {option('data')}")
    if len(kernels) > MOST_IN_A_TABLE:
        known = replace(_table_of_all(wanted, timed, (), space), constraints=tuple(constraints))
        drawing = np.random.default_rng([seed, int(np.isfinite(known.speed).sum())])
        kernels = worth_listing(as_kernels(kernels), known, None, drawing)
    table = replace(_table_of_all(wanted, timed, kernels, space), constraints=tuple(constraints))
    check_names(table.constraints, space, KernelList(table.solutions))
    assert table.calls is not None
    tried = ~np.isnan(table.speed).all(axis=1)
    order = size_order(Candidates(table.sizes, table.calls, wanted.called), tried, space)
    total = count + int(np.isfinite(table.speed).sum())
    new, each = plan_round(order, len(table.solutions), count, total, first=not tried.any())
    batch = Batch(count, new, each, np.isnan(table.speed), wanted.called)
    cells = tuner_for(table, table.solutions, None, seed).ask_batch(table, batch, rng)
    return [Pair(as_size(table.sizes[row]), table.solutions[column]) for row, column in cells]


def _selector_or_workload(path: Path, problem_type: str | None, gpu: str | None) -> Selector | None:
    """Load a selector, or return None for a workload. For anything else, fail as `load` does."""
    try:
        return load(path, problem_type=problem_type, gpu=gpu)
    except InputError as error:
        try:
            read_workload(path)
        except InputError:
            raise error from None
    return None


class Suggestions(NamedTuple):
    """What to benchmark next: problems that are encoded for `space`, or else pairs."""

    space: Space
    sizes: np.ndarray | None = None
    pairs: Sequence[Pair] = ()


def suggest_from_files(
    start: Path | None,
    count: int,
    *,
    workload: Path | None = None,
    kernels: Path | None = None,
    constraints: Constraints = (),
    data: Data | None = None,
    dims: str | None = None,
    problem_type: str | None = None,
    gpu: str | None = None,
) -> Suggestions:
    """Do what `mlp-select suggest` does. `start` is a selector or, before there is one, a workload.

    With `kernels` or the timings so far in `data`, it suggests pairs that meet the constraints.
    """
    selector = None
    if start is not None and not (dims and start.is_file()):
        selector = _selector_or_workload(start, problem_type, gpu)
    if selector is None:
        workload = workload or start
    named = selector.space if selector else dims
    timed = read_for(None, data, dims=named, problem_type=problem_type, gpu=gpu) if data else None
    known = timed or selector
    space = known.space if known else GEMM

    calls, listed = None, None  # A GEMM workload, and any other as encoded problems with counts.
    if workload and (names := ReadOptions(dims=named).dimensions if space.is_gemm else space.names):
        own, rows, counts = read_named_calls(workload, names)
        space = space | own if known else own
        listed = space.recode(rows, own), counts
    elif workload:
        problem = selector.problem if selector else timed.problem if timed else Problem()
        calls = _calls_in(workload, problem_type, problem)
        listed = (calls.sizes, calls.calls) if selector else None

    if kernels or data:
        listed_kernels = read_kernels(kernels) if kernels else ()
        stored = (text for x in (timed, selector) for text in getattr(x, "constraints", ()))
        constraints = as_constraints([*stored, *as_constraints(constraints)])
        pairs = suggest_pairs(
            count,
            timed=timed,
            kernels=listed_kernels,
            constraints=constraints,
            workload=calls or listed,
            space=space,
        )
        return Suggestions(space, pairs=pairs)
    candidates, weights = listed or (None, None)
    if selector and candidates is not None:  # This names a category that the selector lacks.
        candidates, space = selector.space.recode(candidates, space), selector.space
    sizes = suggest(selector or calls or space, count, candidates=candidates, calls=weights)
    return Suggestions(space, sizes)
