"""The long table that every reader returns, and `pivot`, which makes `Benchmarks` of such tables.

A long table has an entry for each measurement, so a size and a kernel may come up many times. A
cell is the one speed that `Benchmarks` holds for such a pair. Several tables may each know a kernel
only in part, so their lists of kernels are merged first.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mlp_select.data.benchmarks import (
    CANNOT_RUN,
    SKIPPED,
    UNTRIED,
    Benchmarks,
    Kind,
    Roles,
    StridedWinner,
    check_extent,
    with_note,
)
from mlp_select.errors import InputError, first_few, quote
from mlp_select.problems.constraints import Constraints, as_constraints, check_names, valid_table
from mlp_select.problems.kernel import Kernel, launched, with_distinct_names, without_indices
from mlp_select.problems.kernel_list import KernelList
from mlp_select.problems.problem_type import Problem, is_same_revision
from mlp_select.problems.sizes import find_rows
from mlp_select.problems.space import GEMM, Space

K = TypeVar("K")
V = TypeVar("V")


def _sole(pairs: Iterable[tuple[K, V]]) -> dict[K, V]:
    """Return the keys that come with only one value, each with that value."""
    values = defaultdict(set)
    for key, value in pairs:
        values[key].add(value)
    return {key: found.pop() for key, found in values.items() if len(found) == 1}


def _with_gaps_filled(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Give a kernel the name, index or settings that it lacks, if the others leave no choice."""
    indexed = [x for x in kernels if x.index is not None]
    name_of = _sole((x.index, x.plain_name) for x in indexed if not x.is_known_by_index_only)
    index_of = _sole((x.name, x.index) for x in indexed)
    settings_of = _sole((x.name, x.settings) for x in kernels if x.unnamed_settings)

    def filled(kernel: Kernel) -> Kernel:
        if kernel.is_known_by_index_only and kernel.index in name_of:
            kernel = replace(kernel, name=launched(name_of[kernel.index], kernel.launch))
        if kernel.index is None and kernel.name in index_of:
            kernel = replace(kernel, index=index_of[kernel.name])
        if kernel.name in settings_of and not kernel.unnamed_settings:
            kernel = replace(kernel, settings=settings_of[kernel.name])
        return kernel

    return list(map(filled, kernels)) if indexed or settings_of else list(kernels)


def _with_parameters(kernels: Sequence[Kernel], known: Iterable[Kernel]) -> list[Kernel]:
    """Give a kernel the parameters of its namesake, if the name is unique on both sides."""
    solutions: dict[str, dict[str, Kernel]] = defaultdict(dict)
    for kernel in (*known, *kernels):
        if kernel.identity:
            solutions[kernel.name].setdefault(kernel.identity, kernel)
    if not solutions:
        return list(kernels)
    unique = _sole((x.name, x.key) for x in kernels if not x.identity)

    def described(kernel: Kernel) -> Kernel:
        if kernel.identity or kernel.name not in unique or len(solutions.get(kernel.name, ())) != 1:
            return kernel
        (solution,) = solutions[kernel.name].values()
        return solution if kernel.index is None else replace(solution, index=kernel.index)

    return list(map(described, kernels))


def _repeated_identities(kernels: Sequence[Kernel]) -> set[str]:
    """Return the identities that one file lists under several names. Those stay apart."""
    names = {(kernel.identity, kernel.name) for kernel in kernels if kernel.identity}
    return {identity for identity, uses in Counter(x for x, _ in names).items() if uses > 1}


def distinct_kernels(
    lists: Sequence[Sequence[Kernel]], known: Iterable[Kernel]
) -> tuple[tuple[Kernel, ...], list[np.ndarray]]:
    """Return the distinct kernels, and the positions of each list's kernels among them.

    Tensile's parameters identify a kernel that has them, and its key identifies any other.
    `known` are further kernels with parameters, which lend them to kernels of the same name.
    """
    repeated = set().union(*map(_repeated_identities, lists))
    position_of: dict[Hashable, int] = {}
    kernels: list[Kernel] = []

    def position(kernel: Kernel) -> int:
        is_identified = kernel.identity and kernel.identity not in repeated
        key = kernel.identity if is_identified else (kernel.identity, kernel.key)
        found = position_of.setdefault(key, len(kernels))
        if found == len(kernels):
            kernels.append(kernel)
        elif kernel.name < kernels[found].name:  # The order of the files must not choose the name.
            kernels[found] = kernel
        return found

    listed = _with_parameters(_with_gaps_filled([x for own in lists for x in own]), known)
    positions = np.array(list(map(position, listed)), np.int64)
    return with_distinct_names(kernels), np.split(positions, np.cumsum(list(map(len, lists)))[:-1])


UNNAMED = ""  # This is the name of the kernel in a log row that names none.


class Coded(NamedTuple):
    """A column in which values repeat. Entry `i` is `values[codes[i]]`."""

    codes: np.ndarray
    values: Any  # This is a list, or an array with a row for each value.

    @classmethod
    def of(cls, entries: Iterable[Hashable]) -> "Coded":
        """Return the column with these entries. Its values are in the order of first appearance."""
        code_of: dict[Hashable, int] = {}
        codes = [code_of.setdefault(entry, len(code_of)) for entry in entries]
        return cls(np.array(codes, np.int32), list(code_of))

    def merged(self) -> "Coded":
        """Return the same entries, with one code for values that are equal."""
        same = Coded.of(self.values)
        is_distinct = len(same.values) == len(self.values)
        return self if is_distinct else Coded(same.codes[self.codes], same.values)

    def take(self, rows: np.ndarray) -> "Coded":
        """Return these entries, with only their own values, in the order of first appearance."""
        codes = self.codes[rows]
        first = np.full(len(self.values), len(codes))
        np.minimum.at(first, codes, np.arange(len(codes)))
        order = np.argsort(first)
        used = order[: np.count_nonzero(first < len(codes))]
        is_array = isinstance(self.values, np.ndarray)
        values = self.values[used] if is_array else [self.values[i] for i in used]
        return Coded(np.argsort(order).astype(np.int32)[codes], values)


@dataclass(frozen=True)
class LongTable:
    """The measurements that one file has of one problem type.

    An entry says that `kernels[column]` ran `sizes[row]` at some `speed`. The arrays `rows`,
    `columns` and `speed` broadcast against each other. Usually each is a list of the entries. But
    Tensile's wide CSV stays a dense block of speeds, which takes a third of the memory.
    """

    problem: Problem
    sizes: np.ndarray  # [sizes, dimensions], encoded for `space`.
    kernels: tuple[Kernel, ...]
    rows: np.ndarray
    columns: np.ndarray
    speed: np.ndarray  # NaN is no measurement.
    _: dataclasses.KW_ONLY
    # Merging turns a "baseline", or "winners" that are `timed`, into timings if other files have
    # other kernels for the same sizes.
    kind: Kind = "timings"
    timed: bool = False  # If true, the `speed` of winners holds their timings instead of 1.
    space: Space = GEMM
    are_rivals: bool = False  # The user chose these kernels to compete, whatever their precision.
    is_rate: bool = False  # The speeds are a table's own rates, and not work over its times.
    strided_winners: tuple[StridedWinner, ...] = ()
    unknown: Any = field(default=None, repr=False)  # An Arrow table of the columns with no role.
    size_columns: tuple[str, ...] = ()  # These are the names that the dimensions have in the file.
    roles: Roles = field(default_factory=Roles)  # A format with fixed columns has none.
    path: Path | None = None

    @classmethod
    def dense(
        cls,
        problem: Problem,
        sizes: np.ndarray,
        kernels: Sequence[Kernel],
        speed: np.ndarray,
        **fields: Any,
    ) -> "LongTable":
        """Return the table whose entries are the block `speed`, which is `[sizes, kernels]`."""
        rows, columns = np.arange(len(sizes))[:, None], np.arange(len(kernels))[None]
        return cls(problem, sizes, tuple(kernels), rows, columns, speed, **fields)

    @classmethod
    def of(cls, table: Benchmarks, **fields: Any) -> "LongTable":
        """Return the cells of `Benchmarks` as entries."""
        fields = {"kind": table.kind, "space": table.space, "is_rate": table.is_rate} | fields
        return cls.dense(table.problem, table.sizes, table.solutions, table.speed, **fields)

    def entries(self, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows, the columns and the speeds of the measured entries in `mask`."""
        mask = mask & ~np.isnan(self.speed)
        rows, columns = np.broadcast_arrays(self.rows, self.columns)
        return rows[mask], columns[mask], self.speed[mask]

    def where(self, mask: np.ndarray) -> "LongTable":
        """Return the measured entries in `mask`, with only their own sizes and kernels."""
        rows, columns, speed = self.entries(mask)
        used_rows, rows = np.unique(rows, return_inverse=True)
        used_columns, columns = np.unique(columns, return_inverse=True)
        unknown = self.unknown
        return replace(
            self,
            sizes=self.sizes[used_rows],
            kernels=tuple(self.kernels[i] for i in used_columns),
            rows=rows,
            columns=columns,
            speed=speed,
            unknown=None if unknown is None else unknown.filter(mask & ~np.isnan(self.speed)),
        )

    def count_by_size(self) -> np.ndarray:
        """Return how many measurements each size has."""
        measured = ~np.isnan(self.speed)
        if measured.ndim == 2:
            return np.count_nonzero(measured, axis=1)
        rows = self.rows if measured.all() else self.rows[measured]
        return np.bincount(rows, minlength=len(self.sizes))

    def tried(self) -> np.ndarray:
        """Return whether each kernel was measured at each size, as `[sizes, kernels]`."""
        if self.speed.ndim == 2:
            return ~np.isnan(self.speed)
        tried = np.zeros((len(self.sizes), len(self.kernels)), bool)
        tried[self.entries(np.ones(1, bool))[:2]] = True
        return tried


class Entries(NamedTuple):
    """The columns of a file's measurements, which may be of several problem types."""

    problems: Coded
    sizes: Coded  # Its values are an array of encoded rows.
    kernels: Coded
    speed: np.ndarray
    unknown: Any = None  # See `LongTable`.

    def take(self, rows: np.ndarray) -> "Entries":
        """Return the entries at these positions."""
        problems, sizes, kernels = (x.take(rows) for x in (self.problems, self.sizes, self.kernels))
        unknown = None if self.unknown is None else self.unknown.take(rows)
        return Entries(problems, sizes, kernels, self.speed[rows], unknown)

    def by_problem(self, **fields: Any) -> list[LongTable]:
        """Return a table for each problem type, with these further `fields`."""
        codes, problems = self.problems.merged()
        parts = [self][: len(problems)]
        if len(problems) > 1:
            ends = np.cumsum(np.bincount(codes))[:-1]
            parts = list(map(self.take, np.split(np.argsort(codes, kind="stable"), ends)))
        tables = []
        for problem, part in zip(problems, parts, strict=True):
            (rows, sizes), (columns, kernels) = part.sizes, part.kernels
            check_extent(len(sizes), len(kernels), len(rows))
            entries = (rows, columns, part.speed)
            own = fields | {"unknown": part.unknown}
            tables.append(LongTable(problem, sizes, tuple(kernels), *entries, **own))
        return tables


def _one_value_each(
    cells: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int, int]:
    """Return the distinct cells, their values, and the counts of repeats and of conflicts.

    A value is the median of the timings, or 0 if all were skips. A single -1 overrules them, since
    it can mean a wrong result.
    """
    order = np.lexsort((values, cells))
    cells, values = cells[order], values[order]
    unique, start, total = np.unique(cells, return_index=True, return_counts=True)
    timed = np.add.reduceat((values > 0).astype(np.int64), start)
    end = start + total - 1  # The timings sort after the -1s and the skips.
    median = values[end - timed // 2] / 2 + values[end - np.maximum(timed - 1, 0) // 2] / 2
    failed = values[start] == CANNOT_RUN
    combined = np.where(failed, CANNOT_RUN, np.where(timed > 0, median, SKIPPED))
    return unique, combined, int((timed > 1).sum()), int((failed & (timed > 0)).sum())


def _in_one_build(tables: Sequence[LongTable]) -> tuple[list[tuple[Kernel, ...]], str, int]:
    """Return each table's kernels, the revision of the largest build, and the number of builds.

    Only that build keeps its solution indices. A revision gets its longest spelling, also in the
    names of kernels.
    """
    stated = [table.problem.device.revision for table in tables]
    longest_first = sorted(set(stated), key=lambda x: (-len(x), x))
    full = {own: next(x for x in longest_first if is_same_revision(x, own)) for own in stated}
    cells: Counter[str] = Counter()
    for table, own in zip(tables, stated, strict=True):
        if own:
            cells[full[own]] += len(table.sizes) * len(table.kernels)
    largest = max(sorted(cells), key=cells.__getitem__, default="")

    def kernels_of(table: LongTable, own: str) -> tuple[Kernel, ...]:
        kernels = table.kernels
        if full[own] != own:
            kernels = tuple(
                replace(x, name=x.name.replace(f"build {own}", f"build {full[own]}", 1))
                if x.is_known_by_index_only
                else x
                for x in kernels
            )
        return kernels if full[own] in ("", largest) else without_indices(kernels, full[own])

    return list(map(kernels_of, tables, stated)), largest, len(cells)


def pivot(
    tables: Sequence[LongTable], problem: Problem, kind: Kind, known: Iterable[Kernel] = ()
) -> Benchmarks:
    """Return one row for each size and one column for each kernel, in order of appearance.

    The tables share a space. `known` are kernels with parameters, which lend them to kernels of the
    same name. The result has notes on the repeats, the conflicts and the builds that were found.
    """
    kernel_lists, revision, builds = _in_one_build(tables)
    kernels, columns_of = distinct_kernels(kernel_lists, known)
    row_of: dict[tuple[int, ...], int] = {}
    rows_of = [
        np.array([row_of.setdefault(tuple(x), len(row_of)) for x in table.sizes.tolist()], np.int32)
        for table in tables
    ]
    check_extent(len(row_of), len(kernels), sum(table.speed.size for table in tables))
    placed = list(zip(tables, rows_of, (x.astype(np.int32) for x in columns_of), strict=True))

    speed = np.full((len(row_of), len(kernels)), UNTRIED, np.float32)
    measurements = np.zeros(len(row_of), np.int64)
    for table, rows, columns in placed:
        speed[rows[table.rows], columns[table.columns]] = table.speed
        np.add.at(measurements, rows, table.count_by_size())

    # Where a size has fewer cells than measurements, some have overwritten others.
    is_crowded = np.count_nonzero(~np.isnan(speed), axis=1) < measurements
    repeats = conflicts = 0
    if is_crowded.any():
        cells, values = [], []
        for table, rows, columns in placed:
            own_rows, own_columns, own_speed = table.entries(is_crowded[rows][table.rows])
            cells.append(rows[own_rows] * len(kernels) + columns[own_columns])
            values.append(own_speed)
        unique, combined, repeats, conflicts = _one_value_each(
            np.concatenate(cells), np.concatenate(values)
        )
        speed.flat[unique] = combined

    space = tables[0].space
    sizes = np.array(list(row_of), np.int64).reshape(-1, len(space.dimensions))
    speed.flags.writeable = False  # Then `Benchmarks` need not copy it.
    problem = problem.on(revision=revision)
    is_rate = not space.is_gemm and kind != "winners" and any(table.is_rate for table in tables)
    pivoted = Benchmarks(
        sizes, speed, kernels, problem=problem, kind=kind, space=space, is_rate=is_rate
    )
    pivoted = with_note(with_note(pivoted, "repeats", repeats), "conflict", conflicts)
    return with_note(pivoted, "several_builds", builds if builds > 1 else 0, revision)


def with_failed_apart(benchmarks: Benchmarks) -> Benchmarks:
    """Move the rows that have no timing to `failed`."""
    if (timed := benchmarks.best > 0).all():
        return benchmarks
    failed = replace(benchmarks.take(~timed), failed=None, notes=())
    if benchmarks.failed is not None:
        both = [LongTable.of(failed), LongTable.of(benchmarks.failed)]
        failed = replace(pivot(both, failed.problem, failed.kind), notes=())
    return replace(benchmarks.take(timed), failed=failed)


def join(tables: Sequence[Benchmarks]) -> Benchmarks:
    """Do what `Benchmarks.join` describes."""
    problem, kind, space = tables[0].problem, tables[0].kind, tables[0].space
    for table in tables:
        if not problem.agrees_with(table.problem):
            raise InputError(f"{problem} cannot be joined with {table.problem}")
        if table.kind != kind:
            raise InputError(f"data of the kind {kind} cannot be joined with {table.kind}")
        if table.is_rate != tables[0].is_rate:
            raise InputError("with named dimensions, a table of times cannot join a table of rates")
        problem |= table.problem
        space |= table.space
    tables = [table.in_space(space) for table in tables]
    failed = [table.failed for table in tables if table.failed is not None]
    pivoted = pivot([LongTable.of(table) for table in (*tables, *failed)], problem, kind)
    sizes = pivoted.sizes
    calls, baseline = np.zeros(len(sizes)), np.full(len(sizes), np.nan)
    for table in tables:
        rows = find_rows(table.sizes, sizes)
        if table.calls is not None:
            np.add.at(calls, rows, table.calls)
        if table.baseline is not None:
            baseline[rows] = np.where(table.baseline > 0, table.baseline, baseline[rows])
    joined = replace(
        pivoted,
        calls=calls if calls.any() else None,
        baseline=None if np.isnan(baseline).all() else baseline,
        excluded=tuple(dict.fromkeys(x for table in tables for x in table.excluded)),
        notes=(*(x for table in tables for x in table.notes), *pivoted.notes),
        files={name: digest for table in tables for name, digest in table.files.items()},
        strided_winners=tuple(x for table in tables for x in table.strided_winners),
        workspace=min((x.workspace for x in tables if x.workspace is not None), default=None),
        constraints=tuple(x for table in tables for x in table.constraints),
        roles=Roles.of(table.roles for table in tables),
        prior=next(filter(None, (table.prior for table in tables)), None),
        simulated=any(table.simulated for table in tables),
        pickable=tuple(dict.fromkeys(x for table in tables for x in table.pickable)),
    )
    return with_failed_apart(joined)


def without_invalid(benchmarks: Benchmarks, constraints: Sequence[str]) -> Benchmarks:
    """Mark each pair that breaks a constraint as unable to run, even if it was timed."""
    if not constraints:
        return benchmarks
    valid = valid_table(constraints, benchmarks.space, benchmarks.solutions, benchmarks.sizes)
    speed = np.where(valid, benchmarks.speed, np.float32(CANNOT_RUN))
    return replace(benchmarks, speed=speed, constraints=tuple(constraints))


def comparable(benchmarks: Benchmarks, constraints: Constraints = ()) -> Benchmarks:
    """Return the sizes that have a winner, and refuse data from which no winner follows.

    A winner meets the table's constraints, and these further `constraints`.
    """
    if benchmarks.kind == "baseline":
        raise InputError(
            "only one kernel was timed for each size, or none was named: that is a baseline, not "
            "proof of a winner. Add tuning results, or time many kernels (--algo_method all)"
        )
    if not (benchmarks.best > 0).any():
        raise InputError("there is no measured size")
    sizes, rows = np.unique(benchmarks.sizes, axis=0, return_counts=True)
    if rows.max() > 1:  # A held-out size could then be trained on.
        size = benchmarks.space.label(sizes[rows.argmax()])
        raise InputError(f"the size {size} has several rows; merge them")
    constraints = as_constraints([*benchmarks.constraints, *as_constraints(constraints)])
    check_names(constraints, benchmarks.space, KernelList(benchmarks.solutions))
    if not (benchmarks := without_invalid(benchmarks, constraints)).best.any():
        listed = first_few(quote(text, 200) for text in constraints)
        raise InputError(f"no pair that was timed meets the constraints {listed}")
    return with_failed_apart(benchmarks)
