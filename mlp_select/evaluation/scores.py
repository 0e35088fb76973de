"""What the measurements say about a picker's picks, the scores of those, and `Evaluation`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from mlp_select.data.benchmarks import CANNOT_RUN, SKIPPED, Benchmarks, Rows, efficiency_of
from mlp_select.errors import InputError, first_few, option
from mlp_select.evaluation.folds import groups_of
from mlp_select.model.pick import NONE
from mlp_select.model.selector import Picker, Selector, logit_positions
from mlp_select.problems.kernel import Kernel, match
from mlp_select.problems.predicates import ANY_SIZE, can_run_table
from mlp_select.problems.sizes import clamp
from mlp_select.problems.space import GEMM, Space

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
    is_known = selector.space.is_valid(sizes)
    sizes = (
        sizes
        if is_known.all()
        else np.minimum(sizes, [x.largest for x in selector.space.dimensions])
    )

    def of(indices: np.ndarray) -> Outcomes:
        positions = np.where(is_known, logit_positions(selector, indices), NONE)
        return outcomes(benchmarks, selector.solutions, positions)

    ranked = _in_parts(partial(selector.in_numpy.top_k, k=max(TOP_K)), sizes).T
    best_so_far = np.maximum.accumulate([of(indices).efficiency for indices in ranked])
    top_k = best_so_far[np.minimum(TOP_K, len(ranked)) - 1].T
    return of(_in_parts(selector.in_numpy.pick, sizes))._replace(top_k=top_k)


_RESAMPLES = 400  # This many put ten resamples beyond each end of a 95% interval.
_MOST_RESAMPLED_ROWS = 2_500_000  # A large table gets fewer resamples, to bound the time.


@dataclass(frozen=True)
class Score:
    """The figures for one picker.

    Efficiency is a pick's speed over the best measured speed for its size. It is 0 if the pick
    cannot run or was skipped as slow. That of a pick that was not timed is unknown, so the figures
    leave it out, and `bounds` and `intervals` allow for any value. With winner-only data lost speed
    cannot be known, so the figures of efficiency are None.

    Attributes:
        agreement: The share of picks that are the winner.
        cannot_run: The number of picks that cannot run their size.
        skipped: The number of picks that the benchmark skipped as slow.
        untried: The number of picks that were not timed.
        top_k: For each k, the mean efficiency or the agreement of the best of the first k.
        intervals: A 95% interval for each figure, as it would be on new sizes like these.
        mean: The mean efficiency.
        geometric_mean: The geometric mean over the picks that have a timing.
        p10: The tenth percentile: one pick in ten is this slow or slower.
        p1: The first percentile.
        worst: The lowest efficiency.
        time_ratio: The total time of the picks that have a timing, over that of the best kernels.
        bounds: The mean if the picks that were not timed count as 0, and if they count as 1.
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
    bounds: tuple[float, float] | None = None


def _quantiles(ascending: np.ndarray, weights: np.ndarray, *shares: float) -> Iterator[np.ndarray]:
    """Yield what `np.quantile` would give if each value were repeated by its weight."""
    ends = np.cumsum(weights, axis=-1)
    for position in (share * (ends[..., -1:] - 1) for share in shares):
        below, above = (
            ascending[np.count_nonzero(ends[..., :-1] <= x, axis=-1)]
            for x in (np.floor(position), np.ceil(position))
        )
        yield below + (above - below) * (position[..., 0] % 1)


def _mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return weights @ values / weights.sum(axis=-1)


def _figures(efficiency: np.ndarray, times: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
    """Return the figures that have intervals, for one or more rows of weights.

    `efficiency` must be sorted, and `times` are those of the best kernels.
    """
    figures = {"agreement": _mean(efficiency >= 1, weights), "mean": _mean(efficiency, weights)}
    figures["p10"], figures["p1"] = _quantiles(efficiency, weights, 0.1, 0.01)
    if (start := np.searchsorted(efficiency, 0, "right")) < len(efficiency):
        efficiency, weights, times = (x[..., start:] for x in (efficiency, weights, times))
        figures["geometric_mean"] = np.exp(_mean(np.log(efficiency), weights))
        figures["time_ratio"] = _mean(1 / efficiency, weights * times)
    return figures


OF_TIMED_PICKS = ("geometric_mean", "time_ratio")  # These figures leave out an efficiency of 0.


def _intervals(
    efficiency: np.ndarray, times: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> dict[str, tuple[float, float]]:
    """Return each figure's interval, from random weights for the groups of near-duplicates.

    For the lower end, the unknown picks and one more group are at 0. For the upper end they are at
    1. Bad picks are rare, so a sample may well have none, and a plain bootstrap would take that for
    certain. For the mean this is Gaffke's bound.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    count = groups.max() + 1
    times, weights = np.append(times, times.mean()), np.append(weights, weights.sum() / count)
    resamples = int(np.clip(_MOST_RESAMPLED_ROWS // len(weights), 40, _RESAMPLES))
    drawn = np.random.default_rng(0).exponential(size=(resamples, count + 1))
    weights = weights * (drawn / drawn.mean(axis=1, keepdims=True))[:, np.append(groups, count)]

    def resampled(extreme: float) -> dict[str, np.ndarray]:
        values = np.append(np.nan_to_num(efficiency, nan=extreme), extreme)
        order = np.argsort(values, kind="stable")
        return _figures(values[order], times[order], weights[:, order])

    low, high = resampled(0), resampled(1)
    high |= {name: low[name] for name in OF_TIMED_PICKS if name in low}
    return {x: (float(np.quantile(low[x], 0.025)), float(np.quantile(high[x], 0.975))) for x in low}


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


SELECTOR = "selector"
PLAIN = "without_ranges"
LIBRARY_DEFAULT = "library_default"
FEW_GAPS = 0.02  # Up to this share of the picks can lack a timing, and not change a verdict.
TITLES = {
    SELECTOR: "this selector",
    PLAIN: "without size ranges",
    "best_single": "best single kernel",
    "nearest": "nearest neighbour",
    "gridbased": "GridBased rule",
    LIBRARY_DEFAULT: "library's own pick",
}


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """How good a selector's picks are on some sizes, beside those of the baselines.

    `scores` has a `Score` for "selector" and for each baseline. If the selector has size ranges,
    "selector" uses them, as `pick` and `deploy` do, and "without_ranges" is the plain network that
    `library.yaml` and a logic file hold.

    Attributes:
        benchmarks: The sizes that were scored, with their timings.
        outcomes: Each picker's kernel, speed and efficiency at each size.
        trained_on: For each size, whether the selector saw it in training.
        method: How the sizes were kept from training, in words.
    """

    benchmarks: Benchmarks
    outcomes: Mapping[str, Outcomes]
    trained_on: np.ndarray
    method: str

    @cached_property
    def _groups(self) -> np.ndarray:
        return groups_of(self.benchmarks)

    def unknown(self, picker: str) -> np.ndarray:
        """Return whether each of a picker's picks was not timed. Against winners, none is that."""
        return np.isnan(self.outcomes[picker].speed) & (self.benchmarks.kind == "timings")

    def filled(self, picker: str, value: float) -> np.ndarray:
        """Return a picker's efficiency at each size, with `value` where it is unknown."""
        return np.where(self.unknown(picker), value, self.outcomes[picker].efficiency)

    def score(self, picker: str, weights: np.ndarray) -> Score:
        """Score one picker. `weights` counts each size's calls, and one with none is left out."""
        table, picks, rows = self.benchmarks, self.outcomes[picker], np.flatnonzero(weights)
        rows = rows[np.argsort(picks.efficiency[rows], kind="stable")]
        efficiency, weights = self.filled(picker, np.nan)[rows], weights[rows].astype(float)
        times = table.space.work(table.sizes[rows]) / table.best[rows]
        known = ~np.isnan(efficiency) | np.isnan(efficiency).all()  # With none known, all are 0.
        values = picks.efficiency[rows][known]
        figures = _figures(values, times[known], weights[known])
        fields: dict[str, Any] = {name: float(value) for name, value in figures.items()}
        intervals = _intervals(efficiency, times, weights, self._groups[rows])
        fields["worst"] = float(values[0])
        fields["bounds"] = tuple(
            float(_mean(self.filled(picker, x)[rows], weights)) for x in (0, 1)
        )
        if table.kind == "winners":
            fields, intervals = ({"agreement": x["agreement"]} for x in (fields, intervals))
        top_k = {}
        if picks.top_k is not None:
            means = np.average(picks.top_k[rows][known], axis=0, weights=weights[known])
            top_k = dict(zip(TOP_K, means.tolist(), strict=True))
        status = picks.status[rows]
        fields |= {
            name: int((status == name).sum()) for name in ("cannot_run", "skipped", "untried")
        }
        return Score(top_k=top_k, intervals=intervals, **fields)

    def _scores(self, weights: np.ndarray) -> dict[str, Score]:
        scores = {}
        for name, picks in self.outcomes.items():
            own = weights * (picks.speed > 0) if name == LIBRARY_DEFAULT else weights
            if own.any():
                scores[name] = self.score(name, own)
        return scores

    @cached_property
    def scores(self) -> dict[str, Score]:
        """The scores with every size counted once."""
        return self._scores(np.ones(len(self.trained_on)))

    @cached_property
    def scores_by_calls(self) -> dict[str, Score]:
        """The scores weighted by a workload's calls. They are empty without a workload."""
        return {} if self.benchmarks.calls is None else self._scores(self.benchmarks.calls)

    @cached_property
    def unseen_scores(self) -> dict[str, Score]:
        """The scores on the sizes that training did not see, if it saw some but not all."""
        return self._scores(1.0 * ~self.trained_on) if self.trained_on.any() else {}

    @property
    def efficiency(self) -> np.ndarray:
        """The selector's efficiency at each of `benchmarks.sizes`, or 0 if it has no timing."""
        return self.outcomes[SELECTOR].efficiency

    def mean_and_error(self, values: np.ndarray, rows: Rows = slice(None)) -> tuple[float, float]:
        """Return the mean of a value for each size, and its standard error, without any NaN.

        A group of near-duplicates counts as one sample. With no value, the error is infinite.
        """
        values, groups = values[rows], self._groups[rows]
        values, groups = (x[~np.isnan(values)] for x in (values, groups))
        if not len(values):
            return 0.0, math.inf
        count, totals = len(np.unique(groups)), np.bincount(groups, values - values.mean())
        error = np.linalg.norm(totals) / len(values) * (count / max(count - 1, 1)) ** 0.5
        return float(values.mean()), float(error)

    def lead_over(self, baseline: str, rows: Rows = slice(None)) -> tuple[float, float]:
        """Return the selector's lead where both picks are known, and its paired standard error."""
        lead = self.filled(SELECTOR, np.nan) - self.filled(baseline, np.nan)
        return self.mean_and_error(lead, rows)

    def worst_sizes(self, count: int) -> list[dict[str, Any]]:
        """Return the sizes that lose the most, each with the picked and the best kernel.

        The picks that were not timed come after all that are known to lose.
        """
        rows = np.argsort(self.filled(SELECTOR, 1 - 1e-9), kind="stable")[:count]
        worst, picks = self.benchmarks.take(rows), self.outcomes[SELECTOR]
        timed = worst.kind == "timings"
        return [
            {
                "size": list(worst.space.decode(self.benchmarks.sizes[row])),
                "efficiency": float(picks.efficiency[row]) if timed else None,
                "status": str(status),
                "picked": picks.kernel[row],
                "best": worst.kernels[best],
                "trained_on": bool(self.trained_on[row]),
            }
            for row, status, best in zip(rows, picks.status[rows], worst.winners, strict=True)
            if picks.efficiency[row] < 1
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the figures as plain data, ready for JSON or YAML."""

        def plain(score: Score) -> dict[str, Any]:
            figures = asdict(score)
            figures["top_k"] = {str(k): value for k, value in score.top_k.items()}
            figures["intervals"] = {name: list(ends) for name, ends in score.intervals.items()}
            figures["bounds"] = score.bounds and list(score.bounds)
            return figures

        tables = ("scores", "scores_by_calls", "unseen_scores")
        return {
            "method": self.method,
            "data": self.benchmarks.kind,
            "simulated": self.benchmarks.simulated,
            "sizes": len(self.trained_on),
            "trained_on": int(self.trained_on.sum()),
            "past_clamp": share_past_clamp(self.benchmarks.sizes, self.benchmarks.space),
            "dimensions": list(self.benchmarks.space.names),
            **{x: {name: plain(y) for name, y in getattr(self, x).items()} for x in tables},
        }

    def __repr__(self) -> str:
        return f"Evaluation({len(self.trained_on)} sizes, {self.method})"
