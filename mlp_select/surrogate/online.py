"""The surrogate that guides the search: a model of speed that learns one timing at a time.

A timing is only stored. A prediction conditions a Gaussian process on the timings of the nearest
problems, so its cost hardly grows with their number. The target is a kernel's slowdown: the log
of its time over the best time found for its problem. The hyperparameters, the cost model and the
chance of running are fitted again, to samples of bounded size, whenever the timings have doubled.

The teacher of `fit` is a second model over the same features, because neither can do the other's
job. A refit of the teacher takes seconds, and a new problem costs this model milliseconds. But at
unseen sizes the teacher picks better from the same timings: 0.976 of the best speed against 0.958,
from 500 timings on an H100 with an A100's as the prior.

The model's answer for one problem is a `Belief`. A timing is worth its expected improvement: the
speed that it is expected to gain over the kernel that would be picked without it, times the chance
that it runs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.space import Space
from mlp_select.surrogate import gaussian_process as gp
from mlp_select.surrogate.blas import one_blas_thread
from mlp_select.surrogate.features import (
    TILE_FEATURES,
    TileModel,
    has_tiles,
    name_features,
    setting_features,
)
from mlp_select.surrogate.history import (
    FIRST_RUN_WEIGHTS,
    History,
    Nearby,
    fit_run_weights,
    run_chance,
    run_evidence,
)
from mlp_select.surrogate.prior import PriorModel

# The error in a slow kernel's slowdown, as a share of it. Without this, the few kernels that are
# many times too slow would decide the model. Chosen on replays of the A100 tables.
SLOW_NOISE = 0.15
# Errors are taken to be logistic, whose tails are heavier than a normal's. A scale of 0.55 standard
# deviations would keep the variance, and a little more allows for a model that is too sure.
_LOGISTIC_SCALE = 0.65
# If a problem's own timings are further off than expected, the variances grow, as in a Student's t
# distribution. What was expected counts as this many timings.
_TRUSTED_TIMINGS = 4
_UNKNOWN_LEVEL = 10.0  # The variance of what all log times of a problem have in common.


class Belief(NamedTuple):
    """A normal distribution of some kernels' log times, up to a constant that they share."""

    columns: np.ndarray  # Which kernels these are.
    mean: np.ndarray
    covariance: np.ndarray
    runs: np.ndarray  # The chance that each can run the problem.
    tried: np.ndarray  # Whether each was timed on it.
    fastest: int | None = None  # The position of the fastest among those, if any ran.

    def given(self, columns: np.ndarray, seconds: np.ndarray) -> "Belief":
        """Return the belief after the problem's own timings, which are infinite for a failure."""
        position, timing = np.nonzero(self.columns[:, None] == columns)
        ran = np.isfinite(seconds[timing])
        runs, tried = self.runs.copy(), self.tried.copy()
        runs[position], tried[position] = ran, True
        if not ran.any():
            return self._replace(runs=runs, tried=tried)
        position, logs = position[ran], np.log(seconds[timing[ran]])
        slowdown = logs - logs.min()
        covariance = self.covariance + _UNKNOWN_LEVEL
        cross = covariance[position]
        inverse = np.linalg.inv(cross[:, position] + np.diag((SLOW_NOISE * slowdown) ** 2))
        errors, weights = slowdown - self.mean[position], inverse @ cross
        surprise = (_TRUSTED_TIMINGS + errors @ inverse @ errors) / (
            _TRUSTED_TIMINGS + len(errors) - 1
        )
        covariance = (covariance - cross.T @ weights) * max(surprise, 1)
        fastest = int(position[slowdown.argmin()])
        return Belief(self.columns, self.mean + errors @ weights, covariance, runs, tried, fastest)

    @property
    def pick(self) -> int:
        """The position of the fastest kernel that ran, or else of the one expected to do best."""
        if self.fastest is not None:
            return self.fastest
        # A failure is worse than any slow kernel, so its chance counts twice.
        worth = 2 * np.log(self.runs + 1e-12) - self.mean
        return int(np.where(self.tried, -np.inf, worth).argmax())

    def improvements(self) -> np.ndarray:
        """Return each kernel's expected improvement on the pick, in log time. It is 0 if tried."""
        pick, variances = self.pick, self.covariance.diagonal()
        apart = np.maximum(variances + variances[pick] - 2 * self.covariance[pick], 1e-12)
        scale = _LOGISTIC_SCALE * np.sqrt(apart)
        gains = self.runs * scale * np.logaddexp(0, (self.mean[pick] - self.mean) / scale)
        gains[pick] = 0
        return np.where(self.tried, 0, gains)

    def awaiting(self, position: int) -> "Belief":
        """Return the belief while a kernel is being timed, so that a batch avoids its likes.

        The timing is assumed to come out as expected, which lowers the variances and nothing else.
        """
        pick, tried = self.pick, self.tried.copy()
        tried[position] = True
        cross = self.covariance[position] - self.covariance[pick]
        variance = cross[position] - cross[pick] + 1e-9
        covariance = self.covariance - np.outer(cross, cross * (self.runs[position] / variance))
        return self._replace(covariance=covariance, tried=tried, fastest=pick)


# These trade quality against time, and were chosen on replays of five GPUs' tables.
_LOCAL_TIMINGS = 160  # The process is conditioned on this many timings.
_FIRST_RANK = 0.2  # The squared distance of a kernel's nearest timing is multiplied by this.
_LOCAL_SAMPLES = 3  # The hyperparameters are fitted to this many sets of nearby timings.
_FIRST_FIT = 24  # They are first fitted at this number of timings.
# They are fitted sooner if the errors nearby have this many times the expected variance.
_SURPRISE_TO_FIT = 2.5
_EARLIEST_GROWTH = 1.2  # Even then the timings must have grown by this factor.
_NOVEL_OCTAVES = 4  # So far outside all earlier problems, little of their ranking is believed.
_NOVEL_DEVIATIONS = (0.1, 1.0)  # The least and the most doubt that this adds to a slowdown.
_RUN_SAMPLES = 50  # The chance of running is fitted to the timings of this many problems.
# A belief covers between this many kernels.
_MOST_KERNELS = 200
_LEAST_KERNELS = 32
_LEAST_CHANCE = 0.02  # A kernel that is less likely to run is left out of a belief.
_TIMINGS_PER_SHORTLIST = 24  # After this many timings of a problem, its kernels are chosen again.
_OCTAVE_SLOWDOWN = 0.05  # In a shortlist, a timing counts as this much slower for each octave away.
_MOST_SCREENED = 3000  # Of more kernels than this, a random sample is screened for a shortlist.


class OnlineModel:
    """A model of the `kernels` on problems of `space`, which learns from `history`.

    `prior` must be aligned with the kernels. Its predictions are a trend of the process and an
    input to the chance of running, so the timings here decide how far it is believed.
    """

    def __init__(
        self,
        kernels: Sequence[Kernel],
        space: Space,
        *,
        cu_count: int | None = None,
        prior: Benchmarks | None = None,
        seed: int = 0,
    ) -> None:
        self.history = History(space)
        self._seed = seed
        self._settings = np.hstack([setting_features(kernels), name_features(kernels)])
        tiled = has_tiles(kernels, space)
        self._tiles = TileModel(kernels, space, cu_count) if tiled else None
        self._prior = PriorModel(prior, space) if prior is not None and len(prior.sizes) else None
        self._in_prior: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._hyper = gp.first_hyperparameters(
            self.history.points.shape[1], self._settings.shape[1], tiled * TILE_FEATURES
        )
        self._run_weights = FIRST_RUN_WEIGHTS
        self._fitted_at, self._next_fit = _FIRST_FIT, float(_FIRST_FIT)
        self._flags = sum(len(x.categories) for x in space.dimensions)  # A point ends with these.
        self._last: tuple[object, Belief] | None = None

    def belief(self, row: int, allowed: np.ndarray) -> Belief:
        """Return the belief about a problem, for the most promising of the `allowed` columns.

        What other problems say is kept from one call to the next, as long as it still holds.
        """
        columns, seconds = self.history.at(row)
        is_allowed = np.zeros(len(self._settings), bool)
        is_allowed[allowed] = True
        ran = columns[np.argsort(seconds, kind="stable")[: self.history.ran[row]]]
        fastest = ran[is_allowed[ran]][: _MOST_KERNELS // 2]
        others = self.history.count - len(columns)
        key = row, others, len(columns) // _TIMINGS_PER_SHORTLIST, allowed.tobytes()
        last = self._last[1] if self._last and self._last[0] == key else None
        if last is None or (len(fastest) and fastest[0] not in last.columns):
            is_allowed[columns] = False
            last = self._new_belief(row, np.flatnonzero(is_allowed), fastest)
            self._last = key, last
        return last.given(columns, seconds)

    @one_blas_thread()
    def _new_belief(self, row: int, untried: np.ndarray, fastest: np.ndarray) -> Belief:
        """Return what other problems say of the best `untried` columns, and of the `fastest`."""
        self._fit_if_due()
        nearby = self.history.nearby(row)
        untried = self._shortlist(row, nearby, untried, fastest)
        runs = self._chance(row, nearby, untried)
        count = max((runs > _LEAST_CHANCE).sum(), _LEAST_KERNELS)
        likely = np.argsort(-runs, kind="stable")[:count]
        runs = np.append(runs[likely], np.ones(len(fastest)))
        return self._from_others(row, nearby, np.append(untried[likely], fastest), runs)

    def _shortlist(
        self, row: int, nearby: Nearby, columns: np.ndarray, fastest: np.ndarray
    ) -> np.ndarray:
        """Return at most `_MOST_KERNELS` of `columns`, taken in turns from several rankings."""
        if len(columns) <= _MOST_KERNELS:
            return columns
        history, rng = self.history, np.random.default_rng([self._seed, self.history.count, row])
        ran = nearby.take(np.isfinite(nearby.seconds))
        record = np.full(len(self._settings), np.inf)
        slowdown = np.log(ran.seconds / history.least[ran.rows])
        np.minimum.at(record, ran.columns, slowdown + _OCTAVE_SLOWDOWN * np.sqrt(ran.distance))
        columns = rng.permutation(columns)
        sample = columns[:_MOST_SCREENED]
        rankings = [columns[np.argsort(record[columns], kind="stable")], sample]
        for leader in np.append(fastest, rankings[0][:2])[:2]:
            apart = np.square(self._settings[sample] - self._settings[leader])
            rankings.append(sample[np.argsort(apart @ self._hyper.settings, kind="stable")])
        if self._tiles and (cost := self._tiles.slowdown(history.sizes[row], sample)) is not None:
            rankings.append(sample[np.argsort(cost, kind="stable")])
        if self._prior:
            known = self._prior.slowdown(*self._neighbours_in_prior(self._prior, row), columns)
            rankings.append(columns[np.argsort(known, kind="stable")])
        in_turns = np.column_stack([x[:_MOST_KERNELS] for x in rankings]).ravel()
        return in_turns[np.sort(np.unique(in_turns, return_index=True)[1])[:_MOST_KERNELS]]

    def _neighbours_in_prior(self, prior: PriorModel, row: int) -> tuple[np.ndarray, np.ndarray]:
        if row not in self._in_prior:
            self._in_prior[row] = prior.neighbours(self.history.points[row])
        return self._in_prior[row]

    def _evidence(self, row: int, nearby: Nearby, columns: np.ndarray) -> np.ndarray:
        elsewhere = np.full(len(columns), 0.5)
        if self._prior:
            elsewhere = self._prior.chance(*self._neighbours_in_prior(self._prior, row), columns)
        points = self.history.points
        return run_evidence(nearby, points, row, columns, self._settings, elsewhere)

    def _chance(self, row: int, nearby: Nearby, columns: np.ndarray) -> np.ndarray:
        return run_chance(self._evidence(row, nearby, columns), self._run_weights)

    def _pairs(self, rows: np.ndarray, columns: np.ndarray) -> gp.Pairs:
        """Describe pairs for the process. `rows` may be one row for all columns."""
        sizes, tilings, trends = self.history.sizes[rows], np.zeros((len(columns), 0)), []
        if self._tiles:
            tilings = self._tiles.describe(sizes, columns)
            if (cost := self._tiles.slowdown(sizes, columns)) is not None:
                trends.append(cost)
        if self._prior and len(rows):
            found = [self._neighbours_in_prior(self._prior, row) for row in rows.tolist()]
            near, weights = map(np.array, zip(*found, strict=True))
            trends.append(self._prior.slowdown(near, weights, columns))
        points, settings = self.history.points[rows], self._settings[columns]
        stacked = np.reshape(trends, (len(trends), len(columns))).T.astype(float)
        return gp.Pairs(rows, columns, points, settings, tilings, stacked)

    def _local(self, row: int, nearby: Nearby) -> gp.Sample:
        """Return the timings that the process is conditioned on for a problem.

        Each kernel's nearest timings count as nearer, so that rarely timed kernels are not lost.
        A problem with a single timing says nothing about which kernel is faster.
        """
        history = self.history
        local = nearby.take(np.isfinite(nearby.seconds) & (history.ran[nearby.rows] > 1))
        if len(local.rows) > _LOCAL_TIMINGS:
            distance = history.distances(row, self._hyper.problems)[local.rows]
            order = np.argsort(local.columns + distance / (2 * distance.max() + 1e-9))
            rank = np.arange(len(order)) - np.searchsorted(local.columns, local.columns)
            score = (distance[order] + 1e-3) * (rank + _FIRST_RANK)
            local = local.take(order[np.argpartition(score, _LOCAL_TIMINGS)[:_LOCAL_TIMINGS]])
        slowdown = np.log(local.seconds / history.least[local.rows])
        noise = (SLOW_NOISE * slowdown) ** 2
        return gp.Sample(self._pairs(local.rows, local.columns), slowdown, noise)

    def _from_others(
        self, row: int, nearby: Nearby, columns: np.ndarray, runs: np.ndarray
    ) -> Belief:
        """Return the belief about a problem before any of its own timings."""
        if not len(columns):
            return Belief(columns, np.zeros(0), np.zeros((0, 0)), runs, np.zeros(0, bool))
        asked = self._pairs(np.array([row]), columns)
        mean, covariance, surprise = gp.posterior(self._local(row, nearby), asked, self._hyper)
        if surprise > _SURPRISE_TO_FIT:
            self._next_fit = min(self._next_fit, _EARLIEST_GROWTH * self._fitted_at)
        # Far from all earlier problems, even a kernel that was always slow may be the best.
        behind = np.clip(mean - mean.min(), *_NOVEL_DEVIATIONS)
        covariance = covariance * max(surprise, 1) + np.diag((self._novelty(row) * behind) ** 2)
        return Belief(columns, mean, covariance, runs, np.zeros(len(columns), bool))

    def _novelty(self, row: int) -> float:
        """Return from 0 to 1 how far a problem is outside all at which kernels were compared."""
        history = self.history
        others = history.ran[: len(history.row_of)] > 1
        others[row] = False
        points, point = history.points[: len(others)][others], history.points[row]
        if self._prior:
            points = np.concatenate([points, self._prior.corners])
        if not len(points):
            return 0
        outside = np.maximum(points.min(axis=0) - point, point - points.max(axis=0)).clip(0)
        is_new_category = outside[len(point) - self._flags :].any()
        return 1 if is_new_category else min(float(np.linalg.norm(outside)) / _NOVEL_OCTAVES, 1)

    def _fit_if_due(self) -> None:
        """Fit the chance of running, the cost model and the hyperparameters, when it is time."""
        history = self.history
        if history.count < self._next_fit:
            return
        self._fitted_at, self._next_fit = history.count, 2 * history.count
        rng = np.random.default_rng([self._seed, history.count])
        rows = rng.permutation(np.unique(history.everything()[0]))
        inputs, ran = [], []
        for row in rows[:_RUN_SAMPLES]:
            columns, seconds = (x[:_MOST_KERNELS] for x in history.at(row))
            nearby = history.nearby(row)
            others = np.setdiff1d(nearby.columns, columns)  # They count as similar kernels.
            both = np.append(columns, rng.permutation(others))[:_MOST_KERNELS]
            inputs.append(self._evidence(row, nearby, both)[: len(columns)])
            ran.append(np.isfinite(seconds))
        self._run_weights = fit_run_weights(np.concatenate(inputs), np.concatenate(ran))

        rows = rows[history.ran[rows] > 1]
        if len(rows) < 2:
            return
        if self._tiles:
            self._tiles.fit(history, rows, rng)
        count = min(_LOCAL_SAMPLES, 1 + history.ran[rows].sum() // _LOCAL_TIMINGS)
        samples = [self._local(row, history.nearby(row, with_own=True)) for row in rows[:count]]
        self._hyper = gp.fit_hyperparameters(samples, self._hyper)
