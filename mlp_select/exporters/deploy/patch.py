"""Write the deployed folder: the patched shards, the install's other files, and a manifest.

Our rows are encoded as Tensile's nodes, and put before the stock rows of their shards. `tune` also
makes throwaway copies of an install in this way, so that the library itself launches a solution.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlp_select.errors import InputError, option
from mlp_select.exporters.deploy.placement import Placement
from mlp_select.exporters.deploy.tiers import Tier, multiples_of
from mlp_select.files.atomic import CopyOf, check_folder, resolved, write_folder
from mlp_select.files.packed import ZLIB
from mlp_select.model.network import Box, Layer
from mlp_select.model.selector import Selector
from mlp_select.problems.sizes import INT32_MAX, Size
from mlp_select.rocm.matching import NO_SOLUTION, table_picker
from mlp_select.rocm.mlp_classification import PROBLEM_FEATURES, encode_node
from mlp_select.rocm.predicates import ALWAYS, Predicate, launch_terms, problem_terms
from mlp_select.rocm.stock.conditions import for_call, narrowing
from mlp_select.rocm.stock.folder import (
    MANIFEST,
    FileState,
    Manifest,
    StockLibrary,
    encode_manifest,
    is_for,
    read_manifest,
)
from mlp_select.rocm.stock.lookup import Lookup, is_exact, is_ranges
from mlp_select.rocm.stock.shard import Node, Shard, entries_of, reading, with_entries

_NEVER_PICKED = -1e6  # This is the logit of a kernel that only another network of the shard has.
_UNCALLED_M = 2**40  # No call has an M this large.
# These predicates hold M, N, the batch and K to a multiple.
_MULTIPLE = (
    {"type": "Free0SizeMultiple", "index": 0},
    {"type": "Free1SizeMultiple", "index": 0},
    {"type": "BatchSizeMultiple", "index": 0},
    {"type": "BoundSizeMultiple", "index": -1},
)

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
        multiples = multiples_of(plan.placement, index)
        predicates += [{**_MULTIPLE[i], "value": x} for i, x in multiples]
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


def _real_folders(install: StockLibrary) -> set[Path]:
    """Return the folders that really hold the install, which may be named through links."""
    named = {install.root, *install.folders.values()}
    linked = (x for folder in install.folders.values() for x in folder.iterdir() if x.is_symlink())
    real = {folder.resolve() for folder in named} | {resolved(x).parent for x in linked}
    return real | {folder.parent for folder in real if folder.name.startswith("gfx")}


def replaceable_files(output: Path, install: StockLibrary, *, force: bool) -> set[str]:
    """Return the names that an earlier deployment left in `output`.

    Raises:
        InputError: `output` overlaps the install, or holds files that are not ours.
    """
    check_folder(output)
    target = resolved(output)
    for folder in sorted(_real_folders(install)):
        if target.is_relative_to(folder) or folder.is_relative_to(target):
            raise InputError(
                f"{output}: overlaps the install {folder}, which is never written to; "
                "name a folder elsewhere"
            )
    if not output.exists():
        return set()
    if manifest := read_manifest(output):
        # A folder of links also has those to other GPUs' files, which the manifest does not list.
        others = (x for x in output.iterdir() if not is_for(x.name, manifest.architecture))
        return {MANIFEST, *manifest.files, *(x.name for x in others if x.is_symlink())}
    if any(output.rglob("TensileLibrary*")):
        raise InputError(f"{output}: holds a library that we did not deploy; name another folder")
    if not force and any(output.iterdir()):
        raise InputError(
            f"{output}: holds other files; pass {option('force', True)} to deploy beside them"
        )
    return set()


def _manifest(
    install: StockLibrary,
    architecture: str,
    patched: Mapping[str, bytes],
    details: Mapping[str, object],
) -> Manifest:
    def state(path: Path) -> FileState:
        if not path.is_file():
            return {}
        return {"bytes": path.stat().st_size, "sha256": install.digest(path)}

    source = install.folders[architecture]
    return Manifest(
        Path(os.path.abspath(source)),  # noqa: PTH100 (An upgrade may point a link in it elsewhere.)
        architecture,
        {x.name: state(x) for x in sorted(source.iterdir()) if is_for(x.name, architecture)},
        {
            name: {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
            for name, content in sorted(patched.items())
        },
        dict(details),
    )


def write_deployment(
    output: Path,
    install: StockLibrary,
    architecture: str,
    patched: Mapping[str, bytes],
    *,
    link: bool,
    replaces: Collection[str],
    details: Mapping[str, object],
) -> None:
    """Write the deployed folder, whole or not at all.

    Args:
        output: The folder to write.
        install: The library that it is a copy of.
        architecture: The GPU that it serves.
        patched: The new content of the shards that change, by file name.
        link: Whether to link to all of the install's other files, and not to copy this GPU's.
        replaces: What `replaceable_files` returned.
        details: What the manifest records about the selectors.
    """
    files: dict[str, bytes | Path | CopyOf] = {
        path.name: path if link else CopyOf(path)
        for path in sorted(install.folders[architecture].resolve().iterdir())
        if link or is_for(path.name, architecture)
    }
    for name in patched:
        files.pop(name.removesuffix(ZLIB), None)  # The loader would ignore an uncompressed twin.
    files.update(patched)
    files[MANIFEST] = encode_manifest(_manifest(install, architecture, patched, details))
    if output.exists() and (
        taken := {x.name for x in output.iterdir()} & files.keys() - {*replaces}
    ):
        raise InputError(f"{output}: holds a {min(taken)} that we did not write; move it away")
    write_folder(output, files, replaces=replaces)


def probe_copy(
    install: StockLibrary, lookup: Lookup, entries: Mapping[Size, int], folder: Path
) -> None:
    """Write a folder of links to the install, in which each of these sizes gets this solution.

    The entries are added just as `deploy` adds them. Each solution must be in an open shard.
    """
    patch = Patch()
    patch.add_exact(lookup, {size: (index, 0.0) for size, index in entries.items()}, guards=())
    write_deployment(
        folder,
        install,
        lookup.call.device.architecture,
        patch.contents(),
        link=True,
        replaces=replaceable_files(folder, install, force=False),
        details={},
    )
