"""Tensile's wide CSV: a row for each size and a column for each kernel, in any of its layouts."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mlp_select.data.cells import check_extent
from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import (
    RawTable,
    UnusableBenchmarks,
    kernel_name,
    looks_cut,
    numbered_kernels,
    usable,
)
from mlp_select.data.readers.csv_text import CsvFile, NotANumber, Row, fitted, header_cells, key
from mlp_select.errors import InputError, quote, within
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import Size
from mlp_select.tensile.solutions import problem_of

_METADATA = re.compile(
    r"|gflops|gflopspercu|size[i-z]|ld[abcd]|totalflops|tilespercu|totalgranularity|unnamed\d+"
    r"|winner(gflops|gflopspercu|timeus|idx|name|freq|power|temperature)"
)
_TILE = re.compile(r"_MT0*(\d{1,6})x0*(\d{1,6})x0*(\d{1,6})")
_TILE_KEYS = ("MacroTile0", "MacroTile1", "DepthU")


def is_header(keys: Sequence[str]) -> bool:
    return "sizei" in keys and "sizej" in keys


def is_metadata(key: str) -> bool:
    return bool(_METADATA.fullmatch(key))


def size_columns(keys: Sequence[str]) -> list[int | None]:
    """The columns of (M, N, batch, K). With three sizes, the problem is unbatched."""
    indices = sorted(x for x in keys if re.fullmatch("size[i-z]", x))
    if indices not in (["sizei", "sizej", "sizek"], ["sizei", "sizej", "sizek", "sizel"]):
        raise InputError(
            f"a GEMM has the columns SizeI to SizeK or SizeL, found {len(indices)} sizes"
        )
    m, n, *batch, k = map(keys.index, indices)
    return [m, n, batch[0] if batch else None, k]


@dataclass
class _Run:
    """The rows under one header."""

    width: int
    size_columns: list[int | None]
    columns: list[int]  # the kernels'
    names: list[str]
    unit: str
    sizes: list[Size] = field(default_factory=list)
    speeds: list[np.ndarray] = field(default_factory=list)
    faults: dict[int, InputError] = field(
        default_factory=dict
    )  # each kernel's first cell that is text


def _start_run(row: Row, log: ReadLog) -> _Run:
    cells = header_cells(row)
    # Only short cells can be metadata, and kernel names of 600 characters are slow to normalise.
    keys = {i: key(cell) or cell for i, cell in enumerate(cells) if len(cell) < 40}
    metadata = {i: x for i, x in keys.items() if is_metadata(x)}
    known = [metadata.get(i, "") for i in range(max(metadata, default=0) + 1)]
    columns = [i for i in range(len(cells)) if i not in metadata]
    if not columns:
        raise InputError("the header has no kernel column")
    check_extent(1, len(columns))
    unit = "per-CU" if "gflopspercu" in known else "per-device"
    names = [
        cells[i] if cells[i].isascii() else kernel_name(cells[i], log, row.line) for i in columns
    ]
    return _Run(len(cells), size_columns(known), columns, names, unit)


def _add_row(run: _Run, row: Row, csv_file: CsvFile, log: ReadLog) -> None:
    if (cells := fitted(row, run.width)) is None:
        return log.add("cut_row", row.line)
    size = csv_file.numbers.size(cells, run.size_columns)
    values, blank, faults = csv_file.numbers.row([cells[i] for i in run.columns])
    for i, fault in faults.items():
        place = f"line {row.line}: column {quote(run.names[i])}"
        run.faults.setdefault(i, type(fault)(f"{place}: {fault}"))
    if not log.admits(size, row.line):
        return None
    speed = usable(values, log, row.line, blank)
    if not row.ended:
        cut = run.columns[-1] == len(cells) - 1 and looks_cut(speed[-1], speed[:-1])
        log.add("cut_number" if cut else "no_line_end", row.line)
        speed[-1] = np.nan if cut else speed[-1]
    run.sizes.append(size)
    run.speeds.append(speed)
    return check_extent(len(run.sizes), len(run.columns))


def header_within(row: Row) -> int | None:
    """Where a header starts in a row. A run appended to a cut line starts in the middle of it."""
    if "sizei" not in "".join(row.cells).replace(" ", "").lower():
        return None
    if not is_header([key(cell) for cell in row.cells if len(cell) < 40]):
        return None
    glued = (i for i, x in enumerate(row.cells) if re.fullmatch(r"\s*[-+.\de]*GFlops(PerCU)?", x))
    return next(glued, 0)


def _runs(csv_file: CsvFile, log: ReadLog) -> Iterator[_Run]:
    run = None
    for row in csv_file.rows():
        with within(f"line {row.line}"):
            start = 0 if run is None else header_within(row)
            if run is not None and start is None:
                _add_row(run, row, csv_file, log)
                continue
            if not row.ended:
                log.add("cut_row", row.line)
                break
            cells = row.cells
            if run is not None:
                yield run
                log.add("repeated_header", row.line)
                if start and re.fullmatch(r"[-+.\de]+", cells[0].strip()):
                    log.add("cut_row", row.line)
                    cells = cells[start:]
                cells = [re.sub(r"^[-+.\de\s]+(?=GFlops)", "", cells[0]), *cells[1:]]
            run = _start_run(row._replace(cells=cells), log)
    if run is not None:
        yield run


def _without_remarks(run: _Run, log: ReadLog) -> _Run:
    """A column of nothing but words is somebody's remarks. Text among timings is a fault."""
    is_remark_possible = len(run.sizes) > 1 and len(run.faults) < len(run.names)
    for i, fault in run.faults.items():
        has_numbers = not all(np.isnan(speed[i]) for speed in run.speeds)
        if has_numbers or not is_remark_possible or not isinstance(fault, NotANumber):
            raise fault
    if not run.faults:
        return run
    log.add("text_column", count=len(run.faults))
    kept = [i for i in range(len(run.names)) if i not in run.faults]
    return replace(run, names=[run.names[i] for i in kept], speeds=[x[kept] for x in run.speeds])


def _paired(names: Sequence[str], solutions: Sequence[Kernel]) -> list[Kernel]:
    """Solution i belongs to kernel column i, unless the names prove another order."""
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


def _split_by_problem(run: _Run, kernels: list[Kernel]) -> Iterator[RawTable]:
    """Kernels whose names tell nothing, such as hand-written ones, go with the most common type."""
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
    sizes, speed = np.array(run.sizes, np.int64), np.stack(run.speeds)
    run.speeds.clear()
    for problem, own in columns.items():
        own_speed = speed if len(columns) == 1 else speed[:, own]
        own_kernels = tuple(kernels[i] for i in own)
        yield RawTable(problem | Problem(unit=run.unit), sizes, own_speed, own_kernels)


def read_wide(
    csv_file: CsvFile, solutions: Sequence[Kernel] | None, log: ReadLog
) -> list[RawTable]:
    """`solutions` are those of the file beside the CSV, which describes the latest run in it."""
    runs = [_without_remarks(run, log) for run in _runs(csv_file, log) if run.sizes]
    raw_tables: list[RawTable] = []
    for run in runs:
        if solutions is not None and run.names == runs[-1].names:
            kernels = _paired(run.names, solutions)
        else:
            kernels = numbered_kernels(run.names, log)
        raw_tables += _split_by_problem(run, kernels)
    return raw_tables
