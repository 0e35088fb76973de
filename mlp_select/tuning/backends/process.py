"""Run a benchmark program, and tell a kernel that fails from a program that fails.

The program's lines are read as they come, and it is ended if it falls silent. It may crash, hang,
pass over a pair, or refuse everything once its GPU is gone. So nothing bad is recorded about a pair
without a control: a pair that ran before, and that must still run. The "cannot run" rows of an
earlier run are checked for a broken program too.
"""

import itertools
import os
import pty
import select
import signal
import subprocess
import sys
import tempfile
import time
import tty
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import Event
from typing import NamedTuple

from mlp_select.data.timings import CRASHES, Pair, Stage, Status, Timing
from mlp_select.errors import InputError
from mlp_select.problems.kernel import Kernel
from mlp_select.tuning.backends.backend import Crashes, Timer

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


# After this many faults at a size that nothing ran, the size is the cause, as for lack of memory.
_MOST_FAULTS_AT_A_SIZE = 2
# After this many faults before anything has run, the program is the cause.
_MOST_FAULTS_AT_FIRST = 6
_CONTROL_ATTEMPTS = 2  # The control's own kernel may be one that crashes now and then.


class ProgramFails(InputError):
    """The benchmark program fails whatever it is asked."""


class TimingRequest(NamedTuple):
    pair: Pair
    stage: Stage


# Runs one process. It yields the requests that are answered, and raises `Fault` if the program
# fails. Otherwise it returns a sentence on what the program said, for when answers are missing.
Attempt = Callable[[Sequence[TimingRequest]], Generator[tuple[TimingRequest, Timing], None, str]]


class Controls:
    """The latest requests that ran, and that are `suitable`. Several GPUs share them."""

    def __init__(
        self, earlier: Iterable[Timing] = (), suitable: Callable[[Pair], bool] = lambda pair: True
    ) -> None:
        self._suitable = suitable
        self._latest: dict[bool, TimingRequest] = {}
        for timing in earlier:
            self.add(TimingRequest(Pair(timing.size, timing.kernel), timing.stage), timing)

    def add(self, request: TimingRequest, timing: Timing) -> None:
        """Keep a request that ran, unless it needs a tuned library or a slow check on the CPU."""
        is_plain = request.stage not in ("after", "verify")
        if timing.status == "ok" and is_plain and self._suitable(request.pair):
            self._latest[request.pair.kernel is None] = request

    def like(self, pair: Pair) -> TimingRequest | None:
        """Return a control, if possible one that also names its kernel, or also does not."""
        return self._latest.get(pair.kernel is None) or self._latest.get(pair.kernel is not None)


class _Batch(NamedTuple):
    pairs: list[Pair]
    controlled: bool = False  # Whether a control follows the pairs in their process.
    last_chance: bool = False  # Whether its one pair has failed alone already.


@dataclass
class _Result:
    """What one process has shown about its pairs."""

    settled: dict[Pair, Timing] = field(default_factory=dict)
    refused: dict[Pair, Timing] = field(default_factory=dict)  # No success has followed these yet.
    control_ran: bool = False
    fault: Fault | None = None
    words: str = ""
    unanswered: Sequence[TimingRequest] = ()  # These follow the last request that was answered.
    has_answers: bool = False


class _Inquiry:
    """Finds the request that was running at each crash, among those with no answer.

    That is the first of them, unless the program passes over that one anyway. A program that has
    printed nothing may hold its output back, so there a kernel that fails alone is likelier.
    """

    def __init__(
        self, crashes: Crashes, kernel_of: Callable[[TimingRequest], Kernel | None]
    ) -> None:
        self._crashes, self._kernel_of = crashes, kernel_of
        self.open: list[tuple[tuple[int, ...], _Result]] = []  # Each has a size of its batch.
        self.outcomes: dict[Pair, Status] = {}

    def _suspects(self, result: _Result) -> list[TimingRequest]:
        return [x for x in result.unanswered if self.outcomes.get(x.pair) != "cannot_run"]

    def _culprit(self, result: _Result) -> TimingRequest | None:
        suspects = self._suspects(result)
        if not result.has_answers:
            faults = (x for x, status in self.outcomes.items() if status in CRASHES)
            blamed = {x.kernel or x for x in faults}
            suspects.sort(key=lambda x: (x.pair.kernel or x.pair) not in blamed)
        return next(iter(suspects), None)

    def _is_clear(self, result: _Result) -> bool:
        suspects = self._suspects(result)
        is_first = result.has_answers or len(suspects) < 2
        return is_first and all(x.pair in self.outcomes for x in suspects[:1])

    def settle(self, *, is_last: bool = False, is_program_down: bool = False) -> None:
        """Record the crashes whose culprit is clear by now, or at the end all of them."""
        waiting, self.open = self.open, []
        for size, result in waiting:
            assert result.fault is not None
            if not (is_last or self._is_clear(result)):
                self.open.append((size, result))
                continue
            culprit = None if is_program_down else self._culprit(result)
            pair = Pair(culprit.pair.size, self._kernel_of(culprit)) if culprit else Pair(size)
            self._crashes.add(Timing(*pair, "retried", result.fault.status))


def _parts(batch: _Batch, settled: Collection[Pair]) -> list[_Batch]:
    """Return what to run after a fault: alone the pair after the last answer, and then the rest.

    With no answer to go by, the rest is halved.
    """
    after = max((i + 1 for i, pair in enumerate(batch.pairs) if pair in settled), default=0)
    suspect = batch.pairs[after : after + 1]
    rest = [pair for pair in batch.pairs if pair not in settled and pair not in suspect]
    half = 0 if settled else len(rest) // 2
    return [_Batch(part, batch.controlled) for part in (suspect, rest[:half], rest[half:])]


class Isolating:
    """A `Runner` over a program that may crash, hang or fall silent.

    A pair "cannot run" only if a success follows its refusal in the same process. It is blamed for
    a fault only if it fails alone while the control runs. Otherwise `ProgramFails` is raised.
    Every crash is either a pair's answer, or is added to `crashes`. `kernel_of` names the kernel
    that a request runs, which the program does not say before it crashes.
    """

    def __init__(
        self,
        attempt: Attempt,
        controls: Controls | None = None,
        crashes: Crashes | None = None,
        kernel_of: Callable[[TimingRequest], Kernel | None] = lambda request: request.pair.kernel,
    ) -> None:
        self._attempt, self._kernel_of = attempt, kernel_of
        self._controls, self._crashes = controls or Controls(), crashes or Crashes()

    def _run(self, batch: _Batch, stage: Stage) -> Generator[Timing, None, _Result]:
        """Run one process, and yield the timings that need no further proof."""
        requests, result = [TimingRequest(pair, stage) for pair in batch.pairs], _Result()
        control = self._controls.like(batch.pairs[0]) if batch.controlled else None
        if control is not None:
            if control.pair in batch.pairs:  # A program answers a pair only once.
                control = requests.pop(batch.pairs.index(control.pair))
            requests.append(control)
        asked, answered = set(batch.pairs), 0
        position = {request: i for i, request in enumerate(requests)}
        with closing(self._attempt(requests)) as answers:
            while True:
                try:
                    request, timing = next(answers)
                except StopIteration as end:
                    result.words = end.value
                    return result
                except Fault as fault:
                    result.fault, result.words = fault, str(fault)
                    result.unanswered, result.has_answers = requests[answered:], answered > 0
                    return result
                answered = max(answered, position[request] + 1)
                self._controls.add(request, timing)
                if request.pair in asked:
                    result.refused[request.pair] = timing
                if timing.status != "cannot_run":
                    result.control_ran |= request == control
                    proven, result.refused = result.refused, {}
                    result.settled.update(proven)
                    yield from proven.values()

    def _require_working(self, control: TimingRequest, words: str) -> None:
        runs, faults = False, []
        for _ in range(_CONTROL_ATTEMPTS):
            try:
                runs = any(timing.status == "ok" for _, timing in list(self._attempt([control])))
                break
            except Fault as fault:
                faults.append(fault.status)
        kernel = self._kernel_of(control) if runs else None
        for status in faults:
            self._crashes.add(Timing(control.pair.size, kernel, "retried", status))
        if runs:
            return
        raise ProgramFails(
            "what ran before no longer does; check the GPU and the program. The same command then "
            f"goes on, and no timing is lost. {words}"
        )

    def _follow_up(self, batch: _Batch, result: _Result) -> list[_Batch] | Status:
        """Return the batches that will settle the pairs that are left, or else their status."""
        left = [pair for pair in batch.pairs if pair not in result.settled]
        control = self._controls.like(batch.pairs[0])
        if result.control_ran or not left:
            return "cannot_run"
        if not (result.fault or batch.controlled):
            if control is None and (result.settled or result.refused):
                return "cannot_run"  # Until something has run, an answer must be believed.
            if control is None:
                raise ProgramFails(f"nothing could be timed: {result.words}")
            if left[-1] == batch.pairs[-1]:
                self._require_working(control, result.words)
            return [_Batch(left, controlled=True)]
        if len(batch.pairs) > 1:
            return _parts(batch, result.settled)
        status = result.fault.status if result.fault else "crashed"
        if control is not None:
            self._require_working(control, result.words)
            if status == "crashed" and not batch.last_chance:  # The program may have been down.
                return [batch._replace(last_chance=True)]
        return status

    def __call__(self, pairs: Sequence[Pair], stage: Stage) -> Generator[Timing, None, None]:
        inquiry = _Inquiry(self._crashes, self._kernel_of)
        try:
            yield from self._answers(pairs, stage, inquiry)
        except ProgramFails:
            inquiry.settle(is_last=True, is_program_down=True)
            raise
        finally:
            inquiry.settle(is_last=True)

    def _answers(
        self, pairs: Sequence[Pair], stage: Stage, inquiry: _Inquiry
    ) -> Generator[Timing, None, None]:
        queue = [_Batch(list(dict.fromkeys(pairs)))]
        faults: list[Timing] = []
        held: list[Timing] = []  # These wait for the first control.
        timed: set[tuple[int, ...]] = set()
        words = ""
        while queue and len(held) < _MOST_FAULTS_AT_FIRST:
            blamed = {x.kernel for x in faults if x.size in timed} - {None}
            strikes = Counter(x.size for x in faults if x.size not in timed)
            batch = queue.pop(0)
            wanted = [x for x in batch.pairs if x.kernel not in blamed]
            wanted = [x for x in wanted if strikes[x.size] < _MOST_FAULTS_AT_A_SIZE]
            if not wanted:
                continue
            batch = batch._replace(pairs=wanted)
            result = yield from self._run(batch, stage)
            timed.update(x.size for x in result.settled.values() if x.seconds)
            inquiry.outcomes |= {pair: x.status for pair, x in result.settled.items()}
            if result.fault:
                inquiry.open.append((wanted[0].size, result))
            verdict = self._follow_up(batch, result)
            left = [pair for pair in wanted if pair not in result.settled]
            if isinstance(verdict, list):
                queue[:0] = verdict
            else:
                inquiry.outcomes |= dict.fromkeys(left, verdict)
            if verdict in CRASHES:
                if result.fault:  # This crash is the pair's answer.
                    inquiry.open.pop()
                kernel = self._kernel_of(TimingRequest(left[0], stage))
                faults.append(Timing(left[0].size, kernel, stage, inquiry.outcomes[left[0]]))
                held, words = [*held, faults[-1]], result.words
            elif verdict == "cannot_run":
                yield from (Timing(*pair, stage, "cannot_run") for pair in left)
            if self._controls.like(wanted[0]) is not None:
                inquiry.settle()
                yield from held
                held = []
        if held:
            for timing in held:
                self._crashes.add(timing._replace(kernel=None))
            raise ProgramFails(f"nothing could be timed: {words}")


# A broken program leaves an unbroken streak of refusals, up to the end of a batch or of the run.
# A shorter streak in the middle of the file costs the search next to nothing.
_SHORTEST_STREAK = 8
# If a third of a streak's pairs can run, this many samples miss them all once in 17,000 times.
_SAMPLES = 24


def _streaks(timings: Sequence[Timing]) -> list[list[Timing]]:
    """Return the suspicious streaks of refusals, the longest first."""
    groups = [list(x) for _, x in itertools.groupby(timings, lambda x: x.status == "cannot_run")]
    streaks = [
        group
        for group in groups
        if group[0].status == "cannot_run"
        and (len(group) >= _SHORTEST_STREAK or group is groups[-1])
    ]
    return sorted(streaks, key=len, reverse=True)


def _samples(streaks: Sequence[Sequence[Pair]]) -> list[Pair]:
    """Return pairs from all over each streak, with the streaks taking turns."""
    spread = (streak[:: max(len(streak) // _SAMPLES, 1)] for streak in streaks)
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*spread))
    return list(dict.fromkeys(pair for pair in in_turns if pair))[:_SAMPLES]


def refuted(timer: Timer, timings: Sequence[Timing]) -> list[Timing]:
    """Return the "cannot run" rows to forget, since some of their pairs run now.

    `timings` are those of one problem type, in the order in which they were taken.
    """
    streaks = _streaks([x for x in timings if x.stage != "retried"])
    kernels = timer.kernels.own(x.kernel for streak in streaks for x in streak)
    named = [
        [
            Pair(x.size, kernels[x.kernel.key])
            for x in streak
            if x.kernel and x.kernel.key in kernels
        ]
        for streak in streaks
    ]
    stock = [[Pair(x.size) for x in streak if x.stage == "stock"] for streak in streaks]
    trials: list[tuple[Stage, list[Pair]]] = [("search", _samples(named))]
    if timer.has_stock:
        trials.append(("stock", _samples(stock)))
    run = timer.crashes.noting(timer.run)
    if any(x.seconds for stage, pairs in trials if pairs for x in list(run(pairs, stage))):
        return list(itertools.chain.from_iterable(streaks))
    return []
