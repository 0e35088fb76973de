"""What every runner is asked, and what it answers."""

from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple

from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.sizes import Size

# Why a timing was taken: the library's own pick; the search; a check of the kernel's result; a
# finalist in a process of its own; and the final comparison, without and with the tuning.
Stage = Literal["stock", "search", "verify", "confirm", "before", "after"]
Status = Literal["ok", "cannot_run", "wrong", "crashed", "timed_out"]


class Pair(NamedTuple):
    size: Size
    kernel: Kernel | None = None  # None asks for the library's own pick


class Timing(NamedTuple):
    size: Size
    kernel: Kernel | None  # None if the library was asked for its pick, and named none
    stage: Stage
    status: Status
    seconds: float | None = None  # of one call; None unless the status is "ok"

    @property
    def is_fault(self) -> bool:
        """Whether something went wrong, as against a kernel that declined the size."""
        return self.status not in ("ok", "cannot_run")


# Yields timings as they arrive, at most one for each pair. Closing it stops the work.
Runner = Callable[[Sequence[Pair], Stage], Generator[Timing, None, None]]


def kernel_key(kernel: Kernel | None) -> int | str | None:
    """What tells kernels apart within one build: the solution index, or else the name."""
    if kernel is None:
        return None
    return kernel.name if kernel.index is None else kernel.index
