"""What the online model believes of one problem, and what a further timing would be worth.

The model predicts a kernel's loss: the share of the best speed so far that it gives up. Unlike a
time, the loss is bounded, so the kernels that are many times too slow do not decide the model.

A timing is worth its expected improvement: the speed that it is expected to gain over the kernel
that would be picked without it, times the chance that it runs.
"""

from typing import NamedTuple

import numpy as np

# These were chosen on replays of the GEMM tables and of the large spaces.
_SLOW_NOISE = 0.15  # The error in a kernel's loss, as a share of it.
_FAILURE_NOISE = 0.5  # The further error in the loss of 1 that stands for a failure.
# Errors are taken to be logistic, whose tails are heavier than a normal's. A scale of 0.55 standard
# deviations would keep the variance, and more allows for a model that is too sure.
_LOGISTIC_SCALE = 0.8
# If a problem's own timings are further off than expected, the variances grow, as in a Student's t
# distribution. What was expected counts as this many timings.
_TRUSTED_TIMINGS = 4
_UNKNOWN_LEVEL = 10.0  # The variance of what all losses of a problem have in common.


def losses(seconds: np.ndarray, least: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """Return the loss of each timing against the `least` time, and the variance of its error."""
    loss = 1 - least / seconds
    return loss, (_SLOW_NOISE * loss) ** 2 + _FAILURE_NOISE**2 * np.isinf(seconds)


def expected_gain(lead: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return the mean of a lead with this mean and variance, if one below 0 counts as 0."""
    scale = _LOGISTIC_SCALE * np.sqrt(np.maximum(variance, 1e-12))
    return scale * np.logaddexp(0, lead / scale)


class Belief(NamedTuple):
    """A normal distribution of some kernels' losses, up to a constant that they share."""

    columns: np.ndarray  # Which kernels these are.
    mean: np.ndarray
    covariance: np.ndarray
    runs: np.ndarray  # The chance that each can run the problem.
    tried: np.ndarray  # Whether each was timed on it.
    fastest: int | None = None  # The position of the fastest among those, if any ran.

    @classmethod
    def of_nothing(cls, columns: np.ndarray) -> "Belief":
        """Return a belief that all kernels are equal and unrelated, so they go in their order."""
        count = len(columns)
        return cls(
            columns, np.zeros(count), np.eye(count), np.full(count, 0.5), np.zeros(count, bool)
        )

    def given(self, columns: np.ndarray, seconds: np.ndarray, telling: np.ndarray) -> "Belief":
        """Return the belief after the problem's own timings, which are infinite for a failure.

        Only the timings of the mask `telling` say anything about the speed of other kernels.
        """
        position, timing = np.nonzero(self.columns[:, None] == columns)
        runs, tried = self.runs.copy(), self.tried.copy()
        runs[position], tried[position] = np.isfinite(seconds[timing]), True
        known = self._replace(runs=runs, tried=tried)
        position, seconds = position[telling[timing]], seconds[timing[telling[timing]]]
        ran = np.isfinite(seconds)
        loss, noise = losses(seconds, seconds.min() if ran.any() else 1)
        covariance = self.covariance + _UNKNOWN_LEVEL * ran.any()
        cross, errors = covariance[position], loss - self.mean[position]
        among = cross[:, position] + np.diag(noise)
        weights = np.linalg.inv(among) @ cross
        known = known._replace(mean=self.mean + errors @ weights)
        if not ran.any():
            return known
        squares = errors[ran] @ np.linalg.solve(among[ran][:, ran], errors[ran])
        surprise = (_TRUSTED_TIMINGS + squares) / (_TRUSTED_TIMINGS + ran.sum() - 1)
        covariance = (covariance - cross.T @ weights) * max(surprise, 1)
        return known._replace(covariance=covariance, fastest=int(position[loss.argmin()]))

    @property
    def pick(self) -> int:
        """The position of the fastest kernel that ran, or else of the one expected to do best."""
        if self.fastest is not None:
            return self.fastest
        # A failure is worse than any slow kernel, so its chance counts twice.
        worth = 2 * np.log(self.runs + 1e-12) - self.mean
        return int(np.where(self.tried, -np.inf, worth).argmax())

    @property
    def most_promising(self) -> int:
        """The position of the untried kernel that is most worth a timing."""
        if self.fastest is None:
            return self.pick
        return int(np.where(self.tried, -1, self.improvements()).argmax())

    def improvements(self) -> np.ndarray:
        """Return each kernel's expected improvement on the pick. It is 0 if tried."""
        pick, variances = self.pick, self.covariance.diagonal()
        apart = np.maximum(variances + variances[pick] - 2 * self.covariance[pick], 1e-12)
        gains = self.runs * expected_gain(self.mean[pick] - self.mean, apart)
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
