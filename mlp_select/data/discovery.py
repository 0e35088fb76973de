"""Paths, folders and globs to the files in them."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, cast, runtime_checkable

from mlp_select.errors import InputError
from mlp_select.files.text import PathLike, ending, plain_path


@runtime_checkable
class Frame(Protocol):
    """A pandas DataFrame, an Arrow table, or whatever else hands its columns to Arrow."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Paths = PathLike | Iterable[PathLike]
Data = PathLike | Frame | Iterable[PathLike | Frame]

PARQUET_ENDINGS = (".parquet", ".pq")
TRITON_ENDING = ".autotune.json"
_DATA_ENDINGS = (".csv", ".tsv", ".yaml", ".yml", ".log", ".txt", ".out", ".tar", *PARQUET_ENDINGS)


def as_list(paths: Paths) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def paths_and_frames(data: Data) -> tuple[list[PathLike], list[Frame]]:
    is_one = isinstance(data, str | os.PathLike | Frame) or not isinstance(data, Iterable)
    paths: list[PathLike] = []
    frames: list[Frame] = []
    for item in [data] if is_one else cast(Iterable[object], data):
        if isinstance(item, Frame):
            frames.append(item)
        elif isinstance(item, str | os.PathLike):
            paths.append(item)
        else:
            kind = type(item).__name__
            raise InputError(f"expected a path, a DataFrame or an Arrow table, found a {kind}")
    return paths, frames


def _is_data(path: Path) -> bool:
    return ending(path) in _DATA_ENDINGS or plain_path(path).name.lower().endswith(TRITON_ENDING)


def _in_folder(folder: Path) -> Iterator[Path]:
    """Hidden files and selector folders are not data."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if not {"card.yaml", "library.yaml"} <= set(names):
            paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
            yield from filter(_is_data, paths)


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
