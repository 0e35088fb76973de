"""Scoring a selector beside the baselines, and beside the selector that it replaces.

The baselines are simple pickers that a network has to beat.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.coverage import efficiency_table
from mlp_select.data.long_table import comparable
from mlp_select.errors import InputError, within
from mlp_select.evaluation.folds import folds_of
from mlp_select.evaluation.scores import (
    LIBRARY_DEFAULT,
    PLAIN,
    SELECTOR,
    Evaluation,
    Outcomes,
    concatenate,
    in_space_of,
    of_speed,
    outcomes,
    require_shared_kernels,
    selector_outcomes,
)
from mlp_select.files.text import PathLike
from mlp_select.model.selector import Selector, logit_positions
from mlp_select.problems.sizes import find_rows
from mlp_select.rocm.matching import NO_SOLUTION, gridbased_picks
from mlp_select.storage.library import CANNOT_EVALUATE, Library
from mlp_select.storage.loading import load_for

_OTHER_CATEGORY = 100  # In octaves: a neighbour of another category is the very last resort.


def _points(table: Benchmarks) -> np.ndarray:
    """Return problems as points for the nearest-neighbour baseline.

    On a grid of powers of two, `Space.points` leaves ties between the smaller and the larger
    neighbour. These points take the larger, which makes the baseline stronger.
    """
    if table.space.is_gemm:
        return table.space.points(table.sizes)
    return np.where(
        table.space.is_number, np.log2(1.0 + table.sizes), _OTHER_CATEGORY * table.sizes
    )


def baseline_outcomes(train: Benchmarks, test: Benchmarks) -> dict[str, Outcomes]:
    """Let each baseline learn from `train` and pick for `test`, which has the same kernels."""
    efficiency, weights = efficiency_table(train, np.arange(len(train.solutions)))
    winner, neighbours = train.winners, KDTree(_points(train))
    picks = {
        "best_single": np.full(len(test.sizes), (weights @ efficiency).argmax()),
        "nearest": winner[neighbours.query(_points(test))[1]],
    }
    if train.space.is_gemm:
        picks["gridbased"] = gridbased_picks(train.sizes, winner, train.solutions, test.sizes)
    return {name: outcomes(test, train.solutions, picks[name]) for name in picks}


_BASELINE_FOLDS = 5


def split_off(benchmarks: Benchmarks, rows: np.ndarray) -> tuple[Benchmarks, Benchmarks]:
    """Return the table without these rows, and the table of these rows."""
    return benchmarks.take(np.delete(np.arange(len(benchmarks.sizes)), rows)), benchmarks.take(rows)


def in_row_order(
    parts: Sequence[dict[str, Outcomes]], folds: Sequence[np.ndarray]
) -> dict[str, Outcomes]:
    """Join the outcomes of the folds, in the order of the table's rows."""
    order = np.argsort(np.concatenate(folds))
    joined = {name: concatenate([part[name] for part in parts]) for name in parts[0]}
    return {
        name: Outcomes(*(None if x is None else x[order] for x in picks))  # type: ignore[arg-type]
        for name, picks in joined.items()
    }


def own_outcomes(selector: Selector | Library, benchmarks: Benchmarks) -> dict[str, Outcomes]:
    """Return the selector's outcomes, and its plain network's if it has size ranges."""
    if isinstance(selector, Library):
        indices = np.asarray(selector.pick(in_space_of(selector, benchmarks).sizes))
        picks = logit_positions(selector, indices)
        return {SELECTOR: outcomes(benchmarks, selector.solutions, picks)}
    own = {SELECTOR: selector_outcomes(selector, benchmarks)}
    if selector.ranges is not None:
        own[PLAIN] = selector_outcomes(selector.replace(ranges=None), benchmarks)
    return own


def evaluation_of(
    benchmarks: Benchmarks, found: dict[str, Outcomes], seen: Selector | None, method: str
) -> Evaluation:
    """Add the library's own pick to the outcomes, and flag the sizes that `seen` trained on."""
    if benchmarks.baseline is not None:
        names = np.full(len(benchmarks.sizes), "", object)
        found = {**found, LIBRARY_DEFAULT: of_speed(benchmarks, names, benchmarks.baseline)}
    trained_on = np.zeros(len(benchmarks.sizes), bool)
    if seen is not None:
        trained_on = find_rows(in_space_of(seen, benchmarks).sizes, seen.provenance.sizes) >= 0
    return Evaluation(benchmarks, found, trained_on, method)


def evaluate(
    selector: Selector | Library, benchmarks: Benchmarks, *, baselines: bool = True
) -> Evaluation:
    """Score the selector's `pick` on these measurements.

    The baselines have no other data, so each picks for a fifth of the sizes from the rest.

    Args:
        selector: The selector or the library to score.
        benchmarks: The timings to score it by. A problem of a category that the selector does not
            know gets no pick, and scores 0.
        baselines: Whether to score the baselines too.

    Returns:
        The scores, and the outcome at each size.

    Raises:
        InputError: The selector is for other dimensions, kernels, problem types or GPUs.

    >>> import mlp_select as ms
    >>> benchmarks = ms.simulate(120, 4)
    >>> config = ms.Config(steps=100, samples=500, trees=6, max_macs=3000)
    >>> selector = ms.fit(benchmarks.take(slice(100)), config)
    >>> scores = ms.evaluate(selector, benchmarks.take(slice(100, None))).scores
    >>> scores["selector"].mean > scores["best_single"].mean
    True
    """
    benchmarks = comparable(benchmarks)
    if not selector.problem.is_compatible(benchmarks.problem):
        raise InputError(
            f"the selector is for {selector.problem}, the data for {benchmarks.problem}"
        )
    in_space_of(selector, benchmarks)  # Other dimensions are the plainer fault, so they come first.
    require_shared_kernels(selector.solutions, benchmarks, "the selector")
    found = own_outcomes(selector, benchmarks)
    if baselines and len(benchmarks.sizes) > 1:
        folds = folds_of(benchmarks, _BASELINE_FOLDS, seed=0)
        parts = [baseline_outcomes(*split_off(benchmarks, rows)) for rows in folds]
        found |= in_row_order(parts, folds)
    seen = None if isinstance(selector, Library) else selector
    return evaluation_of(benchmarks, found, seen, "as the selector stands")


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
