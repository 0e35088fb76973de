"""What a picker would gain by knowing one more fact about a size, beside its rough magnitude."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mlp_select.gemm.sizes import clamp
from mlp_select.surrogate.sampling import distinct
from mlp_select.training.distillation import TrainingSet

_MOST_KERNELS = 24  # those that win most often stand for all
_TIE_BREAK = 1e-3  # a side with no sizes takes the pick of its cell


class Survey(NamedTuple):
    """Some rows of a training set, ready for many questions."""

    sizes: np.ndarray
    efficiency: np.ndarray  # times each row's weight
    cells: np.ndarray  # equal for sizes in the same octaves


def survey(rows: TrainingSet) -> Survey:
    wins = np.bincount(rows.efficiency.argmax(axis=1), rows.weights)
    efficiency = rows.efficiency[:, np.argsort(-wins)[:_MOST_KERNELS]]
    cells = distinct(np.ceil(np.log2(clamp(rows.sizes))))[1]
    return Survey(rows.sizes, efficiency * rows.weights[:, None].astype(np.float32), cells)


def split_gains(rows: Survey, bins: np.ndarray) -> np.ndarray:
    """For each i: the weighted efficiency gained by telling `bins <= i` from `bins > i`.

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
    """At most `most` of the rows, in random order and with the same total weight."""
    kept = rows.take(rng.permutation(len(rows.sizes))[:most])
    return kept._replace(weights=kept.weights * (rows.weights.sum() / kept.weights.sum()))
