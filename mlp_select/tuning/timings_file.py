"""Keeping timings as they arrive: the one file of a run of `tune`, and the folder of a `Tuner`.

Several processes can share such a folder. It also records which kernels have been weighed for each
problem, so that a later run knows what is new.
"""

import hashlib
import itertools
import json
import logging
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from mlp_select.data.timings import (
    RANKING_STAGES,
    Changed,
    Record,
    Status,
    Timing,
    find_columns,
    header_line,
    is_set_aside,
    lines_of,
    parse_lines,
    record_line,
    store_constraints,
)
from mlp_select.errors import InputError, quote, within
from mlp_select.files.atomic import exclusive, replace_file, resolved
from mlp_select.files.text import open_table
from mlp_select.problems.constraints import as_constraints
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Device, Problem, is_same_revision
from mlp_select.problems.space import GEMM, Space, Value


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


log = logging.getLogger(__name__)


class OwnFile:
    """A file in `folder` to which only this process appends. A forked child gets another."""

    def __init__(self, folder: Path, pattern: str) -> None:
        self._folder, self._pattern = folder, pattern
        self._paths: dict[int, Path] = {}  # By process id.

    def append(self, line: bytes, header: bytes = b"") -> tuple[Path, int]:
        """Append a line, after `header` if the file is new. Return the file and its length."""
        name = self._pattern.format(uuid.uuid4().hex[:12])
        path = self._paths.setdefault(os.getpid(), self._folder / name)
        with path.open("ab", 0) as stream:
            append_whole(stream, line if stream.tell() else header + line)
            return path, stream.tell()


class _Place(NamedTuple):
    """How far a file has been read."""

    length: int = 0
    lines: int = 0  # This does not count the header.
    header: str = ""


class TimingsFolder:
    """The timings of one family of kernels on one GPU, from all processes and earlier runs."""

    def __init__(
        self,
        folder: Path,
        space: Space,
        device: Device | None = None,
        constraints: Sequence[str] = (),
    ) -> None:
        """Open or make `folder` for problems with the dimensions of `space`."""
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder}: a file, but timings that processes share need a folder")
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self._space, self._device = folder.absolute(), space, device
        self._header, self._own = header_line(space), OwnFile(self.path, "timings-{}.csv")
        self._places: dict[str, _Place] = {}
        if constraints:  # A tuner that states none may only be reading, so it lifts none.
            with suppress(OSError):  # A folder that may only be read still serves.
                store_constraints(self.path, constraints)

    def append(
        self, values: Sequence[Value], kernel: Kernel, status: Status, seconds: float
    ) -> None:
        """Record how a kernel did on a problem. The seconds count only if the status is "ok"."""
        problem = Problem(device=self._device or Device())
        time = seconds if status == "ok" else None
        line = record_line(Record(problem, tuple(values), kernel, "search", status, time))
        path, length = self._own.append(line, self._header)
        lines = self._places.get(path.name, _Place()).lines + 1
        self._places[path.name] = _Place(length, lines, self._header.decode())

    def read_new(self) -> list[Record]:
        """Return the timings that other processes have added since the last call."""
        records = []
        for entry in sorted(os.scandir(self.path), key=lambda entry: entry.name):
            place = self._places.get(entry.name, _Place())
            is_timings = entry.name.startswith("timings") and entry.name.endswith(".csv")
            is_longer = is_timings and entry.stat().st_size > place.length
            if is_longer and not is_set_aside(path := Path(entry.path)):
                with within(path):
                    records += self._read_rest(path, place)
        return records

    def _read_rest(self, path: Path, place: _Place) -> list[Record]:
        """Parse a file from where it was left. A line without an end may still be growing."""
        with open_table(path) as stream:
            stream.seek(place.length)
            content = stream.read()
        if not (content := content[: content.rfind(b"\n") + 1]):
            return []
        lines = [*filter(None, [place.header]), *lines_of(content, "replace")]
        length = place.length + len(content)
        if (found := find_columns(lines)) is None:
            log.warning("%s has no header of timings, so it is passed over", path)
            self._places[path.name] = _Place(length)
            return []

        def warn(line: int, cause: str) -> None:
            number = place.lines + line
            log.warning("%s: line %d is damaged (%s), so it is passed over", path, number, cause)

        records = parse_lines(lines, self._space, warn).records
        if self._device is not None:
            for device in {record.problem.device for record in records}:
                check_device(device, self._device)
        self._places[path.name] = _Place(
            length, place.lines + len(lines) - 1, lines[found[0].header_line - 1]
        )
        return [record for record in records if record.stage in RANKING_STAGES]


SEARCHES = "searches"


_Key = frozenset[tuple[str, str]]


def _key(problem: Mapping[str, Value]) -> _Key:
    return frozenset((name.casefold(), str(value)) for name, value in problem.items())


class _Ended(NamedTuple):
    """What a search that has ended chose among."""

    digest: str  # This names the list of kernels.
    constraints: tuple[str, ...]


class Searches:
    """The searches of earlier runs, and the record of this run's. Kernels go by their columns."""

    def __init__(self, timings: Path, names: Sequence[str], constraints: tuple[str, ...]) -> None:
        self._folder, self._names = timings / SEARCHES, np.array(names, object)
        self._own, self._constraints = OwnFile(self._folder, "{}.jsonl"), constraints
        self._lists: dict[str, np.ndarray] = {}  # A mask of the columns, by digest.
        self._ended: dict[_Key, set[_Ended]] = {}  # It is empty for a search that has only begun.
        for path in self._folder.glob("*.jsonl"):
            self._read(path)
        self._none = np.zeros(len(names), bool)
        self._anywhere = np.any([self._none, *self._lists.values()], axis=0)
        self._is_first_run = not any(self._ended.values())

    def _read(self, path: Path) -> None:
        *lines, _cut_short = path.read_bytes().split(b"\n")
        for number, line in enumerate(lines, start=1):
            try:
                if "names" in (entry := json.loads(line)):
                    listed = set(entry["names"])
                    self._lists[entry["digest"]] = np.array([x in listed for x in self._names])
                else:
                    ended = _Ended(str(entry["among"]), as_constraints(entry.get("constraints")))
                    own = self._ended.setdefault(_key(entry["problem"]), set())
                    own.update([ended] if ended.digest else [])
            except (ValueError, TypeError, LookupError, AttributeError):
                log.warning("%s: line %d is damaged, so it is passed over", path, number)

    def weighed(
        self, problem: Mapping[str, Value], valid_under: Callable[[Sequence[str]], np.ndarray]
    ) -> np.ndarray:
        """Return a mask of the kernels that earlier searches of this problem had.

        If none has ended, these are the ones that they had for any problem. `valid_under` returns
        a mask of the kernels that meet some constraints at the problem.
        """
        if not (searches := self._ended.get(_key(problem))):
            return self._anywhere | self._is_first_run
        weighed = self._none
        for digest, constraints in searches:
            lifted = [text for text in constraints if text not in self._constraints]
            weighed = weighed | self._lists.get(digest, self._none) & valid_under(lifted)
        return weighed

    def is_unfinished(self, problem: Mapping[str, Value]) -> bool:
        """Return whether a search of the problem has begun, and none has ended."""
        return self._ended.get(_key(problem)) == set()

    def begin(self, problem: Mapping[str, Value]) -> None:
        """Record that a timing of the problem is asked for."""
        if (key := _key(problem)) not in self._ended:
            self._ended[key] = set()
            self._write({"problem": problem, "among": ""})

    def end(self, problem: Mapping[str, Value], listed: np.ndarray) -> None:
        """Record that no more timings of the problem are needed, among the mask `listed`."""
        searches = self._ended.setdefault(_key(problem), set())
        for digest, constraints in searches:
            is_within = not (listed & ~self._lists.get(digest, self._none)).any()
            if is_within and set(constraints) <= set(self._constraints):
                return
        digest = next((x for x, own in self._lists.items() if (own == listed).all()), "")
        if not digest:
            names = self._names[listed].tolist()
            digest = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]
            self._lists[digest] = listed
            self._write({"digest": digest, "names": names})
        searches.add(_Ended(digest, self._constraints))
        self._anywhere = self._anywhere | listed
        stated = {"constraints": self._constraints} if self._constraints else {}
        self._write({"problem": problem, "among": digest, **stated})

    def _write(self, entry: Mapping[str, object]) -> None:
        with suppress(OSError):  # A folder that may only be read still serves.
            self._folder.mkdir(exist_ok=True)
            self._own.append(json.dumps(entry).encode() + b"\n")
