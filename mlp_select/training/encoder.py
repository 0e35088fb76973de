"""The encoder: fixed first blocks that compute what a ReLU network is bad at learning.

Tensile gives the network raw sizes and their remainders mod 256. Kernel speed follows their
logarithms, sharp thresholds, divisibility, and counts of tiles and waves. All of those are
piecewise linear on whole numbers, so ordinary blocks with constructed weights compute them, and the
runtime needs no change. Flags and steps are exact in float32, in any order of summation.
"""

import math
from typing import NamedTuple

import numpy as np

from mlp_select.gemm.sizes import CLAMP
from mlp_select.network.weights import Block
from mlp_select.space.features import FEATURES, REMAINDER_FEATURES, SIZE_FEATURES
from mlp_select.training import tile_counts
from mlp_select.training.block_builder import ONE, BlockBuilder, rounded, zigzag
from mlp_select.training.tile_counts import Detail, Tile

M, N, BATCH, K = range(4)
# Each is a remainder and a divisor. Its flag says that a dimension leaves that remainder.
ALIGNMENTS = ((0, 4), (2, 4), (0, 8), (0, 16), (0, 32), (0, 64))
Alignment = tuple[int, tuple[int, int]]  # A dimension, and one of `ALIGNMENTS`.


class EncoderPlan(NamedTuple):
    """What an encoder computes, beside the logarithm of each dimension."""

    low: tuple[int, ...]  # `low` and `high` are the measured range of each clamped dimension.
    high: tuple[int, ...]
    thresholds: bool = True  # Add a flag for passing each power of two in that range.
    alignments: tuple[Alignment, ...] = ()
    tiles: tuple[Tile, ...] = ()  # Count these tiles and their waves.
    detail: Detail = Detail()
    exact: bool = False  # Count them in the exact way of `tile_counts.py`.
    cu_count: int = 1


def _add_magnitude(builder: BlockBuilder, x: np.ndarray, dimension: int, plan: EncoderPlan) -> None:
    """Output about log2(x), and the flags for x > 2^i."""
    cap, low, high = CLAMP[dimension], plan.low[dimension], plan.high[dimension]
    log = 16 * ONE
    for power in (2**i for i in range(cap.bit_length()) if 2**i >= low // 4):
        below = builder.hidden(min(power + 1, cap) * ONE - x)
        log = log - below / min(power, cap // 2)  # The last hinge stands for all higher ones.
        if plan.thresholds and low <= min(power, cap - 1) < high:
            builder.output(ONE - below)
    builder.output(log)


def _fold_remainder(builder: BlockBuilder, remainder: np.ndarray) -> list[np.ndarray]:
    """Output hinges at 0, 8, 16 and 24 on the distance to a multiple of 64."""
    to_64 = zigzag([builder.hidden(remainder - at * ONE) for at in range(0, 256, 32)])
    return [builder.output(to_64 - at * ONE) for at in range(0, 32, 8)]


def _alignment_flag(
    builder: BlockBuilder, folded: list[np.ndarray], over: int, multiple: int
) -> np.ndarray:
    """Return an expression that is 1 if the flag holds, and at most 0 if not."""
    hinges, spacing = folded, 8
    if multiple < 16:
        hinges, spacing = [builder.hidden(zigzag(folded) - at * ONE) for at in range(0, 8, 2)], 2
    distance = zigzag(hinges[:: multiple // 2 // spacing])
    return distance - ONE if over else ONE - distance


def _lengths(plan: EncoderPlan) -> list[tuple[int, int]]:
    """Return each dimension and length of tile that must be counted."""
    return sorted({(i, tile[i]) for tile in plan.tiles for i in (M, N)})


def _log_batch(builder: BlockBuilder, batch: np.ndarray, plan: EncoderPlan) -> np.ndarray:
    """Return log2 of the batch for the next block. It takes an output only if the batch varies."""
    if plan.low[BATCH] == plan.high[BATCH]:
        return rounded(math.log2(plan.low[BATCH])) * ONE
    return builder.output(tile_counts.log_count(builder, batch, CLAMP[BATCH], 1, plan.detail))


class _Stack:
    """The encoder's blocks so far, and the values that each block must hand on to the next."""

    def __init__(self, mean: np.ndarray, scale: np.ndarray) -> None:
        self.builders = [BlockBuilder(FEATURES)]
        raw = [x * scale[i] + mean[i] * ONE for i, x in enumerate(self.top.inputs)]
        self.size = [raw[i] for i in SIZE_FEATURES]
        self.remainders = {i: raw[x] for i, x in zip((M, N, K), REMAINDER_FEATURES, strict=True)}
        self.results: list[np.ndarray] = []  # Outputs that the trained blocks are to see.

    @property
    def top(self) -> BlockBuilder:
        return self.builders[-1]

    def add_result(self, expression: np.ndarray) -> np.ndarray:
        self.results.append(self.top.output(expression))
        return self.results[-1]

    def add_block(self) -> None:
        self.size = [*map(self.top.output, self.size)]
        self.builders.append(self.top.next_builder())
        self.results = [*map(self.top.output, self.results)]


def _add_alignments(stack: _Stack, plan: EncoderPlan) -> None:
    """Finish the first block, and put the flags of alignment in the second."""
    aligned = sorted({dimension for dimension, _ in plan.alignments})
    folded = {i: _fold_remainder(stack.top, stack.remainders[i]) for i in aligned}
    stack.add_block()
    for dimension, flag in plan.alignments:
        stack.add_result(_alignment_flag(stack.top, folded[dimension], *flag))


def _add_rough_counts(stack: _Stack, plan: EncoderPlan) -> None:
    logs = {
        (i, length): stack.add_result(
            tile_counts.rough_log_count(stack.top, stack.size[i], length, plan.high[i], plan.detail)
        )
        for i, length in _lengths(plan)
    }
    log_batch = _log_batch(stack.top, stack.size[BATCH], plan)
    _add_alignments(stack, plan)
    for tile in plan.tiles:
        log_tiles = logs[M, tile.m] + logs[N, tile.n] + log_batch
        stack.add_result(tile_counts.rough_log_waves(stack.top, log_tiles, tile, plan.cu_count))


def _add_exact_counts(stack: _Stack, plan: EncoderPlan) -> None:
    """Add a block each for the counts, their logarithms, the waves, and the last wave's gap."""
    counts, logs = {}, {}
    for i, length in _lengths(plan):
        x, remainder = stack.size[i], stack.remainders[i]
        count = tile_counts.tile_count(stack.top, x, remainder, length, plan.detail)
        counts[i, length] = stack.top.output(count)
    _add_alignments(stack, plan)

    for (i, length), count in counts.items():
        most, unit = math.ceil(plan.high[i] / length), tile_counts.count_unit(length)
        log = tile_counts.log_count(stack.top, count, most, unit, plan.detail)
        logs[i, length] = stack.add_result(log)
    log_batch = _log_batch(stack.top, stack.size[BATCH], plan)
    stack.add_block()

    counted = []
    for tile in plan.tiles:
        log_tiles = logs[M, tile.m] + logs[N, tile.n] + log_batch
        waves, load = tile_counts.waves_and_load(stack.top, log_tiles, tile, plan.cu_count)
        counted.append((tile, stack.top.output(waves), stack.top.output(load)))
    stack.add_block()

    for tile, waves, load in counted:
        stack.add_result(tile_counts.log_waves(stack.top, waves, tile))
        stack.add_result(waves - load)


def build_encoder(plan: EncoderPlan, mean: np.ndarray, scale: np.ndarray) -> tuple[Block, ...]:
    """Return the encoder's one, two or four blocks. The first one undoes the scaler."""
    stack = _Stack(mean, scale)
    if plan.tiles:
        (_add_exact_counts if plan.exact else _add_rough_counts)(stack, plan)
    elif plan.alignments:
        _add_alignments(stack, plan)
    for dimension, x in enumerate(stack.size):
        _add_magnitude(stack.top, x, dimension, plan)
    return tuple(builder.block() for builder in stack.builders)
