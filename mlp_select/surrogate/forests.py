"""Forests that say which measured problems are alike. They need to know nothing of the kernels.

scikit-learn grows the trees, but they only group problems. Any quantity can then be averaged over a
problem's groups, so an average of speeds can skip the problems where the speed is not known. A
forest regressor cannot do that, because it allows no gaps in its targets.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import sklearn
from scipy import sparse
from sklearn.tree import DecisionTreeRegressor

from mlp_select.problems.space import Space
from mlp_select.surrogate.features import category_flags, log_alignments, log_numbers

_MOST_OUTPUTS = 16  # A tree's time grows with its outputs, so more are projected down.
_ROWS_FOR_A_TREE = 6000  # Each tree is grown on its own sample. All rows then fill the leaves.


def _plain(sizes: np.ndarray, space: Space) -> np.ndarray:
    parts = [describe(sizes, space) for describe in (log_numbers, log_alignments, category_flags)]
    return np.hstack(parts, dtype=np.float32)


def _with_products(sizes: np.ndarray, space: Space) -> np.ndarray:
    """Add the logarithms of products and ratios, such as the work and the size of an operand."""
    logs = log_numbers(sizes, space)
    if space.is_gemm:
        m, n, batch, k = logs.T
        products = [m - n, m - k, n - k, m + n + batch, m + k, n + k, m + n + k + batch]
    else:
        total = logs.sum(axis=1)
        products = [total, *(total - logs.T)]
    return np.column_stack([_plain(sizes, space), *products]).astype(np.float32)


def _with_shared_alignment(sizes: np.ndarray, space: Space) -> np.ndarray:
    """Add the alignment of A and of B, since wide loads need both of an operand's dimensions."""
    m, n, k = (plain := _plain(sizes, space)).T[4:]
    return np.column_stack([plain, np.minimum(m, k), np.minimum(n, k)])


class TreeKind(NamedTuple):
    """What a tree sees of a problem, and how it splits."""

    describe: Callable[[np.ndarray, Space], np.ndarray]
    splitter: str  # "random" as in extremely randomised trees, or "best" on a bootstrap sample.
    max_features: float = 1.0


FOR_GEMMS = (
    TreeKind(_with_products, "random"),
    TreeKind(_with_shared_alignment, "random"),
    TreeKind(_with_products, "best", 0.6),
)
# On the convolutions, trees with the best splits took as long and picked worse.
FOR_OTHER_SPACES = (TreeKind(_with_products, "random"),)
# A kernel's limits are usually on single dimensions.
FOR_FAILURES = (TreeKind(_plain, "random"), TreeKind(_plain, "best"))


class _Tree(NamedTuple):
    kind: TreeKind
    splits: DecisionTreeRegressor
    members: sparse.csr_array  # [nodes, measured problems]: each problem's share in its leaf.


class Forest(NamedTuple):
    """Trees whose leaves hold measured problems."""

    space: Space
    trees: tuple[_Tree, ...]

    def average(self, values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the mean of `values` `[measured problems, n]` around each of `sizes`."""
        if values.shape[1] > len(values):  # Then the weights of the rows are the smaller table.
            return self.average(np.eye(len(values), dtype=np.float32), sizes) @ values
        describers = {tree.kind.describe for tree in self.trees}
        described = {describe: describe(sizes, self.space) for describe in describers}
        values = np.ascontiguousarray(values, np.float32)
        total = np.zeros((len(sizes), values.shape[1]), np.float32)
        for kind, splits, members in self.trees:
            leaves = splits.apply(described[kind.describe], check_input=False)
            total += (members @ values).take(leaves, axis=0)
        return total / len(self.trees)


def grow(
    kinds: Sequence[TreeKind],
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
    described = {kind: kind.describe(sizes, space) for kind in kinds}

    def tree(kind: TreeKind) -> _Tree:
        count, x = min(len(sizes), _ROWS_FOR_A_TREE), described[kind]
        rows = rng.choice(len(sizes), count, replace=kind.splitter == "best")
        splits = DecisionTreeRegressor(
            splitter=kind.splitter, max_features=kind.max_features, random_state=state
        ).fit(x[rows], split_on[rows], check_input=False)
        leaves = splits.apply(x, check_input=False)
        counts, order = np.bincount(leaves), np.argsort(leaves, kind="stable")
        shares = (1 / counts[leaves[order]]).astype(np.float32)
        members = sparse.csr_array((shares, order, np.append(0, np.cumsum(counts))))
        return _Tree(kind, splits, members)

    # Validating the parameters takes as long as growing a small tree.
    with sklearn.config_context(skip_parameter_validation=True):
        count = max(trees, len(kinds))
        return Forest(space, tuple(tree(kinds[i % len(kinds)]) for i in range(count)))
