"""Scores for a picker's outcomes, with bootstrap intervals."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, efficiency_of
from mlp_select.evaluation.outcomes import TOP_K, Outcomes
from mlp_select.gemm.sizes import clamp
from mlp_select.space.space import GEMM, Space

_RESAMPLES = 400  # This many put ten resamples beyond each end of a 95% interval.
_MOST_RESAMPLED_ROWS = 5_000_000  # A large table gets fewer resamples, to bound the time.


@dataclass(frozen=True)
class Score:
    """The figures for one picker.

    Efficiency is a pick's speed over the best speed for its size, and 0 if it has no timing. With
    winner-only data lost speed cannot be known, so the figures of efficiency are None.

    Attributes:
        agreement: The share of picks that are the winner.
        cannot_run: The number of picks that cannot run their size.
        skipped: The number of picks that the benchmark skipped as slow.
        untried: The number of picks that were not timed.
        top_k: For each k, the mean efficiency or the agreement of the best of the first k.
        intervals: A 95% interval for each figure, from resampling the sizes.
        mean: The mean efficiency.
        geometric_mean: The geometric mean over the picks that have a timing.
        p10: The tenth percentile: one pick in ten is this slow or slower.
        p1: The first percentile.
        worst: The lowest efficiency.
        time_ratio: The total time of the picks that have a timing, over that of the best kernels.
    """

    agreement: float
    cannot_run: int
    skipped: int
    untried: int
    top_k: Mapping[int, float]
    intervals: Mapping[str, tuple[float, float]]
    mean: float | None = None
    geometric_mean: float | None = None
    p10: float | None = None
    p1: float | None = None
    worst: float | None = None
    time_ratio: float | None = None


def _quantile(ascending: np.ndarray, weights: np.ndarray, share: float) -> float:
    """Return what `np.quantile` would give if each value were repeated by its weight."""
    ends = np.cumsum(weights)
    position = share * (ends[-1] - 1)
    below, above = ascending[
        np.searchsorted(ends, [np.floor(position), np.ceil(position)], "right")
    ]
    return below + (above - below) * (position % 1)


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted mean. The checks of `np.average` would take most of the time."""
    return float(values @ weights / weights.sum())


def _figures(
    efficiency: np.ndarray, best_time: np.ndarray, weights: np.ndarray
) -> dict[str, float]:
    """Return the figures that have intervals. `efficiency` must be sorted."""
    figures = {
        "agreement": _mean(efficiency >= 1, weights),
        "mean": _mean(efficiency, weights),
        "p10": _quantile(efficiency, weights, 0.1),
        "p1": _quantile(efficiency, weights, 0.01),
    }
    if (timed := (efficiency > 0) & (weights > 0)).any():
        efficiency, weights, best_time = efficiency[timed], weights[timed], best_time[timed]
        figures["geometric_mean"] = np.exp(_mean(np.log(efficiency), weights))
        figures["time_ratio"] = _mean(1 / efficiency, weights * best_time)
    return {name: float(value) for name, value in figures.items()}


def score(benchmarks: Benchmarks, picks: Outcomes, weights: np.ndarray) -> Score:
    """Score some picks. `weights` counts each size's calls, and a size with none is left out."""
    rows = np.flatnonzero(weights)
    rows = rows[np.argsort(picks.efficiency[rows], kind="stable")]
    efficiency, weights, status = picks.efficiency[rows], weights[rows], picks.status[rows]
    best_time = benchmarks.space.work(benchmarks.sizes[rows]) / benchmarks.best[rows]
    figures = _figures(efficiency, best_time, weights) | {"worst": float(efficiency[0])}
    if benchmarks.kind == "winners":
        figures = {"agreement": figures["agreement"]}
    rng, count = np.random.default_rng(0), len(rows)
    resampled = [
        _figures(
            efficiency,
            best_time,
            weights * np.bincount(rng.integers(count, size=count), minlength=count),
        )
        for _ in range(int(np.clip(_MOST_RESAMPLED_ROWS // count, 40, _RESAMPLES)))
    ]
    intervals = {}
    for name in (name for name in figures if name != "worst"):
        low, high = np.quantile([x[name] for x in resampled if name in x], [0.025, 0.975])
        intervals[name] = (float(low), float(high))
    top_k = {}
    if picks.top_k is not None:
        means = np.average(picks.top_k[rows], axis=0, weights=weights)
        top_k = dict(zip(TOP_K, means.tolist(), strict=True))
    counts = {name: int((status == name).sum()) for name in ("cannot_run", "skipped", "untried")}
    fields: dict[str, Any] = figures | counts
    return Score(top_k=top_k, intervals=intervals, **fields)


def clamp_ceiling(benchmarks: Benchmarks) -> float:
    """Return the best possible mean, given that sizes that the clamp makes equal share a pick."""
    if not benchmarks.space.is_gemm:
        return 1.0
    _, group, members = np.unique(
        clamp(benchmarks.sizes), axis=0, return_inverse=True, return_counts=True
    )
    total = float((members == 1).sum())
    for rows in np.split(np.argsort(group), np.cumsum(members)[:-1]):
        if len(rows) > 1:
            efficiency = efficiency_of(benchmarks.speed[rows], benchmarks.best[rows, None])
            total += float(efficiency.sum(axis=0, dtype=np.float64).max())
    return total / len(group)


def share_past_clamp(sizes: np.ndarray, space: Space = GEMM) -> float:
    """Return the share of sizes that Tensile clamps. No other space has a clamp."""
    return float((clamp(sizes) != sizes).any(axis=1).mean()) if space.is_gemm else 0.0
