"""Before and after: the same sizes timed without and with the tuning, in turns."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from mlp_select.data.timings.timing import Pair, Stage, Timing, kernel_key
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.sizes import Size
from mlp_select.tuning.campaign import Campaign

REPEATS = 3
_LEAST_NOISE = 0.01  # a smaller change is never called one
_STANDARD_ERRORS = 2


class Side(NamedTuple):
    """One size's timings on one side of the comparison."""

    kernel: Kernel | None
    repeats: tuple[float, ...]  # empty if any of them failed

    @property
    def seconds(self) -> float | None:
        return median(self.repeats) if self.repeats else None


class Compared(NamedTuple):
    size: Size
    calls: float  # 0 for an unseen size
    before: Side
    after: Side
    handed_back: Side | None = None  # what `after` was, before the size went back to stock

    @property
    def changed(self) -> bool:
        return kernel_key(self.before.kernel) != kernel_key(self.after.kernel)

    @property
    def speedup(self) -> float | None:
        before, after = self.before.seconds, self.after.seconds
        return before / after if before and after else None


def _side(timings: Sequence[Timing]) -> Side:
    kernel = next((x.kernel for x in timings if x.kernel is not None), None)
    seconds = tuple(x.seconds for x in timings if x.seconds)
    return Side(kernel, seconds if len(seconds) == len(timings) else ())


def compare(
    campaign: Campaign, before: Sequence[Pair], after: Sequence[Pair], calls: Sequence[float]
) -> list[Compared]:
    """The sides take turns to go first, so that a GPU that warms up favours neither."""
    turns: list[tuple[Stage, Sequence[Pair]]] = [("before", before), ("after", after)]
    taken: dict[tuple[Stage, Size], list[Timing]] = defaultdict(list)
    for _ in range(REPEATS):
        for stage, pairs in turns:
            alive = [x for x in pairs if all(y.seconds for y in taken[stage, x.size])]
            for timing in campaign.time(alive, stage):
                taken[stage, timing.size].append(timing)
        turns.reverse()
    return [
        Compared(size, count, _side(taken["before", size]), _side(taken["after", size]))
        for (size, _), count in zip(before, calls, strict=True)
    ]


def _spread(sides: Sequence[Side]) -> float:
    """The standard deviation of one timing's logarithm, typical of these sides."""
    spreads = [np.log(x.repeats).std(ddof=1) for x in sides if len(x.repeats) > 1]
    return float(np.median(spreads)) if spreads else 0.0


def noise(rows: Sequence[Compared]) -> float:
    """By how much two medians of one kernel may differ, as a share."""
    spread = _spread([side for row in rows for side in (row.before, row.after)])
    return max(_STANDARD_ERRORS * spread * (2 / REPEATS) ** 0.5, _LEAST_NOISE)


def slower(rows: Sequence[Compared], margin: float) -> list[Compared]:
    """The sizes that no longer run, or that another kernel made slower by more than `margin`."""
    return [
        row
        for row in rows
        if row.before.seconds
        and (row.speedup is None or (row.changed and row.speedup * (1 + margin) < 1))
    ]


def unseen_got_slower(rows: Sequence[Compared], margin: float) -> bool:
    """Whether the unseen sizes lose on the whole, or one of them no longer runs.

    Handing single sizes back would not mend that: they stand for all that were not timed. The
    mean is of the times, so that one size at half speed takes several gains to make up for.
    """
    changes = [row.speedup for row in slower(rows, -1) if not row.calls]
    speedups = [x for x in changes if x is not None]
    if len(speedups) < len(changes):
        return True
    return bool(speedups) and np.reciprocal(speedups).mean() > 1 + margin / len(speedups) ** 0.5
