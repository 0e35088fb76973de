"""Reading the `timings.csv` of `tune` as training data, by the very rules that `tune` uses."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mlp_select.data.long_table import UNNAMED, LongTable
from mlp_select.data.notes import ReadLog
from mlp_select.data.timings import (
    Columns,
    Parsed,
    Record,
    columns_in,
    parse_file,
    parse_records,
    space_of,
    timings_columns,
)
from mlp_select.data.timings_table import benchmarks_of, doubts_about, table_of
from mlp_select.errors import within
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.space import GEMM, Dimension, Space

if TYPE_CHECKING:
    from mlp_select.data.formats.arrow_table import InputTable


def _long_tables(
    records: Sequence[Record], problem: Problem, space: Space, log: ReadLog
) -> list[LongTable]:
    """Return the timings of one problem type, and the library's own picks as a baseline."""
    timings = [record.timing(space) for record in records]
    sizes = np.array(list(dict.fromkeys(x.size for x in timings)), np.int64)
    kernels = list({x.kernel.key: x.kernel for x in timings if x.kernel}.values())
    table = table_of(timings, sizes, np.ones(len(sizes)), kernels, problem, space)
    measured = benchmarks_of(table)
    for kind, count, detail in doubts_about(table):
        log.add(kind, count=count, detail=detail)
    parts = [x for x in (measured, measured.failed) if x is not None and len(x.sizes)]
    tables = [LongTable.of(x, are_rivals=True) for x in parts]
    if (baseline := table.benchmarks.baseline) is not None:
        # The timings above hold the stock kernel already, so the baseline must not name it again.
        known = baseline > 0
        speed = baseline[known, None].astype(np.float32)
        tables.append(
            LongTable.dense(
                problem, sizes[known], [Kernel(UNNAMED)], speed, kind="baseline", space=space
            )
        )
    return tables


def _tables(parsed: Iterable[Parsed], log: ReadLog) -> list[LongTable]:
    """Return the tables for each set of dimensions, problem type and device."""
    groups = defaultdict(list)
    for columns, records, cut_line in parsed:
        log.add("cut_row", cut_line, count=bool(cut_line))
        for record in records:
            groups[columns.is_gemm, columns.names, record.problem].append(record)
    tables = []
    for (is_gemm, names, problem), records in groups.items():
        space = GEMM if is_gemm else space_of(names, records)
        tables += _long_tables(records, problem, space, log)
    return tables


def _named_space(columns: Columns | None, namings: Iterable[Sequence[str]]) -> Space | None:
    """Return a space for the first of `namings` that has the file's dimensions, in any order."""
    own = sorted(map(str.casefold, columns.names if columns else ()))
    fitting = (names for names in namings if names and sorted(map(str.casefold, names)) == own)
    return next((Space(tuple(map(Dimension, names))) for names in fitting), None)


def read_files(paths: Sequence[Path], log: ReadLog, dims: Sequence[str] = ()) -> list[LongTable]:
    """Read files of timings as one. `dims` are the dimensions that the user has named."""
    headers = list(map(columns_in, paths))
    namings = [*(x.names for x in headers if x and not x.is_gemm), dims]
    parsed = []
    for path, columns in zip(paths, headers, strict=True):
        with within(path):
            parsed.append(parse_file(path, _named_space(columns, namings)))
    return _tables(parsed, log)


def read_frame(table: "InputTable", log: ReadLog) -> list[LongTable]:
    """Read a file of timings that has been loaded as a DataFrame, or saved as Parquet."""
    columns = timings_columns(table.header)
    assert columns is not None
    return _tables([parse_records(table.rows(), columns, table.number_format)], log)
