"""Which sizes are most worth benchmarking next."""

import logging

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist
from scipy.special import softmax

from mlp_select.data.notes import warn_about
from mlp_select.data.workload import read_workload
from mlp_select.errors import InputError
from mlp_select.files.text import PathLike
from mlp_select.gemm.sizes import as_sizes, clamp, find_rows
from mlp_select.inference.selector import Selector
from mlp_select.training import sampling

log = logging.getLogger(__name__)

_MOST_CANDIDATES = 3000


def _places(selector: Selector, sizes: np.ndarray) -> np.ndarray:
    """In octaves: the size as the network sees it, its alignment, and the likely picks."""
    aligned = np.log2(np.minimum(sampling.alignment(sizes), 16))
    likely = softmax(np.asarray(selector.logits(sizes)) / 2, axis=1)
    return np.hstack([np.log2(clamp(sizes)), aligned / 2, 2 * likely])


def _invented(measured: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sizes among the measured ones and, since a few of those span little, around them."""
    sizes = sampling.near(measured, np.ones(len(measured)), 2 * _MOST_CANDIDATES, rng)
    around = rng.random(len(sizes)) < 5 / len(measured)
    factor = 2.0 ** rng.integers(-2, 2, sizes.shape) * [1, 1, 0, 1] + [0, 0, 1, 0]
    return np.where(
        around[:, None], np.ceil(sizes * factor).clip(max=2**62).astype(np.int64), sizes
    )


def suggest(
    selector: Selector,
    count: int = 20,
    *,
    candidates: ArrayLike | None = None,
    calls: ArrayLike | None = None,
    seed: int = 0,
) -> np.ndarray:
    """Up to `count` unmeasured sizes `[count, 4]`, the most useful first.

    They come from `candidates`, weighted by their `calls`, or else are invented near the measured
    sizes. Each one is the size that brings the most candidates closer to a measurement.
    """
    if count < 1:
        raise InputError(f"the count must be at least 1, found {count}")
    measured, rng = selector.provenance.sizes, np.random.default_rng(seed)
    if candidates is None and not len(measured):
        raise InputError(
            "this selector records no measured sizes to start from; name a workload's sizes"
        )
    given = _invented(measured, rng) if candidates is None else as_sizes(candidates).reshape(-1, 4)
    sizes, inverse = np.unique(given, axis=0, return_inverse=True)
    demand = np.bincount(inverse, None if calls is None else np.asarray(calls, float))
    tried = np.concatenate([measured, selector.provenance.failed_sizes])
    rows = rng.permutation(np.flatnonzero(find_rows(sizes, tried) < 0))
    rows = rows[np.argsort(-demand[rows], kind="stable")[:_MOST_CANDIDATES]]
    sizes, demand = sizes[rows], demand[rows]
    if not len(sizes):
        return sizes

    places = _places(selector, sizes)
    apart = cdist(places, places, "sqeuclidean")
    gap = apart.max(axis=1) + 1
    for start in range(0, len(measured), _MOST_CANDIDATES):
        known = _places(selector, measured[start : start + _MOST_CANDIDATES])
        nearest = cdist(places, known, "sqeuclidean").min(axis=1)
        gap = np.minimum(gap, nearest) if start else nearest
    chosen: list[int] = []
    for _ in range(min(count, len(sizes))):
        gain = demand @ np.maximum(gap[:, None] - apart, 0)
        gain[chosen] = -1
        chosen.append(int(gain.argmax()))
        gap = np.minimum(gap, apart[:, chosen[-1]])
    return sizes[chosen]


def suggest_for_workload(
    selector: Selector, count: int, file: PathLike, problem_type: str | None
) -> np.ndarray:
    """`suggest`, among a workload's calls of the selector's problem type."""
    workload = read_workload(file, problem_type=problem_type)
    warn_about(workload.notes)
    fits = workload.fits(selector.problem)
    if not fits.any():
        raise InputError(f"{file}: no call is of the selector's {selector.problem}")
    if not fits.all():
        log.warning("%s: %d sizes are of another problem type, so left out", file, (~fits).sum())
    return suggest(selector, count, candidates=workload.sizes[fits], calls=workload.calls[fits])
