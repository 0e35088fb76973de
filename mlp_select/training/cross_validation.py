"""Scoring the recipe that makes a selector on sizes that it did not see, a few fits at a time."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace

import jax
import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.errors import InputError
from mlp_select.evaluation.evaluate import (
    baseline_outcomes,
    evaluation_of,
    in_row_order,
    own_outcomes,
    split_off,
)
from mlp_select.evaluation.folds import folds_of
from mlp_select.evaluation.scores import PLAIN, SELECTOR, Evaluation
from mlp_select.model.selector import Selector
from mlp_select.problems.constraints import Constraints
from mlp_select.surrogate.blas import one_blas_thread
from mlp_select.training.config import Config
from mlp_select.training.fit import constrained, fit
from mlp_select.training.loop import Loss


def stage(
    progress: Callable[[float], None] | None, number: int, stages: int
) -> Callable[[float], None] | None:
    """Return a function that reports the progress of one of several fits as a share of all."""
    return None if progress is None else lambda share: progress((number + share) / stages)


def without_rows(rows: np.ndarray, benchmarks: Benchmarks) -> Benchmarks:
    """Return the data for a fit that must not see the sizes in `rows`.

    A prior's timings of those sizes would give their winners away, so they are left out too.
    """
    train, test = split_off(benchmarks, rows)
    if (prior := benchmarks.prior) is None:
        return train
    hidden = set(map(test.space.decode, test.sizes))
    space = test.space | prior.space
    kept = [space.decode(size) not in hidden for size in prior.in_space(space).sizes]
    return replace(train, prior=prior.take(np.array(kept)) if any(kept) else None)


def held_out(
    benchmarks: Benchmarks,
    folds: Sequence[np.ndarray],
    selectors: Iterable[Selector],
    init: Selector | None = None,
) -> Evaluation:
    """Score each fold by its selector and by baselines, which all learnt from the other folds."""
    parts, any_ranges = [], False
    for rows, selector in zip(folds, selectors, strict=True):
        train, test = split_off(benchmarks, rows)
        own = own_outcomes(selector, test)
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
    constraints: Constraints = (),
) -> Evaluation:
    """Score the recipe: every size is picked for by a selector that was trained without it.

    Args:
        benchmarks: The timings to train and to score on.
        config: The settings of each fit.
        folds: The number of parts that the sizes are split into. Near-duplicates share a part, and
            a size keeps its part when the table grows.
        progress: A function that is called with the share of the work that is done.
        init: A selector to fine-tune. The sizes that it saw are flagged in `trained_on`.
        loss: A loss of your own, as for `fit`.
        constraints: Expressions that a pick must meet, as for `fit`.

    Returns:
        The scores of the selectors and of the baselines, over all sizes.

    Raises:
        InputError: There are fewer than two folds or sizes.

    >>> import mlp_select as ms
    >>> config = ms.Config(steps=100, samples=500, trees=6, max_macs=3000)
    >>> ms.cross_validate(ms.simulate(40, 4), config, folds=2)
    Evaluation(40 sizes, 2-fold cross-validation)
    """
    benchmarks = constrained(benchmarks, constraints, init)
    if folds < 2 or len(benchmarks.sizes) < 2:
        raise InputError("cross-validation needs at least two folds and two sizes")
    rows = folds_of(benchmarks, folds, (config or Config()).seed)

    def fit_fold(number: int) -> Selector:
        train = without_rows(rows[number], benchmarks)
        return fit(train, config, init=init, loss=loss, progress=stage(progress, number, len(rows)))

    return held_out(benchmarks, rows, map(fit_fold, range(len(rows))), init)


Progress = Callable[[float], None]

_THREADS = 2  # More threads would only wait for the interpreter's lock.
_MOST_CELLS = 1_000_000  # With a larger table, two fits at once take too much memory.


def _can_overlap(benchmarks: Benchmarks) -> bool:
    # Devices that share a batch must all take the same fit's steps, in the same order.
    return jax.device_count() == 1 and benchmarks.speed.size <= _MOST_CELLS


@one_blas_thread()  # If the caller has set a limit of its own, only its thread can change that.
def side_by_side(
    fit: Callable[[int, Progress], Selector],
    count: int,
    benchmarks: Benchmarks,
    progress: Progress | None,
) -> list[Selector]:
    """Call `fit(number, progress)` `count` times, and report the joint progress of those fits.

    While XLA takes the gradient steps of one, Python prepares another. The results do not depend on
    which runs first. An error or a Ctrl-C ends the other fits too.
    """
    shares, lock, ended = [0.0] * count, threading.Lock(), threading.Event()

    def one(number: int) -> Selector:
        def report(share: float) -> None:
            if ended.is_set():
                raise CancelledError
            with lock:
                shares[number] = share
                if progress is not None:
                    progress(sum(shares) / count)

        return fit(number, report)

    if not _can_overlap(benchmarks):
        return [one(number) for number in range(count)]
    pool = ThreadPoolExecutor(_THREADS)
    try:
        futures = [pool.submit(copy_context().run, one, number) for number in range(count)]
        return [future.result() for future in futures]
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)
