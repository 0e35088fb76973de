"""Running a benchmark program: its lines as they come, and an end to it if it falls silent."""

import os
import pty
import select
import signal
import subprocess
import sys
import tempfile
import time
import tty
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO

from mlp_select.data.timings.timing import Status

_LAST_LINES = 4  # of the output, for a message
_LONGEST_LINE = 1 << 16  # bytes; the start of a longer one is dropped
_POLL_SECONDS = 0.2

# Makes the program's output its controlling terminal, so that it ends even if we are killed.
_LAUNCHER = """
import fcntl, os, signal, sys, termios
fcntl.ioctl(1, termios.TIOCSCTTY)
for number in (signal.SIGHUP, signal.SIGPIPE):
    signal.signal(number, signal.SIG_DFL)
try:
    os.execvp(sys.argv[1], sys.argv[1:])
except OSError as error:
    sys.exit(f"it cannot be run: {error.strerror}")
"""


class Fault(Exception):
    """The program crashed or hung. The message has its last words."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status: Status = status


class Watchdog:
    """A time limit that starts again with each result. Other output does not count."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start = time.monotonic()

    def restart(self) -> float:
        """Gives the seconds that this result took."""
        previous, self._start = self._start, time.monotonic()
        return self._start - previous

    @property
    def expired(self) -> bool:
        return time.monotonic() - self._start > self.seconds


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With all that it started. One that is stuck in the GPU's driver is not waited for."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout=5)


def _read(
    terminal: int, process: subprocess.Popen[bytes], watchdog: Watchdog
) -> Generator[str, None, None]:
    """Whole lines, until the program ends or the watchdog expires."""
    rest = b""
    while not watchdog.expired:
        ended = process.poll() is not None
        if select.select([terminal], [], [], 0 if ended else _POLL_SECONDS)[0]:
            try:
                *lines, rest = (rest[-_LONGEST_LINE:] + os.read(terminal, 1 << 16)).split(b"\n")
            except OSError:  # how a terminal says that its other end is closed
                with suppress(subprocess.TimeoutExpired):
                    process.wait(watchdog.seconds)
                break
            yield from (line.decode(errors="replace").rstrip("\r") for line in lines)
        elif ended:
            break
    if rest and process.poll() == 0:  # after a crash, a number may be cut
        yield rest.decode(errors="replace")


def _last_words(output: Sequence[str], errors: IO[bytes]) -> str:
    errors.seek(max(errors.seek(0, os.SEEK_END) - 2000, 0))
    lines = errors.read().decode(errors="replace").strip().splitlines() or list(output)
    return "".join(f"\n  {line[:300]}" for line in lines[-_LAST_LINES:])


def output_lines(
    arguments: Sequence[str],
    watchdog: Watchdog,
    *,
    text: str = "",
    environment: Mapping[str, str] | None = None,
) -> Generator[str, None, None]:
    """Run a program, with no shell, on the input `text`. Raises `Fault` unless it exits with 0.

    Its output is a terminal, since a program that writes to a pipe holds its lines back, and
    would take them along in a crash.
    """
    last: deque[str] = deque(maxlen=_LAST_LINES)
    with ExitStack() as stack:
        source, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
        source.write(text.encode())
        source.seek(0)
        ours, theirs = pty.openpty()
        stack.callback(os.close, ours)
        try:
            tty.setraw(theirs)
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _LAUNCHER, *arguments],
                stdin=source,
                stdout=theirs,
                stderr=errors,
                env=environment,
                start_new_session=True,
            )
        finally:
            os.close(theirs)
        stack.callback(_stop, process)
        for line in _read(ours, process, watchdog):
            last.append(line)
            yield line
        if (code := process.poll()) is None:
            what = f"gave no result for {watchdog.seconds:.3g} s"
            raise Fault("timed_out", f"{arguments[0]} {what}{_last_words(last, errors)}")
        if code:
            what = f"exited with {code}" if code > 0 else f"died: {signal.strsignal(-code)}"
            raise Fault("crashed", f"{arguments[0]} {what}{_last_words(last, errors)}")
