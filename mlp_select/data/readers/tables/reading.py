"""Reading an `InputTable` of any tool, whether it is long or wide."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from mlp_select.data.notes import ReadLog
from mlp_select.data.options import ReadOptions
from mlp_select.data.raw_table import LongTable, RawTable
from mlp_select.data.readers.refusals import OnlyCalls, UnusableBenchmarks, refused_as
from mlp_select.data.readers.tables import wide
from mlp_select.data.readers.tables.header import Role, role_of
from mlp_select.data.readers.tables.kernels import with_remaining_columns
from mlp_select.data.readers.tables.layout import Layout, layout_of
from mlp_select.data.readers.tables.long import read_long, with_named_problems
from mlp_select.data.readers.tables.problems import states_type
from mlp_select.data.readers.tables.table import InputTable
from mlp_select.data.readers.tables.tools import Tool, tool_of
from mlp_select.data.readers.tables.units import (
    is_main_measurement,
    is_rate,
    measurement_among,
    names_only_a_measurement,
    stated_unit,
)
from mlp_select.errors import InputError, first_few, option, quote, within
from mlp_select.files.text import key
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem

# A tuner's result file has one row for at least this share of its sizes. It may tune a few twice.
_SHARE_WITH_ONE_ROW = 0.9
_KERNEL_ROLES = (Role.NAME, Role.INDEX, Role.SETTING)
_TIMESTAMP = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}|\d\d?:\d\d:\d\d")


def _translated(table: InputTable, tool: Tool) -> InputTable:
    """Return another tool's table in the columns that `header` knows."""
    header = table.header
    kept, inputs = tool.kept(header), tool.read_by_rewrite(header)
    data = table.data.select(list(kept)).rename_columns(list(kept.values()))
    if tool.rewritten:
        codes, rows = table.described(
            list(inputs), lambda cells: tool.rewrite({inputs[i]: cells[i] for i in cells})
        )
        for name in dict.fromkeys(name for row in rows for name in row):
            data = data.append_column(name, pa.array([x.get(name, "") for x in rows]).take(codes))
    table = replace(table, data=data, written_as={new: header[i] for i, new in kept.items()})
    if tool.name == "aiter" and "us" in table.header:  # aiter marks a failure with infinity.
        values, blank = table.numbers(i := table.header.index("us"))
        times = pa.array(np.where(np.isposinf(values), -1.0, values), mask=blank)
        table = replace(table, data=data.set_column(i, "us", times))
    return table


def _transposed(kernel: Kernel) -> Kernel:
    """Exchange the tile of one of aiter's own kernels, which is named by aiter's M and N."""
    shape = kernel.shape._replace(tile_m=kernel.shape.tile_n, tile_n=kernel.shape.tile_m)
    return replace(kernel, shape=shape) if kernel.index is None else kernel


def _timings_or_winners(long: LongTable, kept: np.ndarray) -> list[RawTable]:
    """Pivot the rows. Several kernels, but one row for each size, are what a tuner has chosen."""
    raw_tables = with_named_problems(long.where(kept)).pivot("timings")
    if len(long.kernels.values) < 2 or len(kept) > 2 * sum(len(x.sizes) for x in raw_tables):
        return raw_tables
    rows = np.concatenate([np.bincount(own.sizes.codes) for _, own in long.by_problem()])
    if (rows == 1).mean() < _SHARE_WITH_ONE_ROW:
        return raw_tables
    return [replace(raw, kind="winners", timed=True) for raw in raw_tables]


def _layout(table: InputTable, options: ReadOptions) -> Layout:
    """Find the columns' roles by their names, and by their cells where the names tell nothing."""
    header, first = table.header, next(table.head(1).rows()).cells

    def holds_types(i: int) -> bool:
        is_type = partial(states_type, header[i])
        return is_type(first[i]) and all(map(is_type, filter(None, table.parsed(i).values)))

    layout = layout_of(header, options, holds_types)
    timestamps = [i for i in layout.of(Role.UNKNOWN) if _TIMESTAMP.match(first[i])]
    layout = layout.with_role(timestamps, Role.POOLED)
    timed = layout.of(Role.MEASUREMENT)
    times = [header[i] for i in timed]
    is_paired = len(wide.kernel_columns(header, timed)) == len(timed) > 0
    has_one_time = any(map(names_only_a_measurement, times)) and not is_paired
    is_long = has_one_time or (len(times) == 1 and not options.unit) or layout.of(*_KERNEL_ROLES)
    layout = with_remaining_columns(table, layout) if layout.dims and is_long else layout
    if has_one_time and not layout.of(*_KERNEL_ROLES):
        raise InputError(
            "no column names the kernel; call one `kernel`, or name those that tell kernels apart "
            f"in {option('kernel_columns')}"
        )
    return layout


@contextmanager
def _about_header(table: InputTable) -> Iterator[None]:
    """Make an error in the block mean that the table, by its header, is not one for us."""
    with within(table.place_of_header), refused_as(UnusableBenchmarks):
        yield


def _read_wide(
    table: InputTable, layout: Layout, columns: list[int], unit: str | None, log: ReadLog
) -> list[RawTable]:
    is_timed = unit or wide.kernel_columns(table.header, columns)
    if len(columns) < (1 if unit else 2) or (layout.of(Role.COUNT) and not is_timed):
        raise OnlyCalls
    with _about_header(table):
        units = wide.units_of([table.header[i] for i in columns], unit)
        if layout.dims and len(set(map(is_rate, units))) > 1:
            raise InputError("with named dimensions, times cannot be compared with rates")
    long = with_named_problems(wide.read_wide(table, layout, columns, units, log))
    return [replace(raw, is_rate=is_rate(units[0])) for raw in long.pivot("timings")]


def _measurement(table: InputTable, layout: Layout, unit: str | None) -> tuple[int, str]:
    """Return the measurement of a long table, and its unit."""
    names = {i: table.header[i] for i in layout.of(Role.MEASUREMENT)}
    if layout.dims:  # Such problems have no known work, so only a time compares with other tables.
        main = {i: stated_unit(name) for i, name in names.items() if is_main_measurement(name)}
        with suppress(InputError):
            return measurement_among({i: names[i] for i in main if not is_rate(main[i])}, unit)
    try:
        return measurement_among(names, unit)
    except InputError as error:
        if len(names) == 1:
            raise
        naming = first_few(quote(table.header[i]) for i in layout.of(*_KERNEL_ROLES))
        raise InputError(f"{error}. If each column of times is a kernel, remove {naming}") from None


def _is_winners(table: InputTable, options: ReadOptions) -> bool:
    """Return whether a table has only a `winner` for each problem, as `to_frame` writes them."""
    roles = {role_of(name) for name in table.header if name not in options.dimensions}
    return "winner" in map(key, table.header) and not roles & {Role.MEASUREMENT, Role.NAME}


def read_table(table: InputTable, options: ReadOptions, log: ReadLog) -> tuple[str, list[RawTable]]:
    """Return what kind of table this is, in a word or two, and its measurements."""
    with _about_header(table):
        tool = tool_of(table.header)
    if options.dimensions and (tool.is_swapped or tool.name == "Tensile"):
        tool = Tool()  # The dimensions are the columns as the user sees them.
    log.add("swapped", count=len(table) * tool.is_swapped)
    per = Problem(unit="per-CU" if "gflopspercu" in map(key, table.header) else "")
    table = _translated(table, tool)
    if is_winners := _is_winners(table, options):
        names = ["kernel" if key(name) == "winner" else name for name in table.header]
        data = table.data.rename_columns(names).append_column("gflops", [np.ones(len(table))])
        table = replace(table, data=data)
    with _about_header(table):
        layout = _layout(table, options)
    if tool.name == "Tensile":
        raw_tables = _read_wide(table, layout, wide.numeric_columns(table, layout), "gflops", log)
        return "wide", [replace(raw, problem=per | raw.problem) for raw in raw_tables]
    if not layout.of(*_KERNEL_ROLES):
        columns = wide.time_columns(table, layout, options.unit)
        return "wide", _read_wide(table, layout, columns, options.unit, log)
    is_untimed = not (layout.dims or layout.of(Role.MEASUREMENT))
    if is_untimed and (layout.of(Role.COUNT) or not wide.numeric_columns(table, layout)):
        raise OnlyCalls
    with _about_header(table):
        column, unit = _measurement(
            table, layout, None if tool.name or is_winners else options.unit
        )
    long, kept = read_long(table, layout, column, unit, log)
    if is_winners:
        return "long", with_named_problems(long.where(kept)).pivot("winners")
    if tool.is_swapped:
        kernels = list(map(_transposed, long.kernels.values))
        long = replace(long, kernels=long.kernels._replace(values=kernels))
    raw_tables = _timings_or_winners(long, kept)
    return tool.name or "long", [replace(raw, is_rate=is_rate(unit)) for raw in raw_tables]
