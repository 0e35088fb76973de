"""`InputTable`: a CSV, a Parquet file or a DataFrame as an Arrow table that knows its rows' lines.

Each distinct cell is parsed once, so the time to read a table is linear in its rows.
"""

import csv
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from mlp_select import limits
from mlp_select.data.formats.columns import Role, needed_fields, role_of
from mlp_select.data.formats.csv_text import BLANK, CsvFile, NumberFormat, header_cells, text_tables
from mlp_select.data.formats.reader import NotBenchmarks
from mlp_select.data.long_table import Coded
from mlp_select.data.notes import ReadLog
from mlp_select.data.sources import Frame, ReadOptions, names_in
from mlp_select.errors import InputError, quote
from mlp_select.files.text import Row, key, open_table, plain_path
from mlp_select.problems.sizes import INT64_MAX

_FIRST_HASH_TABLE = 1024  # By default pandas makes room for a distinct value in every row.


def as_text(value: object) -> str:
    """Return a cell as a CSV would spell it. pandas holds whole numbers with a gap as floats."""
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def is_numeric(array: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_floating(array.type) or pa.types.is_integer(array.type))


def _firsts(codes: np.ndarray) -> np.ndarray | None:
    """Return where each code first appears, if the codes appear in their own order."""
    highest = np.maximum.accumulate(codes[: codes.argmax() + 1])
    expected = np.arange(highest[-1] + 1, dtype=codes.dtype)
    firsts = np.searchsorted(highest, expected)
    return firsts if (codes[firsts] == expected).all() else None


def _numbered(
    columns: Sequence[tuple[np.ndarray, int]], rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Number the combinations of codes as they appear, and find the first row of each.

    Each column comes with how many codes it has.
    """
    if not columns:
        return np.zeros(rows, np.int32), np.zeros(1, np.int64)
    if len(columns) == 1 and (firsts := _firsts(columns[0][0])) is not None:
        return columns[0][0], firsts
    # The rows of one problem mostly stand together, so only the first of a run is looked up.
    is_new = np.zeros(rows, bool)
    is_new[0] = True
    for codes, _ in columns:
        is_new[1:] |= codes[1:] != codes[:-1]
    starts = np.flatnonzero(is_new) if 2 * np.count_nonzero(is_new) < rows else None
    combined, possible = np.zeros(rows if starts is None else len(starts), np.int64), 1
    for codes, count in columns:
        if possible * count > INT64_MAX:
            combined, possible = pd.factorize(combined)[0], rows
        combined *= count
        combined += codes if starts is None else codes[starts]
        possible *= count
    numbers = pd.factorize(combined, size_hint=_FIRST_HASH_TABLE)[0].astype(np.int32)
    firsts = _firsts(numbers)
    assert firsts is not None  # pandas numbers values as they appear.
    if starts is None:
        return numbers, firsts
    return np.repeat(numbers, np.diff(starts, append=rows)), starts[firsts]


@dataclass(frozen=True)
class InputTable:
    """A table with at least one row. Columns are known by position, since names can repeat."""

    data: pa.Table
    lines: np.ndarray  # This has the number of each row in its file.
    place_of_header: str = "the header"
    line_word: str = "row"
    number_format: NumberFormat = NumberFormat()  # noqa: RUF009 (it is frozen)
    is_ended: bool = True  # If false, the last row has no line end, and may have been cut.
    written_as: Mapping[str, str] = field(default_factory=dict)  # The names of renamed columns.

    @cached_property
    def header(self) -> list[str]:
        return list(self.data.column_names)

    def __len__(self) -> int:
        return len(self.lines)

    def line(self, mask: np.ndarray) -> int:
        """Return the number of the first row in `mask`."""
        return int(self.lines[mask.argmax()])

    def fault(self, row: int, error: object) -> InputError:
        return InputError(f"{self.line_word} {self.lines[row]}: {error}")

    def _encoded(self, column: int) -> tuple[np.ndarray, pa.Array]:
        chunks = self.data.column(column).dictionary_encode(null_encoding="encode")
        array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        return array.indices.cast(pa.int32()).to_numpy(), array.dictionary

    def distinct(self, columns: Sequence[int]) -> tuple[np.ndarray, "InputTable"]:
        """Number the distinct rows of these columns. Return each row's number, and those rows."""
        varying = [(x, len(values)) for x, values in map(self._encoded, columns) if len(values) > 1]
        codes, firsts = _numbered(varying, len(self))
        data = self.data.select(columns).take(firsts)
        return codes, replace(self, data=data, lines=self.lines[firsts])

    def cells(self, column: int) -> list[str]:
        """Return the text of a column, row by row."""
        array = self.data.column(column)
        if pa.types.is_dictionary(array.type):  # Its dictionary may hold far more than these rows.
            array = array.cast(array.type.value_type)
        return list(map(as_text, array.to_pylist()))

    def described(self, columns: Sequence[int], describe: Callable[[dict[int, str]], Any]) -> Coded:
        """Call `describe` once for each distinct row of these columns, with its cells by column."""
        codes, rows = self.distinct(columns)
        limits.check(len(rows), limits.KERNELS, "kernels or problem types")
        cells, results = {i: rows.cells(place) for place, i in enumerate(columns)}, []
        for row in range(len(rows)):
            try:
                results.append(describe({i: own[row] for i, own in cells.items()}))
            except InputError as error:
                raise rows.fault(row, error) from None
        return Coded(codes, results)

    def parsed(self, column: int, parse: Callable[[str], Any] = str) -> Coded:
        """Call `parse` once for each distinct cell of a column."""
        (codes, rows), results = self.distinct([column]), []
        for row, cell in enumerate(rows.cells(0)):
            try:
                results.append(parse(cell))
            except InputError as error:
                name = quote(self.written_as.get(rows.header[0], rows.header[0]))
                raise rows.fault(row, f"{error} (column {name})") from None
        return Coded(codes, results)

    def numbers(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a column as float64, and which of its cells are blank. Those are NaN."""
        if is_numeric(array := self.data.column(column)):
            return array.cast(pa.float64(), safe=False).to_numpy(), array.is_null().to_numpy()
        codes, values = self.parsed(column, self.number_format.number)
        return np.array(values, np.float64)[codes], np.array([x is None for x in values])[codes]

    def rows(self) -> Iterator[Row]:
        """Yield each row as text."""
        columns = map(self.cells, range(self.data.num_columns))
        for line, *cells in zip(self.lines.tolist(), *columns, strict=True):
            yield Row(line, cells, ended=True)

    def head(self, rows: int) -> "InputTable":
        return replace(self, data=self.data[:rows], lines=self.lines[:rows])

    def where(self, mask: np.ndarray) -> "InputTable":
        """Return the rows in `mask`, of which there must be some."""
        is_ended = self.is_ended or not mask[-1]
        return replace(self, data=self.data.filter(mask), lines=self.lines[mask], is_ended=is_ended)

    def with_numbers(self, column: int, values: np.ndarray, blank: np.ndarray) -> "InputTable":
        """Return the table with other numbers in one column."""
        array = pa.array(values, mask=blank)
        return replace(self, data=self.data.set_column(column, self.header[column], array))


_TEXT = pa.dictionary(pa.int32(), pa.string())  # Each distinct cell is stored and parsed once.
_STRINGS = (pa.string(), pa.large_string())
_BLANKS = sorted({x for word in BLANK for x in (word, word.upper(), word.capitalize())})
_BLOCK_BYTES = 4 << 20  # Each block has its own dictionaries, so small blocks repeat more.
_TAIL_BYTES = 1 << 16
# pyarrow misreads a quote after a space, a line end in quotes, and 1.234 beside a decimal comma.
_NEEDS_TIDYING = r'["\n]|^ *[-\d.]+,\d+ *$'


def _without_empty_rows(data: pa.Table, first_line: int) -> InputTable | None:
    """Return the rows that hold anything, or None if there are none."""
    table = InputTable(data, np.arange(first_line, first_line + len(data), dtype=np.int32))
    filled = np.zeros(len(data), bool)
    for i in sorted(range(data.num_columns), key=lambda i: not is_numeric(data.column(i))):
        if filled.all():
            break
        if is_numeric(data.column(i)):
            filled |= data.column(i).is_valid().to_numpy()
        else:
            codes, is_filled = table.parsed(i, bool)
            filled |= np.array(is_filled)[codes]
    if not filled.any():
        return None
    return table if filled.all() else InputTable(data.filter(filled), table.lines[filled])


def _parse_csv(source: Any, types: Sequence[pa.DataType], skip: int = 0, **syntax: Any) -> pa.Table:
    by_position = {str(i): own for i, own in enumerate(types)}
    return pyarrow.csv.read_csv(
        source,
        pyarrow.csv.ReadOptions(
            block_size=_BLOCK_BYTES, skip_rows=skip, column_names=list(by_position)
        ),
        pyarrow.csv.ParseOptions(ignore_empty_lines=False, **syntax),  # A row's place is its line.
        pyarrow.csv.ConvertOptions(column_types=by_position, null_values=_BLANKS),
    )


def _as_written(csv_file: CsvFile, options: ReadOptions, log: ReadLog) -> InputTable | None:
    """Parse the file as it is. Return None if it has to be tidied first.

    Only a cut last row is put up with, so that the large file of a killed run stays quick.
    """
    header_row = next(csv_file.rows())
    header = header_cells(header_row)
    times = set(map(key, options.time_columns(header)))
    texts = set(map(key, (*options.dimensions, *names_in(options.kernel_columns))))
    is_number = [
        key(x) in times or (role_of(x) in (Role.MEASUREMENT, Role.ERROR) and key(x) not in texts)
        for x in header
    ]
    # A column of numbers is also what makes pyarrow stop at a repeated header.
    if len(header) < len(header_row.cells) or csv_file.separator == ";" or not any(is_number):
        return None
    with open_table(path := cast(Path, csv_file.source)) as stream:
        stream.seek(max(stream.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        unended = stream.read().replace(b"\r", b"\n").rpartition(b"\n")[2]
        stream.seek(0)
        # pyarrow's threads read these two without taking the interpreter's lock.
        is_plain = plain_path(path) == path
        source = pa.OSFile(os.fsencode(path)) if is_plain else pa.BufferReader(stream.read())
    cut: list[str] = []

    def on_misfit(row: Any) -> str:
        cut.append(row.text)
        is_cut = row.text.encode() == unended and row.actual_columns < len(header)
        return "skip" if is_cut and len(cut) == 1 else "error"

    types = [pa.float64() if number else _TEXT for number in is_number]
    syntax = {"delimiter": csv_file.separator, "invalid_row_handler": on_misfit}
    try:
        data = _parse_csv(source, types, csv_file.header_line, **syntax).rename_columns(header)
    except pa.ArrowInvalid:
        return None
    for i in (i for i, number in enumerate(is_number) if not number):
        chunks = data.column(i).chunks
        # One dictionary for all blocks is quicker to use, unless the cells are all different.
        if chunks and 2 * len(chunks[0].dictionary) <= len(chunks[0]):
            chunks = [data.column(i).combine_chunks()]
            data = data.set_column(i, header[i], chunks[0])
        if any(
            pc.any(pc.match_substring_regex(x.dictionary, _NEEDS_TIDYING)).as_py() for x in chunks
        ):
            return None
    if (table := _without_empty_rows(data, csv_file.header_line + 1)) is None:
        return None
    log.add("cut_row", csv_file.header_line + len(data) + 1, len(cut))
    is_ended = bool(cut) or not unended.strip(b' \t,|"')
    return replace(table, place_of_header=f"line {csv_file.header_line}", is_ended=is_ended)


def _tidied(csv_file: CsvFile, options: ReadOptions, log: ReadLog) -> Iterator[InputTable]:
    """Rewrite the rows under each header as a regular CSV, and parse that as text."""

    def needed(header: Sequence[str]) -> tuple[int, int]:
        return needed_fields(header, options.dimensions, options.time_columns(header))

    for table in text_tables(csv_file, needed, log):
        text, lines = io.TextIOWrapper(io.BytesIO(), "utf-8", newline=""), []
        writer = csv.writer(text)
        for row in table.rows:
            writer.writerow(row.cells)
            lines.append(row.line)
        source, types = pa.BufferReader(text.detach().getvalue()), [_TEXT] * len(table.header)
        try:
            data = _parse_csv(source, types, newlines_in_values=True).combine_chunks()
        except pa.ArrowInvalid:
            raise InputError(f"a row is longer than {_BLOCK_BYTES:,} bytes") from None
        data = data.rename_columns(table.header)
        yield InputTable(data, np.array(lines), table.place_of_header, is_ended=row.ended)


def csv_tables(csv_file: CsvFile, options: ReadOptions, log: ReadLog) -> list[InputTable]:
    """Return a table for each header in the file."""
    regular = _as_written(csv_file, options, log)
    tables = [regular] if regular else _tidied(csv_file, options, log)
    return [replace(x, line_word="line", number_format=csv_file.numbers) for x in tables]


def _plain_array(values: Any) -> pa.Array:
    """Return a column in a type whose values Arrow can number, if need be as text."""
    try:
        array = (
            values if isinstance(values, pa.ChunkedArray) else pa.array(values, from_pandas=True)
        )
    except (pa.ArrowException, OverflowError):  # It mixes numbers and text.
        return pa.array(map(as_text, values.astype(object).where(values.notna(), None)))
    if pa.types.is_dictionary(array.type) and (
        array.null_count or array.type.value_type not in _STRINGS
    ):
        array = array.cast(array.type.value_type)
    if pa.types.is_float16(array.type):
        return array.cast(pa.float64())
    is_plain = pa.types.is_primitive(array.type) and not pa.types.is_null(array.type)
    if is_plain or pa.types.is_dictionary(array.type) or array.type in _STRINGS:
        return array
    return pa.array(map(as_text, array.to_pylist()), pa.string())


def _parquet(path: Path) -> pa.Table:
    with open_table(path) as stream:
        try:
            metadata = pyarrow.parquet.read_metadata(stream)
            groups = (metadata.row_group(i) for i in range(metadata.num_row_groups))
            limits.check(sum(x.total_byte_size for x in groups), limits.TABLE_BYTES, "bytes")
            limits.check(metadata.num_rows * metadata.num_columns, limits.CELLS, "cells")
            names = metadata.schema.to_arrow_schema().names
            data = pyarrow.parquet.ParquetFile(stream, read_dictionary=names).read()
            data.validate(full=True)
            return data
        except (pa.ArrowException, KeyError) as error:
            raise NotBenchmarks(f"not a Parquet file, or a damaged one: {error}") from None


def frame_tables(source: Path | Frame, log: ReadLog) -> list[InputTable]:
    """Return a Parquet file or a table in memory, unless it is empty. Its rows count from 0."""
    log.line_word = "row"
    frame: Any = _parquet(source) if isinstance(source, Path) else source
    if isinstance(frame, pd.DataFrame):
        levels = [name for name in frame.index.names if name and name not in frame.columns]
        named = [(name, frame.index.get_level_values(name).to_series()) for name in levels]
        named += frame.items()
    else:
        data = pa.table(frame)
        named = list(zip(data.column_names, data.columns, strict=True))
    names, arrays = [str(name).strip() for name, _ in named], [_plain_array(x) for _, x in named]
    table = _without_empty_rows(pa.table(arrays, names), 0)
    return [table] if table else []
