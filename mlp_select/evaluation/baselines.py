"""The simple pickers that a network has to beat."""

import numpy as np
from scipy.spatial import KDTree

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.evaluation.outcomes import Outcomes, outcomes
from mlp_select.tensile.gridbased import gridbased_picks
from mlp_select.training.pruning import efficiency_table


def baseline_outcomes(train: Benchmarks, test: Benchmarks) -> dict[str, Outcomes]:
    """Each learns from `train` and picks for `test`, which has the same kernels."""
    efficiency, weights = efficiency_table(train, np.arange(len(train.solutions)))
    winner = train.winners
    picks = {
        "best_single": np.full(len(test.sizes), (weights @ efficiency).argmax()),
        "nearest": winner[KDTree(np.log2(train.sizes)).query(np.log2(test.sizes))[1]],
        "gridbased": gridbased_picks(train.sizes, winner, train.solutions, test.sizes),
    }
    return {name: outcomes(test, train.solutions, picks[name]) for name in picks}
