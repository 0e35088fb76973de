"""A `Table` of any tool and either shape, to raw tables or to calls."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import OnlyCalls, RawTable, UnusableBenchmarks
from mlp_select.data.readers import wide_csv
from mlp_select.data.readers.tables import aiter, cutlass, tune_timings, wide
from mlp_select.data.readers.tables.entries import raw_tables_of, timings_or_winners
from mlp_select.data.readers.tables.header import Role, column
from mlp_select.data.readers.tables.layout import Layout, layout_of
from mlp_select.data.readers.tables.long import read_long, require_names
from mlp_select.data.readers.tables.problems import stated_problem
from mlp_select.data.readers.tables.sizes import dimensions
from mlp_select.data.readers.tables.table import Table, TextColumn
from mlp_select.data.readers.tables.units import names_only_a_measurement
from mlp_select.errors import InputError, option, within
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.hipblaslt.call_log import COUNT_KEYS, Call


def _from_tensile(table: Table) -> Table:
    """Tensile's wide CSV, as someone has loaded it."""
    keys = table.keys
    with within(table.place_of_header):
        columns = zip(wide_csv.size_columns(keys), ("m", "n", "batch", "k"), strict=True)
    table = table.renamed({keys[i]: name for i, name in columns if i is not None})
    return table.without(set(filter(wide_csv.is_metadata, table.keys)))


def _in_plain_columns(table: Table, log: ReadLog) -> tuple[str, Table]:
    """The tool that wrote the table, if it is one that we know, and the table in our words."""
    if wide_csv.is_header(table.keys):
        return "Tensile", _from_tensile(table)
    if cutlass.is_cutlass(table):
        return "CUTLASS profiler", cutlass.from_cutlass(table)
    if aiter.is_aiter(table):
        return "aiter", aiter.from_aiter(table, log)
    return "", table


def _transposed(kernel: Kernel) -> Kernel:
    """aiter's own kernels name their tiles by its M and N."""
    if kernel.index is not None:
        return kernel
    shape = kernel.shape
    return replace(kernel, shape=shape._replace(tile_m=shape.tile_n, tile_n=shape.tile_m))


def _winners(table: Table, kernel_columns: Sequence[str], log: ReadLog) -> list[RawTable]:
    """A table with a `winner` column and no measurement, as `to_frame` gives for winners."""
    ones = TextColumn(np.zeros(len(table), np.int32), ["1"])
    table = table.renamed({"winner": "kernel"}).with_column("gflops", ones)
    entries, kept = read_long(table, layout_of(table, kernel_columns), None, log)
    require_names(table, entries, kept)
    return raw_tables_of(entries.take(kept), "winners")


def _without_kernel_column(
    table: Table, layout: Layout, unit: str | None, log: ReadLog
) -> list[RawTable]:
    if any(names_only_a_measurement(table.header[i]) for i in layout.of(Role.MEASUREMENT)):
        raise UnusableBenchmarks(
            f"{table.place_of_header}: no column names the kernel; call one `kernel`, or name "
            f"those that tell kernels apart in {option('kernel_columns')}"
        )
    least = 1 if unit else 2
    if len(wide.numeric_columns(table, layout)) < least or (layout.of(Role.COUNT) and not unit):
        raise OnlyCalls
    return raw_tables_of(wide.read_wide(table, layout, unit, log), "timings")


def _may_be_timed(table: Table, layout: Layout) -> bool:
    return bool(wide.numeric_columns(table, layout)) and not layout.of(Role.COUNT)


def read_table(
    table: Table, unit: str | None, kernel_columns: Sequence[str], log: ReadLog
) -> tuple[str, list[RawTable]]:
    """What kind of table it is, in a word or two, and its contents."""
    if tune_timings.is_tune_timings(table):
        return "tune", tune_timings.read_tune_timings(table, log)
    is_swapped, is_per_cu = aiter.has_hipblaslt_view(table), "gflopspercu" in table.keys
    tool, table = _in_plain_columns(table, log)
    layout = layout_of(table, kernel_columns)
    if "winner" in table.keys and not layout.of(Role.MEASUREMENT, Role.NAME):
        return "long", _winners(table, kernel_columns, log)
    if tool == "Tensile":
        raw_tables = raw_tables_of(wide.read_wide(table, layout, "gflops", log), "timings")
        per = Problem(unit="per-CU" if is_per_cu else "")
        return "wide", [replace(raw, problem=per | raw.problem) for raw in raw_tables]
    if not layout.of(Role.NAME, Role.INDEX, Role.CONFIG):
        return "wide", _without_kernel_column(table, layout, unit, log)
    if not (layout.of(Role.MEASUREMENT) or _may_be_timed(table, layout)):
        raise OnlyCalls
    entries, kept = read_long(table, layout, None if tool else unit, log)
    require_names(table, entries, kept)
    if is_swapped:
        entries = replace(entries, kernels=list(map(_transposed, entries.kernels)))
    return tool or "long", timings_or_winners(entries, kept)


def _counts(table: Table) -> list[int]:
    with within(table.place_of_header):
        found = column(table.keys, COUNT_KEYS)
    if found is None:
        return [1] * len(table)
    codes, counts = table.parsed(found, table.number_format.whole)
    return [counts[code] for code in codes.tolist()]


def table_calls(table: Table, log: ReadLog) -> Iterator[Call]:
    """A call for each row. Columns of kernels or of timings are passed over."""
    _, table = _in_plain_columns(table, log)
    layout = layout_of(table)
    m, n, batch, k = ([own[x] for x in codes.tolist()] for codes, own in dimensions(table, layout))
    stating = layout.of(Role.PROBLEM)
    names = [table.header[i] for i in stating]
    problems: dict[tuple[str, ...], Problem] = {}
    for row, (cells, count) in enumerate(zip(table.rows(stating), _counts(table), strict=True)):
        if cells not in problems:
            try:
                problems[cells] = stated_problem(list(zip(names, cells, strict=True)))
            except InputError as error:
                raise table.fault(row, error) from None
        size = (m[row], n[row], batch[row], k[row])
        yield Call(problems[cells], size, count, line=int(table.lines[row]))
