"""Giving each column of a table its one role.

What the user has stated stands. After that the shape of the data decides, and a name only where the
data cannot. If two readings remain, the table is refused with the options for each.
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from mlp_select.data.formats.arrow_table import InputTable
from mlp_select.data.formats.columns import (
    CU_KEYS,
    GPU_KEYS,
    KERNEL_ROLES,
    NAME_KEYS,
    Layout,
    Role,
    layout_of,
    role_of,
    states_type,
)
from mlp_select.data.formats.reader import OnlyCalls
from mlp_select.data.formats.times import (
    FIRST_ROWS,
    MOST_READINGS,
    are_in_order,
    first_times,
    long_column,
    naming_columns,
    numeric_columns,
    units_of,
    wide_columns,
)
from mlp_select.data.formats.units import is_rate, names_only_a_measurement
from mlp_select.data.notes import ReadLog
from mlp_select.data.sources import ReadOptions, names_in, readings_error
from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.files.text import key

_TIMESTAMP = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}|\d\d?:\d\d:\d\d")
_NO_SETTING = re.compile("remarks?|notes?|comments?|description|layer|rank")
# A percentage, or a fraction other than a number of eighths, is how a reading is written.
_READING = re.compile(
    r"[-+]?[\d.,]+ ?%|[-+]?\d*[.,](?!(5|[27]5|[16]25|[38]75)?0*$)\d+|[\d.,]+e-\d+"
)

_SAMPLED_ROWS = 100_000  # The rows of whole problems, about this many, show a column's shape.
_PROBLEMS_FOR_RECURRENCE = 10  # With fewer problems, a real setting's value may occur only once.
_PROBLEMS_FOR_A_GRID = 6  # With fewer, a few random configs may fill a grid by chance.
_FILLED = 0.75  # A table that has this share of its pairs of problem and kernel is a grid.
_SWEPT = 0.9  # A setting that was swept leaves the table at least this share as full as it was.
_REPEAT_NOISE = 0.03  # Rows whose times typically differ by less than this share are repeats.
# A column that is named as a kernel's is overruled only if chance would have made it differ within
# a problem this many times.
_EXPECTED_DIFFERENCES = 2


def _joined(*columns: np.ndarray) -> np.ndarray:
    """Number the distinct rows of these columns of codes."""
    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        codes = pd.factorize(codes * (int(column.max()) + 1) + column)[0]
    return codes


def _count(*columns: np.ndarray) -> int:
    return int(_joined(*columns).max()) + 1


def _problems(table: InputTable, layout: Layout) -> np.ndarray:
    return table.distinct(layout.of(Role.SIZE, Role.PROBLEM))[0]


def _further_values(problems: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return for each problem how many values it has beyond its first."""
    counts = pd.Series(values).groupby(problems).nunique()
    return np.asarray(counts) - 1


def _separating(table: InputTable, layout: Layout, columns: Sequence[int]) -> list[int]:
    """Return the columns that tell two rows of one problem apart."""
    found: list[int] = []
    for part in (table.head(FIRST_ROWS), table):  # The first rows nearly always settle it.
        rest = {i: part.distinct([i]) for i in columns if i not in found}
        if varying := {i: codes for i, (codes, values) in rest.items() if len(values) > 1}:
            count = _count(problems := _problems(part, layout))
            found += [i for i, codes in varying.items() if _count(problems, codes) > count]
    return sorted(found)


def _without_labels(table: InputTable, layout: Layout, *, is_wide: bool = False) -> Layout:
    """Take the columns out of the kernel that vary, but never within a problem.

    In a table of winners no column does, so this needs most problems to have rival kernels.
    """
    columns = layout.of(*KERNEL_ROLES)
    if len(columns) < (1 if is_wide else 2):
        return layout
    rivals = _separating(table, layout, columns)
    doubtful = set(layout.of(Role.NAME, Role.SETTING)) - layout.stated - set(rivals)
    shares = {i: np.bincount(table.distinct([i])[0]).max() / len(table) for i in doubtful}
    if (labels := [i for i, share in shares.items() if share < 1]) and not is_wide:
        further = _further_values(_problems(table, layout), table.distinct(rivals)[0])
        labels = [
            i
            for i in (labels if np.mean(further > 0) >= 0.5 else ())
            if role_of(table.header[i]) not in KERNEL_ROLES
            or further.sum() * (1 - shares[i]) >= _EXPECTED_DIFFERENCES
        ]
    return layout.with_role(labels, Role.UNKNOWN)


def _recurs(problems: np.ndarray, values: np.ndarray) -> bool:
    """Return whether most values occur at several problems. Those of a command line do not."""
    is_few = _count(problems) <= _PROBLEMS_FOR_RECURRENCE
    return is_few or bool(np.mean(_further_values(values, problems) > 0) >= 0.5)


def _filled(problems: np.ndarray, kernels: np.ndarray) -> float:
    """Return the share of the pairs of problem and kernel that have a row."""
    return _count(problems, kernels) / _count(problems) / _count(kernels)


def _is_whole_grid(problems: np.ndarray, kernels: np.ndarray, times: np.ndarray) -> bool:
    """Return whether these kernels explain the table: it is full, and further rows are repeats."""
    is_large = _count(problems) >= _PROBLEMS_FOR_A_GRID and _count(kernels) > 1
    if not is_large or _filled(problems, kernels) < _FILLED:
        return False
    is_timed = (times > 0) & (times < np.inf)
    spreads = pd.Series(np.log(times[is_timed])).groupby(_joined(problems, kernels)[is_timed]).std()
    return spreads.isna().all() or bool(spreads.median() < _REPEAT_NOISE)


def _sample(table: InputTable, layout: Layout) -> InputTable:
    if len(table) <= _SAMPLED_ROWS:
        return table
    problems = _problems(table, layout)
    count = int(problems.max()) + 1
    wanted = max(count * _SAMPLED_ROWS // len(table), 2 * _PROBLEMS_FOR_RECURRENCE)
    return table.where((np.random.default_rng(0).permutation(count) < wanted)[problems])


def _may_be_settings(table: InputTable, layout: Layout) -> list[int]:
    """Return the columns with no role, but for remarks and for such as `batch`, a dimension."""
    named = ((i, table.header[i]) for i in layout.of(Role.UNKNOWN))
    return [
        i for i, x in named if role_of(x) is not Role.SIZE and not _NO_SETTING.fullmatch(key(x))
    ]


def _with_settings(table: InputTable, layout: Layout) -> Layout:
    """Make settings of the columns that have no role, unless they were measured.

    A setting is chosen before the run, so the same values come back at each problem. A reading,
    such as an error or a temperature, splits a kernel into many that are each rare.
    """
    header = table.header
    if not (
        columns := [
            i for i in _may_be_settings(table, layout) if role_of(header[i]) not in KERNEL_ROLES
        ]
    ):
        return layout
    sample = _sample(table, layout)
    problems, kernels = _problems(sample, layout), sample.distinct(layout.of(*KERNEL_ROLES))[0]
    times = sample.numbers(layout.of(Role.MEASUREMENT)[0])[0]
    settings: list[int] = []
    cells = {i: sample.parsed(i) for i in columns}
    is_reading = {i: any(map(_READING.fullmatch, cells[i].values)) for i in columns}
    for i in sorted(columns, key=lambda i: (is_reading[i], -_filled(problems, cells[i].codes))):
        is_name = key(header[i]).rstrip("0123456789") in NAME_KEYS  # Such as a second stage's.
        if not (is_name or _recurs(problems, cells[i].codes)):
            continue
        split = _joined(kernels, cells[i].codes)
        is_swept = _filled(problems, split) >= _SWEPT * _filled(problems, kernels)
        if any(value.endswith("%") for value in cells[i].values):  # Only a sweep sets one of those.
            is_swept &= _count(problems, split) > _count(problems, kernels)
        if is_swept or not (is_reading[i] or _is_whole_grid(problems, kernels, times)):
            kernels, settings = split, [*settings, i]
    if not settings and not layout.of(*KERNEL_ROLES):
        settings = [i for i in columns if not is_reading[i]]
    return _without_labels(table, layout.with_role(settings, Role.SETTING))


def _by_names(table: InputTable, options: ReadOptions) -> Layout:
    """Return the roles that the names and the options give, and those of types and of dates."""
    header, first = table.header, next(table.head(1).rows()).cells

    def holds_types(i: int) -> bool:
        is_type = partial(states_type, header[i])
        return is_type(first[i]) and all(map(is_type, filter(None, table.parsed(i).values)))

    layout = layout_of(header, options, holds_types)
    timestamps = [i for i in layout.of(Role.UNKNOWN) if _TIMESTAMP.match(first[i])]
    return layout.with_role(timestamps, Role.POOLED)


def _naming_rows(table: InputTable, layout: Layout) -> list[int]:
    """Return the columns with no role that could name a kernel in each row of most problems."""
    if not (columns := _may_be_settings(table, layout)):
        return []
    sample = _sample(table, layout)
    problems, cells = _problems(sample, layout), {i: sample.parsed(i) for i in columns}
    return [
        i
        for i, (codes, values) in cells.items()
        if np.mean(_further_values(problems, codes) > 0) >= 0.5
        and _recurs(problems, codes)
        and not any(map(_READING.fullmatch, values))
    ]


def _check_wide(table: InputTable, layout: Layout, options: ReadOptions) -> None:
    """Refuse columns that are more alike than the rows of a problem. They may be one kernel's."""
    if not (naming := [table.header[i] for i in _naming_rows(table, layout)]):
        return
    times = np.log(first_times(table, layout.of(Role.MEASUREMENT)))
    rows = times.mean(axis=1).groupby(_problems(table.head(FIRST_ROWS), layout)).std()
    if not (are_in_order(times) or times.std(axis=1).median() < rows.median() / 2):
        return
    names = [table.header[i] for i in times.columns]
    kernels = [*names_in(options.kernel_columns), *naming]
    dims = [*(table.header[i] for i in layout.size if i is not None), *naming]
    listed = first_few(map(quote, naming))
    readings = {
        f"If {listed} names the kernel, and {quote(name)} is its time": {
            "kernel_columns": kernels,
            "time_column": [name],
        }
        for name in names[:MOST_READINGS]
    }
    wide = "If each column is a kernel, and"
    readings[f"{wide} {listed} describes the problem"] = {"dims": dims, "time_column": names}
    pooled = [*names_in(options.pool), *naming]
    readings[f"{wide} the rows are repeats"] = {"pool": pooled, "time_column": names}
    cause = f"the columns {first_few(map(quote, names))} may be kernels, or one kernel's statistics"
    raise readings_error(cause, readings)


def _no_kernel(table: InputTable, layout: Layout, others: Sequence[int]) -> InputError:
    """Return the error for a long table with no kernel. `others` are its further measurements."""
    readings = {}
    if naming := [table.header[i] for i in _naming_rows(table, layout)]:
        readings["If these tell kernels apart"] = {"kernel_columns": naming}
    if rivals := [x for i in others if not names_only_a_measurement(x := table.header[i])]:
        readings["If each of these is the time of a kernel"] = {"time_column": rivals}
    return readings_error(
        "no column names the kernel; call one `kernel`, or name those that tell kernels apart in "
        f"{option('kernel_columns')}",
        readings,
    )


class Reading(NamedTuple):
    """How a table is to be read."""

    layout: Layout  # Its measurements are just the columns that are read as such.
    units: Sequence[str]  # There is one for each of those.
    is_wide: bool


def _times(
    table: InputTable, layout: Layout, unit: str | None, log: ReadLog
) -> tuple[list[int], list[int]]:
    """Return the columns of times, and those that are further statistics of them."""
    header, named = table.header, layout.of(Role.MEASUREMENT)
    is_paired = len(naming_columns(header, named)) == len(named)
    has_one_time = any(names_only_a_measurement(header[i]) for i in named) and not is_paired
    is_alone = bool(layout.dims) and len(named) == 1 and not unit
    if has_one_time or is_alone or layout.of(*KERNEL_ROLES):
        column, statistics = long_column(table, layout, unit)
        return [column], statistics
    columns, statistics = wide_columns(table, layout, unit)
    is_timed = unit or naming_columns(header, columns)
    if len(columns) < (1 if unit or statistics else 2) or (layout.of(Role.COUNT) and not is_timed):
        raise OnlyCalls
    log.add(
        "statistics", count=len(statistics), detail=first_few(quote(header[i]) for i in statistics)
    )
    return columns, statistics


def reading_of(table: InputTable, options: ReadOptions, log: ReadLog, *, is_plain: bool) -> Reading:
    """Decide the roles. A table that is not plain is a known tool's, whose names are trusted."""
    header, named = table.header, _by_names(table, options)
    unit, times, statistics = options.unit, named.of(Role.MEASUREMENT), list[int]()
    if not options.time_column:
        times, statistics = _times(table, named, unit, log)
    layout = named.with_role(statistics, Role.IGNORED).with_times(times)
    names = [header[i] for i in times]
    units = [unit] * len(times) if unit and options.time_column else units_of(names, unit)
    if len(times) > 1:
        if layout.dims and len(set(map(is_rate, units))) > 1:
            raise InputError("with named dimensions, times cannot be compared with rates")
        if not options.time_column:
            _check_wide(table, layout, options)
        return Reading(_without_labels(table, layout, is_wide=True), units, is_wide=True)

    # One column of times is one kernel's if its name says whose, and nothing else names kernels.
    is_one_kernels = not names_only_a_measurement(names[0]) or naming_columns(header, times)
    is_own = bool(unit or statistics or options.time_column)
    if is_one_kernels and is_own and not (layout.of(*KERNEL_ROLES) or _naming_rows(table, layout)):
        return Reading(layout, units, is_wide=True)
    layout = _without_labels(table, layout) if is_plain else layout
    layout = _with_settings(table, layout) if layout.dims else layout
    if not layout.of(*KERNEL_ROLES):
        raise _no_kernel(table, layout, named.of(Role.MEASUREMENT))
    return Reading(layout, units, is_wide=False)


def tensile_reading(table: InputTable, options: ReadOptions) -> Reading:
    """Return the roles in Tensile's wide table, where every other column of numbers is a kernel."""
    layout = _by_names(table, options)
    columns = layout.of(Role.MEASUREMENT) if options.time_column else numeric_columns(table, layout)
    if not columns:
        raise OnlyCalls
    layout = layout.with_role(layout.of(*KERNEL_ROLES), Role.IGNORED).with_times(columns)
    return Reading(layout, ["gflops"] * len(columns), is_wide=True)


_WORDS = {
    Role.SIZE: "dimension",
    **dict.fromkeys(KERNEL_ROLES, "kernel"),
    Role.MEASUREMENT: "time",
    Role.PROBLEM: "problem type",
    Role.POOLED: "run",
    Role.VERDICT: "outcome",
    Role.ERROR: "outcome",
}


def role_words(header: Sequence[str], reading: Reading, options: ReadOptions) -> list[str]:
    """Return the word by which users know each column's role."""
    layout = reading.layout
    naming = naming_columns(header, layout.of(Role.MEASUREMENT)) if reading.is_wide else {}
    named_by = set(naming.values())

    def word(i: int) -> str:
        own = _WORDS.get(layout.roles[i], "unused")
        if own == "problem type" and key(header[i]) in (*GPU_KEYS, *CU_KEYS, "revision"):
            return "device"
        if own == "unused" and options.pools(header[i]):
            return "run"
        if i in named_by:
            return "kernel"
        return "unused" if own == "outcome" and reading.is_wide else own

    return list(map(word, range(len(header))))
