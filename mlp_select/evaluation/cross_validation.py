"""Scoring the recipe that makes a selector, on sizes that it did not see."""

from collections.abc import Callable, Sequence

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, comparable
from mlp_select.errors import InputError
from mlp_select.evaluation.baselines import baseline_outcomes
from mlp_select.evaluation.evaluate import (
    evaluation_of,
    in_row_order,
    own_outcomes,
    random_folds,
    split_off,
)
from mlp_select.evaluation.result import PLAIN, SELECTOR, Evaluation
from mlp_select.inference.selector import Selector
from mlp_select.training.config import Config
from mlp_select.training.fit import fit
from mlp_select.training.losses import Loss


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
    parts, any_ranges = [], False
    for number, rows in enumerate(folds):
        train, test = split_off(benchmarks, rows)
        own = own_outcomes(fit(train, number), test)
        any_ranges |= PLAIN in own
        own.setdefault(PLAIN, own[SELECTOR])
        parts.append(own | baseline_outcomes(train, test))
    outcomes = in_row_order(parts, folds)
    if not any_ranges:
        del outcomes[PLAIN]
    method = f"{len(folds)}-fold cross-validation" if len(folds) > 1 else "held out from training"
    scored = benchmarks.take(np.sort(np.concatenate(folds)))
    return evaluation_of(scored, outcomes, init, method)


def cross_validate(
    benchmarks: Benchmarks,
    config: Config | None = None,
    *,
    folds: int = 5,
    progress: Callable[[float], None] | None = None,
    init: Selector | None = None,
    loss: Loss | None = None,
) -> Evaluation:
    """Score the recipe: every size is picked for by a selector that was trained without it.

    `config`, `init` and `loss` are those of `fit`. Sizes that `init` was trained on are flagged in
    `trained_on`.

    >>> import mlp_select as ms
    >>> config = ms.Config(steps=100, samples=500, trees=6, max_macs=3000)
    >>> ms.cross_validate(ms.simulate(40, 4), config, folds=2)
    Evaluation(40 sizes, 2-fold cross-validation)
    """
    benchmarks = comparable(benchmarks)
    if folds < 2 or len(benchmarks.sizes) < 2:
        raise InputError("cross-validation needs at least two folds and two sizes")
    rows = random_folds(benchmarks, folds, (config or Config()).seed)
    return held_out(
        benchmarks,
        rows,
        lambda train, i: fit(
            train, config, init=init, loss=loss, progress=stage(progress, i, len(rows))
        ),
        init,
    )
