"""Combining the cells of several tables. A cell is the speed of one kernel at one size."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlp_select import limits
from mlp_select.data.identity import distinct_kernels
from mlp_select.problems.kernel import Kernel, without_indices
from mlp_select.problems.problem_type import is_same_revision

# A cell that holds no speed holds one of these. Tensile's own files use the first two.
CANNOT_RUN = -1.0
SKIPPED = 0.0  # The benchmark gave up on the kernel because it was slow.
UNTRIED = np.nan


class Cells(NamedTuple):
    """A table of speeds `[sizes, kernels]`, in which sizes and kernels may repeat."""

    sizes: np.ndarray
    speed: np.ndarray
    kernels: tuple[Kernel, ...]
    revision: str = ""  # The build in which the kernels' solution indices hold, if it is known.


class Combined(NamedTuple):
    """A table with distinct sizes and kernels, and what was found while it was made."""

    sizes: np.ndarray
    speed: np.ndarray
    kernels: tuple[Kernel, ...]
    repeats: int  # The number of cells that were timed more than once.
    conflicts: int  # The number of cells that had both a timing and a -1.
    revision: str  # The build whose solution indices were kept.
    builds: int  # The number of builds that the tables came from.


def check_extent(sizes: int, kernels: int) -> None:
    """Refuse a table that is past the limits, before its memory is taken."""
    limits.check(kernels, limits.KERNELS, "kernels")
    limits.check(sizes * kernels, limits.CELLS, "cells of sizes by kernels")


def _one_value_each(
    cells: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int, int]:
    """Return the distinct cells, their values, and the counts of repeats and of conflicts.

    A value is the median of the timings, or 0 if all were skips. A single -1 overrules them, since
    it can mean a wrong result.
    """
    order = np.lexsort((values, cells))
    cells, values = cells[order], values[order]
    unique, start, total = np.unique(cells, return_index=True, return_counts=True)
    timed = np.add.reduceat((values > 0).astype(np.int64), start)
    end = start + total - 1  # The timings sort after the -1s and the skips.
    median = values[end - timed // 2] / 2 + values[end - np.maximum(timed - 1, 0) // 2] / 2
    failed = values[start] == CANNOT_RUN
    combined = np.where(failed, CANNOT_RUN, np.where(timed > 0, median, SKIPPED))
    return unique, combined, int((timed > 1).sum()), int((failed & (timed > 0)).sum())


def _with_full_revisions(tables: Sequence[Cells]) -> list[Cells]:
    """Give the tables of one build the longest spelling of its revision, also in kernels' names."""
    longest_first = sorted({table.revision for table in tables}, key=lambda x: (-len(x), x))
    respelled = []
    for table in tables:
        full = next(x for x in longest_first if is_same_revision(x, table.revision))
        if full != table.revision:
            kernels = tuple(
                replace(x, name=x.name.replace(f"build {table.revision}", f"build {full}", 1))
                if x.is_known_by_index_only
                else x
                for x in table.kernels
            )
            table = table._replace(kernels=kernels, revision=full)
        respelled.append(table)
    return respelled


def _main_revision(tables: Sequence[Cells]) -> tuple[str, int]:
    """Return the build that has the most cells, and the number of builds."""
    cells: Counter[str] = Counter()
    for table in tables:
        if table.revision:
            cells[table.revision] += table.speed.size
    return max(sorted(cells), key=cells.__getitem__, default=""), len(cells)


def combine(tables: Sequence[Cells], known: Iterable[Kernel] = ()) -> Combined:
    """Return one row for each size and one column for each kernel, in order of appearance.

    If the tables are of several builds, only the largest build keeps its solution indices.
    `known` are kernels with parameters, which lend them to kernels of the same name.
    """
    tables = _with_full_revisions(tables)
    revision, builds = _main_revision(tables)
    lists = [
        x.kernels if x.revision in ("", revision) else without_indices(x.kernels, x.revision)
        for x in tables
    ]
    kernels, columns = distinct_kernels(lists, known)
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
    sizes = np.array(list(row_of), np.int64).reshape(-1, tables[0].sizes.shape[1])
    return Combined(sizes, speed, kernels, repeats, conflicts, revision, builds)
