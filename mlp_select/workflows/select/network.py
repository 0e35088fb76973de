"""A network's picks, and what a user should know of each."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mlp_select.gemm.predicates import can_run, passes
from mlp_select.gemm.sizes import DIMENSIONS, as_int32, clamp
from mlp_select.inference import numpy_pick
from mlp_select.inference.pick_rule import NONE
from mlp_select.inference.selector import Selector, logit_positions

Pick = dict[str, Any]

_NEAREST = 3
_MOST_IN_NUMPY = 5000  # sizes; for more, importing JAX pays


def _outside(size: Sequence[int], low: Sequence[int], high: Sequence[int]) -> Iterator[str]:
    for name, x, least, most in zip(DIMENSIONS, size, low, high, strict=False):
        if not least <= x <= most:
            yield f"{name} = {x} is outside the measured range, {least} to {most}"


def _explanation(
    selector: Selector, size: np.ndarray, logits: np.ndarray, ranked: np.ndarray
) -> Pick:
    measured = selector.provenance.sizes
    octaves = np.linalg.norm(np.log2(measured) - np.log2(size), axis=1)
    nearest = np.argsort(octaves, kind="stable")[:_NEAREST]
    return {
        "logits": logits[ranked].tolist(),
        "margin": float(logits[ranked[0]] - logits[ranked[1]]) if len(ranked) > 1 else None,
        "nearest": [{"size": measured[i].tolist(), "octaves": float(octaves[i])} for i in nearest],
    }


def _surprises(selector: Selector, size: np.ndarray, logits: np.ndarray) -> Iterator[str]:
    if (seen := clamp(size[None])[0]).tolist() != size.tolist():
        ranged = selector.ranges and selector.ranges.box_of(as_int32(size).tolist()) is not None
        rest = ", and which range the size is in" if ranged else ""
        yield f"past Tensile's clamp: the network sees {'x'.join(map(str, seen))}{rest}"
    if not passes(selector.solutions[logits.argmax()].rule, as_int32(size).tolist()):
        yield "the top score's kernel rejects this size, so the runtime falls back"


def network_picks(selector: Selector, sizes: np.ndarray, top: int, explain: bool) -> list[Pick]:
    """For each size the kernel that the runtime launches, and the best `top` that can run it."""
    engine: Any = numpy_pick if len(sizes) <= _MOST_IN_NUMPY else Selector
    picks = logit_positions(selector, engine.pick(selector, sizes)).tolist()
    rankings = logit_positions(selector, engine.top_k(selector, sizes, top))
    logits = np.asarray(engine.logits(selector, sizes)) if explain else None
    measured = selector.provenance.sizes
    bounds = (measured.min(0).tolist(), measured.max(0).tolist()) if len(measured) else ((), ())
    described = []
    for i, (size, pick) in enumerate(zip(as_int32(sizes).tolist(), picks, strict=True)):
        ranked = rankings[i][rankings[i] != NONE]
        warnings = list(_outside(sizes[i].tolist(), *bounds))
        entry = {
            "size": sizes[i].tolist(),
            "kernel": None if pick == NONE else selector.kernels[pick],
            "index": None if pick == NONE else selector.table[pick],
            "ranked": [selector.kernels[position] for position in ranked],
            "warnings": warnings,
        }
        if logits is not None:
            entry |= _explanation(selector, sizes[i], logits[i], ranked)
            warnings += _surprises(selector, sizes[i], logits[i])
        if pick == NONE:
            warnings.append("no kernel accepts this size; the runtime reads out of bounds")
        elif pick not in ranked and not can_run(selector.solutions[pick].rule, size):
            warnings.append("the pick needs more than the 128 MiB workspace limit")
        described.append(entry)
    return described
