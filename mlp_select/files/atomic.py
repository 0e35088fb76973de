"""Writing a file or a folder whole or not at all, and keeping two runs from writing at once."""

import ctypes
import errno
import fcntl
import glob
import os
import shutil
import sys
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from mlp_select.errors import InputError, option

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


# These are Linux's constants for `renameat2`.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


class CopyOf(NamedTuple):
    """An entry of `write_folder` that becomes a copy of a file or folder, with links followed."""

    source: Path


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _without_leftovers(folder: Path, pattern: str) -> Iterator[None]:
    """Remove what killed writers have left in `folder`, unless a live writer may own it.

    Every writer holds a shared lock on the folder, which the system releases when it dies.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for leftover in folder.glob(pattern):
                _remove(leftover)
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _staging_beside(target: Path) -> Iterator[Path]:
    """Yield an unused path beside `target`, and afterwards remove whatever has that path."""
    target.parent.mkdir(parents=True, exist_ok=True)
    stem = f".{target.name[:100]}."
    staging = target.with_name(f"{stem}{uuid.uuid4().hex[:8]}.tmp")
    try:
        with _without_leftovers(target.parent, f"{glob.escape(stem)}{'[0-9a-f]' * 8}.tmp"):
            yield staging
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(target)) from None
    finally:
        _remove(staging)


def _write(path: Path, content: bytes) -> None:
    with path.open("xb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def _exchange(new: Path, old: Path) -> None:
    """Swap two folders: in one step on Linux, and by renames where that is not offered."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if swap and swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE) == 0:
        return
    aside = new.with_suffix(".previous")
    try:
        old.rename(aside)
        new.rename(old)
    finally:
        if aside.exists():
            aside.rename(new if old.exists() else old)


def is_first_process() -> bool:
    """Return whether this process writes files. In a `jax.distributed` job only one does."""
    jax = sys.modules.get("jax")
    return jax is None or jax.process_index() == 0


def resolved(path: Path) -> Path:
    """Return the absolute path behind any symbolic links. It need not exist."""
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise InputError(f"{path}: its symbolic links form a loop") from None
    return path.resolve()


def check_file(path: Path, *, force: bool) -> None:
    """Refuse a path that `write_file` should not write."""
    resolved(path)
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: exists and is not a regular file")
    if path.exists() and not force:
        raise InputError(f"{path}: exists already; pass {option('force', True)} to replace it")


def write_file(path: Path, content: bytes, *, force: bool) -> None:
    """Write a file in one step. Without `force`, an existing file is an error."""
    if not is_first_process():
        return
    check_file(path, force=force)
    replace_file(path, content)


def replace_file(path: Path, content: bytes) -> None:
    """Write a file in one step, in whichever process calls this."""
    target = resolved(path)
    with _staging_beside(target) as staging:
        _write(staging, content)
        staging.replace(target)


def check_folder(path: Path) -> None:
    """Refuse a path that `write_folder` cannot write."""
    target = resolved(path)
    blocker = next(x for x in (path, *target.parents) if x.exists())
    if not blocker.is_dir():
        raise InputError(f"{blocker}: exists and is not a folder")
    if path.exists() and (Path.cwd().is_relative_to(target) or target.is_mount()):
        raise InputError(
            f"{path}: a mount point or the working directory cannot be replaced in one step; "
            "name a folder inside it"
        )


def write_folder(
    path: Path, files: Mapping[str, bytes | Path | CopyOf], *, replaces: Collection[str]
) -> None:
    """Make `path` hold `files`, of which a `Path` becomes a symbolic link to it.

    What the folder holds already stays, except the names in `replaces`.
    """
    target = resolved(path)

    def replaced(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name in replaces and Path(folder) == target]

    with _staging_beside(target) as staging:
        if target.exists():
            shutil.copytree(target, staging, symlinks=True, ignore=replaced, copy_function=os.link)
        else:
            staging.mkdir()
        for name, content in files.items():
            if isinstance(content, Path):
                (staging / name).symlink_to(content)
            elif isinstance(content, CopyOf) and content.source.is_dir():
                shutil.copytree(content.source, staging / name)
            elif isinstance(content, CopyOf):
                shutil.copyfile(content.source, staging / name)
            else:
                _write(staging / name, content)
        if target.exists():
            _exchange(staging, target)
        else:
            staging.rename(target)
