"""What is worth an encoder's multiply-adds: the tiles that win, and the alignments that matter."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.sizes import clamp
from mlp_select.training.distillation import TrainingSet
from mlp_select.training.encoder import ALIGNMENTS, EncoderPlan, K, M, N, Tile
from mlp_select.training.split_gain import OctaveCells, by_octave, split_gains, thinned

# How many tiles, and up to which count they are exact: from the dearest encoder to the cheapest.
_DETAIL = ((12, 32), (10, 24), (8, 20), (8, 16), (6, 16), (6, 12), (4, 12), (4, 8), (2, 8))
_TILE_LENGTHS = range(16, 513)  # outside this, the sums would not be exact
_LEAST_TILE_SHARE = 0.005  # of the sizes, that a tile must win
_LEAST_ALIGNMENT_GAIN = 3e-4  # of mean efficiency
_VITAL_ALIGNMENT_GAIN = 0.01  # such a flag is worth more than all the thresholds
_MOST_ROWS = 20_000


def _winning_tiles(training_set: TrainingSet, kernels: Sequence[Kernel]) -> tuple[Tile, ...]:
    wins = np.bincount(training_set.efficiency.argmax(axis=1), training_set.weights, len(kernels))
    shares: dict[Tile, float] = defaultdict(float)
    for kernel, share in zip(kernels, wins / wins.sum(), strict=True):
        tile = Tile(kernel.shape.tile_m or 0, kernel.shape.tile_n or 0, kernel.shape.split or 1)
        if tile.m in _TILE_LENGTHS and tile.n in _TILE_LENGTHS:
            shares[tile] += share
    ranked = sorted(shares, key=lambda tile: -shares[tile])
    return tuple(tile for tile in ranked if shares[tile] >= _LEAST_TILE_SHARE)


def _alignment_gains(rows: OctaveCells) -> dict[tuple[int, tuple[int, int]], float]:
    """For each flag that varies."""
    gains, seen = {}, clamp(rows.sizes)
    for dimension in (M, N, K):
        for over, multiple in ALIGNMENTS:
            flag = seen[:, dimension] % multiple == over
            if flag.any() and not flag.all():
                gains[dimension, (over, multiple)] = split_gains(rows, flag.astype(int)).item()
    return gains


def encoder_plans(
    measured_sizes: np.ndarray,
    training_set: TrainingSet,
    kernels: Sequence[Kernel],
    cu_count: int | None,
    rng: np.random.Generator,
) -> Iterator[EncoderPlan]:
    """From the best to the cheapest. With no `cu_count`, none counts tiles."""
    seen = clamp(measured_sizes)
    plain = EncoderPlan(tuple(seen.min(axis=0).tolist()), tuple(seen.max(axis=0).tolist()))
    gains = _alignment_gains(by_octave(thinned(training_set, _MOST_ROWS, rng)))
    ranked = sorted(gains, key=lambda flag: -gains[flag])
    gainful = tuple(flag for flag in ranked if gains[flag] >= _LEAST_ALIGNMENT_GAIN)
    if cu_count and (tiles := _winning_tiles(training_set, kernels)):
        tiled = plain._replace(alignments=gainful, cu_count=cu_count)
        for count, exact in _DETAIL:
            yield tiled._replace(tiles=tiles[:count], exact_tiles=exact)
        for count, exact in _DETAIL[-2:]:
            yield tiled._replace(tiles=tiles[:count], exact_tiles=exact, thresholds=False)
    for alignments in (tuple(ranked), gainful, gainful[:2]):
        yield plain._replace(alignments=alignments)
    if vital := tuple(flag for flag in ranked if gains[flag] >= _VITAL_ALIGNMENT_GAIN):
        for count in (2, 1):
            yield plain._replace(alignments=vital[:count], thresholds=False)
    yield plain
    yield plain._replace(thresholds=False)
