"""A table's measurements, one to an entry, to a raw table for each problem."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlp_select.data.benchmarks import Kind
from mlp_select.data.raw_table import RawTable, pivoted
from mlp_select.data.readers.tables.header import Role
from mlp_select.data.readers.tables.layout import Layout
from mlp_select.data.readers.tables.problems import stated_problem
from mlp_select.data.readers.tables.table import Table, combinations
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.tensile.types import name_prefix, problem_of_prefix

# Of the sizes. A tuner's result file has one row for each, but for a few that it tuned twice.
_SHARE_WITH_ONE_KERNEL = 0.9


@dataclass(frozen=True)
class Entries:
    """Each array has an item for each entry. Those of codes are positions in the lists."""

    speed: np.ndarray
    problem_codes: np.ndarray
    size_codes: np.ndarray
    kernel_codes: np.ndarray
    problems: Sequence[Problem]
    sizes: np.ndarray
    kernels: Sequence[Kernel]

    def take(self, rows: np.ndarray) -> "Entries":
        if rows.dtype == bool and rows.all():
            return self
        arrays = ("speed", "problem_codes", "size_codes", "kernel_codes")
        return replace(self, **{name: getattr(self, name)[rows] for name in arrays})


def problems_of(table: Table, layout: Layout, unit: str) -> tuple[np.ndarray, list[Problem]]:
    keys = table.keys

    def describe(cells: dict[int, str]) -> Problem:
        return replace(stated_problem({keys[i]: text for i, text in cells.items()}), unit=unit)

    return table.described(layout.of(Role.PROBLEM), describe)


def _used(codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The codes that occur, and each entry's position among those."""
    occurs = np.zeros(count, bool)
    occurs[codes] = True
    positions = codes if occurs.all() else (np.cumsum(occurs, dtype=np.int32) - 1)[codes]
    return np.flatnonzero(occurs), positions


def _with_named_problems(entries: Entries) -> Entries:
    """Tensile's kernel names tell what the columns do not. Other kernels go with most of those."""
    prefixes = [name_prefix(kernel.name) for kernel in entries.kernels]
    uses = Counter(filter(None, prefixes))
    if not uses or all(problem.epilogue and problem.types for problem in entries.problems):
        return entries
    distinct = [prefix for prefix, _ in uses.most_common()]
    by_kernel = np.array([distinct.index(x) if x else 0 for x in prefixes], np.int32)
    named = by_kernel[entries.kernel_codes]
    parts = [(entries.problem_codes, len(entries.problems)), (named, len(distinct))]
    codes, firsts = combinations(parts, len(named))
    problems = [
        entries.problems[entries.problem_codes[row]] | problem_of_prefix(distinct[named[row]])
        for row in firsts
    ]
    return replace(entries, problem_codes=codes, problems=problems)


def _by_problem(entries: Entries) -> list[tuple[Problem, Entries]]:
    code_of: dict[Problem, int] = {}
    same = np.array([code_of.setdefault(x, len(code_of)) for x in entries.problems], np.int32)
    if len(code_of) == 1:
        return [(entries.problems[0], entries)]
    codes = same[entries.problem_codes]
    ends = np.cumsum(np.bincount(codes, minlength=len(code_of)))
    groups = np.split(np.argsort(codes, kind="stable"), ends[:-1])
    return [(x, entries.take(rows)) for x, rows in zip(code_of, groups, strict=True) if len(rows)]


def raw_tables_of(entries: Entries, kind: Kind) -> list[RawTable]:
    if not len(entries.speed):
        return []
    raw_tables = []
    for problem, own in _by_problem(_with_named_problems(entries)):
        sizes, rows = _used(own.size_codes, len(own.sizes))
        kernels, columns = _used(own.kernel_codes, len(own.kernels))
        cells = pivoted(own.sizes[sizes], rows, columns, own.speed, len(kernels))
        raw_tables.append(RawTable(problem, *cells, tuple(own.kernels[i] for i in kernels), kind))
    return raw_tables


def _tried(raw: RawTable) -> np.ndarray:
    """How many kernels each size has. The rows of a repeated size follow each other."""
    starts = np.flatnonzero(np.diff(raw.sizes, axis=0, prepend=0).any(axis=1))
    has_cell = ~np.isnan(raw.speed)
    if len(starts) < len(has_cell):
        has_cell = np.logical_or.reduceat(has_cell, starts)
    return np.count_nonzero(has_cell, axis=1)


def timings_or_winners(entries: Entries) -> list[RawTable]:
    """Several kernels, but only one for each size, are what a tuner has chosen."""
    raw_tables = raw_tables_of(entries, "timings")
    if len({kernel for raw in raw_tables for kernel in raw.kernels}) < 2:
        return raw_tables
    if (np.concatenate(list(map(_tried, raw_tables))) == 1).mean() < _SHARE_WITH_ONE_KERNEL:
        return raw_tables
    return [replace(raw, kind="winners", timed=True) for raw in raw_tables]
