"""Raw tables to one table: which belong together, which kernels are the same, and what repeats give."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import CANNOT_RUN, SKIPPED, Benchmarks, with_note
from mlp_select.data.raw_table import UNNAMED, RawTable, check_extent
from mlp_select.gemm.kernels import Kernel, distinct_names
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import find_rows


def group(raw_tables: Sequence[RawTable]) -> dict[Problem, list[RawTable]]:
    """The raw tables by problem type and GPU.

    A raw table that leaves something unknown joins the one group that it agrees with. If it does not
    even know its transposes, it must also share a kernel name with that group.
    """
    names: dict[Problem, set[str]] = defaultdict(set)
    for raw in raw_tables:
        names[raw.problem].update(kernel.name for kernel in raw.kernels)
    groups: dict[Problem, list[Problem]] = {}
    for own in sorted(names, key=lambda x: (not x.family, x.fields.count(""), x)):
        fitting = [
            problem
            for problem, members in groups.items()
            if own.agrees_with(problem)
            and (own.transposes or any(names[own] & names[member] for member in members))
        ]
        if len(fitting) == 1:
            groups[fitting[0] | own] = [*groups.pop(fitting[0]), own]
        else:
            groups.setdefault(own, []).append(own)
    return {x: [raw for raw in raw_tables if raw.problem in groups[x]] for x in sorted(groups)}


class _Columns(NamedTuple):
    kernels: tuple[Kernel, ...]
    of_raw: list[np.ndarray]


def _twins(raw: RawTable) -> set[str]:
    """The identities that one file lists under several names. They stay as many kernels."""
    names = {(kernel.identity, kernel.name) for kernel in raw.kernels if kernel.identity}
    return {identity for identity, uses in Counter(x for x, _ in names).items() if uses > 1}


def _columns(raw_tables: Sequence[RawTable], known: Iterable[Kernel]) -> _Columns:
    """A kernel is its parameters. Without them it is its name, or the one solution of that name."""
    listed = {id(kernel): kernel for raw in raw_tables for kernel in raw.kernels}
    namesakes: dict[str, dict[str, Kernel]] = defaultdict(dict)
    for kernel in (*known, *listed.values()):
        if kernel.identity:
            namesakes[kernel.name].setdefault(kernel.identity, kernel)
    twins = set().union(*map(_twins, raw_tables))
    column_of: dict[tuple[str, str], int] = {}
    kernels: list[Kernel] = []

    def column(kernel: Kernel) -> int:
        if not kernel.identity and len(solutions := namesakes.get(kernel.name, {})) == 1:
            (kernel,) = solutions.values()
        by_name = not kernel.identity or kernel.identity in twins
        key = (kernel.identity, kernel.name if by_name else "")
        if (position := column_of.setdefault(key, len(kernels))) == len(kernels):
            kernels.append(kernel)
        elif kernel.name < kernels[position].name:  # whatever the order of the files
            kernels[position] = kernel
        return position

    columns = {address: column(kernel) for address, kernel in listed.items()}
    of_raw = [np.array([columns[id(x)] for x in raw.kernels], np.int64) for raw in raw_tables]
    renamed = zip(kernels, distinct_names(kernels), strict=True)
    return _Columns(tuple(x if x.name == y else replace(x, name=y) for x, y in renamed), of_raw)


def _combine(cells: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, int, int]:
    """One value for each cell, and how many cells had repeats and had conflicts.

    It is the median of the timings, or 0 if all were skips. A single -1 overrules them, since it
    can mean a wrong result.
    """
    order = np.lexsort((values, cells))
    cells, values = cells[order], values[order]
    unique, start, total = np.unique(cells, return_index=True, return_counts=True)
    timed = np.add.reduceat((values > 0).astype(np.int64), start)
    end = start + total - 1  # the timings sort last
    median = values[end - timed // 2] / 2 + values[end - np.maximum(timed - 1, 0) // 2] / 2
    failed = values[start] == CANNOT_RUN
    combined = np.where(failed, CANNOT_RUN, np.where(timed > 0, median, SKIPPED))
    return unique, combined, int((timed > 1).sum()), int((failed & (timed > 0)).sum())


def _table(raw_tables: Sequence[RawTable], problem: Problem, known: Iterable[Kernel]) -> Benchmarks:
    kernels, columns = _columns(raw_tables, known)
    row_of: dict[tuple[int, ...], int] = {}
    rows = [
        np.array([row_of.setdefault(tuple(x), len(row_of)) for x in raw.sizes.tolist()], np.int64)
        for raw in raw_tables
    ]
    check_extent(len(row_of), len(kernels))
    speed = np.full((len(row_of), len(kernels)), np.nan, np.float32)
    uses = np.bincount(np.concatenate(rows))
    cells, values = [], []
    for raw, own_rows, own_columns in zip(raw_tables, rows, columns, strict=True):
        alone = (uses[own_rows] == 1) & (len(np.unique(own_columns)) == len(own_columns))
        speed[np.ix_(own_rows[alone], own_columns)] = raw.speed if alone.all() else raw.speed[alone]
        shared = raw.speed[~alone]
        i, j = np.nonzero(~np.isnan(shared))
        cells.append(own_rows[~alone][i] * len(kernels) + own_columns[j])
        values.append(shared[i, j])
    repeats = conflicts = 0
    if sum(map(len, cells)):
        unique, combined, repeats, conflicts = _combine(*map(np.concatenate, (cells, values)))
        speed.flat[unique] = combined
    plain_names = {kernel.plain_name for kernel in kernels if kernel.identity}
    namesakes = sum(bool(kernel.identity) for kernel in kernels) - len(plain_names)
    sizes = np.array(list(row_of), np.int64).reshape(-1, 4)
    table = Benchmarks(sizes, speed, kernels, problem=problem, kind=raw_tables[0].kind)
    table = with_note(
        table, "repeats", repeats, "cells were timed more than once; the median is used"
    )
    table = with_note(
        table, "conflict", conflicts, "cells have both a timing and a -1; the -1 counts"
    )
    text = "kernels share a name but not their parameters; they are kept apart, as name#digest"
    return with_note(table, "repeated_name", namesakes, text)


def _contested(logs: Sequence[RawTable]) -> tuple[list[RawTable], list[RawTable]]:
    """The logs' rows for sizes at which they tried several kernels, and their other rows."""
    tried: dict[tuple[int, ...], set[str]] = defaultdict(set)
    for raw in logs:
        for size, speed in zip(raw.sizes.tolist(), raw.speed, strict=True):
            names = (raw.kernels[i].name for i in np.flatnonzero(~np.isnan(speed)))
            tried[tuple(size)].update(name for name in names if name != UNNAMED)
    timings, baselines = [], []
    for raw in logs:
        several = np.array([len(tried[tuple(size)]) > 1 for size in raw.sizes.tolist()])
        named = np.array([kernel.name != UNNAMED for kernel in raw.kernels])
        if several.any():
            kept = named & ~np.isnan(raw.speed[several]).all(axis=0)
            kernels = tuple(x for x, keep in zip(raw.kernels, kept, strict=True) if keep)
            speed = raw.speed[several][:, kept]
            timings.append(RawTable(raw.problem, raw.sizes[several], speed, kernels))
        if not several.all():
            baselines.append(replace(raw, sizes=raw.sizes[~several], speed=raw.speed[~several]))
    return timings, baselines


def merge(raw_tables: Sequence[RawTable], problem: Problem, known: Sequence[Kernel]) -> Benchmarks:
    """The best evidence that the tables hold: timings, or else winners, or else a baseline.

    `known` are kernels with parameters, which lend them to kernels of the same name.
    """
    of_kind = {
        kind: [x for x in raw_tables if x.kind == kind]
        for kind in ("timings", "winners", "baseline")
    }
    contested, baselines = _contested(of_kind["baseline"])
    timings = of_kind["timings"] + contested
    if not (timings or of_kind["winners"]):
        return _table(baselines, problem, known)
    merged = _table(timings or of_kind["winners"], problem, known)
    if timings:
        text = "winner-only rows are left out, since there are timings"
        merged = with_note(
            merged, "winners_unused", sum(len(x.sizes) for x in of_kind["winners"]), text
        )
    if timings and baselines:
        logged = _table(baselines, problem, ())
        speed = np.append(logged.best, 0)[find_rows(merged.sizes, logged.sizes)]
        merged = replace(merged, baseline=np.where(speed > 0, speed, np.nan))
    text = "log rows timed one kernel for their size: a baseline, not training data"
    return with_note(merged, "baseline", sum(len(raw.sizes) for raw in baselines), text)
