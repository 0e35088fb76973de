"""Tensile's wide CSV, which has a row for each size and a column for each kernel.

A file can have 10,000 columns. Splitting its lines is several times faster than a general CSV
parser is at that width, so this is the one table that pyarrow does not read.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mlp_select.data.cells import check_extent
from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import RawTable, kernel_name, looks_cut, numbered_kernels, usable
from mlp_select.data.readers.csv_text import CsvFile, NotANumber, check_width, header_cells
from mlp_select.data.readers.refusals import UnusableBenchmarks, refused_as
from mlp_select.data.readers.tables.units import is_no_time
from mlp_select.errors import InputError, first_few, quote, within
from mlp_select.files.text import Row, key
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import Size
from mlp_select.rocm.solutions import problem_of

_METADATA = re.compile(
    r"|gflops|gflopspercu|size[i-z]|ld[abcd]|totalflops|tilespercu|totalgranularity|unnamed\d+"
    r"|winner(gflops|gflopspercu|timeus|idx|name|freq|power|temperature)"
)
_TILE = re.compile(r"_MT0*(\d{1,6})x0*(\d{1,6})x0*(\d{1,6})")
_TILE_KEYS = ("MacroTile0", "MacroTile1", "DepthU")
_LONGEST_METADATA = 40  # No column of metadata has a name of this many characters.


def is_header(keys: Sequence[str]) -> bool:
    return "sizei" in keys and "sizej" in keys


def is_metadata(name: str) -> bool:
    """Return whether a column describes the row, in any of the layouts that Tensile has had."""
    return bool(_METADATA.fullmatch(key(name) or name))


def size_columns(keys: Sequence[str]) -> list[int | None]:
    """Return the columns of (M, N, batch, K). With three sizes, the problem has no batch."""
    indices = sorted(x for x in keys if re.fullmatch("size[i-z]", x))
    if indices not in (["sizei", "sizej", "sizek"], ["sizei", "sizej", "sizek", "sizel"]):
        raise InputError(
            f"a GEMM has the columns SizeI to SizeK or SizeL, found {len(indices)} sizes"
        )
    m, n, *batch, k = map(keys.index, indices)
    return [m, n, batch[0] if batch else None, k]


@dataclass
class _Section:
    """The rows under one header."""

    width: int
    needed: int  # A row with this many fields has every size and every timing.
    size_columns: list[int | None]
    columns: list[int]  # These are the kernels' columns, and `names` has their names.
    names: list[str]
    unit: str
    sizes: list[Size] = field(default_factory=list)
    speeds: list[np.ndarray] = field(default_factory=list)
    faults: dict[int, InputError] = field(default_factory=dict)  # Each kernel's first bad cell.


def _start_run(row: Row, log: ReadLog) -> _Section:
    cells = header_cells(row)
    # Only short cells can be metadata, and kernel names of 600 characters are slow to normalise.
    short = {i: cell for i, cell in enumerate(cells) if len(cell) < _LONGEST_METADATA}
    metadata = {i: key(cell) for i, cell in short.items() if is_metadata(cell)}
    added = {i: quote(cell) for i, cell in short.items() if i not in metadata and is_no_time(cell)}
    log.add("not_times", count=len(added), detail=first_few(added.values()))
    known = [metadata.get(i, "") for i in range(max(metadata, default=0) + 1)]
    columns = [i for i in range(len(cells)) if i not in metadata and i not in added]
    if not columns:
        raise InputError("the header has no kernel column")
    check_extent(1, len(columns))
    unit = "per-CU" if "gflopspercu" in known else "per-device"
    names = [
        cells[i] if cells[i].isascii() else kernel_name(cells[i], log, row.line) for i in columns
    ]
    sizes = size_columns(known)
    timed = [i for i in columns if cells[i].startswith(("Cij", "Custom_"))] or columns
    needed = 1 + max(timed[-1], *(i or 0 for i in sizes))
    return _Section(len(cells), needed, sizes, columns, names, unit)


def _add_row(run: _Section, row: Row, csv_file: CsvFile, log: ReadLog) -> None:
    check_width(row, run.width)
    if len(row.cells) < (run.needed if row.ended else run.width):
        return log.add("cut_row", row.line)
    log.add("short_row", row.line, len(row.cells) < run.width)
    cells = row.cells + [""] * (run.width - len(row.cells))
    with within(f"line {row.line}"):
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
    """Return the cell where a header starts. A run appended to a cut line starts within it."""
    if "sizei" not in "".join(row.cells).replace(" ", "").lower():
        return None
    if not is_header([key(cell) for cell in row.cells if len(cell) < _LONGEST_METADATA]):
        return None
    glued = (i for i, x in enumerate(row.cells) if re.fullmatch(r"\s*[-+.\de]*GFlops(PerCU)?", x))
    return next(glued, 0)


def _runs(csv_file: CsvFile, log: ReadLog) -> Iterator[_Section]:
    run = None
    for row in csv_file.rows():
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
        with within(f"line {row.line}"), refused_as(UnusableBenchmarks):
            run = _start_run(row._replace(cells=cells), log)
    if run is not None:
        yield run


def _without_remarks(run: _Section, log: ReadLog) -> _Section:
    """Drop the columns of remarks, which hold only words. Words among timings are an error."""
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


def _split_by_problem(run: _Section, kernels: list[Kernel]) -> Iterator[RawTable]:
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
    sizes, speed = np.array(run.sizes, np.int64), np.stack(run.speeds)
    run.speeds.clear()
    for problem, own in columns.items():
        own_speed = speed if len(columns) == 1 else speed[:, own]
        own_kernels = tuple(kernels[i] for i in own)
        yield RawTable(problem | Problem(unit=run.unit), sizes, own_speed, own_kernels)


def read_wide(
    csv_file: CsvFile, solutions: Sequence[Kernel] | None, log: ReadLog
) -> list[RawTable]:
    """Read the file. `solutions` are from the YAML beside it, which describes its latest run."""
    runs = [_without_remarks(run, log) for run in _runs(csv_file, log) if run.sizes]
    raw_tables: list[RawTable] = []
    for run in runs:
        if solutions is not None and run.names == runs[-1].names:
            kernels = _paired(run.names, solutions)
        else:
            kernels = numbered_kernels(run.names, log)
        with refused_as(UnusableBenchmarks):  # The names may be of a contraction that is no GEMM.
            raw_tables += _split_by_problem(run, kernels)
    return raw_tables
