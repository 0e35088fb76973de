"""Paths, folders and globs to the files in them."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from mlp_select.errors import InputError
from mlp_select.files.text import PathLike, ending

Paths = PathLike | Iterable[PathLike]

_DATA_ENDINGS = (".csv", ".tsv", ".yaml", ".yml", ".log", ".txt", ".out", ".tar")


def as_list(paths: Paths) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def _in_folder(folder: Path) -> Iterator[Path]:
    """Hidden files and selector folders are not data."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if not {"card.yaml", "library.yaml"} <= set(names):
            paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
            yield from (path for path in paths if ending(path) in _DATA_ENDINGS)


def find_files(paths: Paths) -> dict[Path, bool]:
    """Each file once, and whether the user named it, as against a folder that holds it."""
    found: dict[Path, tuple[Path, bool]] = {}
    for given in map(os.path.expanduser, as_list(paths)):
        matches = [given] if Path(given).exists() else sorted(glob.glob(given, recursive=True))  # noqa: PTH207
        if not matches:
            raise InputError(f"{given}: no such file or folder")
        for match in map(Path, matches):
            for path in _in_folder(match) if match.is_dir() else [match]:
                found.setdefault(path.resolve(), (path, not match.is_dir()))
    return dict(found.values())
