"""The size predicates that Tensile's build would derive from a solution's parameters."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from mlp_select.errors import InputError, quote
from mlp_select.gemm.predicates import Rule
from mlp_select.gemm.sizes import INT32_MAX
from mlp_select.tensile.rules import BY_INDEX, K, M, N, SizeTest, rule_of
from mlp_select.tensile.types import Operands


def _number(parameters: Mapping[str, Any], key: str, default: Any = 0) -> Any:
    value = parameters.get(key, default)
    if not isinstance(value, int | float) or not abs(value) <= INT32_MAX:
        raise InputError(f"{key} must be a number, found {quote(value)}")
    return value


def is_stream_k(parameters: Mapping[str, Any]) -> bool:
    """Return whether a fixed grid of workgroups shares out the tiles, by the old or new key."""
    strategy = parameters.get("TileProcessingStrategy")
    return bool(_number(parameters, "StreamK")) or strategy in ("StreamK", "DataParallel")


def _reuse_predicates(p: Mapping[str, Any], tile: list[int]) -> Iterator[SizeTest]:
    """Yield the limits of a kernel that keeps A in registers: one row of tiles, and a short K."""
    depth = _number(p, "DepthU", 1)
    steps = _number(p, "_RAPNumResidentKTiles", _number(p, "PrefetchGlobalRead") + 1)
    yield "SizeEqual", (M, tile[0])
    yield "SizeMultiple", (N, tile[1])
    yield "SizeMultiple", (K, depth)
    yield "SizeLessThan", (K, steps * depth + 1)


def _split_k_predicates(
    p: Mapping[str, Any], types: Operands, tile: list[int]
) -> Iterator[SizeTest]:
    split, stream_k = _number(p, "GlobalSplitU", 1), is_stream_k(p)
    algorithm = p.get("GlobalSplitUAlgorithm")
    if not stream_k and not (algorithm == "SingleBuffer" and types.compute == types.out):
        yield "GlobalSplitUCheckMinK", [32, split]
    support = p.get("InternalSupportParams") or {}
    if not stream_k and split != -1 and support.get("KernArgsVersion") != 0:
        yield "WorkgroupNumberCheck", [*tile, split]
    if algorithm == "MultipleBufferSingleKernel":
        # Older builds read 0 as one store, which allows more sizes. This takes the tighter limit
        # of newer builds, and training lifts it where timings show that the kernel ran.
        per_store = _number(p, "NumElementsPerBatchStore") or 1
        stores = _number(p, "NumElementsPerThread", 1) // per_store
        waves = math.ceil(_number(p, "NumThreads", 64) / _number(p, "WavefrontSize", 64))
        wave_tile = math.prod(map(int, p.get("MIWaveTile", ())))
        yield "SynchronizerSizeCheck", [*tile, wave_tile, stores, waves, split]
    yield "WorkspaceCheck", split


def _derived_predicates(p: Mapping[str, Any], types: Operands) -> Iterator[SizeTest]:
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
    if p.get("BufferLoad") or p.get("BufferStore"):  # C and D have the same limit.
        yield "BufferStoreOffsetLimitCheck", tile[1]
    for name in ("AIGreaterThanEqual", "AILessThanEqual"):
        yield name, _number(p, f"Assert{name}")
    for name in BY_INDEX:
        yield from ((name, pair) for pair in (p.get(f"Assert{name}") or {}).items())
    if _number(p, "BatchSizeEqual") > 0:
        yield "BatchSizeEqual", p["BatchSizeEqual"]
    if p.get("ReuseAcrossPersistent"):
        yield from _reuse_predicates(p, tile)
    yield from _split_k_predicates(p, types, tile)


def rule_from_parameters(parameters: Mapping[str, Any], types: Operands) -> Rule:
    """Return the sizes that a solution with these parameters accepts."""
    return rule_of(_derived_predicates(parameters, types), types)
