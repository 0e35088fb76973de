"""Reading each file or table in memory by itself."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mlp_select.data.discovery import Frame, Paths, as_list, find_files, source_name
from mlp_select.data.notes import Note, ReadLog, note
from mlp_select.data.options import ReadOptions
from mlp_select.data.readers import tune_timings
from mlp_select.data.readers.formats import TUNE_TIMINGS, Refusal, format_of
from mlp_select.data.readers.probe import Contents, Probe
from mlp_select.data.readers.refusals import NotBenchmarks, UnusableBenchmarks, refused_as
from mlp_select.data.readers.table_files import read_frame
from mlp_select.data.readers.tensile_files import solutions_file_of
from mlp_select.errors import InputError, option, within
from mlp_select.files.text import sha256
from mlp_select.problems.kernel import Kernel, with_distinct_names
from mlp_select.rocm.solutions import problems_of


class File(NamedTuple):
    """A file or a table in memory that has been read."""

    path: Path | None
    contents: Contents
    notes: list[Note]
    digests: Future[dict[str, str]] | None = None  # The SHA-256 of each file that went into it.


def _digests(paths: Sequence[Path]) -> dict[str, str]:
    return {str(x): sha256(x) for path in paths for x in (path, solutions_file_of(path)) if x}


def _with_shared_solutions(contents: Contents, seen: dict[Hashable, Kernel]) -> Contents:
    """Keep one copy of each solution, since the files of one tuning run repeat them."""
    if not contents.solutions:
        return contents
    pairs = zip(contents.solutions, problems_of(contents.solutions), strict=True)
    copies = tuple(seen.setdefault((x.name, x.identity, x.source, own), x) for x, own in pairs)
    copy_of = dict(zip(contents.solutions, copies, strict=True))
    raw_tables = [
        replace(raw, kernels=tuple(copy_of.get(x, x) for x in raw.kernels))
        for raw in contents.raw_tables
    ]
    return Contents(raw_tables, copies, contents.format)


def _with_dimensions(contents: Contents, dims: Sequence[str]) -> Contents:
    """Keep the tables that have the dimensions which the user named, if they named any."""
    wanted = sorted(map(str.casefold, dims))
    named = (raw for raw in contents.raw_tables if not raw.space.is_gemm)
    fitting = [raw for raw in named if sorted(map(str.casefold, raw.space.names)) == wanted]
    if not (dims and contents.raw_tables):
        return contents
    if not fitting:
        raise UnusableBenchmarks(
            f"its problems have the dimensions {contents.raw_tables[0].space}, not "
            f"({', '.join(dims)}); this format needs no {option('dims')}"
        )
    return contents._replace(raw_tables=fitting)


def _read_timings(paths: Sequence[Path], dims: Sequence[str], log: ReadLog) -> Contents:
    return Contents(tune_timings.read_files(paths, log, dims))


def read_files(paths: Paths, options: ReadOptions) -> list[File]:
    """Read every file. One that a folder holds, but that is of no use, is skipped with a note."""
    named = find_files(paths)
    siblings = {sibling for path in named if (sibling := solutions_file_of(path))}
    files: list[File] = []
    seen: dict[Hashable, Kernel] = {}
    timings: dict[Path, list[Path]] = defaultdict(list)
    hasher = ThreadPoolExecutor(1)  # Hashing takes no interpreter lock, so it runs beside parsing.

    def add(own: Sequence[Path], name: str, read: Callable[[ReadLog], Contents]) -> None:
        log, digests = ReadLog(), hasher.submit(_digests, own)
        contents = _with_dimensions(read(log), options.dimensions)
        contents = _with_shared_solutions(contents._replace(format=contents.format or name), seen)
        path = own[0] if len(own) == 1 else own[0].parent
        files.append(File(path, contents, log.notes(str(path)), digests))

    try:
        for path in (path for path in named if path not in siblings):
            with within(path):
                try:
                    with refused_as(NotBenchmarks):
                        found = format_of(probe := Probe(path, options))
                    if isinstance(found.read, Refusal):  # A large archive is not worth hashing.
                        found.read(probe, ReadLog())
                    if found is TUNE_TIMINGS:
                        timings[path.parent].append(path)
                    else:
                        add([path], found.name, partial(found.read, probe))
                except NotBenchmarks as error:
                    if named[path]:
                        raise
                    skipped = note("skipped_file", 1, file=str(path), detail=str(error))
                    files.append(File(path, Contents(format="skipped"), [skipped]))
        # A time that one process confirmed replaces another's, so a folder's timings are one table.
        for own in timings.values():
            add(own, TUNE_TIMINGS.name, partial(_read_timings, own, options.dimensions))
    except BaseException:
        hasher.shutdown(wait=False, cancel_futures=True)
        raise
    hasher.shutdown(wait=False)
    return files


def read_frames(frames: Sequence[Frame], options: ReadOptions) -> list[File]:
    """Read each table in memory."""
    files = []
    for position, frame in enumerate(frames):
        log, name = ReadLog(), source_name(frame) + f" at {position}" * (len(frames) > 1)
        with within(name):
            contents = _with_dimensions(read_frame(frame, options, log), options.dimensions)
        files.append(File(None, contents, log.notes(name)))
    return files


def read_solutions(paths: Paths) -> tuple[Kernel, ...]:
    """Return the kernels with parameters in these files, named as in the CSVs beside them."""
    csvs = (path.with_suffix(".csv") for path in find_files(paths))
    files = read_files([*as_list(paths), *(csv for csv in csvs if csv.is_file())], ReadOptions())
    kernels = list({x: x for file in files for x in file.contents.solutions})
    if not kernels:
        raise InputError(f"{', '.join(map(str, as_list(paths)))}: no solutions found")
    return with_distinct_names(kernels)
