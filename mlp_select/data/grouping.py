"""Grouping the raw tables that are of one problem type on one device."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlp_select.data.raw_table import RawTable
from mlp_select.errors import InputError
from mlp_select.problems.dimensions import Dimension
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.space import Space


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


def group(raw_tables: Sequence[RawTable]) -> dict[Problem, list[RawTable]]:
    """Return the raw tables by problem type and GPU.

    A raw table that leaves something unknown joins the one group that it agrees with.
    """
    by_problem = defaultdict(list)
    for raw in raw_tables:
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
    grouped: dict[Problem, list[RawTable]] = {x: [] for x in sorted(problem_of.values())}
    for raw in raw_tables:
        grouped[problem_of[raw.problem]].append(raw)
    return grouped


def in_one_space(raw_tables: Sequence[RawTable]) -> list[RawTable]:
    """Return one group's tables encoded for one space, which has just their own categories."""
    if all(raw.space.is_gemm for raw in raw_tables):
        return list(raw_tables)
    if len({raw.is_rate for raw in raw_tables if raw.kind == "timings" or raw.timed}) > 1:
        raise InputError("with named dimensions, a table of times cannot join a table of rates")
    values: dict[str, list[object]] = defaultdict(list)
    for raw in raw_tables:
        for dimension, codes in zip(raw.space.dimensions, raw.sizes.T, strict=True):
            values[dimension.name.casefold()] += map(dimension.decode, np.unique(codes).tolist())

    def dimension_for(name: str) -> Dimension:
        # Numerals stay categories, unless they are so only for words in another group's rows.
        own, texts = values[name.casefold()], set(map(str, values[name.casefold()]))
        stated = (x for raw in raw_tables for x in raw.space.dimensions if x.name == name)
        is_category = any(x.categories and texts >= set(x.categories) for x in stated)
        return Dimension.typed(name, own) if is_category else Dimension.of(name, own)

    space = Space(tuple(map(dimension_for, raw_tables[0].space.names)))
    return [replace(x, sizes=space.recode(x.sizes, x.space), space=space) for x in raw_tables]
