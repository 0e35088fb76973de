"""A folder of timings that several processes share.

Each process appends to a file of its own, in the format of `timings.csv`, and reads the others'.
So no process waits for a lock, and a kill can cut only the last line of the killed one's file.
"""

import logging
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mlp_select.data.timings.csv_format import (
    Record,
    find_columns,
    header_line,
    lines_of,
    parse_lines,
    record_line,
)
from mlp_select.data.timings.restarts import is_set_aside
from mlp_select.data.timings.timing import RANKING_STAGES, Status
from mlp_select.errors import InputError, within
from mlp_select.files.text import open_table
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.space.dimension import Value
from mlp_select.space.space import Space
from mlp_select.tuning.timings_file import append_whole, check_device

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

    def __init__(self, folder: Path, space: Space, device: Device | None = None) -> None:
        """Open or make `folder` for problems with the dimensions of `space`."""
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder}: a file, but timings that processes share need a folder")
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self._space, self._device = folder.absolute(), space, device
        self._header, self._own = header_line(space), OwnFile(self.path, "timings-{}.csv")
        self._places: dict[str, _Place] = {}

    def append(self, values: Sequence[Value], kernel: Kernel, seconds: float | None) -> None:
        """Record the time of one problem and kernel. None says that the kernel cannot run it."""
        problem = Problem(device=self._device or Device())
        status: Status = "cannot_run" if seconds is None else "ok"
        line = record_line(Record(problem, tuple(values), kernel, "search", status, seconds))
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
        self._places[path.name] = _Place(length, place.lines + len(lines) - 1, lines[found[0] - 1])
        return [record for record in records if record.stage in RANKING_STAGES]
