"""One problem type's candidates, its runner, and the timings so far."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, with_failed_apart
from mlp_select.data.timings.table import Table, cautious_speed, table_of
from mlp_select.data.timings.timing import Pair, Runner, Stage, Timing
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import Size
from mlp_select.tuning.timings_file import TimingsFile


def as_size(row: np.ndarray) -> Size:
    m, n, batch, k = row.tolist()
    return m, n, batch, k


@dataclass(frozen=True)
class Campaign:
    """All that changes during a run is in `file`, so a run can stop and go on at any point."""

    problem: Problem
    kernels: tuple[Kernel, ...]
    sizes: np.ndarray  # the candidates, distinct
    demand: np.ndarray  # how much each matters
    run: Runner
    file: TimingsFile
    called: int = 0  # this many sizes at the front are the workload's own, the heaviest first
    has_stock: bool = False  # whether the runner can be asked for a library's own pick
    shards: Mapping[str, str] = field(default_factory=dict)  # a library's, by kernel name

    @property
    def timings(self) -> Sequence[Timing]:
        return self.file.of(self.problem)

    def table(self) -> Table:
        problem = replace(self.problem, device=self.file.device or Device())
        return table_of(self.timings, self.sizes, self.demand, self.kernels, problem)

    def benchmarks(self) -> Benchmarks:
        """What a selector is fitted to: the sizes and kernels that were tried."""
        table = self.table()
        speed = cautious_speed(table)
        tried = ~np.isnan(speed)
        kept = np.flatnonzero(tried.any(axis=0))
        benchmarks = replace(
            table.benchmarks,
            speed=speed[:, kept],
            solutions=tuple(table.benchmarks.solutions[column] for column in kept),
            calls=self.demand if np.ptp(self.demand) else None,
        )
        # The stock pick alone would pass for its size's winner.
        return with_failed_apart(benchmarks.take(table.searched & tried.any(axis=1)))

    def time(self, pairs: Sequence[Pair], stage: Stage, deadline: float = math.inf) -> list[Timing]:
        """Time and record `pairs`, up to the first answer after `deadline`, a `time.monotonic`."""
        taken: list[Timing] = []
        if not pairs:
            return taken
        with closing(self.run(pairs, stage)) as timings:
            for timing in timings:
                self.file.append(self.problem, timing)
                taken.append(timing)
                if time.monotonic() > deadline:
                    break
        self.file.sync()
        return taken

    def time_stock(self, sizes: np.ndarray, deadline: float = math.inf) -> None:
        """Time the library's own pick at those of `sizes` where that is still to do."""
        done = {x.size for x in self.timings if x.stage == "stock"}
        if self.has_stock:
            self.time([Pair(x) for x in map(as_size, sizes) if x not in done], "stock", deadline)
