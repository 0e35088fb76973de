"""Opening a file, plain or compressed, within the size limits."""

import gzip
import hashlib
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

from mlp_select import limits
from mlp_select.errors import InputError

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
