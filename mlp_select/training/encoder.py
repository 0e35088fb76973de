"""Construct a residual block's weights from piecewise linear formulas.

The encoder's counts of tiles and waves, as expressions of a block's units.

There are two ways to count. The rough way is exact for the first tiles and waves, and takes two
blocks. The exact way takes four, but shows a last wave that holds only a few tiles, even among a
thousand. Some kernels fall to half their speed there. On the simulated A100 the exact way raises
the first percentile from 0.53 to 0.94. Elsewhere the rough way does more with a small budget.

The encoder: fixed first blocks that compute what a ReLU network is bad at learning.

Tensile gives the network raw sizes and their remainders mod 256. Kernel speed follows their
logarithms, sharp thresholds, divisibility, and counts of tiles and waves. All of those are
piecewise linear on whole numbers, so ordinary blocks with constructed weights compute them, and the
runtime needs no change. Flags and steps are exact in float32, in any order of summation.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mlp_select.model.network import Block, Layer
from mlp_select.problems.sizes import CLAMP
from mlp_select.problems.space import FEATURES, MODULUS, REMAINDER_FEATURES, SIZE_FEATURES

# A linear expression is a vector with a coefficient for each input of a block, for each hidden
# unit, and last for the constant 1.
_UNITS = 1024
ONE = np.eye(1, _UNITS + 1, _UNITS)[0]

# float32 has 24 bits. With terms rounded to these, every sum is exact in any order.
_STEP_BITS, _SLOPE_BITS = 9, 16


def _unit(position: int) -> np.ndarray:
    unit = np.zeros(_UNITS + 1)
    unit[position] = 1
    return unit


class BlockBuilder:
    """Collects the hidden units and the outputs of one block."""

    def __init__(self, inputs: int) -> None:
        self.inputs = [_unit(i) for i in range(inputs)]
        self._hidden: dict[bytes, int] = {}
        self._outputs: list[np.ndarray] = []

    def hidden(self, expression: np.ndarray) -> np.ndarray:
        """Add the hidden unit `relu(expression)` of the inputs. Equal expressions share a unit."""
        position = self._hidden.setdefault((expression + 0.0).tobytes(), len(self._hidden))
        return _unit(len(self.inputs) + position)

    def output(self, expression: np.ndarray) -> np.ndarray:
        """Add the output `relu(expression)`, and return it as an input of the next block."""
        self._outputs.append(expression)
        return _unit(len(self._outputs) - 1)

    def next_builder(self) -> "BlockBuilder":
        """Return a builder for the block that reads this one's outputs."""
        return BlockBuilder(len(self._outputs))

    def block(self) -> Block:
        """Return the weights."""
        if not self._hidden:
            self.hidden(0 * ONE)  # A layer cannot be empty.
        hidden = np.array([np.frombuffer(x) for x in self._hidden], np.float32).T
        out = np.array(self._outputs, np.float32).T
        inputs, units = len(self.inputs), len(self.inputs) + len(self._hidden)
        return Block(
            Layer(hidden[:inputs].copy(), hidden[-1].copy()),
            Layer(out[inputs:units].copy(), out[-1].copy()),
            Layer(out[:inputs].copy(), np.zeros_like(out[-1])),
        )


def rounded(value: float, bits: int = _STEP_BITS) -> float:
    """Round to `bits` binary places."""
    return round(value * 2**bits) / 2**bits


def zigzag(hinges: Sequence[np.ndarray]) -> np.ndarray:
    """Return how far x is from a multiple of `2 * step`, given `relu(x - i * step)` for each i."""
    return hinges[0] + sum(2 * (-1) ** i * hinge for i, hinge in enumerate(hinges) if i)


def staircase(
    builder: BlockBuilder,
    x: np.ndarray,
    edges: Sequence[float],
    heights: Sequence[float],
    width: float = 1,
) -> np.ndarray:
    """Return the function of x that is 0 at first, and `heights[i]` from `edges[i] + width` on."""
    total, before = 0 * ONE, 0.0
    for edge, height in zip(edges, heights, strict=True):
        below = builder.hidden((edge + width) * ONE - x) - builder.hidden(edge * ONE - x)
        total = total + (height - before) * (ONE - below / width)
        before = height
    return total


def polyline(
    builder: BlockBuilder,
    x: np.ndarray,
    knots: Sequence[float],
    values: Sequence[float],
    bits: int = _SLOPE_BITS,
) -> np.ndarray:
    """Return the function of x that runs straight between `values`, and is flat outside them.

    It is built from the last knot down, so that no term grows with x and sums stay exact.
    """
    reached, before = rounded(values[-1], bits), 0.0
    total = reached * ONE
    for (end, start), value in zip(pairwise(knots[::-1]), values[-2::-1], strict=True):
        slope = rounded((reached - value) / (end - start), bits)
        total = total - (slope - before) * builder.hidden(end * ONE - x)
        reached, before = reached - slope * (end - start), slope
    # No input is below 1, so a first knot there needs no unit.
    return total + before * builder.hidden(knots[0] * ONE - x) if knots[0] > 1 else total


def rising_polyline(
    builder: BlockBuilder, x: np.ndarray, knots: Sequence[float], values: Sequence[float]
) -> np.ndarray:
    """Return a polyline that is 0 up to the first knot, and whose last slope goes on.

    Its units are 0 below the first knot, as a staircase's are 0 above its last edge. So the two can
    be added without mixing large terms and fine ones, which float32 would round.
    """
    total, reached, before = 0 * ONE, 0.0, 0.0
    for (start, end), value in zip(pairwise(knots), values[1:], strict=True):
        slope = rounded((value - reached) / (end - start), _SLOPE_BITS)
        total = total + (slope - before) * builder.hidden(x - start * ONE)
        reached, before = reached + slope * (end - start), slope
    return total


# The step from one wave to the next rises within this many octaves of the count of tiles.
_ROUGH_EDGE, _EXACT_EDGE = 2**-7, 2**-10
# These numbers of binary places keep the sums short enough for float32.
_HEIGHT_BITS, _EDGE_BITS, _LOAD_SLOPE_BITS = 3, 12, 3
# Rough counts of all lengths share these knots, and so their units. There are four to an octave.
# With two, a count errs by 2%, which often puts a size in the wrong wave.
_SHARED_KNOTS = sorted(x * 2**i for x in (4, 5, 6, 7) for i in range(13))
_WAVE_KNOTS = (1, 2, 3, 4, 6, 10)  # The logarithm of an exact count of waves is right at these.


class Tile(NamedTuple):
    """A tile of the output, with the number of workgroups that share its K."""

    m: int
    n: int
    split: int
    waves: int = 6  # Its waves are counted one by one up to this number.


class Detail(NamedTuple):
    """How finely the logarithm of a count of tiles is computed."""

    exact: int = 16  # It is exact up to this count.
    knots: int = 4  # Above that, the exact way has this many knots to an octave.


def _wave_edges(tile: Tile, cu_count: int, width: float) -> list[float]:
    """Return log2 of the number of tiles at which the step to each next wave starts."""
    per_wave = max(cu_count / tile.split, 1)
    full = (int(count * per_wave) for count in range(1, tile.waves + 1))
    return [rounded(math.log2(tiles + 0.5) - width / 2, _EDGE_BITS) for tiles in full]


def rough_log_count(
    builder: BlockBuilder, x: np.ndarray, length: int, high: int, detail: Detail
) -> np.ndarray:
    """Return about `log2(ceil(x / length))`. It holds up to the largest measured x, `high`."""
    counts = range(1, min(detail.exact, math.ceil(high / length)))
    edges, heights = [count * length for count in counts], [math.log2(i + 1) for i in counts]
    if high <= detail.exact * length:
        return staircase(builder, x, edges, [*map(rounded, heights)])
    start = detail.exact * length
    knots = [start, *(knot for knot in _SHARED_KNOTS if start < knot < high), high]
    logs = [math.log2(knot / length + 0.5) for knot in knots]  # The last tile is about half full.
    steps = staircase(builder, x, [*edges, knots[0]], [*map(rounded, [*heights, logs[0]])])
    return steps + rising_polyline(builder, x, knots, [log - logs[0] for log in logs])


def rough_log_waves(
    builder: BlockBuilder, log_tiles: np.ndarray, tile: Tile, cu_count: int
) -> np.ndarray:
    """Return about log2 of the number of waves: a step for each of the first, and then a line."""
    *edges, last = _wave_edges(tile, cu_count, _ROUGH_EDGE)
    heights = [rounded(math.log2(count), _HEIGHT_BITS) for count in range(2, tile.waves + 1)]
    steps = staircase(builder, log_tiles, edges, heights, _ROUGH_EDGE)
    return steps + builder.hidden(log_tiles - (last + _ROUGH_EDGE) * ONE)


def count_unit(length: int) -> int:
    """Return what one tile adds to `tile_count`. The unit keeps that count a whole number."""
    return 1 if MODULUS % length == 0 else length


def tile_count(
    builder: BlockBuilder, x: np.ndarray, remainder: np.ndarray, length: int, detail: Detail
) -> np.ndarray:
    """Return `ceil(x / length) * count_unit(length)`, given x and its remainder mod 256.

    If the length divides 256, this is exact for every x. Otherwise it is exact up to `detail.exact`
    tiles, and above that too high by less than a tile.
    """
    if count_unit(length) == 1:
        edges = range(0, MODULUS, length)
        in_remainder = staircase(builder, remainder, edges, range(1, len(edges) + 1))
        return (x - remainder) / length + in_remainder
    edges = range(length, detail.exact * length + 1, length)
    above = builder.hidden(x - (edges[-1] + 1) * ONE)
    return length * ONE + staircase(builder, x, edges, edges) + above


def log_count(
    builder: BlockBuilder, count: np.ndarray, most: int, unit: int, detail: Detail
) -> np.ndarray:
    """Return `log2(count / unit)` for up to `most` units.

    Between knots it is slightly high, because too low a count would hide the start of a wave.
    """
    knots = [*range(1, min(detail.exact, most) + 1)]
    while knots[-1] < most:
        knots.append(min(max(round(knots[-1] * 2 ** (1 / detail.knots)), knots[-1] + 1), most))
    # A chord lies this far below the logarithm, so its ends are raised by as much.
    sags = [math.log2((a + b) / 2 / (a * b) ** 0.5) * (b - a > 1) for a, b in pairwise(knots)]
    raised = np.log2(knots) + np.maximum([0, *sags], [*sags, 0])
    return polyline(builder, count, [knot * unit for knot in knots], raised.tolist())


def waves_and_load(
    builder: BlockBuilder, log_tiles: np.ndarray, tile: Tile, cu_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the whole number of waves, and about the same number before it is rounded up."""
    edges = _wave_edges(tile, cu_count, _EXACT_EDGE)
    waves = ONE + staircase(builder, log_tiles, edges[:-1], range(1, tile.waves), _EXACT_EDGE)
    knots = [edges[0] - 1, *edges]
    return waves, polyline(builder, log_tiles, knots, range(len(knots)), _LOAD_SLOPE_BITS)


def log_waves(builder: BlockBuilder, waves: np.ndarray, tile: Tile) -> np.ndarray:
    """Return about log2 of a whole number of waves."""
    knots = [*(knot for knot in _WAVE_KNOTS if knot < tile.waves), tile.waves]
    return polyline(builder, waves, knots, np.log2(knots).tolist())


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
    return builder.output(log_count(builder, batch, CLAMP[BATCH], 1, plan.detail))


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
            rough_log_count(stack.top, stack.size[i], length, plan.high[i], plan.detail)
        )
        for i, length in _lengths(plan)
    }
    log_batch = _log_batch(stack.top, stack.size[BATCH], plan)
    _add_alignments(stack, plan)
    for tile in plan.tiles:
        log_tiles = logs[M, tile.m] + logs[N, tile.n] + log_batch
        stack.add_result(rough_log_waves(stack.top, log_tiles, tile, plan.cu_count))


def _add_exact_counts(stack: _Stack, plan: EncoderPlan) -> None:
    """Add a block each for the counts, their logarithms, the waves, and the last wave's gap."""
    counts, logs = {}, {}
    for i, length in _lengths(plan):
        x, remainder = stack.size[i], stack.remainders[i]
        count = tile_count(stack.top, x, remainder, length, plan.detail)
        counts[i, length] = stack.top.output(count)
    _add_alignments(stack, plan)

    for (i, length), count in counts.items():
        most, unit = math.ceil(plan.high[i] / length), count_unit(length)
        log = log_count(stack.top, count, most, unit, plan.detail)
        logs[i, length] = stack.add_result(log)
    log_batch = _log_batch(stack.top, stack.size[BATCH], plan)
    stack.add_block()

    counted = []
    for tile in plan.tiles:
        log_tiles = logs[M, tile.m] + logs[N, tile.n] + log_batch
        waves, load = waves_and_load(stack.top, log_tiles, tile, plan.cu_count)
        counted.append((tile, stack.top.output(waves), stack.top.output(load)))
    stack.add_block()

    for tile, waves, load in counted:
        stack.add_result(log_waves(stack.top, waves, tile))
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
