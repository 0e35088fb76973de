"""The crashes and hangs that no answer reports, on their way to the file of timings.

A pair that brings the program down is asked again, and may then run. A runner yields only that
last answer, so the crashes before it are collected here.

The `Backend` protocol: all that differs between hipBLASLt, a command and a function.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.timings import Pair, Runner, Stage, Timing
from mlp_select.errors import InputError
from mlp_select.exporters.deploy.job import Deployment
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Device, Problem


class Crashes:
    """The crashes of one problem type that are not recorded yet. Any thread may add one."""

    def __init__(self) -> None:
        self._waiting: deque[Timing] = deque()
        self.count = 0  # This includes those that have been taken.

    def add(self, timing: Timing) -> None:
        self._waiting.append(timing._replace(stage="retried"))
        self.count += 1

    def take(self) -> Iterator[Timing]:
        while self._waiting:
            yield self._waiting.popleft()

    def noting(self, run: Runner) -> Runner:
        """Return a runner for answers that nobody records. It adds the crashes among them here."""

        def noted(pairs: Sequence[Pair], stage: Stage) -> Generator[Timing, None, None]:
            with closing(run(pairs, stage)) as timings:
                for timing in timings:
                    if timing.is_crash:
                        self.add(timing)
                    yield timing

        return noted


# The arguments of each size's logged call. They are empty for a size that came from no log.
Logged = Mapping[tuple[int, ...], Mapping[str, str]]


class Unsupported(InputError):
    """The backend cannot tune this problem type, though it may tune others."""


class Setup(NamedTuple):
    """What a backend finds on this machine without starting a program."""

    program: str | None = None
    library: str | None = None
    missing: tuple[str, ...] = ()  # A message for each thing that a run needs and would not find.


class Timer(NamedTuple):
    """A backend's means of timing one problem type."""

    problem: Problem  # It is complete, but has no device.
    kernels: tuple[Kernel, ...]
    run: Runner
    # The tuning must beat the best of these. None stands for the stock pick, so a runner takes
    # `Pair(size, None)` only if None is here.
    rivals: tuple[Kernel | None, ...]
    crashes: Crashes  # `run` adds those here that are not its answers.
    verifies: bool = False  # Whether the stage "verify" checks a kernel's result.
    # The shard of each kernel, by name. A network picks within one shard.
    shards: Mapping[str, str] = MappingProxyType({})

    @property
    def has_stock(self) -> bool:
        return None in self.rivals


class Deployed(NamedTuple):
    """Selectors, put where a user's program would meet them."""

    # Return the pairs with which the stage "after" times these sizes of a problem type.
    picks: Callable[[Problem, Sequence[tuple[int, ...]]], list[Pair]]
    deployment: Deployment | None = None  # None if the selectors themselves are the product.


class Backend(Protocol):
    """A source of timings, and the place where selectors for its kernels go."""

    rival: str  # What the tuning is compared with, in words, such as "the stock library".

    @property
    def workers(self) -> int:
        """Return how many sizes can be timed at once."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """Return how timings are taken, as plain data for the report."""

    @property
    def notes(self) -> Sequence[str]:
        """Return what the user should know so far, such as that a GPU was dropped."""

    def setup(self) -> Setup:
        """Look for the program and the library. This starts nothing."""

    def problems(self, found: Sequence[Problem]) -> list[Problem]:
        """Return a workload's problem types as this backend names them, or refuse the mix."""

    def kernels(self, problem: Problem) -> tuple[Problem, tuple[Kernel, ...]]:
        """Return the problem type in full and its kernels, or raise `Unsupported`.

        This starts nothing, so a dry run can call it. If `setup` misses the library, there are no
        kernels.
        """

    def check_output(self, folder: Path) -> None:
        """Raise `InputError` now if `deploy` could not write to `folder` later."""

    def start(self, on_device: Callable[[Device], None]) -> str | None:
        """Make sure that timings can be taken, and return a digest of the library if there is one.

        `on_device` is told the GPU and the build before any timing is yielded, in the caller's
        thread. It may raise to end the run.
        """

    def timer(self, problem: Problem, logged: Logged, earlier: Sequence[Timing] = ()) -> Timer:
        """Return the timer for a problem type, after a short trial of it.

        `logged` has the workload's sizes, the heaviest first. `earlier` are the timings of earlier
        runs, whose kernels must still be this build's. `Unsupported` concerns only this problem
        type. Any other `InputError` ends the run, and names the remedy.
        """

    def describe(self, benchmarks: Benchmarks) -> Benchmarks:
        """Return `benchmarks` with what the backend knows of their kernels, ready for `fit`."""

    def deploy(
        self, selectors: Sequence[tuple[str, Selector]], folder: Path, *, final: bool = False
    ) -> Deployed:
        """Put named selectors to use. From now on the stage "after" goes through `folder`.

        A `final` library is self-contained. Any other is quick to write, and only fit to be timed.
        """

    def load(self, folder: Path) -> Deployed:
        """Send the stage "after" through the library in `folder`, unless it is missing or stale.

        Call this before `timer`, whose trial then accepts a log that was taken with that library.
        """
