"""The table of measurements that every reader produces."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from mlp_select.errors import InputError
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import as_sizes, label

CANNOT_RUN, SKIPPED, UNTRIED = -1.0, 0.0, np.nan

Kind = Literal["timings", "winners", "baseline"]


class Note(NamedTuple):
    """Something that a reader dropped or doubts, and how often."""

    file: str  # empty if it is about the merged table
    kind: str  # a fixed word, for scripts
    number: int
    text: str

    def __str__(self) -> str:
        count = "" if self.kind.endswith("_file") else f"{self.number:,} "
        return f"{self.file}: {count}{self.text}" if self.file else f"{count}{self.text}"


@dataclass(frozen=True, eq=False, repr=False)
class Benchmarks:
    """Kernels against distinct sizes, for one problem type on one GPU.

    `sizes` is `[rows, (M, N, batch, K)]`. `speed` is `[rows, kernels]`, in GFLOP/s, with -1 where
    a kernel cannot run, 0 where it was skipped as slow, and NaN where it was not measured.
    `solutions` takes plain names too.

    `kind` is "timings"; or "winners", where `speed` is 1 for a size's winner and lost speed cannot
    be known; or "baseline", where only the library's own pick was timed.
    """

    sizes: np.ndarray
    speed: np.ndarray
    solutions: tuple[Kernel, ...]
    _: dataclasses.KW_ONLY
    problem: Problem = field(default_factory=Problem)
    kind: Kind = "timings"
    calls: np.ndarray | None = None  # [rows]: how often a workload calls each size
    baseline: np.ndarray | None = None  # [rows]: the speed of the library's own pick, or NaN
    excluded: tuple[str, ...] = ()  # names and patterns of kernels that must not be picked
    notes: tuple[Note, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)  # each one's SHA-256
    simulated: bool = False

    def __post_init__(self) -> None:
        kernels = tuple(Kernel(x) if isinstance(x, str) else x for x in self.solutions)
        sizes = as_sizes(self.sizes).astype(np.int64, copy=False).view()
        speed = np.asarray(self.speed, np.float32).view()
        if sizes.ndim != 2 or speed.shape != (len(sizes), len(kernels)):
            raise InputError(
                f"speed must be [{len(sizes)} sizes, {len(kernels)} kernels], found {speed.shape}"
            )
        sizes.flags.writeable = speed.flags.writeable = False
        for name, value in (("sizes", sizes), ("speed", speed), ("solutions", kernels)):
            object.__setattr__(self, name, value)

    @cached_property
    def kernels(self) -> tuple[str, ...]:
        return tuple(kernel.name for kernel in self.solutions)

    @cached_property
    def best(self) -> np.ndarray:
        """The best measured speed for each size."""
        return np.fmax.reduce(self.speed, axis=1, initial=0)

    def take(self, rows: Any) -> "Benchmarks":
        """Some of the sizes, by position, slice or mask."""
        return dataclasses.replace(
            self,
            sizes=self.sizes[rows],
            speed=self.speed[rows],
            calls=None if self.calls is None else self.calls[rows],
            baseline=None if self.baseline is None else self.baseline[rows],
        )

    def __repr__(self) -> str:
        return (
            f"Benchmarks({len(self.sizes)} sizes x {len(self.solutions)} kernels, {self.problem})"
        )


def with_note(benchmarks: Benchmarks, kind: str, number: int | np.integer, text: str) -> Benchmarks:
    """With a note about the whole table, unless there is nothing to count."""
    if not number:
        return benchmarks
    note = Note("", kind, int(number), text)
    return dataclasses.replace(benchmarks, notes=(*benchmarks.notes, note))


def require_comparable(benchmarks: Benchmarks) -> None:
    """Refuse data from which no winner follows."""
    if benchmarks.kind == "baseline":
        raise InputError(
            "only one kernel was timed for each size, or none was named: that is a baseline, not "
            "proof of a winner. Add tuning results, or time many kernels (--algo_method all)"
        )
    if not len(benchmarks.sizes):
        raise InputError("there is no measured size")
    sizes, rows = np.unique(benchmarks.sizes, axis=0, return_counts=True)
    if rows.max() > 1:  # a held-out size could then be trained on
        raise InputError(f"the size {label(sizes[rows.argmax()])} has several rows; merge them")
    if not (np.isfinite(benchmarks.best) & (benchmarks.best > 0)).all():
        raise InputError("every size needs a finite speed above 0 from some kernel")
