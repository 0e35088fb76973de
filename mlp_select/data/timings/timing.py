"""One timing: what a backend is asked, and what it answers."""

from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple

from mlp_select.gemm.kernels import Kernel

# A stage says why a timing was taken:
#   stock      the library's own pick, before any tuning;
#   search     the search for each size's best kernel;
#   neighbour  a size's winner, tried at the workload's other sizes;
#   rival      the search for the best single kernel;
#   verify     a check of the kernel's result, whose time is not used;
#   confirm    a finalist, timed again in a process of its own;
#   before     the final comparison, without the tuning;
#   after      the final comparison, with the tuning;
#   retried    a crash or a hang, in any of those, that did not settle the pair that was running.
Stage = Literal[
    "stock", "search", "neighbour", "rival", "verify", "confirm", "before", "after", "retried"
]
SEARCH_STAGES = ("search", "neighbour", "rival")
RANKING_STAGES = ("stock", *SEARCH_STAGES, "confirm")  # The other stages do not rank kernels.
Status = Literal["ok", "cannot_run", "wrong", "crashed", "timed_out"]
CRASHES = ("crashed", "timed_out")


class Pair(NamedTuple):
    """A request for one timing."""

    size: tuple[int, ...]  # This is the problem as its `Space` encodes it.
    kernel: Kernel | None = None  # None asks for the library's own pick.


class Timing(NamedTuple):
    """The answer to a `Pair`."""

    size: tuple[int, ...]
    kernel: Kernel | None  # None if the library was asked for its pick, and named none.
    stage: Stage
    status: Status
    seconds: float | None = None  # The time of one call. It is None unless the status is "ok".

    @property
    def is_fault(self) -> bool:
        """Whether something went wrong. A kernel that declines the size is no fault."""
        return self.status not in ("ok", "cannot_run")

    @property
    def is_crash(self) -> bool:
        """Whether the program crashed or hung."""
        return self.status in CRASHES


# A runner yields timings as they arrive, at most one for each pair. Closing it stops the work.
Runner = Callable[[Sequence[Pair], Stage], Generator[Timing, None, None]]
