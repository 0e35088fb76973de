"""Estimate what a picker gains by knowing one more fact about a size than its rough magnitude."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mlp_select.gemm.sizes import clamp
from mlp_select.surrogate.sampling import distinct
from mlp_select.training.distillation import TrainingSet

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
