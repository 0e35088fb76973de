"""The simple pickers that a network has to beat."""

import numpy as np
from scipy.spatial import KDTree

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.evaluation.outcomes import Outcomes, outcomes
from mlp_select.space.space import Space
from mlp_select.tensile.gridbased import gridbased_picks
from mlp_select.training.pruning import efficiency_table

_OTHER_CATEGORY = 100  # In octaves: a neighbour of another category is the very last resort.


def _coordinates(sizes: np.ndarray, space: Space) -> np.ndarray:
    """Return points whose distances say how unlike two problems are."""
    if space.is_gemm:
        return np.log2(sizes)
    is_category = [bool(dimension.categories) for dimension in space.dimensions]
    return np.where(is_category, _OTHER_CATEGORY * sizes, np.log2(1.0 + sizes))


def baseline_outcomes(train: Benchmarks, test: Benchmarks) -> dict[str, Outcomes]:
    """Let each baseline learn from `train` and pick for `test`, which has the same kernels."""
    efficiency, weights = efficiency_table(train, np.arange(len(train.solutions)))
    winner, neighbours = train.winners, KDTree(_coordinates(train.sizes, train.space))
    picks = {
        "best_single": np.full(len(test.sizes), (weights @ efficiency).argmax()),
        "nearest": winner[neighbours.query(_coordinates(test.sizes, test.space))[1]],
    }
    if train.space.is_gemm:
        picks["gridbased"] = gridbased_picks(train.sizes, winner, train.solutions, test.sizes)
    return {name: outcomes(test, train.solutions, picks[name]) for name in picks}
