"""A prior: the timings or the winners of another GPU or build, lined up with the kernels here."""

import logging
import math

import numpy as np

from mlp_select.data.benchmarks import CANNOT_RUN, UNTRIED, Benchmarks, efficiency_of
from mlp_select.data.long_table import comparable
from mlp_select.errors import InputError, option, quote, within
from mlp_select.problems.kernel_list import KernelList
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


class Prior:
    """A prior, lined up with the kernels and the space here.

    What it says of a problem is a weighted mean over its nearest problems. Kernels are matched by
    name or settings, since an index means nothing in another build.

    Attributes:
        table: Its kernels that are also here, and the problems at which one of those ran. There may
            be none. The space is the one here, with any further categories of the prior.
        columns: For each kernel here, its column in `table`, or -1.
    """

    def __init__(self, prior: Benchmarks, kernels: KernelList, space: Space) -> None:
        prior = checked_prior(prior)
        with within("the prior"):
            space = space | prior.space
            sizes = space.recode(prior.sizes, prior.space)
        theirs = kernels.counterparts(prior.solutions, prior.device.revision)
        matched = theirs[theirs >= 0]
        self.columns = np.where(theirs >= 0, np.cumsum(theirs >= 0) - 1, -1)
        useful = (prior.speed[:, matched] > 0).any(axis=1)
        if not useful.any():
            log.warning(
                "the prior is not used: none of its timed kernels matches by name or settings"
            )
        speed, solutions = prior.speed[useful][:, matched], [prior.solutions[i] for i in matched]
        self.table = table = Benchmarks(
            sizes[useful], speed, tuple(solutions), kind=prior.kind, space=space
        )

        # These have a further column, for the kernels that it lacks.
        speed = np.pad(table.speed, ((0, 0), (0, 1)), constant_values=UNTRIED)
        self._ran, self._failed = speed > 0, speed == CANNOT_RUN
        efficiency = efficiency_of(speed, table.best[:, None])
        slowdown = -np.log(np.maximum(efficiency, np.exp(-_WORST_SLOWDOWN)))
        # A kernel that is new here is assumed to be good, so that it gets tried.
        is_new = np.isnan(speed).all(axis=0) & (prior.kind != "winners")
        assumed = np.where(is_new, 0, _PASSED_OVER)
        self._slowdown = np.where(self._ran, slowdown, assumed).astype(np.float32)
        self._lost = (speed == 0) | (prior.kind == "winners")

    def neighbours(self, points: np.ndarray, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of `table` that are nearest to a point, and their weights.

        `points` are the table's problems, in the same form as `point`.
        """
        distance = np.square(points - point).sum(axis=1)
        count = min(_NEIGHBOURS, len(distance))
        rows = np.argpartition(distance, count - 1)[:count]
        weights = (1 + distance[rows].astype(float) / _NEAR) ** -3
        return rows, weights / weights.sum()

    def slowdown(self, rows: np.ndarray, weights: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return that of each of the kernels here, given `neighbours` of one problem or of each."""
        cells = rows, self.columns[columns][:, None]
        weights = weights * np.where(self._ran[cells] | self._lost[cells], 1, _PASSED_OVER_WEIGHT)
        return (weights * self._slowdown[cells]).sum(axis=1) / weights.sum(axis=1)

    def chance(self, rows: np.ndarray, weights: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the chance that each of `columns` runs, which is a half where nothing is known."""
        cells = np.ix_(rows, self.columns[columns])
        ran, failed = (weights @ x[cells] for x in (self._ran, self._failed))
        return (ran + 1e-3) / (ran + failed + 2e-3)

    def is_borne_out(self, sizes: np.ndarray, winners: np.ndarray) -> bool:
        """Return whether it thinks well of the kernels that won at `sizes` here.

        A few problems cannot refute a prior, so with those it is given the benefit of the doubt.
        """
        table = self.table
        if not len(table.sizes) or len(sizes) < _LEAST_WINNERS:
            return bool(len(table.sizes))
        step, ratings = math.ceil(len(sizes) / _MOST_WINNERS), []
        own, points = map(table.space.aligned_points, (table.sizes, sizes[::step]))
        for point, winner in zip(points, winners[::step], strict=True):
            near, column = self.neighbours(own, point), np.array([winner])
            slowdown, chance = self.slowdown(*near, column), self.chance(*near, column)
            ratings.append(np.exp(-slowdown) * (chance > 0.25))
        return bool(np.mean(ratings) >= _LEAST_RATING)
