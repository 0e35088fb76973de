"""What lies between a reader and `Benchmarks`.

Every reader but that of Tensile's wide CSV fills a `LongTable`, which has one entry for each
measurement. `LongTable.pivot` turns it into a `RawTable` for each problem type, and those of all
files are then merged.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Kind, StridedWinner
from mlp_select.data.cells import CANNOT_RUN, SKIPPED, check_extent
from mlp_select.data.notes import ReadLog
from mlp_select.files.text import plain_spaces
from mlp_select.problems.dimensions import Value
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.space import GEMM, Space

UNNAMED = ""  # This is the name of the kernel in a log row that names none.

named_kernel = lru_cache(maxsize=1 << 16)(Kernel)  # Files repeat their long names many times.


@dataclass(frozen=True)
class RawTable:
    """The speeds of one file and problem type. Sizes and kernels can still repeat in it.

    Merging turns a "baseline", or "winners" that are `timed`, into timings if other files have
    other kernels for the same sizes.
    """

    problem: Problem
    sizes: np.ndarray
    speed: np.ndarray
    kernels: tuple[Kernel, ...]
    kind: Kind = "timings"
    timed: bool = False  # If true, the `speed` of winners holds their timings instead of 1.
    space: Space = GEMM
    are_rivals: bool = False  # The user chose these kernels to compete, whatever their precision.
    is_rate: bool = False  # The speeds are a table's own rates, and not work over its times.
    strided_winners: tuple[StridedWinner, ...] = ()
    source: "LongTable | None" = None  # It is kept only if it has `unknown` columns.

    def take(self, rows: np.ndarray) -> "RawTable":
        """Return these rows, with the kernels that have a cell in them."""
        speed = self.speed[rows]
        kept = np.flatnonzero(~np.isnan(speed).all(axis=0))
        kernels = tuple(self.kernels[i] for i in kept)
        return replace(self, sizes=self.sizes[rows], speed=speed[:, kept], kernels=kernels)


class Coded(NamedTuple):
    """A column in which values repeat. Entry `i` is `values[codes[i]]`."""

    codes: np.ndarray
    values: Any  # This is a list, or an array with a row for each value.

    @classmethod
    def of(cls, entries: Iterable[Hashable]) -> "Coded":
        """Return the column with these entries. Its values are in the order of first appearance."""
        code_of: dict[Hashable, int] = {}
        codes = [code_of.setdefault(entry, len(code_of)) for entry in entries]
        return cls(np.array(codes, np.int32), list(code_of))

    def merged(self) -> "Coded":
        """Return the same entries, with one code for values that are equal."""
        same = Coded.of(self.values)
        is_distinct = len(same.values) == len(self.values)
        return self if is_distinct else Coded(same.codes[self.codes], same.values)

    def take(self, rows: np.ndarray) -> "Coded":
        """Return these entries, with only their own values, in the order of first appearance."""
        codes = self.codes[rows]
        first = np.full(len(self.values), len(codes))
        np.minimum.at(first, codes, np.arange(len(codes)))
        order = np.argsort(first)
        used = order[: np.count_nonzero(first < len(codes))]
        is_array = isinstance(self.values, np.ndarray)
        values = self.values[used] if is_array else [self.values[i] for i in used]
        return Coded(np.argsort(order).astype(np.int32)[codes], values)


@dataclass(frozen=True)
class LongTable:
    """Measurements, each of one kernel on one size of one problem type.

    Each size and each kernel among the values is used by some entry.
    """

    problems: Coded
    sizes: Coded  # Its values are an array of rows that are encoded for `space`.
    kernels: Coded
    speed: np.ndarray
    space: Space = GEMM
    unknown: Any = field(default=None, repr=False)  # An Arrow table of the columns with no role.
    size_columns: tuple[str, ...] = ()  # These are the names that the dimensions have in the file.

    def take(self, rows: np.ndarray) -> "LongTable":
        """Return the entries at these positions."""
        problems, sizes, kernels = (x.take(rows) for x in (self.problems, self.sizes, self.kernels))
        unknown = None if self.unknown is None else self.unknown.take(rows)
        return LongTable(
            problems, sizes, kernels, self.speed[rows], self.space, unknown, self.size_columns
        )

    def where(self, mask: np.ndarray) -> "LongTable":
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def by_problem(self) -> Iterator[tuple[Problem, "LongTable"]]:
        """Yield each problem type with its own entries."""
        codes, problems = self.problems.merged()
        if len(problems) == 1:
            yield problems[0], self
        elif problems:
            ends = np.cumsum(np.bincount(codes))[:-1]
            groups = np.split(np.argsort(codes, kind="stable"), ends)
            yield from zip(problems, map(self.take, groups), strict=True)

    def pivot(self, kind: Kind) -> list[RawTable]:
        """Return a table of sizes by kernels for each problem type."""
        return [_pivoted(problem, own, kind) for problem, own in self.by_problem()]


def _occurrences(cells: np.ndarray) -> np.ndarray:
    """Return for each entry how many equal ones come before it."""
    order = np.argsort(cells, kind="stable")
    position = np.arange(len(cells), dtype=np.int32)
    is_first = np.diff(cells[order], prepend=-1) != 0
    position -= np.maximum.accumulate(np.where(is_first, position, 0))
    occurrences = np.empty_like(position)
    occurrences[order] = position
    return occurrences


def _pivoted(problem: Problem, table: LongTable, kind: Kind) -> RawTable:
    """Put each entry in its cell. A repeat of a size and kernel opens another row for the size."""
    (rows, sizes), (columns, kernels) = table.sizes, table.kernels
    check_extent(len(sizes), width := len(kernels))
    cells = rows * np.int32(width) + columns
    filled = np.zeros(len(sizes) * width, bool)
    filled[cells] = True
    if np.count_nonzero(filled) < len(cells):
        occurrences = _occurrences(cells)
        depth = np.ones(len(sizes), np.int32)
        np.maximum.at(depth, rows, occurrences + 1)
        check_extent(int(depth.sum()), width)
        sizes = np.repeat(sizes, depth, axis=0)
        cells = ((np.cumsum(depth) - depth)[rows] + occurrences) * width + columns
    speed = np.full((len(sizes), width), np.nan, np.float32)
    speed.reshape(-1)[cells] = table.speed
    source = None if table.unknown is None else table
    return RawTable(problem, sizes, speed, tuple(kernels), kind, space=table.space, source=source)


class Cell(NamedTuple):
    """One measurement, as the reader of a log finds it."""

    problem: Problem
    size: tuple[Value, ...]
    kernel: Kernel
    speed: float


def tables_of_cells(
    cells: Iterable[Cell], kind: Kind, log: ReadLog, dims: Sequence[str] = ()
) -> list[RawTable]:
    """Pivot the cells of a log. `dims` names the values of a size, unless it is a GEMM's."""
    if not (columns := list(zip(*cells, strict=True))):
        return []
    problems, sizes, kernels = map(Coded.of, columns[:3])
    space = Space.of(dims, sizes.values) if dims else GEMM
    rows = space.rows(sizes.values) if dims else np.array(sizes.values, np.int64)
    speed = usable(np.array(columns[3]), log, 0)
    return LongTable(problems, sizes._replace(values=rows), kernels, speed, space).pivot(kind)


def kernel_name(text: str, log: ReadLog, line: int = 0) -> str:
    """Return a name without the odd spaces that copying from a web page or a chat leaves in it."""
    name = plain_spaces(text)
    log.add("odd_spaces", line, name != text.strip())
    return name


def numbered_kernels(names: Sequence[str], log: ReadLog) -> list[Kernel]:
    """Return a kernel for each column of a wide table. A name that repeats gets a number."""
    seen: Counter[str] = Counter()
    kernels = []
    for name in names:
        seen[name] = uses = seen.get(name, 0) + 1
        kernels.append(named_kernel(name if uses == 1 else f"{name}#{uses}"))
    log.add("repeated_name", count=len(names) - len(seen), detail="name#2 and so on")
    return kernels


def usable(values: np.ndarray, log: ReadLog, line: int, blank: int = 0) -> np.ndarray:
    """Return speeds in float32, with NaN for whatever is not a measurement, -1 or 0."""
    with np.errstate(over="ignore"):
        speed = np.asarray(values, np.float32)
    finite, negative = np.isfinite(speed), (speed < SKIPPED) & (speed != CANNOT_RUN)
    log.add("not_finite", line, int(np.count_nonzero(~finite)) - blank)
    log.add("negative", line, int(np.count_nonzero(negative & finite)))
    return np.where(finite & ~negative, speed, np.float32("nan"))


def looks_cut(last: float, others: np.ndarray) -> bool:
    """Return whether a number that ends the file without a line end has lost digits.

    Losing a digit that matters divides it by ten or more, which puts it far below its peers.
    """
    peers = others[others > 0]
    return bool(len(peers)) and 0 < last < peers.min() / 2
