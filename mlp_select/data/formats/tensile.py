"""Tensile's files: its wide CSV, solutions files and logic files, and the log of a tuning run.

The wide CSV has a row for each size and a column for each kernel, and can have 10,000 columns.
Splitting its lines is several times faster than a general CSV parser is at that width, so pyarrow
does not read it. The log has a CSV line for each problem and solution.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import CANNOT_RUN, SKIPPED, check_extent
from mlp_select.data.formats.columns import is_tensile_metadata, tensile_size_columns
from mlp_select.data.formats.csv_text import (
    LONGEST_METADATA,
    CsvFile,
    NotANumber,
    TextTable,
    header_cells,
    text_tables,
)
from mlp_select.data.formats.reader import (
    Cell,
    Contents,
    NotBenchmarks,
    Probe,
    UnusableBenchmarks,
    kernel_name,
    looks_cut,
    named_kernel,
    numbered_kernels,
    refused_as,
    tables_of_cells,
    usable,
)
from mlp_select.data.formats.units import is_no_time
from mlp_select.data.long_table import LongTable
from mlp_select.data.notes import ReadLog
from mlp_select.data.sources import YAML_ENDINGS
from mlp_select.errors import InputError, first_few, quote, within
from mlp_select.files.text import (
    ending,
    key,
    log_number,
    plain_path,
    read_lines,
    read_text,
    split,
    whole,
)
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import Size
from mlp_select.rocm import solutions
from mlp_select.rocm.logic_file import Logic, is_logic, is_mlp_logic, mlp_logic_kernels, read_logic
from mlp_select.rocm.solutions import problem_of
from mlp_select.rocm.types import name_prefix, problem_of_prefix

_TILE = re.compile(r"_MT0*(\d{1,6})x0*(\d{1,6})x0*(\d{1,6})")
_TILE_KEYS = ("MacroTile0", "MacroTile1", "DepthU")


class _Run(NamedTuple):
    """The rows under one header."""

    names: list[str]
    unit: str
    sizes: np.ndarray
    speed: np.ndarray  # [sizes, names]


@lru_cache(maxsize=1 << 16)  # Each name of a header is asked about several times.
def _is_kernel(name: str) -> bool:
    # Only short names can be something else, and those of 600 characters are slow to normalise.
    return len(name) >= LONGEST_METADATA or not (is_tensile_metadata(name) or is_no_time(name))


def _needed(header: Sequence[str]) -> tuple[int, int]:
    """Count the fields that hold every size and every timing. A row with fewer has been cut."""
    kernels = [i for i, name in enumerate(header) if _is_kernel(name)]
    timed = [i for i in kernels if header[i].startswith(("Cij", "Custom_"))] or kernels
    sizes = [i for i, name in enumerate(header) if re.fullmatch("size[i-z]", key(name))]
    needed = 1 + max([*timed, *sizes])
    return needed, needed


def _metadata_keys(header: Sequence[str]) -> list[str]:
    """Return the key of each column that describes the row, and "" for each kernel."""
    return ["" if _is_kernel(name) else key(name) for name in header]


def _size_columns(header: Sequence[str], line: int) -> list[int | None]:
    """Return the columns of (M, N, batch, K), or refuse a header that is not a GEMM's."""
    with within(f"line {line}"), refused_as(UnusableBenchmarks):
        if not any(map(_is_kernel, header)):
            raise InputError("the header has no kernel column")
        check_extent(1, sum(map(_is_kernel, header)))
        return tensile_size_columns(_metadata_keys(header))


def _read_run(table: TextTable, log: ReadLog) -> _Run | None:
    """Read the rows under one header. Return None if none has a usable size."""
    header, numbers = table.header, table.numbers
    size_columns = _size_columns(header, table.header_line)
    columns = [i for i, name in enumerate(header) if _is_kernel(name)]
    added = [quote(x) for x in header if not _is_kernel(x) and not is_tensile_metadata(x)]
    log.add("not_times", count=len(added), detail=first_few(added))
    names = [
        x if x.isascii() else kernel_name(x, log, table.header_line)
        for x in (header[i] for i in columns)
    ]

    sizes, speeds, faults = [], [], dict[int, InputError]()
    for row in table.rows:
        with within(f"line {row.line}"):
            size = numbers.size(row.cells, size_columns)
        values, blank, own_faults = numbers.row([row.cells[i] for i in columns])
        for i, fault in own_faults.items():
            faults.setdefault(i, type(fault)(f"line {row.line}: column {quote(names[i])}: {fault}"))
        if not log.admits(size, row.line):
            continue
        speed = usable(values, log, row.line, blank)
        if not row.ended:
            is_cut = columns[-1] == len(header) - 1 and looks_cut(speed[-1], speed[:-1])
            log.add("cut_number" if is_cut else "no_line_end", row.line)
            speed[-1] = np.nan if is_cut else speed[-1]
        sizes.append(size)
        speeds.append(speed)
        check_extent(len(sizes), len(columns))
    if not sizes:
        return None
    unit = "per-CU" if "gflopspercu" in _metadata_keys(header) else "per-device"
    run = _Run(names, unit, np.array(sizes, np.int64), np.stack(speeds))
    return _without_remarks(run, faults, log) if faults else run


def _without_remarks(run: _Run, faults: Mapping[int, InputError], log: ReadLog) -> _Run:
    """Drop the columns of remarks, which hold only words. Words among timings are an error."""
    is_remark_possible = len(run.sizes) > 1 and len(faults) < len(run.names)
    for i, fault in faults.items():
        has_numbers = not np.isnan(run.speed[:, i]).all()
        if has_numbers or not is_remark_possible or not isinstance(fault, NotANumber):
            raise fault
    log.add("text_column", count=len(faults))
    kept = [i for i in range(len(run.names)) if i not in faults]
    return run._replace(names=[run.names[i] for i in kept], speed=run.speed[:, kept])


def _paired(names: Sequence[str], solutions: Sequence[Kernel]) -> list[Kernel]:
    """Return each column's solution. They pair by position, unless names prove otherwise."""
    if len(names) != len(solutions):
        raise UnusableBenchmarks(
            f"{len(names)} kernel columns, but {len(solutions)} solutions in its solutions file; "
            "one of the two is cut off or from another run"
        )
    by_name = {kernel.name: kernel for kernel in solutions}
    if len(by_name) == len(names) and by_name.keys() == set(names):
        return [by_name[name] for name in names]
    for position, (name, kernel) in enumerate(zip(names, solutions, strict=True)):
        tile, given = _TILE.search(name), kernel.parameters or {}
        own = tuple(str(given.get(x, "")) for x in _TILE_KEYS)
        if tile and any(x.isdigit() and x != y for x, y in zip(own, tile.groups(), strict=True)):
            raise UnusableBenchmarks(
                f"kernel column {position} is {quote(name)}, but solution {position} of its "
                f"solutions file has the tile {'x'.join(filter(None, own))}; the two are in "
                "different orders, or from different runs"
            )
    return [replace(kernel, name=name) for name, kernel in zip(names, solutions, strict=True)]


def _split_by_problem(run: _Run, kernels: list[Kernel]) -> Iterator[LongTable]:
    """Yield a table for each problem type. Kernels that state none join the commonest."""
    columns: dict[Problem, list[int]] = defaultdict(list)
    prefix, own = "", []
    for i, kernel in enumerate(kernels):
        if kernel.identity or not prefix or not kernel.name.startswith(prefix):
            problem = problem_of(kernel)
            prefix, own = problem.family and f"{problem.family}_MT", columns[problem]
        own.append(i)
    main = max(columns, key=lambda problem: (problem.family != "", len(columns[problem])))
    for problem in [x for x in columns if x != main and x.agrees_with(main)]:
        columns[main] = sorted(columns[main] + columns.pop(problem))
    for problem, own in columns.items():
        own_speed = run.speed if len(columns) == 1 else run.speed[:, own]
        own_kernels = tuple(kernels[i] for i in own)
        yield LongTable.dense(problem | Problem(unit=run.unit), run.sizes, own_kernels, own_speed)


def _read_runs(
    csv_file: CsvFile, solutions: Sequence[Kernel] | None, log: ReadLog
) -> list[LongTable]:
    """Read the file. `solutions` are from the YAML beside it, which describes its latest run."""
    runs = [run for x in text_tables(csv_file, _needed, log) if (run := _read_run(x, log))]
    if not runs and (header := next(csv_file.rows())).ended:  # The header may say what is wrong.
        _size_columns(header_cells(header), header.line)
    tables: list[LongTable] = []
    for run in runs:
        if solutions is not None and run.names == runs[-1].names:
            kernels = _paired(run.names, solutions)
        else:
            kernels = numbered_kernels(run.names, log)
        with refused_as(UnusableBenchmarks):  # The names may be of a contraction that is no GEMM.
            tables += _split_by_problem(run, kernels)
    return tables


_TOP_LEVEL_KEY = re.compile(r"^(\w+:|\{)", re.MULTILINE)
_LOGIC_KEY = re.compile(r"^(LibraryType|Solutions):", re.MULTILINE)
_NETWORK = re.compile(r"MLPClassification|\bmlp:")


def solutions_file_of(path: Path) -> Path | None:
    """Return the YAML file that stands beside a CSV and has its name."""
    if ending(path) != ".csv":
        return None
    names = (plain_path(path).stem + end for end in (".yaml", ".yml", ".yaml.xz", ".yaml.gz"))
    return next((sibling for name in names if (sibling := path.with_name(name)).is_file()), None)


def is_network_yaml(probe: Probe) -> bool:
    """Return whether a YAML file is a mapping, and either has a network or is no logic file."""
    if probe.ending not in YAML_ENDINGS:
        return False
    if not _TOP_LEVEL_KEY.search(probe.start):
        return False
    return not _LOGIC_KEY.search(text := read_text(probe.path)) or bool(_NETWORK.search(text))


def _winners(logic: Logic, log: ReadLog) -> LongTable:
    rows = [i for i, size in enumerate(logic.sizes) if log.admits(size)]
    check_extent(len(rows), len(logic.kernels))
    entries = np.arange(len(rows)), np.array(logic.winners, np.int64)[rows], np.ones(len(rows), "f")
    sizes = np.array([logic.sizes[i] for i in rows], np.int64).reshape(-1, 4)
    return LongTable(logic.problem, sizes, logic.kernels, *entries, kind="winners")


@refused_as(NotBenchmarks)
def read_tensile_yaml(probe: Probe, log: ReadLog) -> Contents:
    """Read a logic file or a solutions file."""
    document = solutions.parse_list(read_text(probe.path))
    if is_mlp_logic(document):
        return Contents([], mlp_logic_kernels(document), "MLP logic file")
    if is_logic(document):
        logic = read_logic(document)
        log.add("ranges_unused", count=len(logic.ranges))
        tables = [_winners(logic, log)] if logic.sizes else []
        return Contents(tables, logic.kernels, f"{logic.kind} logic file".strip())
    if solutions.is_solutions_file(document):
        return Contents([], solutions.solutions_file_kernels(document), "solutions file")
    raise NotBenchmarks("neither a solutions file nor a logic file")


def read_wide_csv(probe: Probe, log: ReadLog) -> Contents:
    """Read a wide CSV. The YAML beside it may also be of another kind, such as a config."""
    assert probe.table is not None
    known = None
    if sibling := solutions_file_of(probe.path):
        with within(f"its solutions file {sibling.name}"), refused_as(UnusableBenchmarks):
            document = solutions.parse_list(read_text(sibling))
            if solutions.is_solutions_file(document):
                known = solutions.solutions_file_kernels(document)
    tables = _read_runs(probe.table, known, log)
    kernels = tuple(x for raw in tables for x in raw.kernels if x.parameters is not None)
    return Contents(tables, kernels, "" if known is None else "wide CSV with solutions")


CLIENT_LOG_HEADER = "run,problem-progress,solution-progress,"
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


def _logged_cells(path: Path, log: ReadLog) -> Iterator[Cell]:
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
            elif CLIENT_LOG_HEADER in line:
                header = line[line.index(CLIENT_LOG_HEADER) :].strip().split(",")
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


def read_client_log(path: Path, log: ReadLog) -> list[LongTable]:
    """Read a log as a baseline. Merging makes timings of the sizes that have several kernels."""
    return tables_of_cells(_logged_cells(path, log), "baseline", log)
