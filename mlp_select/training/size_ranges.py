"""Choose the size ranges that tell apart sizes past Tensile's clamp. A box is one such range."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.model.network import Box, Network, Ranges, forward
from mlp_select.problems.sizes import CLAMP, as_int32
from mlp_select.problems.space import GEMM
from mlp_select.training.distillation import TrainingSet
from mlp_select.training.encoder import by_octave, split_gains, thinned
from mlp_select.training.loop import INVALID

MOST_BOXES = 16  # Each box costs a copy of the network in a deployed library.
_EDGES = 32  # The number of places at which a cut is tried.
_MOST_ROWS = 16_000  # This bounds the time of the search.
_LEAST_GAIN = 2e-5  # The mean efficiency that a cut must add. It is a twentieth of the measurable.
_WITHHELD = 16  # One in this many sizes past the clamp is kept from training, to judge the boxes.


class _Cut(NamedTuple):
    gain: float
    halves: tuple[Box, ...] = ()


def _replaced(size: Sequence[int], dimension: int, value: int) -> tuple[int, int, int, int]:
    m, n, batch, k = (value if i == dimension else x for i, x in enumerate(size))
    return m, n, batch, k


def _halves(box: Box, dimension: int, edge: int) -> tuple[Box, Box]:
    """Split a box into the sizes below `edge` and those from `edge` up."""
    below = box._replace(high=_replaced(box.high, dimension, edge - 1))
    return below, box._replace(low=_replaced(box.low, dimension, edge))


def box_numbers(boxes: Sequence[Box], sizes: np.ndarray) -> np.ndarray:
    """Return the number of each size's box, or -1."""
    numbers, size = np.full(len(sizes), -1), tuple(as_int32(sizes).T)
    for number, box in enumerate(boxes):
        numbers[box.holds(size)] = number
    return numbers


def _best_cut(box: Box, past_clamp: TrainingSet) -> _Cut:
    rows, best = past_clamp.take(box_numbers([box], past_clamp.sizes) == 0), _Cut(0)
    if not len(rows.sizes):
        return best
    grouped = by_octave(rows)
    for dimension, values in enumerate(as_int32(rows.sizes).T):
        hidden = values[values > max(CLAMP[dimension], values.min())]
        if len(hidden):
            edges = np.unique(np.quantile(hidden, np.arange(_EDGES) / _EDGES, method="lower"))
            gains = split_gains(grouped, np.searchsorted(edges, values, "right"))
            if gains.max() > best.gain:
                best = _Cut(gains.max(), _halves(box, dimension, int(edges[gains.argmax()])))
    return best


def choose_boxes(
    training_set: TrainingSet, rng: np.random.Generator, cover_all: bool
) -> tuple[Box, ...]:
    """Return boxes of sizes at or past the clamp, cut wherever that improves the picks most.

    A box that was not cut says no more than the clamp does, so it is left out, unless the boxes
    must `cover_all` such sizes. That is so if they serve kernels which the plain network avoids.
    """
    past = training_set.sizes >= np.array(CLAMP)
    if not (past.any() or cover_all):
        return ()
    rows = training_set.take(np.flatnonzero(past.any(axis=1)))
    rows = thinned(rows, _MOST_ROWS, rng) if past.any() else rows
    uncut, rest = [], Box()
    for dimension in np.argsort(-past.sum(axis=0), kind="stable").tolist():
        rest, box = _halves(rest, dimension, CLAMP[dimension])
        uncut.append(box)
    cuts = {box: _best_cut(box, rows) for box in uncut}
    uncut = [] if cover_all else uncut
    while len(cuts.keys() - uncut) <= MOST_BOXES - 2:
        box = max(cuts, key=lambda x: cuts[x].gain)
        if cuts[box].gain < _LEAST_GAIN:
            break
        cuts |= {half: _best_cut(half, rows) for half in cuts.pop(box).halves}
    return tuple(sorted(cuts.keys() - uncut))


def withhold(
    training_set: TrainingSet, boxes: Sequence[Box], rng: np.random.Generator
) -> tuple[TrainingSet, TrainingSet]:
    """Return the rows to train on, and a few invented rows in the boxes to judge the boxes by."""
    sizes, _, weights = training_set
    light = (box_numbers(boxes, sizes) >= 0) & (weights <= np.median(weights))
    withheld = light & (rng.integers(_WITHHELD, size=len(sizes)) == 0)
    return training_set.take(~withheld), training_set.take(withheld)


def keep_useful(
    ranges: Ranges, network: Network, withheld: TrainingSet, cover_all: bool
) -> Ranges | None:
    """Keep the boxes in which the withheld sizes get better picks than from the plain network.

    To `cover_all`, the other boxes stay too, but add nothing.
    """

    def reached(network: Network, rows: TrainingSet) -> float:
        logits = forward(network, GEMM, GEMM.split(rows.sizes))
        picks = np.where(rows.efficiency == INVALID, -np.inf, logits).argmax(axis=1)
        return float(rows.efficiency[np.arange(len(picks)), picks].sum())

    numbers, kept = box_numbers(ranges.boxes, withheld.sizes), []
    for number in range(len(ranges.boxes)):
        rows = withheld.take(numbers == number)
        if reached(ranges.folded(network, number), rows) > reached(network, rows):
            kept.append(number)
    if cover_all:
        is_kept = np.isin(np.arange(len(ranges.boxes)), kept)[:, None]
        return Ranges(ranges.linear1 * is_kept, ranges.res * is_kept, ranges.boxes, ranges.block)
    boxes = tuple(ranges.boxes[i] for i in kept)
    return Ranges(ranges.linear1[kept], ranges.res[kept], boxes, ranges.block) if kept else None
