"""Several tables' cells as one, and what repeated timings give."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mlp_select import limits
from mlp_select.data.identity import distinct_kernels
from mlp_select.gemm.kernels import Kernel

CANNOT_RUN, SKIPPED, UNTRIED = -1.0, 0.0, np.nan


class Cells(NamedTuple):
    """Speeds `[sizes, kernels]`. Sizes and kernels may repeat."""

    sizes: np.ndarray
    speed: np.ndarray
    kernels: tuple[Kernel, ...]


class Combined(NamedTuple):
    sizes: np.ndarray
    speed: np.ndarray
    kernels: tuple[Kernel, ...]
    repeats: int  # cells that were timed more than once
    conflicts: int  # cells with both a timing and a -1


def check_extent(sizes: int, kernels: int) -> None:
    limits.check(kernels, limits.KERNELS, "kernels")
    limits.check(sizes * kernels, limits.CELLS, "cells of sizes by kernels")


def _one_value_each(
    cells: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int, int]:
    """The distinct cells and their values, and how many had repeats and had conflicts.

    A value is the median of the timings, or 0 if all were skips. A single -1 overrules them, since
    it can mean a wrong result.
    """
    order = np.lexsort((values, cells))
    cells, values = cells[order], values[order]
    unique, start, total = np.unique(cells, return_index=True, return_counts=True)
    timed = np.add.reduceat((values > 0).astype(np.int64), start)
    end = start + total - 1  # the timings sort last
    median = values[end - timed // 2] / 2 + values[end - np.maximum(timed - 1, 0) // 2] / 2
    failed = values[start] == CANNOT_RUN
    combined = np.where(failed, CANNOT_RUN, np.where(timed > 0, median, SKIPPED))
    return unique, combined, int((timed > 1).sum()), int((failed & (timed > 0)).sum())


def combine(tables: Sequence[Cells], known: Iterable[Kernel] = ()) -> Combined:
    """One row for each size and one column for each kernel, in the order of first appearance.

    `known` are kernels with parameters, which lend them to kernels of the same name.
    """
    kernels, columns = distinct_kernels([table.kernels for table in tables], known)
    row_of: dict[tuple[int, ...], int] = {}
    rows = [
        np.array([row_of.setdefault(tuple(x), len(row_of)) for x in table.sizes.tolist()], np.int64)
        for table in tables
    ]
    check_extent(len(row_of), len(kernels))
    speed = np.full((len(row_of), len(kernels)), UNTRIED, np.float32)
    uses = np.bincount(np.concatenate(rows))
    cells, values = [], []
    for table, own_rows, own_columns in zip(tables, rows, columns, strict=True):
        alone = (uses[own_rows] == 1) & (len(np.unique(own_columns)) == len(own_columns))
        speed[np.ix_(own_rows[alone], own_columns)] = (
            table.speed if alone.all() else table.speed[alone]
        )
        shared = table.speed[~alone]
        i, j = np.nonzero(~np.isnan(shared))
        cells.append(own_rows[~alone][i] * len(kernels) + own_columns[j])
        values.append(shared[i, j])
    repeats = conflicts = 0
    if sum(map(len, cells)):
        unique, combined, repeats, conflicts = _one_value_each(
            np.concatenate(cells), np.concatenate(values)
        )
        speed.flat[unique] = combined
    sizes = np.array(list(row_of), np.int64).reshape(-1, 4)
    return Combined(sizes, speed, kernels, repeats, conflicts)
