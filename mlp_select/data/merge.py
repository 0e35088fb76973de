"""Grouping long tables by problem type, and merging what those of one type say into `Benchmarks`.

Files hold three kinds of evidence: timings of rival kernels, only the winner of each size, or a
baseline, which is the timing of the library's own pick. The strongest kind is used.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlp_select.data.benchmarks import CANNOT_RUN, Benchmarks, Kind, with_note
from mlp_select.data.long_table import UNNAMED, LongTable, pivot
from mlp_select.errors import InputError
from mlp_select.problems.kernel import Kernel, match
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import find_rows
from mlp_select.problems.space import Dimension, Space


@dataclass
class _Group:
    """Tables whose timings may be pooled."""

    problem: Problem
    members: list[Problem]
    kernel_names: set[str]
    dimensions: set[str]
    is_library: bool  # It has a logic file, in which no CU count means any, not an unknown one.

    def takes(self, other: "_Group") -> bool:
        """Return whether `other` may join. If it has no transposes, a kernel must be shared."""
        own, problem = other.problem, self.problem
        if self.dimensions != other.dimensions:
            return False
        if self.is_library and other.is_library and own.device.cu_count != problem.device.cu_count:
            return False
        if any(own.family == member.family for member in self.members if member.family):
            problem = replace(problem, family=own.family)
        return own.agrees_with(problem) and bool(
            own.transposes or self.kernel_names & other.kernel_names
        )

    def add(self, other: "_Group") -> None:
        """Join `other`. The epilogue that calls used goes before the one that kernels offer."""
        own = other.problem
        if self.problem.built and own.epilogue and not own.built:
            self.problem = replace(self.problem, epilogue="", built=False)
        self.problem |= own
        self.members.append(own)
        self.kernel_names |= other.kernel_names
        self.is_library |= other.is_library


def _home(table: _Group, groups: Sequence[_Group]) -> _Group | None:
    """Return the one group that takes the table. Shared kernels, then the epilogue, break ties."""
    fitting = [x for x in groups if x.takes(table)]
    preferences: list[Callable[[_Group], bool]] = [
        lambda x: not x.kernel_names.isdisjoint(table.kernel_names),
        lambda x: x.problem.epilogue == table.problem.epilogue,
    ]
    for is_preferred in preferences:
        fitting = [x for x in fitting if is_preferred(x)] or fitting
    return fitting[0] if len(fitting) == 1 else None


def group(tables: Sequence[LongTable]) -> dict[Problem, list[LongTable]]:
    """Return the raw tables by problem type and GPU.

    A raw table that leaves something unknown joins the one group that it agrees with.
    """
    by_problem = defaultdict(list)
    for raw in tables:
        by_problem[raw.problem].append(raw)
    groups: list[_Group] = []
    for own in sorted(by_problem, key=lambda x: (not x.built, not x.family, x.fields.count(""), x)):
        names = {kernel.name for raw in by_problem[own] for kernel in raw.kernels}
        is_library = own.built and any(raw.kind == "winners" for raw in by_problem[own])
        dimensions = set(map(str.casefold, by_problem[own][0].space.names))
        table = _Group(own, [own], names, dimensions, is_library)
        if home := _home(table, groups):
            home.add(table)
        else:
            groups.append(table)
    problem_of = {member: x.problem for x in groups for member in x.members}
    grouped: dict[Problem, list[LongTable]] = {x: [] for x in sorted(problem_of.values())}
    for raw in tables:
        grouped[problem_of[raw.problem]].append(raw)
    return grouped


def in_one_space(tables: Sequence[LongTable]) -> list[LongTable]:
    """Return one group's tables encoded for one space, which has just their own categories."""
    if all(raw.space.is_gemm for raw in tables):
        return list(tables)
    if len({raw.is_rate for raw in tables if raw.kind == "timings" or raw.timed}) > 1:
        raise InputError("with named dimensions, a table of times cannot join a table of rates")
    values: dict[str, list[object]] = defaultdict(list)
    for raw in tables:
        for dimension, codes in zip(raw.space.dimensions, raw.sizes.T, strict=True):
            values[dimension.name.casefold()] += map(dimension.decode, np.unique(codes).tolist())

    def dimension_for(name: str) -> Dimension:
        # Numerals stay categories, unless they are so only for words in another group's rows.
        own, texts = values[name.casefold()], set(map(str, values[name.casefold()]))
        stated = (x for raw in tables for x in raw.space.dimensions if x.name == name)
        is_category = any(x.categories and texts >= set(x.categories) for x in stated)
        return Dimension.typed(name, own) if is_category else Dimension.of(name, own)

    space = Space(tuple(map(dimension_for, tables[0].space.names)))
    return [replace(x, sizes=space.recode(x.sizes, x.space), space=space) for x in tables]


_Sizes = set[tuple[int, ...]]


def _table(
    tables: Sequence[LongTable], problem: Problem, kind: Kind, known: Iterable[Kernel]
) -> Benchmarks:
    table = pivot(tables, problem, kind, known)
    told_apart = [
        x for x in table.solutions if not x.launch and (x.identity or x.index is not None)
    ]
    namesakes = len(told_apart) - len({kernel.plain_name for kernel in told_apart})
    return with_note(table, "repeated_name", namesakes, "name#digest or name#index")


def _sizes(tables: Iterable[LongTable]) -> _Sizes:
    return {tuple(size) for raw in tables for size in raw.sizes.tolist()}


def _contested(tables: Sequence[LongTable]) -> _Sizes:
    """Return the sizes at which these tables tried several named kernels."""
    tried = defaultdict(set)
    for raw in tables:
        sizes = raw.sizes.tolist()
        for row, column in np.argwhere(raw.tried()).tolist():
            if (kernel := raw.kernels[column]).name != UNNAMED:
                tried[tuple(sizes[row])].add(kernel.key)
    return {size for size, kernels in tried.items() if len(kernels) > 1}


def _at(tables: Sequence[LongTable], sizes: _Sizes) -> list[LongTable]:
    masks = ([tuple(size) in sizes for size in raw.sizes.tolist()] for raw in tables)
    return [
        raw.where(np.array(x)[raw.rows]) for raw, x in zip(tables, masks, strict=True) if any(x)
    ]


def _named(raw: LongTable) -> LongTable:
    is_named = np.array([kernel.name != UNNAMED for kernel in raw.kernels])
    return raw.where(is_named[raw.columns])


def _as_winners(tables: Sequence[LongTable]) -> list[LongTable]:
    """Keep only the fastest of the timed rows at each size, whichever tables they are in."""
    best: dict[tuple[int, ...], float] = defaultdict(float)
    for raw in (raw for raw in tables if raw.timed):
        for size, speed in zip(raw.sizes[raw.rows].tolist(), raw.speed.tolist(), strict=True):
            best[tuple(size)] = max(best[tuple(size)], speed)

    def winners(raw: LongTable) -> LongTable:
        fastest = np.array([best[tuple(size)] for size in raw.sizes.tolist()])
        speed = np.where(raw.speed == CANNOT_RUN, CANNOT_RUN, np.nan).astype(np.float32)
        speed[(raw.speed == fastest[raw.rows]) & (raw.speed > 0)] = 1
        return replace(raw, speed=speed)

    return [winners(raw) if raw.timed else raw for raw in tables]


def _with_baseline(table: Benchmarks, baselines: Sequence[LongTable]) -> Benchmarks:
    logged = _table(baselines, table.problem, "baseline", ())
    speed = np.append(logged.best, np.float64(0))[find_rows(table.sizes, logged.sizes)]
    table = replace(table, baseline=np.where(speed > 0, speed, np.nan))
    named = [kernel for kernel in logged.solutions if kernel.name != UNNAMED]
    indices = {kernel.index for kernel in table.solutions} - {None}
    by_index = any(x.is_known_by_index_only and x.index in indices for x in named)
    if by_index or (match(named, table.solutions) >= 0).any():
        return table
    return with_note(table, "baseline_unmatched", len(named))


def _rows(tables: Iterable[LongTable]) -> int:
    return sum(int(raw.count_by_size().sum()) for raw in tables)


def _of_kind(tables: Sequence[LongTable], kind: Kind) -> list[LongTable]:
    return [raw for raw in tables if raw.kind == kind]


def _promoted_baselines(
    baselines: Sequence[LongTable], timings: Sequence[LongTable]
) -> tuple[list[LongTable], list[LongTable]]:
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
    winners: Sequence[LongTable], timings: Sequence[LongTable]
) -> tuple[list[LongTable], list[LongTable]]:
    """Return the timed rows that have rivals in other tables, and the rest.

    Where there are no timings and few rivals, the tables stay winners, which keeps most sizes.
    """
    if not (timed := [raw for raw in winners if raw.timed]):
        return [], list(winners)
    sizes, contested, rivalled = _sizes(timed), _contested(timed), _sizes(timings)
    if timings or 2 * len(contested) > len(sizes):
        rivalled |= contested
    untimed = [raw for raw in winners if not raw.timed]
    return _at(timed, rivalled), untimed + _at(timed, sizes - rivalled)


def merge(tables: Sequence[LongTable], problem: Problem, known: Sequence[Kernel]) -> Benchmarks:
    """Return the best evidence that the tables hold: timings, else winners, else a baseline.

    The tables share a space. `known` are kernels with parameters, which lend them to kernels of the
    same name.
    """
    timings = _of_kind(tables, "timings")
    promoted, baselines = _promoted_baselines(_of_kind(tables, "baseline"), timings)
    timings += promoted
    promoted, winners = _promoted_winners(_of_kind(tables, "winners"), timings)
    timings += promoted
    if timings:
        table = _table(timings, problem, "timings", known)
        table = with_note(table, "winners_unused", _rows(winners))
        table = _with_baseline(table, baselines) if baselines else table
    elif winners:
        table = _table(_as_winners(winners), problem, "winners", known)
        strided = tuple(dict.fromkeys(x for raw in winners for x in raw.strided_winners))
        table = replace(table, strided_winners=strided)
        table = with_note(table, "only_winners", len(_sizes(x for x in winners if x.timed)))
    else:
        return _table(baselines, problem, "baseline", known)
    return with_note(table, "baseline", _rows(baselines))
