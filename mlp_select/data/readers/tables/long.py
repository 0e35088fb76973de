"""A long table: a row for each size and kernel."""

from collections.abc import Sequence

import numpy as np

from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import UNNAMED, looks_cut, usable
from mlp_select.data.readers.tables.entries import Entries, problems_of
from mlp_select.data.readers.tables.header import Role
from mlp_select.data.readers.tables.kernels import kernels_of
from mlp_select.data.readers.tables.layout import Layout
from mlp_select.data.readers.tables.sizes import Sizes, sizes_of
from mlp_select.data.readers.tables.table import Numbers, Table
from mlp_select.data.readers.tables.units import as_gflops, measurement_among, words_of
from mlp_select.data.readers.tables.verdicts import apply_verdicts
from mlp_select.errors import first_few, quote, within
from mlp_select.gemm.sizes import flops

_COLUMNS_IN_NOTE = 12
_CHUNK = 1 << 18  # rows


def note_unused(table: Table, columns: Sequence[int], log: ReadLog) -> None:
    varying = [quote(table.header[i]) for i in sorted(columns) if table.columns[i].varies()]
    log.add("unused_column", count=len(varying), detail=first_few(varying, _COLUMNS_IN_NOTE))


def speeds(numbers: Numbers, unit: str, sizes: Sizes) -> np.ndarray:
    work, speed = flops(sizes.distinct), np.empty(len(sizes.codes), np.float32)
    for start in range(0, len(speed), _CHUNK):
        rows = slice(start, start + _CHUNK)
        speed[rows] = as_gflops(numbers.values[rows], unit, work[sizes.codes[rows]])
    return speed


def usable_speeds(table: Table, speed: np.ndarray, kept: np.ndarray, log: ReadLog) -> np.ndarray:
    odd = kept & ~((speed >= 0) & (speed < np.inf) | (speed == -1))
    speed[odd] = usable(speed[odd], log, table.line(odd))
    return speed


def has_lost_digits(last: float, peers: np.ndarray) -> bool:
    """A number that still has decimals has all the digits that matter."""
    return looks_cut(last, peers) and float(last).is_integer()


def _is_last_cut(table: Table, column: int, numbers: Numbers, sizes: Sizes, log: ReadLog) -> bool:
    if table.is_ended:
        return False
    peers = numbers.values[:-1][sizes.codes[:-1] == sizes.codes[-1]]
    is_cut = column == len(table.header) - 1 and has_lost_digits(numbers.values[-1], peers)
    log.add("cut_number" if is_cut else "no_line_end", int(table.lines[-1]))
    return is_cut


def read_long(
    table: Table, layout: Layout, unit: str | None, log: ReadLog
) -> tuple[Entries, np.ndarray]:
    """An entry for each row, and the rows that have a size and say something about it."""
    with within(table.place_of_header):
        names = {i: table.header[i] for i in layout.of(Role.MEASUREMENT)}
        column, unit = measurement_among(names, unit)
    sizes, numbers = sizes_of(table, layout, log), table.numbers(column)
    speed = speeds(numbers, unit, sizes)
    unclear = apply_verdicts(table, layout, speed, log)
    kept = sizes.is_usable[sizes.codes] & ~(numbers.blank & np.isnan(speed))
    kept[-1] &= not _is_last_cut(table, column, numbers, sizes, log)
    del numbers
    speed = usable_speeds(table, speed, kept, log)
    note_unused(table, [*layout.of(Role.UNKNOWN, Role.ARGUMENT, Role.COUNT), *unclear], log)
    per = "per-CU" if words_of(names[column])[-2:] == ["per", "cu"] else "per-device"
    problem_codes, problems = problems_of(table, layout, per)
    kernel_codes, kernels = kernels_of(table, layout, log)
    codes = (problem_codes, sizes.codes, kernel_codes)
    return Entries(speed, *codes, problems, sizes.distinct, kernels), kept


def is_unnamed(entries: Entries) -> np.ndarray:
    return np.array([kernel.name == UNNAMED for kernel in entries.kernels])[entries.kernel_codes]


def require_names(table: Table, entries: Entries, kept: np.ndarray) -> None:
    if all(kernel.name != UNNAMED for kernel in entries.kernels):
        return
    if (unnamed := is_unnamed(entries) & kept).any():
        raise table.fault(int(unnamed.argmax()), "the kernel has no name")
