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
from mlp_select.gemm import epilogue
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.tensile.types import name_prefix, problem_of_prefix

# Of the sizes. A tuner's result file has one row for each, but for a few that it tuned twice.
_SHARE_WITH_ONE_ROW = 0.9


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
    """The two encodings of an 8-bit float share a label, unless a table has both on one GPU."""

    def describe(cells: dict[int, str]) -> tuple[Problem, bool]:
        problem = stated_problem([(table.header[i], text) for i, text in cells.items()])
        return replace(problem, unit=unit), "fnuz" in " ".join(cells.values()).lower()

    codes, described = table.described(layout.of(Role.PROBLEM), describe)
    found, problems = set(described), []
    for problem, is_fnuz in described:
        if (problem, not is_fnuz) in found:
            words = [*problem.epilogue.split("+"), f"encoding={'fnuz' if is_fnuz else 'ocp'}"]
            problem = replace(problem, epilogue=epilogue.label(words))
        problems.append(problem)
    if any(problem.epilogue for problem in problems):  # then a row that states none has none
        problems = [replace(x, epilogue=x.epilogue or epilogue.PLAIN) for x in problems]
    return codes, problems


def _used(codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The codes that occur, in the order in which they do, and each entry's place among those."""
    positions, firsts = combinations([(codes, count)], len(codes))
    return codes[firsts], positions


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


def timings_or_winners(entries: Entries, kept: np.ndarray) -> list[RawTable]:
    """Several kernels, but only one row for each size, are what a tuner has chosen."""
    raw_tables = raw_tables_of(entries.take(kept), "timings")
    if len(entries.kernels) < 2:
        return raw_tables
    problems, sizes = len(entries.problems), len(entries.sizes)
    parts = [(entries.problem_codes, problems), (entries.size_codes, sizes)]
    rows = np.bincount(combinations(parts, len(kept))[0])
    if (rows == 1).mean() < _SHARE_WITH_ONE_ROW:
        return raw_tables
    return [replace(raw, kind="winners", timed=True) for raw in raw_tables]
