"""What the online model believes of one problem, and which timings that makes worth taking.

A timing is worth its expected improvement: the speed that it is expected to gain over the kernel
that would be picked without it, times the chance that it runs.
"""

from typing import NamedTuple

import numpy as np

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
