"""The rows of a table as calls or as problems, which is how a workload and `select` read one.

A CSV is read row by row here, since importing pyarrow would take longer than `select` does.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, groupby
from pathlib import Path

import numpy as np

from mlp_select.data.discovery import PARQUET_ENDINGS, Frame, source_name
from mlp_select.data.notes import ReadLog
from mlp_select.data.options import Names, ReadOptions
from mlp_select.data.readers import bench_log
from mlp_select.data.readers.csv_text import CsvFile, NumberFormat, find_header
from mlp_select.data.readers.probe import Probe
from mlp_select.data.readers.tables.header import Role, column, role_of
from mlp_select.data.readers.tables.layout import layout_of, named_column
from mlp_select.data.readers.tables.problems import stated_problem, states_type
from mlp_select.data.readers.tables.rows import whole_rows
from mlp_select.data.readers.tables.tools import tool_of
from mlp_select.errors import InputError, quote, within
from mlp_select.files.text import Row, ending, key
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.space import Space
from mlp_select.rocm.call import COUNT_KEYS, Call


@dataclass(frozen=True)
class _Rows:
    """The rows under one header."""

    header: list[str]
    rows: Iterable[Row]
    place_of_header: str = "the header"
    numbers: NumberFormat = NumberFormat()  # noqa: RUF009 (it is frozen)


def _csv_rows(csv_file: CsvFile, dims: Sequence[str], log: ReadLog) -> Iterator[_Rows]:
    for header, pairs in groupby(whole_rows(csv_file, dims, log), lambda pair: pair[0]):
        yield _Rows(header.cells, (x for _, x in pairs), f"line {header.line}", csv_file.numbers)


def _frame_rows(source: Path | Frame, log: ReadLog) -> Iterator[_Rows]:
    from mlp_select.data.readers.tables.loading import frame_tables

    return (_Rows(table.header, table.rows()) for table in frame_tables(source, log))


def _calls(table: _Rows, log: ReadLog) -> Iterator[Call]:
    """Yield a call for each row. Columns of kernels or of timings are ignored."""
    with within(table.place_of_header):
        tool = tool_of(table.header)
        kept, inputs = tool.kept(table.header), tool.read_by_rewrite(table.header)
        places, names = list(kept), list(kept.values())
        first = next(rows := iter(table.rows))
        layout = layout_of(
            names, ReadOptions(), lambda i: states_type(names[i], first.cells[places[i]].strip())
        )
        counts = column(list(map(key, names)), COUNT_KEYS)
    stating = [places[i] for i in layout.of(Role.PROBLEM)]

    def reader(i: int | None, parse: Callable[[str], int]) -> Callable[[list[str]], int]:
        """Return a function that gives a row's number in column `i`, or 1 without that column."""
        if i is None:
            return lambda cells: 1

        @cache
        def number(cell: str) -> int:
            try:
                return parse(cell.strip())
            except InputError as error:
                raise InputError(f"{error} (column {quote(table.header[places[i]])})") from None

        return lambda cells: number(cells[places[i]])

    @cache
    def problem(*cells: str) -> Problem:
        text = dict(zip((*stating, *inputs), map(str.strip, cells), strict=True))
        made = tool.rewrite({name: text[i] for i, name in inputs.items()})
        stated = [x for x in made.items() if role_of(x[0]) is Role.PROBLEM]
        return stated_problem([(kept[i], text[i]) for i in stating] + stated)

    whole, or_one = table.numbers.whole, table.numbers.whole_or_one
    m, n, batch, k, count = map(
        reader, (*layout.size, counts), (whole, whole, or_one, whole, or_one)
    )
    for line, cells, _ in chain([first], rows):
        log.add("swapped", count=tool.is_swapped)
        try:
            own = problem(*[cells[i] for i in (*stating, *inputs)])
            call = Call(own, (m(cells), n(cells), batch(cells), k(cells)), count(cells), line=line)
        except InputError as error:
            raise InputError(f"{log.line_word} {line}: {error}") from None
        yield call


def table_calls(source: Path | Frame, log: ReadLog) -> Iterator[Call] | None:
    """Return a call for each row, or None if the file has no header with GEMM sizes."""
    if not isinstance(source, Path) or ending(source) in PARQUET_ENDINGS:
        tables = _frame_rows(source, log)
    elif (csv_file := Probe(source).table) is None:
        return None
    elif bench_log.is_bench_output(csv_file):
        return iter(bench_log.bench_calls(source, log))
    else:
        tables = _csv_rows(csv_file, (), log)
    return chain.from_iterable(_calls(table, log) for table in tables)


def _named_rows(
    source: Path | Frame, dims: Sequence[str], log: ReadLog
) -> Iterator[tuple[int, NumberFormat, list[str], str]]:
    """Yield each row's line, its number format, its cells under `dims`, and its call count."""
    keys = set(map(key, dims))
    if not isinstance(source, Path) or ending(source) in PARQUET_ENDINGS:
        tables = _frame_rows(source, log)
    else:  # A header with only some of the dimensions gets an error that names a missing one.
        csv_file = Probe(source, ReadOptions(dims=dims)).table
        csv_file = csv_file or find_header(source, lambda found: not keys.isdisjoint(found))
        if csv_file is None:
            raise InputError(f"expected a header with the dimensions {', '.join(dims)}")
        tables = _csv_rows(csv_file, dims, log)
    for table in tables:
        with within(table.place_of_header):
            try:
                columns = [named_column(table.header, name) for name in dims]
            except InputError as error:
                raise InputError(f"{error}; the dimensions are {', '.join(dims)}") from None
            counts = column(list(map(key, table.header)), [x for x in COUNT_KEYS if x not in keys])
        for line, cells, _ in table.rows:
            count = "" if counts is None else cells[counts]
            yield line, table.numbers, [cells[i].strip() for i in columns], count
    if "cut_row" in log.first:  # Dropping it would shift every later pick by a row.
        raise InputError(f"line {log.first['cut_row'][0]}: the row lacks a dimension")


def read_named_calls(
    source: Path | Frame, dims: Names | Space
) -> tuple[Space, np.ndarray, np.ndarray]:
    """Return the space of a table of problems, its encoded rows in order, and their call counts.

    If `dims` has only names, the categories are found as they are in a table of timings.
    """
    log, names = ReadLog(), ReadOptions(dims=dims).dimensions
    with within(source_name(source)):
        if not (rows := list(_named_rows(source, names, log))):
            raise InputError("the table has no rows")
        space, numbers = dims, rows[0][1]
        if not isinstance(space, Space):
            columns = zip(*(cells for _, _, cells, _ in rows), strict=True)
            space = Space(tuple(map(numbers.dimension, names, map(set, columns))))
        encode, encoded, calls = cache(numbers.encoded), [], []
        for line, _, cells, count in rows:
            with within(f"{log.line_word} {line}"):
                encoded.append(list(map(encode, space.dimensions, cells)))
                calls.append(1 if space is dims else numbers.whole_or_one(count))
                if calls[-1] < 0:
                    raise InputError(f"a call count cannot be negative, found {quote(count)}")
    return space, np.array(encoded, np.int64), np.array(calls, np.float64)


def read_problems(path: Path, space: Space) -> np.ndarray:
    """Return a table's rows in their order, encoded for a space with named dimensions."""
    return read_named_calls(path, space)[1]
