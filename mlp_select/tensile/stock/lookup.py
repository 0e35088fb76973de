"""Walking the selection tree for one kind of call, as the runtime does."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property

import numpy as np

from mlp_select.errors import raise_faults
from mlp_select.gemm.kernels import Kernel, with_distinct_names
from mlp_select.gemm.predicates import can_run
from mlp_select.gemm.sizes import Size, as_int32
from mlp_select.gemm.workspace import Workspace
from mlp_select.inference import numpy_pick
from mlp_select.inference.selector import Selector
from mlp_select.tensile import matching
from mlp_select.tensile.library import decode_network, logit_order
from mlp_select.tensile.matching import NO_SOLUTION, Pick, Picker, Verdict
from mlp_select.tensile.stock.call import Call
from mlp_select.tensile.stock.conditions import condition, for_call, serves
from mlp_select.tensile.stock.shard import Node, Shard, reading, workspace_in
from mlp_select.tensile.validation import LIBRARY_TYPE, PROBLEM_FEATURES, node_faults

_ALWAYS = {"type": "TruePred"}


def _children(node: Node, call: Call) -> Iterator[tuple[Node, Node]]:
    """The rows that this call may meet, each as its predicate and its library."""
    if node["type"] == "ProblemMap" and call.operation in node["map"]:
        yield _ALWAYS, node["map"][call.operation]
    for row in node.get("rows", ()):
        if for_call(row["predicate"], call) is not False:
            yield row["predicate"], row["library"]


def leaves(node: Node, call: Call) -> Iterator[Node]:
    """The tables, networks and placeholders that this call may meet, in order."""
    if node["type"] == "ProblemMap" or "rows" in node:
        for _, child in _children(node, call):
            yield from leaves(child, call)
    else:
        yield node


def is_exact(leaf: Node) -> bool:
    return leaf["type"] == "Matching" and leaf["distance"] == "Equality"


def _passes_sizes_on(leaf: Node) -> bool:
    return leaf["type"] == "Matching" and leaf["distance"] in ("Equality", "Range")


def _lazily(build: Callable[[], Picker]) -> Picker:
    built = cache(build)
    return lambda size: built()(size)


class Lookup:
    """A library, for one problem type on one device. Shards are loaded as they are reached."""

    def __init__(
        self, call: Call, top: Shard, shard: Callable[[str], Shard], workspace: int
    ) -> None:
        self.call, self.shard, self.workspace = call, shard, workspace
        with reading(top.path):
            found = (x for x in leaves(top.library, call) if x["type"] == "Placeholder")
            self.shard_names = tuple(dict.fromkeys(str(leaf["value"]) for leaf in found))
            self._pick = self._picker(top.library, top)
        self._terms: dict[int, tuple[Verdict, Workspace]] = {}

    def pick(self, size: Sequence[int]) -> Pick:
        """The solution index; -1 if there is none; None if a row cannot be evaluated."""
        m, n, batch, k = as_int32(np.asarray(size)).tolist()
        return self._pick((m, n, batch, k))

    @cached_property
    def open_shards(self) -> tuple[str, ...]:
        """The shards that a size can reach: up to the first that answers for any size."""
        for count, name in enumerate(self.shard_names, start=1):
            shard = self.shard(name)
            with reading(shard.path):
                if not all(map(_passes_sizes_on, leaves(shard.library, self.call))):
                    return self.shard_names[:count]
        return self.shard_names

    def shard_of(self, index: int) -> str | None:
        """The name of the shard that holds a solution."""
        return next((x for x in self.shard_names if index in self.shard(x).solutions), None)

    def _holder(self, index: int) -> Shard:
        if (name := self.shard_of(index)) is None:
            raise KeyError(f"solution {index}")
        return self.shard(name)

    def solution(self, index: int) -> Node:
        return self._holder(index).solutions[index]

    def kernel(self, index: int) -> Kernel:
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
        return tuple(kernel for kernels in self.shards.values() for kernel in kernels)

    @cached_property
    def by_index(self) -> dict[int, Kernel]:
        return {kernel.index: kernel for kernel in self.kernels if kernel.index is not None}

    def _terms_of(self, index: int) -> tuple[Verdict, Workspace]:
        if index not in self._terms:
            solution = self.solution(index)
            predicates = [solution.get(f"{x}Predicate", _ALWAYS) for x in ("problem", "hardware")]
            with reading(self._holder(index).path):
                verdict = serves({"type": "And", "value": predicates}, self.call)
                self._terms[index] = verdict, workspace_in(solution, self.call.device.cu_count)
        return self._terms[index]

    def serves(self, index: int) -> Verdict:
        """Whether a solution is for this kind of call, whatever the size."""
        return self._terms_of(index)[0]

    def workspace_of(self, index: int) -> Workspace:
        return self._terms_of(index)[1]

    def can_run(self, index: int, size: Sequence[int]) -> Verdict:
        """Whether a solution accepts the size within the workspace; None if that is not known."""
        verdict, workspace = self._terms_of(index)
        if verdict is False or not can_run(self.kernel(index).rule, size):
            return False
        if workspace.needed(size) <= self.workspace:
            return verdict
        return None if workspace.fixed else False  # `fixed` is a bound, not the need itself

    def _picker(self, node: Node, shard: Shard) -> Picker:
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

    def _shard_picker(self, shard: Shard) -> Picker:
        with reading(shard.path):
            return self._picker(shard.library, shard)

    def _row(self, predicate: Node, node: Node, shard: Shard) -> Picker:
        holds, inner = condition(predicate, self.call), self._picker(node, shard)

        def pick(size: Size) -> Pick:
            verdict = holds(size)
            found = NO_SOLUTION if verdict is False else inner(size)
            return found if verdict or found == NO_SOLUTION else None

        return pick

    @staticmethod
    def _require_own(indices: Sequence[int], shard: Shard) -> None:
        if foreign := set(indices) - shard.solutions.keys():
            raise KeyError(f"solution {min(foreign)}")

    def _table(self, node: Node, shard: Shard) -> Picker:
        if tuple(x["type"] for x in node["properties"]) != PROBLEM_FEATURES:
            return matching.cannot_evaluate
        keys, indices = ([entry[key] for entry in node["table"]] for key in ("key", "index"))
        self._require_own(indices, shard)
        return matching.table_picker(node["distance"], keys, indices, self.can_run)

    def _network(self, node: Node, shard: Shard) -> Picker:
        with reading(shard.path):
            raise_faults(node_faults(node, known=shard.solutions, built=True))
            order = logit_order(
                [shard.solutions[i].get("libraryLogicIndex") for i in node["table"]],
                [f"solution {i}: libraryLogicIndex" for i in node["table"]],
            )
        table = tuple(node["table"][position] for position in order)
        selector = Selector(decode_network(node["mlp"]), tuple(map(shard.kernel, table)), table)
        return lambda size: int(numpy_pick.pick(selector, size)[0])
