"""A long table, which has a row for each problem and kernel, and what a wide table shares."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import UNNAMED, Coded, LongTable, looks_cut, usable
from mlp_select.data.readers.tables.header import Role
from mlp_select.data.readers.tables.kernels import kernels_of
from mlp_select.data.readers.tables.layout import Layout
from mlp_select.data.readers.tables.problems import stated_problem
from mlp_select.data.readers.tables.sizes import Sizes, sizes_of
from mlp_select.data.readers.tables.table import InputTable
from mlp_select.data.readers.tables.units import as_speed, words_of
from mlp_select.data.readers.tables.verdicts import apply_verdicts
from mlp_select.errors import first_few, quote
from mlp_select.problems import epilogue
from mlp_select.problems.problem_type import Problem
from mlp_select.rocm.types import name_prefix, problem_of_prefix

_LISTED_COLUMNS = 12  # A note lists no more columns than this.
_CHUNK = 1 << 18  # Speeds are computed for this many rows at once, to bound the memory.
_FIRST_ROWS = 1000  # These nearly always show that a column varies, which spares reading it all.


def unknown_columns(table: InputTable, layout: Layout, unused: Sequence[int], log: ReadLog) -> Any:
    """Note the `unused` columns that vary. Return those that have no role, or None."""
    parts = (table.head(_FIRST_ROWS), table)
    varying = [i for i in sorted(unused) if any(len(set(x.parsed(i).values)) > 1 for x in parts)]
    names = first_few((quote(table.header[i]) for i in varying), _LISTED_COLUMNS)
    log.add("unused_column", count=len(varying), detail=names)
    unknown = [i for i in layout.of(Role.UNKNOWN) if i in unused]
    return table.data.select(unknown) if unknown else None


def speeds(values: np.ndarray, unit: str, sizes: Sizes) -> np.ndarray:
    """Convert a column of times or rates."""
    work, speed = sizes.space.work(sizes.coded.values), np.empty(len(values), np.float32)
    for start in range(0, len(speed), _CHUNK):
        rows = slice(start, start + _CHUNK)
        speed[rows] = as_speed(values[rows], unit, work[sizes.coded.codes[rows]])
    return speed


def usable_speeds(
    table: InputTable, speed: np.ndarray, kept: np.ndarray, log: ReadLog
) -> np.ndarray:
    """Set the speeds that are no measurement to NaN, with a note."""
    odd = kept & ~((speed >= 0) & (speed < np.inf) | (speed == -1))
    speed[odd] = usable(speed[odd], log, table.line(odd))
    return speed


def is_last_cut(
    table: InputTable, column: int, last: float, peers: np.ndarray, log: ReadLog
) -> bool:
    """Return whether `last`, the number in `column` of a row with no line end, has lost digits."""
    later = table.data[-1:].columns[column + 1 :]
    ends_the_row = not any(str(x[0].as_py() or "").strip() for x in later)
    # A number that still has decimals has all the digits that matter.
    is_cut = ends_the_row and looks_cut(last, peers) and float(last).is_integer()
    log.add("cut_number" if is_cut else "no_line_end", int(table.lines[-1]))
    return is_cut


def problems_of(table: InputTable, layout: Layout, unit: str) -> Coded:
    """Return the problem type of each row."""

    def describe(cells: dict[int, str]) -> tuple[Problem, bool]:
        problem = stated_problem([(table.header[i], text) for i, text in cells.items()])
        return replace(problem, unit=unit), "fnuz" in " ".join(cells.values()).lower()

    codes, described = table.described(layout.of(Role.PROBLEM), describe)
    found, problems = set(described), []
    for problem, is_fnuz in described:
        if (problem, not is_fnuz) in found:  # The two encodings of an 8-bit float share a label.
            words = [*problem.epilogue.split("+"), f"encoding={'fnuz' if is_fnuz else 'ocp'}"]
            problem = replace(problem, epilogue=epilogue.label(words))
        problems.append(problem)
    if any(problem.epilogue for problem in problems):  # Then a row that states none has none.
        problems = [replace(x, epilogue=x.epilogue or epilogue.PLAIN) for x in problems]
    return Coded(codes, problems)


def with_named_problems(long: LongTable) -> LongTable:
    """Add what Tensile's kernel names say about the problem. Other kernels go with most of them."""
    prefixes = [name_prefix(kernel.name) for kernel in long.kernels.values]
    distinct = [prefix for prefix, _ in Counter(filter(None, prefixes)).most_common()]
    if not distinct or all(x.epilogue and x.types for x in long.problems.values):
        return long
    by_kernel = np.array([distinct.index(x) if x else 0 for x in prefixes], np.int32)
    codes = long.problems.codes * len(distinct) + by_kernel[long.kernels.codes]
    problems = [own | problem_of_prefix(x) for own in long.problems.values for x in distinct]
    return replace(long, problems=Coded(codes, problems).take(np.arange(len(codes))))


def read_long(
    table: InputTable, layout: Layout, column: int, unit: str, log: ReadLog
) -> tuple[LongTable, np.ndarray]:
    """Return an entry for each row, and which rows say something. `column` is the measurement."""
    sizes, (values, blank) = sizes_of(table, layout, log), table.numbers(column)
    speed, codes = speeds(values, unit, sizes), sizes.coded.codes
    unclear = apply_verdicts(table, layout, speed, log)
    kept = sizes.is_usable & ~(blank & np.isnan(speed))
    if not table.is_ended:
        peers = values[:-1][codes[:-1] == codes[-1]]
        kept[-1] &= not is_last_cut(table, column, values[-1], peers, log)
    del values
    speed = usable_speeds(table, speed, kept, log)
    unused = [*layout.of(Role.UNKNOWN, Role.POOLED, Role.COUNT), *unclear]
    unknown = unknown_columns(table, layout, unused, log)
    is_per_cu = words_of(table.header[column])[-2:] == ["per", "cu"]
    problems = problems_of(table, layout, "per-CU" if is_per_cu else "per-device")
    kernels = kernels_of(table, layout, log)
    is_unnamed = np.array([kernel.name == UNNAMED for kernel in kernels.values])
    if is_unnamed.any() and (unnamed := is_unnamed[kernels.codes] & kept).any():
        raise table.fault(int(unnamed.argmax()), "the kernel has no name")
    return LongTable(
        problems, sizes.coded, kernels, speed, sizes.space, unknown, sizes.columns
    ), kept
