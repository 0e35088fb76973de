"""List what a library holds, from the top of its tree and the first bytes of each shard."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from mlp_select.errors import InputError, option
from mlp_select.files.packed import ZLIB
from mlp_select.gemm.device import Device
from mlp_select.gemm.elements import element_type, type_label
from mlp_select.gemm.epilogue import label
from mlp_select.gemm.problem import MOST_LISTED, Problem, listing
from mlp_select.tensile.predicates import Predicate, terms
from mlp_select.tensile.stock.call import features_of
from mlp_select.tensile.stock.folder import StockLibrary
from mlp_select.tensile.stock.shard import Node, Shard, reading

_HEAD_BYTES = 4096


class ShardEntry(NamedTuple):
    """A shard, and the problem type that leads to it."""

    problem: Problem  # Its epilogue is what the shard is built with. Calls may use less of it.
    shard: str


def _values(predicate: Predicate) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for term in terms(predicate):
        alternatives = term["value"] if term["type"] == "Or" else [term]
        values |= {x["type"]: x.get("value") for x in reversed(alternatives)}
    return values


def _placeholders(node: Node, values: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each shard's name, with the values of the predicates on the way to it."""
    if node["type"] == "Placeholder":
        yield str(node["value"]), values
    for operation, child in node.get("map", {}).items():
        yield from _placeholders(child, {**values, "operation": operation})
    for row in node.get("rows", ()):
        yield from _placeholders(row["library"], values | _values(row["predicate"]))


def _problem(architecture: str, values: dict[str, Any]) -> Problem:
    operation = values.get("operation", "")
    transposes = ("T" if "_Alik" in operation else "N") + ("T" if "_Bjlk" in operation else "N")
    a, b, _, out, *inputs = (element_type(x).label for x in values.get("TypesEqual", [""] * 4))
    features = features_of(values)
    if a == b and inputs and inputs[0] != a:
        features.append(f"f32_{inputs[0]}")
    chip = values.get("PciChipId", values.get("PciChipID"))
    names = () if chip is None else (f"Device {chip:04x}",)
    device = Device(architecture, cu_count=values.get("CUCount"), names=names)
    epilogue = label(features)
    return Problem(transposes, type_label(a, b, out), epilogue=epilogue, device=device)


def entries(library: StockLibrary, architecture: str) -> list[ShardEntry]:
    """Return the shards that the library has for an architecture, without loading them."""
    top = library.top(architecture)
    with reading(top.path):
        found = _placeholders(top.library, {})
        return list(dict.fromkeys(ShardEntry(_problem(architecture, x), name) for name, x in found))


def count_solutions(path: Path) -> int:
    """Count a shard's solutions. In the usual layout the first bytes of the file tell."""
    with suppress(OSError, ValueError, zlib.error, msgpack.OutOfData), path.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
        unpacker = msgpack.Unpacker()
        unpacker.feed(zlib.decompressobj().decompress(head) if path.suffix == ZLIB else head)
        if unpacker.read_map_header() and unpacker.unpack() == "solutions":
            return int(unpacker.read_array_header())
    return len(Shard(path).solutions)


def completed(problem: Problem, library: StockLibrary) -> Problem:
    """Fill in the problem's transposes and types, if the library leaves only one choice."""
    if problem.transposes and problem.types:
        return problem
    architecture = library.architecture(problem.gpu)
    wanted, device = Problem(problem.transposes, problem.types), Device(architecture)
    offered = {
        Problem(x.transposes, x.types, device=device)
        for x, _ in entries(library, architecture)
        if wanted.agrees_with(x)
    }
    if len(offered) != 1:
        choices = f":\n{listing(sorted(offered)[:MOST_LISTED])}" if offered else ""
        raise InputError(
            f"{library.root} has {len(offered)} such problem types. Name the transposes and the "
            f"types with {option('problem_type')}; `inspect` lists them all{choices}"
        )
    return problem | offered.pop()
