"""A forest that predicts each kernel's efficiency, for the network to imitate.

A network this small does not generalise from a few hundred sizes, but it copies a forest well if
the forest labels many unmeasured ones. The trees only say which measured sizes are alike. Any
quantity is then averaged over those, which lets "how fast" skip the sizes where it is not known.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor

from mlp_select.training.sampling import alignment
from mlp_select.training.targets import Targets

_MOST_ROWS = 12_000  # past this, the network learns from the measurements themselves
_MOST_OUTPUTS = 40  # a forest's time grows with its outputs, so more are projected down
_SHARPNESS = 6  # splits follow efficiency to this power, so they separate the good kernels
_SHRINKAGES = (0.0, 0.3, 0.6, 0.8, 1.0)
_DOUBT = 0.3  # the share of its score that a kernel loses where it was never tried
_INNER_FOLDS = 4
_CHUNK = 8192

Average = Callable[[np.ndarray], np.ndarray]  # sizes [rows, 4] -> [rows, quantities]


def _plain(sizes: np.ndarray) -> np.ndarray:
    """From the true size. Where the clamp hides a difference, the network learns the average."""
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


# Each forest, with what it sees of a size. Limits on a kernel are on single dimensions.
_SPEED_FORESTS = (
    (ExtraTreesRegressor, _with_products),
    (ExtraTreesRegressor, _with_shared_alignment),
    (partial(RandomForestRegressor, max_features=0.6), _with_products),
)
_FAILURE_FORESTS = ((ExtraTreesRegressor, _plain), (RandomForestRegressor, _plain))


def _forest_average(
    kinds: Sequence[Any],
    sizes: np.ndarray,
    split_on: np.ndarray,
    values: np.ndarray,
    trees: int,
    rng: np.random.Generator,
) -> Average:
    """The mean of `values` over the sizes that share a leaf, in forests grown on `split_on`."""
    if split_on.shape[1] > _MOST_OUTPUTS:
        split_on = split_on @ rng.normal(size=(split_on.shape[1], _MOST_OUTPUTS))
    split_on = split_on[:, 0] if split_on.shape[1] == 1 else split_on
    each = max(trees // len(kinds), 1)
    options = {"n_estimators": each, "n_jobs": -1 if each * len(sizes) > 10_000 else 1}
    forests = [
        (kind(**options, random_state=rng.integers(2**31)).fit(describe(sizes), split_on), describe)
        for kind, describe in kinds
    ]
    first_node = np.cumsum([0] + [x.tree_.node_count for forest, _ in forests for x in forest])

    def leaves(queries: np.ndarray) -> sparse.csr_array:
        nodes = np.hstack([forest.apply(describe(queries)) for forest, describe in forests])
        entries = np.ones(nodes.size, np.float32), (nodes + first_node[:-1]).ravel()
        starts = np.arange(0, nodes.size + 1, nodes.shape[1])
        return sparse.csr_array((*entries, starts), (len(queries), first_node[-1]))

    members = leaves(sizes).T.tocsr()
    shares = 1 / (len(kinds) * each * np.maximum(members.sum(axis=1), 1))
    members = (sparse.diags_array(shares.astype(np.float32)) @ members).tocsr()
    if members.shape[0] * 20 < members.nnz:  # few large leaves: their means are the smaller table
        means = members @ values
        return lambda queries: leaves(queries) @ means
    return lambda queries: (leaves(queries) @ members) @ values


def _overall(targets: Targets) -> np.ndarray:
    """Each kernel's mean efficiency where that is known."""
    counts = np.maximum(targets.known.sum(axis=0), 1, dtype=np.float32)
    return targets.efficiency.sum(axis=0) / counts


def _predictor(targets: Targets, trees: int, rng: np.random.Generator) -> Callable[..., np.ndarray]:
    """A function of sizes and shrinkages that gives scores `[shrinkages, rows, kernels]`."""
    sizes, efficiency, allowed, known, failed, _ = targets
    runnable = allowed & ~failed
    evidence = np.hstack([efficiency, known, targets.untried]).astype(np.float32)
    speed = _forest_average(_SPEED_FORESTS, sizes, efficiency**_SHARPNESS, evidence, trees, rng)
    overall = _overall(targets)
    # A kernel that was tried at few sizes is a gamble, so the overall ranking counts the rest as 0.
    proven = efficiency.sum(axis=0) / np.maximum(runnable.sum(axis=0), 1, dtype=np.float32)
    risk = None
    if failed.any():
        verdicts = np.hstack([failed, failed | known]).astype(np.float32)
        risk = _forest_average(
            _FAILURE_FORESTS, sizes, failed.astype(np.float32), verdicts, trees // 2, rng
        )

    def predict(queries: np.ndarray, shrinkages: list[float]) -> np.ndarray:
        total, seen, untried = np.hsplit(speed(queries), 3)
        local = (total + 1e-3 * overall) / (seen + 1e-3)
        runs = np.float32(1)
        if risk is not None:
            failures, tries = np.hsplit(risk(queries), 2)
            runs = 1 - failures / np.maximum(tries, 1e-6)
            runs = runs**2 * (3 - 2 * runs)  # limits are sharp, and averaging blurs them
        local *= 1 - _DOUBT * (untried / (seen + untried + 1e-6)) ** 2
        return np.stack([((1 - x) * local + x * proven) * runs for x in shrinkages])

    return predict


def _shrinkage(targets: Targets, trees: int, rng: np.random.Generator) -> float:
    """How far to pull predictions towards each kernel's overall mean, by cross-validation.

    On a small or noisy table the best single kernel is hard to beat, and this finds that out.
    Among results within half a standard error of the best, it takes the most cautious.
    """
    rows = len(targets.sizes)
    if rows < _INNER_FOLDS:
        return 0.5
    fold = rng.permutation(rows) % _INNER_FOLDS
    scores = np.zeros((len(_SHRINKAGES), rows))
    worth = np.where(targets.untried, (1 - _DOUBT) * _overall(targets), targets.efficiency)
    for left_out in (np.flatnonzero(fold == i) for i in range(_INNER_FOLDS)):
        predict = _predictor(targets.take(np.setdiff1d(np.arange(rows), left_out)), trees, rng)
        picks = (predict(targets.sizes[left_out], _SHRINKAGES) * targets.allowed[left_out]).argmax(
            axis=2
        )
        scores[:, left_out] = worth[left_out[None], picks]
    behind = scores[scores.mean(axis=1).argmax()] - scores
    close = behind.mean(axis=1) <= 0.5 * behind.std(axis=1) / rows**0.5
    return _SHRINKAGES[np.flatnonzero(close)[-1]]


def label(
    targets: Targets, sizes: np.ndarray, trees: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Each kernel's expected efficiency at `sizes`, with 0 for a failure, and the shrinkage."""
    if len(targets.sizes) > _MOST_ROWS:
        targets = targets.take(rng.choice(len(targets.sizes), _MOST_ROWS, replace=False))
    shrinkage = _shrinkage(targets, max(trees // 5, 1), rng)
    predict = _predictor(targets, trees, rng)
    labels = np.empty((len(sizes), targets.efficiency.shape[1]), np.float32)
    for start in range(0, len(sizes), _CHUNK):
        labels[start : start + _CHUNK] = predict(sizes[start : start + _CHUNK], [shrinkage])[0]
    return labels, shrinkage
