"""`Campaign`: the candidates of one problem type, the way to time them, and the timings so far."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.timings import Pair, Runner, Stage, Timing
from mlp_select.data.timings_table import Table, benchmarks_of, table_of
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.space import GEMM, Space
from mlp_select.tuning.backends.backend import Crashes
from mlp_select.tuning.timings_file import TimingsFile


def as_size(row: np.ndarray) -> tuple[int, ...]:
    """Return an encoded problem as a `Pair` holds it."""
    return tuple(row.tolist())


@dataclass(frozen=True)
class Campaign:
    """What is tuned for one problem type.

    All that changes during a run is in `file`, so a run can stop and resume at any point.
    """

    problem: Problem
    kernels: tuple[Kernel, ...]
    sizes: np.ndarray  # The distinct candidates, encoded for `space`.
    demand: np.ndarray  # How much each of them matters.
    run: Runner
    file: TimingsFile
    called: int = 0  # This many sizes at the front are the workload's own, the heaviest first.
    has_stock: bool = False  # Whether the runner can be asked for a library's own pick.
    # A group for each kernel's name, if a selector can pick only within one group.
    groups: Mapping[str, str] = field(default_factory=dict)
    space: Space = GEMM
    prior: Benchmarks | None = None  # The timings or winners of another GPU or build.
    crashes: Crashes = field(default_factory=Crashes)  # `run` adds those that are not its answers.

    @property
    def timings(self) -> Sequence[Timing]:
        """The timings so far, in the order in which they were taken."""
        return self.file.of(self.problem)

    def table(self) -> Table:
        """Return what is known so far about each size and kernel."""
        problem = replace(self.problem, device=self.file.device or Device())
        return table_of(self.timings, self.sizes, self.demand, self.kernels, problem, self.space)

    def benchmarks(self) -> Benchmarks:
        """Return what a selector is fitted to: the sizes and the kernels that were tried."""
        return benchmarks_of(self.table())

    def time(self, pairs: Sequence[Pair], stage: Stage, deadline: float = math.inf) -> list[Timing]:
        """Time and record `pairs`. Stop at the first answer after a monotonic `deadline`."""
        taken: list[Timing] = []
        if not pairs:
            return taken
        try:
            with closing(self.run(pairs, stage)) as timings:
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
            for crash in self.crashes.take():
                self.file.append(self.problem, crash)

    def time_stock(self, sizes: np.ndarray, deadline: float = math.inf) -> None:
        """Time the library's own pick at those of `sizes` where it has not been timed."""
        done = {x.size for x in self.timings if x.stage == "stock"}
        if self.has_stock:
            self.time([Pair(x) for x in map(as_size, sizes) if x not in done], "stock", deadline)
