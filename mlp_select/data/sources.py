"""What a user says about data: the paths, folders and globs that hold it, and how to read it."""

import glob
import logging
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, cast, runtime_checkable

from mlp_select.data.formats.units import UNITS
from mlp_select.data.timings import is_set_aside
from mlp_select.errors import InputError, first_few, names_flags, option, within
from mlp_select.files.text import PathLike, ending, key, plain_path
from mlp_select.problems.space import Dimension, Space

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
    is_tuned = path.name.startswith(("E=", "N=")) and ending(path) == ".json"  # These are vLLM's.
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


Names = str | Sequence[str]


def names_in(given: Names | None) -> list[str]:
    """Return the names in a list, in a text with commas, or in a list of such texts."""
    items = [given] if isinstance(given, str) else given or ()
    return [name.strip() for item in items for name in str(item).split(",") if name.strip()]


def names_option(name: str, names: Sequence[str]) -> str:
    """Return an option with a list of names, as this caller would write it."""
    is_flag = names_flags()
    return f"{option(name)} {shlex.quote(','.join(names))}" if is_flag else option(name, [*names])


def readings_error(cause: str, readings: Mapping[str, Mapping[str, Sequence[str]]]) -> InputError:
    """Return the error for data that can be read in several ways, with the options for each."""
    separator = " " if names_flags() else ", "
    lines = (
        f"\n  {meaning}: {separator.join(names_option(x, y) for x, y in options.items() if y)}"
        for meaning, options in readings.items()
    )
    return InputError(f"{cause}.{''.join(lines)}")


@dataclass(frozen=True, eq=False)
class ReadOptions:
    """The options of `read_benchmarks`, which explains each. They are also the commands' flags."""

    unit: str | None = None
    problem_type: str | None = None
    gpu: str | None = None
    exclude: str | Paths = ()
    solutions: Paths = ()
    workload: PathLike | Frame | None = None
    library: PathLike | None = None
    kernel_columns: Names = ()
    triton_key: Names = ()
    dims: Names | Space | None = None
    pool: Names = ()
    time_column: Names | None = None

    def __post_init__(self) -> None:
        unit = self.unit and self.unit.lower()
        if unit is not None and unit not in UNITS:
            raise InputError(f"{option('unit')} must be one of {', '.join(UNITS)}, found {unit!r}")
        object.__setattr__(self, "unit", unit)
        if self.dimensions:
            with within(option("dims")):
                Space(tuple(map(Dimension, self.dimensions)))  # This refuses too many, or twins.

    @cached_property
    def dimensions(self) -> tuple[str, ...]:
        """The names in `dims`. There are none if the problems are GEMM sizes."""
        if isinstance(self.dims, Space):
            return () if self.dims.is_gemm else self.dims.names
        if isinstance(self.dims, str):
            return tuple(names_in(self.dims))
        return tuple(str(name).strip() for name in (() if self.dims is None else self.dims))

    def time_columns(self, header: Sequence[str]) -> list[str]:
        """Return the names in `time_column`. One that a header has may hold a comma."""
        given = [self.time_column] if isinstance(self.time_column, str) else self.time_column or ()
        return [name for x in given for name in ([x] if x in header else names_in(x))]

    def pools(self, column: str) -> bool:
        """Return whether the user asked to pool the rows that differ only in this column."""
        return key(column) in map(key, names_in(self.pool))
