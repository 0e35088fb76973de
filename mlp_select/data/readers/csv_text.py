"""A CSV as people save it: finding the header row, and reading its numbers."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlp_select.errors import InputError, quote
from mlp_select.files.text import read_lines
from mlp_select.gemm.sizes import Size

HEADER_LINES = 50  # the header must be among this many lines that hold anything
_HEADER_START = 1000  # characters, which nearly always tell; a whole header can be megabytes
_SEPARATORS = ",;\t|"
BLANK = frozenset({"", "-", "na", "n/a", "#n/a", "null", "none"})
_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 may be 1234 or 1.234
_SPACES = re.compile(r"(?<=\d)[ '\u00a0\u202f](?=\d{3})")


def _number_pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:\{group}\d{{3}})+|\d*)"
    return re.compile(rf"[-+]?{whole}(?:\{mark}\d*)?(?:[eE][-+]?\d+)?")


_WRITTEN_WITH = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class NotANumber(InputError):
    """A cell holds words."""


class Row(NamedTuple):
    line: int
    cells: list[str]
    ended: bool  # by a line end


def key(cell: str) -> str:
    """A header cell without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", cell[:80]).lower()


def is_blank(cell: str) -> bool:
    return cell.strip().lower() in BLANK


def split(lines: Iterator[str], separator: str) -> Iterator[Row]:
    """The rows that hold anything. A line without quotes needs only the faster `str.split`."""
    number, last = 0, ""

    def counted() -> Iterator[str]:
        nonlocal number, last
        for last in lines:
            number += 1
            yield last

    for line in (rest := counted()):
        try:
            quoted = csv.reader(
                itertools.chain([line], rest), delimiter=separator, skipinitialspace=True
            )
            cells = next(quoted) if '"' in line else line.rstrip("\n").split(separator)
        except csv.Error as error:
            raise InputError(f"line {number}: not valid CSV: {error}") from None
        if any(map(str.strip, cells)):
            yield Row(number, cells, last.endswith("\n"))


@dataclass(frozen=True)
class NumberFormat:
    """How the numbers of one file are written."""

    separator: str = ","
    rows: Callable[[], Iterable[Row]] = tuple  # the file's, read only if a cell leaves a doubt

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The mark of the first number in the file that can be read in only one way."""
        for row in self.rows():
            for cell in map(str.strip, row.cells):
                if ("." in cell or "," in cell) and not _EITHER_MARK.fullmatch(cell):
                    marks = [x for x, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(cell)]
                    if len(marks) == 1 and len(cell) > 1:
                        return marks[0]
        return None

    def _plain(self, cell: str) -> str:
        """A number's text with a decimal point and no grouping."""
        text = _SPACES.sub("", cell.strip()).replace("\u2212", "-")
        if "," not in text and ("." not in text or self.separator == ","):
            return text
        usual = "," if self.separator == ";" else "."
        mark = self._decimal_mark or usual
        if not self._decimal_mark and usual not in text and _EITHER_MARK.fullmatch(text):
            raise InputError(
                f"{quote(cell)} could have a decimal mark or a thousands separator; "
                "save the file without thousands separators"
            )
        if _WRITTEN_WITH[mark].fullmatch(text):
            return text.replace("," if mark == "." else ".", "").replace(",", ".")
        if any(pattern.fullmatch(text) for pattern in _WRITTEN_WITH.values()):
            raise InputError(f"{quote(cell)} is not a number with the file's decimal mark '{mark}'")
        return text

    def number(self, cell: str) -> float | None:
        """None for a cell that is blank."""
        if is_blank(cell):
            return None
        text = self._plain(cell)
        try:
            return float(text.replace("(ind)", ""))
        except ValueError:
            raise NotANumber(f"expected a number, found {quote(cell)}") from None

    def is_number(self, cell: str) -> bool:
        """Also if it could be read in two ways."""
        try:
            return self.number(cell) is not None
        except InputError as error:
            return not isinstance(error, NotANumber)

    def row(self, cells: Sequence[str]) -> tuple[np.ndarray, int, dict[int, InputError]]:
        """The cells of a row; how many are NaN for want of a number; and why, if not blank."""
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
        """1,024 can be a whole number in only one way, whatever the other cells say."""
        if (text := cell.strip()).isdigit():
            return whole(text)
        is_grouped = "," in text if self.separator == "," else not text.endswith("000")
        if is_grouped and _EITHER_MARK.fullmatch(text) and not self._decimal_mark:
            return whole(re.sub("[.,]", "", text))
        return whole(self._plain(cell))

    def size(self, cells: Sequence[str], columns: Sequence[int | None]) -> Size:
        """(M, N, batch, K) from these columns. A batch that is absent or blank is 1."""
        m, n, batch, k = ("" if i is None else cells[i] for i in columns)
        return self.whole(m), self.whole(n), self.whole(batch.strip() or "1"), self.whole(k)


@dataclass(frozen=True)
class CsvFile:
    path: Path
    separator: str
    header_line: int
    keys: list[str]  # of the header's short cells

    def rows(self) -> Iterator[Row]:
        """The header, then the rest."""
        lines = enumerate(read_lines(self.path), start=1)
        return split((x if i >= self.header_line else "\n" for i, x in lines), self.separator)

    @cached_property
    def numbers(self) -> NumberFormat:
        return NumberFormat(self.separator, self.rows)


def whole(text: str) -> int:
    """A dimension or a count. `4096.0` is fine; `1.28E+05` has lost digits."""
    if text.isascii() and text.isdigit() and len(text) < 40:
        return int(text)
    try:
        number = Decimal(text)
    except InvalidOperation:
        number = Decimal("nan")
    if not number.is_finite() or number.adjusted() > 40 or number != number.to_integral_value():
        raise InputError(f"expected a whole number, found {quote(text)}")
    if number.as_tuple().exponent > 0 and "." in text:  # type: ignore[operator]
        raise InputError(f"{quote(text)} may have been rounded; save whole numbers in full")
    return int(number)


def log_number(text: str) -> float:
    """A number as a program prints it. Nothing is NaN."""
    try:
        return float(text.replace("(ind)", "") or "nan")
    except ValueError:
        raise InputError(f"expected a number, found {quote(text)}") from None


def find_header(path: Path, is_header: Callable[[list[str]], bool]) -> CsvFile | None:
    """The first line, and the separator, that give a row of keys that `is_header` accepts."""
    lines = enumerate(read_lines(path), start=1)
    filled = ((i, line) for i, line in lines if line.strip(f" \n{_SEPARATORS}"))
    for number, line in itertools.islice(filled, HEADER_LINES):
        for raw, separator in itertools.product((line[:_HEADER_START], line), _SEPARATORS):
            keys = [key(cell) for cell in raw.split(separator) if len(cell) < 80]
            if is_header(keys):
                return CsvFile(path, separator, number, keys)
    return None


def fitted(row: Row, width: int) -> list[str] | None:
    """The cells of a row under a header of `width` columns, or None if the row is cut short."""
    if any(cell.strip() for cell in row.cells[width:]):
        raise InputError(
            f"{len(row.cells)} fields under a header of {width}; "
            "is there a decimal comma or a separator without quotes?"
        )
    return row.cells if len(row.cells) >= width else None


def header_cells(row: Row) -> list[str]:
    """Stripped, and without the empty cells that end it."""
    cells = [cell.strip() for cell in row.cells]
    while not cells[-1]:
        cells.pop()
    return cells
