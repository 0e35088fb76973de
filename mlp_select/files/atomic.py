"""Writing a file or a folder whole or not at all, whatever interrupts it."""

import ctypes
import errno
import os
import shutil
import sys
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mlp_select.errors import InputError, option

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def _staging_beside(target: Path) -> Iterator[Path]:
    """An unused name on the same file system. What has that name afterwards is removed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    staging = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield staging
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(target)) from None
    finally:
        if staging.is_dir():
            shutil.rmtree(staging, ignore_errors=True)
        else:
            staging.unlink(missing_ok=True)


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
    """Whether this process is the one that writes. In a `jax.distributed` job only one does."""
    jax = sys.modules.get("jax")
    return jax is None or jax.process_index() == 0


def resolved(path: Path) -> Path:
    """The absolute path behind any symbolic links. It need not exist."""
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
    if not is_first_process():
        return
    check_file(path, force=force)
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
    path: Path, files: Mapping[str, bytes | Path], *, replaces: Collection[str]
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
            else:
                _write(staging / name, content)
        if target.exists():
            _exchange(staging, target)
        else:
            staging.rename(target)
