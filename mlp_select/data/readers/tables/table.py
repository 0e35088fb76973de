"""`InputTable`: an Arrow table that knows where its rows came from, for the sake of errors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlp_select import limits
from mlp_select.data.raw_table import Coded
from mlp_select.data.readers.csv_text import NumberFormat
from mlp_select.errors import InputError, quote
from mlp_select.files.text import Row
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

    @property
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
