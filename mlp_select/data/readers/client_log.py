"""The console output of a Tensile tuning run, with a CSV line for each problem and solution."""

import re
from collections.abc import Iterator
from pathlib import Path

from mlp_select.data.cells import CANNOT_RUN, SKIPPED
from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import Cell, RawTable, kernel_name, named_kernel, tables_of_cells
from mlp_select.data.readers.refusals import UnusableBenchmarks
from mlp_select.errors import InputError, quote, within
from mlp_select.files.text import log_number, read_lines, split, whole
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import Size
from mlp_select.rocm.types import name_prefix, problem_of_prefix

HEADER = "run,problem-progress,solution-progress,"
_ROW = re.compile(r"(?<![\w,])\d+,(\d+/\d+),\d+/\d+,(?:Solution Skipped[^:]*: *(\S+))?")
_GPU = re.compile(r"Detected\sGPU\s\d+\swith\sISA:\s(gfx\w+)")
_NEEDED = ("problem-sizes", "solution", "validation", "gflops")


def _size(text: str) -> Size:
    match [whole(x.strip()) for x in text.strip("() ").split(",")]:
        case [m, n, batch, k]:
            return m, n, batch, k
        case [m, n, k]:
            return m, n, 1, k
    raise InputError(f"problem-sizes must be (M,N,batch,K), found {quote(text)}")


def _cells(path: Path, log: ReadLog) -> Iterator[Cell]:
    header: list[str] = []
    gpu = ""
    # A skip line has no size: it gets that of the other lines with its problem number.
    size_of: dict[str, Size] = {}
    skipped: dict[str, list[str]] = {}

    def cell(size: Size, name: str, speed: float) -> Cell:
        kernel = named_kernel(kernel_name(name, log))
        return Cell(problem_of_prefix(name_prefix(name)) | device, size, kernel, speed)

    for number, line in enumerate(read_lines(path), start=1):
        with within(f"line {number}"):
            if found := _GPU.search(line):
                gpu = found[1]
            elif HEADER in line:
                header = line[line.index(HEADER) :].strip().split(",")
                device, size_of, skipped = Problem(unit="per-device", device=Device(gpu)), {}, {}
                if missing := [name for name in _NEEDED if name not in header]:
                    raise UnusableBenchmarks(f"the header has no column {missing[0]}")
            elif header and (found := _ROW.search(line)):
                problem, cells = found[1], next(split(iter([line[found.start() :]]), ",")).cells
                if found[2] and line.endswith("\n"):
                    skipped.setdefault(problem, []).append(found[2])
                elif len(cells) < len(header) or not (
                    line.endswith("\n") or header[-1] != "gflops"
                ):
                    log.add("cut_row", number)
                else:
                    row = dict(zip(header, cells, strict=False))
                    if log.admits(size := _size(row["problem-sizes"]), number):
                        size_of[problem] = size
                        good = row["validation"].strip() in ("PASSED", "NO_CHECK")
                        speed = log_number(row["gflops"]) if good else CANNOT_RUN
                        yield cell(size, row["solution"].strip(), speed)
                if problem in size_of:
                    yield from (
                        cell(size_of[problem], x, SKIPPED) for x in skipped.pop(problem, [])
                    )


def read_client_log(path: Path, log: ReadLog) -> list[RawTable]:
    """Read a log as a baseline. Merging makes timings of the sizes that have several kernels."""
    return tables_of_cells(_cells(path, log), "baseline", log)
