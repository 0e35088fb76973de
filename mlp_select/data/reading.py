"""Files, folders and globs to `Benchmarks`."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlp_select.data import screening
from mlp_select.data.benchmarks import Benchmarks, with_note
from mlp_select.data.discovery import Paths, as_list, find_files
from mlp_select.data.grouping import group
from mlp_select.data.merge import merge
from mlp_select.data.notes import Note, ReadLog, note
from mlp_select.data.raw_table import RawTable
from mlp_select.data.readers.formats import (
    FileContents,
    NotBenchmarks,
    read_file,
    solutions_file_of,
)
from mlp_select.data.readers.long_csv import UNITS
from mlp_select.data.simulation import simulated_table
from mlp_select.data.workload import read_workload, weighted_by
from mlp_select.errors import InputError, option, within
from mlp_select.files.text import PathLike, sha256
from mlp_select.gemm.kernels import Kernel, with_distinct_names
from mlp_select.gemm.problem import choose, listing
from mlp_select.tensile.solutions import problem_of

_NOTES_IN_ERROR = 10
_SHORT_NAME = 200  # Tensile's names of every parameter are longer than this


@dataclass(frozen=True)
class ReadOptions:
    """How benchmark files are read. `read_benchmarks` explains each."""

    unit: str | None = None
    problem_type: str | None = None
    gpu: str | None = None
    exclude: str | Paths = ()
    solutions: Paths = ()
    workload: PathLike | None = None


@dataclass(frozen=True)
class File:
    path: Path
    contents: FileContents
    notes: list[Note]


def _shared(contents: FileContents, seen: dict[Any, Kernel]) -> FileContents:
    """The files of a campaign repeat their solutions, so keep one copy of each."""

    copies = {
        id(x): seen.setdefault((x.name, x.identity, x.source, problem_of(x)), x)
        for x in contents.solutions
    }

    def share(kernels: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
        return tuple(copies.get(id(x), x) for x in kernels)

    if not contents.solutions:
        return contents
    raw_tables = [replace(raw, kernels=share(raw.kernels)) for raw in contents.raw_tables]
    return FileContents(contents.format, raw_tables, share(contents.solutions))


def read_files(paths: Paths, *, unit: str | None = None) -> list[File]:
    """Every file, read. One that a folder holds but that is of no use gets a note, not an error."""
    if unit is not None and (unit := unit.lower()) not in UNITS:
        raise InputError(f"{option('unit')} must be one of {', '.join(UNITS)}, found {unit!r}")
    named = find_files(paths)
    siblings = {sibling for path in named if (sibling := solutions_file_of(path))}
    files: list[File] = []
    seen: dict[Any, Kernel] = {}
    for path in (path for path in named if path not in siblings):
        log = ReadLog()
        with within(path):
            try:
                contents = _shared(read_file(path, unit, log), seen)
                files.append(File(path, contents, log.notes(str(path))))
            except NotBenchmarks as error:
                if named[path]:
                    raise
                skipped = note("skipped_file", 1, file=str(path), detail=str(error))
                files.append(File(path, FileContents("skipped"), [skipped]))
    return files


def read_solutions(paths: Paths) -> tuple[Kernel, ...]:
    """The kernels with parameters in these files. A solutions file's CSV gives them its names."""
    csvs = {path: path.with_suffix(".csv") for path in find_files(paths)}
    files = read_files([*as_list(paths), *(csv for csv in csvs.values() if csv.is_file())])
    kernels = list({x: x for file in files for x in file.contents.solutions})
    if not kernels:
        raise InputError(f"{', '.join(map(str, as_list(paths)))}: no solutions found")
    return with_distinct_names(kernels)


def _with_pooling_notes(table: Benchmarks, raw_tables: Sequence[RawTable]) -> Benchmarks:
    """Say where tables were joined on less than proof."""
    gpu = table.problem.gpu
    vague = sum(bool(gpu) and not raw.problem.gpu for raw in raw_tables)
    table = with_note(table, "gpu_assumed", vague, gpu)
    tensile_names = [raw.kernels[0] for raw in raw_tables if raw.problem.family.startswith("Ci")]
    short = sum(not x.identity and len(x.name) < _SHORT_NAME for x in tensile_names)
    return with_note(table, "short_names", short if len(raw_tables) > 1 else 0)


def _screened(table: Benchmarks, options: ReadOptions) -> Benchmarks:
    table = screening.exclude(table, screening.exclusion_patterns(options.exclude))
    if table.kind == "timings" and table.solutions and not table.simulated:
        table = screening.trust_measurements(screening.screen_too_fast(table))
    return screening.set_aside_unrun_sizes(table)


def simulated_tables(paths: Paths, options: ReadOptions) -> list[Benchmarks]:
    """The built-in example, if that is what `paths` names."""
    match as_list(paths):
        case [str(source)] if (table := simulated_table(source)) is not None:
            return [_screened(table, options)]
    return []


def tables_of(
    files: Sequence[File], options: ReadOptions, *, only_one: bool = False
) -> list[Benchmarks]:
    """A table for each problem type and GPU that the options choose."""
    groups = group([raw for file in files for raw in file.contents.raw_tables if len(raw.sizes)])
    if not groups:
        return []
    members = {problem: [raw.problem for raw in own] for problem, own in groups.items()}
    chosen = choose(groups, options.problem_type, options.gpu, members)
    if only_one and len(chosen) > 1:
        raise InputError(
            f"the data mixes {len(chosen)} problem types or GPUs, whose kernels do not compete. "
            f"Choose one:\n{listing(chosen)}"
        )
    known = [x for file in files for x in file.contents.solutions]
    known += read_solutions(options.solutions) if options.solutions else ()
    tables = []
    for problem in chosen:
        fitting = [kernel for kernel in known if problem_of(kernel).agrees_with(problem)]
        table = _with_pooling_notes(merge(groups[problem], problem, fitting), groups[problem])
        tables.append(_screened(table, options))
    return tables


def all_notes(files: Sequence[File], tables: Sequence[Benchmarks]) -> tuple[Note, ...]:
    return tuple(itertools.chain(*(x.notes for x in files), *(x.notes for x in tables)))


def _digests(path: Path) -> list[tuple[str, str]]:
    return [(str(x), sha256(x)) for x in (path, solutions_file_of(path)) if x]


def _table_in_files(paths: Paths, options: ReadOptions) -> Benchmarks:
    """The one table, with the notes of all files and the hashes of those that it came from."""
    files = read_files(paths, unit=options.unit)
    with ThreadPoolExecutor(1) as pool:  # hashing needs no interpreter lock, so it is free here
        digests = {
            file.path: pool.submit(_digests, file.path)
            for file in files
            if file.contents.raw_tables
        }
        tables = tables_of(files, options, only_one=True)
    notes = all_notes(files, tables)
    table = tables[0] if tables else Benchmarks(np.empty((0, 4), int), np.empty((0, 0)), ())
    used = [
        file
        for file in files
        if any(x.problem.agrees_with(table.problem) for x in file.contents.raw_tables)
    ]
    hashes = dict(pair for file in used for pair in digests[file.path].result())
    return replace(table, notes=notes, files=hashes)


def read_table(paths: Paths, options: ReadOptions) -> Benchmarks:
    """`read_benchmarks`, with its options as one value."""
    paths = as_list(paths)
    (table,) = simulated_tables(paths, options) or [_table_in_files(paths, options)]
    if not len(table.sizes):
        reasons = "".join(f"\n  {note}" for note in table.notes[:_NOTES_IN_ERROR])
        raise InputError(f"{', '.join(map(str, paths))}: no measurements found{reasons}")
    if options.workload is None:
        return table
    return weighted_by(table, read_workload(options.workload), str(options.workload))


def read_benchmarks(
    paths: Paths,
    *,
    unit: str | None = None,
    problem_type: str | None = None,
    gpu: str | None = None,
    exclude: str | Paths = (),
    solutions: Paths = (),
    workload: PathLike | None = None,
) -> Benchmarks:
    """Read files, folders and globs into one table. Its `notes` say what was dropped, and why.

    `unit` is that of a long CSV whose header has none. `problem_type` and `gpu` choose where the
    data mixes several. `exclude` has kernel names, patterns or files of them. `solutions` are
    further files with the kernels' parameters. `workload` is a file whose calls weight the sizes.

    >>> read_benchmarks("simulated:20x5", exclude="simulated4_*").speed.shape
    (20, 4)
    """
    return read_table(paths, ReadOptions(unit, problem_type, gpu, exclude, solutions, workload))
