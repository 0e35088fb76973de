"""The timings that the online model has been told, and the chance of running that they imply.

A kernel's limits are mostly bounds on single dimensions, or on their alignment. So the problems
that it runs tend to fill a box, and a few timings rule out a whole region. A logistic regression
weighs that evidence against the plain rate of success nearby, since not every limit is a box.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from mlp_select.problems.space import Space

Row = tuple[int, ...]  # An encoded problem.

_NEAREST_TIMINGS = 4000  # A prediction looks at no more, which bounds its cost.


class Nearby(NamedTuple):
    """Timings of other problems, ordered by kernel. Each array has a row for each timing."""

    rows: np.ndarray
    columns: np.ndarray
    seconds: np.ndarray  # Infinite where the kernel cannot run.
    distance: np.ndarray  # Squared, in octaves.

    def take(self, which: np.ndarray) -> "Nearby":
        return Nearby(*(values[which] for values in self))


def _with_room(array: np.ndarray, used: int) -> np.ndarray:
    """Return the array, doubled in length if all its rows are used."""
    return array if used < len(array) else np.concatenate([array, array])


class History:
    """Problems are numbered by `row` in the order of their arrival, and kernels by `column`."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self.row_of: dict[Row, int] = {}
        self.sizes = np.ones((1, len(space.names)), np.int64)
        self.points = space.aligned_points(self.sizes)
        self.least = np.zeros(1)  # The shortest time of each problem.
        self.ran = np.zeros(1, np.int64)  # How many kernels ran it.
        self._positions: list[dict[int, int]] = []  # Of each problem's timings, by column.
        self._pairs, self._seconds = np.zeros((1, 2), np.int64), np.zeros(1)
        self._tries = Counter[int]()  # On how many problems each kernel was tried.
        self.count = 0

    def row(self, size: Row) -> int:
        """Return a problem's number, and add the problem if it is new."""
        if size not in self.row_of:
            row = self.row_of[size] = len(self.row_of)
            arrays = self.sizes, self.points, self.least, self.ran
            self.sizes, self.points, self.least, self.ran = (_with_room(x, row) for x in arrays)
            self.sizes[row], self.least[row], self.ran[row] = size, math.inf, 0
            self.points[row] = self._space.aligned_points(self.sizes[[row]])[0]
            self._positions.append({})
        return self.row_of[size]

    def add(self, row: int, column: int, seconds: float) -> None:
        """Record a timing, in place of any earlier one of that pair."""
        position = self._positions[row].setdefault(column, self.count)
        if position == self.count:
            self._pairs = _with_room(self._pairs, self.count)
            self._seconds = _with_room(self._seconds, self.count)
            self._pairs[position], self._seconds[position] = (row, column), seconds
            self.count += 1
            self._tries[column] += 1
            self.least[row] = min(self.least[row], seconds)
            self.ran[row] += seconds < math.inf
        elif seconds != self._seconds[position]:
            self._seconds[position] = seconds
            times = self.at(row)[1]
            self.least[row], self.ran[row] = times.min(), np.isfinite(times).sum()

    def at(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns that were tried on a problem, and their seconds."""
        positions = list(self._positions[row].values())
        return self._pairs[positions, 1], self._seconds[positions]

    def is_telling(self, columns: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """Return whether each of these timings says something about speed.

        A failure does if the kernel was tried on no other problem. It then counts as a speed of 0,
        which steers the search away from its likes. Otherwise the problem may be the cause.
        """
        return np.isfinite(seconds) | np.array(
            [self._tries[x] == 1 for x in columns.tolist()], bool
        )

    def everything(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row, the column and the seconds of every timing."""
        rows, columns = self._pairs[: self.count].T
        return rows, columns, self._seconds[: self.count]

    def distances(self, row: int, weights: np.ndarray | None = None) -> np.ndarray:
        """Return the squared distance from one problem to each."""
        apart = np.square(self.points[: len(self.row_of)] - self.points[row])
        return apart.sum(axis=1) if weights is None else apart @ weights

    def nearby(self, row: int, *, with_own: bool = False) -> Nearby:
        """Return the timings that are nearest to a problem, by default without its own."""
        rows, columns, seconds = self.everything()
        distance = self.distances(row)[rows]
        kept = np.flatnonzero((rows != row) | with_own)
        if len(kept) > _NEAREST_TIMINGS:
            kept = kept[np.argpartition(distance[kept], _NEAREST_TIMINGS)[:_NEAREST_TIMINGS]]
        kept = kept[np.argsort(columns[kept], kind="stable")]
        return Nearby(rows[kept], columns[kept], seconds[kept], distance[kept])


_NEAR = 1.0  # The squared distance at which another problem's timing counts an eighth.
_GUESS = 0.002  # The weight of a guess, against 1 for a timing of the same problem.
_SUREST = 0.02  # No rate of success is taken to be nearer than this to 0 or 1.
_SHARPNESS = 4  # Kernels whose settings differ by 1 on average count e to the minus this.
_OUTSIDE_CHANCE = 0.98  # Outside a kernel's box a limit may be unseen, so the chance is capped.
_INSIDE = 3  # The column of `evidence` that says whether the problem is inside the box.

# There is a weight for each column of `evidence`. They were set by judgement, and timings soon
# overrule them.
FIRST_RUN_WEIGHTS = np.array([0.5, 0.5, 0.3, 1.5, -2.0, -0.3, -0.5, 0.0, 0.7])


def _log_odds(ran: np.ndarray, tried: np.ndarray, usual: np.ndarray | float) -> np.ndarray:
    return logit(np.clip((ran + _GUESS * usual) / (tried + _GUESS), _SUREST, 1 - _SUREST))


def _boxes(points: np.ndarray, slots: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the corners of the box around each slot's points. Equal slots must be adjacent."""
    low = np.full((count, points.shape[1]), np.inf, np.float32)
    high = -low
    if len(slots):
        starts = np.flatnonzero(np.diff(slots, prepend=-1))
        low[slots[starts]] = np.minimum.reduceat(points, starts)
        high[slots[starts]] = np.maximum.reduceat(points, starts)
    return low, high


def run_evidence(
    nearby: Nearby,
    points: np.ndarray,
    row: int,
    columns: np.ndarray,
    settings: np.ndarray,
    prior: np.ndarray,
) -> np.ndarray:
    """Return the regression's inputs `[columns, inputs]` for the problem `points[row]`.

    `settings` describes all kernels, and `prior` is the chance of each of `columns` on another GPU.
    """
    count, point = len(columns), points[row]
    slot_of = np.full(len(settings), -1)
    slot_of[columns] = np.arange(count)
    nearby = nearby.take(slot_of[nearby.columns] >= 0)
    slots, ran = slot_of[nearby.columns], np.isfinite(nearby.seconds)
    weight = (1 + nearby.distance / _NEAR) ** -3
    tried, succeeded = np.bincount(slots, weight, count), np.bincount(slots, weight * ran, count)
    usual = (ran.sum() + 1) / (len(ran) + 2)
    own = settings[columns] * np.float32(np.sqrt(_SHARPNESS / max(settings.shape[1], 1)))
    norms = np.square(own).sum(axis=1)
    alike = np.exp(2 * own @ own.T - norms - norms[:, None])
    np.fill_diagonal(alike, 0)

    # A failure within the box of successes shows that the limits are no box. One between the box
    # and this problem suggests that this problem is past a limit.
    low, high = _boxes(points[nearby.rows[ran]], slots[ran], count)
    has_run = np.isfinite(low[:, 0])
    outside = np.where(has_run, (np.maximum(low - point, point - high)).clip(0).sum(axis=1), 0)
    failed, where = slots[~ran], points[nearby.rows[~ran]]
    within = ((where >= low[failed]) & (where <= high[failed])).all(axis=1)
    low, high = np.minimum(low, point), np.maximum(high, point)
    on_the_way = ((where >= low[failed]) & (where <= high[failed])).all(axis=1) & ~within
    failures = np.bincount(failed, minlength=count)
    inputs = (
        np.ones(count),
        _log_odds(succeeded, tried, usual),
        _log_odds(alike @ succeeded, alike @ tried, usual),
        has_run & (outside == 0) & (np.bincount(failed, within, count) == 0),
        np.log1p(np.bincount(failed, on_the_way, count)),
        np.log1p(outside) * (failures > 0),
        np.log1p(failures) * ~has_run,
        np.log1p(np.bincount(slots, ran, count)) * (failures == 0),
        logit(np.clip(prior, _SUREST, 1 - _SUREST)),
    )
    return np.column_stack(inputs)


def run_chance(inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the chance of running, from `evidence` and the regression's weights."""
    return np.minimum(expit(inputs @ weights), np.where(inputs[:, _INSIDE], 1, _OUTSIDE_CHANCE))


def fit_run_weights(inputs: np.ndarray, ran: np.ndarray) -> np.ndarray:
    """Return the regression's most probable weights, around `FIRST_WEIGHTS`."""

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores, moved = inputs @ weights, weights - FIRST_RUN_WEIGHTS
        loss = np.logaddexp(0, scores).sum() - scores @ ran
        return loss + moved @ moved, (expit(scores) - ran) @ inputs + 2 * moved

    return minimize(objective, FIRST_RUN_WEIGHTS, jac=True, method="L-BFGS-B").x
