"""Two ways in which a table shows that kernels cannot run, beyond the failures that it states.

A missing timing can mean that the kernel does not apply. MIOpen's database and many autotuners'
logs list only the kernels that ran, while the gaps of a table from `tune` were left by choice. Gaps
of the first kind follow from the problem, so a forest can predict them for problems that it has not
seen. That is the test.

Some autotuners, such as PyTorch Inductor's, offer no tile that is twice the size or more. A forest
learns that for each kernel and dimension apart, and only within the measured sizes. One limit on
this overhang for all kernels and dimensions also holds below the smallest measured size. With 100
sizes of `a100-timm`, it halves the picks that cannot run.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from mlp_select.problems.kernel import Kernel
from mlp_select.surrogate import forests
from mlp_select.surrogate.targets import Targets
from mlp_select.surrogate.tiles import dimensions, shapes_of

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


_LEAST_FAILURES = 20  # Fewer failures than this may have other causes. It was set by judgement.


def overhang(sizes: np.ndarray, kernels: Sequence[Kernel], columns: np.ndarray) -> np.ndarray:
    """Return the largest ratio of tile to size along M, N and K, as `[sizes, columns]`.

    A size counts as no less than the smallest tile of all `kernels`, since some kernel must run it.
    The ratio is 0 for a kernel whose tile is not known.

    >>> kernels = [Kernel("a_MT16x64x32"), Kernel("b_MT128x64x32")]
    >>> overhang(np.array([[4, 64, 1, 64]]), kernels, np.arange(2)).tolist()
    [[1.0, 8.0]]
    """
    shapes, (m, n, _, k) = shapes_of(kernels), dimensions(sizes[:, None])
    ratios = [
        tile[columns] / np.maximum(size, tile.min())
        for tile, size in ((shapes.tile_m, m), (shapes.tile_n, n), (shapes.depth, k))
    ]
    return reduce(np.maximum, ratios) * shapes.known[columns]


def overhang_limit(targets: Targets, kernels: Sequence[Kernel]) -> float:
    """Return the overhang from which every try failed, or infinity if the table shows none."""
    if not targets.space.is_gemm:
        return math.inf
    ratios = overhang(targets.sizes, kernels, np.arange(len(kernels)))
    beyond = ratios[targets.failed & (ratios > ratios[targets.known].max(initial=1))]
    return float(beyond.min()) if len(beyond) >= _LEAST_FAILURES else math.inf
