"""A folder of timings that several processes share.

Each process appends to a file of its own, in the format of `timings.csv`, and reads the others'.
So no process waits for a lock, and a kill can cut only the last line of the killed one's file.
"""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path

from mlp_select.data.timings.csv_format import Record, header_line, parse_lines, record_line
from mlp_select.data.timings.timing import Status
from mlp_select.errors import InputError, within
from mlp_select.files.text import open_table
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.space.dimension import Value
from mlp_select.tuning.timings_file import append_whole, check_device, check_dimensions, lines_of


class TimingsFolder:
    """The timings of one family of kernels on one GPU, from all processes and earlier runs."""

    def __init__(self, folder: Path, names: Sequence[str], device: Device | None = None) -> None:
        """Open or make `folder` for problems with the dimensions `names`."""
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder}: a file, but timings that processes share need a folder")
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._names, self._device = folder.absolute(), tuple(names), device
        self._own: dict[int, Path] = {}  # By process id, since a forked child needs its own file.
        self._read_up_to: dict[str, int] = {}

    def append(self, values: Sequence[Value], kernel: Kernel, seconds: float | None) -> None:
        """Record the time of one problem and kernel. None says that the kernel cannot run it."""
        problem = Problem(device=self._device or Device())
        status: Status = "cannot_run" if seconds is None else "ok"
        line = record_line(Record(problem, tuple(values), kernel, "search", status, seconds))
        name = f"timings-{uuid.uuid4().hex[:12]}.csv"
        with self._own.setdefault(os.getpid(), self._folder / name).open("ab", 0) as stream:
            append_whole(stream, line if stream.tell() else header_line(self._names) + line)
            self._read_up_to[Path(stream.name).name] = stream.tell()

    def read_new(self) -> list[Record]:
        """Return the timings that other processes have added since the last call."""
        records = []
        for entry in sorted(os.scandir(self._folder), key=lambda entry: entry.name):
            is_timings = entry.name.startswith("timings") and entry.name.endswith(".csv")
            if is_timings and entry.stat().st_size > self._read_up_to.get(entry.name, 0):
                with within(entry.path):
                    records += self._read_rest(Path(entry.path))
        return records

    def _read_rest(self, path: Path) -> list[Record]:
        """Parse a file from where it was left. A line without an end may still be growing."""
        start = self._read_up_to.get(path.name, 0)
        with open_table(path) as stream:
            stream.seek(start)
            content = stream.read()
        if not (content := content[: content.rfind(b"\n") + 1]):
            return []
        header = header_line(self._names) if start else b""
        columns, records, _ = parse_lines(lines_of(header + content))
        check_dimensions(columns.names, self._names)
        if self._device is not None:
            for device in {record.problem.device for record in records}:
                check_device(device, self._device)
        self._read_up_to[path.name] = start + len(content)
        return [record for record in records if record.stage not in ("verify", "before", "after")]
