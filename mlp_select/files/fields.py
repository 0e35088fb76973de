"""The fields of a line of text: splitting it, and reading names and numbers from the parts."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

from mlp_select.errors import InputError, quote

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"))
_FORMULA_MARKS = ("=", "+", "-", "@")  # A spreadsheet runs a cell that starts with one of these.
TEXT_MARK = "'"  # A spreadsheet shows a cell that starts with this as text.


class Row(NamedTuple):
    """One row of a CSV file."""

    line: int
    cells: list[str]
    ended: bool  # False for a last row with no line end, which may have been cut short.


def key(cell: str) -> str:
    """Return a column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", cell[:80]).lower()


def split(lines: Iterator[str], separator: str) -> Iterator[Row]:
    """Yield the rows that hold anything. A line without quotes takes the faster `str.split`."""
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


def whole(text: str) -> int:
    """Parse a dimension or a count. `4096.0` is accepted, but `1.28E+05` has lost digits."""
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
    """Parse a number as a program prints it. Empty text gives NaN."""
    try:
        return float(text.replace("(ind)", "") or "nan")
    except ValueError:
        raise InputError(f"expected a number, found {quote(text)}") from None


def plain_spaces(text: str) -> str:
    """Strip the text, make every kind of space a plain one, and drop invisible characters."""
    if not text.isascii():
        text = "".join(" " if x.isspace() else x for x in text.translate(_INVISIBLE))
    return text.strip()


def text_cell(text: str, *, marked: bool = False) -> str:
    """Return a cell that stays text in a spreadsheet and on one line. `cell_text` undoes this.

    With `marked`, it always gets the mark of text, so that no reader takes it for anything else.

    >>> print(text_cell("fp16"), text_cell("=1+1"), text_cell("07", marked=True), text_cell(" a"))
    fp16 '=1+1 '07 '" a"
    """
    if not text.isprintable() or text != text.strip() or (marked and text.startswith('"')):
        return TEXT_MARK + json.dumps(text)
    return TEXT_MARK + text if marked or text.startswith((*_FORMULA_MARKS, TEXT_MARK)) else text


def cell_text(cell: str) -> str:
    """Return the text that `text_cell` wrote."""
    text = plain_spaces(cell)
    if text.startswith(f'{TEXT_MARK}"'):
        with suppress(ValueError):
            return json.loads(text.removeprefix(TEXT_MARK))
    return text.removeprefix(TEXT_MARK)
