"""`timings.csv`: every timing of one run of `tune`, appended as it arrives."""

import itertools
import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

from mlp_select.data.timings.csv_format import (
    Changed,
    Record,
    header_line,
    lines_of,
    parse_lines,
    record_line,
)
from mlp_select.data.timings.timing import Timing
from mlp_select.errors import quote, within
from mlp_select.files.atomic import replace_file, resolved
from mlp_select.files.lock import exclusive
from mlp_select.files.text import open_table
from mlp_select.gemm.device import Device, is_same_revision
from mlp_select.gemm.problem import Problem
from mlp_select.space.space import GEMM, Space


def check_device(earlier: Device | None, now: Device) -> None:
    """Refuse to mix the timings of two GPUs or builds."""

    def described(device: Device) -> str:
        return f"GPU {quote(device.label)}, build {quote(device.revision or 'unknown')}"

    if earlier is None:
        return
    is_same_gpu = earlier == replace(now, names=earlier.names, revision=earlier.revision)
    if not (is_same_gpu and is_same_revision(earlier.revision, now.revision)):
        raise Changed(
            f"the timings so far are of {described(earlier)}, but this is {described(now)}"
        )


def append_whole(stream: IO[bytes], content: bytes) -> None:
    """Append to an unbuffered file. On a full disk, take back the part that has fitted."""
    end = stream.seek(0, os.SEEK_END)
    try:
        while content:
            content = content[stream.write(content) :]
    except OSError as error:
        stream.truncate(end)
        raise OSError(error.errno, error.strerror, stream.name) from None


def _problem_type(problem: Problem) -> Problem:
    """Return as much of a problem type as the file records."""
    return Problem(problem.transposes, problem.types, epilogue=problem.epilogue)


class TimingsFile:
    """The timings so far, of one GPU and build. With no `stream` they are kept in memory alone."""

    def __init__(self, stream: IO[bytes] | None = None, space: Space = GEMM) -> None:
        self._stream = stream
        self._records: list[Record] = []
        self._timings: dict[Problem, list[Timing]] = defaultdict(list)
        self.space = space
        self.device: Device | None = None

    def of(self, problem: Problem) -> Sequence[Timing]:
        """Return the timings of one problem type, in the order in which they were taken."""
        return self._timings[_problem_type(problem)]

    @property
    def problems(self) -> list[Problem]:
        """The problem types that have timings, without their device."""
        return [problem for problem, timings in self._timings.items() if timings]

    def __len__(self) -> int:
        return len(self._records)

    def on_device(self, device: Device) -> None:
        """State what the next timings are taken on."""
        check_device(self.device, device)
        self.device = replace(device, revision=(self.device or device).revision)

    def append(self, problem: Problem, timing: Timing) -> None:
        """Record one timing."""
        problem = _problem_type(problem)
        record = self._record(problem, timing)
        if self._stream is not None:
            append_whole(self._stream, record_line(record))
        self._records.append(record)
        self._timings[problem].append(timing)

    def forget(self, problem: Problem, timings: Collection[Timing]) -> None:
        """Remove timings that have proved false. A copy of the file as it was stays beside it."""
        if not timings:
            return
        problem, unwanted = _problem_type(problem), set(timings)
        rows = {self._record(problem, timing)[1:] for timing in unwanted}
        self._timings[problem] = [x for x in self._timings[problem] if x not in unwanted]
        self._records = [
            x for x in self._records if x[1:] not in rows or _problem_type(x.problem) != problem
        ]
        self._rewrite()

    def sync(self) -> None:
        """Make the timings survive a power cut. They survive a killed process without this."""
        if self._stream is not None:
            os.fsync(self._stream.fileno())

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def _record(self, problem: Problem, timing: Timing) -> Record:
        problem = replace(problem, device=self.device or Device())
        return Record(problem, self.space.decode(timing.size), *timing[1:])

    def _content(self) -> bytes:
        return header_line(self.space) + b"".join(map(record_line, self._records))

    def _rewrite(self) -> None:
        """Replace the file in one step, so that a kill loses nothing, and keep a copy of it."""
        if self._stream is None:
            return
        path = Path(self._stream.name)
        copies = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
        shutil.copyfile(path, next(copy for copy in copies if not copy.exists()))
        replace_file(path, self._content())
        self._stream.close()
        self._stream = path.open("ab", buffering=0)

    def _load(self, content: bytes) -> None:
        """Take over the file's timings, and make it fit for appending."""
        assert self._stream is not None
        if not header_line(self.space).startswith(content):
            self._records = parse_lines(lines_of(content, "replace"), self.space).records
        for record in self._records:
            self.on_device(record.problem.device)
            # The file may hold categories that this run's problems do not have.
            if self.space.is_gemm or self.space.has(record.values):
                self._timings[_problem_type(record.problem)].append(record.timing(self.space))
        clean = self._content()
        if clean.startswith(content):  # At most the header or a last line end is missing.
            append_whole(self._stream, clean[len(content) :])
        elif content.startswith(clean) and b"\n" not in content[len(clean) :]:
            self._stream.truncate(len(clean))  # A kill has cut the last row short.
        else:  # A spreadsheet or an earlier release has saved the file in its own way.
            self._rewrite()


@contextmanager
def open_timings(path: Path | None, space: Space = GEMM) -> Iterator[TimingsFile]:
    """Open the file at `path` for this process alone. It is made if it does not exist."""
    if path is None:
        yield TimingsFile(space=space)
        return
    target = resolved(path)
    with (
        exclusive(target.parent, target.name),
        closing(TimingsFile(target.open("ab", buffering=0), space)) as timings,
    ):
        with within(path):
            with open_table(path) as earlier:
                content = earlier.read()
            timings._load(content)
        yield timings
