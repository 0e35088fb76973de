"""Tensile's predicate trees, and the `Rule` that those about sizes amount to.

This is the one interpretation of the size predicates. `solutions.py` derives them from a solution's
parameters, and a built library holds them. Operands are taken to be packed, and beta not to be 0.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from mlp_select.errors import InputError
from mlp_select.problems.predicates import ANY_SIZE, Rule
from mlp_select.problems.sizes import BATCH, INT32_MAX, K, M, N
from mlp_select.rocm.types import Operands

Predicate = Mapping[str, Any]  # It has the key `type`, and may have `index` and `value`.

ALWAYS: Predicate = {"type": "TruePred"}


def terms(predicate: Predicate) -> Iterator[Predicate]:
    """Flatten a tree into the predicates that must all hold."""
    if predicate["type"] == "And":
        for child in predicate["value"]:
            yield from terms(child)
    elif predicate["type"] == "AMDGPU":
        yield from terms(predicate["value"])
    else:
        yield predicate


def launch_threads(solution: Mapping[str, Any]) -> int:
    """Return a solution's threads in one workgroup if `LaunchLimits` bounds its grid, or else 0."""
    names = {term["type"] for term in terms(solution.get("taskPredicate", ALWAYS))}
    mapping = solution.get("sizeMapping", {})
    is_limited = "LaunchLimits" in names and not mapping.get("streamK")
    return math.prod(mapping.get("workGroup", [0])) if is_limited else 0


def problem_terms(solution: Mapping[str, Any]) -> Iterator[Predicate]:
    """Yield the predicates that a call must pass for this solution to run it."""
    return terms(solution.get("problemPredicate", ALWAYS))


BY_INDEX = ("SizeEqual", "SizeMultiple", "SizeGreaterThan", "SizeLessThan")

# These limits are fixed in TensileLite's source.
WORKSPACE_BYTES = 128 << 20
_ADDRESSABLE_BYTES = 2**32
_GRID_TILES = 2**24
_GRID_THREADS = 2**32 - 1
_SYNCHRONISER_SLOTS = 409_600
_WAVE_THREADS = 64

# Tensile's name for a predicate, and its value. If it has an index, the value is (index, value).
SizeTest = tuple[str, Any]
# A field of `Rule`, a dimension, and the number that the predicate sets there.
_Bound = tuple[str, int, int]


def _positive(number: float) -> int:
    return min(max(int(number), 1), INT32_MAX)


def _longest_stride(element_bytes: float, rows: int, pad: int = 0) -> int:
    """Return the largest x with `(x * rows + pad) * element_bytes < 2^32`."""
    return (math.ceil(_ADDRESSABLE_BYTES / element_bytes) - 1 - pad) // rows


def _load_bounds(value: Any, types: Operands) -> list[_Bound]:
    a = _longest_stride(types.a.bytes, value["DUorMT0"], value["ShiftPtrElemA"])
    b = _longest_stride(types.b.bytes, value["DUorMT1"], value["ShiftPtrElemB"])
    return [("high", K if types.transpose_a else M, a), ("high", N if types.transpose_b else K, b)]


def _store_bounds(value: int, types: Operands) -> list[_Bound]:
    return [("high", M, _longest_stride(types.out.bytes, value))]


def _split_bounds(value: Any, types: Operands) -> list[_Bound]:
    if not isinstance(value, list):
        return [("low", K, value)]
    return [("low", K, value[0] * value[1])] if value[1] > 1 else []


def _range_bounds(value: Any, types: Operands) -> list[_Bound]:
    dimension, ends = value
    end = ends.get("max", INT32_MAX + 1)  # The range includes `min`, but not `max`.
    return [("low", dimension, ends.get("min", 1)), ("high", dimension, end - 1)]


# The predicates that bound single dimensions.
_BOUNDS: dict[str, Callable[[Any, Operands], list[_Bound]]] = {
    "Free0SizeMultiple": lambda x, _: [("multiple", M, x)],
    "Free1SizeMultiple": lambda x, _: [("multiple", N, x)],
    "BatchSizeMultiple": lambda x, _: [("multiple", BATCH, x)],
    "BoundSizeMultiple": lambda x, _: [("multiple", K, x)],
    "LeadingFree0SizesGreaterOrEqual": lambda x, _: [("low", M, x)],
    "LeadingFree1SizesGreaterOrEqual": lambda x, _: [("low", N, x)],
    "BatchSizeEqual": lambda x, _: [("low", BATCH, x), ("high", BATCH, x)],
    "SizeEqual": lambda x, _: [("low", x[0], x[1]), ("high", x[0], x[1])],
    "SizeMultiple": lambda x, _: [("multiple", x[0], x[1])],
    "SizeGreaterThan": lambda x, _: [("low", x[0], x[1] + 1)],
    "SizeLessThan": lambda x, _: [("high", x[0], x[1] - 1)],
    "SizeInRange": _range_bounds,
    "GlobalSplitUCheckMinK": _split_bounds,
    "BufferLoadOffsetLimitCheck": _load_bounds,
    "BufferLoadOffsetLimitCheck_Beta": _store_bounds,
    "BufferStoreOffsetLimitCheck": _store_bounds,
    "FalsePred": lambda x, _: [("high", M, 0)],
}


def _with_bound(rule: Rule, field: str, dimension: int, number: int) -> Rule:
    numbers = list(getattr(rule, field))
    if field == "high":
        numbers[dimension] = max(min(numbers[dimension], int(number)), 0)
    else:
        tighter = max if field == "low" else math.lcm
        numbers[dimension] = _positive(tighter(numbers[dimension], _positive(number)))
    return rule._replace(**{field: tuple(numbers)})


def _with_grid_limit(rule: Rule, value: Any, types: Operands) -> Rule:
    if value[2] == -1:  # The split is chosen at run time.
        return rule
    tile = (_positive(value[0]), _positive(value[1]))
    return rule._replace(tile=tile, max_tiles=_positive(_GRID_TILES // max(value[2], 1)))


def _with_synchroniser_limit(rule: Rule, value: Any, types: Operands) -> Rule:
    if len(value) == 5:  # ROCm 6.4 counts threads, not waves, and applies the limit to any split.
        value = [*value[:4], math.ceil(value[4] / _WAVE_THREADS), 2]
    if value[5] <= 1 or math.prod(value[2:5]) <= 0:
        return rule
    most = _positive(_SYNCHRONISER_SLOTS // math.prod(map(int, value[2:5])))
    tile = (_positive(value[0]), _positive(value[1]))
    return rule._replace(tile=tile, max_synchronised_tiles=most)


def _with_intensity(rule: Rule, least: float, most: float, types: Operands) -> Rule:
    """Bound the flops per byte. A value that is not positive leaves that end as it is."""
    if least <= 0 and most <= 0:
        return rule
    ends = zip((least, most), rule.intensity, strict=True)
    return rule._replace(
        intensity=tuple(float(new) if new > 0 else old for new, old in ends),
        element_bytes=tuple(float(x.bytes) for x in (types.a, types.b, types.out)),
    )


# The predicates that limit several dimensions together.
_LIMITS: dict[str, Callable[[Rule, Any, Operands], Rule]] = {
    "WorkgroupNumberCheck": _with_grid_limit,
    "SynchronizerSizeCheck": _with_synchroniser_limit,
    "AIGreaterThanEqual": lambda rule, x, types: _with_intensity(rule, x, 0, types),
    "AILessThanEqual": lambda rule, x, types: _with_intensity(rule, 0, x, types),
}

SIZE_PREDICATES = frozenset({*_BOUNDS, *_LIMITS})


@lru_cache(maxsize=4096)
def _cached_rule(tests: str, types: Operands) -> Rule:
    """Build a rule once for thousands of solutions. The tests come as JSON, so that they hash."""
    rule = ANY_SIZE
    for name, value in json.loads(tests):
        if name in _LIMITS:
            rule = _LIMITS[name](rule, value, types)
        elif name == "WorkspaceCheck" and value > 1:  # Here the value is the split of K.
            most = _positive(WORKSPACE_BYTES // (value * types.compute.bytes))
            rule = rule._replace(max_outputs=most)
        elif name in _BOUNDS and not (name in BY_INDEX and value[1] == -1):
            for bound in _BOUNDS[name](value, types):
                rule = _with_bound(rule, *bound)
    return rule


def rule_of(tests: Iterable[SizeTest], types: Operands) -> Rule:
    """Return the rule that accepts the sizes which pass all of these tests."""
    try:
        return _cached_rule(json.dumps(list(tests)), types)
    except InputError:
        raise
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
        raise InputError(f"a size condition is malformed: {error}") from None


def size_tests(terms: Iterable[Predicate]) -> Iterator[SizeTest]:
    """Yield those of a built library's predicates that depend on the size."""
    for term in terms:
        if term["type"] in (*BY_INDEX, "SizeInRange"):
            yield term["type"], (term["index"], term["value"])
        elif term["type"] in SIZE_PREDICATES:
            yield term["type"], term.get("value")


def rule_from_runtime(solution: Mapping[str, Any], types: Operands) -> Rule:
    """Return the sizes that a solution of a built library accepts."""

    def tests() -> Iterator[SizeTest]:
        yield from size_tests(problem_terms(solution))
        # The size in a stored WorkspaceCheck may or may not include the split, so it is not used.
        yield "WorkspaceCheck", solution.get("sizeMapping", {}).get("globalSplitU", 1)

    rule = rule_of(tests(), types)
    if not (threads := launch_threads(solution)):
        return rule
    mapping = solution["sizeMapping"]
    most = _positive(_GRID_THREADS // (threads * max(mapping.get("globalSplitU", 1), 1)))
    tile = tuple(map(_positive, mapping["macroTile"][:2]))
    return rule._replace(tile=tile, max_tiles=min(most, rule.max_tiles or most))


def launch_terms(solution: Mapping[str, Any]) -> Iterator[Predicate]:
    """Yield a predicate of the problem that fails wherever the solution's `LaunchLimits` does."""
    if threads := launch_threads(solution):
        mapping = solution["sizeMapping"]
        factor = threads * _GRID_TILES // _GRID_THREADS + 1
        split = max(mapping.get("globalSplitU", 1), 1) * factor
        value = [*mapping["macroTile"][:2], split]
        yield {"type": "WorkgroupNumberCheck", "index": 0, "value": value}
