"""Single timings as `tune` takes them, and `timings.csv`, which holds a row for each.

Whatever is written is read back the same. Text that could be taken for something else gets a
spreadsheet's mark of text in front, and no row takes more than one line.

What `tune --restart` sets aside stays in the folder under a number, and is not used.
"""

import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple, cast, get_args

from mlp_select.data.formats.csv_text import CsvFile, NumberFormat, find_header
from mlp_select.errors import InputError, quote, within
from mlp_select.files.atomic import write_file
from mlp_select.files.text import (
    TEXT_MARK,
    Row,
    cell_text,
    key,
    open_table,
    plain_spaces,
    read_text,
    text_cell,
)
from mlp_select.problems.constraints import as_constraints
from mlp_select.problems.kernel import Kernel, launched, parse_settings
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import INT64_MAX
from mlp_select.problems.space import GEMM, Dimension, Space, Value

# A stage says why a timing was taken:
#   stock      the library's own pick, before any tuning;
#   search     the search for each size's best kernel;
#   neighbour  a size's winner, tried at the workload's other sizes;
#   rival      the search for the best single kernel;
#   verify     a check of the kernel's result, whose time is not used;
#   confirm    a finalist, timed again in a process of its own;
#   before     the final comparison, without the tuning;
#   after      the final comparison, with the tuning;
#   retried    a crash or a hang, in any of those, that did not settle the pair that was running.
Stage = Literal[
    "stock", "search", "neighbour", "rival", "verify", "confirm", "before", "after", "retried"
]
SEARCH_STAGES = ("search", "neighbour", "rival")
RANKING_STAGES = ("stock", *SEARCH_STAGES, "confirm")  # The other stages do not rank kernels.
Status = Literal["ok", "cannot_run", "wrong", "crashed", "timed_out"]
CRASHES = ("crashed", "timed_out")


class Pair(NamedTuple):
    """A request for one timing."""

    size: tuple[int, ...]  # This is the problem as its `Space` encodes it.
    kernel: Kernel | None = None  # None asks for the library's own pick.


class Timing(NamedTuple):
    """The answer to a `Pair`."""

    size: tuple[int, ...]
    kernel: Kernel | None  # None if the library was asked for its pick, and named none.
    stage: Stage
    status: Status
    seconds: float | None = None  # The time of one call. It is None unless the status is "ok".

    @property
    def is_fault(self) -> bool:
        """Whether something went wrong. A kernel that declines the size is no fault."""
        return self.status not in ("ok", "cannot_run")

    @property
    def is_crash(self) -> bool:
        """Whether the program crashed or hung."""
        return self.status in CRASHES


# A runner yields timings as they arrive, at most one for each pair. Closing it stops the work.
Runner = Callable[[Sequence[Pair], Stage], Generator[Timing, None, None]]


TIMINGS = "timings.csv"
WORKLOAD = "workload.csv"
CONSTRAINTS = "constraints.json"
SELECTORS = "selectors"

# A `Tuner` names its files with twelve hexadecimal digits, so those never match.
_NUMBERED = re.compile(r"(?:timings|workload)-[1-9]\d{0,5}\.csv|selectors-[1-9]\d{0,5}")


def _numbered(path: Path, number: int) -> Path:
    return path.with_name(f"{path.stem}-{number}{path.suffix}")


def set_aside(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """Give those of these files that exist one new number, in order, and return their paths."""
    taken = [folder / name for name in (TIMINGS, WORKLOAD, SELECTORS)]
    free = (x for x in itertools.count(1) if not any(_numbered(y, x).exists() for y in taken))
    number, paths = next(free), (folder / name for name in names)
    return {path.name: path.rename(_numbered(path, number)) for path in paths if path.exists()}


def is_set_aside(path: Path) -> bool:
    """Return whether a restart gave a file its name, which it did only in a folder of `tune`."""
    signs = (TIMINGS, SELECTORS, f"{SELECTORS}-1", "workload-1.csv")
    return bool(_NUMBERED.fullmatch(path.name)) and any((path.parent / x).exists() for x in signs)


def was_restarted(folder: Path) -> bool:
    """Return whether a folder holds timings that a restart has set aside."""
    return any(map(is_set_aside, folder.glob("timings-*.csv")))


# A problem's dimensions stand between these two groups of columns. The status comes last, so that
# a row that a kill has cut short is never taken for a whole one.
_LEADING = ("gpu", "model", "cu_count", "revision", "transposes", "types", "epilogue")
_TRAILING = ("kernel", "solution_index", "time_us", "stage", "status")
_NO_TIME = "-1"
_HEADER_BYTES = 1 << 16  # The header is sought in this much of a file of unknown format.
_OWN_NUMBERS = NumberFormat()

OnDamage = Callable[[int, str], None]  # This is told the number of a line, and what is wrong there.


class Changed(InputError):
    """The GPU, the build or the dimensions are not those of the timings so far."""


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
    is_gemm: bool = False  # Whether those are Tensile's.

    def arranged(self, space: Space) -> "Columns":
        """Return these columns as the dimensions of `space`, whatever their order in the file."""
        folded = [name.casefold() for name in self.names]
        if sorted(folded) != sorted(name.casefold() for name in space.names):
            raise Changed(
                f"the timings so far have the dimensions {', '.join(self.names)}, "
                f"but these problems have {', '.join(space.names)}"
            )
        order = (
            self.names.index(name) if name in self.names else folded.index(name.casefold())
            for name in space.names
        )
        positions = tuple(self.dimensions[i] for i in order)
        return Columns(self.fixed, positions, space.names, space.is_gemm)


@lru_cache(maxsize=1 << 16)
def _parse_kernel(cell: str, index: int | None) -> Kernel:
    if cell.startswith(TEXT_MARK + "{"):
        with suppress(ValueError, TypeError, LookupError):  # Otherwise it is a plain name.
            spelled = json.loads(cell.removeprefix(TEXT_MARK))
            launch, settings = spelled.get("launch", ""), spelled.get("settings", {})
            return Kernel(spelled["name"], index=index, launch=launch, settings=settings)
    suffix = cell.rpartition("#")[2] if "#" in cell else ""
    if index is None:
        return Kernel(cell, settings=parse_settings(suffix))
    return Kernel(cell, index=index, launch=suffix if "=" in suffix else "")


@lru_cache(maxsize=1 << 16)
def _kernel_cell(kernel: Kernel) -> str:
    """Return a kernel's name, or else the kernel in JSON if the name would not give it back."""
    name = kernel.name if kernel.index is None else launched(kernel.plain_name, kernel.launch)
    for cell in filter(None, (name, kernel.name)):
        if text_cell(cell) == cell and _parse_kernel(cell, kernel.index).key == kernel.key:
            return cell
    spelled = {"name": kernel.name, "launch": kernel.launch, "settings": dict(kernel.settings)}
    return TEXT_MARK + json.dumps({x: y for x, y in spelled.items() if y or x == "name"})


def _value_cell(value: Value) -> object:
    if not isinstance(value, str):
        return value
    return text_cell(value, marked=not value or _OWN_NUMBERS.is_number(value))


def _line(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(cells)
    return line.getvalue().encode()


def header_line(space: Space) -> bytes:
    """Return the first line of a file. Names that would pass for Tensile's are marked as text."""
    marked = not space.is_gemm and set(map(key, space.names)) == set(GEMM.names)
    return _line((*_LEADING, *(text_cell(x, marked=marked) for x in space.names), *_TRAILING))


def record_line(record: Record) -> bytes:
    """Return the line of the file for one timing."""
    problem, device, kernel = record.problem, record.problem.device, record.kernel
    where = (device.architecture, device.model, str(device.cu_count or ""), device.revision)
    leading = map(text_cell, (*where, problem.transposes, problem.types, problem.epilogue))
    who = ("", "") if kernel is None else (_kernel_cell(kernel), kernel.index)
    time = _NO_TIME if record.seconds is None else f"{record.seconds * 1e6:.9g}"
    outcome = (time, record.stage, record.status)
    return _line((*leading, *map(_value_cell, record.values), *who, *outcome))


def lines_of(content: bytes, errors: str = "strict") -> list[str]:
    """Decode a file of timings, less a last character that a kill has cut short."""
    text = codecs.getincrementaldecoder("utf-8-sig")(errors).decode(content)
    return list(io.StringIO(text, newline=None))


def _has_fixed_columns(keys: Sequence[str]) -> bool:
    return {*map(key, _LEADING + _TRAILING)} <= set(keys)


def timings_columns(header: Sequence[str]) -> Columns | None:
    """Return where a header has each column, or None if `tune` did not write it."""
    keys = list(map(key, header))
    if not _has_fixed_columns(keys):
        return None
    # A dimension may be named like a fixed column, so those are sought from the two ends.
    leading = [keys.index(key(name)) for name in _LEADING]
    trailing = [len(keys) - 1 - keys[::-1].index(key(name)) for name in _TRAILING]
    fixed = (*leading, *trailing)
    between = [i for i in range(leading[-1] + 1, trailing[0]) if i not in fixed and header[i]]
    is_marked = any(header[i].startswith(TEXT_MARK) for i in between)
    if not is_marked and {keys[i] for i in between} <= set(GEMM.names) <= set(keys):
        return Columns(fixed, tuple(map(keys.index, GEMM.names)), GEMM.names, is_gemm=True)
    names = tuple(cell_text(header[i]) for i in between)
    return Columns(fixed, tuple(between), names) if names else None


def find_columns(lines: Sequence[str]) -> tuple[CsvFile, Columns] | None:
    """Return these lines as a CSV and its columns, if they have the header that `tune` writes."""
    if (found := find_header(lines, _has_fixed_columns)) is None:
        return None
    csv_file = replace(found, has_line_breaks=False)
    columns = timings_columns([cell.strip() for cell in next(csv_file.rows()).cells])
    return None if columns is None else (csv_file, columns)


def columns_in(path: Path) -> Columns | None:
    """Return the columns of a file of timings, or None if the file is something else."""
    with open_table(path) as stream:
        found = find_columns(lines_of(stream.read(_HEADER_BYTES), "replace"))
    return found and found[1]


@lru_cache(maxsize=1 << 10)
def _parse_problem(cells: tuple[str, ...], cu_count: int | None) -> Problem:
    gpu, model, _, revision, transposes, types, epilogue = map(cell_text, cells)
    device = Device(gpu, model, cu_count, revision=revision)
    return Problem(transposes, types, epilogue=epilogue, device=device)


def _parse_record(cells: Sequence[str], columns: Columns, numbers: NumberFormat) -> Record:
    """Parse a row. The values of named dimensions stay cells, which `_with_values` parses."""
    if len(cells) <= max(*columns.fixed, *columns.dimensions):
        raise InputError("it has too few fields")
    *leading, name, index, time_us, stage, status = (cells[i].strip() for i in columns.fixed)
    stage, status = stage.lower(), status.lower()
    for word, words in ((stage, get_args(Stage)), (status, get_args(Status))):
        if word not in words:
            raise InputError(f"expected one of {', '.join(words)}, found {quote(word)}")
    values: tuple[Value, ...] = tuple(cells[i].strip() for i in columns.dimensions)
    if columns.is_gemm:
        values = tuple(numbers.whole(cells[i]) for i in columns.dimensions)
        if not all(0 < int(value) <= INT64_MAX for value in values):
            raise InputError("M, N, batch and K must be whole numbers from 1 up")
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


def _column_values(cells: set[str], numbers: NumberFormat, is_category: bool) -> dict[str, Value]:
    """Return each cell's value. A column holds whole numbers only if all its cells are such."""
    has_padding = any(cell[:1] == "0" and cell[1:2].isdigit() for cell in cells)
    if not (is_category or has_padding) and all(cell[:1].isdigit() for cell in cells):
        with suppress(InputError):
            return {cell: numbers.whole(cell) for cell in cells}
    truth = {"true": True, "false": False}
    return {cell: truth.get(cell.lower(), cell_text(cell)) for cell in cells}


def _with_values(
    records: Sequence[Record], dimensions: Sequence[Dimension], numbers: NumberFormat
) -> list[Record]:
    columns = [
        _column_values({str(x.values[i]) for x in records}, numbers, bool(dimension.categories))
        for i, dimension in enumerate(dimensions)
    ]
    return [
        x._replace(
            values=tuple(own[str(cell)] for own, cell in zip(columns, x.values, strict=True))
        )
        for x in records
    ]


def _refuse(line: int, cause: str) -> None:
    raise InputError(f"line {line} is damaged ({cause}); mend or remove it") from None


class Parsed(NamedTuple):
    """The rows of a file of timings."""

    columns: Columns
    records: list[Record]
    cut_line: int  # The line of a last row that a kill has cut short, or 0.


def parse_records(
    rows: Iterable[Row],
    columns: Columns,
    numbers: NumberFormat,
    space: Space | None = None,
    on_damage: OnDamage = _refuse,
) -> Parsed:
    """Parse the rows below the header, as problems of `space` if the caller knows it."""
    wanted = columns if space is None else columns.arranged(space)
    records, cut_line = [], 0
    for row in rows:
        try:
            records.append(_parse_record(row.cells, wanted, numbers))
        except InputError as error:
            if not row.ended:
                cut_line = row.line
            elif timings_columns(row.cells) != columns:  # Files that were joined repeat the header.
                on_damage(row.line, str(error))
    if not wanted.is_gemm:
        dimensions = tuple(map(Dimension, wanted.names)) if space is None else space.dimensions
        records = _with_values(records, dimensions, numbers)
    return Parsed(wanted, records, cut_line)


def parse_lines(
    lines: Sequence[str], space: Space | None = None, on_damage: OnDamage = _refuse
) -> Parsed:
    """Parse a whole file, given as lines with their line ends, as `parse_records` does."""
    if (found := find_columns(lines)) is None:
        expected = header_line(space or GEMM).decode().strip()
        raise InputError(f"not written by tune: its first line must be like {expected}")
    csv_file, columns = found
    rows = itertools.islice(csv_file.rows(), 1, None)
    return parse_records(rows, columns, csv_file.numbers, space, on_damage)


def parse_file(path: Path, space: Space | None = None) -> Parsed:
    """Read and parse a file of timings."""
    with open_table(path) as stream:
        lines = lines_of(stream.read())
    return parse_lines(lines, space)


def space_of(names: Sequence[str], records: Iterable[Record]) -> Space:
    """Return the space with these named dimensions that holds the problems of the records."""
    columns = zip(*{record.values for record in records}, strict=True)
    return Space(tuple(map(Dimension.typed, names, columns)))


def stored_constraints(folder: Path) -> tuple[str, ...]:
    """Return the constraints under which the timings in a folder were taken."""
    if not (path := folder / CONSTRAINTS).is_file():
        return ()
    with within(path):
        try:
            stored = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise InputError(f"expected a JSON list of constraints: {error}") from None
        return as_constraints(stored)


def store_constraints(folder: Path, constraints: Sequence[str]) -> None:
    """Keep constraints beside the timings in a folder, so that training on those keeps them too."""
    content, path = json.dumps(list(constraints), indent=2).encode() + b"\n", folder / CONSTRAINTS
    if not constraints:
        path.unlink(missing_ok=True)
    elif not path.exists() or path.read_bytes() != content:
        write_file(path, content, force=True)
