"""`Benchmarks`: the measured speed of each kernel at each size, for one problem type."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from mlp_select import limits
from mlp_select.data.notes import Note, note
from mlp_select.errors import InputError, first_few, quote
from mlp_select.problems.constraints import as_constraints, may_run
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.space import GEMM, Space

if TYPE_CHECKING:
    import pandas as pd

# A cell that holds no speed holds one of these. Tensile's own files use the first two.
CANNOT_RUN = -1.0
SKIPPED = 0.0  # The benchmark gave up on the kernel because it was slow.
UNTRIED = np.nan

Kind = Literal["timings", "winners", "baseline"]
Rows = np.ndarray | slice | Sequence[int]


class StridedWinner(NamedTuple):
    """The winner of one call, which has leading dimensions as well as a size."""

    size: tuple[int, ...]
    leading_dimensions: tuple[int, ...]  # These are lda, ldb and ldc.
    kernel: str


_ROLES = ("dimension", "kernel", "time", "problem type", "device", "run", "outcome", "unused")
_LISTED_COLUMNS = 20  # A line names no more columns of one role than this.


class Roles(NamedTuple):
    """What each column of a table was taken for.

    >>> print(Roles({"m": "dimension", "us": "time", "tag": "unused"}, "us"))
    dimension m; time us (in us); unused tag
    """

    columns: Mapping[str, str] = {}
    unit: str = ""  # This is the unit of the times. There are several if tables differ in it.
    guessed: frozenset[str] = frozenset()  # These are settings only for want of another role.

    @classmethod
    def of(cls, tables: Iterable["Roles"]) -> "Roles":
        """Return the roles in several tables. A column that any of them uses counts as used."""
        columns: dict[str, str] = {}
        units: dict[str, None] = {}
        for own in tables:
            columns |= {
                x: y for x, y in own.columns.items() if columns.get(x, "unused") == "unused"
            }
            units |= dict.fromkeys(own.unit.split(", ") if own.unit else ())
        return cls(columns, ", ".join(units))

    def named(self, role: str) -> list[str]:
        """Return the columns that have a role."""
        return [name for name, own in self.columns.items() if own == role]

    def to_dict(self) -> dict[str, object]:
        """Return the keys that `--json` has for the roles."""
        return {"columns": dict(self.columns), "unit": self.unit or None}

    def __str__(self) -> str:
        units = {"time": f" (in {self.unit})"}
        return "; ".join(
            f"{role} {first_few(names, _LISTED_COLUMNS)}{units.get(role, '')}"
            for role in _ROLES
            if (names := [x if x.isprintable() and x else quote(x) for x in self.named(role)])
        )


def check_extent(sizes: int, kernels: int, entries: int | None = None) -> None:
    """Refuse a table that is past the limits, before its memory is taken.

    Every cell takes memory, so a large table that is made of few `entries` is refused too.
    """
    limits.check(kernels, limits.KERNELS, "kernels")
    limits.check(cells := sizes * kernels, limits.CELLS, "cells of sizes by kernels")
    if entries is not None and cells > max(
        limits.SPARSE_CELLS, limits.CELLS_FOR_A_TIMING * entries
    ):
        raise InputError(
            f"{sizes:,} sizes by {kernels:,} kernels have only {entries:,} timings. Past "
            f"{limits.SPARSE_CELLS:,} cells, the limit is {limits.CELLS_FOR_A_TIMING} for each "
            "timing. Nothing can be learned of kernels that so seldom recur: does a kernel's name "
            "hold the problem, or a number of the row?"
        )


def _kernel(given: object) -> Kernel:
    if not isinstance(given, str | Kernel):
        raise InputError(f"a kernel must be a name or a Kernel, found {quote(given)}")
    return Kernel(given) if isinstance(given, str) else given


def _frozen(values: ArrayLike, dtype: type) -> np.ndarray:
    """Return a read-only array that no caller can change through another reference."""
    # Another table's array is safe already, so `replace` need not copy a large table.
    is_safe = isinstance(values, np.ndarray) and not (
        values.flags.writeable or values.base is not None
    )
    array: np.ndarray = np.asarray(values, dtype) if is_safe else np.array(values, dtype)
    array.flags.writeable = False
    return array


def _numbers(name: str, values: ArrayLike, dtype: type) -> np.ndarray:
    try:
        return _frozen(values, dtype)
    except (TypeError, ValueError):
        raise InputError(f"{name} must hold numbers, in rows of equal length") from None


def _speed(values: ArrayLike, sizes: np.ndarray, kernels: int, space: Space) -> np.ndarray:
    """Check the speeds. As in a file, a negative value other than -1 is no measurement."""
    speed = _numbers("speed", values, np.float32)
    if sizes.ndim != 2 or speed.shape != (len(sizes), kernels):
        raise InputError(
            f"speed must be [{len(sizes)} sizes, {kernels} kernels], found {speed.shape}"
        )
    if np.fmax.reduce(speed, axis=None, initial=0) == np.inf:
        size = space.label(sizes[np.isposinf(speed).any(axis=1)][0])
        raise InputError(f"the size {size} has the speed inf; use NaN for no measurement")
    negative = speed < 0
    if (speed[negative] != CANNOT_RUN).any():
        speed = _frozen(np.where(negative & (speed != CANNOT_RUN), UNTRIED, speed), np.float32)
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
    """The measured speed of each kernel at each size, for one problem type on one device.

    The table is immutable: it copies the arrays that it is given.

    Args:
        sizes: `[rows, (M, N, batch, K)]`, each size once. In another `space`, these are that
            space's encoded problems.
        speed: `[rows, kernels]`, in GFLOP/s, or in calls a second in another space. It holds -1
            where a kernel cannot run, 0 where it was skipped as slow, and NaN where it was not
            measured.
        solutions: A `Kernel` or a name for each column.
        problem: The problem type and the device.
        kind: "timings"; or "winners", where `speed` is 1 for the winner of each size, so that lost
            speed cannot be known; or "baseline", where only the library's own pick was timed.
        calls: How often a workload calls each size.
        baseline: The speed of the library's own pick at each size, or NaN.
        excluded: Names and patterns of kernels that must not be picked.
        notes: What the readers dropped or doubted.
        files: The SHA-256 of each file that was read.
        simulated: Whether the speeds come from a simulation.
        failed: The sizes at which no kernel got a timing. They teach nothing, but are kept so that
            they are not suggested again.
        pickable: The only kernels that a new selector may pick. If it is empty, all may be picked.
        space: The dimensions of a problem.
        strided_winners: TunableOp's winners with their leading dimensions. A selector picks by size
            alone, but the exports that list calls keep such calls apart.
        workspace: The least bytes of workspace that the workload's calls give, if that is known.
        constraints: Expressions over the dimensions and the kernels' settings. A selector that is
            fitted to the table keeps them, and picks no kernel where one is false.
        roles: What each column was taken for, if the data was read from tables.
        is_rate: Whether, in another space, the speeds are a table's own rates in GFLOP/s.
        prior: The table of another GPU or build that guided the search for these timings. That
            search avoided what failed there, so a fit needs the prior to know those limits.

    Raises:
        InputError: The arrays do not fit together, or hold a value that is not allowed.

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
    calls: np.ndarray | None = None
    baseline: np.ndarray | None = None
    excluded: tuple[str, ...] = ()
    notes: tuple[Note, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    simulated: bool = False
    failed: "Benchmarks | None" = None
    pickable: tuple[str, ...] = ()
    space: Space = GEMM
    strided_winners: tuple[StridedWinner, ...] = ()
    workspace: int | None = None
    constraints: tuple[str, ...] = ()
    roles: Roles = field(default_factory=Roles)
    is_rate: bool = False
    prior: "Benchmarks | None" = None

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            kinds = ", ".join(get_args(Kind))
            raise InputError(f"kind must be one of {kinds}, found {quote(self.kind)}")
        kernels = tuple(map(_kernel, self.solutions))
        sizes = _frozen(self.space.checked(self.sizes), np.int64)
        speed = _speed(self.speed, sizes, len(kernels), self.space)
        calls = _one_for_each_size("calls", self.calls, len(sizes))
        if calls is not None and not (np.isfinite(calls) & (calls >= 0)).all():
            raise InputError("calls must be finite, and not negative")
        baseline = _one_for_each_size("baseline", self.baseline, len(sizes))
        checked: dict[str, object] = {
            "sizes": sizes,
            "speed": speed,
            "calls": calls,
            "baseline": baseline,
        }
        checked["constraints"] = as_constraints(self.constraints)
        for name, value in (checked | {"solutions": kernels, "files": dict(self.files)}).items():
            object.__setattr__(self, name, value)

    @property
    def device(self) -> Device:
        """The GPU that the kernels were timed on."""
        return self.problem.device

    @cached_property
    def kernels(self) -> tuple[str, ...]:
        """The name of the kernel in each column."""
        return tuple(kernel.name for kernel in self.solutions)

    @cached_property
    def best(self) -> np.ndarray:
        """The best measured speed for each size."""
        return _frozen(np.fmax.reduce(self.speed, axis=1, initial=0), np.float32)

    @property
    def efficiency(self) -> np.ndarray:
        """Each speed over the best one for its size, `[rows, kernels]`; 0 if it is no timing."""
        return efficiency_of(self.speed, self.best[:, None])

    @cached_property
    def winners(self) -> np.ndarray:
        """The column of the best kernel for each size."""
        return _frozen((self.speed == self.best[:, None]).argmax(axis=1), np.int64)

    @cached_property
    def allowed(self) -> np.ndarray:
        """Whether each kernel's rule and the constraints accept each size, `[rows, kernels]`."""
        return may_run(self.constraints, self.space, self.solutions, self.sizes)

    @cached_property
    def general(self) -> np.ndarray:
        """Whether each kernel runs every size, by its rule and as far as it was measured."""
        by_rule = np.array([kernel.rule.is_general for kernel in self.solutions], bool)
        return by_rule & (np.fmin.reduce(self.speed, axis=0, initial=0) > CANNOT_RUN)

    @property
    def failed_sizes(self) -> np.ndarray:
        """The sizes at which no kernel got a timing, `[rows, dimensions]`."""
        own = self.sizes[self.best <= 0]
        return own if self.failed is None else np.concatenate([own, self.failed.sizes])

    def join(self, *others: "Benchmarks") -> "Benchmarks":
        """Combine tables as if their files had been read together.

        A cell that several tables have timed gets the median, and calls add up. If the tables are
        of several builds, only the largest build keeps its solution indices, and a note says so.

        Args:
            *others: Tables of the same kind, space, problem type and GPU.

        Returns:
            A new table with the sizes and the kernels of all.

        Raises:
            InputError: The tables cannot be compared.
        """
        from mlp_select.data.long_table import join  # That module builds on this one.

        return join([self, *others])

    def take(self, rows: Rows) -> "Benchmarks":
        """Return a table of some of the sizes.

        Args:
            rows: Their positions, a slice or a mask.
        """
        return dataclasses.replace(
            self,
            sizes=self.sizes[rows],
            speed=self.speed[rows],
            calls=None if self.calls is None else self.calls[rows],
            baseline=None if self.baseline is None else self.baseline[rows],
        )

    def in_space(self, space: Space) -> "Benchmarks":
        """Return this table with its problems encoded for another space, such as a selector's.

        Raises:
            InputError: `space` has other dimensions, or lacks a category that occurs here.
        """
        if space == self.space:
            return self
        sizes = space.recode(self.sizes, self.space)
        failed = self.failed and self.failed.in_space(space)
        return dataclasses.replace(self, sizes=sizes, space=space, failed=failed)

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with a row for each measured cell, which `read_benchmarks` reads.

        Its columns are m, n, batch, k, kernel and gflops, where -1 and 0 mean what they do in
        `speed`. Data of winners has the one column winner for those last two. What is known of the
        solution indices, the problem type and the device follows. In another space, the columns
        are its dimensions, kernel and time_us, or gflops if it was read from rates.

        >>> Benchmarks([[64, 32, 1, 16]], [[50, -1]], ["a", "b"]).to_frame()
            m   n  batch   k kernel  gflops
        0  64  32      1  16      a    50.0
        1  64  32      1  16      b    -1.0
        """
        from mlp_select.data.frame import long_frame

        return long_frame(self)

    def __repr__(self) -> str:
        return (
            f"Benchmarks({len(self.sizes)} sizes x {len(self.solutions)} kernels, {self.problem})"
        )


def efficiency_of(speed: np.ndarray, best: np.ndarray) -> np.ndarray:
    """Return the efficiency: a speed over the best speed, or 0 where there is no timing."""
    return np.where(speed > 0, speed, 0) / np.where(best > 0, best, 1)


def with_note(
    benchmarks: Benchmarks, kind: str, number: int | np.integer, detail: str = ""
) -> Benchmarks:
    """Add a note about the whole table, unless there is nothing to count."""
    if not number:
        return benchmarks
    notes = (*benchmarks.notes, note(kind, int(number), detail=detail))
    return dataclasses.replace(benchmarks, notes=notes)


def fastest_runnable(speed: np.ndarray, may_run: Callable[[int], bool]) -> int | None:
    """Return the column of the fastest timed kernel that `may_run` allows, or None.

    >>> fastest_runnable(np.array([5.0, -1, 9.0, np.nan]), lambda column: column != 2)
    0
    """
    timed = np.flatnonzero(speed > 0)
    return next(filter(may_run, timed[np.argsort(-speed[timed], kind="stable")].tolist()), None)
