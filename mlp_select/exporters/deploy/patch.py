"""Encode our rows as Tensile's nodes, and put them before the stock rows of their shards."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlp_select.exporters.deploy.placement import Placement
from mlp_select.exporters.deploy.tiers import Tier
from mlp_select.gemm.sizes import INT32_MAX, Size
from mlp_select.inference.selector import Selector
from mlp_select.network.ranges import Box
from mlp_select.network.weights import Layer
from mlp_select.tensile.library import encode_node
from mlp_select.tensile.predicates import ALWAYS, Predicate, problem_terms
from mlp_select.tensile.stock.call import narrowing
from mlp_select.tensile.stock.conditions import for_call
from mlp_select.tensile.stock.lookup import Lookup, is_exact
from mlp_select.tensile.stock.shard import Node, Shard, reading
from mlp_select.tensile.validation import PROBLEM_FEATURES

_NEVER_PICKED = -1e6  # This is the logit of a kernel that only another network of the shard has.

ExactEntries = Mapping[Size, tuple[int, float]]  # Each size has a solution index and its speed.


@dataclass(frozen=True, eq=False)
class Plan:
    """What one selector adds to a library."""

    placement: Placement
    order: Sequence[int]  # The solutions of all the networks in its shard, by logit.
    tiers: Sequence[Tier]
    exact: ExactEntries
    left_out: Collection[Size]  # Sizes that the network's rows turn away, so that stock picks.
    guards: Sequence[Predicate]  # Predicates that turn away the calls of other selectors.
    notes: tuple[str, ...]

    @property
    def most_kernels(self) -> int:
        """The number of kernels in the longest tier."""
        return max((tier.kernels for tier in self.tiers), default=0)


def guards_against(placement: Placement, others: Iterable[Placement]) -> list[Predicate]:
    """Return the predicates that pass this selector's calls and fail those of the `others`."""
    calls = [other.lookup.call for other in others]
    predicates = narrowing(placement.lookup.call)
    return [x for x in predicates if any(for_call(x, call) is False for call in calls)]


def _all_of(predicates: Iterable[Predicate]) -> Node:
    distinct = {json.dumps(predicate, sort_keys=True): predicate for predicate in predicates}
    return {"type": "And", "value": list(distinct.values())}


def _within(box: Box) -> Iterator[Predicate]:
    for index, (low, high) in enumerate(zip(box.low, box.high, strict=True)):
        value = {"min": low} if high >= INT32_MAX else {"min": low, "max": high + 1}
        yield {"type": "SizeInRange", "index": index, "value": value}


def _network_node(placement: Placement, solutions: tuple[int, ...], tier: Tier) -> Node:
    selector = placement.selector
    network = selector.network
    if selector.ranges is not None and tier.range is not None:
        network = selector.ranges.folded(network, tier.range)
    columns = np.array([placement.logit_of.get(index, -1) for index in solutions])
    kernel, bias = (np.asarray(x)[..., columns] for x in network.dense)
    kernel[:, columns < 0], bias[columns < 0] = 0, _NEVER_PICKED
    kernels = tuple(map(placement.lookup.kernel, solutions))
    node = encode_node(Selector(network._replace(dense=Layer(kernel, bias)), kernels, solutions))
    return {**node, "table": sorted(solutions)}


def _network_row(plan: Plan, tier: Tier) -> Node:
    solutions = tuple(plan.order[: tier.kernels])
    predicates = [*_within(tier.box), *plan.guards]
    for index in solutions:
        predicates += problem_terms(plan.placement.lookup.solution(index))
    predicates += [
        {"type": "Not", "value": _all_of(_within(Box(size, size)))}
        for size in plan.left_out
        if tier.box.holds(size)
    ]
    return {
        "predicate": _all_of(predicates),
        "library": _network_node(plan.placement, solutions, tier),
    }


def _exact_row(entries: ExactEntries, guards: Sequence[Predicate]) -> Node:
    table = [
        {"key": list(size), "index": index, "speed": speed}
        for size, (index, speed) in sorted(entries.items())
    ]
    # The stock tables' predicate, EqualityMatching, is not used. Under TENSILE_PREDICTION_LIB or
    # dynamic Stream-K the runtime skips such rows, and the network would answer in their place.
    return {
        "predicate": _all_of(guards) if guards else ALWAYS,
        "library": {
            "type": "Matching",
            "properties": [{"type": name, "index": 0} for name in PROBLEM_FEATURES],
            "table": table,
            "distance": "Equality",
        },
    }


def _without_entries(node: Node, sizes: Collection[Size]) -> Node:
    if "rows" in node:
        rows = [{**row, "library": _without_entries(row["library"], sizes)} for row in node["rows"]]
        return {**node, "rows": rows}
    if not is_exact(node):
        return node
    return {**node, "table": [entry for entry in node["table"] if tuple(entry["key"]) not in sizes]}


def _with_rows(library: Node, rows: Sequence[Node]) -> Node:
    if library["type"] == "Problem":
        return {**library, "rows": [*rows, *library["rows"]]}
    stock = {"predicate": ALWAYS, "library": library}
    return {"type": "Problem", "rows": [*rows, stock]}


class Patch:
    """The changes to a library's shards. Rows are tried in the order in which they are added."""

    def __init__(self) -> None:
        self._rows: dict[Shard, list[Node]] = defaultdict(list)
        self._removed: dict[Shard, set[Size]] = defaultdict(set)
        self._logits: dict[Shard, dict[int, int]] = defaultdict(dict)

    def add_exact(self, lookup: Lookup, exact: ExactEntries, guards: Sequence[Predicate]) -> None:
        """Add each entry to its solution's shard, and remove its size from the earlier shards."""
        entries: dict[str | None, dict[Size, tuple[int, float]]] = defaultdict(dict)
        for size, entry in exact.items():
            name = lookup.shard_of(entry[0])
            entries[name][size] = entry
            for earlier in lookup.shard_names[: lookup.shard_names.index(name)]:
                self._removed[lookup.shard(earlier)].add(size)
        for name in (name for name in lookup.shard_names if name in entries):
            self._rows[lookup.shard(name)].append(_exact_row(entries[name], guards))

    def add_plan(self, plan: Plan) -> None:
        """Add a selector's exact entries, and then the rows of its network."""
        lookup = plan.placement.lookup
        self.add_exact(lookup, plan.exact, plan.guards)
        if plan.tiers:
            shard = lookup.shard(plan.placement.shard)
            self._rows[shard] += [_network_row(plan, tier) for tier in plan.tiers]
            self._logits[shard] = {index: logit for logit, index in enumerate(plan.order)}

    def contents(self) -> dict[str, bytes]:
        """Return the new content of each shard that changes, by file name."""
        contents = {}
        for shard in dict.fromkeys([*self._rows, *self._removed]):
            with reading(shard.path):
                library = _without_entries(shard.library, self._removed[shard])
                if self._rows[shard] or library != shard.library:
                    library = _with_rows(library, self._rows[shard])
                    contents[shard.path.name] = shard.patched(library, self._logits[shard])
        return contents


def patched_shards(plans: Iterable[Plan]) -> dict[str, bytes]:
    """Return the new content of each shard that these plans change, by file name."""
    patch = Patch()
    # Rows for calls with more features would also answer those with fewer, so the latter go first.
    for plan in sorted(plans, key=lambda x: -len(x.guards)):
        patch.add_plan(plan)
    return patch.contents()
