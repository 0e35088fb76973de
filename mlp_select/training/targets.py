"""What the measurements say about each kernel at each size, as numbers to learn from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.cells import CANNOT_RUN, SKIPPED
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.predicates import can_run_table


class Targets(NamedTuple):
    """`[rows, kernels]` each, but for `sizes` and `weights`."""

    sizes: np.ndarray
    efficiency: np.ndarray  # 0 where it is not `known`
    allowed: np.ndarray  # by the kernel's rule
    known: np.ndarray  # timed, or skipped as slow
    failed: np.ndarray  # allowed, but marked as -1
    weights: np.ndarray  # they sum to 1

    @property
    def untried(self) -> np.ndarray:
        return self.allowed & ~self.known & ~self.failed

    def take(self, rows: np.ndarray) -> "Targets":
        return Targets(*(values[rows] for values in self))


def row_weights(benchmarks: Benchmarks) -> np.ndarray:
    """Half of the weight follows a workload's calls, so that other sizes are not given up."""
    even = np.full(len(benchmarks.sizes), 1 / len(benchmarks.sizes))
    if benchmarks.calls is None or not benchmarks.calls.any():
        return even
    return (even + benchmarks.calls / benchmarks.calls.sum()) / 2


def columns_of(benchmarks: Benchmarks, columns: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """The speeds in these columns, where -1 is a kernel that the data does not have."""
    speed = benchmarks.speed[rows][:, columns]
    speed[:, columns < 0] = np.nan
    return speed


def targets_for(benchmarks: Benchmarks, kernels: Sequence[Kernel], columns: np.ndarray) -> Targets:
    speed = columns_of(benchmarks, columns, slice(None))
    allowed = can_run_table([kernel.rule for kernel in kernels], benchmarks.sizes)
    efficiency = speed / benchmarks.best[:, None]
    if benchmarks.kind == "winners":  # the others did not win, which is all that can be learnt
        efficiency = np.nan_to_num(efficiency)
    else:  # a skipped kernel was slower than those that were timed
        slowest = np.where(efficiency > 0, efficiency, 1).min(axis=1, keepdims=True)
        efficiency = np.where(speed == SKIPPED, slowest / 2, efficiency)
    known = allowed & (efficiency >= 0)
    failed = allowed & (speed == CANNOT_RUN)
    efficiency = np.where(known, efficiency, np.float32(0))
    return Targets(benchmarks.sizes, efficiency, allowed, known, failed, row_weights(benchmarks))
