"""Merging what several files say about one problem type into one table.

Files hold three kinds of evidence: timings of rival kernels, only the winner of each size, or a
baseline, which is the timing of the library's own pick. The strongest kind is used.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, Kind, with_note, with_notes_of
from mlp_select.data.cells import CANNOT_RUN, Cells, combine
from mlp_select.data.raw_table import UNNAMED, RawTable
from mlp_select.problems.kernel import Kernel, match
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import find_rows

_Sizes = set[tuple[int, ...]]


def _table(
    raw_tables: Sequence[RawTable], problem: Problem, kind: Kind, known: Iterable[Kernel]
) -> Benchmarks:
    cells = [Cells(x.sizes, x.speed, x.kernels, x.problem.device.revision) for x in raw_tables]
    combined = combine(cells, known)
    sizes, speed, kernels = combined.sizes, combined.speed, combined.kernels
    problem = problem.on(revision=combined.revision)
    table = Benchmarks(sizes, speed, kernels, problem=problem, kind=kind, space=raw_tables[0].space)
    table = with_notes_of(table, combined)
    told_apart = [x for x in kernels if not x.launch and (x.identity or x.index is not None)]
    namesakes = len(told_apart) - len({kernel.plain_name for kernel in told_apart})
    return with_note(table, "repeated_name", namesakes, "name#digest or name#index")


def _sizes(raw_tables: Iterable[RawTable]) -> _Sizes:
    return {tuple(size) for raw in raw_tables for size in raw.sizes.tolist()}


def _contested(raw_tables: Sequence[RawTable]) -> _Sizes:
    """Return the sizes at which these tables tried several named kernels."""
    tried = defaultdict(set)
    for raw in raw_tables:
        sizes = raw.sizes.tolist()
        for row, column in np.argwhere(~np.isnan(raw.speed)).tolist():
            if (kernel := raw.kernels[column]).name != UNNAMED:
                tried[tuple(sizes[row])].add(kernel.key)
    return {size for size, kernels in tried.items() if len(kernels) > 1}


def _at(raw_tables: Sequence[RawTable], sizes: _Sizes) -> list[RawTable]:
    masks = ([tuple(size) in sizes for size in raw.sizes.tolist()] for raw in raw_tables)
    return [raw.take(np.array(x)) for raw, x in zip(raw_tables, masks, strict=True) if any(x)]


def _named(raw: RawTable) -> RawTable:
    named = np.array([kernel.name != UNNAMED for kernel in raw.kernels])
    kernels = tuple(kernel for kernel in raw.kernels if kernel.name != UNNAMED)
    return replace(raw, speed=raw.speed[:, named], kernels=kernels)


def _as_winners(raw: RawTable) -> RawTable:
    if not raw.timed:
        return raw
    best = np.fmax.reduce(raw.speed, axis=1, keepdims=True)
    speed = np.where(raw.speed == CANNOT_RUN, CANNOT_RUN, np.nan).astype(np.float32)
    speed[(raw.speed == best) & (best > 0)] = 1
    return replace(raw, speed=speed)


def _with_baseline(table: Benchmarks, baselines: Sequence[RawTable]) -> Benchmarks:
    logged = _table(baselines, table.problem, "baseline", ())
    speed = np.append(logged.best, np.float64(0))[find_rows(table.sizes, logged.sizes)]
    table = replace(table, baseline=np.where(speed > 0, speed, np.nan))
    named = [kernel for kernel in logged.solutions if kernel.name != UNNAMED]
    indices = {kernel.index for kernel in table.solutions} - {None}
    by_index = any(x.is_known_by_index_only and x.index in indices for x in named)
    if by_index or (match(named, table.solutions) >= 0).any():
        return table
    return with_note(table, "baseline_unmatched", len(named))


def _rows(raw_tables: Iterable[RawTable]) -> int:
    return sum(len(raw.sizes) for raw in raw_tables)


def _of_kind(raw_tables: Sequence[RawTable], kind: Kind) -> list[RawTable]:
    return [raw for raw in raw_tables if raw.kind == kind]


def _promoted_baselines(
    baselines: Sequence[RawTable], timings: Sequence[RawTable]
) -> tuple[list[RawTable], list[RawTable]]:
    """Return the rows that count as timings, and those that are a baseline. Some are both.

    Logs of one kernel each add up to timings. A library's own pick is one more timing beside those
    of the same library's other kernels.
    """
    if not baselines:
        return [], []
    contested = _contested(baselines)
    indexed = (raw for raw in timings if any(x.index is not None for x in raw.kernels))
    promoted = _at(baselines, contested | _sizes(indexed))
    return list(map(_named, promoted)), _at(baselines, _sizes(baselines) - contested)


def _promoted_winners(
    winners: Sequence[RawTable], timings: Sequence[RawTable]
) -> tuple[list[RawTable], list[RawTable]]:
    """Return the timed rows that have rivals in other tables, and the rest.

    Tables that disagree on only a few sizes are two tuners' results, and no rivals.
    """
    if not (timed := [raw for raw in winners if raw.timed]):
        return [], list(winners)
    sizes, contested, rivalled = _sizes(timed), _contested(timed), _sizes(timings)
    if 2 * len(contested) > len(sizes):
        rivalled |= contested
    untimed = [raw for raw in winners if not raw.timed]
    return _at(timed, rivalled), untimed + _at(timed, sizes - rivalled)


def merge(raw_tables: Sequence[RawTable], problem: Problem, known: Sequence[Kernel]) -> Benchmarks:
    """Return the best evidence that the tables hold: timings, else winners, else a baseline.

    The tables share a space. `known` are kernels with parameters, which lend them to kernels of the
    same name.
    """
    timings = _of_kind(raw_tables, "timings")
    promoted, baselines = _promoted_baselines(_of_kind(raw_tables, "baseline"), timings)
    timings += promoted
    promoted, winners = _promoted_winners(_of_kind(raw_tables, "winners"), timings)
    timings += promoted
    if timings:
        table = _table(timings, problem, "timings", known)
        table = with_note(table, "winners_unused", _rows(winners))
        table = _with_baseline(table, baselines) if baselines else table
    elif winners:
        table = _table(list(map(_as_winners, winners)), problem, "winners", known)
        strided = tuple(dict.fromkeys(x for raw in winners for x in raw.strided_winners))
        table = replace(table, strided_winners=strided)
        table = with_note(table, "only_winners", len(_sizes(x for x in winners if x.timed)))
    else:
        return _table(baselines, problem, "baseline", known)
    return with_note(table, "baseline", _rows(baselines))
