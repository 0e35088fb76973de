"""`Campaign`, which is the tuning of one problem type, and the one loop that spends its budget.

Each stage of tuning is a function from what is known to the cells that it wants timed next.
`run_stage` calls it in rounds, takes the timings, and watches the budget.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from statistics import median_low
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import UNTRIED, Benchmarks
from mlp_select.data.timings import SEARCH_STAGES, Pair, Stage, Timing
from mlp_select.data.timings_table import Table, benchmarks_of, table_of
from mlp_select.problems.constraints import applicable, valid_table
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.tuning.backends.backend import Timer
from mlp_select.tuning.candidates import Calls, Candidates, Row, candidates_for
from mlp_select.tuning.policy import MOST_IN_A_TABLE, Cell, worth_listing
from mlp_select.tuning.timings_file import TimingsFile

# A time that is this many times longer or shorter than the workload's usual one is not believed.
_WIDEST = 1e5
_FIRST_PACE = 1.0  # Timings a second on each GPU, until a round has shown the pace.


def as_size(row: np.ndarray) -> tuple[int, ...]:
    """Return an encoded problem as a `Pair` holds it."""
    return tuple(row.tolist())


@dataclass(frozen=True)
class Campaign:
    """One problem type's calls, the means of timing them, and the timings so far.

    All that changes during a run is in `file`, so a run can stop and resume at any point.
    """

    calls: Calls
    timer: Timer
    file: TimingsFile
    prior: Benchmarks | None = None  # The timings or winners of another GPU or build.
    covered: Sequence[Row] = ()  # The check will time these sizes. The others keep their pick.
    vary: str | None = None  # The dimension that counts tokens, if the user has named it.
    seed: int = 0
    given: Candidates | None = None  # These replace the candidates that follow from the calls.
    until: int | None = None  # If it is set, only this many of the first timings count.

    @property
    def problem(self) -> Problem:
        return self.calls.problem

    @cached_property
    def candidates(self) -> Candidates:
        """The sizes to search. The covered ones come first, and count as the workload's own."""
        if self.given is not None:
            return self.given
        by_size = self.calls.by_size
        calls = Calls(self.problem, {**{size: by_size[size] for size in self.covered}, **by_size})
        space = self.file.space
        found = candidates_for(calls, self.vary, self.seed, known=self.searched, space=space)
        return found._replace(called=min(len(self.covered), found.called))

    @property
    def timings(self) -> Sequence[Timing]:
        """The timings so far, in the order in which they were taken."""
        return self.file.of(self.problem)[: self.until]

    @property
    def searched(self) -> set[Row]:
        """The sizes at which any kernel but the stock pick has been tried."""
        return {x.size for x in self.timings if x.stage in SEARCH_STAGES}

    def count(self, stage: Stage) -> int:
        """Return how many timings a stage has taken, in this run and in earlier ones."""
        return sum(x.stage == stage for x in self.timings)

    def with_measured_times(self) -> "Campaign":
        """Replace the calls' guessed times by the stock picks' times, or else by typical ones."""
        times = defaultdict(list)
        for x in self.timings:
            if x.seconds and x.stage == ("stock" if self.timer.has_stock else "search"):
                times[x.size].append(x.seconds)
        typical = {size: median_low(own) for size, own in times.items()}
        usual = median_low(typical.values() or [1])
        typical = {x: y for x, y in typical.items() if 1 / _WIDEST < y / usual < _WIDEST}
        return replace(self, calls=self.calls.with_seconds(typical))

    def table(self, *, to_search: bool = False) -> Table:
        """Return what is known so far about each size and kernel.

        Of very many kernels, it has those that were tried, and `to_search` some that may be next.
        """
        problem = replace(self.problem, device=self.file.device or Device())
        sizes, demand, space = self.candidates.sizes, self.candidates.demand, self.file.space
        kernels: Sequence[Kernel] = self.timer.kernels
        if len(kernels) > MOST_IN_A_TABLE and not self.timer.has_stock:
            kernels = list(self.timer.kernels.own(x.kernel for x in self.timings).values())
            if to_search:
                kernels = list({x.key: x for x in (*kernels, *self._untried())}.values())
        table = table_of(self.timings, sizes, demand, kernels, problem, space)
        if not (constraints := self.timer.constraints):
            return table
        # An earlier run may have timed a pair that is no longer valid.
        known = table.benchmarks
        speed = np.where(
            valid_table(constraints, space, known.solutions, sizes), known.speed, UNTRIED
        )
        return table._replace(benchmarks=replace(known, speed=speed, constraints=constraints))

    def _untried(self) -> list[Kernel]:
        rng, known = np.random.default_rng([self.seed, len(self.timings)]), self.table().benchmarks
        return worth_listing(self.timer.kernels, known, self.prior, rng)

    def benchmarks(self) -> Benchmarks:
        """Return what a selector is fitted to: the sizes and the kernels that were tried."""
        tried = benchmarks_of(self.table())
        return replace(
            tried, constraints=applicable(tried.constraints, tried.space, tried.solutions)
        )

    def time(self, pairs: Sequence[Pair], stage: Stage, deadline: float = math.inf) -> list[Timing]:
        """Time and record `pairs`. Stop at the first answer after a monotonic `deadline`."""
        taken: list[Timing] = []
        if not pairs:
            return taken
        try:
            with closing(self.timer.run(pairs, stage)) as timings:
                for timing in timings:
                    self._record_crashes()
                    self.file.append(self.problem, timing)
                    taken.append(timing)
                    if time.monotonic() > deadline:
                        break
        finally:
            self._record_crashes()
        self.file.sync()
        return taken

    def _record_crashes(self) -> None:
        if self.file.device is not None:  # A row must name the GPU, which the first answer tells.
            for crash in self.timer.crashes.take():
                self.file.append(self.problem, crash)

    def time_stock(self, sizes: np.ndarray, deadline: float = math.inf) -> None:
        """Time the library's own pick at those of `sizes` where it has not been timed."""
        done = {x.size for x in self.timings if x.stage == "stock"}
        if self.timer.has_stock:
            self.time([Pair(x) for x in map(as_size, sizes) if x not in done], "stock", deadline)


class Budget(NamedTuple):
    """What one call of `run_stage` may use."""

    deadline: float = math.inf  # This is a monotonic time.
    timings: float = math.inf
    rounds: float = math.inf
    sure_rounds: int = 0  # This many rounds are run in full, whatever the deadline.


class Round(NamedTuple):
    """What a stage knows when it chooses its next cells."""

    table: Table
    asked: np.ndarray  # [sizes, kernels]: how often the stage has asked for each cell so far.
    done: int  # The table has the timings of this many of its rounds. One more may be under way.
    used: int  # It has used this many timings, with those that are under way.
    affordable: float  # It can expect this many in all, at the pace so far.


Chooser = Callable[[Round], Sequence[Cell]]  # A stage ends when this returns no cell.


def _time_round(
    campaign: Campaign, stage: Stage, pairs: Sequence[Pair], table: Table, deadline: float
) -> int:
    """Time a round's pairs, less those that have become pointless. Return how many were timed.

    The library's own pick goes first at each size, since it may settle a pair or the whole size.
    """
    stocked = campaign.count("stock")
    campaign.time_stock(np.array(list(dict.fromkeys(x.size for x in pairs))), deadline)
    settled = {(x.size, x.kernel.key) for x in campaign.timings if x.kernel and x.stage == "stock"}
    table = campaign.table() if campaign.count("stock") > stocked else table
    sound = {kernel.key for kernel in table.benchmarks.solutions}
    fatal = set(map(as_size, table.benchmarks.sizes[table.fatal]))
    pairs = [x for x in pairs if x.kernel and x.kernel.key in sound and x.size not in fatal]
    if stage != "confirm":
        pairs = [x for x in pairs if x.kernel and (x.size, x.kernel.key) not in settled]
        return len(campaign.time(pairs, stage, deadline))
    taken = 0
    for _, own in groupby(pairs, lambda pair: pair.kernel):  # Each gets a process of its own.
        if time.monotonic() <= deadline:
            taken += len(campaign.time(list(own), stage, deadline))
    return taken


def run_stage(
    campaign: Campaign,
    stage: Stage,
    choose: Chooser,
    budget: Budget,
    *,
    workers: int = 1,
    on_round: Callable[[], None] = lambda: None,
) -> int:
    """Time what `choose` asks for until it is done or the budget is spent. Return the count.

    `workers` is the number of GPUs that share a round. With several, the next round is chosen
    while they work, so that they do not wait. A single one waits, and gets better choices.
    """
    asked: Counter[Pair] = Counter()
    done = used = 0
    pace = _FIRST_PACE * workers
    row_of = {as_size(size): row for row, size in enumerate(campaign.candidates.sizes)}

    def deadline() -> float:
        return math.inf if done < budget.sure_rounds else budget.deadline

    def next_round(table: Table, pending: int = 0) -> Round:
        column_of = {x: column for column, x in enumerate(table.benchmarks.solutions)}
        counts = np.zeros(table.benchmarks.speed.shape, np.uint8)
        for (size, kernel), count in asked.items():
            if kernel in column_of:
                counts[row_of[size], column_of[kernel]] = count
        in_time = used + pace * max(budget.deadline - time.monotonic(), 0)
        return Round(table, counts, done, used + pending, min(budget.timings, in_time))

    def pairs_for(state: Round) -> list[Pair]:
        known, room = state.table.benchmarks, budget.timings - state.used
        cells = choose(state) if room > 0 and known.solutions else []
        wanted = cells[: int(min(len(cells), room))]
        return [Pair(as_size(known.sizes[row]), known.solutions[column]) for row, column in wanted]

    upcoming: Future[list[Pair]] | None = None
    with ThreadPoolExecutor(1) as background:
        while done < budget.rounds and used < budget.timings and time.monotonic() <= deadline():
            started, table = time.monotonic(), campaign.table(to_search=stage == "search")
            pairs = (upcoming and upcoming.result()) or pairs_for(next_round(table))
            if not pairs:
                break
            asked.update(pairs)
            if workers > 1 and done + 1 < budget.rounds:
                upcoming = background.submit(pairs_for, next_round(table, len(pairs)))
            if taken := _time_round(campaign, stage, pairs, table, deadline()):
                pace = taken / max(time.monotonic() - started, 1e-9)
            done, used = done + 1, used + taken
            on_round()
    return used
