"""What the measurements say about a pick."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, efficiency_of
from mlp_select.data.cells import CANNOT_RUN, SKIPPED
from mlp_select.errors import InputError, first_few
from mlp_select.gemm.kernels import Kernel, match
from mlp_select.gemm.predicates import ANY_SIZE, can_run_table
from mlp_select.inference import numpy_pick
from mlp_select.inference.selector import Selector, logit_positions

TOP_K = (1, 3, 5)
_ROWS_AT_ONCE = 8192  # bounds the memory of the logits


class Outcomes(NamedTuple):
    """One picker's results, `[rows]` each."""

    kernel: np.ndarray  # the name of the pick
    speed: np.ndarray  # as in `Benchmarks.speed`
    efficiency: np.ndarray  # its speed over the best speed; 0 if it has no timing
    top_k: np.ndarray | None = None  # [rows, len(TOP_K)]: the best efficiency among the first k

    @property
    def status(self) -> np.ndarray:
        cases = [self.speed > 0, self.speed == CANNOT_RUN, self.speed == SKIPPED]
        return np.select(cases, ["ok", "cannot_run", "skipped"], "untried")


def concatenate(parts: Sequence[Outcomes]) -> Outcomes:
    fields = zip(*parts, strict=True)
    return Outcomes(*(None if x[0] is None else np.concatenate(x) for x in fields))  # type: ignore[arg-type]


def of_speed(benchmarks: Benchmarks, kernel: np.ndarray, speed: np.ndarray) -> Outcomes:
    return Outcomes(kernel, speed, efficiency_of(speed, benchmarks.best.astype(float)))


def outcomes(benchmarks: Benchmarks, kernels: Sequence[Kernel], picks: np.ndarray) -> Outcomes:
    """For positions in `kernels`, where -1 is no pick at all.

    A pick cannot run if the data says so, or the size rule on either side does.
    """
    used, picks = np.unique(picks, return_inverse=True)
    picked = [kernels[i] if i >= 0 else Kernel("") for i in used]
    speed = np.full(len(picks), CANNOT_RUN, np.float32)
    for i, column in enumerate(match(picked, benchmarks.solutions)):
        if used[i] >= 0:
            rows = np.flatnonzero(picks == i)
            rules = [picked[i].rule, benchmarks.solutions[column].rule if column >= 0 else ANY_SIZE]
            rows = rows[can_run_table(rules, benchmarks.sizes[rows]).all(axis=1)]
            speed[rows] = benchmarks.speed[rows, column] if column >= 0 else np.nan
    return of_speed(benchmarks, np.array([x.name for x in picked], object)[picks], speed)


def require_shared_kernels(kernels: Sequence[Kernel], benchmarks: Benchmarks, owner: str) -> None:
    if match(kernels, benchmarks.solutions).max() < 0:
        names = first_few((kernel.name for kernel in kernels), 1)
        raise InputError(f"the data has none of the kernels of {owner} ({names})")


def _in_parts(function: Callable[[np.ndarray], np.ndarray], sizes: np.ndarray) -> np.ndarray:
    parts = np.array_split(sizes, 1 + len(sizes) // _ROWS_AT_ONCE)
    return np.concatenate([function(part) for part in parts])


def selector_outcomes(selector: Selector, benchmarks: Benchmarks) -> Outcomes:
    """Picked in NumPy: a selector is scored once, and to compile it would take longer."""
    sizes = benchmarks.sizes

    def of(indices: np.ndarray) -> Outcomes:
        return outcomes(benchmarks, selector.solutions, logit_positions(selector, indices))

    if not selector.has_network:
        return of(np.asarray(selector.pick(sizes)))
    ranked = _in_parts(partial(numpy_pick.top_k, selector, k=max(TOP_K)), sizes).T
    best_so_far = np.maximum.accumulate([of(indices).efficiency for indices in ranked])
    top_k = best_so_far[np.minimum(TOP_K, len(ranked)) - 1].T
    return of(_in_parts(partial(numpy_pick.pick, selector), sizes))._replace(top_k=top_k)
