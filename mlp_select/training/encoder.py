"""The encoder: fixed first blocks that compute what a ReLU network is bad at learning.

Tensile gives the network raw sizes and their remainders mod 256. Kernel speed follows their
logarithms, sharp thresholds, divisibility, and counts of tiles and waves. All of those are
piecewise linear on whole numbers, so ordinary blocks with constructed weights compute them, and the
runtime needs no change. Flags and steps are exact in float32, in any order of summation.

There are two ways to count tiles and waves. The rough way is exact for the first of them, and takes
two blocks. The exact way takes four, but shows a last wave that holds only a few tiles, even among
a thousand. Some kernels fall to half their speed there. On the simulated A100 the exact way raises
the first percentile from 0.53 to 0.94. Elsewhere the rough way does more with a small budget.

The timings decide which tiles and alignments are encoded. Each choice rests on an estimate of what
a picker gains by knowing that one fact about a size, beyond its rough magnitude.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mlp_select.model.network import Block, Layer
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.sampling import distinct
from mlp_select.problems.sizes import BATCH, CLAMP, K, M, N, clamp
from mlp_select.problems.space import FEATURES, MODULUS, REMAINDER_FEATURES, SIZE_FEATURES
from mlp_select.training.distillation import TrainingSet

# A linear expression is a vector with a coefficient for each input of a block, for each hidden
# unit, and last for the constant 1.
_UNITS = 1024
ONE = np.eye(1, _UNITS + 1, _UNITS)[0]

# float32 has 24 bits. With terms rounded to these, every sum is exact in any order.
_STEP_BITS = 9
_SLOPE_BITS = 16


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
_ROUGH_EDGE = 2**-7
_EXACT_EDGE = 2**-10
# These numbers of binary places keep the sums short enough for float32.
_HEIGHT_BITS = 3
_EDGE_BITS = 12
_LOAD_SLOPE_BITS = 3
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
    exact: bool = False  # Count them in the exact way, which takes four blocks.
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


_MOST_KERNELS = 24  # The kernels that win most often stand for all of them.
_TIE_BREAK = 1e-3  # With this weight, a side without sizes takes the pick of its whole cell.


class OctaveCells(NamedTuple):
    """Rows of a training set, grouped by the octave of each dimension."""

    sizes: np.ndarray
    efficiency: np.ndarray  # It is multiplied by each row's weight.
    cells: np.ndarray  # Sizes in the same octaves have the same number here.


def by_octave(rows: TrainingSet) -> OctaveCells:
    """Group the rows, so that `split_gains` can be asked about many splits."""
    wins = np.bincount(rows.efficiency.argmax(axis=1), rows.weights)
    efficiency = rows.efficiency[:, np.argsort(-wins)[:_MOST_KERNELS]]
    cells = distinct(np.ceil(np.log2(clamp(rows.sizes))))[1]
    return OctaveCells(rows.sizes, efficiency * rows.weights[:, None].astype(np.float32), cells)


def split_gains(rows: OctaveCells, bins: np.ndarray) -> np.ndarray:
    """Return for each i the weighted efficiency gained by telling `bins <= i` from `bins > i`.

    Sizes in the same octaves share a pick, or two picks after the split. Picks are chosen on half
    of the sizes and scored on the other half, so that a split of no use gains nothing.
    """
    order = np.arange(len(bins))
    shape = (2, bins.max() + 1, rows.cells.max() + 1)
    groups = np.ravel_multi_index((order % 2, bins, rows.cells), shape)
    ones, starts = np.ones(len(bins), np.float32), np.append(order, len(bins))
    members = sparse.csc_array((ones, groups, starts), (np.prod(shape), len(bins)))
    up_to = np.cumsum((members @ rows.efficiency).reshape(*shape, -1), axis=1)
    whole = up_to[:, -1:]

    def reached(sums: np.ndarray) -> np.ndarray:
        picks = (sums + _TIE_BREAK * whole).argmax(axis=-1, keepdims=True)
        return np.take_along_axis(sums[::-1], picks, axis=-1).sum(axis=(0, 2, 3), dtype=float)

    return reached(up_to[:, :-1]) + reached(whole - up_to[:, :-1]) - reached(whole)


def thinned(rows: TrainingSet, most: int, rng: np.random.Generator) -> TrainingSet:
    """Return at most `most` of the rows, in random order and with the same total weight."""
    kept = rows.take(rng.permutation(len(rows.sizes))[:most])
    return kept._replace(weights=kept.weights * (rows.weights.sum() / kept.weights.sum()))


# These levels run from the dearest encoder to the cheapest. They were chosen on the simulated
# tables. A rough level is a number of tiles, and the count up to which they are exact.
_ROUGH_LEVELS = ((12, 32), (10, 24), (8, 20), (8, 16), (6, 16), (6, 12), (4, 12), (4, 8), (2, 8))
# An exact level is a number of tiles, the most waves to count, and the detail of the counts.
_EXACT_LEVELS = (
    (12, 24, Detail(16, 8)),
    (10, 20, Detail(16, 6)),
    (8, 20, Detail(12, 6)),
    (8, 16, Detail(12, 5)),
    (7, 12, Detail(8, 5)),
    (6, 10, Detail(8, 4)),
    (6, 6, Detail(8, 4)),
    (5, 6, Detail(6, 3)),
    (4, 6, Detail(6, 3)),
)
_VITAL_WAVE_GAIN = 0.02  # Waves are counted exactly if the last one is worth this much efficiency.
_JUDGED_TILES = 4  # That gain is summed over this many of the best tiles.
_COUNTED_WINS = 0.95  # A tile's waves are counted far enough to cover this share of its wins.
_TILE_LENGTHS = range(16, 513)  # With other lengths the sums would not be exact.
_LEAST_TILE_SHARE = 0.005  # A tile must win this share of the sizes.
_LEAST_ALIGNMENT_GAIN = 3e-4  # A flag must add this much mean efficiency.
_VITAL_ALIGNMENT_GAIN = 0.01  # A flag that adds this much is worth more than all the thresholds.
_MOST_ROWS = 20_000  # This bounds the time that judging the flags takes.


def _load(sizes: np.ndarray, tile: Tile, cu_count: int) -> np.ndarray:
    """Return the number of workgroups for each compute unit, at the sizes that the network sees."""
    m, n, batch, _ = clamp(sizes).T
    return np.ceil(m / tile.m) * np.ceil(n / tile.n) * batch * tile.split / cu_count


def _winning_tiles(rows: TrainingSet, kernels: Sequence[Kernel], cu_count: int) -> list[Tile]:
    """Return the tiles that win most often first, each with the waves within which it wins."""
    winners, columns = rows.efficiency.argmax(axis=1), defaultdict(list)
    for column, (m, n, _, split, *_) in enumerate(kernel.shape for kernel in kernels):
        if m and n and m in _TILE_LENGTHS and n in _TILE_LENGTHS:
            columns[Tile(m, n, split or 1)].append(column)
    shares = {}
    for tile, own in columns.items():
        wins = np.isin(winners, own)
        if (share := rows.weights[wins].sum() / rows.weights.sum()) >= _LEAST_TILE_SHARE:
            most = np.quantile(_load(rows.sizes[wins], tile, cu_count), _COUNTED_WINS)
            shares[tile._replace(waves=math.ceil(most) + 1)] = share
    return sorted(shares, key=lambda tile: -shares[tile])


def _wave_gain(rows: OctaveCells, tile: Tile, cu_count: int) -> float:
    """Return the efficiency that is gained by knowing whether the tile's last wave is half full."""
    load = _load(rows.sizes, tile, cu_count)
    is_empty = (load > 1) & (np.ceil(load) - load > 0.5)
    return split_gains(rows, is_empty.astype(int)).sum()


def _alignment_gains(rows: OctaveCells) -> dict[Alignment, float]:
    """Return the efficiency that each flag would add, if it varies at all."""
    gains, seen = {}, clamp(rows.sizes)
    for dimension in (M, N, K):
        for over, multiple in ALIGNMENTS:
            flag = seen[:, dimension] % multiple == over
            if flag.any() and not flag.all():
                gains[dimension, (over, multiple)] = split_gains(rows, flag.astype(int)).item()
    return gains


def _with_tiles(
    plan: EncoderPlan, tiles: list[Tile], rows: OctaveCells, vital: tuple[Alignment, ...]
) -> Iterator[EncoderPlan]:
    """Yield the plans that count tiles, from the best to the cheapest."""
    gain = sum(_wave_gain(rows, tile, plan.cu_count) for tile in tiles[:_JUDGED_TILES])
    for count, waves, detail in _EXACT_LEVELS if gain >= _VITAL_WAVE_GAIN else ():
        counted = tuple(x._replace(waves=min(x.waves, waves)) for x in tiles[:count])
        exact_plan = plan._replace(tiles=counted, detail=detail, exact=True, thresholds=False)
        yield exact_plan
        yield exact_plan._replace(alignments=vital)
    for thresholds, levels in ((True, _ROUGH_LEVELS), (False, _ROUGH_LEVELS[-2:])):
        for count, exact in levels:
            counted = tuple(Tile(x.m, x.n, x.split) for x in tiles[:count])
            yield plan._replace(tiles=counted, detail=Detail(exact), thresholds=thresholds)


def encoder_plans(
    measured_sizes: np.ndarray,
    training_set: TrainingSet,
    kernels: Sequence[Kernel],
    cu_count: int | None,
    rng: np.random.Generator,
) -> Iterator[EncoderPlan]:
    """Yield plans from the best to the cheapest. Without a `cu_count`, none counts tiles."""
    seen = clamp(measured_sizes)
    plain = EncoderPlan(tuple(seen.min(axis=0).tolist()), tuple(seen.max(axis=0).tolist()))
    rows = thinned(training_set, _MOST_ROWS, rng)
    gains = _alignment_gains(cells := by_octave(rows))
    ranked = sorted(gains, key=lambda flag: -gains[flag])
    useful = tuple(flag for flag in ranked if gains[flag] >= _LEAST_ALIGNMENT_GAIN)
    vital = tuple(flag for flag in ranked if gains[flag] >= _VITAL_ALIGNMENT_GAIN)
    if cu_count and (tiles := _winning_tiles(rows, kernels, cu_count)):
        tiled = plain._replace(alignments=useful, cu_count=cu_count)
        yield from _with_tiles(tiled, tiles, cells, vital)
    for alignments in (tuple(ranked), useful, useful[:2]):
        yield plain._replace(alignments=alignments)
    if vital:
        for count in (2, 1):
            yield plain._replace(alignments=vital[:count], thresholds=False)
    yield plain
    yield plain._replace(thresholds=False)
