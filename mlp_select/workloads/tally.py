"""Sum equal calls, and merge the calls of one problem type and size into a workload's row."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from mlp_select.hipblaslt.arguments import LAYOUT, WORKSPACE
from mlp_select.hipblaslt.call import Call

# Calls of one problem type and size are kept apart if they differ in one of these arguments.
_DISTINGUISHING = (*LAYOUT, "solution_index", WORKSPACE)


def tallied(calls: Iterable[Call]) -> list[Call]:
    """Return the distinct calls in order of appearance, each with its total count."""
    first: dict[object, Call] = {}
    counts: dict[int, float] = defaultdict(float)
    for call in calls:
        key = (call.problem, call.size, call.layer, *map(call.arguments.get, _DISTINGUISHING))
        counts[id(first.setdefault(key, call))] += call.number
    return [call._replace(number=counts[id(call)]) for call in first.values()]


def _row(calls: Sequence[Call]) -> tuple[Call, tuple[Call, ...]]:
    if len(calls) == 1:
        return calls[0], ()
    per_step = {call.layer: call.per_step for call in calls if call.layer}
    variants = tallied(call._replace(layer="") for call in calls)
    # A logged call says more than one that was worked out, however often that is made.
    usual = max(variants, key=lambda call: (bool(call.arguments), call.number))
    total = sum(call.number for call in calls)
    merged = usual._replace(number=total, layer="+".join(per_step), per_step=sum(per_step.values()))
    return merged, tuple(variants) if len(variants) > 1 else ()


def rows_of(calls: Iterable[Call]) -> list[tuple[Call, tuple[Call, ...]]]:
    """Return one merged call for each problem type and size, and its variants if it has several."""
    by_row = defaultdict(list)
    for call in calls:
        by_row[call.problem, call.size].append(call)
    return [_row(own) for own in by_row.values()]
