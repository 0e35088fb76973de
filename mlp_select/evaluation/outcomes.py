"""What the measurements say about a pick."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, efficiency_of
from mlp_select.data.cells import CANNOT_RUN, SKIPPED
from mlp_select.errors import InputError, first_few, option
from mlp_select.gemm.kernels import Kernel, match
from mlp_select.gemm.predicates import ANY_SIZE, can_run_table
from mlp_select.inference import numpy_pick
from mlp_select.inference.pick_rule import NONE
from mlp_select.inference.picker import Picker, logit_positions
from mlp_select.inference.selector import Selector

TOP_K = (1, 3, 5)
_ROWS_AT_ONCE = 8192  # This bounds the memory that the logits take.


class Outcomes(NamedTuple):
    """What became of one picker's picks. Each array has a row for each size."""

    kernel: np.ndarray  # The name of the pick.
    speed: np.ndarray  # Its speed, as in `Benchmarks.speed`.
    efficiency: np.ndarray  # Its speed over the best speed, or 0 if it has no timing.
    top_k: np.ndarray | None = None  # The best efficiency among the first k, for each of TOP_K.

    @property
    def status(self) -> np.ndarray:
        """For each pick, "ok" or the reason why it has no timing."""
        cases = [self.speed > 0, self.speed == CANNOT_RUN, self.speed == SKIPPED]
        return np.select(cases, ["ok", "cannot_run", "skipped"], "untried")


def concatenate(parts: Sequence[Outcomes]) -> Outcomes:
    """Join the outcomes of several sets of sizes."""
    fields = zip(*parts, strict=True)
    return Outcomes(*(None if x[0] is None else np.concatenate(x) for x in fields))  # type: ignore[arg-type]


def of_speed(benchmarks: Benchmarks, kernel: np.ndarray, speed: np.ndarray) -> Outcomes:
    """Return the outcomes of picks whose speeds are known."""
    return Outcomes(kernel, speed, efficiency_of(speed, benchmarks.best.astype(float)))


def outcomes(benchmarks: Benchmarks, kernels: Sequence[Kernel], picks: np.ndarray) -> Outcomes:
    """Return the outcomes of `picks`, which are positions in `kernels`, or -1 for no pick.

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
    """Refuse data that has none of these kernels."""
    if match(kernels, benchmarks.solutions).max() < 0:
        names = first_few((kernel.name for kernel in kernels), 1)
        raise InputError(f"the data has none of the kernels of {owner} ({names})")


def in_space_of(selector: Picker, benchmarks: Benchmarks) -> Benchmarks:
    """Encode the table as the selector does. Categories that it lacks come after its own."""
    if selector.space.is_gemm != benchmarks.space.is_gemm:
        raise InputError(
            f"the selector picks by {selector.space}, but the data has {benchmarks.space}; "
            f"read it with the selector's dimensions, as {option('dims')}"
        )
    return benchmarks.in_space(selector.space | benchmarks.space)


def _in_parts(function: Callable[[np.ndarray], np.ndarray], sizes: np.ndarray) -> np.ndarray:
    parts = np.array_split(sizes, 1 + len(sizes) // _ROWS_AT_ONCE)
    return np.concatenate([function(part) for part in parts])


def selector_outcomes(selector: Selector, benchmarks: Benchmarks) -> Outcomes:
    """Return a selector's outcomes. It picks in NumPy, since compiling would take longer."""
    sizes = in_space_of(selector, benchmarks).sizes
    # A problem of a category that the selector does not know gets no pick.
    is_known = selector.space.is_valid(sizes) | selector.space.is_gemm
    sizes = np.where(is_known[:, None], sizes, 0)

    def of(indices: np.ndarray) -> Outcomes:
        positions = np.where(is_known, logit_positions(selector, indices), NONE)
        return outcomes(benchmarks, selector.solutions, positions)

    ranked = _in_parts(partial(numpy_pick.top_k, selector, k=max(TOP_K)), sizes).T
    best_so_far = np.maximum.accumulate([of(indices).efficiency for indices in ranked])
    top_k = best_so_far[np.minimum(TOP_K, len(ranked)) - 1].T
    return of(_in_parts(partial(numpy_pick.pick, selector), sizes))._replace(top_k=top_k)
