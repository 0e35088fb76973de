"""Which raw tables are of one problem type on one device."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mlp_select.data.raw_table import RawTable
from mlp_select.gemm.problem import Problem


@dataclass
class _Group:
    problem: Problem
    members: list[Problem]
    names: set[str]  # of its kernels
    is_library: bool  # it has a logic file, in which no CU count means any, not an unknown one

    def takes(self, other: "_Group") -> bool:
        """A table that does not even know its transposes must also share a kernel's name."""
        own, problem = other.problem, self.problem
        if self.is_library and other.is_library and own.cu_count != problem.cu_count:
            return False
        if any(own.family == member.family for member in self.members if member.family):
            problem = replace(problem, family=own.family)
        return own.agrees_with(problem) and bool(own.transposes or self.names & other.names)

    def add(self, other: "_Group") -> None:
        """What the calls used says more about timings than what the kernels offer."""
        own = other.problem
        if self.problem.built and own.epilogue and not own.built:
            self.problem = replace(self.problem, epilogue="", built=False)
        self.problem |= own
        self.members.append(own)
        self.names |= other.names
        self.is_library |= other.is_library


def _home(table: _Group, groups: Sequence[_Group]) -> _Group | None:
    """The one group that takes the table. Shared kernels, then the epilogue, settle a doubt."""
    fitting = [x for x in groups if x.takes(table)]
    preferences: list[Callable[[_Group], bool]] = [
        lambda x: not x.names.isdisjoint(table.names),
        lambda x: x.problem.epilogue == table.problem.epilogue,
    ]
    for is_preferred in preferences:
        fitting = [x for x in fitting if is_preferred(x)] or fitting
    return fitting[0] if len(fitting) == 1 else None


def group(raw_tables: Sequence[RawTable]) -> dict[Problem, list[RawTable]]:
    """The raw tables by problem type and GPU.

    A raw table that leaves something unknown joins the one group that it agrees with.
    """
    by_problem = defaultdict(list)
    for raw in raw_tables:
        by_problem[raw.problem].append(raw)
    groups: list[_Group] = []
    for own in sorted(by_problem, key=lambda x: (not x.built, not x.family, x.fields.count(""), x)):
        names = {kernel.name for raw in by_problem[own] for kernel in raw.kernels}
        is_library = own.built and any(raw.kind == "winners" for raw in by_problem[own])
        table = _Group(own, [own], names, is_library)
        if home := _home(table, groups):
            home.add(table)
        else:
            groups.append(table)
    problem_of = {member: x.problem for x in groups for member in x.members}
    grouped: dict[Problem, list[RawTable]] = {x: [] for x in sorted(problem_of.values())}
    for raw in raw_tables:
        grouped[problem_of[raw.problem]].append(raw)
    return grouped
