"""The table of measurements that every reader produces."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from mlp_select.data.cells import CANNOT_RUN, UNTRIED, Cells, combine
from mlp_select.data.notes import Note, note
from mlp_select.errors import InputError, quote
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import as_sizes, find_rows, label

if TYPE_CHECKING:
    import pandas as pd

Kind = Literal["timings", "winners", "baseline"]
Rows = np.ndarray | slice | Sequence[int]


def _kernel(given: object) -> Kernel:
    if not isinstance(given, str | Kernel):
        raise InputError(f"a kernel must be a name or a Kernel, found {quote(given)}")
    return Kernel(given) if isinstance(given, str) else given


def _numbers(name: str, values: ArrayLike, dtype: type) -> np.ndarray:
    try:
        return np.asarray(values, dtype).view()
    except (TypeError, ValueError):
        raise InputError(f"{name} must hold numbers, in rows of equal length") from None


def _speed(values: ArrayLike, sizes: np.ndarray, kernels: int) -> np.ndarray:
    """As in a file, a negative value other than -1 is no measurement."""
    speed = _numbers("speed", values, np.float32)
    if sizes.ndim != 2 or speed.shape != (len(sizes), kernels):
        raise InputError(
            f"speed must be [{len(sizes)} sizes, {kernels} kernels], found {speed.shape}"
        )
    if np.fmax.reduce(speed, axis=None, initial=0) == np.inf:
        size = sizes[np.isposinf(speed).any(axis=1)][0]
        raise InputError(f"the size {label(size)} has the speed inf; use NaN for no measurement")
    negative = speed < 0
    if (speed[negative] != CANNOT_RUN).any():
        speed = np.where(negative & (speed != CANNOT_RUN), np.float32(UNTRIED), speed)
    return speed


def _one_for_each_size(name: str, values: ArrayLike | None, rows: int) -> np.ndarray | None:
    if values is None:
        return None
    numbers = _numbers(name, values, np.float64)
    if numbers.shape != (rows,):
        raise InputError(f"{name} must be [{rows} sizes], found {numbers.shape}")
    return numbers


@dataclass(frozen=True, eq=False, repr=False)
class Benchmarks:
    """Kernels against distinct sizes, for one problem type on one device.

    `sizes` is `[rows, (M, N, batch, K)]`. `speed` is `[rows, kernels]`, in GFLOP/s, with -1 where
    a kernel cannot run, 0 where it was skipped as slow, and NaN where it was not measured.
    `solutions` takes plain names too.

    `kind` is "timings"; or "winners", where `speed` is 1 for a size's winner and lost speed cannot
    be known; or "baseline", where only the library's own pick was timed.

    A size at which no kernel got a timing has no best speed to learn from. Readers and `join` keep
    such rows in `failed`, so that they are not asked for again.

    >>> first = Benchmarks([[64, 64, 1, 64]], [[50, 100]], ["a", "b"])
    >>> second = Benchmarks([[64, 64, 1, 64], [8, 8, 1, 8]], [[200], [-1]], ["c"])
    >>> both = first.join(second)
    >>> both.efficiency.tolist(), both.failed_sizes.tolist()
    ([[0.25, 0.5, 1.0]], [[8, 8, 1, 8]])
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
    failed: "Benchmarks | None" = None
    pickable: tuple[str, ...] = ()  # the only kernels that a new selector may pick; empty is all

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            kinds = ", ".join(get_args(Kind))
            raise InputError(f"kind must be one of {kinds}, found {quote(self.kind)}")
        kernels = tuple(map(_kernel, self.solutions))
        sizes = as_sizes(self.sizes).astype(np.int64, copy=False).view()
        speed = _speed(self.speed, sizes, len(kernels))
        calls = _one_for_each_size("calls", self.calls, len(sizes))
        if calls is not None and not (np.isfinite(calls) & (calls >= 0)).all():
            raise InputError("calls must be finite, and not negative")
        baseline = _one_for_each_size("baseline", self.baseline, len(sizes))
        sizes.flags.writeable = speed.flags.writeable = False
        checked = {"sizes": sizes, "speed": speed, "calls": calls, "baseline": baseline}
        for name, value in (*checked.items(), ("solutions", kernels)):
            object.__setattr__(self, name, value)

    @property
    def device(self) -> Device:
        return self.problem.device

    @cached_property
    def kernels(self) -> tuple[str, ...]:
        return tuple(kernel.name for kernel in self.solutions)

    @cached_property
    def best(self) -> np.ndarray:
        """The best measured speed for each size."""
        return np.fmax.reduce(self.speed, axis=1, initial=0)

    @property
    def efficiency(self) -> np.ndarray:
        """Each speed over the best one for its size, `[rows, kernels]`; 0 if it is no timing."""
        return efficiency_of(self.speed, self.best[:, None])

    @cached_property
    def winners(self) -> np.ndarray:
        """The column of the best kernel for each size."""
        return (self.speed == self.best[:, None]).argmax(axis=1)

    @cached_property
    def general(self) -> np.ndarray:
        """For each kernel: its rule accepts every size, and it is never -1."""
        by_rule = np.array([kernel.rule.is_general for kernel in self.solutions], bool)
        return by_rule & (np.fmin.reduce(self.speed, axis=0, initial=0) > CANNOT_RUN)

    @property
    def failed_sizes(self) -> np.ndarray:
        """The sizes at which no kernel got a timing, `[rows, 4]`."""
        own = self.sizes[self.best <= 0]
        return own if self.failed is None else np.concatenate([own, self.failed.sizes])

    def join(self, *others: "Benchmarks") -> "Benchmarks":
        """These measurements and the others', as if their files had been read together.

        A cell that was timed in several gets the median, and calls add up.
        """
        return _join([self, *others])

    def take(self, rows: Rows) -> "Benchmarks":
        """Some of the sizes, by position, slice or mask."""
        return dataclasses.replace(
            self,
            sizes=self.sizes[rows],
            speed=self.speed[rows],
            calls=None if self.calls is None else self.calls[rows],
            baseline=None if self.baseline is None else self.baseline[rows],
        )

    def to_frame(self) -> "pd.DataFrame":
        """A pandas DataFrame with a row for each measured cell, which `read_benchmarks` reads.

        Its columns are m, n, batch, k, kernel and gflops, where -1 and 0 mean what they do in
        `speed`. Data of winners has the one column winner for those last two. What is known of the
        solution indices, the problem type and the device follows.

        >>> Benchmarks([[64, 32, 1, 16]], [[50, -1]], ["a", "b"]).to_frame()
            m   n  batch   k kernel  gflops
        0  64  32      1  16      a    50.0
        1  64  32      1  16      b    -1.0
        """
        from mlp_select.data.frame import long_frame

        tables = [self] if self.failed is None else [self, self.failed]
        return long_frame(list(map(_cells, tables)), self.problem, self.kind == "winners")

    def __repr__(self) -> str:
        return (
            f"Benchmarks({len(self.sizes)} sizes x {len(self.solutions)} kernels, {self.problem})"
        )


def efficiency_of(speed: np.ndarray, best: np.ndarray) -> np.ndarray:
    """The one definition of efficiency: a speed over the best speed, and 0 if it is no timing."""
    return np.where(speed > 0, speed, 0) / np.where(best > 0, best, 1)


def with_failed_apart(benchmarks: Benchmarks) -> Benchmarks:
    """With the rows that have no timing moved to `failed`."""
    if (timed := benchmarks.best > 0).all():
        return benchmarks
    failed = dataclasses.replace(benchmarks.take(~timed), failed=None, notes=())
    if benchmarks.failed is not None:
        sizes, speed, kernels, *_ = combine([_cells(failed), _cells(benchmarks.failed)])
        failed = Benchmarks(sizes, speed, kernels, problem=failed.problem, kind=failed.kind)
    return dataclasses.replace(benchmarks.take(timed), failed=failed)


def _cells(benchmarks: Benchmarks) -> Cells:
    return Cells(benchmarks.sizes, benchmarks.speed, benchmarks.solutions)


def _join(tables: Sequence[Benchmarks]) -> Benchmarks:
    problem, kind = tables[0].problem, tables[0].kind
    for table in tables:
        if not problem.agrees_with(table.problem):
            raise InputError(f"{problem} cannot be joined with {table.problem}")
        if table.kind != kind:
            raise InputError(f"data of the kind {kind} cannot be joined with {table.kind}")
        problem |= table.problem
    failed = [table.failed for table in tables if table.failed is not None]
    sizes, speed, kernels, *_ = combine([_cells(table) for table in (*tables, *failed)])
    calls, baseline = np.zeros(len(sizes)), np.full(len(sizes), np.nan)
    for table in tables:
        rows = find_rows(table.sizes, sizes)
        if table.calls is not None:
            np.add.at(calls, rows, table.calls)
        if table.baseline is not None:
            baseline[rows] = np.where(table.baseline > 0, table.baseline, baseline[rows])
    joined = Benchmarks(
        sizes,
        speed,
        kernels,
        problem=problem,
        kind=kind,
        calls=calls if calls.any() else None,
        baseline=None if np.isnan(baseline).all() else baseline,
        excluded=tuple(dict.fromkeys(x for table in tables for x in table.excluded)),
        notes=tuple(x for table in tables for x in table.notes),
        files={name: digest for table in tables for name, digest in table.files.items()},
        simulated=any(table.simulated for table in tables),
        pickable=tuple(dict.fromkeys(x for table in tables for x in table.pickable)),
    )
    return with_failed_apart(joined)


def with_note(
    benchmarks: Benchmarks, kind: str, number: int | np.integer, detail: str = ""
) -> Benchmarks:
    """With a note about the whole table, unless there is nothing to count."""
    if not number:
        return benchmarks
    notes = (*benchmarks.notes, note(kind, int(number), detail=detail))
    return dataclasses.replace(benchmarks, notes=notes)


def comparable(benchmarks: Benchmarks) -> Benchmarks:
    """The sizes that have a winner. Data from which none follows is refused."""
    if benchmarks.kind == "baseline":
        raise InputError(
            "only one kernel was timed for each size, or none was named: that is a baseline, not "
            "proof of a winner. Add tuning results, or time many kernels (--algo_method all)"
        )
    if not (benchmarks.best > 0).any():
        raise InputError("there is no measured size")
    sizes, rows = np.unique(benchmarks.sizes, axis=0, return_counts=True)
    if rows.max() > 1:  # a held-out size could then be trained on
        raise InputError(f"the size {label(sizes[rows.argmax()])} has several rows; merge them")
    return with_failed_apart(benchmarks)
