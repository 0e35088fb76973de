"""The simple pickers that a network has to beat."""

import numpy as np
from scipy.spatial import KDTree

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.evaluation.outcomes import Outcomes, outcomes
from mlp_select.tensile.gridbased import gridbased_picks
from mlp_select.training.pruning import efficiency_table

_CHUNK = 4096


def winners(benchmarks: Benchmarks) -> np.ndarray:
    chunks = (benchmarks.speed[i : i + _CHUNK] for i in range(0, len(benchmarks.speed), _CHUNK))
    return np.concatenate([np.fmax(chunk, 0).argmax(axis=1) for chunk in chunks])


def baseline_outcomes(train: Benchmarks, test: Benchmarks) -> dict[str, Outcomes]:
    """Each learns from `train` and picks for `test`, which has the same kernels."""
    efficiency, weights = efficiency_table(train, np.arange(len(train.solutions)))
    winner = winners(train)
    picks = {
        "best_single": np.full(len(test.sizes), (weights @ efficiency).argmax()),
        "nearest": winner[KDTree(np.log2(train.sizes)).query(np.log2(test.sizes))[1]],
        "gridbased": gridbased_picks(train.sizes, winner, train.solutions, test.sizes),
    }
    return {name: outcomes(test, train.solutions, picks[name]) for name in picks}
