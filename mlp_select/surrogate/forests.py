"""Forests that say which measured problems are alike. They need to know nothing of the kernels.

scikit-learn grows the trees, but they only group problems. Any quantity can then be averaged over a
problem's groups, so an average of speeds can skip the problems where the speed is not known. A
forest regressor cannot do that, because it allows no gaps in its targets.
"""

from collections.abc import Callable
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import sklearn
from scipy import sparse
from sklearn.tree import DecisionTreeRegressor

from mlp_select.problems.space import Space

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
