"""Reading the output of `hipblaslt-bench`, and hipBLASLt's tuning file, as measurements."""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from mlp_select.data.benchmarks import CANNOT_RUN, SKIPPED, Kind
from mlp_select.data.formats.csv_text import CsvFile
from mlp_select.data.formats.reader import Cell, UnusableBenchmarks, refused_as, tables_of_cells
from mlp_select.data.long_table import UNNAMED, LongTable
from mlp_select.data.notes import ReadLog
from mlp_select.errors import first_few
from mlp_select.files.text import read_lines
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import Size
from mlp_select.rocm.bench_output import (
    HEADER,
    INDEX_COLUMNS,
    LAUNCH_ARGUMENTS,
    BenchRow,
    parse_bench,
)
from mlp_select.rocm.call import PROBLEM_ARGUMENTS, Call

_USED = frozenset({*PROBLEM_ARGUMENTS, *INDEX_COLUMNS, *LAUNCH_ARGUMENTS, *"mnk", "batch_count"})
_RESULT = re.compile(
    r"gflops|gb/s|(^|[-_])us$|freq|clk|error|tol$|name$|^(batch|samples|status|cus)$"
)
_FOLLOWS_SIZE = ("ld", "stride")
_BANNER = re.compile(r"hipBLASLt (git )?version:|Git Version:|Is supported \d|\[\d+\]: ?\w+,")


@dataclass
class _Run:
    """The solutions that the benchmark tried on one size, in one go."""

    problem: Problem
    size: Size
    offered: tuple[int, int]
    number: int
    cells: list[Cell] = field(default_factory=list)
    unnamed_skips: int = 0


@dataclass
class _Variation:
    """The arguments that differ between rows whose timings are pooled."""

    first: dict[tuple[Problem, Size | None], dict[str, str]] = field(default_factory=dict)
    varying: dict[str, None] = field(default_factory=dict)

    def see(self, row: BenchRow) -> None:
        for size, names in zip((None, row.size), _unused(tuple(row.arguments)), strict=True):
            seen = self.first.setdefault((row.problem, size), {})
            for name in names:
                if seen.setdefault(name, row.arguments[name]) != row.arguments[name]:
                    self.varying[name] = None


@lru_cache(maxsize=64)
def _unused(header: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Return the arguments that we do not use: the others, and those that follow from the size."""
    names = [x for x in header if x not in _USED and not _RESULT.search(x)]
    by_size = [x for x in names if x.startswith(_FOLLOWS_SIZE)]
    return [x for x in names if x not in by_size], by_size


@lru_cache(maxsize=1024)
def _timed(problem: Problem) -> Problem:
    return replace(problem, unit="per-device")


def _runs(rows: Iterator[BenchRow], winners: list[Cell], log: ReadLog) -> list[_Run]:
    """Return the runs of the benchmark. The rows of a tuning file are added to `winners`."""
    runs: list[_Run] = []
    current: dict[tuple[Problem, Size], _Run] = {}
    variation = _Variation()
    for row in rows:
        if not log.admits(row.size, row.line):
            continue
        problem, run = _timed(row.problem), current.get((row.problem, row.size))
        if row.in_winner_block and run and run.number == row.run:
            log.add("winner_repeat")
            continue
        variation.see(row)
        log.add("wrong_result", row.line, row.failed)
        if row.in_tuning_file and row.kernel.name != UNNAMED:
            winners.append(Cell(problem, row.size, row.kernel, CANNOT_RUN if row.failed else 1))
            continue
        if run is None or run.number != row.run or row.position == 0:
            run = current[row.problem, row.size] = _Run(problem, row.size, row.offered, row.run)
            runs.append(run)
        if row.skipped and row.kernel.name == UNNAMED:
            run.unnamed_skips += 1
            continue
        log.add("unnamed_kernel", count=row.kernel.name == UNNAMED)
        speed = SKIPPED if row.skipped else CANNOT_RUN if row.failed else row.gflops
        run.cells.append(Cell(problem, row.size, row.kernel, speed))
    log.add("pooled_argument", count=len(variation.varying), detail=first_few(variation.varying, 8))
    return runs


def _identity(kernel: Kernel) -> Hashable:
    """Return `Kernel.key` without the name if there is an index, as a skip line has only that."""
    return kernel.key if kernel.index is None else (kernel.index, kernel.launch)


def _name_skips(runs: Sequence[_Run], log: ReadLog) -> None:
    """Name the solutions that a run skipped, from other runs that were offered the same ones."""
    seen: dict[object, dict[Hashable, Kernel]] = defaultdict(dict)
    for run in runs:
        named = (cell.kernel for cell in run.cells if cell.kernel.name != UNNAMED)
        seen[run.problem, run.offered].update((_identity(x), x) for x in named)
    for run in (run for run in runs if run.unnamed_skips):
        candidates = seen[run.problem, run.offered]
        tried = {_identity(cell.kernel) for cell in run.cells}
        absent = [kernel for identity, kernel in candidates.items() if identity not in tried]
        if len(candidates) > run.offered[0] or len(absent) > run.unnamed_skips:
            absent = []
        run.cells.extend(Cell(run.problem, run.size, kernel, SKIPPED) for kernel in absent)
        log.add("unnamed_skip", count=run.unnamed_skips - len(absent))


def read_bench_log(path: Path, log: ReadLog) -> list[LongTable]:
    """Read a log. A run of one solution is the library's own pick, unless others ran singly too."""
    cells: dict[Kind, list[Cell]] = {"timings": [], "winners": [], "baseline": []}
    rows = parse_bench(read_lines(path), log)
    with refused_as(UnusableBenchmarks):  # Other programs print headers with transA and transB too.
        first = list(itertools.islice(rows, 1))
    runs = _runs(itertools.chain(first, rows), cells["winners"], log)
    _name_skips(runs, log)
    singly = defaultdict(set)
    for run in runs:
        if len(run.cells) == 1 and run.cells[0].kernel.name != UNNAMED:
            singly[run.problem, run.size].add(_identity(run.cells[0].kernel))
    for run in runs:
        tried = len({_identity(cell.kernel) for cell in run.cells}) + run.unnamed_skips
        is_contested = tried > 1 or len(singly[run.problem, run.size]) > 1
        for cell in run.cells:
            is_timing = is_contested and cell.kernel.name != UNNAMED
            cells["timings" if is_timing else "baseline"].append(cell)
    return [raw for kind, own in cells.items() for raw in tables_of_cells(own, kind, log)]


def is_bench_output(csv_file: CsvFile) -> bool:
    """Return whether the benchmark wrote this CSV itself, and not someone with the same columns."""
    *before, header = itertools.islice(csv_file.lines(), csv_file.header_line)
    if not HEADER.search(header):
        return False
    has_own_rate = "hipblasltgflops" in csv_file.keys and "kernel" not in csv_file.keys
    return has_own_rate or any(map(_BANNER.search, (*before, header)))


def bench_calls(path: Path, log: ReadLog) -> list[Call]:
    """Return one call for each size of each problem type, however many solutions were timed."""
    lines: dict[tuple[Problem, Size], int] = {}
    for row in parse_bench(read_lines(path), log):
        lines.setdefault((replace(row.problem, device=Device()), row.size), row.line)
    return [Call(problem, size, line=line) for (problem, size), line in lines.items()]
