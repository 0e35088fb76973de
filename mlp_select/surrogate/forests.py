"""Forests that say which measured problems are alike, and where kernels cannot run.

scikit-learn grows the trees, but they only group problems. Any quantity can then be averaged over a
problem's groups, so an average of speeds can skip the problems where the speed is not known. A
forest regressor cannot do that, because it allows no gaps in its targets.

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
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import sklearn
from scipy import sparse
from sklearn.tree import DecisionTreeRegressor

from mlp_select.problems.kernel import Kernel
from mlp_select.problems.space import Space
from mlp_select.surrogate.features import dimensions, shapes_of
from mlp_select.surrogate.targets import Targets

_MOST_OUTPUTS = 16  # A tree's time grows with its outputs, so more are projected down.
_ROWS_FOR_A_TREE = 6000  # Each tree is grown on its own sample. All rows then fill the leaves.


def _dimensions(sizes: np.ndarray, space: Space) -> np.ndarray:
    parts = [space.log_numbers(sizes), space.log_alignments(sizes), space.category_flags(sizes)]
    return np.hstack(parts, dtype=np.float32)


def _with_products(sizes: np.ndarray, space: Space) -> np.ndarray:
    return np.hstack([_dimensions(sizes, space), space.log_products(sizes)], dtype=np.float32)


class ForestKind(NamedTuple):
    """What the trees see of a problem, and how they split."""

    describe: Callable[[np.ndarray, Space], np.ndarray]
    # The trees take turns among these: "random" as in extremely randomised trees, or "best" on a
    # bootstrap sample.
    splitters: tuple[str, ...]


FOR_SPEED = ForestKind(_with_products, ("random",))
FOR_FAILURES = ForestKind(_dimensions, ("random", "best"))  # Limits are on single dimensions.


class _Tree(NamedTuple):
    splits: DecisionTreeRegressor
    members: sparse.csr_array  # [nodes, measured problems]: each problem's share in its leaf.


class Forest(NamedTuple):
    """Trees whose leaves hold measured problems."""

    kind: ForestKind
    space: Space
    trees: tuple[_Tree, ...]

    def average(self, values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the mean of `values` `[measured problems, n]` around each of `sizes`."""
        if values.shape[1] > len(values):  # Then the weights of the rows are the smaller table.
            return self.average(np.eye(len(values), dtype=np.float32), sizes) @ values
        described = self.kind.describe(sizes, self.space)
        values = np.ascontiguousarray(values, np.float32)
        total = np.zeros((len(sizes), values.shape[1]), np.float32)
        for splits, members in self.trees:
            leaves = splits.apply(described, check_input=False)
            total += (members @ values).take(leaves, axis=0)
        return total / len(self.trees)


def grow(
    kind: ForestKind,
    space: Space,
    sizes: np.ndarray,
    split_on: np.ndarray,
    trees: int,
    rng: np.random.Generator,
) -> Forest:
    """Grow trees that group the problems whose rows of `split_on` are alike."""
    split_on = split_on.astype(np.float32)
    if split_on.shape[1] > _MOST_OUTPUTS:
        split_on = split_on @ rng.standard_normal((split_on.shape[1], _MOST_OUTPUTS), np.float32)
    state = np.random.RandomState(rng.integers(2**31))
    x = kind.describe(sizes, space)

    def tree(splitter: str) -> _Tree:
        rows = rng.choice(len(sizes), min(len(sizes), _ROWS_FOR_A_TREE), replace=splitter == "best")
        splits = DecisionTreeRegressor(splitter=splitter, random_state=state)
        splits.fit(x[rows], split_on[rows], check_input=False)
        leaves = splits.apply(x, check_input=False)
        counts, order = np.bincount(leaves), np.argsort(leaves, kind="stable")
        shares = (1 / counts[leaves[order]]).astype(np.float32)
        members = sparse.csr_array((shares, order, np.append(0, np.cumsum(counts))))
        return _Tree(splits, members)

    # Validating the parameters takes as long as growing a small tree.
    with sklearn.config_context(skip_parameter_validation=True):
        splitters = islice(cycle(kind.splitters), max(trees, len(kind.splitters)))
        return Forest(kind, space, tuple(map(tree, splitters)))


_TREES = 8
_FOLDS = 3
_MOST_ROWS_FOR_A_TREE = 2000
# Skill is the share of the variance of the gaps that the forest predicts. It is above 0.8 on the
# tables of convolutions and of attention, and below 0 on a table that was thinned at random.
_CLEAR_SKILL = 0.5
_SOME_SKILL = 0.1
_RARELY = 0.1  # A kernel is hardly ever listed on problems where it is this much rarer than usual.


def _chance_of_being_listed(targets: Targets, rng: np.random.Generator) -> np.ndarray:
    """Predict whether each cell is known, from problems other than its own."""
    chance = np.zeros(targets.known.shape, np.float32)
    folds = rng.permutation(len(chance)) % _FOLDS
    for fold in range(_FOLDS):
        rest = rng.permutation(np.flatnonzero(folds != fold))[:_MOST_ROWS_FOR_A_TREE]
        sizes, known = targets.sizes[rest], targets.known[rest]
        forest = grow(FOR_FAILURES, targets.space, sizes, known, _TREES, rng)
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
