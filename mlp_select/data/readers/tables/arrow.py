"""What pyarrow reads: a DataFrame, an Arrow table, a Parquet file or a large CSV."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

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
from mlp_select.data.readers.tables.header import Role, role_of
from mlp_select.data.readers.tables.table import Numbers, Table, TextColumn
from mlp_select.errors import InputError
from mlp_select.files.text import open_table, plain_path

_TEXT = pa.dictionary(pa.int32(), pa.string())
_BLANKS = sorted({x for word in BLANK for x in (word, word.upper(), word.capitalize())})
_BLOCK_BYTES = 4 << 20  # each block has a dictionary of its own
_TAIL_BYTES = 1 << 16


def _text(value: object) -> str:
    """A column of whole numbers with a gap in it is held as floats."""
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


@dataclass(frozen=True)
class _Column:
    array: pa.ChunkedArray
    is_compact: bool = False  # its dictionary is known to hold only what its rows use

    @cached_property
    def _encoded(self) -> TextColumn:
        array = self.array
        if pa.types.is_nested(array.type):
            array = pa.chunked_array([[_text(x) for x in array.to_pylist()]])
        if not pa.types.is_dictionary(array.type):
            array = array.dictionary_encode()
        joined = array.combine_chunks()
        cells = [*map(_text, joined.dictionary.to_pylist()), ""]
        indices = joined.indices.cast(pa.int32())
        codes = (indices.fill_null(len(cells) - 1) if indices.null_count else indices).to_numpy()
        if self.is_compact and not indices.null_count:
            return TextColumn(codes, cells[:-1])
        is_used = np.zeros(len(cells), bool)
        is_used[codes] = True
        if not is_used[:-1].all():  # as the categories of a DataFrame that was filtered
            codes = (np.cumsum(is_used, dtype=np.int32) - 1)[codes]
        return TextColumn(codes, [x for x, used in zip(cells, is_used, strict=True) if used])

    def encoded(self) -> TextColumn:
        return self._encoded

    def floats(self) -> Numbers | None:
        if not (pa.types.is_floating(self.array.type) or pa.types.is_integer(self.array.type)):
            return None
        values = self.array.cast(pa.float64(), safe=False).to_numpy()
        return Numbers(values, self.array.is_null().to_numpy())

    def varies(self) -> bool:
        """The first rows nearly always tell, and spare a column of timestamps its dictionary."""
        return _Column(self.array[:1000]).encoded().varies() or self.encoded().varies()

    def first(self) -> str:
        return _text(self.array[0].as_py())


def _filled(columns: Sequence[_Column]) -> np.ndarray:
    """The rows that hold anything."""
    filled = np.zeros(len(columns[0].array), bool)
    for column in columns:
        if pa.types.is_dictionary(column.array.type):
            text = column.encoded()
            filled |= np.array(list(map(bool, text.cells)))[text.codes]
        else:
            filled |= column.array.is_valid().to_numpy()
        if filled.all():
            break
    return filled


def _table(
    header: Sequence[str],
    arrays: Sequence[pa.ChunkedArray],
    first: int,
    *,
    is_compact: bool = False,
) -> Table | None:
    """None if no row holds anything. `first` is the number of the first row."""
    columns = [_Column(array, is_compact) for array in arrays]
    if not arrays or not len(arrays[0]) or not (filled := _filled(columns)).any():
        return None
    if filled.all():
        return Table(header, columns, range(first, first + len(filled)))
    columns = [_Column(array.filter(filled)) for array in arrays]
    return Table(header, columns, np.flatnonzero(filled) + first)


def _series_array(series: pd.Series) -> pa.ChunkedArray:
    try:
        return pa.chunked_array([pa.array(series, from_pandas=True)])
    except (pa.ArrowException, OverflowError):  # numbers and text in one column
        cells = series.astype(object).where(series.notna(), None)
        return pa.chunked_array([[_text(cell) or None for cell in cells]], pa.string())


def _frame_table(frame: Any) -> Table | None:
    """From a DataFrame, with its index if that has a name, or from whatever Arrow can take."""
    if isinstance(frame, pd.DataFrame):
        levels = [name for name in frame.index.names if name and name not in frame.columns]
        named = [(name, frame.index.get_level_values(name).to_series()) for name in levels]
        named += frame.items()
        names, arrays = [name for name, _ in named], [_series_array(x) for _, x in named]
    else:
        table = pa.table(frame)
        names, arrays = table.column_names, table.columns
    return _table([str(name).strip() for name in names], arrays, 0)


def _parquet_table(path: Path) -> Table | None:
    with open_table(path) as stream:
        try:
            metadata = pyarrow.parquet.read_metadata(stream)
            groups = (metadata.row_group(i) for i in range(metadata.num_row_groups))
            limits.check(sum(x.total_byte_size for x in groups), limits.TABLE_BYTES, "bytes")
            limits.check(metadata.num_rows * metadata.num_columns, limits.CELLS, "cells")
            names = metadata.schema.to_arrow_schema().names
            read = pyarrow.parquet.ParquetFile(stream, read_dictionary=names).read()
            read.validate(full=True)
            return _frame_table(read)
        except (pa.ArrowException, KeyError) as error:
            raise InputError(f"not a Parquet file, or a damaged one: {error}") from None


def parquet_or_frame(source: Path | Frame) -> Table | None:
    """None if it has no rows. They are counted from 0, as `iloc` counts them."""
    return _parquet_table(source) if isinstance(source, Path) else _frame_table(source)


def _unended_line(stream: IO[bytes]) -> bytes:
    """The end of the file after its last line end."""
    stream.seek(max(stream.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    tail = stream.read().replace(b"\r", b"\n").rpartition(b"\n")[2]
    stream.seek(0)
    return tail


def _arrow_file(path: Path) -> tuple[pa.NativeFile, bytes]:
    """A file that pyarrow's threads read without the interpreter, and its `_unended_line`."""
    with open_table(path) as stream:
        tail = _unended_line(stream)
        is_plain = plain_path(path) == path
        return pa.OSFile(os.fsencode(path)) if is_plain else pa.BufferReader(stream.read()), tail


def regular_csv(csv_file: CsvFile, log: ReadLog) -> Table | None:
    """None unless every row, but for a cut last one, fits the header and has plain numbers."""
    header_row = next(csv_file.rows())
    header = header_cells(header_row)
    if len(header) < len(header_row.cells) or csv_file.separator == ";":
        return None
    is_number = [role_of(name) in (Role.MEASUREMENT, Role.ERROR) for name in header]
    types = {str(i): pa.float64() if number else _TEXT for i, number in enumerate(is_number)}
    source, tail = _arrow_file(csv_file.path)
    cut: list[str] = []

    def on_misfit(row: Any) -> str:
        cut.append(row.text)
        is_cut = row.text.encode() == tail and row.actual_columns < len(header)
        return "skip" if is_cut and len(cut) == 1 else "error"

    try:
        read = pyarrow.csv.read_csv(
            source,
            pyarrow.csv.ReadOptions(
                block_size=_BLOCK_BYTES, skip_rows=csv_file.header_line, column_names=list(types)
            ),
            pyarrow.csv.ParseOptions(
                delimiter=csv_file.separator,
                ignore_empty_lines=False,  # so that a row's number tells its line
                invalid_row_handler=on_misfit,
            ),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=_BLANKS),
        )
    except pa.ArrowInvalid:
        return None
    texts = (x for x, number in zip(read.columns, is_number, strict=True) if not number)
    dictionaries = (chunk.dictionary for array in texts for chunk in array.chunks)
    if any(pc.any(pc.match_substring(x, '"')).as_py() for x in dictionaries):
        return None  # pyarrow does not see a quote that follows a space
    if (table := _table(header, read.columns, csv_file.header_line + 1, is_compact=True)) is None:
        return None
    log.add("cut_row", csv_file.header_line + read.num_rows + 1, len(cut))
    return replace(
        table,
        place_of_header=f"line {csv_file.header_line}",
        line_word="line",
        number_format=csv_file.numbers,
        is_ended=bool(cut) or not tail.strip(b' \t,|"'),
    )
