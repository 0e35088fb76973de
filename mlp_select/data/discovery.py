"""Finding the files that the paths, folders and globs of a command stand for."""

import glob
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, cast, runtime_checkable

from mlp_select.data.timings import is_set_aside
from mlp_select.errors import InputError, first_few
from mlp_select.files.text import PathLike, ending, plain_path

log = logging.getLogger(__name__)


@runtime_checkable
class Frame(Protocol):
    """A pandas DataFrame, an Arrow table, or any other table that Arrow can read."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Paths = PathLike | Iterable[PathLike]
Data = PathLike | Frame | Iterable[PathLike | Frame]

PARQUET_ENDINGS = (".parquet", ".pq")
YAML_ENDINGS = (".yaml", ".yml")
TABLE_ENDINGS = (".csv", ".tsv")
TRITON_ENDING = ".autotune.json"
_LOG_ENDINGS = (".log", ".txt", ".out", ".err")
_DATA_ENDINGS = (*TABLE_ENDINGS, *YAML_ENDINGS, *PARQUET_ENDINGS, *_LOG_ENDINGS, ".tar")


def as_list(paths: Paths) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def source_name(source: PathLike | Frame) -> str:
    """Return what messages call a file or a table in memory."""
    return f"the {type(source).__name__}" if isinstance(source, Frame) else str(source)


def paths_and_frames(data: Data) -> tuple[list[PathLike], list[Frame]]:
    """Separate the paths in `data` from the tables in memory."""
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
    is_tuned = path.name.startswith("E=") and ending(path) == ".json"  # vLLM names its files so.
    is_cache = plain_path(path).name.lower().endswith(TRITON_ENDING)
    return ending(path) in _DATA_ENDINGS or is_cache or is_tuned


def _in_folder(folder: Path) -> Iterator[Path]:
    """Yield the files that may hold data, but no hidden files and nothing of selector folders."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if "card.yaml" not in names or {"library.yaml", "weights.npz"}.isdisjoint(names):
            paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
            yield from filter(_is_data, paths)


def find_files(paths: Paths) -> dict[Path, bool]:
    """Return each file once, with whether the user named it and not just a folder above it.

    What `tune --restart` has set aside is left out, unless it is named without its successor.
    """
    found: dict[Path, tuple[Path, bool]] = {}
    for given in map(os.path.expanduser, as_list(paths)):
        matches = [given] if Path(given).exists() else sorted(glob.glob(given, recursive=True))  # noqa: PTH207
        if not matches:
            raise InputError(f"{given}: no such file or folder")
        for match in map(Path, matches):
            for path in _in_folder(match) if match.is_dir() else [match]:
                found.setdefault(path.resolve(), (path, not match.is_dir()))

    def stays_aside(path: Path, is_named: bool) -> bool:
        successor = path.with_name(f"{path.name.partition('-')[0]}.csv")
        return is_set_aside(path) and (not is_named or successor.resolve() in found)

    files = dict(found.values())
    if aside := [path for path, is_named in files.items() if stays_aside(path, is_named)]:
        log.warning("passing over %s, which a restart of tune has set aside", first_few(aside))
    return {path: is_named for path, is_named in files.items() if path not in aside}
