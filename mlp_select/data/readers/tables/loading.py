"""Loading a CSV, a Parquet file, a DataFrame or an Arrow table as an `InputTable`."""

import csv
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from mlp_select import limits
from mlp_select.data.discovery import Frame
from mlp_select.data.notes import ReadLog
from mlp_select.data.readers.csv_text import BLANK, CsvFile, header_cells
from mlp_select.data.readers.refusals import NotBenchmarks
from mlp_select.data.readers.tables.header import Role, role_of
from mlp_select.data.readers.tables.rows import whole_rows
from mlp_select.data.readers.tables.table import InputTable, as_text, is_numeric
from mlp_select.errors import InputError
from mlp_select.files.text import open_table, plain_path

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


def _as_written(csv_file: CsvFile, dims: Sequence[str], log: ReadLog) -> InputTable | None:
    """Parse the file as it is. Return None if it has to be tidied first.

    Only a cut last row is put up with, so that the large file of a killed run stays quick.
    """
    header_row = next(csv_file.rows())
    header = header_cells(header_row)
    is_number = [role_of(x) in (Role.MEASUREMENT, Role.ERROR) and x not in dims for x in header]
    # A column of numbers is also what makes pyarrow stop at a repeated header.
    if len(header) < len(header_row.cells) or csv_file.separator == ";" or not any(is_number):
        return None
    with open_table(path := csv_file.path) as stream:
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


def _tidied(csv_file: CsvFile, dims: Sequence[str], log: ReadLog) -> Iterator[InputTable]:
    """Rewrite the rows under each header as a regular CSV, and parse that as text."""
    for header, rows in itertools.groupby(whole_rows(csv_file, dims, log), lambda pair: pair[0]):
        text, lines = io.TextIOWrapper(io.BytesIO(), "utf-8", newline=""), []
        writer = csv.writer(text)
        for _, row in rows:
            writer.writerow(row.cells)
            lines.append(row.line)
        source, types = pa.BufferReader(text.detach().getvalue()), [_TEXT] * len(header.cells)
        try:
            data = _parse_csv(source, types, newlines_in_values=True).combine_chunks()
        except pa.ArrowInvalid:
            raise InputError(f"a row is longer than {_BLOCK_BYTES:,} bytes") from None
        data = data.rename_columns(header.cells)
        yield InputTable(data, np.array(lines), f"line {header.line}", is_ended=row.ended)


def csv_tables(csv_file: CsvFile, dims: Sequence[str], log: ReadLog) -> list[InputTable]:
    """Return a table for each header in the file."""
    regular = _as_written(csv_file, dims, log)
    tables = [regular] if regular else _tidied(csv_file, dims, log)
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
