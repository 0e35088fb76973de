"""The chance that a kernel can run a problem, from where it and similar kernels have run.

A kernel's limits are mostly bounds on single dimensions, or on their alignment. So the problems
that it runs tend to fill a box, and a few timings rule out a whole region. A logistic regression
weighs that evidence against the plain rate of success nearby, since not every limit is a box.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from mlp_select.surrogate.history import Nearby

_NEAR = 1.0  # The squared distance at which another problem's timing counts an eighth.
_GUESS = 0.002  # The weight of a guess, against 1 for a timing of the same problem.
_SUREST = 0.02  # No rate of success is taken to be nearer than this to 0 or 1.
_SHARPNESS = 4  # Kernels whose settings differ by 1 on average count e to the minus this.
_OUTSIDE_CHANCE = 0.98  # Outside a kernel's box a limit may be unseen, so the chance is capped.
_INSIDE = 3  # The column of `evidence` that says whether the problem is inside the box.

# There is a weight for each column of `evidence`. They were set by judgement, and timings soon
# overrule them.
FIRST_WEIGHTS = np.array([0.5, 0.5, 0.3, 1.5, -2.0, -0.3, -0.5, 0.0, 0.7])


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


def evidence(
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


def chance(inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the chance of running, from `evidence` and the regression's weights."""
    return np.minimum(expit(inputs @ weights), np.where(inputs[:, _INSIDE], 1, _OUTSIDE_CHANCE))


def fit_weights(inputs: np.ndarray, ran: np.ndarray) -> np.ndarray:
    """Return the regression's most probable weights, around `FIRST_WEIGHTS`."""

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores, moved = inputs @ weights, weights - FIRST_WEIGHTS
        loss = np.logaddexp(0, scores).sum() - scores @ ran
        return loss + moved @ moved, (expit(scores) - ran) @ inputs + 2 * moved

    return minimize(objective, FIRST_WEIGHTS, jac=True, method="L-BFGS-B").x
