"""Which columns of a table hold its times or rates, and in what unit.

A long table has one such column, and a wide table has one for each kernel. Further columns may be
statistics of the same measurement, such as its minimum or a quantile, and those are never kernels.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mlp_select.data.formats.arrow_table import InputTable, is_numeric
from mlp_select.data.formats.columns import Layout, Role
from mlp_select.data.formats.reader import OnlyCalls
from mlp_select.data.formats.units import (
    ask_for_unit,
    is_main_measurement,
    is_measurement,
    is_no_time,
    is_rate,
    is_side_measurement,
    possible_units,
    stated_unit,
    subject_of,
    words_of,
)
from mlp_select.data.sources import readings_error
from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.files.text import key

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


def _rival_columns(table: InputTable, layout: Layout, unit: str | None) -> list[int]:
    """Return the numeric columns, without those whose whole numbers look like indices or counts."""
    columns = numeric_columns(table, layout)
    numbers = _all_times(table, columns)
    share_with_decimals = (numbers % 1 > 0).sum() / numbers.count()
    typical = numbers.loc[:, share_with_decimals > 0.5].median(axis=1)
    header = table.header
    paired = naming_columns(header, columns)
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


def naming_columns(header: Sequence[str], columns: Sequence[int]) -> dict[int, int]:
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


MOST_READINGS = 8  # A message offers no more columns than this as the time.
FIRST_ROWS = 2000  # So many rows show how the columns of times relate to each other.

# Of the statistics of one measurement, the first of these that a table has stands for it.
_PLAIN, _MEDIAN, _MEAN, _LEAST, _QUANTILE, _SPREAD = range(6)
_STATISTIC_WORDS = {
    _MEDIAN: "median med mid",
    _MEAN: "mean avg average",
    _LEAST: "min minimum",
    _QUANTILE: "max maximum lo low lower hi high upper",
    _SPREAD: "std stdev stddev sd sem var variance err error cv iqr mad ci",
}
_STATISTIC_OF = {word: x for x, words in _STATISTIC_WORDS.items() for word in words.split()}
_PERCENTILE = re.compile(
    r"(?<![a-z\d])(?:p|q|pct|percentile|quantile)[_ ]?(\d[\d.]*)|(\d[\d.]*) ?(?:%|th[_ ]percentile)"
)
# A bare number may be a kernel's, so it is a percentile only if it is one that people take.
_BARE_PERCENTILE = re.compile(r"(?<![\d.])(0?\.\d+|1|5|10|2[05]|50|75|80|9[059]|99\.?9)(?![\d.])")
_MEDIANS = ("50", "0.5", ".5", "0.50")


class _Name(NamedTuple):
    """What a column's name says that it measures, and by which statistic."""

    subject: str
    statistic: int


def _parsed(name: str, *, bare_numbers: bool) -> _Name:
    text = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).casefold()
    statistics = []
    if found := _PERCENTILE.search(text) or (bare_numbers and _BARE_PERCENTILE.search(text)):
        text = text[: found.start()] + " " + text[found.end() :]
        is_median = any(number in _MEDIANS for number in found.groups())
        statistics.append(_MEDIAN if is_median else _QUANTILE)
    words = subject_of(text) if is_measurement(name) else re.findall(r"[a-z]+|\d+", text)
    statistics += [_STATISTIC_OF[word] for word in words if word in _STATISTIC_OF]
    subject = " ".join(word for word in words if word not in _STATISTIC_OF)
    return _Name(subject, max(statistics, default=_PLAIN))


def _all_times(table: InputTable, columns: Sequence[int]) -> pd.DataFrame:
    """Return these columns, with NaN for whatever is no timing."""
    numbers = pd.DataFrame({i: table.numbers(i)[0] for i in columns})
    return numbers.where((numbers > 0) & (numbers < np.inf))


def first_times(table: InputTable, columns: Sequence[int]) -> pd.DataFrame:
    """Return these columns of the first rows, with NaN for whatever is no timing."""
    return _all_times(table.head(FIRST_ROWS), columns)


def are_in_order(times: pd.DataFrame) -> bool:
    """Return whether the columns have the same order in every row, as quantiles do."""
    ordered = times[times.dropna().mean().sort_values().index]
    return not (ordered.diff(axis=1) < 0).any(axis=None)


def _without_statistics(
    table: InputTable, columns: Sequence[int], unit_rank: Callable[[int], object]
) -> list[int]:
    """Keep one column of each measurement. `unit_rank` is least for the unit that is wanted."""
    header, dropped = table.header, set[int]()
    for bare_numbers in (False, True):
        groups: dict[str, dict[int, int]] = defaultdict(dict)
        for i in (i for i in columns if i not in dropped):
            name = _parsed(header[i], bare_numbers=bare_numbers)
            groups[name.subject][i] = name.statistic
        for group in (x for x in groups.values() if len(x) > 1):
            if bare_numbers and _MEDIAN not in group.values():
                continue
            ranks = {i: (max(x, _MEAN), unit_rank(i), x) for i, x in group.items()}
            kept = min(ranks, key=ranks.__getitem__)
            for i in (i for i in group if ranks[i] != ranks[kept]):
                is_bound = group[i] in (_LEAST, _QUANTILE) and not is_measurement(header[i])
                if not (is_bound or bare_numbers) or are_in_order(first_times(table, [kept, i])):
                    dropped.add(i)
    return [i for i in columns if i not in dropped]


def _unit_rank(table: InputTable, layout: Layout, unit: str | None) -> Callable[[int], int]:
    """Rank the columns by their unit. A rate goes first only for a GEMM, whose work is known."""

    def rank(i: int) -> int:
        own = stated_unit(name := table.header[i])
        if unit:
            return int(unit not in possible_units(name))
        return 2 if own is None else int(is_rate(own) == bool(layout.dims))

    return rank


def _best_of_the_others(times: pd.DataFrame) -> list[int]:
    """Return the columns that only repeat each row's least or greatest value."""
    found = []
    for extreme in (times.min(axis=1), times.max(axis=1)):
        reaches = times.eq(extreme, axis=0)[extreme.notna()]
        always = reaches.columns[reaches.all()]
        if len(always) == 1 and len(reaches) > 1 and (reaches.sum(axis=1) > 1).all():
            found.append(int(always[0]))
    return found


def wide_columns(
    table: InputTable, layout: Layout, unit: str | None
) -> tuple[list[int], list[int]]:
    """Return a column for each kernel of a wide table, and the columns that are statistics."""
    columns = _rival_columns(table, layout, unit)
    kept = _without_statistics(table, columns, _unit_rank(table, layout, unit))
    derived = _best_of_the_others(first_times(table, kept)) if kept else []
    kept = [i for i in kept if i not in derived]
    return kept, sorted(set(columns) - set(kept))


def units_of(names: Sequence[str], unit: str | None) -> list[str]:
    """Return each column's unit. The names count only if all state one, as `s` may be chance."""
    stated = [x for x in map(stated_unit, names) if x]
    if len(stated) == len(names) and (unit is None or unit in stated):
        return stated
    listed = first_few(map(quote, names))
    if unit is None and len(names) == 1:
        raise InputError(f"the column {listed} has no unit; {ask_for_unit()}")
    if unit is None:
        raise InputError(
            f"the columns {listed} seem to be kernels, but have no unit; {ask_for_unit()}. If only "
            f"one of them is the time, also name it with {option('time_column')}"
        )
    if len(stated) == len(names):
        raise InputError(f"{option('unit')} {unit} does not fit the column {quote(names[0])}")
    return [unit] * len(names)


def has_fractions(table: InputTable, column: int) -> bool:
    """Return whether a column holds numbers that are not whole."""
    cells = table.head(FIRST_ROWS).parsed(column).values
    numbers = filter(table.number_format.is_number, cells)
    return any(re.search(r"[.,]\d*[1-9]", cell) for cell in numbers)


def _unnamed_times(table: InputTable, layout: Layout, unit: str | None) -> list[int]:
    """Return the columns that may be the time of a long table, though no name says so."""
    columns = numeric_columns(table, layout)
    if not layout.dims and (layout.of(Role.COUNT) or not columns):
        raise OnlyCalls
    if not (fractional := [i for i in columns if has_fractions(table, i)]) or not unit:
        likely = first_few(quote(table.header[i]) for i in fractional or columns)
        hint = f" (it may be {likely})" if likely else ""
        raise InputError(
            "no column holds a time or a rate by its name, as time_us and gflops do; name it with "
            f"{option('time_column')}{hint}, and {ask_for_unit()}"
        )
    return fractional


def long_column(table: InputTable, layout: Layout, unit: str | None) -> tuple[int, list[int]]:
    """Return the measurement of a long table, and the columns that are statistics of it."""
    header, rank = table.header, _unit_rank(table, layout, unit)
    named = layout.of(Role.MEASUREMENT)
    if len(named) > 1:
        named = [i for i in named if _has_numbers(table, i)] or named
    found = named or _unnamed_times(table, layout, unit)
    columns = _without_statistics(table, found, rank)
    statistics = sorted(set(found) - set(columns))
    preferences: list[Callable[[int], object]] = [
        lambda i: is_side_measurement(header[i]),
        lambda i: rank(i) == (1 if unit else 2),  # Its unit is unknown, or is not the stated one.
        lambda i: not is_main_measurement(header[i]),
        rank,
    ]
    ranks = {i: [preference(i) for preference in preferences] for i in columns}
    columns = [i for i in columns if ranks[i] == min(ranks.values())]
    names = [header[i] for i in columns]
    if unit and named and rank(columns[0]):
        raise InputError(f"{option('unit')} {unit} does not fit the column {quote(names[0])}")
    if not (unit or stated_unit(names[0])):
        raise InputError(f"the column {first_few(map(quote, names))} has no unit; {ask_for_unit()}")
    if len(columns) > 1:
        readings = {
            f"If {quote(x)} is the time": {"time_column": [x]} for x in names[:MOST_READINGS]
        }
        readings["If each is the time of another kernel"] = {"time_column": names}
        cause = f"the columns {first_few(map(quote, names))} could each be the measurement"
        raise readings_error(cause, readings)
    return columns[0], statistics
