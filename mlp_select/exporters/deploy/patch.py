"""Encode our rows as Tensile's nodes, and put them before the stock rows of their shards."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlp_select.exporters.deploy.placement import Placement
from mlp_select.exporters.deploy.tiers import Tier
from mlp_select.model.network import Box, Layer
from mlp_select.model.selector import Selector
from mlp_select.problems.sizes import INT32_MAX, Size
from mlp_select.rocm.matching import NO_SOLUTION, table_picker
from mlp_select.rocm.mlp_classification import PROBLEM_FEATURES, encode_node
from mlp_select.rocm.predicates import ALWAYS, Predicate, launch_terms, problem_terms
from mlp_select.rocm.stock.conditions import for_call, narrowing
from mlp_select.rocm.stock.lookup import Lookup, is_exact, is_ranges
from mlp_select.rocm.stock.shard import Node, Shard, entries_of, reading, with_entries

_NEVER_PICKED = -1e6  # This is the logit of a kernel that only another network of the shard has.
_UNCALLED_M = 2**40  # No call has an M this large.

ExactEntries = Mapping[Size, tuple[int, float]]  # Each size has a solution index and its speed.


@dataclass(frozen=True, eq=False)
class Plan:
    """What one selector adds to a library."""

    placement: Placement
    order: Sequence[int]  # The solutions of all the networks in its shard, by logit.
    tiers: Sequence[Tier]
    exact: ExactEntries
    left_out: Collection[Box]  # Sizes that the network's rows turn away, so that stock picks.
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


def _outside(box: Box) -> Predicate:
    return {"type": "Not", "value": _all_of(_within(box))}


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
        solution = plan.placement.lookup.solution(index)
        predicates += [*problem_terms(solution), *launch_terms(solution)]
    predicates += [_outside(box) for box in plan.left_out if box.intersection(tier.box)]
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


def _with_keys_moved(table: Node, sizes: Collection[Size]) -> Node:
    """Return an exact table whose entries for these sizes have a key that no call has.

    They are not removed. Builds around ROCm 7.0 crash on an empty table, and a solution that no
    table names leaves the list of all solutions, from which TunableOp takes its candidates.
    """
    entries = entries_of(table)
    moved = [
        {**entry, "key": [_UNCALLED_M + entry["key"][0], *entry["key"][1:]]}
        if tuple(entry["key"]) in sizes
        else entry
        for entry in entries
    ]
    return table if moved == entries else with_entries(table, moved)


def _with_sizes_barred(table: Node, sizes: Collection[Size]) -> Node:
    """Return a table of ranges below a row that turns these sizes away.

    The row above it keeps its predicate, by whose type the runtime knows when to skip it.
    """
    keys = [entry["key"] for entry in entries_of(table)]
    answers = table_picker("Range", keys, [0] * len(keys), lambda index, size: True)
    held = [_outside(Box(x, x)) for x in sorted(sizes) if answers(x) != NO_SOLUTION]
    row = {"predicate": _all_of(held), "library": table}
    return {"type": "Problem", "rows": [row]} if held else table


def _passing_on(node: Node, sizes: Collection[Size]) -> Node:
    """Return a stock tree whose exact tables and ranges no longer answer for these sizes."""
    if "rows" in node:
        rows = [{**row, "library": _passing_on(row["library"], sizes)} for row in node["rows"]]
        return {**node, "rows": rows}
    if is_exact(node):
        return _with_keys_moved(node, sizes)
    return _with_sizes_barred(node, sizes) if is_ranges(node) else node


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
        """Add each entry to its solution's shard, and make the earlier shards pass its size on."""
        entries: dict[str | None, dict[Size, tuple[int, float]]] = defaultdict(dict)
        for size, entry in exact.items():
            name = lookup.shard_of(entry[0])
            entries[name][size] = entry
            for earlier in lookup.shards_before(name):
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
                library = _passing_on(shard.library, self._removed[shard])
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
