"""Forests that say which measured sizes are alike.

The trees only group sizes. Any quantity is then averaged over a size's groups, which lets "how
fast" skip the sizes where it is not known. They need to know nothing about the kernels.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import sklearn
from scipy import sparse
from sklearn.tree import DecisionTreeRegressor

from mlp_select.surrogate.sampling import alignment

_MOST_OUTPUTS = 16  # a tree's time grows with its outputs, so more are projected down
_ROWS_FOR_A_TREE = 6000  # each tree draws its own; every row then counts in the leaves' means


def _plain(sizes: np.ndarray) -> np.ndarray:
    return np.log2(np.hstack([sizes, alignment(sizes[:, [0, 1, 3]])])).astype(np.float32)


def _with_products(sizes: np.ndarray) -> np.ndarray:
    m, n, batch, k = (plain := _plain(sizes)).T[:4]
    return np.column_stack(
        [plain, m - n, m - k, n - k, m + n + batch, m + k, n + k, m + n + k + batch]
    )


def _with_shared_alignment(sizes: np.ndarray) -> np.ndarray:
    """An operand is loaded in wide vectors only if both of its dimensions allow it."""
    m, n, k = (plain := _plain(sizes)).T[4:]
    return np.column_stack([plain, np.minimum(m, k), np.minimum(n, k)])


class TreeKind(NamedTuple):
    describe: Callable[[np.ndarray], np.ndarray]  # what it sees of a size
    splitter: str  # "random" as in extremely randomised trees, or "best" on a bootstrap sample
    max_features: float = 1.0


FOR_SPEED = (
    TreeKind(_with_products, "random"),
    TreeKind(_with_shared_alignment, "random"),
    TreeKind(_with_products, "best", 0.6),
)
FOR_FAILURES = (TreeKind(_plain, "random"), TreeKind(_plain, "best"))  # limits are on dimensions


class _Tree(NamedTuple):
    kind: TreeKind
    splits: DecisionTreeRegressor
    members: sparse.csr_array  # [nodes, measured sizes]: each one's share in its leaf


class Forest(NamedTuple):
    trees: tuple[_Tree, ...]

    def average(self, values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The mean of `values` `[measured sizes, n]` around each of `sizes`, as `[sizes, n]`."""
        if values.shape[1] > len(values):  # the weights of the rows are the smaller table
            return self.average(np.eye(len(values), dtype=np.float32), sizes) @ values
        described = {kind: kind.describe(sizes) for kind in {tree.kind for tree in self.trees}}
        values = np.ascontiguousarray(values, np.float32)
        total = np.zeros((len(sizes), values.shape[1]), np.float32)
        for kind, splits, members in self.trees:
            total += (members @ values).take(splits.tree_.apply(described[kind]), axis=0)
        return total / len(self.trees)


def grow(
    kinds: Sequence[TreeKind],
    sizes: np.ndarray,
    split_on: np.ndarray,
    trees: int,
    rng: np.random.Generator,
) -> Forest:
    """Trees that group the sizes whose rows of `split_on` are alike."""
    if split_on.shape[1] > _MOST_OUTPUTS:
        split_on = split_on @ rng.standard_normal((split_on.shape[1], _MOST_OUTPUTS), np.float32)
    state = np.random.RandomState(rng.integers(2**31))
    described = {kind: kind.describe(sizes) for kind in kinds}

    def tree(kind: TreeKind) -> _Tree:
        count, x = min(len(sizes), _ROWS_FOR_A_TREE), described[kind]
        rows = rng.choice(len(sizes), count, replace=kind.splitter == "best")
        splits = DecisionTreeRegressor(
            splitter=kind.splitter, max_features=kind.max_features, random_state=state
        ).fit(x[rows], split_on[rows], check_input=False)
        leaves = splits.tree_.apply(x)
        counts, order = np.bincount(leaves), np.argsort(leaves, kind="stable")
        shares = (1 / counts[leaves[order]]).astype(np.float32)
        members = sparse.csr_array((shares, order, np.append(0, np.cumsum(counts))))
        return _Tree(kind, splits, members)

    with sklearn.config_context(skip_parameter_validation=True):  # it takes as long as a small tree
        return Forest(tuple(tree(kinds[i % len(kinds)]) for i in range(max(trees, len(kinds)))))
