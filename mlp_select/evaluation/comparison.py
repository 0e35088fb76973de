"""Comparing a new selector with the one that it replaces, size by size."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.long_table import comparable
from mlp_select.errors import InputError, within
from mlp_select.evaluation.evaluate import evaluate
from mlp_select.evaluation.scores import SELECTOR, Outcomes, outcomes, require_shared_kernels
from mlp_select.files.text import PathLike
from mlp_select.model.selector import Selector, logit_positions
from mlp_select.rocm.matching import NO_SOLUTION
from mlp_select.storage.library import CANNOT_EVALUATE, Library
from mlp_select.storage.loading import load_for


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Winner-only data has no speeds. The means are then shares of picks that are the winner, nothing
    is `slower`, and `different` lists the sizes at which the two pick differently.

    Attributes:
        old_mean: The old picks' mean efficiency, over the sizes where their speed is known.
        new_mean: The new picks' mean efficiency over the same sizes.
        faster: The number of sizes that got faster.
        unknown: The number of sizes at which the old pick is unknown or was never timed.
        slower: Each size that got slower, with both picks, the worst first.
        different: For winner-only data, each size at which the pick has changed.
    """

    old_mean: float
    new_mean: float
    faster: int
    unknown: int
    slower: tuple[dict[str, Any], ...]
    different: tuple[dict[str, Any], ...] = ()

    @property
    def worst_slowdown(self) -> float:
        """The share of its old speed that the worst size lost; 1 if its new pick has no timing."""
        return self.slower[0]["slowdown"] if self.slower else 0.0


def _library_outcomes(library: Library, benchmarks: Benchmarks) -> tuple[Outcomes, np.ndarray]:
    if not library.problem.is_compatible(benchmarks.problem):
        raise InputError(f"it is for {library.problem}, the data for {benchmarks.problem}")
    library = library.named_as(benchmarks.solutions)
    require_shared_kernels(library.solutions, benchmarks, "this library")
    picks = library.picks(benchmarks.sizes)
    if set(picks) == {None}:
        raise InputError(f"{CANNOT_EVALUATE}; add a log of its own picks to the data")
    indices = np.array([NO_SOLUTION if pick is None else pick for pick in picks])
    positions = logit_positions(library, indices)
    return outcomes(benchmarks, library.solutions, positions), indices != NO_SOLUTION


def _outcomes(selector: Selector | Library, benchmarks: Benchmarks) -> tuple[Outcomes, np.ndarray]:
    """Return the outcomes, and the sizes that have a pick. A library may leave some to another."""
    if isinstance(selector, Library):
        return _library_outcomes(selector, benchmarks)
    own = evaluate(selector, benchmarks, baselines=False).outcomes[SELECTOR]
    return own, np.ones(len(benchmarks.sizes), bool)


def _slower(benchmarks: Benchmarks, old: Outcomes, new: Outcomes) -> tuple[dict[str, Any], ...]:
    status = new.status
    slower = [
        {
            "size": list(benchmarks.space.decode(benchmarks.sizes[row])),
            "slowdown": float(1 - new.efficiency[row] / old.efficiency[row]),
            "status": str(status[row]),
            "old": old.kernel[row],
            "new": new.kernel[row],
        }
        for row in np.flatnonzero(new.efficiency < old.efficiency)
    ]
    return tuple(sorted(slower, key=lambda x: -x["slowdown"]))


def _different(
    benchmarks: Benchmarks, old: Outcomes, new: Outcomes, known: np.ndarray
) -> tuple[dict[str, Any], ...]:
    both_won = (old.efficiency > 0) & (new.efficiency > 0)  # This is one kernel with two names.
    return tuple(
        {
            "size": list(benchmarks.space.decode(benchmarks.sizes[row])),
            "old": old.kernel[row],
            "new": new.kernel[row],
            "winner": benchmarks.kernels[benchmarks.winners[row]],
        }
        for row in np.flatnonzero(known & ~both_won & (old.kernel != new.kernel))
    )


def compare(
    selector: Selector | Library, old: Selector | Library | PathLike, benchmarks: Benchmarks
) -> Comparison:
    """Find the sizes at which `selector` picks a slower kernel than `old` does.

    Args:
        selector: The new selector.
        old: A selector, or any path that `load` takes, such as an installed library's folder. The
            problem type and the GPU are then those of the benchmarks.
        benchmarks: The timings that both are judged by.

    Returns:
        Both means, and the sizes that got slower.

    Raises:
        InputError: One of the two is for other data, or none of the old picks was measured.

    >>> import mlp_select as ms
    >>> benchmarks = ms.simulate(40, 4)
    >>> selector = ms.fit(benchmarks, ms.load_config("fast").replace(steps=20))
    >>> ms.compare(selector, selector, benchmarks).slower
    ()
    """
    benchmarks = comparable(benchmarks)
    new, _ = _outcomes(selector, benchmarks)
    if isinstance(old, Selector | Library):
        before, known = _outcomes(old, benchmarks)
    else:
        loaded = load_for(old, benchmarks.problem | selector.problem)
        with within(old):
            before, known = _outcomes(loaded, benchmarks)
    has_speeds = benchmarks.kind != "winners"
    if has_speeds:
        known &= ~np.isnan(before.speed)
    if not known.any():
        raise InputError("none of the old picks was measured, so there is nothing to compare")
    return Comparison(
        old_mean=float(before.efficiency[known].mean()),
        new_mean=float(new.efficiency[known].mean()),
        faster=int((known & (new.efficiency > before.efficiency)).sum()),
        unknown=int((~known).sum()),
        slower=_slower(benchmarks, before, new) if has_speeds else (),
        different=() if has_speeds else _different(benchmarks, before, new, known),
    )
