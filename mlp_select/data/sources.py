"""Each file or table in memory, read by itself."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from mlp_select.data.discovery import Frame, Paths, as_list, find_files
from mlp_select.data.notes import Note, ReadLog, note
from mlp_select.data.raw_table import NotBenchmarks
from mlp_select.data.readers.formats import (
    FileContents,
    Hints,
    read_file,
    read_frame,
    solutions_file_of,
)
from mlp_select.errors import InputError, within
from mlp_select.files.text import sha256
from mlp_select.gemm.kernels import Kernel, with_distinct_names
from mlp_select.tensile.solutions import problems_of
from mlp_select.workloads.workload import source_name


@dataclass(frozen=True)
class File:
    path: Path | None  # None for a table in memory
    contents: FileContents
    notes: list[Note]

    @cached_property
    def digests(self) -> dict[str, str]:
        """The SHA-256 of the file, and of the solutions file beside it."""
        if self.path is None:
            return {}
        digests = {str(self.path): self.contents.digest or sha256(self.path)}
        if sibling := solutions_file_of(self.path):
            digests[str(sibling)] = sha256(sibling)
        return digests


def _shared(contents: FileContents, seen: dict[Hashable, Kernel]) -> FileContents:
    """The files of a campaign repeat their solutions, so keep one copy of each."""
    if not contents.solutions:
        return contents
    pairs = zip(contents.solutions, problems_of(contents.solutions), strict=True)
    copies = tuple(seen.setdefault((x.name, x.identity, x.source, own), x) for x, own in pairs)
    copy_of = dict(zip(contents.solutions, copies, strict=True))
    raw_tables = [
        replace(raw, kernels=tuple(copy_of.get(x, x) for x in raw.kernels))
        for raw in contents.raw_tables
    ]
    return replace(contents, raw_tables=raw_tables, solutions=copies)


def read_files(paths: Paths, hints: Hints) -> list[File]:
    """Every file, read. One that a folder holds but that is of no use gets a note, not an error."""
    named = find_files(paths)
    siblings = {sibling for path in named if (sibling := solutions_file_of(path))}
    files: list[File] = []
    seen: dict[Hashable, Kernel] = {}
    for path in (path for path in named if path not in siblings):
        log = ReadLog()
        with within(path):
            try:
                contents = _shared(read_file(path, hints, log), seen)
                files.append(File(path, contents, log.notes(str(path))))
            except NotBenchmarks as error:
                if named[path]:
                    raise
                skipped = note("skipped_file", 1, file=str(path), detail=str(error))
                files.append(File(path, FileContents("skipped"), [skipped]))
    return files


def read_frames(frames: Sequence[Frame], hints: Hints) -> list[File]:
    files = []
    for position, frame in enumerate(frames):
        log, name = ReadLog(), source_name(frame) + f" at {position}" * (len(frames) > 1)
        with within(name):
            files.append(File(None, read_frame(frame, hints, log), log.notes(name)))
    return files


def read_solutions(paths: Paths) -> tuple[Kernel, ...]:
    """The kernels with parameters in these files. A solutions file's CSV gives them its names."""
    csvs = (path.with_suffix(".csv") for path in find_files(paths))
    files = read_files([*as_list(paths), *(csv for csv in csvs if csv.is_file())], Hints())
    kernels = list({x: x for file in files for x in file.contents.solutions})
    if not kernels:
        raise InputError(f"{', '.join(map(str, as_list(paths)))}: no solutions found")
    return with_distinct_names(kernels)
