"""The calls in a workload file of any format."""

from collections.abc import Iterator
from pathlib import Path

from mlp_select.data.notes import ReadLog
from mlp_select.data.readers import long_csv, tunableop, wide_csv
from mlp_select.data.readers.call_log import COUNT_KEYS, Call, has_call, joined_lines, logged_calls
from mlp_select.data.readers.csv_text import CsvFile, find_header, fitted, header_cells, key
from mlp_select.data.readers.size_list import listed_calls
from mlp_select.errors import within
from mlp_select.gemm.problem import Problem


def _table_calls(csv_file: CsvFile, log: ReadLog) -> Iterator[Call]:
    """A CSV with m, n, k and perhaps batch and calls; or the sizes of a benchmark CSV."""
    rows = csv_file.rows()
    header = next(rows)
    keys = [key(cell) for cell in header_cells(header)]
    with within(f"line {header.line}"):
        columns = (
            wide_csv.size_columns(keys) if wide_csv.is_header(keys) else long_csv.size_columns(keys)
        )
        count_column = long_csv.column(keys, COUNT_KEYS)
    for row in rows:
        with within(f"line {row.line}"):
            if [key(cell) for cell in row.cells[: len(keys)]] == keys:
                log.add("repeated_header", row.line)
            elif (cells := fitted(row, len(keys))) is None:
                log.add("cut_row", row.line)
            else:
                count = 1 if count_column is None else csv_file.whole(cells[count_column])
                yield Call(Problem(), csv_file.size(cells, columns), count, line=row.line)


def read_calls(path: Path, log: ReadLog) -> Iterator[Call]:
    for _, line in joined_lines(path):
        if has_call(line):
            return logged_calls(path)
        if tunableop.LINE.search(line):
            rows = tunableop.read_tunableop(path, log).rows
            return (Call(x.problem, x.size, 1, x.arguments, x.line) for x in rows)
    csv_file = find_header(path, lambda keys: long_csv.has_sizes(keys) or wide_csv.is_header(keys))
    return _table_calls(csv_file, log) if csv_file else listed_calls(path)
