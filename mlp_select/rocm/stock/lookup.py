"""Look things up in a library: the pick for a call, and the solution that a kernel is.

A pick walks the selection tree for one type of call, as the runtime does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from mlp_select.errors import raise_faults
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import Kernel, match, with_distinct_names
from mlp_select.problems.predicates import can_run
from mlp_select.problems.sizes import Size, as_int32
from mlp_select.problems.workspace import UNBOUNDED, Workspace
from mlp_select.rocm import matching
from mlp_select.rocm.matching import NO_SOLUTION, Pick, PickFunction, Verdict
from mlp_select.rocm.mlp_classification import (
    LIBRARY_TYPE,
    PROBLEM_FEATURES,
    decode_network,
    logit_order,
    node_faults,
)
from mlp_select.rocm.predicates import ALWAYS, Predicate
from mlp_select.rocm.stock.conditions import (
    CallType,
    Switches,
    all_hold,
    call_verdicts,
    condition,
    for_call,
)
from mlp_select.rocm.stock.shard import Node, Shard, entries_of, reading, workspace_in

_MOST_CUS = 304  # No GPU that hipBLASLt serves has more compute units.
# TENSILE_PREDICTION_LIB skips the first rows in every build, and the second only in some.
_SKIPPED_FOR_PREDICTION = ("EqualityMatching", "RangeMatching")
_PERHAPS_SKIPPED = ("GridBasedMatching", "FreeSizeMatching")
# These are the values of the switches that change which shards a call reaches.
_SWITCH_VALUES = {"solution_selection_method": (0, 1, 2), "prediction_lib": (0, 1)}


def _children(node: Node, call: CallType) -> Iterator[tuple[Predicate, Node]]:
    """Yield the rows that this call may meet, each as its predicate and its library."""
    if node["type"] == "ProblemMap" and call.operation in node["map"]:
        yield ALWAYS, node["map"][call.operation]
    for row in node.get("rows", ()):
        kind = row["predicate"]["type"]
        is_skipped = call.switches.prediction_lib and kind in _SKIPPED_FOR_PREDICTION
        if not is_skipped and for_call(row["predicate"], call) is not False:
            yield row["predicate"], row["library"]


def leaves(node: Node, call: CallType) -> Iterator[Node]:
    """Yield the tables, networks and placeholders that this call may meet, in order."""
    if node["type"] == "ProblemMap" or "rows" in node:
        for _, child in _children(node, call):
            yield from leaves(child, call)
    else:
        yield node


def is_exact(leaf: Node) -> bool:
    """Return whether a leaf is a table that answers only for the sizes that it lists."""
    return leaf["type"] == "Matching" and leaf["distance"] == "Equality"


def is_ranges(leaf: Node) -> bool:
    """Return whether a leaf is a table that answers only within the ranges that it lists."""
    return leaf["type"] == "Matching" and leaf["distance"] == "Range"


def _passes_sizes_on(leaf: Node) -> bool:
    return is_exact(leaf) or is_ranges(leaf)


def _lazily(build: Callable[[], PickFunction]) -> PickFunction:
    built = cache(build)
    return lambda size: built()(size)


class _Needs(NamedTuple):
    """What a solution asks of a call, apart from its size."""

    serves: Verdict
    unknown_predicates: frozenset[str]
    workspace: Workspace


class Lookup:
    """A library as one problem type on one device meets it. Shards are loaded on demand.

    A `strict` one is of a build around ROCm 7.0, in which a Stream-K kernel cannot run without
    all the workspace that it asks for. Later builds run it more slowly.
    """

    def __init__(
        self,
        call: CallType,
        top: Shard,
        shard: Callable[[str], Shard],
        workspace: int,
        strict: bool = False,
    ) -> None:
        self.call, self._top, self.shard, self.workspace = call, top, shard, workspace
        self._strict = strict
        with reading(top.path):
            found = (x for x in leaves(top.library, call) if x["type"] == "Placeholder")
            self.shard_names = tuple(dict.fromkeys(str(leaf["value"]) for leaf in found))
            self._pick = self._picker(top.library, top)
        self._needs: dict[int, _Needs] = {}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Lookup, (self.call, self._top, self.shard, self.workspace, self._strict)

    def pick(self, size: Sequence[int]) -> Pick:
        """Return the solution index, -1 if there is none, or None if a row cannot be evaluated."""
        m, n, batch, k = as_int32(np.asarray(size)).tolist()
        return self._pick((m, n, batch, k))

    @cached_property
    def strict(self) -> "Lookup":
        """The same library, as a build around ROCm 7.0 would walk it."""
        return Lookup(self.call, self._top, self.shard, self.workspace, strict=True)

    def switches_that_hide(self, shard: str) -> list[str]:
        """Return the settings of the environment under which no size would reach a shard."""
        hiding = []
        for field, values in _SWITCH_VALUES.items():
            for value in values:
                call = replace(self.call, switches=self.call.switches._replace(**{field: value}))
                other = Lookup(call, self._top, self.shard, self.workspace)
                if shard not in other.open_shards:
                    hiding.append(f"{Switches.variable(field)}={value}")
        return hiding

    @cached_property
    def open_shards(self) -> tuple[str, ...]:
        """The shards that a size can reach: those up to the first that answers for any size."""
        for count, name in enumerate(self.shard_names, start=1):
            shard = self.shard(name)
            with reading(shard.path):
                if not all(map(_passes_sizes_on, leaves(shard.library, self.call))):
                    return self.shard_names[:count]
        return self.shard_names

    def shards_before(self, name: str | None) -> tuple[str, ...]:
        """Return the shards that a size meets before this one."""
        return self.shard_names[: self.shard_names.index(name)]

    def shard_of(self, index: int) -> str | None:
        """Return the name of the shard that holds a solution, or None."""
        return next((x for x in self.shard_names if index in self.shard(x).solutions), None)

    def _holder(self, index: int) -> Shard:
        if (name := self.shard_of(index)) is None:
            raise KeyError(f"solution {index}")
        return self.shard(name)

    def solution(self, index: int) -> Node:
        """Return a solution as its shard stores it."""
        return self._holder(index).solutions[index]

    def kernel(self, index: int) -> Kernel:
        """Return a solution as a kernel, under a name that other solutions may share."""
        return self._holder(index).kernel(index)

    @cached_property
    def shards(self) -> dict[str, tuple[Kernel, ...]]:
        """Each shard's kernels that serve this call. Namesakes are told apart as `name#index`."""
        indices = {
            name: [i for i in self.shard(name).solutions if self.serves(i) is not False]
            for name in self.shard_names
        }
        kernels = [self.shard(name).kernel(i) for name, own in indices.items() for i in own]
        by_index = {kernel.index: kernel for kernel in with_distinct_names(kernels)}
        return {name: tuple(by_index[i] for i in own) for name, own in indices.items()}

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        """The kernels of all shards that serve this call."""
        return tuple(kernel for kernels in self.shards.values() for kernel in kernels)

    @cached_property
    def by_index(self) -> dict[int, Kernel]:
        """The same kernels as `kernels`, by solution index."""
        return {kernel.index: kernel for kernel in self.kernels if kernel.index is not None}

    def _needs_of(self, index: int) -> _Needs:
        if index not in self._needs:
            solution = self.solution(index)
            predicates = [solution.get(f"{x}Predicate", ALWAYS) for x in ("problem", "hardware")]
            with reading(self._holder(index).path):
                verdicts = call_verdicts({"type": "And", "value": predicates}, self.call)
                self._needs[index] = _Needs(
                    all_hold(verdict for _, verdict in verdicts),
                    frozenset(name for name, verdict in verdicts if verdict is None),
                    workspace_in(solution),
                )
        return self._needs[index]

    def serves(self, index: int) -> Verdict:
        """Return whether a solution is for this type of call, whatever the size."""
        return self._needs_of(index).serves

    def unknown_predicates(self, index: int) -> frozenset[str]:
        """Return the names of a solution's predicates that cannot be evaluated here."""
        return self._needs_of(index).unknown_predicates

    def workspace_of(self, index: int) -> Workspace:
        """Return the workspace that a solution needs."""
        return self._needs_of(index).workspace

    def most_workspace(self, index: int) -> Workspace:
        """Return the workspace with which a solution runs in every build.

        For a Stream-K solution, that is a partial tile for each workgroup that can be resident.
        """
        shape, mapping = self.kernel(index).shape, self.solution(index).get("sizeMapping", {})
        if not shape.stream_k:
            return self.workspace_of(index)
        if not (shape.tile_m and shape.tile_n):
            return UNBOUNDED
        cu_count = self.call.device.cu_count or _MOST_CUS
        workgroups = cu_count * max(mapping.get("CUOccupancy", 1), 1)
        tile_bytes = shape.tile_m * shape.tile_n * mapping.get("workspaceSizePerElemC", 4)
        return self.workspace_of(index)._replace(fixed=tile_bytes * workgroups)

    def fits(self, index: int, size: Sequence[int]) -> Verdict:
        """Return whether the workspace is enough for a solution, or None if that is not known."""
        workspace = self.most_workspace(index) if self._strict else self.workspace_of(index)
        return bool(workspace.needed(size) <= self.workspace) if workspace.is_bounded else None

    def is_starved(self, index: int, size: Sequence[int]) -> bool:
        """Return whether a Stream-K solution would run a size with less workspace than it asks."""
        is_short = self.most_workspace(index).fixed > self.workspace
        return is_short and self.can_run(index, size) is not False

    def can_run(self, index: int, size: Sequence[int]) -> Verdict:
        """Return whether a solution runs a size within the workspace, or None if not known."""
        if (serves := self.serves(index)) is False or not can_run(self.kernel(index).rule, size):
            return False
        return all_hold((serves, self.fits(index, size)))

    def can_run_timed(self, index: int, size: Sequence[int]) -> bool:
        """Return whether a solution runs a size at which it was timed, within the workspace.

        The timing shows that it passes any predicate that is unknown here. It shows nothing about
        the workspace, since the benchmark may have had more.
        """
        return self.can_run(index, size) is not False and bool(self.fits(index, size))

    def _picker(self, node: Node, shard: Shard) -> PickFunction:
        if node["type"] == "ProblemMap" or "rows" in node:
            rows = [self._row(*row, shard) for row in _children(node, self.call)]
            return matching.first_answer(rows)
        if node["type"] == "Placeholder":
            return _lazily(lambda: self._shard_picker(self.shard(node["value"])))
        if node["type"] == "Single":
            self._require_own([node["index"]], shard)
            return lambda size: matching.first_that_runs([node["index"]], size, self.can_run)
        if node["type"] == "Matching":
            return self._table(node, shard)
        if node["type"] == LIBRARY_TYPE:
            return _lazily(lambda: self._network(node, shard))
        return matching.cannot_evaluate

    def _shard_picker(self, shard: Shard) -> PickFunction:
        with reading(shard.path):
            return self._picker(shard.library, shard)

    def _row(self, predicate: Predicate, node: Node, shard: Shard) -> PickFunction:
        holds, inner = condition(predicate, self.call), self._picker(node, shard)
        is_in_doubt = self.call.switches.prediction_lib and predicate["type"] in _PERHAPS_SKIPPED

        def pick(size: Size) -> Pick:
            verdict = None if is_in_doubt else holds(size)
            found = NO_SOLUTION if verdict is False else inner(size)
            return found if verdict or found == NO_SOLUTION else None

        return pick

    @staticmethod
    def _require_own(indices: Sequence[int], shard: Shard) -> None:
        if foreign := set(indices) - shard.solutions.keys():
            raise KeyError(f"solution {min(foreign)}")

    def _table(self, node: Node, shard: Shard) -> PickFunction:
        if tuple(x["type"] for x in node["properties"]) != PROBLEM_FEATURES:
            return matching.cannot_evaluate
        uses_tree = node.get("useKdTree") or self.call.switches.gridbased_kdtree
        if node["distance"] == "GridBased" and uses_tree:  # That search differs between builds.
            return matching.cannot_evaluate
        entries = entries_of(node)
        if _passes_sizes_on(node):  # The loader puts the fastest entry of a key first.
            entries = sorted(entries, key=lambda entry: -entry.get("speed", 0))
        keys, indices = ([entry[key] for entry in entries] for key in ("key", "index"))
        self._require_own(indices, shard)
        return matching.table_picker(node["distance"], keys, indices, self.can_run)

    def _network(self, node: Node, shard: Shard) -> PickFunction:
        with reading(shard.path):
            raise_faults(node_faults(node, known=shard.solutions, built=True))
            order = logit_order(
                [shard.solutions[i].get("libraryLogicIndex") for i in node["table"]],
                [f"solution {i}: libraryLogicIndex" for i in node["table"]],
            )
        table = tuple(node["table"][position] for position in order)
        selector = Selector(decode_network(node["mlp"]), tuple(map(shard.kernel, table)), table)
        return lambda size: int(selector.in_numpy.pick(size)[0])


class Found(NamedTuple):
    """Which solutions of a library some kernels are."""

    indices: list[int | None]  # Each kernel's solution index in this library, or None.
    renumbered: int  # How many kernels came from another build and were found by their names.
    by_index_alone: int  # How many kernels were taken on trust, having no solution's name.


def is_named(kernel: Kernel) -> bool:
    """Return whether a kernel has a solution's name, and not just that of its code or index."""
    return "Cij" in kernel.name


def _by_name(kernels: Sequence[Kernel], solutions: dict[int, str]) -> list[int | None]:
    """Return for each kernel the only solution that has its name, or None."""
    wanted = {kernel.plain_name for kernel in kernels}
    among = with_distinct_names([Kernel(x, index=i) for i, x in solutions.items() if x in wanted])
    positions = match([Kernel(kernel.plain_name) for kernel in kernels], among).tolist()
    return [among[position].index if position >= 0 else None for position in positions]


def find_kernels(kernels: Sequence[Kernel], lookup: Lookup, *, trust_indices: bool) -> Found:
    """Return the solution that each kernel is.

    Indices count only if they all fit this library. If one kernel's name stands at another index
    here, the kernels are from another build, and each is found only by a name that a single
    solution has. A kernel that was launched with settings of its own is never a library's solution.

    Args:
        kernels: Kernels that all come from one build.
        lookup: The library, for their problem type.
        trust_indices: Whether the caller vouches for the build, so that a kernel may be found by
            its index although it has no name.
    """
    names, code_names = {}, {}
    for shard in map(lookup.shard, lookup.shard_names):
        for index, solution in shard.solutions.items():
            names[index], code_names[index] = shard.name_of(index), solution.get("kernelName")
    known = {*names.values(), *code_names.values()}

    def is_at_its_index(kernel: Kernel) -> bool:
        index = kernel.index
        return index in names and kernel.plain_name in (names[index], code_names[index])

    is_other_build = any(
        kernel.plain_name in known and kernel.index is not None and not is_at_its_index(kernel)
        for kernel in kernels
    )
    indices: list[int | None] = []
    renumbered = by_index_alone = 0
    for kernel, namesake in zip(kernels, _by_name(kernels, names), strict=True):
        found = None
        if kernel.launch:
            pass
        elif is_at_its_index(kernel) and not is_other_build:
            found = kernel.index
        elif namesake is not None:
            found = namesake
            renumbered += kernel.index not in (None, namesake)
        elif (
            trust_indices and not is_other_build and kernel.index in names and not is_named(kernel)
        ):
            found = kernel.index
            by_index_alone += 1
        indices.append(found if found is not None and lookup.serves(found) is not False else None)
    return Found(indices, renumbered, by_index_alone)
