"""A wide table with plain headers: m, n and k, and then a column for each kernel."""

import numpy as np

from mlp_select.data.cells import check_extent
from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import UnusableBenchmarks, numbered_kernels
from mlp_select.data.readers.tables.entries import Entries, problems_of
from mlp_select.data.readers.tables.header import Role
from mlp_select.data.readers.tables.layout import Layout
from mlp_select.data.readers.tables.long import has_lost_digits, note_unused, speeds, usable_speeds
from mlp_select.data.readers.tables.sizes import sizes_of
from mlp_select.data.readers.tables.table import Table
from mlp_select.data.readers.tables.units import ask_for_unit, stated_unit
from mlp_select.errors import InputError, first_few, option, quote, within


def _has_numbers(table: Table, i: int) -> bool:
    if (numbers := table.columns[i].floats()) is not None:
        return not numbers.blank.all()
    return any(map(table.number_format.is_number, table.columns[i].encoded().cells))


def numeric_columns(table: Table, layout: Layout) -> list[int]:
    """Those that hold numbers, and may be timings for all that their names tell."""
    return [i for i in layout.of(Role.UNKNOWN, Role.MEASUREMENT) if _has_numbers(table, i)]


def _units(names: list[str], unit: str | None) -> list[str]:
    """The names give the units only if all do: one may have the word `s` or `ns` by chance."""
    stated = [x for x in map(stated_unit, names) if x]
    if len(stated) == len(names) and (unit is None or unit in stated):
        return stated
    if unit is None:
        raise UnusableBenchmarks(
            f"the columns {first_few(map(quote, names))} seem to be kernels, but have no unit; "
            f"{ask_for_unit()}"
        )
    if len(stated) == len(names):
        raise InputError(f"{option('unit')} {unit} does not fit the column {quote(names[0])}")
    return [unit] * len(names)


def read_wide(table: Table, layout: Layout, unit: str | None, log: ReadLog) -> Entries:
    columns = numeric_columns(table, layout)
    check_extent(len(table), len(columns))
    names = [table.header[i] for i in columns]
    with within(table.place_of_header):
        units = _units(names, unit)
    sizes = sizes_of(table, layout, log)
    is_usable = sizes.is_usable[sizes.codes]
    speed, last = np.empty((len(table), len(columns)), np.float32), np.empty(len(columns))
    for place, (i, own_unit) in enumerate(zip(columns, units, strict=True)):
        numbers = table.numbers(i)
        own = speeds(numbers, own_unit, sizes)
        speed[:, place] = usable_speeds(table, own, is_usable & ~numbers.blank, log)
        last[place] = numbers.values[-1]
    if not table.is_ended:
        is_cut = columns[-1] == len(table.header) - 1 and has_lost_digits(last[-1], last[:-1])
        log.add("cut_number" if is_cut else "no_line_end", int(table.lines[-1]))
        speed[-1, -1] = np.nan if is_cut else speed[-1, -1]
    others = layout.of(Role.UNKNOWN, Role.ARGUMENT, Role.COUNT, Role.VERDICT, Role.ERROR)
    note_unused(table, list(set(others) - set(columns)), log)
    problem_codes, problems = problems_of(table, layout, "per-device")
    rows, places = np.nonzero(~np.isnan(speed) & is_usable[:, None])
    codes = (problem_codes[rows], sizes.codes[rows], places.astype(np.int32))
    kernels = numbered_kernels(names, log)
    return Entries(speed[rows, places], *codes, problems, sizes.distinct, kernels)
