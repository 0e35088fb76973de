"""The `Backend` protocol: all that differs between hipBLASLt, a command and a function.

The last two time the user's own kernels, with no library, and share a base class here.

A pair that brings the benchmark program down is asked again, and may then run. A runner yields only
that last answer, so the crashes and hangs before it are collected for the file of timings.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.timings import Pair, Runner, Stage, Timing
from mlp_select.errors import InputError, option, quote
from mlp_select.exporters.deploy.job import Deployment
from mlp_select.model.selector import Selector
from mlp_select.problems.constraints import Constraints, as_constraints, possible, valid_table
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.kernel_list import KernelList, Kernels, as_kernels
from mlp_select.problems.problem_type import Device, Problem, listing
from mlp_select.problems.space import Space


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
    kernels: KernelList
    run: Runner
    has_stock: bool  # Whether a library has a pick of its own, which `Pair(size, None)` asks for.
    crashes: Crashes  # `run` adds those here that are not its answers.
    verifies: bool = False  # Whether the stage "verify" checks a kernel's result.
    # The shard of each kernel, by name. A network picks within one shard.
    shards: Mapping[str, str] = MappingProxyType({})
    constraints: tuple[str, ...] = ()  # `run` passes over a pair that breaks one.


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

    def kernels(self, problem: Problem) -> tuple[Problem, Sequence[Kernel]]:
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


def timing_of(pair: Pair, stage: Stage, answer: Any, space: Space) -> Timing:
    """Return the timing for an answer in seconds. None, -1, infinity and NaN say "cannot run"."""
    try:
        seconds = math.nan if answer is None else float(answer)
    except (TypeError, ValueError):
        seconds = 0
    if seconds == -1 or not math.isfinite(seconds):
        return Timing(*pair, stage, "cannot_run")
    if seconds <= 0 or isinstance(answer, bool):
        raise InputError(
            f"the time of {quote(pair.kernel and pair.kernel.name)} at {space.label(pair.size)} "
            f"must be seconds above 0, or None or -1 if it cannot run; found {quote(answer)}"
        )
    return Timing(*pair, stage, "ok", seconds)


class OwnKernels(ABC):
    """The part of a `Backend` that follows from a fixed list of kernels and no stock pick."""

    rival = "the best single kernel"

    def __init__(self, kernels: Kernels, space: Space, constraints: Constraints = ()) -> None:
        self._kernels, self._space = as_kernels(kernels), space
        self._constraints = as_constraints(constraints)
        possible(self._constraints, space, self._kernels)

    @abstractmethod
    def _runner(self, earlier: Sequence[Timing], crashes: Crashes) -> Runner:
        """Return the runner, given the earlier timings of kernels that are still in the list."""

    def problems(self, found: Sequence[Problem]) -> list[Problem]:
        if len(found) > 1:
            raise InputError(
                f"the workload has several problem types, and {option('command')} times one. "
                f"Choose with one of:\n{listing(found)}"
            )
        return list(found)

    def kernels(self, problem: Problem) -> tuple[Problem, Sequence[Kernel]]:
        return problem, self._kernels

    def check_output(self, folder: Path) -> None:  # noqa: B027 (there is no library to write)
        pass

    def timer(self, problem: Problem, logged: Logged, earlier: Sequence[Timing] = ()) -> Timer:
        own = self._kernels.own(x.kernel for x in earlier)
        known = [
            x._replace(kernel=own[x.kernel.key])
            for x in earlier
            if x.kernel and x.kernel.key in own
        ]
        crashes = Crashes()
        run = self._runner([x for x in known if self._is_valid(x)], crashes)

        def run_valid(pairs: Sequence[Pair], stage: Stage) -> Generator[Timing, None, None]:
            if valid := list(filter(self._is_valid, pairs)):
                yield from run(valid, stage)

        return Timer(
            problem, self._kernels, run_valid, False, crashes, constraints=self._constraints
        )

    def _is_valid(self, pair: Pair | Timing) -> bool:
        if not self._constraints or pair.kernel is None:
            return True
        sizes = np.array([pair.size])
        return valid_table(
            self._constraints, self._space, [pair.kernel], sizes, invented=True
        ).item()

    def describe(self, benchmarks: Benchmarks) -> Benchmarks:
        return benchmarks

    def deploy(
        self, selectors: Sequence[tuple[str, Selector]], folder: Path, *, final: bool = False
    ) -> Deployed:
        ((_, selector),) = selectors

        def picks(problem: Problem, sizes: Sequence[tuple[int, ...]]) -> list[Pair]:
            columns = np.asarray(selector.pick(np.array(sizes))) if sizes else ()
            # Where no kernel is valid, -1 gives the last one, and the timer passes over that pair.
            return [Pair(x, selector.solutions[i]) for x, i in zip(sizes, columns, strict=True)]

        return Deployed(picks)

    def load(self, folder: Path) -> Deployed:
        raise InputError(f"{folder}: kernels of your own have a selector, but no library to time")
