"""Reading text: opening a file within the size limits, and the fields and numbers of its lines."""

import csv
import gzip
import hashlib
import io
import itertools
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import IO, Any, NamedTuple

from mlp_select import limits
from mlp_select.errors import InputError, quote

PathLike = str | os.PathLike[str]

_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {".xz": lzma.open, ".gz": gzip.open}
_ENCODING = "utf-8-sig"


class NotText(InputError):
    """A file is not UTF-8."""


def plain_path(path: Path) -> Path:
    """Return the path without the ending of a compressor."""
    return path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path


def ending(path: Path) -> str:
    return plain_path(path).suffix.lower()


@contextmanager
def open_stream(path: Path, limit: int) -> Iterator[IO[bytes]]:
    """Open a file of at most `limit` bytes. The caller must limit what it decompresses to."""
    try:
        if path.exists() and not path.is_file():
            raise InputError("not a regular file")
        limits.check(path.stat().st_size, limit, "bytes")
        decompress = _DECOMPRESSORS.get(path.suffix.lower())
        with decompress(path) if decompress else path.open("rb") as stream:
            yield stream
    except UnicodeDecodeError:
        raise NotText("not UTF-8 text; save it with the UTF-8 encoding") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def _opened(path: Path, limit: int) -> Iterator[IO[bytes]]:
    """Open a file, after checking that it is within the limits once decompressed too."""
    with open_stream(path, limit) as stream:
        if plain_path(path) != path:
            limit = min(limit, limits.DOCUMENT_BYTES)
            size = stream.seek(limit + 1)  # Seeking decompresses, but keeps nothing in memory.
            limits.check(size, limit, "bytes once decompressed")
            stream.seek(0)
        yield stream


def open_table(path: Path) -> AbstractContextManager[IO[bytes]]:
    """Open a table or a log, which may be larger than a file that is read whole."""
    return _opened(path, limits.TABLE_BYTES)


def read_bytes(path: Path) -> bytes:
    with _opened(path, limits.DOCUMENT_BYTES) as stream:
        return stream.read()


def read_text(path: Path, *, limit: int = limits.DOCUMENT_BYTES, first: int = -1) -> str:
    """Return the text of a file, or its `first` characters, with `\\n` for every line end."""
    with _opened(path, limit) as stream, io.TextIOWrapper(stream, _ENCODING) as text:
        return text.read(first)


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a file. Only a last line that has no line end lacks the `\\n`."""
    with _opened(path, limits.TABLE_BYTES) as stream, io.TextIOWrapper(stream, _ENCODING) as text:
        while line := text.readline(limits.LINE_CHARACTERS + 1):
            limits.check(len(line), limits.LINE_CHARACTERS, "characters in one line")
            yield line


def sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def without_colours(line: str) -> str:
    """Remove a terminal's colour codes from a line."""
    return re.sub(r"\x1b\[[\d;]*m", "", line) if "\x1b" in line else line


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
