"""The calls that the rows of a table stand for."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from mlp_select.data.discovery import PARQUET_ENDINGS, Frame
from mlp_select.data.notes import ReadLog
from mlp_select.data.readers import bench_log, wide_csv
from mlp_select.data.readers.csv_text import CsvFile, find_header, key
from mlp_select.data.readers.tables.from_csv import tables_by_row
from mlp_select.data.readers.tables.header import has_sizes
from mlp_select.data.readers.tables.reading import table_calls as rows_calls
from mlp_select.errors import within
from mlp_select.files.text import ending
from mlp_select.gemm.problem import Problem
from mlp_select.hipblaslt.call_log import Call


def _wide_csv_calls(csv_file: CsvFile, log: ReadLog) -> Iterator[Call]:
    """The sizes of Tensile's CSV, whose thousands of other columns are not looked at."""
    rows = csv_file.rows()
    header = next(rows)
    keys = [key(cell) for cell in header.cells]
    with within(f"line {header.line}"):
        columns = wide_csv.size_columns(keys)
    for row in rows:
        with within(f"line {row.line}"):
            if wide_csv.header_within(row) is not None:
                log.add("repeated_header", row.line)
            elif len(row.cells) < len(keys):
                log.add("cut_row", row.line)
            else:
                yield Call(Problem(), csv_file.numbers.size(row.cells, columns), line=row.line)


def _frame_calls(source: Path | Frame, log: ReadLog) -> Iterator[Call]:
    from mlp_select.data.readers.tables import arrow

    log.line_word = "row"
    table = arrow.parquet_or_frame(source)
    return iter(()) if table is None else rows_calls(table, log)


def table_calls(source: Path | Frame, log: ReadLog) -> Iterator[Call] | None:
    """Return a call for each row, or None if the file has no header with sizes."""
    if not isinstance(source, Path) or ending(source) in PARQUET_ENDINGS:
        return _frame_calls(source, log)
    csv_file = find_header(source, lambda keys: has_sizes(keys) or wide_csv.is_header(keys))
    if csv_file is None:
        return None
    if bench_log.is_bench_output(csv_file):
        return iter(bench_log.bench_calls(source, log))
    if wide_csv.is_header(csv_file.keys):
        return _wide_csv_calls(csv_file, log)
    return itertools.chain.from_iterable(rows_calls(x, log) for x in tables_by_row(csv_file, log))
