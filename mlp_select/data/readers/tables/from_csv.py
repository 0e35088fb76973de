"""A CSV to a `Table` for each header in it."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from mlp_select.data.notes import ReadLog
from mlp_select.data.readers.csv_text import CsvFile, Row, fitted, header_cells, key
from mlp_select.data.readers.tables.header import has_sizes
from mlp_select.data.readers.tables.table import Table, TextColumn
from mlp_select.errors import within

LARGE_BYTES = 1 << 20  # from here on, pyarrow's speed pays for importing it


@dataclass
class _Run:
    """The rows under one header."""

    header: list[str]
    header_line: int
    lines: array = field(default_factory=lambda: array("i"))
    is_ended: bool = True

    def __post_init__(self) -> None:
        self.codes = [array("i") for _ in self.header]
        self.code_of: list[dict[str, int]] = [{} for _ in self.header]

    def add(self, row: Row) -> None:
        for cell, codes, code_of in zip(row.cells, self.codes, self.code_of, strict=False):
            codes.append(code_of.setdefault(cell, len(code_of)))
        self.lines.append(row.line)
        self.is_ended = row.ended

    def table(self, csv_file: CsvFile) -> Table:
        columns = [
            TextColumn(np.asarray(codes), [cell.strip() for cell in cells])
            for codes, cells in zip(self.codes, self.code_of, strict=True)
        ]
        place, lines = f"line {self.header_line}", np.asarray(self.lines)
        return Table(
            self.header, columns, lines, place, "line", csv_file.numbers, is_ended=self.is_ended
        )


def _is_header(cells: list[str]) -> bool:
    return not any(cell.strip().isdigit() for cell in cells) and has_sizes([*map(key, cells)])


def tables_by_row(csv_file: CsvFile, log: ReadLog) -> Iterator[Table]:
    """Whatever was appended to the file, or cut from it."""
    runs: list[_Run] = []
    for row in csv_file.rows():
        if not runs or _is_header(row.cells):
            log.add("repeated_header", row.line, bool(runs))
            if not runs or header_cells(row) != runs[-1].header:
                runs.append(_Run(header_cells(row), row.line))
            continue
        if len(row.cells) != len(runs[-1].header):
            with within(f"line {row.line}"):
                if fitted(row, len(runs[-1].header)) is None:
                    log.add("cut_row", row.line)
                    continue
        runs[-1].add(row)
    return (run.table(csv_file) for run in runs if run.lines)


def tables_in(csv_file: CsvFile, log: ReadLog) -> list[Table]:
    if csv_file.path.stat().st_size >= LARGE_BYTES:
        from mlp_select.data.readers.tables.arrow import regular_csv

        if (table := regular_csv(csv_file, log)) is not None:
            return [table]
    return list(tables_by_row(csv_file, log))
