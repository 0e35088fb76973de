"""What the reader of a format is given, what it returns, and the steps that all readers share.

A reader raises `NotBenchmarks` for a file that gives no measurements, and such a file is skipped
if a folder holds it. Any other `InputError` is a fault within real data, and stops the read.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import CANNOT_RUN, SKIPPED, Kind
from mlp_select.data.formats.columns import has_sizes
from mlp_select.data.formats.csv_text import CsvFile, find_header, is_tensile_header
from mlp_select.data.long_table import Coded, Entries, LongTable
from mlp_select.data.notes import Note, ReadLog
from mlp_select.data.sources import ReadOptions
from mlp_select.errors import InputError, option
from mlp_select.files.text import ending, key, plain_spaces, read_lines, read_text
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.space import GEMM, Space, Value


class NotBenchmarks(InputError):
    """A file holds something else than measurements."""


class UnusableBenchmarks(NotBenchmarks):
    """A file seems to hold timings, but something is missing to read them."""


class OnlyCalls(NotBenchmarks):
    """A file is a workload."""

    def __init__(self, message: str = "") -> None:
        usual = f"a workload, which has no timings; pass it with {option('workload')}"
        super().__init__(message or usual)


@contextmanager
def refused_as(refusal: type[NotBenchmarks]) -> Iterator[None]:
    """Turn any other `InputError` in the block into `refusal`."""
    try:
        yield
    except NotBenchmarks:
        raise
    except InputError as error:
        raise refusal(str(error)) from None


_START_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Probe:
    """A file whose format is sought. It keeps what several formats ask about it."""

    path: Path
    options: ReadOptions = field(default_factory=ReadOptions)

    @property
    def ending(self) -> str:
        return ending(self.path)

    @cached_property
    def start(self) -> str:
        """The first characters, which tell what kind of YAML or JSON document the file is."""
        return read_text(self.path, first=_START_CHARACTERS)

    @cached_property
    def table(self) -> CsvFile | None:
        """The file as a CSV, if it has a header with GEMM sizes or with the named dimensions."""
        dims = set(map(key, self.options.dimensions))

        def is_header(keys: list[str]) -> bool:
            return dims <= set(keys) if dims else has_sizes(keys) or is_tensile_header(keys)

        return find_header(self.path, is_header)

    def has_line(self, test: Callable[[str], object], *clues: str) -> bool:
        """Return whether some line passes `test`. Only lines with one of `clues` are tested."""
        return any(clue in line and test(line) for line in read_lines(self.path) for clue in clues)


class Contents(NamedTuple):
    """What one file, or one table in memory, holds. Its reader fills in the first fields."""

    tables: Sequence[LongTable] = ()
    solutions: tuple[Kernel, ...] = ()  # These are the kernels whose parameters it has.
    format: str = ""  # A reader sets this if it can say more than the format's name.
    path: Path | None = None
    notes: Sequence[Note] = ()
    digests: Future[dict[str, str]] | None = None  # The SHA-256 of each file that went into it.


named_kernel = lru_cache(maxsize=1 << 16)(Kernel)  # Files repeat their long names many times.


class Cell(NamedTuple):
    """One measurement, as the reader of a log finds it."""

    problem: Problem
    size: tuple[Value, ...]
    kernel: Kernel
    speed: float


def tables_of_cells(
    cells: Iterable[Cell], kind: Kind, log: ReadLog, dims: Sequence[str] = ()
) -> list[LongTable]:
    """Return the tables of a log. `dims` names the values of a size, unless it is a GEMM's."""
    if not (columns := list(zip(*cells, strict=True))):
        return []
    problems, sizes, kernels = map(Coded.of, columns[:3])
    space = Space.of(dims, sizes.values) if dims else GEMM
    rows = space.rows(sizes.values) if dims else np.array(sizes.values, np.int64)
    speed = usable(np.array(columns[3]), log, 0)
    return Entries(problems, sizes._replace(values=rows), kernels, speed).by_problem(
        kind=kind, space=space
    )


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
