"""A CSV as people save it: finding the header row, and reading its numbers."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mlp_select.errors import InputError, quote
from mlp_select.files.text import Row, key, plain_spaces, read_lines, split, whole
from mlp_select.problems.dimensions import Dimension
from mlp_select.problems.sizes import Size

HEADER_LINES = 50  # The header must be among this many lines that hold anything.
_HEADER_START = 1000  # This many characters nearly always tell. A header can be megabytes.
_SEPARATORS = ",;\t|"
BLANK = frozenset({"", "-", "na", "n/a", "#n/a", "null", "none"})
_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 may be 1234 or 1.234.
# A dimension with this many distinct numbers for each word is a number, and the words are typing
# errors. One such as `window`, with "none", 128 and 256, is a category.
_NUMBERS_FOR_EACH_WORD = 5
_LOST_NUMBER = re.compile(r"#[\w/]+[!?]|#?n/?a|null|-", re.IGNORECASE)  # It is no such word.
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
        """Return a number's text with a decimal point and no grouping."""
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
        if is_grouped and _EITHER_MARK.fullmatch(text) and not self._decimal_mark:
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

    path: Path
    separator: str
    header_line: int
    keys: list[str]  # These are the `key`s of the header's short cells.
    is_header: Callable[[list[str]], bool]  # It tells a further header by its keys.

    def rows(self) -> Iterator[Row]:
        """Yield the header, and then the other rows."""
        lines = enumerate(read_lines(self.path), start=1)
        return split((x if i >= self.header_line else "\n" for i, x in lines), self.separator)

    @cached_property
    def numbers(self) -> NumberFormat:
        return NumberFormat(self.separator, self.rows)


def find_header(path: Path, is_header: Callable[[list[str]], bool]) -> CsvFile | None:
    """Find the first line, and its separator, whose keys `is_header` accepts."""
    lines = enumerate(read_lines(path), start=1)
    filled = ((i, line) for i, line in lines if line.strip(f" \n{_SEPARATORS}"))
    for number, line in itertools.islice(filled, HEADER_LINES):
        for raw, separator in itertools.product((line[:_HEADER_START], line), _SEPARATORS):
            keys = [key(cell) for cell in raw.split(separator) if len(cell) < 80]
            if is_header(keys):
                return CsvFile(path, separator, number, keys, is_header)
    return None


def check_width(row: Row, width: int) -> None:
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
