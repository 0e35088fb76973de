"""Scoring a selector, or the recipe that makes one, beside the baselines."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, require_comparable
from mlp_select.errors import InputError
from mlp_select.evaluation.baselines import baseline_outcomes
from mlp_select.evaluation.outcomes import (
    Outcomes,
    concatenate,
    of_speed,
    require_shared_kernels,
    selector_outcomes,
)
from mlp_select.evaluation.result import LIBRARY_DEFAULT, SELECTOR, Evaluation
from mlp_select.gemm.sizes import find_rows
from mlp_select.inference.selector import Selector
from mlp_select.training.config import Config

_BASELINE_FOLDS = 5


def random_folds(benchmarks: Benchmarks, folds: int, seed: int) -> list[np.ndarray]:
    """The rows of each fold. They depend on the sizes, not on the order of the rows."""
    rows = np.lexsort(benchmarks.sizes.T)[
        np.random.default_rng(seed).permutation(len(benchmarks.sizes))
    ]
    return [np.sort(rows[fold::folds]) for fold in range(min(folds, len(rows)))]


def _split(benchmarks: Benchmarks, rows: np.ndarray) -> tuple[Benchmarks, Benchmarks]:
    return benchmarks.take(np.delete(np.arange(len(benchmarks.sizes)), rows)), benchmarks.take(rows)


def _in_row_order(
    parts: Sequence[dict[str, Outcomes]], folds: Sequence[np.ndarray]
) -> dict[str, Outcomes]:
    order = np.argsort(np.concatenate(folds))
    joined = {name: concatenate([part[name] for part in parts]) for name in parts[0]}
    return {
        name: Outcomes(*(None if x is None else x[order] for x in picks))  # type: ignore[arg-type]
        for name, picks in joined.items()
    }


def _evaluation(
    benchmarks: Benchmarks, outcomes: dict[str, Outcomes], seen: Selector | None, method: str
) -> Evaluation:
    if benchmarks.baseline is not None:
        names = np.full(len(benchmarks.sizes), "", object)
        outcomes = {**outcomes, LIBRARY_DEFAULT: of_speed(benchmarks, names, benchmarks.baseline)}
    known = seen.provenance.sizes if seen else np.empty((0, 4), np.int64)
    return Evaluation(benchmarks, outcomes, find_rows(benchmarks.sizes, known) >= 0, method)


def evaluate(selector: Selector, benchmarks: Benchmarks, *, baselines: bool = True) -> Evaluation:
    """Score the selector's `pick` on these measurements.

    The baselines have no other data, so each picks for a fifth of the sizes from the rest.
    """
    require_comparable(benchmarks)
    if not replace(selector.problem, family="", cu_count="").agrees_with(benchmarks.problem):
        raise InputError(
            f"the selector is for {selector.problem}, the data for {benchmarks.problem}"
        )
    require_shared_kernels(selector.solutions, benchmarks, "the selector")
    outcomes = {SELECTOR: selector_outcomes(selector, benchmarks)}
    if baselines and len(benchmarks.sizes) > 1:
        folds = random_folds(benchmarks, _BASELINE_FOLDS, seed=0)
        parts = [baseline_outcomes(*_split(benchmarks, rows)) for rows in folds]
        outcomes |= _in_row_order(parts, folds)
    return _evaluation(benchmarks, outcomes, selector, "as the selector stands")


def stage(
    progress: Callable[[float], None] | None, number: int, stages: int
) -> Callable[[float], None] | None:
    """`progress` for one of several fits."""
    return None if progress is None else lambda share: progress((number + share) / stages)


def held_out(
    benchmarks: Benchmarks,
    folds: Sequence[np.ndarray],
    fit: Callable[[Benchmarks, int], Selector],
    init: Selector | None = None,
) -> Evaluation:
    """Score each fold's rows by a selector, and by baselines, that learnt from all other rows.

    `fit` gets those rows and the number of the fold.
    """
    parts = []
    for number, rows in enumerate(folds):
        train, test = _split(benchmarks, rows)
        parts.append(
            {
                SELECTOR: selector_outcomes(fit(train, number), test),
                **baseline_outcomes(train, test),
            }
        )
    method = f"{len(folds)}-fold cross-validation" if len(folds) > 1 else "held out from training"
    scored = benchmarks.take(np.sort(np.concatenate(folds)))
    return _evaluation(scored, _in_row_order(parts, folds), init, method)


def cross_validate(
    benchmarks: Benchmarks,
    config: Config | None = None,
    *,
    folds: int = 5,
    progress: Callable[[float], None] | None = None,
) -> Evaluation:
    """Score the recipe: every size is picked for by a selector that was trained without it."""
    from mlp_select.training.fit import fit  # `evaluate` alone should not load the trainer

    require_comparable(benchmarks)
    if folds < 2 or len(benchmarks.sizes) < 2:
        raise InputError("cross-validation needs at least two folds and two sizes")
    rows = random_folds(benchmarks, folds, (config or Config()).seed)
    return held_out(
        benchmarks,
        rows,
        lambda train, i: fit(train, config, progress=stage(progress, i, len(rows))),
    )
