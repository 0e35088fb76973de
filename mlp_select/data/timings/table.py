"""From a run's timings to one speed for each pair."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.cells import CANNOT_RUN, UNTRIED, check_extent
from mlp_select.data.timings.timing import Timing, kernel_key
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import Size, flops

_LEAST_BIAS = 1.03  # a smaller difference between the two ways of timing is taken for noise
_UNCONFIRMED = 0.99  # of a size's best confirmed speed: the most that other kernels are credited,
_CLEAR_LEAD = 1.1  # unless they lead by this much. The final check then has the last word

Cell = tuple[int, int]


class Table(NamedTuple):
    benchmarks: Benchmarks  # with a row for every candidate, tried or not
    confirmations: np.ndarray  # [rows, kernels]: the timings in a process of the kernel's own
    stock: np.ndarray  # [rows]: the column of the library's own pick, or -1
    searched: np.ndarray  # [rows]: whether the search has been there
    fatal: np.ndarray  # [rows]: whether it brought the program down, and nothing ran it


def faulty(timings: Sequence[Timing]) -> dict[int | str | None, Timing]:
    """The kernels that hung, crashed or gave a wrong result at a size that another kernel ran."""
    ran = {x.size for x in timings if x.status == "ok"}
    return {kernel_key(x.kernel): x for x in timings if x.is_fault and x.kernel and x.size in ran}


def _bias(alone: dict[Cell, float], shared: dict[Cell, float], kernels: int) -> np.ndarray:
    """For each kernel, its time in a process of its own over its time among other kernels."""
    ratios = defaultdict(list)
    for cell in alone.keys() & shared.keys():
        ratios[cell[1]].append(alone[cell] / shared[cell])
    own = {column: median(values) for column, values in ratios.items()}
    usual = median(own.values()) if own else 1.0
    bias = np.full(kernels, usual)
    for column, ratio in own.items():
        if max(ratio / usual, usual / ratio) > _LEAST_BIAS:
            bias[column] = ratio
    return bias


def table_of(
    timings: Sequence[Timing],
    sizes: np.ndarray,
    demand: np.ndarray,
    kernels: Sequence[Kernel],
    problem: Problem,
) -> Table:
    """What `timings` say of these sizes and kernels, less the `faulty` kernels.

    Timings of many kernels in one process can be biased, kernel by kernel. So a confirmed time
    replaces the others, and the difference corrects that kernel's times at other sizes too.
    """
    left_out = faulty(timings)
    kernels = [kernel for kernel in kernels if kernel_key(kernel) not in left_out]
    check_extent(len(sizes), len(kernels))
    row_of: dict[Size, int] = {tuple(size): row for row, size in enumerate(sizes.tolist())}
    column_of = {kernel_key(kernel): column for column, kernel in enumerate(kernels)}
    seconds = np.full((len(sizes), len(kernels)), UNTRIED)
    confirmations = np.zeros(seconds.shape, np.int16)
    stock, stock_seconds = np.full(len(sizes), -1), np.full(len(sizes), np.nan)
    searched, faults = np.zeros((2, len(sizes)), bool)
    repeats: dict[bool, dict[Cell, list[float]]] = {x: defaultdict(list) for x in (True, False)}
    failed = np.zeros(seconds.shape, bool)
    for timing in timings:
        row, column = row_of.get(timing.size), column_of.get(kernel_key(timing.kernel), -1)
        if row is None or timing.stage not in ("stock", "search", "confirm"):
            continue
        searched[row] |= timing.stage == "search"
        faults[row] |= timing.is_fault
        if timing.stage == "stock" and timing.seconds:
            stock[row], stock_seconds[row] = column, timing.seconds
        if column >= 0 and timing.seconds:
            repeats[timing.stage == "confirm"][row, column].append(timing.seconds)
        elif column >= 0:
            failed[row, column] = True

    alone, shared = ({cell: median(x) for cell, x in repeats[y].items()} for y in (True, False))
    bias = _bias(alone, shared, len(kernels))
    for cell, time in shared.items():
        seconds[cell] = time * bias[cell[1]]
    for cell, time in alone.items():
        seconds[cell], confirmations[cell] = time, len(repeats[True][cell])
    stock_seconds[stock >= 0] = seconds[stock >= 0, stock[stock >= 0]]
    work = flops(sizes) / 1e9
    benchmarks = Benchmarks(
        sizes,
        np.where(failed, CANNOT_RUN, work[:, None] / seconds),
        tuple(kernels),
        problem=problem,
        calls=demand,
        baseline=None if np.isnan(stock_seconds).all() else work / stock_seconds,
    )
    return Table(benchmarks, confirmations, stock, searched, faults & (benchmarks.best <= 0))


def cautious_speed(table: Table) -> np.ndarray:
    """The speeds, but an unconfirmed kernel needs a clear lead to beat a confirmed one."""
    speed, confirmed = table.benchmarks.speed, table.confirmations > 0
    best = np.where(confirmed, speed, 0).max(axis=1, keepdims=True, initial=0)
    return np.where(
        confirmed | (speed > _CLEAR_LEAD * best), speed, np.minimum(speed, _UNCONFIRMED * best)
    )
