"""The `timings.csv` of `tune`: a long table that also says why each timing was taken."""

from dataclasses import replace

import numpy as np

from mlp_select.data.cells import CANNOT_RUN
from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import RawTable
from mlp_select.data.readers.tables.entries import raw_tables_of
from mlp_select.data.readers.tables.layout import layout_of
from mlp_select.data.readers.tables.long import is_unnamed, read_long
from mlp_select.data.readers.tables.table import Table


def is_tune_timings(table: Table) -> bool:
    return {"stage", "status", "solutionindex", "epilogue"} <= set(table.keys)


def _is_among(table: Table, column: str, *words: str) -> np.ndarray:
    codes, found = table.parsed(table.keys.index(column), lambda cell: cell.lower() in words)
    return np.array(found)[codes]


def read_tune_timings(table: Table, log: ReadLog) -> list[RawTable]:
    """The library's own picks are a baseline. A kernel that once went wrong runs no size."""
    plain = replace(table.without({"stage"}).renamed({"model": "gpu_model"}), is_ended=True)
    entries, kept = read_long(plain, layout_of(plain), None, log)
    if not (table.is_ended or _is_among(table, "status", "ok")[-1]):
        log.add("cut_row", int(table.lines[-1]))
        kept[-1] = False
    is_check = _is_among(table, "stage", "verify")
    is_fault = kept & ~_is_among(table, "status", "ok", "cannot_run")
    for problem in np.unique(entries.problem_codes[is_fault]):
        own = entries.problem_codes == problem
        check_works = (own & is_check & (entries.speed > 0)).any()  # some kernel has passed it
        faulty = entries.kernel_codes[own & is_fault & (check_works | ~is_check)]
        wrong = own & np.isin(entries.kernel_codes, faulty) & (entries.speed > 0)
        log.add("faulty_kernel", table.line(wrong), np.count_nonzero(wrong))
        entries.speed[wrong] = CANNOT_RUN
    timings = kept & _is_among(table, "stage", "search", "confirm") & ~is_unnamed(entries)
    stock = kept & _is_among(table, "stage", "stock", "before")
    stock &= ~is_unnamed(entries) | (entries.speed > 0)  # or the library had no pick
    raw_tables = raw_tables_of(entries.take(timings), "timings")
    return raw_tables + raw_tables_of(entries.take(stock), "baseline")
