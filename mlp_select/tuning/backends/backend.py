"""The `Backend` protocol: all that differs between hipBLASLt, a command and a function."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.timings.timing import Pair, Runner, Timing
from mlp_select.errors import InputError
from mlp_select.exporters.deploy.result import Deployment
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.inference.selector import Selector
from mlp_select.tuning.backends.crashes import Crashes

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
