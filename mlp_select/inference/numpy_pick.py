"""A selector's `logits`, `pick` and `top_k` in NumPy, for problems `[rows, dimensions]`.

For up to some thousands of problems, this is over before JAX could be imported. The results equal
the selector's own, except where rounding settles a near-tie.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from mlp_select.gemm.predicates import Number, can_run, passes, stack
from mlp_select.gemm.sizes import as_int32
from mlp_select.inference.pick_rule import NONE, pick_positions, runtime_order
from mlp_select.inference.selector import Selector
from mlp_select.network.forward import NUMPY, forward


def _dimensions(selector: Selector, problems: ArrayLike) -> tuple[np.ndarray, ...]:
    rows = as_int32(selector.space.checked(problems))
    return tuple(rows.reshape(-1, rows.shape[-1]).T)


def _verdicts(check: Callable[..., Number], selector: Selector, problems: ArrayLike) -> np.ndarray:
    """Return whether each kernel passes `check` for each problem, as `[rows, kernels]`."""
    columns = [x[:, None] for x in _dimensions(selector, problems)]
    if not selector.space.is_gemm:
        return np.ones((len(columns[0]), len(selector.table)), bool)
    return check(stack([kernel.rule for kernel in selector.solutions]), columns)


def _indices(selector: Selector, positions: np.ndarray) -> np.ndarray:
    return np.where(positions == NONE, NONE, np.array(selector.table)[positions])


def logits(selector: Selector, problems: ArrayLike) -> np.ndarray:
    """Return the network's scores, `[rows, kernels]`."""
    dimensions = _dimensions(selector, problems)
    return forward(selector.network, selector.space, dimensions, NUMPY, selector.ranges)


def pick(selector: Selector, problems: ArrayLike) -> np.ndarray:
    """Return each problem's solution index, or -1 where no kernel accepts it."""
    scores, accepts = logits(selector, problems), _verdicts(passes, selector, problems)
    return _indices(selector, pick_positions(scores, accepts, runtime_order(selector.table))[:, 0])


def top_k(selector: Selector, problems: ArrayLike, k: int) -> np.ndarray:
    """Return the best-scored solutions that can run each problem, `[rows, k]`, padded with -1."""
    runs = _verdicts(can_run, selector, problems)
    scores = np.where(runs, logits(selector, problems), -np.inf)
    best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return _indices(selector, np.where(np.take_along_axis(runs, best, axis=1), best, NONE))
