"""Make kernels of Tensile's solution mappings, and read the solutions file of a benchmark.

A kernel gets the size predicates that Tensile's build would derive from its parameters.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mlp_select import limits
from mlp_select.errors import InputError, quote, within
from mlp_select.files.yaml_files import Aliases, parse_yaml
from mlp_select.problems.kernel import Kernel, Source, shape_of
from mlp_select.problems.predicates import Rule
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import INT32_MAX, K, M, N
from mlp_select.rocm.predicates import BY_INDEX, SizeTest, rule_of
from mlp_select.rocm.types import Operands, built_problem, name_prefix, operands, problem_of_prefix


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


# These keys say where a solution stands, what it is called or what code generation found, so they
# are no part of its identity. Cards store identities, so this list must not change.
_NOT_IDENTITY = frozenset(
    {"SolutionIndex", "SolutionNameMin", "KernelNameMin", "BaseName", "ProblemType", "CUCount"}
    | {"CUOccupancy", "MathClocksUnrolledLoop", "SolutionUID"}
)
_CLASSIC_KEYS = ("AssertMinApproxSize", "AssertStrideAEqual", "PersistentKernel")
_SHAPE_KEYS = ("MacroTile0", "MacroTile1", "DepthU", "GlobalSplitU", "StreamK")
_ENTRY_START = re.compile(r"\n  (?=[^\s#-])")


def identity(parameters: Mapping[str, Any]) -> str:
    """Return a digest of the parameters. Tensile writes a flag as `true` or `1`, so both are 1."""
    kept = dict(parameters)
    for key in _NOT_IDENTITY:
        kept.pop(key, None)
    try:
        text = json.dumps(kept, sort_keys=True).replace(": true", ": 1").replace(": false", ": 0")
    except TypeError:
        raise InputError("the keys of a solution must be text") from None
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def architecture(parameters: Mapping[str, Any]) -> str:
    """Return the solution's architecture, such as gfx90a for `ISA: [9, 0, 10]`, or else ""."""
    match parameters.get("ISA"):
        case [int(major), int(minor), int(step)] if major > 0:
            return f"gfx{major}{minor}{step:x}"
    return ""


def is_classic(parameters: Mapping[str, Any]) -> bool:
    """Return whether classic Tensile, not TensileLite, wrote this solution."""
    return any(key in parameters for key in _CLASSIC_KEYS)


def kernel_of(parameters: Any, source: Source) -> Kernel:
    """Return the kernel with these parameters. If they give no name, its identity does."""
    if not isinstance(parameters, dict):
        raise InputError(f"a solution must be a mapping, found {quote(parameters)}")
    digest = identity(parameters)
    name = parameters.get("SolutionNameMin") or parameters.get("CustomKernelName")
    rule = rule_from_parameters(parameters, operands(parameters.get("ProblemType")))
    if not source.device.architecture:
        source = replace(source, device=source.device | Device(architecture(parameters)))
    shape = shape_of({key: parameters.get(key) for key in _SHAPE_KEYS})
    if "TileProcessingStrategy" in parameters:
        shape = shape._replace(stream_k=int(is_stream_k(parameters)))
    return Kernel(
        str(name or f"solution-{digest[:8]}"),
        identity=digest,
        rule=rule,
        parameters=parameters,
        source=source,
        shape=shape,
    )


def kernels_of(solutions: Sequence[Any], source: Source, path: str) -> tuple[Kernel, ...]:
    """Return the kernels of a list of solutions. `path` names the list in errors."""
    limits.check(len(solutions), limits.KERNELS, "kernels")
    kernels = []
    for position, parameters in enumerate(solutions):
        with within(f"{path}[{position}]"):
            kernels.append(kernel_of(parameters, source))
    return tuple(kernels)


def problem_of(kernel: Kernel) -> Problem:
    """Return the problem type and GPU, from the parameters where known and else from the name."""
    named = problem_of_prefix(name_prefix(kernel.name))
    if kernel.parameters is None:
        return named
    return built_problem(kernel.problem_type) | named | Problem(device=kernel.source.device)


def problems_of(kernels: Iterable[Kernel]) -> Iterator[Problem]:
    """Yield each kernel's problem. Neighbours nearly always share theirs, so it is reused."""
    previous, problem = None, Problem()
    for kernel in kernels:
        facts = (name_prefix(kernel.name), kernel.problem_type, kernel.source)
        if facts != previous:
            previous, problem = facts, problem_of(kernel)
        yield problem


def _items_by_entry(text: str) -> list[Any]:
    """Parse a block list of mappings, parsing each distinct `key: value` text only once.

    Solutions repeat nearly all their lines, so this is many times faster than parsing the file
    whole, and the solutions share their values.
    """
    before, *pieces = f"\n{text}".split("\n- ")
    if parse_yaml(before) is not None or "\n---" in text or "\n..." in text.rstrip(".\n"):
        raise InputError("not one block list")
    parsed: dict[str, Any] = {}
    aliases, items = Aliases(), []
    for piece in pieces:
        entries = _ENTRY_START.split(piece)
        new = [entry for entry in entries if entry not in parsed]
        mapping = parse_yaml("  " + "\n  ".join(new), aliases) if new else {}
        if not isinstance(mapping, dict) or len(mapping) != len(new):
            raise InputError("not one entry to a line")
        parsed.update(zip(new, mapping.items(), strict=True))
        items.append(dict(map(parsed.__getitem__, entries)))
        if len(items[-1]) < len(entries):
            raise InputError("a key is repeated")
        for entry in new:
            if "*" in entry or "&" in entry:  # An anchor or an alias depends on its place.
                del parsed[entry]
    return items


def parse_list(text: str) -> Any:
    """Parse YAML, with a fast path for the layout in which Tensile writes solutions files."""
    if "\n  ProblemType:" in text:
        # Another layout or a fault is left to the whole parse, which reports the right line.
        with suppress(InputError):
            return _items_by_entry(text)
    return parse_yaml(text)


def is_solutions_file(document: Any) -> bool:
    """Return whether a document is the list of solutions that a benchmark run writes."""
    return isinstance(document, list) and any(
        isinstance(item, dict) and "ProblemType" in item for item in document
    )


def version_in(items: Sequence[Any]) -> str:
    """Return the version of Tensile that the first item of a file states, or else ""."""
    first = items[0] if isinstance(items[0], dict) else {}
    return str(first.get("MinimumRequiredVersion") or "")


def solutions_file_kernels(document: list[Any]) -> tuple[Kernel, ...]:
    """Return the kernels of a solutions file, which follow two to four header items."""
    solutions = [item for item in document if isinstance(item, dict) and "ProblemType" in item]
    return kernels_of(solutions, Source(version=version_in(document)), "solution")
