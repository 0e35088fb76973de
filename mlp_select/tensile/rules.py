"""Size predicates, from a solution's parameters or from a runtime file's predicate tree.

Parameters are first turned into the predicates that Tensile's build would derive from them, so
both kinds of file share one interpretation. Operands are taken to be packed, and beta not 0.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from mlp_select.errors import InputError, quote
from mlp_select.gemm.predicates import ANY_SIZE, Rule
from mlp_select.gemm.sizes import INT32_MAX
from mlp_select.tensile.types import Operands

M, N, BATCH, K = range(4)
WORKSPACE_BYTES = 128 << 20
_ADDRESSABLE_BYTES = 2**32
_GRID_TILES = 2**24
_SYNCHRONISER_SLOTS = 409_600
_WAVE = 64  # threads

Predicate = tuple[str, Any]  # Tensile's name for it, and its value

_MULTIPLES = {"Free0SizeMultiple": M, "Free1SizeMultiple": N, "BoundSizeMultiple": K}
_MINIMA = {"LeadingFree0SizesGreaterOrEqual": M, "LeadingFree1SizesGreaterOrEqual": N}
_BY_INDEX = ("SizeEqual", "SizeMultiple", "SizeGreaterThan", "SizeLessThan")


def _number(parameters: Mapping[str, Any], key: str, default: Any = 0) -> Any:
    value = parameters.get(key, default)
    if not isinstance(value, int | float) or not abs(value) <= INT32_MAX:
        raise InputError(f"{key} must be a number, found {quote(value)}")
    return value


def is_stream_k(parameters: Mapping[str, Any]) -> bool:
    """Whether a fixed grid of workgroups shares out the tiles, under the old key or the new."""
    strategy = parameters.get("TileProcessingStrategy")
    return bool(_number(parameters, "StreamK")) or strategy in ("StreamK", "DataParallel")


def _reuse_predicates(p: Mapping[str, Any], tile: list[int]) -> Iterator[Predicate]:
    """A kernel that keeps A in registers has one row of whole tiles, and a few whole steps in K."""
    depth = _number(p, "DepthU", 1)
    steps = _number(p, "_RAPNumResidentKTiles", _number(p, "PrefetchGlobalRead") + 1)
    yield "SizeEqual", (M, tile[0])
    yield "SizeMultiple", (N, tile[1])
    yield "SizeMultiple", (K, depth)
    yield "SizeLessThan", (K, steps * depth + 1)


def _split_k_predicates(
    p: Mapping[str, Any], types: Operands, tile: list[int]
) -> Iterator[Predicate]:
    split, stream_k = _number(p, "GlobalSplitU", 1), is_stream_k(p)
    algorithm = p.get("GlobalSplitUAlgorithm")
    if not stream_k and not (algorithm == "SingleBuffer" and types.compute == types.out):
        yield "GlobalSplitUCheckMinK", [32, split]
    support = p.get("InternalSupportParams") or {}
    if not stream_k and split != -1 and support.get("KernArgsVersion") != 0:
        yield "WorkgroupNumberCheck", [*tile, split]
    if algorithm == "MultipleBufferSingleKernel":
        # For 0, older builds count one store, which allows more. Timings lift a limit too tight.
        per_store = _number(p, "NumElementsPerBatchStore") or 1
        stores = _number(p, "NumElementsPerThread", 1) // per_store
        waves = math.ceil(_number(p, "NumThreads", 64) / _number(p, "WavefrontSize", 64))
        wave_tile = math.prod(map(int, p.get("MIWaveTile", ())))
        yield "SynchronizerSizeCheck", [*tile, wave_tile, stores, waves, split]
    yield "WorkspaceCheck", split


def _derived_predicates(p: Mapping[str, Any], types: Operands) -> Iterator[Predicate]:
    tile = [_number(p, "MacroTile0", 1), _number(p, "MacroTile1", 1)]
    loads = {}
    for i, (operand, along_tile) in enumerate(
        (("A", not types.transpose_a), ("B", types.transpose_b))
    ):
        older_key = _number(p, f"GlobalLoadVectorWidth{operand}", 1)
        width = _number(p, f"GlobalReadVectorWidth{operand}", older_key) if along_tile else 1
        multiple = _number(p, f"AssertFree{i}ElementMultiple", 1)
        yield f"LeadingFree{i}SizesGreaterOrEqual", width
        yield f"Free{i}SizeMultiple", multiple
        loads[f"DUorMT{i}"] = _number(p, "DepthU", 1) if along_tile else tile[i]
        loads[f"ShiftPtrElem{operand}"] = width if multiple < width else 0
    yield "BoundSizeMultiple", _number(p, "AssertSummationElementMultiple", 1)
    if p.get("BufferLoad"):
        yield "BufferLoadOffsetLimitCheck", loads
    if p.get("BufferLoad") or p.get("BufferStore"):  # C and D have the same limit
        yield "BufferStoreOffsetLimitCheck", tile[1]
    for name in ("AIGreaterThanEqual", "AILessThanEqual"):
        yield name, _number(p, f"Assert{name}")
    for name in _BY_INDEX:
        yield from ((name, pair) for pair in (p.get(f"Assert{name}") or {}).items())
    if _number(p, "BatchSizeEqual") > 0:
        yield "BatchSizeEqual", p["BatchSizeEqual"]
    if p.get("ReuseAcrossPersistent"):
        yield from _reuse_predicates(p, tile)
    yield from _split_k_predicates(p, types, tile)


def _longest_stride(element_bytes: float, rows: int, pad: int = 0) -> int:
    """The largest x with `(x * rows + pad) * element_bytes < 2^32`."""
    return (math.ceil(_ADDRESSABLE_BYTES / element_bytes) - 1 - pad) // rows


def _bounds(name: str, value: Any, types: Operands) -> Iterator[tuple[str, int, int]]:
    """What a predicate asks of single dimensions, as (field of `Rule`, dimension, number)."""
    if name in _MULTIPLES:
        yield "multiple", _MULTIPLES[name], value
    elif name in _MINIMA:
        yield "low", _MINIMA[name], value
    elif name in _BY_INDEX and value[1] != -1:
        dimension, number = value
        if name == "SizeMultiple":
            yield "multiple", dimension, number
        elif name == "SizeGreaterThan":
            yield "low", dimension, number + 1
        elif name == "SizeLessThan":
            yield "high", dimension, number - 1
        else:
            yield from (("low", dimension, number), ("high", dimension, number))
    elif name == "SizeInRange":
        dimension, ends = value
        yield "low", dimension, ends.get("min", 1)
        yield "high", dimension, ends.get("max", INT32_MAX + 1) - 1
    elif name == "BatchSizeEqual":
        yield from (("low", BATCH, value), ("high", BATCH, value))
    elif name == "GlobalSplitUCheckMinK" and not isinstance(value, list):
        yield "low", K, value
    elif name == "GlobalSplitUCheckMinK" and value[1] > 1:
        yield "low", K, value[0] * value[1]
    elif name == "BufferLoadOffsetLimitCheck":
        a = _longest_stride(types.a.bytes, value["DUorMT0"], value["ShiftPtrElemA"])
        b = _longest_stride(types.b.bytes, value["DUorMT1"], value["ShiftPtrElemB"])
        yield "high", K if types.transpose_a else M, a
        yield "high", N if types.transpose_b else K, b
    elif name in ("BufferStoreOffsetLimitCheck", "BufferLoadOffsetLimitCheck_Beta"):
        yield "high", M, _longest_stride(types.out.bytes, value)
    elif name == "FalsePred":
        yield "high", M, 0


def _positive(number: float) -> int:
    return min(max(int(number), 1), INT32_MAX)


def _rule(predicates: Iterable[Predicate], types: Operands) -> Rule:
    rule = ANY_SIZE
    for name, value in predicates:
        for field, dimension, number in _bounds(name, value, types):
            numbers = list(getattr(rule, field))
            if field == "high":
                numbers[dimension] = max(min(numbers[dimension], int(number)), 0)
            else:
                tighter = max if field == "low" else math.lcm
                numbers[dimension] = _positive(tighter(numbers[dimension], _positive(number)))
            rule = rule._replace(**{field: tuple(numbers)})
        if name == "WorkgroupNumberCheck" and value[2] != -1:
            tile = (_positive(value[0]), _positive(value[1]))
            rule = rule._replace(tile=tile, max_tiles=_positive(_GRID_TILES // max(value[2], 1)))
        elif name == "SynchronizerSizeCheck" and value[5] > 1 and math.prod(value[2:5]) > 0:
            most = _positive(_SYNCHRONISER_SLOTS // math.prod(map(int, value[2:5])))
            tile = (_positive(value[0]), _positive(value[1]))
            rule = rule._replace(tile=tile, max_synchronised_tiles=most)
        elif name == "WorkspaceCheck" and value > 1:
            most = _positive(WORKSPACE_BYTES // (value * types.compute.bytes))
            rule = rule._replace(max_outputs=most)
        elif name in ("AIGreaterThanEqual", "AILessThanEqual") and value > 0:
            least, most = rule.intensity
            rule = rule._replace(
                intensity=(float(value), most) if "Greater" in name else (least, float(value)),
                element_bytes=tuple(float(x.bytes) for x in (types.a, types.b, types.out)),
            )
    return rule


@lru_cache(maxsize=4096)
def _shared_rule(predicates: str, types: Operands) -> Rule:
    """Thousands of solutions have the same predicates, which come as JSON so that they hash."""
    return _rule(json.loads(predicates), types)


def _checked_rule(predicates: Iterable[Predicate], types: Operands) -> Rule:
    try:
        return _shared_rule(json.dumps(list(predicates)), types)
    except InputError:
        raise
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
        raise InputError(f"a size condition is malformed: {error}") from None


def rule_from_parameters(parameters: Mapping[str, Any], types: Operands) -> Rule:
    return _checked_rule(_derived_predicates(parameters, types), types)


def _conjuncts(node: Any) -> Iterator[Predicate]:
    if node["type"] == "And":
        for child in node["value"]:
            yield from _conjuncts(child)
    elif node["type"] in (*_BY_INDEX, "SizeInRange"):
        yield node["type"], (node["index"], node["value"])
    elif node["type"] == "SynchronizerSizeCheck" and len(node["value"]) == 5:
        # ROCm 6.4 counts threads, not waves, and has no split: it applies as for a split of 2.
        *counts, threads = node["value"]
        yield node["type"], [*counts, math.ceil(threads / _WAVE), 2]
    elif node["type"] != "WorkspaceCheck":  # its stored size may or may not include the split
        yield node["type"], node.get("value")


def rule_from_runtime(solution: Mapping[str, Any], types: Operands) -> Rule:
    def predicates() -> Iterator[Predicate]:
        yield from _conjuncts(solution.get("problemPredicate", {"type": "TruePred"}))
        yield "WorkspaceCheck", solution.get("sizeMapping", {}).get("globalSplitU", 1)

    return _checked_rule(predicates(), types)
