"""The surrogate that guides the search: a model of speed that learns one timing at a time.

A timing is only stored. A prediction conditions a Gaussian process on the timings of the nearest
problems, so its cost hardly grows with their number. It covers a shortlist of the kernels, so its
cost hardly grows with theirs either. The hyperparameters, the cost model and the chance of running
are fitted again, to samples of bounded size, as the timings grow.

The teacher of `fit` is a second model over the same features, because neither can do the other's
job. A refit of the teacher takes seconds, and a new problem costs this model milliseconds. But at
unseen sizes the teacher picks better from the same timings: 0.976 of the best speed against 0.958,
from 500 timings on an H100 with an A100's as the prior.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from mlp_select.problems.kernel_list import KernelList
from mlp_select.problems.space import Space
from mlp_select.surrogate import gaussian_process as gp
from mlp_select.surrogate.belief import Belief, expected_gain, losses
from mlp_select.surrogate.blas import one_blas_thread
from mlp_select.surrogate.features import (
    TILE_FEATURES,
    TileModel,
    has_tiles,
    search_features,
)
from mlp_select.surrogate.history import (
    FIRST_RUN_WEIGHTS,
    History,
    Nearby,
    fit_run_weights,
    run_chance,
    run_evidence,
)
from mlp_select.surrogate.prior import Prior

# These trade quality against time, and were chosen on replays of five GPUs' GEMM tables.
_LOCAL_TIMINGS = 160  # The process is conditioned on this many timings of other problems.
_FIRST_RANK = 0.2  # The squared distance of a kernel's nearest timing is multiplied by this.
_LOCAL_SAMPLES = 3  # The hyperparameters are fitted to this many sets of nearby timings.
# They are fitted sooner if the errors nearby have this many times the expected variance.
_SURPRISE_TO_FIT = 2.5
_EARLIEST_GROWTH = 1.2  # Even then the timings must have grown by this factor.
_NOVEL_OCTAVES = 4  # So far outside all earlier problems, little of their ranking is believed.
_NOVEL_DEVIATIONS = (0.1, 0.5)  # The least and the most doubt that this adds to a loss.
_NOVEL_SETTINGS = 0.7  # The doubt that it adds to the effect of the settings.
_RUN_SAMPLES = 50  # The chance of running is fitted to the timings of this many problems.
# A belief covers between this many untried kernels.
_MOST_KERNELS = 200
_LEAST_KERNELS = 32
_LEAST_CHANCE = 0.02  # A kernel that is less likely to run is left out of a belief.
_OCTAVE_SLOWDOWN = 0.05  # In a shortlist, a timing counts as this much slower for each octave away.

# These were chosen on replays of the large spaces.
_FIRST_FIT = 8  # The first fit comes after this many timings. Without a prior, those are random.
_EARLY_GROWTH = 1.3  # The next comes once they have grown by this factor, and later by 2.
_MOST_OWN_TIMINGS = 300  # A belief rests on this many of the problem's own timings, the fastest.
_TIMINGS_PER_SHORTLIST = 2  # After this many timings of a problem, its kernels are chosen again.
_RENEWED_KERNELS = 100  # The shortlist then has this many.
_SCREENED = 2000  # The process screens this many random kernels for a shortlist.
_LEADERS = 3  # It also screens the likes of this many leading kernels.
_MOST_ALIKE = 300  # Each has at most this many.
_MOST_DIFFERENCES = 2  # They differ from it in at most this many settings.


def _least(columns: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` columns with the least scores, in order."""
    kept = np.argpartition(scores, count)[:count] if len(scores) > count else np.arange(len(scores))
    return columns[kept[np.argsort(scores[kept], kind="stable")]]


def _in_turns(rankings: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Return `count` distinct columns: the first of each ranking, then the second, and so on."""
    turns = np.concatenate([np.arange(len(x)) for x in rankings])
    in_turns = np.concatenate(rankings)[np.argsort(turns, kind="stable")]
    return in_turns[np.sort(np.unique(in_turns, return_index=True)[1])[:count]]


def digest_of(mask: np.ndarray) -> bytes:
    """Return a short value that stands for a mask of up to a million kernels."""
    return hashlib.sha256(np.packbits(mask).tobytes()).digest()


class OnlineModel:
    """A model of the `kernels` on problems of `space`, which learns from `history`.

    The predictions of `prior` are a trend of the process and an input to the chance of running, so
    the timings here decide how far it is believed.
    """

    def __init__(
        self,
        kernels: KernelList,
        space: Space,
        *,
        cu_count: int | None = None,
        prior: Prior | None = None,
        seed: int = 0,
    ) -> None:
        self.history = History(space)
        self._kernels, self._seed = kernels, seed
        self._settings = search_features(kernels)
        tiled = has_tiles(kernels, space)
        self._tiles = TileModel(kernels, space, cu_count) if tiled else None
        self._prior = prior
        self._prior_points = space.aligned_points(
            prior.table.sizes if prior else self.history.sizes[:0]
        )
        self._in_prior: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        # The more kernels there are, the more each has in common with its nearest neighbours.
        self._hyper = self._first_hyper = gp.first_hyperparameters(
            self.history.points.shape[1],
            self._settings.shape[1],
            tiled * TILE_FEATURES,
            own_share=min(_MOST_KERNELS / len(kernels), 1),
        )
        self._run_weights = FIRST_RUN_WEIGHTS
        self._fitted_at, self._next_fit = _FIRST_FIT, float(_FIRST_FIT)
        self._flags = sum(len(x.categories) for x in space.dimensions)  # A point ends with these.
        self._last: tuple[object, Belief] | None = None

    def belief(self, row: int, allowed: np.ndarray) -> Belief:
        """Return the belief about a problem, for the most promising kernels of the mask `allowed`.

        What other problems say is kept from one call to the next, as long as it still holds.
        """
        columns, seconds = self.history.at(row)
        order = np.argsort(seconds, kind="stable")
        telling = self.history.is_telling(columns, seconds)
        tried = columns[order[(allowed[columns] & telling)[order]]][:_MOST_OWN_TIMINGS]
        step = _TIMINGS_PER_SHORTLIST if len(columns) > _FIRST_FIT else 1
        renewed_at = len(columns) // step * step if len(allowed) > _MOST_KERNELS else 0
        is_due = self.history.count >= self._next_fit and self.history.count == len(columns)
        key = row, self.history.count - len(columns), renewed_at, digest_of(allowed)
        last = self._last[1] if self._last and self._last[0] == key else None
        if last is None or is_due or (len(tried) and tried[0] not in last.columns):
            untried = allowed.copy()
            untried[columns] = False
            last = self._new_belief(row, np.flatnonzero(untried), tried)
            self._last = key, last
        return last.given(columns, seconds, telling)

    @one_blas_thread()
    def _new_belief(self, row: int, untried: np.ndarray, tried: np.ndarray) -> Belief:
        """Return what other problems say of the best `untried` columns, and of the `tried` ones."""
        if len(untried) > _MOST_KERNELS and self.history.count < _FIRST_FIT and not self._prior:
            # A model that knows nothing would try the extremes, which are seldom good.
            drawn = self._rng(row).choice(untried, _MOST_KERNELS, replace=False)
            return Belief.of_nothing(np.append(drawn, tried))
        self._fit_if_due()
        nearby = self.history.nearby(row)
        untried = self._shortlist(row, nearby, untried, tried)
        runs = self._chance(row, nearby, untried)
        count = max((runs > _LEAST_CHANCE).sum(), _LEAST_KERNELS)
        likely = np.argsort(-runs, kind="stable")[:count]
        runs = np.append(runs[likely], np.ones(len(tried)))
        return self._from_others(row, nearby, np.append(untried[likely], tried), runs)

    def _rng(self, row: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, self.history.count, row])

    def _shortlist(
        self, row: int, nearby: Nearby, columns: np.ndarray, tried: np.ndarray
    ) -> np.ndarray:
        """Return at most `_MOST_KERNELS` of `columns`, taken in turns from several rankings."""
        if len(columns) <= _MOST_KERNELS:
            return columns
        history, rng = self.history, self._rng(row)
        ran = nearby.take(np.isfinite(nearby.seconds))
        record = np.full(len(self._settings), np.inf)
        slowdown = np.log(ran.seconds / history.least[ran.rows])
        np.minimum.at(record, ran.columns, slowdown + _OCTAVE_SLOWDOWN * np.sqrt(ran.distance))
        known = columns[np.isfinite(record[columns])]
        rankings = [_least(known, record[known], _MOST_KERNELS)]
        if self._prior:
            there = self._prior.slowdown(*self._neighbours_in_prior(row), columns)
            rankings.append(_least(columns, there + 1e-6 * rng.random(len(there)), _MOST_KERNELS))

        leaders = np.concatenate([tried, *rankings])[:_LEADERS]
        sample = rng.choice(columns, min(_SCREENED, len(columns)), replace=False)
        alike = [self._most_alike(x, columns, rng) for x in leaders if len(columns) > _SCREENED]
        pool = np.concatenate([sample, *alike, *rankings])
        if self._tiles and (cost := self._tiles.slowdown(history.sizes[row], sample)) is not None:
            rankings.append(_least(sample, cost, _MOST_KERNELS))
        gains = self._gains(row, pool, leaders[0] if len(leaders) else pool[0])
        rankings += [_least(pool, -gains, len(pool)), sample]
        return _in_turns(rankings, _RENEWED_KERNELS if len(tried) else _MOST_KERNELS)

    def _gains(self, row: int, columns: np.ndarray, leader: int) -> np.ndarray:
        """Return the expected improvement of each of `columns` on `leader`, given all timings."""
        known = self._local(row, self.history.nearby(row, with_own=True))
        asked = self._pairs(np.array([row]), np.append(leader, columns))
        return expected_gain(*gp.leads(known, asked, self._hyper_at(row), leader=0))[1:]

    def _most_alike(self, leader: int, columns: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return those of `columns` whose settings differ least from those of `leader`."""
        apart = self._kernels.differences(leader)[columns]
        near = np.flatnonzero(apart <= _MOST_DIFFERENCES)
        return _least(columns[near], apart[near] + rng.random(len(near)), _MOST_ALIKE)

    def _neighbours_in_prior(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        assert self._prior is not None
        if row not in self._in_prior:
            self._in_prior[row] = self._prior.neighbours(
                self._prior_points, self.history.points[row]
            )
        return self._in_prior[row]

    def _evidence(self, row: int, nearby: Nearby, columns: np.ndarray) -> np.ndarray:
        elsewhere = np.full(len(columns), 0.5)
        if self._prior:
            elsewhere = self._prior.chance(*self._neighbours_in_prior(row), columns)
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
            found = [self._neighbours_in_prior(row) for row in rows.tolist()]
            near, weights = map(np.array, zip(*found, strict=True))
            trends.append(self._prior.slowdown(near, weights, columns))
        points, settings = self.history.points[rows], self._settings[columns]
        slowdowns = np.reshape(trends, (len(trends), len(columns))).T.astype(float)
        return gp.Pairs(rows, columns, points, settings, tilings, 1 - np.exp(-slowdowns))

    def _local(self, row: int, nearby: Nearby) -> gp.Sample:
        """Return the timings that the process is conditioned on for a problem.

        Each kernel's nearest timings count as nearer, so that rarely timed kernels are not lost.
        A problem with a single timing says nothing about which kernel is faster.
        """
        history = self.history
        is_own = nearby.rows == row
        telling = np.isfinite(nearby.seconds)
        telling[is_own] = history.is_telling(nearby.columns[is_own], nearby.seconds[is_own])
        local = nearby.take(telling & (history.ran[nearby.rows] > 1))
        most = _LOCAL_TIMINGS + min(is_own.sum(), _MOST_OWN_TIMINGS)
        if len(local.rows) > most:
            distance = history.distances(row, self._hyper.problems)[local.rows]
            order = np.argsort(local.columns + distance / (2 * distance.max() + 1e-9))
            rank = np.arange(len(order)) - np.searchsorted(local.columns, local.columns)
            score = (distance[order] + 1e-3) * (rank + _FIRST_RANK)
            local = local.take(order[np.argpartition(score, most)[:most]])
        loss, noise = losses(local.seconds, history.least[local.rows])
        return gp.Sample(self._pairs(local.rows, local.columns), loss, noise)

    def _from_others(
        self, row: int, nearby: Nearby, columns: np.ndarray, runs: np.ndarray
    ) -> Belief:
        """Return the belief about a problem before any of its own timings."""
        if not len(columns):
            return Belief.of_nothing(columns)
        asked = self._pairs(np.array([row]), columns)
        mean, covariance, surprise = gp.posterior(
            self._local(row, nearby), asked, self._hyper_at(row)
        )
        if surprise > _SURPRISE_TO_FIT:
            self._next_fit = min(self._next_fit, _EARLIEST_GROWTH * self._fitted_at)
        # Far from all earlier problems, even a kernel that was always slow may be the best.
        behind = np.clip(mean - mean.min(), *_NOVEL_DEVIATIONS)
        covariance = covariance * max(surprise, 1) + np.diag((self._novelty(row) * behind) ** 2)
        return Belief(columns, mean, covariance, runs, np.zeros(len(columns), bool))

    def _hyper_at(self, row: int) -> gp.Hyperparameters:
        """Return the hyperparameters for a problem. Other settings may suit a novel one."""
        variances = self._hyper.variances.copy()
        variances[1, 2] += (_NOVEL_SETTINGS * self._novelty(row)) ** 2
        return self._hyper._replace(variances=variances)

    def _novelty(self, row: int) -> float:
        """Return from 0 to 1 how far a problem is outside all at which kernels were compared."""
        history = self.history
        others = history.ran[: len(history.row_of)] > 1
        others[row] = False
        points, point = history.points[: len(others)][others], history.points[row]
        if self._prior:
            points = np.concatenate([points, self._prior_points])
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
        growth = _EARLY_GROWTH if history.count < _MOST_OWN_TIMINGS else 2
        self._fitted_at, self._next_fit = history.count, growth * history.count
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
        if not len(rows):
            return
        if self._tiles and len(rows) > 1:
            self._tiles.fit(history, rows, rng)
        count = min(_LOCAL_SAMPLES, 1 + history.ran[rows].sum() // _LOCAL_TIMINGS)
        samples = [self._local(row, history.nearby(row, with_own=True)) for row in rows[:count]]
        self._hyper = gp.fit_hyperparameters(samples, self._hyper, self._first_hyper)
