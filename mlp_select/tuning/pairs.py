"""Choose a batch of pairs of size and kernel to time, by asking a `Tuner` about many sizes.

The functions here take a table of all candidate sizes, tried or not, whose `calls` say how much
each size matters. A cell is a row and a column of that table.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.problems.predicates import can_run_table
from mlp_select.surrogate.blas import one_blas_thread
from mlp_select.surrogate.prior import is_borne_out
from mlp_select.tuning.tuner import Tuner

Cell = tuple[int, int]

# These were chosen on replays of the A100, the H100 and the simulated tables.
_LEAST_WIDTH = 3
_WIDTH_FACTOR = 0.55  # A new size gets this many kernels, times the root of their number.
_OFFERS = 2  # A size offers this many times the usual number of kernels, and the best are taken.
_SURE_OFFERS = 2  # A new size gets this many kernels even if it matters little.
_JITTER = 0.3  # The log of each gain gets this much noise, so that similar sizes try other kernels.
_REVISIT_WIDTH = 2  # One old size is looked at for every so many timings that old sizes may get.
_LEAST_OLD_SHARE = 0.1  # Old sizes may always compete for this much of a batch.
_LEAST_REVISITS = 10  # At least this many old sizes are looked at.
_NEIGHBOUR_SHARE = 0.3  # Up to this much of a batch is kept for winners at neighbouring sizes.
_NEIGHBOUR_STEPS = 2  # A winner is tried at this many of the next sizes on each side.
_SLOW_FACTOR = 4  # A kernel that was skipped as slow counts as this many times the best time.


class _Offer(NamedTuple):
    value: float  # The expected gain, times how much the size matters.
    cell: Cell


def width(kernels: int, total: float) -> int:
    """Return how many kernels to time at a new size, if `total` timings are taken in all.

    Many sizes with few kernels each teach more than the reverse.

    >>> width(54, 5000), width(10_000, 5000), width(10_000, 100)
    (4, 35, 5)
    """
    usual = min(_WIDTH_FACTOR * kernels**0.5, total**0.5 / 2)
    return min(kernels, max(int(usual), _LEAST_WIDTH))


def neighbours_winners(table: Benchmarks, rows: np.ndarray) -> list[Cell]:
    """Return the cells at which each of `rows` would try the winners of its neighbours among them.

    Neighbours differ in one dimension only, such as the token count.
    """
    rows = rows[table.best[rows] > 0]
    cells: list[Cell] = []
    for dimension in np.flatnonzero([not x.categories for x in table.space.dimensions]):
        others = np.delete(table.sizes[rows], dimension, axis=1)
        order = np.lexsort((table.sizes[rows, dimension], *others.T))
        for step in range(1, _NEIGHBOUR_STEPS + 1):
            in_line = (others[order[step:]] == others[order[:-step]]).all(axis=1)
            lower, upper = rows[order[:-step][in_line]], rows[order[step:][in_line]]
            at, winners = np.append(lower, upper), table.winners[np.append(upper, lower)]
            cells += zip(at.tolist(), winners.tolist(), strict=True)
    return list(dict.fromkeys(cells))


class _BatchOffers:
    """What the sizes of a table offer for one batch. `columns` are the tuner's, for the table's."""

    def __init__(
        self,
        tuner: Tuner,
        table: Benchmarks,
        columns: np.ndarray,
        untried: np.ndarray,
        each: int,
        rng: np.random.Generator,
    ) -> None:
        self._tuner, self._table, self._columns, self._untried = tuner, table, columns, untried
        self._each, self._rng = each, rng
        calls = np.ones(len(table.sizes)) if table.calls is None else table.calls
        self._demand = np.maximum(calls / (calls.max() or 1), 1e-9)
        self._tries = (~np.isnan(table.speed)).sum(axis=0) + 1.0
        self._planned = np.zeros(len(columns))
        self._table_column = np.zeros(len(tuner.kernels), np.int64)
        self._table_column[columns] = np.arange(len(columns))

    def by_demand(self, cells: Iterable[Cell]) -> list[Cell]:
        """Sort cells so that the sizes that matter most come first."""
        return sorted(cells, key=lambda cell: -self._demand[cell[0]])

    def rows_to_revisit(self, new: Sequence[int], room: int) -> list[int]:
        """Draw rows for `room` further timings, by how much they matter and how few they have."""
        is_old = (self._table.best > 0) & self._untried.any(axis=1)
        is_old[list(new)] = False
        rows = np.flatnonzero(is_old)
        weights = self._demand[rows] / (self._table.speed[rows] > 0).sum(axis=1) ** 2
        drawn = rows[np.argsort(-np.log(weights) - self._rng.gumbel(size=len(rows)))]
        return drawn[: max(room // max(_REVISIT_WIDTH, self._each // 2), _LEAST_REVISITS)].tolist()

    def offers(self, row: int, least: int) -> list[_Offer]:
        """Return a row's best cells in order, each assuming that those before it are timed."""
        usable = self._untried[row] | (self._table.speed[row] > 0)
        belief = self._tuner.belief(tuple(self._table.sizes[row].tolist()), self._columns[usable])
        columns, value = self._table_column[belief.columns], math.inf
        # A kernel that this batch already tries at other sizes has less left to teach.
        freshness = (self._tries / (self._tries + self._planned))[columns]
        found: list[_Offer] = []
        while len(found) < max(least, _OFFERS * self._each) and not belief.tried.all():
            position = belief.pick
            if belief.fastest is not None:
                gains = belief.improvements() * freshness + 1e-12
                gains *= self._rng.lognormal(0, _JITTER, len(gains))
                position = int(np.where(belief.tried, -1, gains).argmax())
                value = min(value, gains[position] * self._demand[row])
            found.append(_Offer(value, (row, int(columns[position]))))
            belief = belief.awaiting(position)
        self._planned[[offer.cell[1] for offer in found[: self._each]]] += 1
        return found


class Planner:
    """A `Tuner` that follows a table as it fills, and plans batches for it.

    From one call to the next the table must keep its sizes, but it may lose kernels.
    """

    def __init__(self, table: Benchmarks, prior: Benchmarks | None = None, seed: int = 0) -> None:
        self._tuner = Tuner(
            table.solutions, dims=table.space, prior=prior, device=table.device, seed=seed
        )
        distinct = dict.fromkeys((x.key, x.identity) for x in table.solutions)
        self._column_of = {key: column for column, key in enumerate(distinct)}
        self._sizes = list(map(tuple, table.sizes.tolist()))
        self._told: dict[Cell, float] = {}

    def _columns(self, table: Benchmarks) -> np.ndarray:
        """Return the tuner's column for each of the table's."""
        return np.array([self._column_of[x.key, x.identity] for x in table.solutions], np.int64)

    def refutes_prior(self, table: Benchmarks) -> bool:
        """Return whether there is a prior, and the table's winners show it to be of no use."""
        prior, found = self._tuner.prior, table.take(table.best > 0)
        if prior is None or not len(found.sizes):
            return False
        return not is_borne_out(prior, found.sizes, self._columns(table)[found.winners])

    def _follow(self, table: Benchmarks, columns: np.ndarray) -> None:
        """Tell the tuner the times that are new or have changed. `columns` are the tuner's."""
        rows, own = np.nonzero(~np.isnan(table.speed))
        speed = table.speed[rows, own].astype(float)
        speed = np.where(speed == 0, table.best[rows] / _SLOW_FACTOR, speed)
        seconds = np.full(len(rows), np.inf)
        np.divide(table.space.work(table.sizes[rows]), speed, out=seconds, where=speed > 0)
        cells = zip(rows.tolist(), columns[own].tolist(), strict=True)
        for (row, column), time in zip(cells, seconds.tolist(), strict=True):
            if self._told.get((row, column)) != time:
                self._told[row, column] = time
                self._tuner.revise(self._sizes[row], column, time)

    @one_blas_thread()
    def choose(
        self,
        table: Benchmarks,
        new: Sequence[int],
        count: int,
        each: int,
        rng: np.random.Generator,
        *,
        wanted: np.ndarray | None = None,
        own: int = 0,
    ) -> list[Cell]:
        """Return up to `count` untried cells that the kernels' rules and the mask `wanted` allow.

        The rows `new` get about `each` cells, of which the first is the kernel that is expected to
        win. The rest go to rows that have a timing, where the expected gain matters most. The
        first `own` rows, or else all, try the winners of their neighbours.
        """
        columns = self._columns(table)
        self._follow(table, columns)
        untried = np.isnan(table.speed) if wanted is None else np.isnan(table.speed) & wanted
        if table.space.is_gemm:
            untried &= can_run_table([x.rule for x in table.solutions], table.sizes)
        batch = _BatchOffers(self._tuner, table, columns, untried, each, rng)

        new = [row for row in new if untried[row].any()]
        offers = [batch.offers(row, count // len(new)) for row in new]
        sure = [x[rank].cell for rank in range(_SURE_OFFERS) for x in offers if rank < len(x)]
        rows = np.arange(own or len(table.sizes))
        winners = batch.by_demand(x for x in neighbours_winners(table, rows) if untried[x])
        room = max(count - each * len(new), int(_LEAST_OLD_SHARE * count), 1)
        old = batch.rows_to_revisit(new, room)
        offers += [batch.offers(row, math.ceil(room / len(old))) for row in old]
        ranked = sorted(itertools.chain(*offers), key=lambda offer: -offer.value)

        first = winners[: int(_NEIGHBOUR_SHARE * count)]
        cells = dict.fromkeys([*sure, *first, *(offer.cell for offer in ranked), *winners])
        return batch.by_demand(itertools.islice(cells, count))
