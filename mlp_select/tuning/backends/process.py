"""Run a benchmark program, read its lines as they come, and end it if it falls silent."""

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
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from threading import Event

from mlp_select.data.timings import Status

_LAST_LINES = 4  # A message quotes this many lines of the output.
_LONGEST_LINE = 1 << 16  # The start of a line with more bytes is dropped.
_ERROR_BYTES = 2000  # This much is kept of the end of its standard error.
_POLL_SECONDS = 0.2

# The program's output becomes its controlling terminal, so that it ends even if we are killed. An
# ignored signal stays ignored in a child, as under nohup, so the launcher resets those it needs.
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


# A thread that runs programs puts an event here, by which another thread can end them.
cancellation: ContextVar[Event | None] = ContextVar("cancellation", default=None)


class Fault(Exception):
    """The program crashed or hung. The message quotes the end of its output."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status: Status = status


class Watchdog:
    """A time limit that starts again with each result. Other output does not count."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start = time.monotonic()

    def restart(self) -> float:
        """Start the limit again, and return the seconds since the last start."""
        previous, self._start = self._start, time.monotonic()
        return self._start - previous

    @property
    def expired(self) -> bool:
        return time.monotonic() - self._start > self.seconds


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Kill the process and its children. One that is stuck in the GPU's driver is left behind."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout=5)


def _read(
    terminal: int, process: subprocess.Popen[bytes], watchdog: Watchdog
) -> Generator[str, None, None]:
    """Yield whole lines, until the program ends or the watchdog expires."""
    rest, cancelled = b"", cancellation.get()
    while not watchdog.expired:
        if cancelled is not None and cancelled.is_set():
            raise CancelledError
        ended = process.poll() is not None
        if select.select([terminal], [], [], 0 if ended else _POLL_SECONDS)[0]:
            try:
                *lines, rest = (rest[-_LONGEST_LINE:] + os.read(terminal, 1 << 16)).split(b"\n")
            except OSError:  # This is how a terminal says that its other end is closed.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(watchdog.seconds)
                break
            yield from (line.decode(errors="replace").rstrip("\r") for line in lines)
        elif ended:
            break
    if rest and process.poll() == 0:  # After a crash, the last number may be cut short.
        yield rest.decode(errors="replace")


def run_program(
    arguments: Sequence[str], watchdog: Watchdog, text: str, environment: Mapping[str, str] | None
) -> Generator[str, None, tuple[int | None, str]]:
    """Yield a program's lines, then return its exit code and the end of its standard error.

    The code is None if the watchdog expired. The program's output is a terminal, since a program
    that writes to a pipe holds its lines back, and would lose them in a crash.
    """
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
        yield from _read(ours, process, watchdog)
        errors.seek(max(errors.seek(0, os.SEEK_END) - _ERROR_BYTES, 0))
        return process.poll(), errors.read(_ERROR_BYTES).decode(errors="replace")


class Process:
    """One run of a program, with no shell, on the input `text`."""

    def __init__(
        self,
        arguments: Sequence[str],
        watchdog: Watchdog,
        *,
        text: str = "",
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._name, self._watchdog = arguments[0], watchdog
        self._lines = run_program(arguments, watchdog, text, environment)
        self._last: deque[str] = deque(maxlen=_LAST_LINES)
        self._errors = ""

    def __iter__(self) -> Iterator[str]:
        """Yield the lines of its output. Raise `Fault` at the end unless it exits with 0."""
        while True:
            try:
                self._last.append(next(self._lines))
            except StopIteration as end:
                code, self._errors = end.value
                break
            yield self._last[-1]
        if code is None:
            what = f"gave no result for {self._watchdog.seconds:.3g} s"
            raise Fault("timed_out", f"{self._name} {what}{self.last_words}")
        if code:
            what = f"exited with {code}" if code > 0 else f"died: {signal.strsignal(-code)}"
            raise Fault("crashed", f"{self._name} {what}{self.last_words}")

    @property
    def last_words(self) -> str:
        """Return the end of its standard error, or else of its output, as indented lines."""
        lines = self._errors.strip().splitlines() or list(self._last)
        return "".join(f"\n  {line[:300]}" for line in lines[-_LAST_LINES:])

    def close(self) -> None:
        """Kill the program and its children, if they still run."""
        self._lines.close()
