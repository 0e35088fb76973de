"""A plain walker of a hipBLASLt library folder, written from TensileLite's source and the specs.

It shares no code with the product, so it can disagree with it.
"""

import math
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgpack

TYPES = {"f16_r": "Half", "bf16_r": "BFloat16", "f32_r": "Float", "f64_r": "Double"}
TYPES |= {"f8_r": "Float8", "f8_fnuz_r": "Float8_fnuz", "i8_r": "Int8", "i32_r": "Int32"}
SCALES = {0: "", 1: "Scalar", 2: "Vector"}
OFF_FOR_US = ("UseE", "UseGradient", "GroupedGemm", "Sparse", "AmaxDCheck", "UseGateResidual")
OFF_FOR_US += ("SwizzleTensorA", "SwizzleTensorB", "FusedGemmA2A", "FusedA2A")


class Query(NamedTuple):
    """One GEMM on one GPU, as the runtime sees it."""

    size: tuple  # M, N, batch, K
    transposes: str = "NN"
    types: tuple = ("f16_r",) * 4
    bias: bool = False
    activation: str = "none"
    scale: int = 0
    workspace: int = 76 << 20
    architecture: str = "gfx942"
    cu_count: int = 304
    prediction_only: bool = False  # TENSILE_PREDICTION_LIB is set.
    selection_method: int = 0  # This is TENSILE_SOLUTION_SELECTION_METHOD.
    strict_stream_k: bool = False  # As around ROCm 7.0, Stream-K cannot do without its workspace.

    @property
    def operation(self):
        a = "ilk" if self.transposes[0] == "N" else "lik"
        b = "ljk" if self.transposes[1] == "N" else "jlk"
        return f"Contraction_l_A{a}_B{b}_Cijk_Dijk"


class OutOfBounds(Exception):
    """The runtime would read past the end of a list here."""


def holds(predicate, query):
    """Evaluate a predicate. Those that are not listed hold for ordinary calls."""
    m, n, batch, k = query.size
    kind, value = predicate["type"], predicate.get("value")
    match kind:
        case "And":
            return all(holds(x, query) for x in value)
        case "Or":
            return any(holds(x, query) for x in value)
        case "Not":
            return not holds(value, query)
        case "AMDGPU":
            return holds(value, query)
        case "Processor":
            return value == query.architecture
        case "CUCount":
            return value == query.cu_count
        case "EqualityMatching" | "RangeMatching" | "GridBasedMatching" | "FreeSizeMatching":
            return not query.prediction_only
        case "ExperimentalMLP":
            return query.selection_method == 1
        case "ExperimentalStreamK":
            return query.selection_method == 2
        case "OperationIdentifierEqual":
            return value == query.operation
        case "TypesEqual":
            return value[:4] == [TYPES.get(x) for x in query.types]
        case "UseBias":
            return bool(value) or not query.bias
        case "UseScaleAB":
            return SCALES.get(query.scale, "") in ("", value)
        case "Activation":
            return value.lower().endswith("all") or value.lower() == query.activation
        case "ActivationEnumWhiteList":
            return query.activation.replace("swish", "silu") in [x.lower() for x in value]
        case "SizeInRange":
            own = query.size[predicate["index"]]
            return value.get("min", 0) <= own < value.get("max", math.inf)
        case "SizeEqual":
            return query.size[predicate["index"]] == value
        case "WorkgroupNumberCheck":
            return math.ceil(m / value[0]) * math.ceil(n / value[1]) * value[2] * batch <= 2**24
        case "LeadingFree0SizesGreaterOrEqual":
            return m >= value
        case "LeadingFree1SizesGreaterOrEqual":
            return n >= value
        case "Free0SizeMultiple" | "Free1SizeMultiple" | "BoundSizeMultiple":
            return {"Free0": m, "Free1": n, "Bound": k}[kind[:5]] % value == 0
        case "GlobalSplitUCheckMinK":
            return value[1] <= 1 or k >= value[0] * value[1]
    return not (kind in OFF_FOR_US and value)


def tiles(solution, size):
    a, b, *_ = solution["sizeMapping"]["macroTile"]
    return math.ceil(size[0] / a) * math.ceil(size[1] / b) * size[2]


def workspace_wanted(solution, query):
    """Return the bytes for partial tiles. Stream-K has none if the tiles fill its grid evenly."""
    mapping, count = solution["sizeMapping"], tiles(solution, query.size)
    tile_bytes = math.prod(mapping["macroTile"][:2]) * mapping["workspaceSizePerElemC"]
    if mapping.get("streamK"):
        return tile_bytes * query.cu_count if count % query.cu_count else 0
    return tile_bytes * count * mapping["globalSplitU"] if mapping["globalSplitU"] > 1 else 0


def usable(solution, query):
    """Return whether a solution passes its predicates. Later Stream-K needs no workspace."""
    fits = workspace_wanted(solution, query) <= query.workspace
    is_stream_k = solution["sizeMapping"].get("streamK") and not query.strict_stream_k
    return holds(solution["problemPredicate"], query) and bool(fits or is_stream_k)


@cache
def _parsed(content, compressed):
    document = msgpack.unpackb(zlib.decompress(content) if compressed else content)
    if "solutions_blob" in document:
        blob, places = document["solutions_blob"], document["solutions_index"]
        spans = zip(places[1::3], places[2::3], strict=True)
        document["solutions"] = [msgpack.unpackb(blob[x : x + y]) for x, y in spans]
    return {x["index"]: x for x in document["solutions"]}, document["library"]


def _grid(table, solutions, query):
    """Round M, N and the batch up to the grid, and take the usable row with the nearest K."""
    m, n, batch, k = query.size
    wanted = (m * batch, n, 1) if m > n else (m, n * batch, 1)
    rows = sorted(table, key=lambda x: x["key"])
    start, group = 0, []
    while start < len(rows):
        group = range(start, len(rows))
        for axis, own in enumerate(wanted):
            values = {rows[i]["key"][axis] for i in group}
            chosen = min((x for x in values if x >= own), default=max(values))
            group = [i for i in group if rows[i]["key"][axis] == chosen]
        nearest = sorted(group, key=lambda i: (abs(rows[i]["key"][3] - k), -rows[i]["key"][3]))
        for i in nearest:
            if usable(solutions[rows[i]["index"]], query):
                return solutions[rows[i]["index"]]
        start = group[-1] + 1
    backwards = (solutions[x["index"]] for x in reversed(rows))
    return next((x for x in backwards if usable(x, query)), None)


def _exact(table, query):
    """Search by halves for the first entry of a key, with no test for the end of an empty table."""
    if not table:
        raise OutOfBounds
    return [x["index"] for x in table if tuple(x["key"]) == query.size][:1]


def _range(table, query):
    """A key has the least and the greatest of each dimension, or -1. The first that holds wins."""

    def contains(key):
        bounds = zip(query.size, key[::2], key[1::2], strict=True)
        return all(low <= x and (high < 0 or x <= high) for x, low, high in bounds)

    return [x["index"] for x in sorted(table, key=lambda x: x["key"]) if contains(x["key"])][:1]


def _network(node, solutions, query):
    """The network looks at the problem predicate alone, and has no check for the list's end."""
    import reference

    logits = reference.logits(node["mlp"], query.size)
    own = [solutions[index] for index in sorted(node["table"])]
    passes = [holds(x["problemPredicate"], query) for x in own]
    position = reference.pick([logits[x["libraryLogicIndex"]] for x in own], passes)
    if position < 0:
        raise OutOfBounds
    return own[position]


class Library:
    """The folder that directly holds `TensileLibrary_lazy_<gfx>.dat`. Shards load when reached."""

    def __init__(self, folder, architecture="gfx942"):
        self._folder, self._shards = Path(folder), {}
        self._top = self._shard(f"TensileLibrary_lazy_{architecture}")[1]

    def _shard(self, name):
        if name not in self._shards:
            packed = self._folder / f"{name}.dat.zlib"
            path = packed if packed.exists() else self._folder / f"{name}.dat"
            self._shards[name] = _parsed(path.read_bytes(), path == packed)
        return self._shards[name]

    def _leaves(self, node, solutions, query):
        if node["type"] == "Placeholder":
            solutions, tree = self._shard(node["value"])
            yield {"type": "Shard"}, solutions
            yield from self._leaves(tree, solutions, query)
        elif node["type"] == "ProblemMap":
            if query.operation in node["map"]:
                yield from self._leaves(node["map"][query.operation], solutions, query)
        elif "rows" in node:
            for row in node["rows"]:
                if holds(row["predicate"], query):
                    yield from self._leaves(row["library"], solutions, query)
        else:
            yield node, solutions

    def solutions(self, query):
        """Return the solutions of all the shards that this kind of call reaches, by index."""
        leaves = self._leaves(self._top, {}, query)
        return {x: y for node, own in leaves if node["type"] == "Shard" for x, y in own.items()}

    def all_solutions(self, query):
        """Return what `getAllAlgos` lists, which is only the solutions that some table names."""
        tables = (node.get("table", ()) for node, _ in self._leaves(self._top, {}, query))
        return {x["index"] if isinstance(x, dict) else x for table in tables for x in table}

    def solution(self, index, query):
        found = (own[index] for _, own in self._leaves(self._top, {}, query) if index in own)
        return next(found, None)

    def pick(self, query):
        """Return the solution that the heuristic gives, or None."""
        for node, solutions in self._leaves(self._top, {}, query):
            found, indices = None, []
            if node["type"] == "MLPClassification":
                found = _network(node, solutions, query)
            elif node.get("distance") == "GridBased":
                found = _grid(node["table"], solutions, query)
            elif node.get("distance") == "Equality":
                indices = _exact(node["table"], query)
            elif node.get("distance") == "Range":
                indices = _range(node["table"], query)
            elif node["type"] == "Prediction":  # The first stands in for an analytical model.
                indices = node["table"]
            runnable = (solutions[x] for x in indices if usable(solutions[x], query))
            if found := found or next(runnable, None):
                return found
        return None
