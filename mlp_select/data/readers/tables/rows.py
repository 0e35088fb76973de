"""The whole rows of a CSV to which runs were appended, or from which something is missing."""

from collections.abc import Iterator, Sequence

from mlp_select.data.notes import ReadLog
from mlp_select.data.readers import wide_csv
from mlp_select.data.readers.csv_text import CsvFile, check_width, header_cells
from mlp_select.data.readers.tables.header import NAME_KEYS, SIZE_KEYS
from mlp_select.data.readers.tables.units import is_main_measurement
from mlp_select.errors import InputError, quote
from mlp_select.files.text import Row, key


def _needed(header: Sequence[str], dims: Sequence[str]) -> tuple[int, int]:
    """Count the fields up to the problem and the kernel, and up to the measurement too."""
    keys = list(map(key, header))
    m, n, _, k = SIZE_KEYS
    name = next((name for name in NAME_KEYS if name in keys), None)
    wanted = {name, *(map(key, dims) if dims else (*m, *n, *k, "sizei", "sizej", "sizel"))}
    named = 1 + max((i for i, own in enumerate(keys) if own in wanted), default=0)
    return named, max(named, *(1 + i for i, x in enumerate(header) if is_main_measurement(x)), 0)


def whole_rows(csv_file: CsvFile, dims: Sequence[str], log: ReadLog) -> Iterator[tuple[Row, Row]]:
    """Yield each row with the header above it, both with the same number of cells.

    Some programs leave out the last columns of a row where they do not apply. Such a row is whole
    if it has every column that is needed. If it has no line end, it must also be as long as an
    earlier row, since a killed run can stop anywhere. Rows that recur with a number but without
    the measurement were not cut either. They are an error, as it is unknown what they lack.
    """
    rows = csv_file.rows()
    header = next(rows)
    header = header._replace(cells=header_cells(header))
    (named, needed), line_of_width = _needed(header.cells, dims), dict[int, int]()
    is_tensiles = wide_csv.is_header(csv_file.keys)
    for row in rows:
        if is_tensiles and (start := wide_csv.header_within(row)):
            row = row._replace(cells=row.cells[start:])
        has_number = any(cell.strip().isdigit() for cell in row.cells)
        if not has_number and csv_file.is_header(list(map(key, row.cells))):
            log.add("repeated_header", row.line)
            if header_cells(row) != header.cells:
                header = row._replace(cells=header_cells(row))
                (named, needed), line_of_width = _needed(header.cells, dims), {}
            continue
        if (own := len(row.cells)) != (width := len(header.cells)):
            check_width(row, width)
            first = line_of_width.setdefault(own, row.line)
            may_be_timed = any(map(csv_file.numbers.is_number, row.cells[named:]))
            if own < needed and may_be_timed and row.ended and first < row.line:
                raise InputError(
                    f"line {first}: this row and others have {own} fields, too few to reach the "
                    f"column {quote(header.cells[needed - 1])}; give every column a cell, if empty"
                )
            if own < needed or (own < width and not row.ended and first == row.line):
                log.add("cut_row", row.line)
                continue
            log.add("short_row", row.line, own < width)
            row = row._replace(cells=(row.cells + [""] * (width - own))[:width])
        yield header, row
