"""Which timings a `Tuner` asks for: one at a time as problems arrive, or a batch for a whole table.

Both go by the expected improvement of the online model's `Belief`. A cell is a row and a column of
the table.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.problems.constraints import possible, valid_table
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.kernel_list import ABSENT, KernelList
from mlp_select.surrogate.belief import Belief
from mlp_select.surrogate.history import Row

Cell = tuple[int, int]

# These were chosen on replays of five GPUs' tables.
_USUAL_TOLERANCE = 0.01
# A timing is asked for if it is expected to gain this much of the tolerance. Many kernels each have
# a chance to be better, so what is left in all is several times what the next one promises.
_GAIN_SHARE = 0.3
_MANY_KERNELS = 200  # With more than this, a still smaller gain must be enough.
# A model with few timings is sure of itself too soon: it may not have seen the best region at all.
# So the least gain starts far lower, and is reached at this many times the root of the kernels.
_TIMINGS_TO_TRUST = 3
_MOST_TO_TRUST = 250
_DISTRUST_POWER = 4
_SURE_TO_RUN = 0.995  # With this chance, a kernel may be picked without a timing.
# Unless a tolerance is stated, the least gain rises once the timings pass an allowance for each
# problem. The allowance is a tenth of the kernels within these bounds, and the first problems get
# an advance of so many allowances.
_ALLOWED_SHARE = 0.1
_LEAST_ALLOWED = 2
_MOST_ALLOWED = 40
_ADVANCE = 60
_DOUBLING = 5  # The least gain doubles for every so many allowances of excess.
_HIGHEST_LEAST_GAIN = 0.02
_MOST_TIMINGS = 300  # By default a problem gets no more than this, once a kernel has run.
_GAIN_TO_REOPEN = 0.1  # A problem that an earlier run has timed must promise this much.


class Policy:
    """Ask for a timing if its expected improvement is large enough, and bound the total."""

    def __init__(
        self,
        kernels: int,
        earlier: Mapping[Row, Sized],
        max_timings: int | None,
        tolerance: float | None,
    ) -> None:
        """Start for this number of kernels. `earlier` has the timings of earlier runs."""
        self._allowance = min(max(_ALLOWED_SHARE * kernels, _LEAST_ALLOWED), _MOST_ALLOWED)
        self._max_timings, self._tolerance = max_timings, tolerance
        share = _GAIN_SHARE * min(_MANY_KERNELS / kernels, 1) ** 0.5
        self._usual_gain = share * (_USUAL_TOLERANCE if tolerance is None else tolerance)
        self._timings_to_trust = min(_TIMINGS_TO_TRUST * kernels**0.5, _MOST_TO_TRUST)
        self._earlier, self._earlier_timings = set(earlier), sum(map(len, earlier.values()))
        self._problems: set[Row] = set()
        self._timings = 0

    def count_timing(self, size: Row) -> None:
        """Count a timing against the allowance, if its problem was asked about."""
        self._timings += size in self._problems

    def due(self, added: np.ndarray, tried: np.ndarray, ever_tried: np.ndarray) -> np.ndarray:
        """Return the `added` columns of which one must be timed, whatever the model expects.

        The model has grown sure of itself without them, so it is no judge until some are timed.
        `tried` are the columns that were tried on this problem, and `ever_tried` on any.
        """
        untried = np.setdiff1d(added, tried)
        done, unknown = len(added) - len(untried), np.setdiff1d(untried, ever_tried)
        if len(unknown) and done < _MOST_ALLOWED:
            return unknown
        return untried if done < self._allowance else untried[:0]

    def next_timings(
        self, size: Row, belief: Belief, tried: int, count: int, *, is_open: bool, is_due: bool
    ) -> list[int]:
        """Return the columns of up to `count` kernels that are worth timing together.

        `tried` is the number of kernels that were tried on the problem. `is_open` says that any
        earlier run's search of it was cut short, or lacked some of today's kernels. `is_due` says
        that the kernels of `belief` must be timed.
        """
        columns: list[int] = []
        room = count if self._max_timings is None else min(count, self._max_timings - tried)
        while len(columns) < room and not belief.tried.all():
            self._problems.add(size)
            if not is_due and not self._is_worth_more(size, belief, tried + len(columns), is_open):
                break
            columns.append(int(belief.columns[position := belief.most_promising]))
            if len(columns) < room:
                belief = belief.awaiting(position)
        return columns

    def _is_worth_more(self, size: Row, belief: Belief, tried: int, is_open: bool) -> bool:
        if self._tolerance == 0:
            return True
        gains = belief.improvements()
        if belief.fastest is None:
            # A problem at which something has failed is unusual, so its pick is always tried.
            will_run = belief.runs[belief.pick] >= _SURE_TO_RUN and not tried
            return not will_run or gains.sum() >= self._least_gain()
        least = _GAIN_TO_REOPEN if size in self._earlier and not is_open else self._least_gain()
        return gains.max() >= least and tried < (self._max_timings or _MOST_TIMINGS)

    def _least_gain(self) -> float:
        trust = min((self._earlier_timings + self._timings + 1) / self._timings_to_trust, 1)
        if self._tolerance is not None or trust < 1:
            return self._usual_gain * trust**_DISTRUST_POWER
        excess = self._timings / self._allowance - len(self._problems) - _ADVANCE
        doublings = min(max(excess, 0) / _DOUBLING, 20)
        return min(self._usual_gain * 2**doublings, _HIGHEST_LEAST_GAIN)


# These were chosen on replays of the A100, the H100 and the simulated tables.
_OFFERS = 2  # A size offers this many times the usual number of kernels, and the best are taken.
_SURE_OFFERS = 2  # A new size gets this many kernels even if it matters little.
_JITTER = 0.3  # The log of each gain gets this much noise, so that similar sizes try other kernels.
_REVISIT_WIDTH = 2  # One old size is looked at for every so many timings that old sizes may get.
_LEAST_OLD_SHARE = 0.1  # Old sizes may always compete for this much of a batch.
_LEAST_REVISITS = 10  # At least this many old sizes are looked at.
_NEIGHBOUR_SHARE = 0.3  # Up to this much of a batch is kept for the winners of neighbouring sizes.
_NEIGHBOURS = 4  # A size tries the winners of this many nearest ones.


class Batch(NamedTuple):
    """What a batch of timings should be like."""

    size: int  # It has at most this many cells.
    new: Sequence[int]  # These rows have no timing yet.
    each: int  # Each of them should get about this many cells.
    wanted: np.ndarray  # [rows, kernels]: the untried cells that may be asked for.
    called: int = 0  # This many rows at the front, or else all, try their neighbours' winners.


def neighbours_winners(
    table: Benchmarks, rows: np.ndarray, sources: np.ndarray, *, in_line: bool = False
) -> list[Cell]:
    """Return the cells at which `rows` would try the winners of their nearest rows in `sources`.

    The model can be sure that a kernel is slow, and be wrong just where it starts to win. With
    `in_line`, a neighbour counts only if it differs in one dimension, such as the token count.
    """
    sources = sources[table.best[sources] > 0]
    if not len(sources) or not len(rows):
        return []
    points = table.space.points(table.sizes)
    ranks = [*range(1, min(_NEIGHBOURS + 1, len(sources)) + 1)]  # A row may be its own nearest.
    nearest = sources[KDTree(points[sources]).query(points[rows], ranks, p=1)[1]].T
    differences = (table.sizes[nearest] != table.sizes[rows][None]).sum(axis=2)
    rank, position = np.nonzero((differences <= 1) | (not in_line))
    winners = table.winners[nearest[rank, position]]
    return list(dict.fromkeys(zip(rows[position].tolist(), winners.tolist(), strict=True)))


def _rows_to_revisit(
    table: Benchmarks, demand: np.ndarray, batch: Batch, room: int, rng: np.random.Generator
) -> list[int]:
    """Draw rows for `room` further timings, by how much they matter and how few they have."""
    is_old = (table.best > 0) & batch.wanted.any(axis=1)
    is_old[list(batch.new)] = False
    rows = np.flatnonzero(is_old)
    weights = demand[rows] / (table.speed[rows] > 0).sum(axis=1) ** 2
    drawn = rows[np.argsort(-np.log(weights) - rng.gumbel(size=len(rows)))]
    return drawn[: max(room // max(_REVISIT_WIDTH, batch.each // 2), _LEAST_REVISITS)].tolist()


def choose_batch(
    table: Benchmarks,
    batch: Batch,
    belief_at: Callable[[int, np.ndarray], Belief],
    rng: np.random.Generator,
) -> list[Cell]:
    """Return the cells that are most worth timing together, the sizes that matter most first.

    The first cell of a new row is the kernel that is expected to win. What the new rows leave of
    the batch goes to rows that have a timing, where the expected gain matters most. `belief_at`
    takes a row and a mask of its kernels.
    """
    calls = np.ones(len(table.sizes)) if table.calls is None else table.calls
    demand = np.maximum(calls / (calls.max() or 1), 1e-9)
    tries = (~np.isnan(table.speed)).sum(axis=0) + 1.0
    planned = np.zeros(len(table.solutions))

    def offers_of(row: int, least: int) -> dict[Cell, float]:
        """Return a row's best cells and their worth, each assuming that those before are timed."""
        belief, worth = belief_at(row, batch.wanted[row] | (table.speed[row] > 0)), math.inf
        # A kernel that this batch already tries at other sizes has less left to teach.
        freshness = (tries / (tries + planned))[belief.columns]
        offers: dict[Cell, float] = {}
        while len(offers) < max(least, _OFFERS * batch.each) and not belief.tried.all():
            position = belief.pick
            if belief.fastest is not None:
                gains = belief.improvements() * freshness + 1e-12
                gains *= rng.lognormal(0, _JITTER, len(gains))
                position = int(np.where(belief.tried, -1, gains).argmax())
                worth = min(worth, gains[position] * demand[row])
            offers[row, int(belief.columns[position])] = worth
            belief = belief.awaiting(position)
        planned[[column for _, column in offers][: batch.each]] += 1
        return offers

    new = [row for row in batch.new if batch.wanted[row].any()]
    offers = [offers_of(row, batch.size // len(new)) for row in new]
    sure = [list(own)[rank] for rank in range(_SURE_OFFERS) for own in offers if rank < len(own)]
    room = max(batch.size - batch.each * len(new), int(_LEAST_OLD_SHARE * batch.size), 1)
    old = _rows_to_revisit(table, demand, batch, room, rng)
    offers += [offers_of(row, math.ceil(room / len(old))) for row in old]
    worth_of = {cell: worth for own in offers for cell, worth in own.items()}
    ranked = sorted(worth_of, key=lambda cell: -worth_of[cell])
    timed = np.flatnonzero(table.best[: batch.called or None] > 0)
    # The winners of other neighbours are a poorer use of a short budget than the model's offers.
    winners = [x for x in neighbours_winners(table, timed, timed, in_line=True) if batch.wanted[x]]
    winners.sort(key=lambda cell: -demand[cell[0]])
    first = winners[: int(_NEIGHBOUR_SHARE * batch.size)]
    cells = dict.fromkeys([*sure, *first, *ranked, *winners])
    return sorted(itertools.islice(cells, batch.size), key=lambda cell: -demand[cell[0]])


MOST_IN_A_TABLE = 5000  # A batch is chosen among more kernels than this only after `worth_listing`.
_LISTED_AT_RANDOM = 1500
_LISTED_WINNERS = 30  # The likes of this many winners are listed, of the table and of the prior.
_LISTED_ALIKE = 40  # Each has this many, which differ from it in one setting.
_UNSERVED_SIZES = 20  # This many sizes at which no listed kernel is valid get kernels of their own.


def worth_listing(
    kernels: KernelList, known: Benchmarks, prior: Benchmarks | None, rng: np.random.Generator
) -> list[Kernel]:
    """Return a few thousand of `kernels`, among which the next batch for a table can be chosen.

    They are the likes of some winners, and others at random. Each round draws them anew.
    """
    constraints, space = known.constraints, known.space
    is_possible = possible(constraints, space, kernels)

    def some(mask: np.ndarray, count: int) -> list[int]:
        columns = np.flatnonzero(mask & is_possible)
        return rng.choice(columns, min(count, len(columns)), replace=False).tolist()

    listed = some(is_possible, _LISTED_AT_RANDOM)
    for table in (x for x in (known, prior) if x is not None and x.best.any()):
        winners = rng.permutation(np.unique(table.winners[table.best > 0]))[:_LISTED_WINNERS]
        for column in kernels.find([table.solutions[i] for i in winners]).tolist():
            if column != ABSENT:
                listed += [column, *some(kernels.differences(column) == 1, _LISTED_ALIKE)]
    valid = valid_table(constraints, space, [kernels[i] for i in listed], known.sizes)
    for size in rng.permutation(known.sizes[~valid.any(axis=1)])[:_UNSERVED_SIZES]:
        listed += some(valid_table(constraints, space, kernels, size[None])[0], _LISTED_ALIKE)
    return [kernels[i] for i in dict.fromkeys(listed)]
