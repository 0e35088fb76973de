"""A Gaussian process over pairs of problem and kernel.

Two pairs covary by how alike their problems are, times how alike their kernels are. Problems are
compared in three ways: any two, by distance, and the same one. Kernels are compared in four: any
two, by their settings, by how they tile their problems, and the same one. Each of the twelve
products has its own variance. A few predictions from elsewhere enter as a linear trend.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, cho_solve, cholesky, eigvalsh, solve_triangular
from scipy.linalg.lapack import dpotri
from scipy.optimize import minimize

# Standard deviations of the target before any timing, set by judgement. The rows are any kernel,
# similar settings, similar tiling and the same kernel. The columns are any problem, similar
# problems and the same problem.
_FIRST_DEVIATIONS = ((0.3, 0.1, 0.05), (0.2, 0.2, 0.03), (0.2, 0.1, 0.03), (0.15, 0.1, 0.03))
_FIRST_LENGTH = 5.0  # Octaves of a problem's dimension over which speeds stay correlated.
_LOG_SPREAD = 1.0  # How far the log of a hyperparameter is expected to move from its first value.
_LOG_LIMIT = 7.0  # How far it may move, which keeps the covariance well conditioned.
_TREND_DEVIATION = 0.4  # Of each trend's coefficient.
_TREND_MEAN = 0.7  # The expected sum of the coefficients: trends are believed, but not in full.
_JITTER = 2e-5  # A variance that outweighs the rounding of float32.
_ITERATIONS = 10  # Each fit starts from the last one, so it needs few steps of L-BFGS.


class Pairs(NamedTuple):
    """What the process sees of some pairs.

    Each array has a row for each pair. If all pairs share one problem, `rows` and `problems` may
    have a single row, which saves time.
    """

    rows: np.ndarray  # Numbers that tell the problems apart.
    columns: np.ndarray  # Numbers that tell the kernels apart.
    problems: np.ndarray  # [pairs, features]
    settings: np.ndarray  # [pairs, features]
    tilings: np.ndarray  # [pairs, features]; there may be no features.
    trends: np.ndarray  # [pairs, trends]: other models' predictions of the target.


class Sample(NamedTuple):
    """Pairs with their observed targets."""

    pairs: Pairs
    targets: np.ndarray
    noise: np.ndarray  # Each target's variance, beyond what the process learns.


class Hyperparameters(NamedTuple):
    """The variances of the twelve terms, and each feature's inverse squared length scale."""

    variances: np.ndarray  # [4, 3]
    problems: np.ndarray
    settings: np.ndarray
    tilings: np.ndarray


def first_hyperparameters(
    problems: int, settings: int, tilings: int, own_share: float = 1
) -> Hyperparameters:
    """Return the values to start from, for these numbers of features.

    `own_share` scales the variances of what a kernel shares with no other.
    """
    return Hyperparameters(
        np.square(_FIRST_DEVIATIONS) * np.array([[1], [1], [1], [own_share]]),
        np.full(problems, _FIRST_LENGTH**-2),
        np.full(settings, 1 / max(settings, 1)),
        np.full(tilings, 1 / max(tilings, 1)),
    )


def _matern(
    left: np.ndarray, right: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Matérn 3/2 similarities, and minus twice their slope in the squared distance."""
    scale = np.sqrt(weights, dtype=np.float32)
    left, right = ((x - right[0]).astype(np.float32) * scale for x in (left, right))
    distance = left @ (-2 * right.T)
    distance += np.square(right).sum(axis=1)
    distance += np.square(left).sum(axis=1, keepdims=True)
    distance = np.sqrt(np.abs(distance))
    decay = np.exp(-distance)
    return (1 + distance) * decay, decay


class _Terms(NamedTuple):
    """The covariance between two sets of pairs, with the parts that its gradient needs."""

    covariance: np.ndarray
    by_kernel: tuple[np.ndarray, ...]  # The similarities by settings, tiling and identity.
    by_problem: tuple[np.ndarray, ...]  # The similarities by distance and identity.
    factors: list[np.ndarray]  # What multiplies each of the four similarities of kernels.
    slopes: tuple[np.ndarray, ...]  # From `_matern`, for problems, settings and tilings.


def _terms(left: Pairs, right: Pairs, hyper: Hyperparameters) -> _Terms:
    near, near_slope = _matern(left.problems, right.problems, hyper.problems)
    alike, alike_slope = _matern(left.settings, right.settings, hyper.settings)
    tiled, tiled_slope = _matern(left.tilings, right.tilings, hyper.tilings)
    same_problem = (left.rows[:, None] == right.rows).astype(np.float32)
    same_kernel = (left.columns[:, None] == right.columns).astype(np.float32)
    factors = [a + b * near + c * same_problem for a, b, c in hyper.variances.tolist()]
    covariance = np.dot(_TREND_DEVIATION**2 * left.trends, right.trends.T)
    covariance += factors[0] + alike * factors[1] + tiled * factors[2] + same_kernel * factors[3]
    if left is right:
        covariance.flat[:: len(covariance) + 1] += _JITTER * (1 + hyper.variances.sum())
    slopes = near_slope, alike_slope, tiled_slope
    return _Terms(covariance, (alike, tiled, same_kernel), (near, same_problem), factors, slopes)


def _trend(pairs: Pairs) -> np.ndarray:
    return _TREND_MEAN * pairs.trends.sum(axis=1) / max(pairs.trends.shape[1], 1)


def _factor(covariance: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor of a covariance that rounding may have spoiled.

    With short length scales, float32 distances can make it indefinite. Its diagonal is then raised
    by twice the most negative eigenvalue, which is noise of about the size of the error.
    """
    try:
        return cholesky(covariance, lower=True, check_finite=False)
    except LinAlgError:
        values = eigvalsh(covariance, check_finite=False)
        noise = 2 * abs(values[0]) + _JITTER * abs(values[-1])
        return cholesky(covariance + noise * np.eye(len(values)), lower=True, check_finite=False)


def _whitened(
    sample: Sample, asked: Pairs, hyper: Hyperparameters
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sample's errors and its covariance with `asked`, over its Cholesky factor."""
    lower = _factor(_terms(sample.pairs, sample.pairs, hyper).covariance + np.diag(sample.noise))
    residual = sample.targets - _trend(sample.pairs)
    known = np.column_stack([residual, _terms(sample.pairs, asked, hyper).covariance])
    solved = solve_triangular(lower, known, lower=True, check_finite=False)
    return solved[:, 0], solved[:, 1:]


def posterior(
    sample: Sample, asked: Pairs, hyper: Hyperparameters
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the mean and the covariance of the pairs `asked`, given the sample.

    The third value is the sample's surprise: its squared errors over those that were expected.
    """
    mean, covariance = _trend(asked), _terms(asked, asked, hyper).covariance
    if not len(sample.targets):
        return mean, covariance, 1.0
    residual, cross = _whitened(sample, asked, hyper)
    return mean + residual @ cross, covariance - cross.T @ cross, float(np.mean(residual**2))


def leads(
    sample: Sample, asked: Pairs, hyper: Hyperparameters, leader: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of how far each pair `asked` lies below the one `leader`.

    Unlike in `posterior`, the time grows only in proportion to their number.
    """
    rival = Pairs(*(x[[leader]] if len(x) > 1 else x for x in asked))
    with_rival = _terms(rival, asked, hyper).covariance[0]
    trends = _TREND_DEVIATION**2 * np.square(asked.trends).sum(axis=1)
    variance = hyper.variances.sum() + trends + with_rival[leader] - 2 * with_rival
    mean = _trend(asked)
    if len(sample.targets):
        residual, cross = _whitened(sample, asked, hyper)
        mean = mean + residual @ cross
        variance -= np.square(cross - cross[:, [leader]]).sum(axis=0)
    return mean[leader] - mean, variance


def negative_log_likelihood(sample: Sample, hyper: Hyperparameters) -> tuple[float, np.ndarray]:
    """Return that of the sample, and its gradient in the logs of the hyperparameters.

    With the covariance K and a = K⁻¹y, the gradient is the textbook ½ tr((K⁻¹ - aaᵀ) dK).
    """
    pairs, terms = sample.pairs, _terms(sample.pairs, sample.pairs, hyper)
    lower = _factor(terms.covariance + np.diag(sample.noise))
    residual = sample.targets - _trend(pairs)
    solved = cho_solve((lower, True), residual, check_finite=False)
    value = residual @ solved / 2 + np.log(lower.diagonal()).sum()

    half = dpotri(lower, lower=True)[0]
    inverse = half + half.T - np.diag(half.diagonal())
    outer = ((inverse - np.outer(solved, solved)) / 2).astype(np.float32)
    weighted = [outer, *(outer * similarity for similarity in terms.by_kernel)]
    by_variance = [[x.sum(), *(np.vdot(x, y) for y in terms.by_problem)] for x in weighted]
    by_similarity = (
        sum(
            x * variance
            for x, variance in zip(weighted, hyper.variances[:, 1].tolist(), strict=True)
        ),
        outer * terms.factors[1],
        outer * terms.factors[2],
    )
    gradient = [np.ravel(by_variance)]
    features = pairs.problems, pairs.settings, pairs.tilings
    for points, change, slope in zip(features, by_similarity, terms.slopes, strict=True):
        centred, pull = points - points.mean(axis=0), change * slope
        gradient.append((centred * (pull @ centred)).sum(axis=0) - pull.sum(axis=0) @ centred**2)
    return value, np.concatenate(gradient) * flatten(hyper)


def flatten(hyper: Hyperparameters) -> np.ndarray:
    """Return all hyperparameters as one vector."""
    return np.concatenate([values.ravel() for values in hyper])


def unflatten(vector: np.ndarray, like: Hyperparameters) -> Hyperparameters:
    """Undo `flatten`."""
    parts = np.split(vector, np.cumsum([values.size for values in like[:-1]]))
    return Hyperparameters(*(x.reshape(y.shape) for x, y in zip(parts, like, strict=True)))


def fit_hyperparameters(
    samples: Sequence[Sample], start: Hyperparameters, expected: Hyperparameters
) -> Hyperparameters:
    """Return the most probable hyperparameters around those `expected`, searching from `start`.

    The samples are taken to be independent.
    """
    first = np.log(flatten(expected))

    def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
        hyper = unflatten(np.exp(logs), start)
        values, gradients = zip(*(negative_log_likelihood(x, hyper) for x in samples), strict=True)
        moved = (logs - first) / _LOG_SPREAD
        return sum(values) + moved @ moved / 2, sum(gradients) + moved / _LOG_SPREAD

    result = minimize(
        objective,
        np.log(flatten(start)),
        jac=True,
        method="L-BFGS-B",
        bounds=np.column_stack([first - _LOG_LIMIT, first + _LOG_LIMIT]),
        options={"maxiter": _ITERATIONS, "maxfun": 2 * _ITERATIONS},
    )
    return unflatten(np.exp(result.x), start)
