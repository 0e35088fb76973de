"""MessagePack files, plain or as one zlib stream, within the limits."""

import gc
import zlib
from collections.abc import Sized
from pathlib import Path
from typing import Any, TypeVar

import msgpack

from mlp_select import limits
from mlp_select.errors import InputError
from mlp_select.files.text import ending, read_bytes

Container = TypeVar("Container", bound=Sized)

ZLIB = ".zlib"
_ENDINGS = (".dat", ".msgpack")


def is_packed(path: Path) -> bool:
    """Return whether a file is named as MessagePack."""
    return ending(path.with_suffix("") if path.suffix.lower() == ZLIB else path) in _ENDINGS


def unpack(content: bytes) -> Any:
    """Parse MessagePack, and refuse it as soon as it passes the limits."""
    values = 0

    def counted(collection: Container) -> Container:
        nonlocal values
        values += len(collection) + 1
        if values > limits.PACKED_VALUES:
            limits.check(values, limits.PACKED_VALUES, "values")
        return collection

    collecting = gc.isenabled()
    gc.disable()  # Nothing here is garbage, and looking for some takes half of the time.
    try:
        return msgpack.unpackb(
            content,
            max_array_len=limits.WEIGHTS,
            max_map_len=limits.WEIGHTS,
            strict_map_key=False,
            list_hook=counted,
            object_hook=counted,
        )
    except (ValueError, TypeError) as error:
        raise InputError(f"not valid MessagePack: {error or 'malformed or too deep'}") from None
    finally:
        if collecting:
            gc.enable()


def _inflated(content: bytes) -> bytes:
    stream = zlib.decompressobj()
    try:
        plain = stream.decompress(content, limits.DOCUMENT_BYTES + 1)
    except zlib.error as error:
        raise InputError(f"not a zlib stream: {error}") from None
    limits.check(len(plain), limits.DOCUMENT_BYTES, "bytes once decompressed")
    if not stream.eof:
        raise InputError("the zlib stream is cut short")
    return plain


def packed_bytes(path: Path) -> bytes:
    """Return the MessagePack in a file, which may be compressed."""
    content = read_bytes(path)
    return _inflated(content) if path.suffix.lower() == ZLIB else content


def read_packed(path: Path) -> Any:
    """Read a MessagePack file, which may be compressed."""
    return unpack(packed_bytes(path))


def pack(document: object, name: str) -> bytes:
    """Return a document as MessagePack, compressed if the file's name asks for that."""
    content: bytes = msgpack.packb(document)
    return zlib.compress(content) if name.lower().endswith(ZLIB) else content
