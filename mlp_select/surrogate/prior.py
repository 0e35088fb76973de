"""A prior: the timings or the winners of another GPU or build, lined up with the kernels here."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from mlp_select.data.benchmarks import CANNOT_RUN, UNTRIED, Benchmarks
from mlp_select.data.long_table import comparable
from mlp_select.errors import InputError, option, quote, within
from mlp_select.problems.kernel import Kernel, match, without_indices
from mlp_select.problems.space import Space

log = logging.getLogger(__name__)

# These were set by judgement. A slowdown is the log of a kernel's time over the best time.
_NEIGHBOURS = 16  # How many of the prior's problems speak for a problem here.
_NEAR = 0.1  # The squared distance, in octaves, at which one of them counts an eighth.
_WORST_SLOWDOWN = 2.0  # Beyond this, differences do not carry over to another GPU.
_PASSED_OVER = 0.3  # The slowdown assumed of a kernel that lost or was not tried.
_PASSED_OVER_WEIGHT = 0.03  # What that assumption counts, against 1 for a timing.
_LEAST_RATING = 0.6  # A prior must expect this efficiency of the kernels that win here.
# That is judged from between this many problems.
_LEAST_WINNERS = 10
_MOST_WINNERS = 200


def checked_prior(prior: object) -> Benchmarks:
    """Return the problems of `prior` that have a winner, or say why it cannot be a prior."""
    if not isinstance(prior, Benchmarks):
        raise InputError(
            f"{option('prior')} must be Benchmarks, as from read_benchmarks, found {quote(prior)}"
        )
    with within("the prior"):
        return comparable(prior)


def aligned(prior: Benchmarks, kernels: Sequence[Kernel], space: Space) -> Benchmarks:
    """Return the prior with a column for each of `kernels`, and its problems encoded for `space`.

    Kernels are matched by name or settings, since an index means nothing in another build. One
    that the prior lacks is unmeasured. Problems at which no matched kernel ran are left out, so
    the result may have no rows. Its space is `space`, with any further categories of the prior.
    """
    prior = checked_prior(prior)
    with within("the prior"):
        space = space | prior.space
        sizes = space.recode(prior.sizes, prior.space)
    theirs = without_indices(prior.solutions, prior.device.revision)
    columns = match(without_indices(kernels, "in use"), theirs, renamed=True)
    speed = np.where(columns >= 0, prior.speed[:, columns], np.float32(UNTRIED))
    useful = (speed > 0).any(axis=1)
    if not useful.any():
        log.warning("the prior is not used: none of its timed kernels matches by name or settings")
    return Benchmarks(sizes[useful], speed[useful], tuple(kernels), kind=prior.kind, space=space)


class PriorModel:
    """What an aligned prior says of a problem: a weighted mean over its nearest problems."""

    def __init__(self, prior: Benchmarks, space: Space) -> None:
        self._points = space.aligned_points(prior.sizes)
        self.corners = np.stack([self._points.min(axis=0), self._points.max(axis=0)])
        self._ran, self._failed = prior.speed > 0, prior.speed == CANNOT_RUN
        slowdown = -np.log(np.maximum(prior.efficiency, np.exp(-_WORST_SLOWDOWN)))
        # A kernel that is new here is assumed to be good, so that it gets tried.
        is_new = np.isnan(prior.speed).all(axis=0) & (prior.kind != "winners")
        assumed = np.where(is_new, 0, _PASSED_OVER)
        self._slowdown = np.where(self._ran, slowdown, assumed).astype(np.float32)
        self._lost = (prior.speed == 0) | (prior.kind == "winners")

    def neighbours(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the prior's nearest rows to a point, and their weights."""
        distance = np.square(self._points - point).sum(axis=1)
        count = min(_NEIGHBOURS, len(distance))
        rows = np.argpartition(distance, count - 1)[:count]
        weights = (1 + distance[rows].astype(float) / _NEAR) ** -3
        return rows, weights / weights.sum()

    def slowdown(self, rows: np.ndarray, weights: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return that of each of `columns`, given `neighbours` of one problem or of each."""
        cells = rows, columns[:, None]
        weights = weights * np.where(self._ran[cells] | self._lost[cells], 1, _PASSED_OVER_WEIGHT)
        return (weights * self._slowdown[cells]).sum(axis=1) / weights.sum(axis=1)

    def chance(self, rows: np.ndarray, weights: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the chance that each of `columns` runs, which is a half where nothing is known."""
        ran, failed = (weights @ x[np.ix_(rows, columns)] for x in (self._ran, self._failed))
        return (ran + 1e-3) / (ran + failed + 2e-3)


def is_borne_out(prior: Benchmarks, sizes: np.ndarray, winners: np.ndarray) -> bool:
    """Return whether an aligned prior thinks well of the columns that won at `sizes` here.

    A few problems cannot refute a prior, so with those it is given the benefit of the doubt.
    """
    if not len(prior.sizes) or len(sizes) < _LEAST_WINNERS:
        return bool(len(prior.sizes))
    model, ratings = PriorModel(prior, prior.space), []
    step = math.ceil(len(sizes) / _MOST_WINNERS)
    for point, winner in zip(
        prior.space.aligned_points(sizes[::step]), winners[::step], strict=True
    ):
        near, column = model.neighbours(point), np.array([winner])
        ratings.append(
            np.exp(-model.slowdown(*near, column)) * (model.chance(*near, column) > 0.25)
        )
    return bool(np.mean(ratings) >= _LEAST_RATING)
