"""Lists and tables of problems, without timings, as a workload and `select` read them.

A CSV is read row by row here, since importing pyarrow would take longer than `select` does.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path

import numpy as np

from mlp_select.data.formats import bench_log
from mlp_select.data.formats.columns import (
    Role,
    column,
    layout_of,
    named_column,
    needed_fields,
    role_of,
    stated_problem,
    states_type,
    tool_of,
)
from mlp_select.data.formats.csv_text import NumberFormat, TextTable, find_header, text_tables
from mlp_select.data.formats.reader import Probe
from mlp_select.data.notes import ReadLog
from mlp_select.data.sources import PARQUET_ENDINGS, Frame, Names, ReadOptions, source_name
from mlp_select.errors import InputError, quote, within
from mlp_select.files.text import ending, key, read_lines
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import Size
from mlp_select.problems.space import Space
from mlp_select.rocm.call import COUNT_KEYS, Call, call_size

SIZE_FORMS = "M,N,K or M,N,batch,K"

_EXACT = re.compile(r"-\s*Exact:\s*\[(.*)\]", re.IGNORECASE)
_STARTS_AS_SIZE = re.compile(
    r'[\s"(\[,;]*[-+]?[\d.]+[\s",;x\u00d7*|]+-?\d|[mnk] *[=:]', re.IGNORECASE
)
_QUOTED_THOUSANDS = re.compile(
    r'"([1-9]\d{0,2}(?:,\d{3})+)"(?=\s*[,;\t])|(?<=[,;\t]) *"([1-9]\d{0,2}(?:,\d{3})+)"'
)
_BATCH_NAMES = ("b", "batch", "batch_count")
_ORDERS = {3: ("m", "n", "k"), 4: ("m", "n", "batch", "k")}


def _by_name(pairs: Sequence[tuple[str, str]]) -> Size:
    names = dict.fromkeys(_BATCH_NAMES, "batch_count")
    if unknown := {name for name, _ in pairs} - {*"mnk", *names}:
        raise InputError(f"a size has m, n, k and batch, found {quote(min(unknown))}")
    return call_size({names.get(name, name): value for name, value in pairs})


def parse_size(text: str, order: Sequence[str] = ()) -> Size:
    """Parse `MxNxK`, `MxNxBATCHxK` in Tensile's order, or names as in `m=64,n=64,k=128`.

    `order` names the numbers, where a heading has given another order.
    """
    text = _QUOTED_THOUSANDS.sub(lambda found: (found[1] or found[2]).replace(",", ""), text)
    if named := re.findall(r"(?<![a-z])([a-z_]+) *[=:] *([^\s,;]+)", text.lower()):
        return _by_name(named)
    fields = re.split(r"\s*[,;xX\u00d7*|]\s*|\s+", text.replace('"', "").strip("()[] \t\n,;|"))
    if re.search(r"\d,\d{3}\b", text) and re.search(r"\d\s*[\sxX;]\s*\d", text):
        raise InputError(f"{quote(text.strip())} seems to have thousands separators; remove them")
    if order and len(fields) != len(order):
        raise InputError(f"expected {' '.join(order)}, found {quote(text.strip())}")
    if not order and len(fields) not in _ORDERS:
        raise InputError(f"a size is {SIZE_FORMS}, found {quote(text.strip())}")
    return _by_name(list(zip(order or _ORDERS[len(fields)], fields, strict=True)))


def _heading(line: str) -> list[str]:
    words = re.findall(r"[a-wyz_0-9]+", line[:200].lower())  # An x separates words, as in MxNxK.
    return words if {*"mnk"} <= set(words) <= {*"mnk", *_BATCH_NAMES} else []


def _entry(line: str) -> tuple[str, bool]:
    """Return the line without its comment, and whether it is Tensile's `- Exact: [...]`."""
    text = line.partition("#")[0].strip()
    exact = _EXACT.match(text)
    return (",".join(exact[1].split(",")[:4]), True) if exact else (text, False)


def starts_as_size(line: str) -> bool:
    return bool(_STARTS_AS_SIZE.match(_entry(line)[0]))


def _margin(text: str) -> int:
    """Count the empty cells that start a row. Every row of a sheet with a margin has as many."""
    return len(re.findall("[,;]", text[: len(text) - len(text.lstrip(',; "'))]))


def listed_calls(path: Path) -> Iterator[Call]:
    """Yield a call for each line that holds a size, below any title."""
    order: list[str] = []
    margin = None
    for number, line in enumerate(read_lines(path), start=1):
        if heading := _heading(line):
            order = heading
            continue
        text, is_exact = _entry(line)
        if not text.strip(',;|\t" ') or (margin is None and not starts_as_size(line)):
            continue
        margin = _margin(text) if margin is None else margin
        with within(f"line {number}"):
            if _margin(text) != margin:
                raise InputError("a row starts with an empty cell, so a dimension is missing")
            yield Call(Problem(), parse_size(text, () if is_exact else order), line=number)


def _frame_rows(source: Path | Frame, log: ReadLog) -> Iterator[TextTable]:
    from mlp_select.data.formats.arrow_table import frame_tables

    return (TextTable(table.header, table.rows()) for table in frame_tables(source, log))


def _calls(table: TextTable, log: ReadLog) -> Iterator[Call]:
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
        tables = text_tables(csv_file, needed_fields, log)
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
        tables = text_tables(csv_file, partial(needed_fields, dims=dims), log)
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
