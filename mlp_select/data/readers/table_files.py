"""The readers of tables for `formats`. They import pyarrow only when there is a table to read."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from mlp_select.data.discovery import TABLE_ENDINGS, Frame
from mlp_select.data.notes import ReadLog
from mlp_select.data.options import ReadOptions
from mlp_select.data.readers import tune_timings
from mlp_select.data.readers.csv_text import CsvFile, find_header, header_cells
from mlp_select.data.readers.probe import Contents, Probe
from mlp_select.data.readers.refusals import UnusableBenchmarks, refused_as
from mlp_select.data.readers.tables.layout import layout_of
from mlp_select.data.readers.tables.units import is_measurement
from mlp_select.data.timings import columns_of
from mlp_select.errors import within

if TYPE_CHECKING:
    from mlp_select.data.readers.tables.table import InputTable


def _read_tables(
    tables: Iterable["InputTable"], medium: str, options: ReadOptions, log: ReadLog
) -> Contents:
    from mlp_select.data.readers.tables.reading import read_table

    kind, raw_tables = "long", []
    for table in tables:
        if columns_of(table.header):
            kind, own = "tune", tune_timings.read_frame(table, log)
        else:
            kind, own = read_table(table, options, log)
        raw_tables += own
    return Contents(raw_tables, format=f"{kind} {medium}")


def read_frame(source: Path | Frame, options: ReadOptions, log: ReadLog) -> Contents:
    """Read a table in memory, or a Parquet file."""
    from mlp_select.data.readers.tables.loading import frame_tables

    medium = "Parquet file" if isinstance(source, Path) else "table"
    return _read_tables(frame_tables(source, log), medium, options, log)


def other_table(probe: Probe) -> CsvFile | None:
    """Find the header of a table of times that lacks the dimensions which are expected."""

    def is_header(keys: list[str]) -> bool:
        has_time = any(re.search("time|latency|duration|[mun]s$|flops|^seconds", x) for x in keys)
        return has_time and sum(map(bool, keys)) > 2 and not any(map(str.isdigit, keys))

    is_table = probe.ending in (*TABLE_ENDINGS, ".txt") or probe.options.dimensions
    csv_file = find_header(probe.path, is_header) if is_table else None
    is_timed = csv_file and any(map(is_measurement, next(csv_file.rows()).cells))
    return csv_file if is_timed else None


def read_csv(probe: Probe, log: ReadLog) -> Contents:
    """Read a CSV. One that lacks the dimensions gets an error that names or suggests them."""
    csv_file = probe.table or other_table(probe)
    assert csv_file is not None
    if not probe.table:  # This refuses a large file before it is parsed.
        with within(f"line {csv_file.header_line}"), refused_as(UnusableBenchmarks):
            layout_of(header_cells(next(csv_file.rows())), probe.options, lambda _: False)
    from mlp_select.data.readers.tables.loading import csv_tables

    tables = csv_tables(csv_file, probe.options.dimensions, log)
    return _read_tables(tables, "CSV", probe.options, log)
