"""Fixed first blocks that compute what a ReLU network is bad at learning.

Tensile gives the network raw sizes and their remainders mod 256. Kernel speed follows their
logarithms, sharp thresholds, divisibility, and counts of tiles and waves. All of those are
piecewise linear on whole numbers, so ordinary blocks with constructed weights compute them, and the
runtime needs no change. The results are exact in float32, in any order of summation.
"""

import math
from typing import NamedTuple

import numpy as np

from mlp_select.gemm.sizes import CLAMP
from mlp_select.network.weights import Block
from mlp_select.space.features import FEATURES, REMAINDER_FEATURES, SIZE_FEATURES
from mlp_select.training.block_builder import (
    ONE,
    BlockBuilder,
    polyline,
    rounded,
    staircase,
    zigzag,
)

M, N, BATCH, K = range(4)
# A flag says that a dimension is this much over a multiple of that much.
ALIGNMENTS = ((0, 4), (2, 4), (0, 8), (0, 16), (0, 32), (0, 64))
_WAVE_HEIGHTS = (1, 1.625, 2, 2.375, 2.625)  # log2 of 2 to 6 waves, in eighths for exact sums
_WAVE_EDGE = 2**-7  # the octaves within which a wave's step rises
# Four to an octave. With two, a count errs by 2%, which often puts a size in the wrong wave.
_KNOTS = sorted({2, 3, *(x * 2**i for x in (4, 5, 6, 7) for i in range(13))})


class Tile(NamedTuple):
    m: int
    n: int
    split: int


class EncoderPlan(NamedTuple):
    """What an encoder computes, beside each dimension's logarithm."""

    low: tuple[int, ...]  # the measured range of each clamped dimension
    high: tuple[int, ...]
    thresholds: bool = True  # a flag for passing each power of two in that range
    alignments: tuple[tuple[int, tuple[int, int]], ...] = ()  # a dimension, and one of ALIGNMENTS
    tiles: tuple[Tile, ...] = ()  # for each, the logarithms of the counts of tiles and of waves
    exact_tiles: int = 0  # a count along M or N is exact up to this, and smooth above
    cu_count: int = 1


def _add_magnitude(builder: BlockBuilder, x: np.ndarray, dimension: int, plan: EncoderPlan) -> None:
    """About log2(x), and the flags for x > 2^i."""
    cap, low, high = CLAMP[dimension], plan.low[dimension], plan.high[dimension]
    log = 16 * ONE
    for power in (2**i for i in range(cap.bit_length()) if 2**i >= low // 4):
        below = builder.hidden(min(power + 1, cap) * ONE - x)
        log = log - below / min(power, cap // 2)  # the last hinge stands for all higher ones too
        if plan.thresholds and low <= min(power, cap - 1) < high:
            builder.output(ONE - below)
    builder.output(log)


def _fold_remainder(builder: BlockBuilder, remainder: np.ndarray) -> list[np.ndarray]:
    """Hinges at 0, 8, 16 and 24 on the distance to a multiple of 64."""
    to_64 = zigzag([builder.hidden(remainder - at * ONE) for at in range(0, 256, 32)])
    return [builder.output(to_64 - at * ONE) for at in range(0, 32, 8)]


def _alignment_flag(
    builder: BlockBuilder, folded: list[np.ndarray], over: int, multiple: int
) -> np.ndarray:
    """An expression that is 1 if the flag holds, and at most 0 if not."""
    hinges, spacing = folded, 8
    if multiple < 16:
        hinges, spacing = [builder.hidden(zigzag(folded) - at * ONE) for at in range(0, 8, 2)], 2
    distance = zigzag(hinges[:: multiple // 2 // spacing])
    return distance - ONE if over else ONE - distance


def _log_count(
    builder: BlockBuilder, x: np.ndarray, tile: int, exact: int, high: int
) -> np.ndarray:
    """log2(ceil(x / tile)), for any length of tile. It is flat past the measured `high`."""
    counts = range(1, min(exact, math.ceil(high / tile)))
    edges, heights = [count * tile for count in counts], [math.log2(x + 1) for x in counts]
    if high <= exact * tile:
        return staircase(builder, x, edges, [*map(rounded, heights)])
    knots = [exact * tile, *(knot for knot in _KNOTS if exact * tile < knot < high), high]
    logs = [math.log2(knot / tile + 0.5) for knot in knots]  # the last tile is half full on average
    steps = staircase(builder, x, [*edges, knots[0]], [*map(rounded, [*heights, logs[0]])])
    return steps + polyline(builder, x, knots, [log - logs[0] for log in logs])


def _log_batch(builder: BlockBuilder, batch: np.ndarray, plan: EncoderPlan) -> np.ndarray:
    knots = [1, *(knot for knot in _KNOTS if knot <= CLAMP[BATCH])]
    if plan.low[BATCH] == plan.high[BATCH]:
        return rounded(math.log2(plan.low[BATCH])) * ONE
    return polyline(builder, batch, knots, [math.log2(knot) for knot in knots])


def _log_waves(builder: BlockBuilder, log_tiles: np.ndarray, per_wave: float) -> np.ndarray:
    """log2(ceil(tiles / per_wave)): a step for each of the first waves, and a line after them."""
    waves = range(1, len(_WAVE_HEIGHTS) + 2)
    *edges, last = (
        rounded(math.log2(int(count * per_wave) + 0.5) - _WAVE_EDGE / 2) for count in waves
    )
    steps = staircase(builder, log_tiles, edges, _WAVE_HEIGHTS, _WAVE_EDGE)
    return steps + builder.hidden(log_tiles - (last + _WAVE_EDGE) * ONE)


def build_encoder(plan: EncoderPlan, mean: np.ndarray, scale: np.ndarray) -> tuple[Block, ...]:
    """One block, or two if the plan has alignments or tiles. The first undoes the scaler."""
    first = last = BlockBuilder(FEATURES)
    raw = [x * scale[i] + mean[i] * ONE for i, x in enumerate(first.inputs)]
    size = [raw[i] for i in SIZE_FEATURES]
    if plan.alignments or plan.tiles:
        remainders = dict(zip((M, N, K), REMAINDER_FEATURES, strict=True))
        aligned = sorted({dimension for dimension, _ in plan.alignments})
        folded = {i: _fold_remainder(first, raw[remainders[i]]) for i in aligned}
        lengths = sorted({(i, tile[i]) for tile in plan.tiles for i in (M, N)})
        log_counts = {
            (i, length): first.output(
                _log_count(first, size[i], length, plan.exact_tiles, plan.high[i])
            )
            for i, length in lengths
        }
        log_batch = first.output(_log_batch(first, size[BATCH], plan)) if plan.tiles else None
        size = [first.output(x) for x in size]
        last = first.next_builder()
        for dimension, flag in plan.alignments:
            last.output(_alignment_flag(last, folded[dimension], *flag))
        for log_count in log_counts.values():
            last.output(log_count)
        for tile in plan.tiles:
            log_tiles = log_counts[M, tile.m] + log_counts[N, tile.n] + log_batch
            last.output(_log_waves(last, log_tiles, plan.cu_count / tile.split))
    for dimension, x in enumerate(size):
        _add_magnitude(last, x, dimension, plan)
    return (first.block(),) if last is first else (first.block(), last.block())
