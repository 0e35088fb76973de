"""A wide table with plain headers, which has a row for each problem and a column for each time."""

from collections.abc import Sequence

import numpy as np

from mlp_select.data.cells import check_extent
from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import Coded, LongTable, numbered_kernels
from mlp_select.data.readers.csv_text import is_blank
from mlp_select.data.readers.tables import long
from mlp_select.data.readers.tables.header import Role
from mlp_select.data.readers.tables.kernels import table_kernel
from mlp_select.data.readers.tables.layout import Layout
from mlp_select.data.readers.tables.sizes import sizes_of
from mlp_select.data.readers.tables.table import Table, is_numeric
from mlp_select.data.readers.tables.units import (
    ask_for_unit,
    is_no_time,
    names_only_a_measurement,
    stated_unit,
    words_of,
)
from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.files.fields import key, whole

# A column of whole numbers beside times with decimals holds no times, if it has this many rows or
# is this many times as large. Real times are all whole in eight rows only by rare chance.
_ROWS_TO_JUDGE_BY = 8
_FAR_LARGER = 10


def _has_numbers(table: Table, i: int) -> bool:
    if is_numeric(array := table.data.column(i)):
        return bool(array.null_count < len(array))
    return any(map(table.number_format.is_number, table.parsed(i).values))


def time_columns(table: Table, layout: Layout) -> list[int]:
    """Return the columns of numbers that may be times. Indices, counts and ratios are left out."""
    header = table.header
    candidates = (i for i in layout.of(Role.UNKNOWN, Role.MEASUREMENT) if not is_no_time(header[i]))
    columns = [i for i in candidates if _has_numbers(table, i)]
    if layout.of(Role.NAME, Role.INDEX, Role.SETTING):
        return columns
    timed = {i: (x := table.numbers(i)[0])[(x > 0) & (x < np.inf)] for i in columns}
    whole_only = [i for i in columns if len(timed[i]) and not (timed[i] % 1).any()]
    named = [i for i in columns if layout.roles[i] is Role.MEASUREMENT and len(timed[i])]
    decimal = [i for i in columns if len(timed[i]) and np.mean(timed[i] % 1 > 0) > 0.5]
    largest = max((timed[i].max() for i in decimal), default=np.inf)

    def is_time(i: int) -> bool:
        if i not in whole_only or i in named:
            return True
        is_long = bool(decimal) and len(timed[i]) >= _ROWS_TO_JUDGE_BY
        return not (len(named) > 1 or is_long or timed[i].min() > _FAR_LARGER * largest)

    return list(filter(is_time, columns))


def units_of(names: Sequence[str], unit: str | None) -> list[str]:
    """Return each column's unit. The names count only if all state one, as `s` may be chance."""
    stated = [x for x in map(stated_unit, names) if x]
    if len(stated) == len(names) and (unit is None or unit in stated):
        return stated
    if unit is None:
        raise InputError(
            f"the columns {first_few(map(quote, names))} seem to be kernels, but have no unit; "
            f"{ask_for_unit()}"
        )
    if len(stated) == len(names):
        raise InputError(f"{option('unit')} {unit} does not fit the column {quote(names[0])}")
    return [unit] * len(names)


def _kernel_column(header: Sequence[str], column: int) -> int | None:
    """Return the column that says whose time this is, as `tuned_solution_idx` does `tuned_us`'s."""
    own = "".join(word for word in words_of(header[column]) if not names_only_a_measurement(word))
    nouns, ends = ("solution", "sol", "kernel", "algo", ""), ("idx", "index", "name", "id", "")
    names = (own + noun + end for noun in nouns for end in ends if noun + end)
    keys = list(map(key, header))
    return next((keys.index(name) for name in names if own and name in keys), None)


def _kernels(table: Table, columns: Sequence[int], log: ReadLog) -> tuple[Coded, list[int]]:
    """Return the kernel of each cell, column after column, and the columns that name them."""
    header, codes, kernels, naming = table.header, [], [], []
    is_paired = any(map(is_no_time, header)) or len(columns) < _ROWS_TO_JUDGE_BY
    for i, kernel in zip(columns, numbered_kernels([header[i] for i in columns], log), strict=True):
        own, cells = np.zeros(len(table), np.int32), [""]
        if is_paired and (found := _kernel_column(header, i)) not in (None, *columns):
            own, cells = table.parsed(found)
            naming.append(found)
        codes.append(own + len(kernels))
        for cell in cells:
            is_index = cell.isdecimal() and key(header[naming[-1]]).endswith(("idx", "index"))
            named = table_kernel("", {}, whole(cell)) if is_index else table_kernel(cell, {}, None)
            kernels.append(kernel if is_blank(cell) else named)
    return Coded(np.concatenate(codes), kernels).merged(), naming


def read_wide(
    table: Table, layout: Layout, columns: Sequence[int], units: Sequence[str], log: ReadLog
) -> LongTable:
    """Return an entry for each cell of `columns` that holds a time, row after row."""
    check_extent(len(table), len(columns))
    sizes = sizes_of(table, layout, log)
    speed, last = np.empty((len(table), len(columns)), np.float32), np.empty(len(columns))
    for place, (i, unit) in enumerate(zip(columns, units, strict=True)):
        values, blank = table.numbers(i)
        own = long.speeds(values, unit, sizes)
        speed[:, place] = long.usable_speeds(table, own, sizes.is_usable & ~blank, log)
        last[place] = values[-1]
    if not table.is_ended and long.is_last_cut(table, columns[-1], last[-1], last[:-1], log):
        speed[-1, -1] = np.nan
    kernels, naming = _kernels(table, columns, log)
    others = layout.of(Role.UNKNOWN, Role.POOLED, Role.COUNT, Role.VERDICT, Role.ERROR)
    unknown = long.unknown_columns(table, layout, list(set(others) - {*columns, *naming}), log)
    rows, places = np.nonzero(~np.isnan(speed) & sizes.is_usable[:, None])
    return LongTable(
        long.problems_of(table, layout, "per-device").take(rows),
        sizes.coded.take(rows),
        kernels.take(places * len(table) + rows),
        speed[rows, places],
        sizes.space,
        None if unknown is None else unknown.take(rows),
        sizes.columns,
    )
