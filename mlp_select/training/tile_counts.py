"""The encoder's counts of tiles and waves, as expressions of a block's units.

There are two ways to count. The rough way is exact for the first tiles and waves, and takes two
blocks. The exact way takes four, but shows a last wave that holds only a few tiles, even among a
thousand. Some kernels fall to half their speed there. On the simulated A100 the exact way raises
the first percentile from 0.53 to 0.94. Elsewhere the rough way does more with a small budget.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mlp_select.space.features import MODULUS
from mlp_select.training.block_builder import (
    ONE,
    BlockBuilder,
    polyline,
    rising_polyline,
    rounded,
    staircase,
)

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
