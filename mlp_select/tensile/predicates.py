"""Predicate trees, as built library files hold them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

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
