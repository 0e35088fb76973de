"""A network's picks, and what a user should know about each."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mlp_select.gemm.predicates import can_run, passes
from mlp_select.gemm.sizes import DIMENSIONS, as_int32, clamp, label
from mlp_select.inference import numpy_pick
from mlp_select.inference.pick_rule import NONE
from mlp_select.inference.picker import logit_positions
from mlp_select.inference.selector import Selector
from mlp_select.space.space import Space

PickRecord = dict[str, Any]  # One entry of `select --json`. docs/commands.md lists its keys.

_NEAREST = 3  # An explanation lists this many of the measured problems.
_ROWS_AT_ONCE = 8192  # This bounds the memory that the logits take.


def _described(space: Space, row: Sequence[int]) -> PickRecord:
    """Return the keys that say which problem a record is about."""
    if space.is_gemm:
        return {"size": row}
    return {"problem": dict(zip(space.names, space.decode(row), strict=True))}


def _measured_ranges(selector: Selector) -> list[tuple[int, str, int, int]]:
    """Return each number's position and name, and the least and most that training saw of it."""
    space, measured = selector.space, selector.provenance.sizes
    names = DIMENSIONS if space.is_gemm else space.names
    return [
        (i, names[i], int(measured[:, i].min()), int(measured[:, i].max()))
        for i, dimension in enumerate(space.dimensions)
        if len(measured) and not dimension.categories
    ]


def _nearest(selector: Selector, row: Sequence[int]) -> list[PickRecord]:
    """Return the nearest measured problems. Those that differ in fewer categories come first."""
    space, measured = selector.space, selector.provenance.sizes
    is_category = np.array([bool(dimension.categories) for dimension in space.dimensions])
    here, there = (np.log2(np.maximum(x, 0.5)) for x in (row, measured))  # 0 is an octave below 1.
    octaves = np.linalg.norm((there - here)[:, ~is_category], axis=1)
    nearest = np.lexsort([octaves, (measured != row)[:, is_category].sum(axis=1)])[:_NEAREST]
    return [
        {**_described(space, measured[i].tolist()), "octaves": float(octaves[i])} for i in nearest
    ]


def _runtime_surprises(selector: Selector, size: np.ndarray, logits: np.ndarray) -> Iterator[str]:
    """Yield the reasons why Tensile's runtime may pick otherwise than a user expects."""
    if (seen := clamp(size[None])[0]).tolist() != size.tolist():
        ranged = selector.ranges and selector.ranges.box_of(as_int32(size).tolist()) is not None
        rest = ", and which range the size is in" if ranged else ""
        yield f"past Tensile's clamp: the network sees {label(seen)}{rest}"
    if not passes(selector.solutions[logits.argmax()].rule, as_int32(size).tolist()):
        yield "the top score's kernel rejects this size, so the runtime falls back"


def _explain(
    record: PickRecord, selector: Selector, row: Sequence[int], ranked: Sequence[int]
) -> None:
    """Add the scores of the ranked kernels, and the nearest measured problems, to a record."""
    (logits,) = numpy_pick.logits(selector, row)
    record["logits"] = scores = logits[ranked].tolist()
    record["margin"] = scores[0] - scores[1] if len(ranked) > 1 else None
    record["nearest"] = _nearest(selector, row)
    if selector.space.is_gemm:
        record["warnings"] += _runtime_surprises(selector, np.array(row), logits)


def _picks_and_rankings(
    selector: Selector, problems: np.ndarray, top: int
) -> Iterator[tuple[int, list[int]]]:
    """Yield the position of each problem's pick, and those of its ranked kernels."""
    for part in np.array_split(problems, 1 + len(problems) // _ROWS_AT_ONCE):
        picks = logit_positions(selector, numpy_pick.pick(selector, part))
        rankings = logit_positions(selector, numpy_pick.top_k(selector, part, top))
        for pick, ranking in zip(picks.tolist(), rankings.tolist(), strict=True):
            yield pick, [position for position in ranking if position != NONE]


def network_picks(
    selector: Selector, problems: np.ndarray, top: int, explain: bool
) -> list[PickRecord]:
    """Return each problem's pick, and the best `top` kernels that can run it."""
    measured_ranges, records = _measured_ranges(selector), []
    picks = _picks_and_rankings(selector, problems, top)
    for row, (pick, ranked) in zip(problems.tolist(), picks, strict=True):
        kernel = None if pick == NONE else selector.solutions[pick]
        warnings = [
            f"{name} = {row[i]} is outside the measured range, {least} to {most}"
            for i, name, least, most in measured_ranges
            if not least <= row[i] <= most
        ]
        record = {
            **_described(selector.space, row),
            "kernel": kernel and kernel.name,
            "settings": kernel and dict(kernel.settings),
            "index": kernel and selector.table[pick],
            "ranked": [selector.kernels[position] for position in ranked],
            "warnings": warnings,
        }
        if explain:
            _explain(record, selector, row, ranked)
        if kernel is None:
            warnings.append("no kernel accepts this size; the runtime reads out of bounds")
        elif pick not in ranked and not can_run(kernel.rule, as_int32(np.array(row)).tolist()):
            warnings.append("the pick needs more than the 128 MiB workspace limit")
        records.append(record)
    return records
