"""The one way from single timings to `Benchmarks`, for `tune` and for `train` alike."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import CANNOT_RUN, UNTRIED, Benchmarks, check_extent, with_note
from mlp_select.data.long_table import with_failed_apart
from mlp_select.data.screening import faulty, impossible, screen_too_fast
from mlp_select.data.timings import RANKING_STAGES, SEARCH_STAGES, Timing
from mlp_select.errors import first_few
from mlp_select.problems.kernel import Kernel, KernelKey, match
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.space import GEMM, Space

# A kernel's bias is its time in a process of its own over its time among other kernels.
_LEAST_BIAS = 1.03  # A kernel whose bias is closer than this to the usual one gets the usual one.
_MOST_BIAS = 10  # A larger ratio is one wrong timing, and says nothing about other sizes.
# An unconfirmed kernel is credited with at most this share of its size's best confirmed speed,
# unless it leads by the factor below. The final check of `tune` then has the last word.
_UNCONFIRMED_SHARE = 0.99
_CLEAR_LEAD = 1.1

Cell = tuple[int, int]


class Table(NamedTuple):
    """The state of a search: what is known so far about each size and kernel."""

    benchmarks: Benchmarks  # It has every candidate size, and every kernel that is not faulty.
    confirmations: np.ndarray  # [rows, kernels]: how often a pair was timed in its own process.
    stock: np.ndarray  # [rows]: the column of the library's own pick, or -1.
    searched: np.ndarray  # [rows]: whether the search has been at the size.
    fatal: np.ndarray  # [rows]: whether the size brought the program down, and nothing ran it.
    # [rows, kernels]: the pairs whose time was impossible. `benchmarks` has them as -1, so that
    # the search neither favours them nor asks for them again.
    rejected: np.ndarray
    left_out: dict[Kernel, list[int]]  # The faulty kernels, and the rows where each was tried.


def _columns(timings: Sequence[Timing], kernels: Sequence[Kernel]) -> dict[KernelKey, int]:
    """Return the position in `kernels` for the key of each timed kernel that is among them."""
    column_of: dict[KernelKey, int] = {x.key: i for i, x in enumerate(kernels)}
    # A file from an earlier release has a kernel's name, but not its further settings.
    unknown = list({x.kernel for x in timings if x.kernel and x.kernel.key not in column_of})
    for kernel, column in zip(unknown, match(unknown, kernels) if unknown else (), strict=True):
        if column >= 0 and kernels[column].index == kernel.index:
            column_of[kernel.key] = column
    return column_of


def _bias(alone: dict[Cell, float], shared: dict[Cell, float], kernels: int) -> np.ndarray:
    """Return each kernel's bias, from the pairs that were timed in both ways."""
    ratios = defaultdict(list)
    for cell in alone.keys() & shared.keys():
        if 1 / _MOST_BIAS <= (ratio := alone[cell] / shared[cell]) <= _MOST_BIAS:
            ratios[cell[1]].append(ratio)
    own = {column: median(values) for column, values in ratios.items()}
    usual = median(own.values()) if own else 1.0
    bias = np.full(kernels, usual)
    for column, ratio in own.items():
        if max(ratio / usual, usual / ratio) > _LEAST_BIAS:
            bias[column] = ratio
    return bias


def _seconds(
    confirmed: dict[Cell, list[float]], others: dict[Cell, list[float]], shape: tuple[int, int]
) -> np.ndarray:
    """Return one time for each pair, or NaN.

    Timings of many kernels in one process can be biased, kernel by kernel. So a confirmed time
    replaces the others, and the difference corrects that kernel's times at other sizes too.
    """
    alone = {cell: median(times) for cell, times in confirmed.items()}
    shared = {cell: median(times) for cell, times in others.items()}
    bias = _bias(alone, shared, shape[1])
    seconds = np.full(shape, UNTRIED)
    for cell, time in shared.items():
        seconds[cell] = time * bias[cell[1]]
    for cell, time in alone.items():
        seconds[cell] = time
    return seconds


def table_of(
    timings: Sequence[Timing],
    sizes: np.ndarray,
    demand: np.ndarray,
    kernels: Sequence[Kernel],
    problem: Problem,
    space: Space = GEMM,
) -> Table:
    """Return what `timings` say about these sizes and kernels.

    A pair is -1 if it ever failed to run, and NaN if it was not measured.
    """
    check_extent(len(sizes), len(kernels))
    shape = (len(sizes), len(kernels))
    row_of = {tuple(size): row for row, size in enumerate(sizes.tolist())}
    column_of = _columns(timings, kernels)
    is_sound = np.ones(len(kernels), bool)
    is_sound[[column_of[key] for key in faulty(timings) if key in column_of]] = False

    stock, stock_seconds = np.full(len(sizes), -1), np.full(len(sizes), np.nan)
    searched, faults = np.zeros((2, len(sizes)), bool)
    tried, failed = np.zeros((2, *shape), bool)
    confirmed: dict[Cell, list[float]] = defaultdict(list)
    others: dict[Cell, list[float]] = defaultdict(list)
    for timing, is_impossible in zip(timings, impossible(timings, space).tolist(), strict=True):
        row = row_of.get(timing.size)
        column = column_of.get(timing.kernel.key, -1) if timing.kernel else -1
        if row is None or timing.stage not in RANKING_STAGES:
            continue
        time = None if is_impossible else timing.seconds
        searched[row] |= timing.stage in SEARCH_STAGES
        faults[row] |= timing.is_fault
        if timing.stage == "stock" and time:
            stock[row], stock_seconds[row] = column, time
        if column >= 0:
            tried[row, column] = True
            failed[row, column] |= timing.status != "ok"
            if time and is_sound[column]:
                (confirmed if timing.stage == "confirm" else others)[row, column].append(time)

    seconds, confirmations = _seconds(confirmed, others, shape), np.zeros(shape, np.int16)
    for cell, times in confirmed.items():
        confirmations[cell] = len(times)
    stock[~np.append(is_sound, False)[stock]] = -1
    stock_seconds[stock >= 0] = seconds[stock >= 0, stock[stock >= 0]]
    work = space.work(sizes)
    benchmarks = Benchmarks(
        sizes,
        np.where(failed, CANNOT_RUN, work[:, None] / seconds)[:, is_sound],
        tuple(x for x, sound in zip(kernels, is_sound, strict=True) if sound),
        problem=problem,
        calls=demand,
        baseline=None if np.isnan(stock_seconds).all() else work / stock_seconds,
        space=space,
    )
    speed = screen_too_fast(benchmarks).speed if benchmarks.speed.size else benchmarks.speed
    if (rejected := tried[:, is_sound] & np.isnan(speed)).any():
        benchmarks = replace(benchmarks, speed=np.where(rejected, CANNOT_RUN, speed))
    return Table(
        benchmarks,
        confirmations[:, is_sound],
        np.append(np.cumsum(is_sound) - 1, -1)[stock],
        searched,
        faults & (benchmarks.best <= 0),
        rejected,
        {x: np.flatnonzero(tried[:, i]).tolist() for i, x in enumerate(kernels) if not is_sound[i]},
    )


def cautious_speed(table: Table) -> np.ndarray:
    """Return the speeds, with an unconfirmed kernel behind a confirmed one unless clearly ahead."""
    speed, confirmed = table.benchmarks.speed, table.confirmations > 0
    best = np.where(confirmed, speed, 0).max(axis=1, keepdims=True, initial=0)
    stands = confirmed | (speed > _CLEAR_LEAD * best)
    return np.where(stands, speed, np.minimum(speed, _UNCONFIRMED_SHARE * best))


def benchmarks_of(table: Table) -> Benchmarks:
    """Return what a selector is fitted to: the searched sizes, and the kernels that were tried.

    An impossible time counts as not measured, and a faulty kernel as unable to run.
    """
    benchmarks = table.benchmarks
    of_faulty = np.full((len(benchmarks.sizes), len(table.left_out)), UNTRIED)
    for column, rows in enumerate(table.left_out.values()):
        of_faulty[rows, column] = CANNOT_RUN
    speed = np.hstack([np.where(table.rejected, UNTRIED, cautious_speed(table)), of_faulty])
    kernels = (*benchmarks.solutions, *table.left_out)

    # At a size that was not searched, the stock pick alone would pass for the winner.
    tried = ~np.isnan(speed) & table.searched[:, None]
    kept = np.flatnonzero(tried.any(axis=0))
    is_weighted = benchmarks.calls is not None and len(np.unique(benchmarks.calls)) > 1
    measured = replace(
        benchmarks,
        speed=speed[:, kept],
        solutions=tuple(kernels[column] for column in kept),
        calls=benchmarks.calls if is_weighted else None,
    ).take(tried.any(axis=1))
    for kind, count, detail in doubts_about(table):
        measured = with_note(measured, kind, count, detail)
    return with_failed_apart(measured)


def doubts_about(table: Table) -> list[tuple[str, int, str]]:
    """Return the kind, the count and the detail of a note on each sort of dropped timing."""
    columns = np.flatnonzero(table.rejected.any(axis=0))
    names = first_few(table.benchmarks.kernels[column] for column in columns)
    return [
        ("impossibly_fast", int(table.rejected.sum()), names),
        ("faulty_kernel", sum(map(len, table.left_out.values())), ""),
    ]
