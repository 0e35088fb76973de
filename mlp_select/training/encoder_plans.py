"""Decide what an encoder should compute: the tiles that win, and the alignments that matter.

Each choice rests on an estimate of what a picker gains by knowing that one fact about a size,
beyond its rough magnitude.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mlp_select.problems.kernel import Kernel
from mlp_select.problems.sampling import distinct
from mlp_select.problems.sizes import clamp
from mlp_select.training.distillation import TrainingSet
from mlp_select.training.encoder import ALIGNMENTS, Alignment, Detail, EncoderPlan, K, M, N, Tile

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
