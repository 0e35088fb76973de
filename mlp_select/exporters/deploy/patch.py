"""Our rows as Tensile's nodes, put before the stock rows of their shards."""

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
from mlp_select.tensile.stock.call import Predicate, narrowing
from mlp_select.tensile.stock.conditions import for_call, terms
from mlp_select.tensile.stock.lookup import is_exact
from mlp_select.tensile.stock.shard import Node, Shard, reading
from mlp_select.tensile.validation import PROBLEM_FEATURES

_NEVER_PICKED = -1e6  # the logit of a kernel that only another network of the shard has


@dataclass(frozen=True, eq=False)
class Plan:
    """What one selector adds to a library."""

    placement: Placement
    order: Sequence[int]  # the solutions of all the networks in its shard, by logit
    tiers: Sequence[Tier]
    exact: Mapping[Size, tuple[int, float]]  # a solution and its speed
    left_out: Collection[Size]  # sizes that must get the stock pick, but cannot by an exact entry
    guards: Sequence[Predicate]  # turn away the calls that another selector is for
    notes: tuple[str, ...]

    @property
    def most_kernels(self) -> int:
        return max((tier.kernels for tier in self.tiers), default=0)


def guards_against(placement: Placement, others: Iterable[Placement]) -> list[Predicate]:
    """A row answers every call that reaches its shard, unless these tell the calls apart."""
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
        own = plan.placement.lookup.solution(index).get("problemPredicate", {"type": "TruePred"})
        predicates += terms(own)
    predicates += [
        {"type": "Not", "value": _all_of(_within(Box(size, size)))}
        for size in plan.left_out
        if tier.box.holds(size)
    ]
    return {
        "predicate": _all_of(predicates),
        "library": _network_node(plan.placement, solutions, tier),
    }


def _exact_row(entries: Mapping[Size, tuple[int, float]], guards: Sequence[Predicate]) -> Node:
    table = [
        {"key": list(size), "index": index, "speed": speed}
        for size, (index, speed) in sorted(entries.items())
    ]
    return {
        "predicate": _all_of(guards) if guards else {"type": "EqualityMatching"},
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
    stock = {"predicate": {"type": "TruePred"}, "library": library}
    return {"type": "Problem", "rows": [*rows, stock]}


def patched_shards(plans: Sequence[Plan]) -> dict[Shard, bytes]:
    """The new content of each shard that changes."""
    rows: dict[Shard, list[Node]] = defaultdict(list)
    overridden: dict[Shard, set[Size]] = defaultdict(set)
    logits: dict[Shard, dict[int, int]] = defaultdict(dict)
    # A kernel for calls with more features also serves those with fewer, so those go first.
    for plan in sorted(plans, key=lambda x: -len(x.guards)):
        lookup = plan.placement.lookup
        entries: dict[str | None, dict[Size, tuple[int, float]]] = defaultdict(dict)
        for size, entry in plan.exact.items():
            name = lookup.shard_of(entry[0])
            entries[name][size] = entry
            for earlier in lookup.shard_names[: lookup.shard_names.index(name)]:
                overridden[lookup.shard(earlier)].add(size)
        for name in (name for name in lookup.shard_names if name in entries):
            rows[lookup.shard(name)].append(_exact_row(entries[name], plan.guards))
        if plan.tiers:
            shard = lookup.shard(plan.placement.shard)
            rows[shard] += [_network_row(plan, tier) for tier in plan.tiers]
            logits[shard] = {index: logit for logit, index in enumerate(plan.order)}

    contents = {}
    for shard in dict.fromkeys([*rows, *overridden]):
        with reading(shard.path):
            library = _without_entries(shard.library, overridden[shard])
            if rows[shard] or library != shard.library:
                contents[shard] = shard.patched(_with_rows(library, rows[shard]), logits[shard])
    return contents
