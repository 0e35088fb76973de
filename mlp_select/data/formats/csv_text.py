"""A CSV as people save it: its header row, its whole rows, and its numbers.

Every CSV goes through here, whether it holds timings, a workload, or is one of our own files. Only
a large table that needs no tidying is then parsed by pyarrow, which is faster.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlp_select.data.notes import ReadLog
from mlp_select.errors import InputError, quote
from mlp_select.files.text import Row, key, plain_spaces, read_lines, split, whole
from mlp_select.problems.sizes import Size
from mlp_select.problems.space import Dimension

HEADER_LINES = 50  # The header must be among this many lines that hold anything.
_HEADER_START = 1000  # This many characters nearly always tell. A header can be megabytes.
LONGEST_METADATA = 40  # In Tensile's wide CSV, only a kernel has a name this long.
_SEPARATORS = ",;\t|"
BLANK = frozenset({"", "-", "na", "n/a", "#n/a", "null", "none"})
_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 may be 1234 or 1.234.
# A dimension with this many distinct numbers for each word is a number, and the words are typing
# errors. One such as `window`, with "none", 128 and 256, is a category.
_NUMBERS_FOR_EACH_WORD = 5
_LOST_NUMBER = re.compile(r"#[\w/]+[!?]|#?n/?a|null|-", re.IGNORECASE)  # It is no such word.
_ROWS_FOR_A_MARK = 10_000  # A second decimal mark is looked for in this many rows.
_SPACES = re.compile(r"(?<=\d)[ '\u00a0\u202f](?=\d{3})")


def _number_pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:\{group}\d{{3}})+|\d*)"
    return re.compile(rf"[-+]?{whole}(?:\{mark}\d*)?(?:[eE][-+]?\d+)?")


_WRITTEN_WITH = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class NotANumber(InputError):
    """A cell holds words where a number belongs."""


def is_blank(cell: str) -> bool:
    return cell.strip().lower() in BLANK


@dataclass(frozen=True)
class NumberFormat:
    """How the numbers of one file are written."""

    separator: str = ","
    rows: Callable[[], Iterable[Row]] = tuple  # They are read only if a cell leaves a doubt.

    @cached_property
    def _marks(self) -> tuple[list[str], bool]:
        """The decimal marks of the numbers that can be read in only one way, in order.

        With them comes whether the first of them also settles a number such as 1,234. If the file
        has both marks, only the columns with such numbers count, since others may not be used.
        """
        by_column: dict[int, dict[str, None]] = defaultdict(dict)
        marks: dict[str, None] = {}
        doubtful = set()
        for count, row in enumerate(self.rows()):
            if marks and count > _ROWS_FOR_A_MARK:
                break
            for i, cell in enumerate(map(str.strip, row.cells)):
                if _EITHER_MARK.fullmatch(cell):
                    doubtful.add(i)
                elif ("." in cell or "," in cell) and len(cell) > 1:
                    fitting = [x for x, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(cell)]
                    if len(fitting) == 1:
                        marks[fitting[0]] = by_column[i][fitting[0]] = None
        own = {mark for i in doubtful for mark in by_column[i]}
        return (list(own), True) if len(own) == 1 else (list(marks), len(marks) == 1)

    def _plain(self, cell: str) -> str:
        """Return a number's text with a decimal point and no grouping."""
        text = _SPACES.sub("", cell.strip()).replace("\u2212", "-")
        if "," not in text and ("." not in text or self.separator == ","):
            return text
        usual = "," if self.separator == ";" else "."
        marks, is_settled = self._marks
        mark = marks[0] if marks else usual
        if not is_settled and (marks or usual not in text) and _EITHER_MARK.fullmatch(text):
            advice = "with one decimal mark" if marks else "without thousands separators"
            raise InputError(
                f"{quote(cell)} could have a decimal mark or a thousands separator; "
                f"save the file {advice}"
            )
        if _WRITTEN_WITH[mark].fullmatch(text):
            return text.replace("," if mark == "." else ".", "").replace(",", ".")
        if any(pattern.fullmatch(text) for pattern in _WRITTEN_WITH.values()):
            raise InputError(f"{quote(cell)} is not a number with the file's decimal mark '{mark}'")
        return text

    def number(self, cell: str) -> float | None:
        """Parse a cell. A blank one gives None."""
        if is_blank(cell):
            return None
        text = self._plain(cell)
        try:
            return float(text.replace("(ind)", ""))
        except ValueError:
            raise NotANumber(f"expected a number, found {quote(cell)}") from None

    def is_number(self, cell: str) -> bool:
        """Return whether a cell is a number, even one that could be read in two ways."""
        try:
            return "_" not in cell and self.number(cell) is not None
        except InputError as error:
            return not isinstance(error, NotANumber)

    def row(self, cells: Sequence[str]) -> tuple[np.ndarray, int, dict[int, InputError]]:
        """Parse a row. Return its values, how many cells hold none, and the error of each."""
        if self.separator == ",":
            with suppress(ValueError):
                return np.array(cells, np.float64), 0, {}
        values: list[float | None] = []
        faults = {}
        for i, cell in enumerate(cells):
            try:
                values.append(self.number(cell))
            except InputError as error:
                values.append(None)
                faults[i] = error
        return np.array(values, np.float64), values.count(None), faults

    def whole(self, cell: str) -> int:
        """Parse a whole number. 1,024 can be one in only one way, whatever other cells say."""
        if (text := cell.strip()).isdigit():
            return whole(text)
        is_grouped = "," in text if self.separator == "," else not text.endswith("000")
        if is_grouped and _EITHER_MARK.fullmatch(text) and not self._marks[1]:
            return whole(re.sub("[.,]", "", text))
        return whole(self._plain(cell))

    def size(self, cells: Sequence[str], columns: Sequence[int | None]) -> Size:
        """Parse (M, N, batch, K) from these columns. A batch that is absent or blank is 1."""
        m, n, batch, k = ("" if i is None else cells[i] for i in columns)
        return self.whole(m), self.whole(n), self.whole_or_one(batch), self.whole(k)

    def whole_or_one(self, cell: str) -> int:
        """Parse a batch or a count, which is 1 if the cell is blank."""
        return 1 if is_blank(cell) else self.whole(cell)

    def dimension(self, name: str, cells: Collection[str]) -> Dimension:
        """Return the dimension that has these distinct cells: a whole number or a category."""
        filled = set(map(plain_spaces, cells)) - {""}
        numbers = sum(map(self.is_number, filled))
        words = len(filled) - numbers - sum(bool(_LOST_NUMBER.fullmatch(x)) for x in filled)
        is_number = numbers >= max(_NUMBERS_FOR_EACH_WORD * words, bool(filled))
        return Dimension(name) if is_number else Dimension.of(name, filled)

    def encoded(self, dimension: Dimension, cell: str) -> int:
        """Parse the value of a named dimension, and return its code."""
        if dimension.categories:
            return dimension.encode(plain_spaces(cell))
        try:
            number = self.whole(cell)
        except InputError:
            dimension.encode(cell)  # This raises the better message, which says what is allowed.
            raise
        return dimension.encode(number)


@dataclass(frozen=True)
class CsvFile:
    """A CSV whose header has been found."""

    source: Path | Sequence[str]  # A file, or its lines.
    separator: str
    header_line: int
    keys: list[str]  # These are the `key`s of the header's short cells.
    is_header: Callable[[list[str]], bool]  # It tells a further header by its keys.
    has_line_breaks: bool = True  # If no cell has one, then a stray quote spoils only its own row.

    def lines(self) -> Iterator[str]:
        """Yield every line, including those above the header."""
        return _lines(self.source)

    def rows(self) -> Iterator[Row]:
        """Yield the header, and then the other rows."""
        lines = enumerate(self.lines(), start=1)
        from_header = (x if i >= self.header_line else "\n" for i, x in lines)
        return (split if self.has_line_breaks else _split_each)(from_header, self.separator)

    @cached_property
    def numbers(self) -> NumberFormat:
        return NumberFormat(self.separator, self.rows)


def _lines(source: Path | Sequence[str]) -> Iterator[str]:
    return read_lines(source) if isinstance(source, Path) else iter(source)


def _split_each(lines: Iterator[str], separator: str) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        try:
            yield from (row._replace(line=number) for row in split(iter([line]), separator))
        except InputError:
            yield Row(number, [line], line.endswith("\n"))


def find_header(
    source: Path | Sequence[str], is_header: Callable[[list[str]], bool]
) -> CsvFile | None:
    """Find the first line, and its separator, whose keys `is_header` accepts."""
    lines = enumerate(_lines(source), start=1)
    filled = ((i, line) for i, line in lines if line.strip(f" \n{_SEPARATORS}"))
    for number, line in itertools.islice(filled, HEADER_LINES):
        for raw, separator in itertools.product((line[:_HEADER_START], line), _SEPARATORS):
            keys = [key(cell) for cell in raw.split(separator) if len(cell) < 80]
            if is_header(keys):
                return CsvFile(source, separator, number, keys, is_header)
    return None


def _check_width(row: Row, width: int) -> None:
    """Refuse a row that has more fields than its header."""
    if len(row.cells) > width and any(cell.strip() for cell in row.cells[width:]):
        raise InputError(
            f"line {row.line}: {len(row.cells)} fields under a header of {width}; "
            "is there a decimal comma or a separator without quotes?"
        )


def header_cells(row: Row) -> list[str]:
    """Return the stripped cells of a header, without the empty ones at its end."""
    cells = [cell.strip() for cell in row.cells]
    while not cells[-1]:
        cells.pop()
    return cells


def is_tensile_header(keys: Sequence[str]) -> bool:
    """Return whether these are the keys of the header of Tensile's wide CSV."""
    return "sizei" in keys and "sizej" in keys


def _tensile_header(row: Row, log: ReadLog) -> list[str] | None:
    """Return the header in a row, if any. A run appended to a cut line starts within that line."""
    if "sizei" not in "".join(row.cells).replace(" ", "").lower():
        return None
    if not is_tensile_header([key(cell) for cell in row.cells if len(cell) < LONGEST_METADATA]):
        return None
    cells = header_cells(row)
    glued = (i for i, x in enumerate(cells) if re.fullmatch(r"[-+.\de]*GFlops(PerCU)?", x))
    if (start := next(glued, 0)) and re.fullmatch(r"[-+.\de]+", cells[0]):
        log.add("cut_row", row.line)
        cells = cells[start:]
    return [re.sub(r"^[-+.\de\s]+(?=GFlops)", "", cells[0]), *cells[1:]]


def _header_in(row: Row, csv_file: CsvFile, log: ReadLog) -> list[str] | None:
    """Return the cells of a row that is a further header."""
    if is_tensile_header(csv_file.keys):
        return _tensile_header(row, log)
    has_number = any(cell.strip().isdigit() for cell in row.cells)
    is_header = not has_number and csv_file.is_header(list(map(key, row.cells)))
    return header_cells(row) if is_header else None


# Given a header, this counts the fields up to the problem and the kernel, and then those up to the
# last measurement.
Needed = Callable[[Sequence[str]], tuple[int, int]]


def _whole_rows(csv_file: CsvFile, needed_in: Needed, log: ReadLog) -> Iterator[tuple[Row, Row]]:
    """Yield each row with the header above it, both with the same number of cells.

    Some programs leave out the last columns of a row where they do not apply. Such a row is whole
    if it has every column that is needed. If it has no line end, it must also be as long as an
    earlier row, since a killed run can stop anywhere. Rows that recur with a number but without
    the measurement were not cut either. They are an error, as it is unknown what they lack.
    """
    rows = csv_file.rows()
    header = next(rows)
    log.add("cut_row", header.line, not header.ended and is_tensile_header(csv_file.keys))
    header = header._replace(cells=header_cells(header))
    extent, line_of_width = None, dict[int, int]()
    for row in rows:
        if cells := _header_in(row, csv_file, log):
            log.add("repeated_header" if row.ended else "cut_row", row.line)
            if cells != header.cells:
                header, extent, line_of_width = row._replace(cells=cells), None, {}
            continue
        if (own := len(row.cells)) != (width := len(header.cells)):
            _check_width(row, width)
            named, needed = extent = extent or needed_in(header.cells)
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


class TextTable(NamedTuple):
    """The rows under one header, as text. There is at least one."""

    header: list[str]
    rows: Iterable[Row]
    header_line: int = 0  # A table in memory has no lines.
    numbers: NumberFormat = NumberFormat()

    @property
    def place_of_header(self) -> str:
        return f"line {self.header_line}" if self.header_line else "the header"


def text_tables(csv_file: CsvFile, needed: Needed, log: ReadLog) -> Iterator[TextTable]:
    """Yield a table for each header in the file, since runs may have been appended to it."""
    for header, pairs in itertools.groupby(_whole_rows(csv_file, needed, log), lambda x: x[0]):
        rows = (row for _, row in pairs)
        yield TextTable(header.cells, rows, header.line, csv_file.numbers)
