"""The rows of `timings.csv`: the one place that writes them, and the one that parses them."""

import csv
import io
import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, cast, get_args

from mlp_select.data.readers.csv_text import HEADER_LINES, NumberFormat
from mlp_select.data.timings.timing import Stage, Status, Timing
from mlp_select.errors import InputError, quote
from mlp_select.files.fields import Row, key, plain_spaces, split
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel, launched
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import INT64_MAX
from mlp_select.space.dimension import Value
from mlp_select.space.space import GEMM, Space

# A problem's dimensions stand between these two groups of columns. The status comes last, so that
# a row that a kill has cut short is never taken for a whole one.
_LEADING = ("gpu", "model", "cu_count", "revision", "transposes", "types", "epilogue")
_TRAILING = ("kernel", "solution_index", "time_us", "stage", "status")
_SEPARATORS = ",;\t|"
_FORMULA_MARKS = ("=", "+", "-", "@")  # A spreadsheet runs a cell that starts with one of these.
_TEXT_MARK = "'"  # A spreadsheet shows a cell that starts with this as text.
_NO_TIME = "-1"


class Record(NamedTuple):
    """One row of the file. It holds a problem's values, since a category has no fixed position."""

    problem: Problem  # The problem type, with the device that it was timed on.
    values: tuple[Value, ...]
    kernel: Kernel | None
    stage: Stage
    status: Status
    seconds: float | None

    def timing(self, space: Space) -> Timing:
        """Return this row as a timing, with its problem encoded for `space`."""
        size = cast("tuple[int, ...]", self.values) if space.is_gemm else space.row(self.values)
        return Timing(size, self.kernel, self.stage, self.status, self.seconds)


class Columns(NamedTuple):
    """Where a file has each column. A spreadsheet may have moved them, or added others."""

    fixed: tuple[int, ...]  # The positions of the leading and the trailing columns.
    dimensions: tuple[int, ...]
    names: tuple[str, ...]  # The names of the dimensions.

    @property
    def is_gemm(self) -> bool:
        """Whether the dimensions are Tensile's."""
        return self.names == GEMM.names


@lru_cache(maxsize=1 << 16)
def _parse_kernel(name: str, index: int | None) -> Kernel:
    suffix = name.rpartition("#")[2] if "#" in name else ""
    if index is None:
        return Kernel(name, config=suffix)
    return Kernel(name, index=index, launch=suffix if "=" in suffix else "")


@lru_cache(maxsize=1 << 16)
def _stored_name(kernel: Kernel) -> str:
    """Return the shortest name from which `_parse_kernel` gets the same kernel back."""
    name = kernel.name if kernel.index is None else launched(kernel.plain_name, kernel.launch)
    for candidate in (name, kernel.name, f"{name}#{kernel.settings}"):
        if _parse_kernel(candidate, kernel.index).key == kernel.key:
            return candidate
    return name


def check_names(kernels: Iterable[Kernel]) -> None:
    """Refuse a name that would not come back from the file, or that a spreadsheet would run."""
    for name in map(_stored_name, kernels):
        if not name or not name.isprintable() or name != name.strip() or name[0] in _FORMULA_MARKS:
            raise InputError(
                f"the kernel name {quote(name)} cannot be kept in a CSV: it must be printable, "
                "with no space at an end and none of = + - @ at its start"
            )


def _as_text(value: object) -> str:
    """Return a cell that stays text in a spreadsheet. `_from_text` undoes this."""
    text = "" if value is None else str(value)
    if not text.isprintable():
        raise InputError(f"{quote(text)} cannot be kept in a CSV: it must be printable")
    return _TEXT_MARK + text if text.startswith((*_FORMULA_MARKS, _TEXT_MARK)) else text


def _from_text(cell: str) -> str:
    return plain_spaces(cell).removeprefix(_TEXT_MARK)


def _line(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(cells)
    return line.getvalue().encode()


def header_line(names: Sequence[str]) -> bytes:
    """Return the first line of a file whose problems have the dimensions `names`."""
    return _line((*_LEADING, *map(_as_text, names), *_TRAILING))


def record_line(record: Record) -> bytes:
    """Return the line of the file for one timing."""
    problem, device, kernel = record.problem, record.problem.device, record.kernel
    where = (device.architecture, device.model, device.cu_count, device.revision)
    what = (problem.transposes, problem.types, problem.epilogue, *record.values)
    who = ("", "") if kernel is None else (_stored_name(kernel), kernel.index)
    time = _NO_TIME if record.seconds is None else f"{record.seconds * 1e6:.9g}"
    return _line((*map(_as_text, (*where, *what)), *who, time, record.stage, record.status))


def columns_of(header: Sequence[str]) -> Columns | None:
    """Return where a header has each column, or None if `tune` did not write it."""
    keys = list(map(key, header))
    if not {*map(key, _LEADING + _TRAILING)} <= set(keys):
        return None
    # A dimension may be named like a fixed column, so those are sought from the two ends.
    leading = [keys.index(key(name)) for name in _LEADING]
    trailing = [len(keys) - 1 - keys[::-1].index(key(name)) for name in _TRAILING]
    fixed = (*leading, *trailing)
    between = [i for i in range(leading[-1] + 1, trailing[0]) if i not in fixed and header[i]]
    if {keys[i] for i in between} <= set(GEMM.names) <= set(keys):
        return Columns(fixed, tuple(map(keys.index, GEMM.names)), GEMM.names)
    names = tuple(_from_text(header[i]) for i in between)
    return Columns(fixed, tuple(between), names) if names else None


def find_columns(lines: Iterable[str]) -> tuple[int, str, Columns] | None:
    """Return the header's line number, its separator and its columns, if it is among `lines`."""
    for number, line in enumerate(itertools.islice(lines, HEADER_LINES), start=1):
        for separator in _SEPARATORS if "stage" in line.lower() else "":
            row = next(split(iter([line]), separator))
            if columns := columns_of([cell.strip() for cell in row.cells]):
                return number, separator, columns
    return None


@lru_cache(maxsize=1 << 10)
def _parse_problem(cells: tuple[str, ...], cu_count: int | None) -> Problem:
    gpu, model, _, revision, transposes, types, epilogue = map(_from_text, cells)
    device = Device(gpu, model, cu_count, revision=revision)
    return Problem(transposes, types, epilogue=epilogue, device=device)


def _parse_value(cell: str, numbers: NumberFormat) -> Value:
    if cell.strip()[:1].isdigit() and numbers.is_number(cell):
        return numbers.whole(cell)
    return {"true": True, "false": False}.get(cell.strip().lower(), _from_text(cell))


def _parse_record(cells: Sequence[str], columns: Columns, numbers: NumberFormat) -> Record:
    if len(cells) <= max(*columns.fixed, *columns.dimensions):
        raise InputError("it has too few fields")
    *leading, name, index, time_us, stage, status = (cells[i].strip() for i in columns.fixed)
    stage, status = stage.lower(), status.lower()
    for word, words in ((stage, get_args(Stage)), (status, get_args(Status))):
        if word not in words:
            raise InputError(f"expected one of {', '.join(words)}, found {quote(word)}")
    values: tuple[Value, ...]
    if columns.is_gemm:
        values = tuple(numbers.whole(cells[i]) for i in columns.dimensions)
        if not all(0 < int(value) <= INT64_MAX for value in values):
            raise InputError("M, N, batch and K must be whole numbers from 1 up")
    else:
        values = tuple(_parse_value(cells[i], numbers) for i in columns.dimensions)
    microseconds = numbers.number(time_us) if status == "ok" else None
    if status == "ok" and (microseconds is None or not microseconds >= 0):
        raise InputError(f"expected a time, found {quote(time_us)}")
    name = plain_spaces(name)
    return Record(
        _parse_problem(tuple(leading), numbers.whole(leading[2]) if leading[2] else None),
        values,
        _parse_kernel(name, numbers.whole(index) if index else None) if name else None,
        cast(Stage, stage),
        cast(Status, status),
        None if microseconds is None else microseconds / 1e6,
    )


def parse_records(
    rows: Iterable[Row], columns: Columns, numbers: NumberFormat
) -> tuple[list[Record], int]:
    """Parse the rows below the header. Also return the line of a last row that was cut, or 0."""
    records = []
    for row in rows:
        try:
            records.append(_parse_record(row.cells, columns, numbers))
        except InputError as error:
            if not row.ended:
                return records, row.line
            if columns_of(row.cells) != columns:  # Files that were joined repeat the header.
                raise InputError(
                    f"line {row.line} is damaged ({error}); mend or remove it"
                ) from None
    return records, 0


def parse_lines(lines: Sequence[str]) -> tuple[Columns, list[Record], int]:
    """Parse a whole file, given as lines with their line ends, as `parse_records` does."""
    if (found := find_columns(lines)) is None:
        expected = header_line(GEMM.names).decode().strip()
        raise InputError(f"not written by tune: its first line must be like {expected}")
    header, separator, columns = found

    def rows() -> Iterable[Row]:
        return split(itertools.chain(["\n"] * header, lines[header:]), separator)

    return columns, *parse_records(rows(), columns, NumberFormat(separator, rows))
