"""What is most worth benchmarking next, for those who take the timings themselves."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.cells import UNTRIED, Cells, combine
from mlp_select.data.notes import warn_about
from mlp_select.data.timings.timing import Pair
from mlp_select.errors import InputError, first_few, option
from mlp_select.files.text import PathLike
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import find_rows
from mlp_select.inference.selector import Selector
from mlp_select.surrogate import sampling
from mlp_select.tuning.campaign import as_size
from mlp_select.tuning.candidates import by_problem, candidates_for
from mlp_select.tuning.pairs import choose_pairs
from mlp_select.tuning.search import plan_round, size_order
from mlp_select.tuning.sizes import MOST_CANDIDATES, choose_sizes, most_wanted, places
from mlp_select.workloads.workload import Workload, read_workload

log = logging.getLogger(__name__)

_FEW_MEASURED = 5  # with this many sizes, all that are invented lie around them and not among them


def _with_likely_picks(selector: Selector, sizes: np.ndarray) -> np.ndarray:
    """Sizes that get different kernels count as about three octaves further apart."""
    if not len(sizes):
        return places(sizes)
    return np.hstack([places(sizes), 2 * softmax(np.asarray(selector.logits(sizes)) / 2, axis=1)])


def _invented(measured: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sizes among the measured ones and, since a few of those span little, around them."""
    sizes = sampling.near(measured, np.ones(len(measured)), 2 * MOST_CANDIDATES, rng)
    around = rng.random(len(sizes)) < _FEW_MEASURED / len(measured)
    factor = 2.0 ** rng.integers(-2, 2, sizes.shape) * [1, 1, 0, 1] + [0, 0, 1, 0]
    return np.where(
        around[:, None], np.ceil(sizes * factor).clip(max=2**62).astype(np.int64), sizes
    )


def _for_workload(workload: Workload, seed: int) -> tuple[np.ndarray, np.ndarray, int]:
    """What `tune` would choose among, for the problem type that takes the most time."""
    if not (types := by_problem(workload)):
        raise InputError("the workload has no calls")
    if len(types) > 1:
        log.warning(
            "this is for '%s', which takes the most time; %s chooses among the others: %s",
            types[0].problem.type_label,
            option("problem_type"),
            first_few(f"'{x.problem.type_label}'" for x in types[1:]),
        )
    sizes, demand, *_ = candidates_for(types[0], seed=seed)
    return sizes, demand, len(types[0].sizes)


def suggest(
    selector: Selector | Workload | None,
    count: int = 20,
    *,
    candidates: ArrayLike | None = None,
    calls: ArrayLike | None = None,
    seed: int = 0,
) -> np.ndarray:
    """Up to `count` unmeasured sizes `[count, 4]`, the most useful first, as `tune` chooses them.

    They come from `candidates`, weighted by their `calls`, or else are invented near the measured
    sizes. Each one is the size that brings the most candidates closer to a measurement.

    Before there is a selector, give None and `candidates`, or a `Workload` in its place. That
    gives the workload's heaviest sizes, and then the same sizes with other token counts.

    >>> import mlp_select as ms
    >>> sizes = [[64, 64, 1, 64], [80, 64, 1, 64], [96, 64, 1, 64], [4096, 64, 1, 64]]
    >>> ms.suggest(None, 2, candidates=sizes, calls=[1, 50, 1, 1])[:, 0].tolist()
    [80, 4096]
    """
    if count < 1:
        raise InputError(f"the count must be at least 1, found {count}")
    if isinstance(selector, Workload) and candidates is None:
        sizes, demand, called = _for_workload(selector, seed)
        return sizes[size_order(sizes, demand, called, np.zeros(len(sizes), bool))[:count]]
    rng, describe = np.random.default_rng(seed), places
    measured = tried = np.zeros((0, 4), np.int64)
    if isinstance(selector, Selector) and len(selector.provenance.sizes):
        measured, describe = selector.provenance.sizes, partial(_with_likely_picks, selector)
        tried = np.concatenate([measured, selector.provenance.failed_sizes])
    if candidates is None and not len(measured):
        raise InputError("there are no measured sizes to start from; name a workload's sizes")
    given = _invented(measured, rng) if candidates is None else candidates
    sizes, demand = most_wanted(given, calls, rng, without=tried)
    return sizes[choose_sizes(sizes, demand, measured, count, describe)]


def calls_in(file: PathLike, problem_type: str | None, problem: Problem) -> Workload:
    """A workload's calls of this problem type, as far as that is known."""
    workload = read_workload(file, problem_type=problem_type)
    warn_about(workload.notes)
    fits = workload.fits(problem)
    if not fits.any():
        raise InputError(f"{file}: no call is of the selector's {problem}")
    if not fits.all():
        log.warning("%s: %d sizes are of another problem type, so left out", file, (~fits).sum())
    return workload.take(fits)


def suggest_pairs(
    count: int,
    *,
    timed: Benchmarks | None,
    kernels: Sequence[Kernel],
    workload: Workload | None,
    seed: int = 0,
) -> list[Pair]:
    """One round of `tune`: up to `count` untried pairs, of `kernels` and those in `timed`."""
    rng = np.random.default_rng(seed)
    if workload is not None:
        sizes, demand, called = _for_workload(workload, seed)
    elif timed is not None:
        (sizes, demand), called = most_wanted(_invented(timed.sizes, rng), None, rng), 0
    else:
        raise InputError(f"there are no sizes to start from; name a {option('workload')}")
    if timed is None and not kernels:
        raise InputError(f"pairs need kernels: give {option('kernels')} or {option('data')}")
    tables = [x for x in (timed, timed and timed.failed) if x is not None]
    names = {name for x in tables for name in x.kernels}
    others = tuple(kernel for kernel in kernels if kernel.name not in names)
    empty = Cells(sizes, np.full((len(sizes), len(others)), UNTRIED), others)
    cells = combine([empty, *(Cells(x.sizes, x.speed, x.solutions) for x in tables)])
    demand = np.append(demand, demand.min())[find_rows(cells.sizes, sizes)]
    table = Benchmarks(cells.sizes, cells.speed, cells.kernels, calls=demand)
    table = replace(table, problem=timed.problem) if timed else table
    tried = ~np.isnan(table.speed).all(axis=1)
    order = size_order(table.sizes, demand, called, tried)
    total = count + int(np.isfinite(table.speed).sum())
    new, each = plan_round(order, len(table.solutions), count, total, first=not tried.any())
    return [
        Pair(as_size(table.sizes[row]), table.solutions[column])
        for row, column in choose_pairs(table, new, count, each, rng)
    ]
