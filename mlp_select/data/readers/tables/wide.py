"""A wide table with plain headers, which has a row for each problem and a column for each time."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mlp_select.data.cells import check_extent
from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import Coded, LongTable, numbered_kernels
from mlp_select.data.readers.csv_text import is_blank
from mlp_select.data.readers.tables import long
from mlp_select.data.readers.tables.header import Role
from mlp_select.data.readers.tables.kernels import table_kernel
from mlp_select.data.readers.tables.layout import Layout
from mlp_select.data.readers.tables.sizes import sizes_of
from mlp_select.data.readers.tables.table import InputTable, is_numeric
from mlp_select.data.readers.tables.units import (
    ask_for_unit,
    is_measurement,
    is_no_time,
    is_rate,
    stated_unit,
    words_of,
)
from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.files.text import key
from mlp_select.problems.kernel import Kernel

# A column of whole numbers beside times with decimals is checked. With this many rows, real times
# rise and fall with the others. With fewer, only a number this many times as large gives it away.
_ROWS_TO_JUDGE_BY = 8
_LEAST_CORRELATION = 0.5
_FAR_LARGER = 10


def _has_numbers(table: InputTable, i: int) -> bool:
    if is_numeric(array := table.data.column(i)):
        return bool(array.null_count < len(array))
    return any(map(table.number_format.is_number, table.parsed(i).values))


def numeric_columns(table: InputTable, layout: Layout) -> list[int]:
    """Return the columns of numbers that may be times, for all that their names tell."""
    header = table.header
    candidates = (i for i in layout.of(Role.UNKNOWN, Role.MEASUREMENT) if not is_no_time(header[i]))
    return [i for i in candidates if _has_numbers(table, i)]


def time_columns(table: InputTable, layout: Layout, unit: str | None) -> list[int]:
    """Return the numeric columns, without those whose whole numbers look like indices or counts."""
    columns = numeric_columns(table, layout)
    numbers = pd.DataFrame({i: table.numbers(i)[0] for i in columns})
    numbers = numbers.where((numbers > 0) & (numbers < np.inf))
    share_with_decimals = (numbers % 1 > 0).sum() / numbers.count()
    typical = numbers.loc[:, share_with_decimals > 0.5].median(axis=1)
    header = table.header
    paired = kernel_columns(header, columns)
    named = {*layout.of(Role.MEASUREMENT), *paired}
    words = {"vs", "over", *(word for i in named for word in words_of(header[i]))}

    def is_time(i: int) -> bool:
        own = words_of(header[i])
        if i not in named and len(own) > 1 and words.issuperset(own):  # It is like `old/new`.
            return False
        if i in named or share_with_decimals[i] != 0:
            return True
        if len(named) > 1:
            return False
        both = np.log(pd.concat([numbers[i], typical], axis=1).dropna().astype(float))
        if len(both) >= _ROWS_TO_JUDGE_BY and both.iloc[:, 1].std() > np.log(2):
            return bool(both.corr().iloc[0, 1] >= _LEAST_CORRELATION)
        return is_rate(unit) or not numbers[i].min() > _FAR_LARGER * typical.max()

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


def kernel_columns(header: Sequence[str], columns: Sequence[int]) -> dict[int, int]:
    """Return the column that says whose time each is, as `tuned_solution_idx` does `tuned_us`'s."""
    others = {key(header[i]): i for i in set(range(len(header))) - set(columns)}
    nouns, ends = ("solution", "sol", "kernel", "algo", ""), ("idx", "index", "name", "id", "")
    found = {}
    for i in columns:
        own = "".join(word for word in words_of(header[i]) if not is_measurement(word))
        names = (own + noun + end for noun in nouns for end in ends if own and noun + end)
        if name := next((name for name in names if name in others), None):
            found[i] = others[name]
    return found


def _kernels(
    table: InputTable, columns: Sequence[int], named_by: dict[int, int], log: ReadLog
) -> Coded:
    """Return the kernel of each cell, column after column."""
    header, codes = table.header, []
    kernels: list[Kernel] = []
    for i, plain in zip(columns, numbered_kernels([header[i] for i in columns], log), strict=True):
        is_index = i in named_by and key(header[named_by[i]]).endswith(("idx", "index", "sol"))

        def kernel(cell: str, plain: Kernel = plain, is_index: bool = is_index) -> Kernel:
            index = table.number_format.whole(cell) if is_index and not is_blank(cell) else -1
            if index >= 0:
                return table_kernel("", {}, index)
            return plain if is_index or is_blank(cell) else Kernel(cell)

        own = Coded(np.zeros(len(table), np.int32), [plain])
        own = table.parsed(named_by[i], kernel) if i in named_by else own
        codes.append(own.codes + len(kernels))
        kernels += own.values
    return Coded(np.concatenate(codes), kernels).merged()


def read_wide(
    table: InputTable, layout: Layout, columns: Sequence[int], units: Sequence[str], log: ReadLog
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
    named_by = kernel_columns(table.header, columns)
    kernels = _kernels(table, columns, named_by, log)
    others = layout.of(Role.UNKNOWN, Role.POOLED, Role.COUNT, Role.VERDICT, Role.ERROR)
    unknown = long.unknown_columns(
        table, layout, list(set(others) - {*columns, *named_by.values()}), log
    )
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
