"""Choose a batch of pairs of size and kernel to time, by asking a `Tuner` about many sizes.

The functions here take a table of all candidate sizes, tried or not, whose `calls` say how much
each size matters. A cell is a row and a column of that table.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.gemm.predicates import can_run_table
from mlp_select.surrogate.blas import one_blas_thread
from mlp_select.tuning.tuner import Tuner

Cell = tuple[int, int]

# These were chosen on replays of the A100, the H100 and the simulated tables.
_LEAST_WIDTH = 3
_WIDTH_FACTOR = 0.55  # A new size gets this many kernels, times the root of their number.
_WITH_PRIOR = 0.75  # A prior narrows the field, so that this share of them is enough.
_OFFERS = 2  # A size offers this many times the usual number of kernels, and the best are taken.
_SURE_OFFERS = 2  # A new size gets this many kernels even if it matters little.
_JITTER = 0.3  # The log of each gain gets this much noise, so that similar sizes try other kernels.
_REVISIT_WIDTH = 2  # One old size is looked at for every so many timings that old sizes may get.
_LEAST_REVISITS = 10  # At least this many are looked at.
_NEIGHBOUR_SHARE = 0.3  # The most of a batch that tries winners at neighbouring sizes first.
_NEIGHBOUR_STEPS = 2  # A winner is tried at this many of the next sizes on each side.
_SLOW_FACTOR = 4  # A kernel that was skipped as slow counts as this many times the best time.


class _Offer(NamedTuple):
    value: float  # The expected gain, times how much the size matters.
    cell: Cell


def width(kernels: int, total: float, *, has_prior: bool = False) -> int:
    """Return how many kernels to time at a new size, if `total` timings are taken in all.

    Many sizes with few kernels each teach more than the reverse.

    >>> width(54, 5000), width(10_000, 5000), width(10_000, 100)
    (4, 35, 5)
    """
    usual = min(_WIDTH_FACTOR * kernels**0.5, total**0.5 / 2) * (_WITH_PRIOR if has_prior else 1)
    return min(kernels, max(int(usual), _LEAST_WIDTH))


def neighbours_winners(table: Benchmarks, rows: np.ndarray) -> list[Cell]:
    """Return the cells at which each of `rows` would try the winners of its neighbours among them.

    Neighbours differ in one dimension only, such as the token count.
    """
    rows, cells = rows[table.best[rows] > 0], []
    for dimension in np.flatnonzero([not x.categories for x in table.space.dimensions]):
        others = np.delete(table.sizes[rows], dimension, axis=1)
        order = np.lexsort((table.sizes[rows, dimension], *others.T))
        for step in range(1, _NEIGHBOUR_STEPS + 1):
            in_line = (others[order[step:]] == others[order[:-step]]).all(axis=1)
            lower, upper = rows[order[:-step][in_line]], rows[order[step:][in_line]]
            at, winners = np.append(lower, upper), table.winners[np.append(upper, lower)]
            cells += zip(at.tolist(), winners.tolist(), strict=True)
    return list(dict.fromkeys(cells))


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
        columns = np.array([self._column_of[x.key, x.identity] for x in table.solutions])
        self._follow(table, columns)
        allowed = np.ones(table.speed.shape, bool) if wanted is None else wanted.copy()
        if table.space.is_gemm:
            allowed &= can_run_table([x.rule for x in table.solutions], table.sizes)
        untried = allowed & np.isnan(table.speed)
        demand = np.ones(len(table.sizes)) if table.calls is None else table.calls
        demand = np.maximum(demand / max(demand.max(), 1e-300), 1e-9)
        tries = (~np.isnan(table.speed)).sum(axis=0) + 1.0
        planned = np.zeros(len(columns))
        own_column = np.zeros(len(self._column_of), np.int64)
        own_column[columns] = np.arange(len(columns))

        def offers(row: int, most: int) -> list[_Offer]:
            """Return a row's best cells in order, each assuming that those before are timed."""
            usable = untried[row] | (table.speed[row] > 0)
            belief = self._tuner.belief(self._sizes[row], columns[usable])
            found, value, where = [], np.inf, own_column[belief.columns]
            while len(found) < most and not belief.tried.all():
                if belief.fastest is None:
                    position = belief.pick
                else:
                    # A kernel that this batch already tries elsewhere has less left to teach.
                    gains = belief.improvements() * (tries / (tries + planned))[where] + 1e-12
                    gains *= rng.lognormal(0, _JITTER, len(gains))
                    position = int(np.where(belief.tried, -1, gains).argmax())
                    value = min(value, gains[position] * demand[row])
                found.append(_Offer(value, (row, int(where[position]))))
                planned[where[position]] += len(found) <= each
                belief = belief.awaiting(position)
            return found

        winners = [
            x for x in neighbours_winners(table, np.arange(own or len(demand))) if untried[x]
        ]
        winners.sort(key=lambda cell: -demand[cell[0]])
        new = [row for row in new if untried[row].any()]
        of_new = [offers(row, max(_OFFERS * each, count // len(new))) for row in new]
        first = [x.cell for found in of_new for x in found[:_SURE_OFFERS]]
        cells = dict.fromkeys([*winners[: int(_NEIGHBOUR_SHARE * count)], *first])

        is_old = (table.best > 0) & untried.any(axis=1)
        is_old[new] = False
        old = np.flatnonzero(is_old)
        urgency = demand[old] / (table.speed[old] > 0).sum(axis=1) ** 2
        room = max(count - each * len(new), count // 10, 1)
        old = old[np.argsort(-np.log(urgency) - rng.gumbel(size=len(old)))]
        old = old[: max(room // max(_REVISIT_WIDTH, each // 2), _LEAST_REVISITS)].tolist()
        of_old = [offers(row, max(_OFFERS * each, -(-room // len(old)))) for row in old]
        rest = sorted((x for found in (*of_new, *of_old) for x in found), key=lambda x: -x.value)
        cells |= dict.fromkeys([*(x.cell for x in rest), *winners])
        return sorted([*cells][:count], key=lambda cell: -demand[cell[0]])
