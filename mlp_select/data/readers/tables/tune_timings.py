"""Reading the `timings.csv` of `tune` as training data, by the very rules that `tune` uses."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import UNNAMED, RawTable
from mlp_select.data.readers.tables.table import Table
from mlp_select.data.timings.csv_format import Columns, Record, columns_of, parse_records
from mlp_select.data.timings.table import benchmarks_of, doubts_about, table_of
from mlp_select.files.fields import Row
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.space.space import GEMM, Space


def _raw_tables(
    records: Sequence[Record], problem: Problem, space: Space, log: ReadLog
) -> list[RawTable]:
    """Return the timings of one problem type, and the library's own picks as a baseline."""
    timings = [record.timing(space) for record in records]
    sizes = np.array(list(dict.fromkeys(x.size for x in timings)), np.int64)
    kernels = list({x.kernel.key: x.kernel for x in timings if x.kernel}.values())
    table = table_of(timings, sizes, np.ones(len(sizes)), kernels, problem, space)
    measured = benchmarks_of(table)
    for kind, count, detail in doubts_about(table):
        log.add(kind, count=count, detail=detail)
    parts = [x for x in (measured, measured.failed) if x is not None and len(x.sizes)]
    raw_tables = [RawTable(problem, x.sizes, x.speed, x.solutions) for x in parts]
    if (baseline := table.benchmarks.baseline) is not None:
        # The timings above hold the stock kernel already, so the baseline must not name it again.
        known = baseline > 0
        speed = baseline[known, None].astype(np.float32)
        raw_tables.append(RawTable(problem, sizes[known], speed, (Kernel(UNNAMED),), "baseline"))
    return raw_tables


def raw_tables_of_records(
    records: Sequence[Record], columns: Columns, log: ReadLog
) -> tuple[Space, list[RawTable]]:
    """Return the space of a file's problems, and its tables for each problem type and device."""
    space = GEMM if columns.is_gemm else Space.of(columns.names, {x.values for x in records})
    by_problem = defaultdict(list)
    for record in records:
        by_problem[record.problem].append(record)
    return space, [raw for x, own in by_problem.items() for raw in _raw_tables(own, x, space, log)]


def is_tune_timings(table: Table) -> bool:
    """Return whether `tune` wrote this table."""
    return columns_of(table.header) is not None


def read_tune_timings(table: Table, log: ReadLog) -> list[RawTable]:
    """Read a table that `tune` wrote."""
    columns = columns_of(table.header)
    assert columns is not None
    cells = enumerate(table.rows(range(len(table.header))), start=1)
    rows = (
        Row(int(table.lines[i - 1]), list(x), i < len(table) or table.is_ended) for i, x in cells
    )
    records, cut_line = parse_records(rows, columns, table.number_format)
    log.add("cut_row", cut_line, count=bool(cut_line))
    return raw_tables_of_records(records, columns, log)[1]
