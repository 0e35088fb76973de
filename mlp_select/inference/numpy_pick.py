"""A selector's `logits`, `pick` and `top_k` in NumPy, for sizes `[rows, 4]`.

For up to some thousands of sizes this is over before JAX could be imported. The results equal the
selector's own, except where rounding settles a near-tie.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from mlp_select.gemm.predicates import Number, can_run, passes, stack
from mlp_select.gemm.sizes import as_int32, as_sizes
from mlp_select.inference.pick_rule import NONE, pick_one, runtime_order
from mlp_select.inference.selector import Selector
from mlp_select.network.weights import Layer
from mlp_select.space.features import features_in_numpy


def _rows(sizes: ArrayLike) -> np.ndarray:
    return as_int32(as_sizes(sizes)).reshape(-1, 4)


def _apply(layer: Layer, x: np.ndarray) -> np.ndarray:
    return x @ np.asarray(layer.kernel) + np.asarray(layer.bias)


def _verdicts(check: Callable[..., Number], selector: Selector, sizes: ArrayLike) -> np.ndarray:
    """`[rows, kernels]`."""
    rules = stack([kernel.rule for kernel in selector.solutions])
    return check(rules, tuple(_rows(sizes).T[:, :, None]))


def _indices(selector: Selector, positions: np.ndarray) -> np.ndarray:
    return np.where(positions == NONE, NONE, np.array(selector.table)[positions])


def logits(selector: Selector, sizes: ArrayLike) -> np.ndarray:
    """The network's scores, `[rows, kernels]`."""
    network, ranges, rows = selector.network, selector.ranges, _rows(sizes)
    x = (features_in_numpy(rows) - np.asarray(network.mean)) / np.asarray(network.scale)
    for number, block in enumerate(network.blocks):
        hidden, out = _apply(block.linear1, x), _apply(block.res, x)
        if ranges is not None and number == ranges.block:
            inside = np.stack([box.holds(tuple(rows.T)) for box in ranges.boxes], axis=1)
            hidden += inside @ np.asarray(ranges.linear1)
            out += inside @ np.asarray(ranges.res)
        x = np.maximum(_apply(block.linear2, np.maximum(hidden, 0)) + out, 0)
    return _apply(network.dense, x)


def pick(selector: Selector, sizes: ArrayLike) -> np.ndarray:
    """The solution that the runtime would launch, `[rows]`; -1 where none accepts the size."""
    order = runtime_order(selector.table)
    rows = zip(logits(selector, sizes), _verdicts(passes, selector, sizes), strict=True)
    positions = [pick_one(scores, order, accepted.item) for scores, accepted in rows]
    return _indices(selector, np.array(positions, np.int64))


def top_k(selector: Selector, sizes: ArrayLike, k: int) -> np.ndarray:
    """The best-scored solutions that can run each size, `[rows, k]`, padded with -1."""
    runs = _verdicts(can_run, selector, sizes)
    scores = np.where(runs, logits(selector, sizes), -np.inf)
    best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return _indices(selector, np.where(np.take_along_axis(runs, best, axis=1), best, NONE))
