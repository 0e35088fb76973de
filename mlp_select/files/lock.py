"""Keeping two runs from writing to one file or folder at the same time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlp_select.errors import InputError

_LOCK = ".mlp-select.lock"


@contextmanager
def exclusive(folder: Path, name: str = "") -> Iterator[None]:
    """Hold `folder`, or its file `name`, for this process alone, or refuse at once.

    A killed process lets go. The lock is a file of its own, so what it guards may be replaced.
    """
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / (f".{name[:100]}{_LOCK}" if name else _LOCK)
    with path.open("ab") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file between the opening and the locking.
            is_held = os.path.samestat(os.fstat(stream.fileno()), path.stat())
        except (BlockingIOError, FileNotFoundError):
            is_held = False
        if not is_held:
            raise InputError(f"{folder / name}: another run is writing to it")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
