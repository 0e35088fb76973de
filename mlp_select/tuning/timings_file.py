"""`timings.csv`: every timing, appended as it arrives. It is a long CSV, which `train` reads."""

import csv
import fcntl
import io
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import IO, cast, get_args

from mlp_select.data.timings.timing import Stage, Status, Timing
from mlp_select.errors import InputError, quote, within
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import INT64_MAX

COLUMNS = (
    *("gpu", "model", "cu_count", "revision", "transposes", "types", "epilogue"),
    *("m", "n", "batch", "k", "kernel", "solution_index", "time_us", "stage", "status"),
)
_HEADER = (",".join(COLUMNS) + "\n").encode()
_FAILED = "-1"


class Changed(InputError):
    """The GPU or the build is not the one that the timings so far were taken on."""


def check_names(kernels: Sequence[Kernel]) -> None:
    """Refuse a name that would not come back from the file, or that a spreadsheet would run."""
    for name in (kernel.name for kernel in kernels):
        if not (name.isprintable() and name == name.strip() and name[:1] not in "=+-@"):
            raise InputError(
                f"the kernel name {quote(name)} cannot be kept in a CSV: it must be printable, "
                "with no space at an end and none of = + - @ at its start"
            )


@cache
def _kernel(name: str, index: str) -> Kernel | None:
    return Kernel(name, index=int(index) if index else None) if name else None


def _parse(cells: Sequence[str]) -> tuple[Device, tuple[str, ...], Timing]:
    """Raises ValueError for a row that we did not write."""
    (
        gpu,
        model,
        cu_count,
        revision,
        *problem_type,
        m,
        n,
        batch,
        k,
        name,
        index,
        us,
        stage,
        status,
    ) = cells
    size = (int(m), int(n), int(batch), int(k))
    seconds = float(us) / 1e6 if status == "ok" else None
    if not (
        len(cells) == len(COLUMNS)
        and stage in get_args(Stage)
        and status in get_args(Status)
        and 0 < min(size) <= max(size) <= INT64_MAX
        and (seconds is None or 0 < seconds < math.inf)
    ):
        raise ValueError
    device = Device(gpu, model, int(cu_count) if cu_count else None, revision=revision)
    timing = Timing(size, _kernel(name, index), cast(Stage, stage), cast(Status, status), seconds)
    return device, tuple(problem_type), timing


def _problem_type(problem: Problem) -> tuple[str, ...]:
    return problem.transposes, problem.types, problem.epilogue


def _described(device: Device) -> str:
    return f"GPU {quote(device.label)}, build {quote(device.revision or 'unknown')}"


class TimingsFile:
    """The timings so far, of one GPU and build. With no `stream` they are kept in memory alone."""

    def __init__(self, stream: IO[bytes] | None = None) -> None:
        self._stream = stream
        self._timings: dict[tuple[str, ...], list[Timing]] = defaultdict(list)
        self.device: Device | None = None

    def of(self, problem: Problem) -> Sequence[Timing]:
        return self._timings[_problem_type(problem)]

    def __len__(self) -> int:
        return sum(map(len, self._timings.values()))

    def on_device(self, device: Device) -> None:
        """Say what the next timings are taken on. Timings of two GPUs or builds do not mix."""
        if self.device is not None and self.device != replace(device, names=self.device.names):
            raise Changed(
                f"the timings so far are of {_described(self.device)}, "
                f"but this is {_described(device)}"
            )
        self.device = device

    def append(self, problem: Problem, timing: Timing) -> None:
        device, kernel = self.device or Device(), timing.kernel or Kernel("")
        name = kernel.name if kernel.index is None else kernel.plain_name
        time = _FAILED if timing.seconds is None else f"{timing.seconds * 1e6:.9g}"
        where = (device.architecture, device.model, device.cu_count, device.revision)
        what = (*_problem_type(problem), *timing.size, name, kernel.index)
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(
            (*where, *what, time, timing.stage, timing.status)
        )
        self._write(line.getvalue().encode())
        self._timings[_problem_type(problem)].append(timing)

    def sync(self) -> None:
        """A killed process loses nothing that was appended. After this, nor does a power cut."""
        if self._stream is not None:
            os.fsync(self._stream.fileno())

    def _write(self, content: bytes) -> None:
        """On a full disk, what fitted of a row is taken back."""
        if self._stream is None:
            return
        end = self._stream.seek(0, os.SEEK_END)
        try:
            while content:
                content = content[self._stream.write(content) :]
        except OSError as error:
            self._stream.truncate(end)
            raise OSError(error.errno, error.strerror, self._stream.name) from None

    def _load(self, path: Path) -> None:
        """A last row that a kill has cut is removed. One that ends in its status is whole."""
        assert self._stream is not None
        whole, end, last = path.read_bytes().rpartition(b"\n")
        is_whole = last.rpartition(b",")[2].decode(errors="replace") in get_args(Status)
        lines = (
            (whole + end + last if is_whole else whole)
            .decode("utf-8-sig", errors="replace")
            .splitlines()
        )
        if not _HEADER.startswith(f"{lines[0]}\n".encode() if lines else last):
            raise InputError(f"not written by tune: its first line must be {','.join(COLUMNS)}")
        for number, line in enumerate(lines[1:], start=2):
            if line.strip(", \n"):
                try:
                    device, problem_type, timing = _parse(next(csv.reader([line])))
                except (ValueError, csv.Error):
                    raise InputError(f"line {number} is damaged; mend or remove it") from None
                self.on_device(device)
                self._timings[problem_type].append(timing)
        if is_whole:
            self._write(b"\n")
        else:
            self._stream.truncate(len(whole + end))
        if not lines:
            self._write(_HEADER)


@contextmanager
def open_timings(path: Path | None) -> Iterator[TimingsFile]:
    """The file at `path`, made if need be, for this process alone."""
    if path is None:
        yield TimingsFile()
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as stream:
        timings = TimingsFile(stream)
        with within(path):
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError("another run is writing to it") from None
            timings._load(path)
        yield timings
