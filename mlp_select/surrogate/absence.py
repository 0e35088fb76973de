"""Decide what a missing timing means: that the kernel does not apply, or that nobody tried it.

MIOpen's database and many autotuners' logs list only the kernels that ran. A table from `tune` also
has gaps, but those were left by choice. Gaps of the first kind follow from the problem, so a forest
can predict them for problems that it has not seen. That is the test.
"""

import numpy as np

from mlp_select.surrogate import forests
from mlp_select.surrogate.targets import Targets

_TREES, _FOLDS = 8, 3
_MOST_ROWS_FOR_A_TREE = 2000
# Skill is the share of the variance of the gaps that the forest predicts. It is above 0.8 on the
# tables of convolutions and of attention, and below 0 on a table that was thinned at random.
_CLEAR_SKILL, _SOME_SKILL = 0.5, 0.1
_RARELY = 0.1  # A kernel is hardly ever listed on problems where it is this much rarer than usual.


def _chance_of_being_listed(targets: Targets, rng: np.random.Generator) -> np.ndarray:
    """Predict whether each cell is known, from problems other than its own."""
    chance = np.zeros(targets.known.shape, np.float32)
    folds = rng.permutation(len(chance)) % _FOLDS
    for fold in range(_FOLDS):
        rest = rng.permutation(np.flatnonzero(folds != fold))[:_MOST_ROWS_FOR_A_TREE]
        sizes, known = targets.sizes[rest], targets.known[rest]
        forest = forests.grow(forests.FOR_FAILURES, targets.space, sizes, known, _TREES, rng)
        chance[folds == fold] = forest.average(known, targets.sizes[folds == fold])
    return chance


def with_inapplicable(targets: Targets, rng: np.random.Generator) -> Targets:
    """Mark as failed the untried cells in which the kernel evidently does not apply.

    A GEMM table is returned as it is, because its kernels have rules and its failures are stated.
    """
    untried = targets.untried
    if targets.space.is_gemm or not untried.any() or len(untried) < 2 * _FOLDS:
        return targets
    chance, listed = _chance_of_being_listed(targets, rng), targets.known
    usual = listed.sum(axis=0) / (~targets.failed).sum(axis=0).clip(min=1)
    error, variance = (((listed - x) ** 2 * ~targets.failed).sum(axis=0) for x in (chance, usual))
    if error.sum() >= (1 - _CLEAR_SKILL) * variance.sum():
        # Many gaps are by choice, but some kernels may still be missing from whole regions.
        where_listed = (chance * listed).sum(axis=0) / listed.sum(axis=0).clip(min=1)
        untried &= (error < (1 - _SOME_SKILL) * variance) & (chance < _RARELY * where_listed)
    return targets._replace(failed=targets.failed | untried)
