"""What the measurements say about each kernel at each size, as numbers to learn from."""

from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, efficiency_of
from mlp_select.data.cells import CANNOT_RUN, SKIPPED
from mlp_select.gemm.predicates import can_run_table

_SKIPPED_SPEED = 0.5  # of the slowest that was timed. A guess: all that is known is "slower"


class Targets(NamedTuple):
    """`[rows, kernels]` each, but for `sizes`, `weights` and `best`."""

    sizes: np.ndarray
    efficiency: np.ndarray  # 0 where it is not `known`
    allowed: np.ndarray  # by the kernel's rule
    known: np.ndarray  # timed, or skipped as slow
    failed: np.ndarray  # allowed, but marked as -1
    weights: np.ndarray  # they sum to 1
    best: np.ndarray  # the speed that efficiency is relative to

    @property
    def untried(self) -> np.ndarray:
        return self.allowed & ~self.known & ~self.failed

    def take(self, rows: np.ndarray) -> "Targets":
        return Targets(*(values[rows] for values in self))

    def of_kernels(self, columns: np.ndarray) -> "Targets":
        tables = (self.efficiency, self.allowed, self.known, self.failed)
        efficiency, allowed, known, failed = (table[:, columns] for table in tables)
        return self._replace(efficiency=efficiency, allowed=allowed, known=known, failed=failed)


def row_weights(benchmarks: Benchmarks) -> np.ndarray:
    """Half of the weight follows a workload's calls, so that other sizes are not given up."""
    even = np.full(len(benchmarks.sizes), 1 / len(benchmarks.sizes))
    if benchmarks.calls is None or not benchmarks.calls.any():
        return even
    return (even + benchmarks.calls / benchmarks.calls.sum()) / 2


def targets_for(benchmarks: Benchmarks, columns: np.ndarray) -> Targets:
    speed = benchmarks.speed[:, columns]
    allowed = can_run_table([benchmarks.solutions[i].rule for i in columns], benchmarks.sizes)
    efficiency = efficiency_of(speed, benchmarks.best[:, None])
    known = allowed  # with winners alone, the others did not win, and that is all there is to learn
    if benchmarks.kind == "timings":
        known = allowed & (speed >= SKIPPED)
        slowest = np.where(speed > 0, efficiency, 1).min(axis=1, keepdims=True)
        efficiency = np.where(speed == SKIPPED, _SKIPPED_SPEED * slowest, efficiency)
    failed = allowed & (speed == CANNOT_RUN)
    weights = row_weights(benchmarks)
    return Targets(
        benchmarks.sizes,
        efficiency * known,
        allowed,
        known & ~failed,
        failed,
        weights,
        benchmarks.best,
    )
