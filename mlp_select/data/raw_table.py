"""What the reader of one format hands on: pieces of a table, still to be merged."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Kind
from mlp_select.data.cells import CANNOT_RUN, SKIPPED, check_extent
from mlp_select.data.notes import Note
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import INT64_MAX, Size

UNNAMED = ""  # the kernel of a log row that names none

# What a reader counts. docs/inputs.md gives the rule behind each.
_NOTES = {
    "empty_file": "empty, so skipped",
    "cut_row": "rows are cut short, so dropped",
    "cut_number": "last number has no line end and looks cut short, so dropped",
    "no_line_end": "last line has no line end; it looks whole, so it is kept",
    "repeated_header": "headers are repeated, as by appended runs; the rows after them are read",
    "repeated_name": "columns repeat a kernel's name; they are kept apart, as name#2 and so on",
    "text_column": "columns hold only text, so they are not kernels",
    "bad_dimension": "rows have a zero or negative dimension, so dropped",
    "too_large": "rows have M*N*K*batch past 2^63, so dropped",
    "negative": "values are negative but not -1, so taken as not measured",
    "not_finite": "values are NaN or infinite, so taken as not measured",
    "unnamed_kernel": "rows name no kernel; they can serve only as a baseline",
    "winner_repeat": "Winner blocks repeat a row, and are not counted again",
}


@dataclass
class ReadLog:
    """Counts of what was dropped from one file, each with the first line where it happened."""

    counts: Counter[str] = field(default_factory=Counter)
    first_line: dict[str, int] = field(default_factory=dict)

    def add(self, kind: str, line: int = 0, count: int = 1) -> None:
        if count:
            self.counts[kind] += int(count)
            self.first_line.setdefault(kind, line)

    def admits(self, size: Sequence[int], line: int = 0) -> bool:
        """Whether a row with this size is kept."""
        m, n, batch, k = size
        fault = "bad_dimension" if min(size) < 1 else m * n * batch * k > INT64_MAX and "too_large"
        if fault:
            self.add(fault, line)
        return not fault

    def notes(self, file: str) -> list[Note]:
        def place(kind: str) -> str:
            return f" (from line {self.first_line[kind]})" if self.first_line[kind] else ""

        return [Note(file, x, count, _NOTES[x] + place(x)) for x, count in self.counts.items()]


@dataclass(frozen=True)
class RawTable:
    """Like `Benchmarks`, but sizes and kernels can repeat."""

    problem: Problem
    sizes: np.ndarray
    speed: np.ndarray
    kernels: tuple[Kernel, ...]
    kind: Kind = "timings"  # "baseline" marks a log, until merging finds sizes with several kernels


class Cell(NamedTuple):
    """One line of a long format."""

    problem: Problem
    size: Size
    kernel: str
    speed: float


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


def _raw_table(problem: Problem, cells: list[Cell], kind: Kind, log: ReadLog) -> RawTable:
    """A repeat of a size and kernel opens another row for that size."""
    repeats: Counter[tuple[Size, str]] = Counter()
    row_of: dict[tuple[Size, int], int] = {}
    column_of: dict[str, int] = {}
    rows, columns = [], []
    for _, size, kernel, _ in cells:
        rows.append(row_of.setdefault((size, repeats[size, kernel]), len(row_of)))
        columns.append(column_of.setdefault(kernel, len(column_of)))
        repeats[size, kernel] += 1
    check_extent(len(row_of), len(column_of))
    speed = np.full((len(row_of), len(column_of)), np.nan, np.float32)
    speed[rows, columns] = usable(np.array([cell.speed for cell in cells]), log, 0)
    sizes = np.array([size for size, _ in row_of], np.int64)
    return RawTable(problem, sizes, speed, tuple(map(Kernel, column_of)), kind)


def tables_of_cells(cells: Iterable[Cell], kind: Kind, log: ReadLog) -> list[RawTable]:
    by_problem = defaultdict(list)
    for cell in cells:
        by_problem[cell.problem].append(cell)
    return [_raw_table(problem, cells, kind, log) for problem, cells in by_problem.items()]
