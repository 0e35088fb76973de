"""What the measurements say about each kernel on each problem, as numbers to learn from."""

from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import CANNOT_RUN, SKIPPED, Benchmarks, efficiency_of
from mlp_select.data.coverage import row_weights
from mlp_select.problems.constraints import may_run
from mlp_select.problems.space import Space

# A kernel that was skipped as slow gets this share of the slowest timed speed. It is a guess.
_SKIPPED_SPEED = 0.5


class Targets(NamedTuple):
    """A table of measurements. The arrays are `[rows, kernels]` unless a comment says otherwise."""

    space: Space
    sizes: np.ndarray  # [rows, dimensions]
    efficiency: np.ndarray  # It is 0 where the cell is not `known`.
    allowed: np.ndarray  # The kernel's rule and the constraints accept the size.
    known: np.ndarray  # The kernel was timed, or skipped as slow.
    failed: np.ndarray  # The kernel is allowed, but did not run.
    weights: np.ndarray  # [rows]: how much each problem counts. They sum to 1.
    best: np.ndarray  # [rows]: the speed that efficiency is relative to.

    @property
    def untried(self) -> np.ndarray:
        """The cells of which nothing is known."""
        return self.allowed & ~self.known & ~self.failed

    def take(self, rows: np.ndarray) -> "Targets":
        """Return the targets of some problems."""
        return Targets(self.space, *(values[rows] for values in self[1:]))

    def of_kernels(self, columns: np.ndarray) -> "Targets":
        """Return the targets of some kernels."""
        tables = (self.efficiency, self.allowed, self.known, self.failed)
        efficiency, allowed, known, failed = (table[:, columns] for table in tables)
        return self._replace(efficiency=efficiency, allowed=allowed, known=known, failed=failed)


def targets_for(benchmarks: Benchmarks, columns: np.ndarray) -> Targets:
    """Return the targets for the kernels in `columns`."""
    speed, sizes, space = benchmarks.speed[:, columns], benchmarks.sizes, benchmarks.space
    kernels = [benchmarks.solutions[i] for i in columns]
    allowed = may_run(benchmarks.constraints, space, kernels, sizes)
    efficiency = efficiency_of(speed, benchmarks.best[:, None])
    known = allowed  # With winners alone, all that can be learnt is that the others did not win.
    if benchmarks.kind == "timings":
        known = allowed & (speed >= SKIPPED)
        slowest = np.where(speed > 0, efficiency, 1).min(axis=1, keepdims=True)
        efficiency = np.where(speed == SKIPPED, _SKIPPED_SPEED * slowest, efficiency)
    failed = allowed & (speed == CANNOT_RUN)
    return Targets(
        space,
        sizes,
        efficiency * known,
        allowed,
        known & ~failed,
        failed,
        row_weights(benchmarks),
        benchmarks.best,
    )
