"""What the reader of one format hands on: pieces of a table, still to be merged."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Kind
from mlp_select.data.cells import CANNOT_RUN, SKIPPED, check_extent
from mlp_select.data.notes import ReadLog
from mlp_select.errors import InputError, option
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import Size

UNNAMED = ""  # the kernel of a log row that names none

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"))

named_kernel = lru_cache(maxsize=1 << 16)(Kernel)  # files repeat their long names many times


class NotBenchmarks(InputError):
    """A file holds something else, or cannot be used. A folder may contain such files."""


class UnusableBenchmarks(NotBenchmarks):
    """A file seems to hold timings, but something is missing to read them."""


class OnlyCalls(NotBenchmarks):
    """A file is a workload."""

    def __init__(self, message: str = "") -> None:
        usual = f"a workload, which has no timings; pass it with {option('workload')}"
        super().__init__(message or usual)


@dataclass(frozen=True)
class RawTable:
    """Like `Benchmarks`, but sizes and kernels can repeat.

    Merging can raise a "baseline", or "winners" that are `timed`, to timings: other files may
    have other kernels for the same sizes.
    """

    problem: Problem
    sizes: np.ndarray
    speed: np.ndarray
    kernels: tuple[Kernel, ...]
    kind: Kind = "timings"
    timed: bool = False  # for winners: `speed` holds their timings, not 1

    def take(self, rows: np.ndarray) -> "RawTable":
        """These rows, and the kernels that have a cell in them."""
        speed = self.speed[rows]
        kept = np.flatnonzero(~np.isnan(speed).all(axis=0))
        kernels = tuple(self.kernels[i] for i in kept)
        return replace(self, sizes=self.sizes[rows], speed=speed[:, kept], kernels=kernels)


class Cell(NamedTuple):
    """One line of a log."""

    problem: Problem
    size: Size
    kernel: Kernel
    speed: float


def plain_spaces(text: str) -> str:
    """Stripped, with every kind of space as a plain one, and without invisible characters."""
    if not text.isascii():
        text = "".join(" " if x.isspace() else x for x in text.translate(_INVISIBLE))
    return text.strip()


def kernel_name(text: str, log: ReadLog, line: int = 0) -> str:
    """A name as copied from a web page or a chat must not make a second kernel."""
    name = plain_spaces(text)
    if name != text.strip():
        log.add("odd_spaces", line)
    return name


def numbered_kernels(names: Sequence[str], log: ReadLog) -> list[Kernel]:
    """A kernel for each column, though names repeat."""
    if len(set(names)) == len(names):
        return list(map(named_kernel, names))
    seen: Counter[str] = Counter()
    kernels = []
    for name in names:
        seen[name] += 1
        kernels.append(Kernel(name if seen[name] == 1 else f"{name}#{seen[name]}"))
    log.add("repeated_name", count=len(names) - len(seen), detail="name#2 and so on")
    return kernels


def usable(values: np.ndarray, log: ReadLog, line: int, blank: int = 0) -> np.ndarray:
    """Speeds in float32, with NaN for what is neither a measurement, -1 nor 0."""
    with np.errstate(over="ignore"):
        speed = np.asarray(values, np.float32)
    finite, negative = np.isfinite(speed), (speed < SKIPPED) & (speed != CANNOT_RUN)
    log.add("not_finite", line, int(np.count_nonzero(~finite)) - blank)
    log.add("negative", line, int(np.count_nonzero(negative & finite)))
    return np.where(finite & ~negative, speed, np.float32("nan"))


def looks_cut(last: float, others: np.ndarray) -> bool:
    """Whether a number that ends the file without a line end has lost digits.

    Losing a digit that matters divides it by ten or more, which puts it far below its peers.
    """
    peers = others[others > 0]
    return bool(len(peers)) and 0 < last < peers.min() / 2


def _occurrences(cells: np.ndarray) -> np.ndarray:
    """For each entry, how many equal ones come before it."""
    order = np.argsort(cells, kind="stable")
    position = np.arange(len(cells), dtype=np.int32)
    is_first = np.diff(cells[order], prepend=-1) != 0
    position -= np.maximum.accumulate(np.where(is_first, position, 0))
    occurrences = np.empty_like(position)
    occurrences[order] = position
    return occurrences


def pivoted(
    sizes: np.ndarray, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sizes and speeds, with each value at its row of `sizes` and its column.

    A repeat of a size and kernel opens another row for that size.
    """
    check_extent(len(sizes), width)
    cells = rows.astype(np.int32) * np.int32(width) + columns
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
    speed.reshape(-1)[cells] = values
    return sizes, speed


def _raw_table(problem: Problem, cells: Sequence[Cell], kind: Kind, log: ReadLog) -> RawTable:
    row_of: dict[Size, int] = {}
    column_of: dict[Kernel, int] = {}
    rows = np.array([row_of.setdefault(cell.size, len(row_of)) for cell in cells])
    columns = np.array([column_of.setdefault(cell.kernel, len(column_of)) for cell in cells])
    values = usable(np.array([cell.speed for cell in cells]), log, 0)
    sizes, speed = pivoted(np.array(list(row_of), np.int64), rows, columns, values, len(column_of))
    return RawTable(problem, sizes, speed, tuple(column_of), kind)


def tables_of_cells(cells: Iterable[Cell], kind: Kind, log: ReadLog) -> list[RawTable]:
    by_problem = defaultdict(list)
    for cell in cells:
        by_problem[cell.problem].append(cell)
    return [_raw_table(problem, cells, kind, log) for problem, cells in by_problem.items()]
