"""Reading the measurements in an `InputTable` of any tool, whether it is long or wide.

A long table has a row for each problem and kernel, which also says whether the kernel ran well. A
wide one has a row for each problem, and a column for each kernel's time.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from mlp_select.data.benchmarks import CANNOT_RUN, SKIPPED, Kind, Roles, check_extent
from mlp_select.data.formats.arrow_table import InputTable
from mlp_select.data.formats.columns import (
    FAIL_KEYS,
    KERNEL_ROLES,
    NAME_KEYS,
    Layout,
    Role,
    Tool,
    role_of,
    stated_problem,
    tool_of,
)
from mlp_select.data.formats.csv_text import NumberFormat, is_blank
from mlp_select.data.formats.reader import (
    UnusableBenchmarks,
    kernel_name,
    looks_cut,
    numbered_kernels,
    refused_as,
    usable,
)
from mlp_select.data.formats.roles import Reading, reading_of, role_words, tensile_reading
from mlp_select.data.formats.times import naming_columns
from mlp_select.data.formats.units import (
    as_speed,
    in_unit,
    is_main_measurement,
    is_rate,
    stated_unit,
    unit_named,
    words_of,
)
from mlp_select.data.long_table import UNNAMED, Coded, Entries, LongTable
from mlp_select.data.notes import ReadLog
from mlp_select.data.sources import ReadOptions, names_in
from mlp_select.errors import InputError, first_few, quote, within
from mlp_select.files.text import key, plain_spaces
from mlp_select.problems import epilogue
from mlp_select.problems.epilogue import OFF, ON
from mlp_select.problems.kernel import Kernel, Setting, index_name, launched, typed
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.space import GEMM, Space
from mlp_select.rocm.bench_output import LAUNCH_ARGUMENTS, MOST_ERROR
from mlp_select.rocm.types import name_prefix, problem_of_prefix


class Sizes(NamedTuple):
    """The problems of a table's rows."""

    coded: Coded
    space: Space
    is_usable: np.ndarray  # It is false for each row whose size is dropped.
    columns: tuple[str, ...]  # These are the names of the dimensions in the table.


def sizes_of(table: InputTable, layout: Layout, log: ReadLog) -> Sizes:
    """Parse the dimensions. Each distinct cell is parsed once, so the time is linear in rows."""
    codes, rows = table.distinct([i for i in layout.size if i is not None])
    numbers, space = table.number_format, GEMM
    parsers: list[Callable[[str], int]]
    if layout.dims:
        space = Space(
            tuple(numbers.dimension(x, rows.parsed(i).values) for i, x in enumerate(layout.dims))
        )
        mixed = [x.name for x in space.dimensions if any(map(numbers.is_number, x.categories))]
        log.add("mixed_dimension", count=len(mixed), detail=first_few(map(quote, mixed)))
        parsers = [partial(numbers.encoded, dimension) for dimension in space.dimensions]
    else:
        batch = [] if None in layout.size else [numbers.whole_or_one]
        parsers = [numbers.whole, numbers.whole, *batch, numbers.whole]
    # These are Python's integers, since a GEMM's dimension may be past 2^63.
    parsed = (rows.parsed(i, parse) for i, parse in enumerate(parsers))
    columns = [np.array(values, object)[own].tolist() for own, values in parsed]
    if None in layout.size:
        columns.insert(layout.size.index(None), [1] * len(rows))
    sizes = list(zip(*columns, strict=True))
    is_usable = np.ones(len(table), bool)
    trial = ReadLog()  # Counting rows takes a pass over them, which good sizes are spared.
    if space.is_gemm and (dropped := [i for i, x in enumerate(sizes) if not trial.admits(x)]):
        counts = np.bincount(codes)
        is_usable = ~np.isin(codes, dropped)
        for i in dropped:
            log.admits(sizes[i], int(rows.lines[i]), counts[i])
            sizes[i] = (1, 1, 1, 1)
    codes, sizes = Coded(codes, sizes).merged()  # 64 and 64.0 are one size.
    return Sizes(Coded(codes, np.array(sizes, np.int64)), space, is_usable, tuple(rows.header))


def _setting(cell: str, numbers: NumberFormat) -> Setting:
    """Type a cell. Where a comma does not separate fields, 0,5 is a half."""
    is_decimal = numbers.separator != "," and re.fullmatch(r"-?\d+,\d+", cell)
    return typed(cell.replace(",", ".") if is_decimal else plain_spaces(cell))


def table_kernel(name: str, settings: Mapping[str, Setting], index: int | None) -> Kernel:
    """Return a row's kernel. One with no name is called by its index, or else by its settings."""
    launch: list[str] = []
    rest = dict(settings)
    if index is not None:  # As in a bench log, 0 leaves a launch setting to the solution.
        for column, value in settings.items():
            if key(column) == "launch":
                launch.append(str(rest.pop(column)))
            elif argument := LAUNCH_ARGUMENTS.get(key(column)):
                launch += [f"{argument}={value}"] if value != 0 else []
                del rest[column]
        name = name or index_name(index)
    text = ",".join(launch)
    name = launched(name.removesuffix(f"#{text}"), text)
    return Kernel(name, index=index, launch=text, settings=rest)


def row_kernels(table: InputTable, layout: Layout, log: ReadLog) -> Coded:
    """Return the kernel of each row.

    A second column of names, such as an id, becomes a setting only where it tells kernels apart.
    """
    header, numbers = table.header, table.number_format
    names = sorted(layout.of(Role.NAME), key=lambda i: NAME_KEYS.index(key(header[i])))
    indices, settings = layout.of(Role.INDEX), layout.of(Role.SETTING)

    def describe(cells: dict[int, str]) -> tuple[Kernel, dict[str, Setting]]:
        given = {i: _setting(cell, numbers) for i, cell in cells.items() if not is_blank(cell)}
        named = [i for i in names if i in given]
        index = next((numbers.whole(cells[i]) for i in indices if i in given), -1)
        own = {header[i]: given[i] for i in settings if i in given}
        name = re.sub(r"^(-?\d+)[.,]0+$", r"\1", cells[named[0]]) if named else ""
        if not (name or own or index >= 0):  # Then a word such as "none" is the name.
            name = next((cells[i] for i in names if cells[i]), "")
            own = {} if name else {header[i]: cells[i] for i in settings if cells[i]}
        kernel = table_kernel(kernel_name(name, log), own, index if index >= 0 else None)
        return kernel, {header[i]: given[i] for i in named[1:]}

    codes, described = table.described([*names, *indices, *settings], describe)
    further_names = defaultdict(set)
    for kernel, further in described:
        further_names[kernel].add(tuple(further.items()))
    kernels = [
        replace(kernel, settings={**kernel.settings, **further})
        if (len(further_names[kernel]) > 1 or layout.dims) and kernel.name != UNNAMED
        else kernel
        for kernel, further in described
    ]
    return Coded(codes, kernels).merged()


_GOOD, _BAD, _SKIP, _UNKNOWN = range(4)
_GOOD_WORDS = re.compile(
    "ok|pass(ed)?|success(ful)?|correct|valid|verified|done|completed?|converged|good|noerror"
    "|nocheck|notverified|unverified|unchecked"
)
_BAD_WORDS = re.compile(
    "fail|error|incorrect|wrong|crash|timed?out|cannot|unsupported|notsupported|invalid|mismatch"
    "|^oom|outof|didnotsatisfy|^bad|^nan$"
    "|^(not?|un)(ok|pass(ed)?|success(ful)?|correct|valid|good)$"
)
_FAULT = "(error|fail(ure|ed)?|crash|timeout|mismatch)(e?s)?"
# These phrases name a fault only to deny it, as in "no errors", "0 failed" and "error-free".
_DENIALS = re.compile(
    rf"(?<![a-z\d.])(not?|0|zero|without)[\s_-]*{_FAULT}(\s+(or|and)\s+{_FAULT})*"
    rf"|{_FAULT}([\s_-]*(free|less|safe)|\s*[:=]\s*(0|none|no|false)(?![\w.]))"
)


def _verdict(column: str, cell: str) -> int:
    """Read one cell. A number under `status` tells nothing, since 0 may be success or false."""
    word = key(cell)
    if is_blank(cell) or _GOOD_WORDS.fullmatch(word):
        return _GOOD
    rest, denials = _DENIALS.subn(" ", cell.lower())
    if _BAD_WORDS.search(key(rest)):
        return _BAD
    if word.startswith("skip") or word == "notrun":
        return _SKIP
    if denials:
        return _GOOD
    if cell.lower() in ON | OFF and not (column == "status" and word.isdigit()):
        return _GOOD if (cell.lower() in ON) != (column in FAIL_KEYS) else _BAD
    is_message = column in FAIL_KEYS and cell[0].isalpha()
    return _BAD if is_message else _UNKNOWN


def apply_verdicts(table: InputTable, layout: Layout, speed: np.ndarray, log: ReadLog) -> list[int]:
    """Overwrite the speeds of such rows, and return the columns that were not fully understood."""
    failed, unclear = np.zeros(len(table), bool), []
    for i in layout.of(Role.VERDICT):
        codes, verdicts = table.parsed(i, partial(_verdict, key(table.header[i])))
        failed |= (np.array(verdicts) == _BAD)[codes]
        speed[(np.array(verdicts) == _SKIP)[codes] & ~(speed > 0)] = SKIPPED
        if _UNKNOWN in verdicts:
            unclear.append(i)
    for i in layout.of(Role.ERROR):
        error, blank = table.numbers(i)
        failed |= ~(np.abs(error) <= MOST_ERROR) & ~blank
    wrong = failed & (speed > 0)
    log.add("wrong_result", table.line(wrong), np.count_nonzero(wrong))
    speed[failed] = CANNOT_RUN
    return unclear


_LISTED_COLUMNS = 12  # A note lists no more columns than this.
_CHUNK = 1 << 18  # Speeds are computed for this many rows at once, to bound the memory.
_FIRST_ROWS = 1000  # These nearly always show that a column varies, which spares reading it all.


def unknown_columns(table: InputTable, layout: Layout, unused: Sequence[int], log: ReadLog) -> Any:
    """Note the `unused` columns that vary. Return those that have no role, or None."""
    parts = (table.head(_FIRST_ROWS), table)
    varying = [i for i in sorted(unused) if any(len(set(x.parsed(i).values)) > 1 for x in parts)]
    names = first_few((quote(table.header[i]) for i in varying), _LISTED_COLUMNS)
    log.add("unused_column", count=len(varying), detail=names)
    unknown = [i for i in layout.of(Role.UNKNOWN) if i in unused]
    return table.data.select(unknown) if unknown else None


def speeds(values: np.ndarray, unit: str, sizes: Sizes) -> np.ndarray:
    """Convert a column of times or rates."""
    work, speed = sizes.space.work(sizes.coded.values), np.empty(len(values), np.float32)
    for start in range(0, len(speed), _CHUNK):
        rows = slice(start, start + _CHUNK)
        speed[rows] = as_speed(values[rows], unit, work[sizes.coded.codes[rows]])
    return speed


def usable_speeds(
    table: InputTable, speed: np.ndarray, kept: np.ndarray, log: ReadLog
) -> np.ndarray:
    """Set the speeds that are no measurement to NaN, with a note."""
    odd = kept & ~((speed >= 0) & (speed < np.inf) | (speed == -1))
    speed[odd] = usable(speed[odd], log, table.line(odd))
    return speed


def is_last_cut(
    table: InputTable, column: int, last: float, peers: np.ndarray, log: ReadLog
) -> bool:
    """Return whether `last`, the number in `column` of a row with no line end, has lost digits."""
    later = table.data[-1:].columns[column + 1 :]
    ends_the_row = not any(str(x[0].as_py() or "").strip() for x in later)
    # A number that still has decimals has all the digits that matter.
    is_cut = ends_the_row and looks_cut(last, peers) and float(last).is_integer()
    log.add("cut_number" if is_cut else "no_line_end", int(table.lines[-1]))
    return is_cut


def row_problems(table: InputTable, layout: Layout, unit: str) -> Coded:
    """Return the problem type of each row."""

    def describe(cells: dict[int, str]) -> tuple[Problem, bool]:
        problem = stated_problem([(table.header[i], text) for i, text in cells.items()])
        return replace(problem, unit=unit), "fnuz" in " ".join(cells.values()).lower()

    codes, described = table.described(layout.of(Role.PROBLEM), describe)
    found, problems = set(described), []
    for problem, is_fnuz in described:
        if (problem, not is_fnuz) in found:  # The two encodings of an 8-bit float share a label.
            words = [*problem.epilogue.split("+"), f"encoding={'fnuz' if is_fnuz else 'ocp'}"]
            problem = replace(problem, epilogue=epilogue.label(words))
        problems.append(problem)
    if any(problem.epilogue for problem in problems):  # Then a row that states none has none.
        problems = [replace(x, epilogue=x.epilogue or epilogue.PLAIN) for x in problems]
    return Coded(codes, problems)


def with_named_problems(long: Entries) -> Entries:
    """Add what Tensile's kernel names say about the problem. Other kernels go with most of them."""
    prefixes = [name_prefix(kernel.name) for kernel in long.kernels.values]
    distinct = [prefix for prefix, _ in Counter(filter(None, prefixes)).most_common()]
    if not distinct or all(x.epilogue and x.types for x in long.problems.values):
        return long
    by_kernel = np.array([distinct.index(x) if x else 0 for x in prefixes], np.int32)
    codes = long.problems.codes * len(distinct) + by_kernel[long.kernels.codes]
    problems = [own | problem_of_prefix(x) for own in long.problems.values for x in distinct]
    return long._replace(problems=Coded(codes, problems).take(np.arange(len(codes))))


def read_long(
    table: InputTable, layout: Layout, sizes: Sizes, column: int, unit: str, log: ReadLog
) -> tuple[Entries, np.ndarray]:
    """Return an entry for each row, and which rows say something. `column` is the measurement."""
    values, blank = table.numbers(column)
    speed, codes = speeds(values, unit, sizes), sizes.coded.codes
    unclear = apply_verdicts(table, layout, speed, log)
    kept = sizes.is_usable & ~(blank & np.isnan(speed))
    if not table.is_ended:
        peers = values[:-1][codes[:-1] == codes[-1]]
        kept[-1] &= not is_last_cut(table, column, values[-1], peers, log)
    del values
    speed = usable_speeds(table, speed, kept, log)
    unused = [*layout.of(Role.UNKNOWN, Role.POOLED, Role.COUNT), *unclear]
    unknown = unknown_columns(table, layout, unused, log)
    is_per_cu = words_of(table.header[column])[-2:] == ["per", "cu"]
    problems = row_problems(table, layout, "per-CU" if is_per_cu else "per-device")
    kernels = row_kernels(table, layout, log)
    is_unnamed = np.array([kernel.name == UNNAMED for kernel in kernels.values])
    if is_unnamed.any() and (unnamed := is_unnamed[kernels.codes] & kept).any():
        raise table.fault(int(unnamed.argmax()), "the kernel has no name")
    return Entries(problems, sizes.coded, kernels, speed, unknown), kept


def long_tables(
    entries: Entries, sizes: Sizes, unit: str, kind: Kind = "timings"
) -> list[LongTable]:
    """Return a table for each problem type among the entries."""
    return with_named_problems(entries).by_problem(
        kind=kind, space=sizes.space, size_columns=sizes.columns, is_rate=is_rate(unit)
    )


def _with_row_settings(table: InputTable, layout: Layout, kernels: Coded) -> Coded:
    """Add what each row says about its kernels to the kernel of each cell."""

    def settings(cells: dict[int, str]) -> dict[str, Setting]:
        given = {table.header[i]: cell for i, cell in cells.items() if not is_blank(cell)}
        return {name: _setting(cell, table.number_format) for name, cell in given.items()}

    rows, described = table.described(layout.of(*KERNEL_ROLES), settings)
    pairs = kernels.codes.astype(np.int64) * len(described) + np.resize(rows, len(kernels.codes))
    codes, distinct = pd.factorize(pairs)
    parts = (divmod(pair, len(described)) for pair in distinct.tolist())
    values = [replace(kernels.values[i], settings=described[row]) for i, row in parts]
    return Coded(codes, values).merged()


def _cell_kernels(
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
    table: InputTable, layout: Layout, units: Sequence[str], log: ReadLog
) -> list[LongTable]:
    """Return an entry for each cell that holds a time, row after row."""
    columns = layout.of(Role.MEASUREMENT)
    check_extent(len(table), len(columns))
    sizes = sizes_of(table, layout, log)
    speed, last = np.empty((len(table), len(columns)), np.float32), np.empty(len(columns))
    for place, (i, unit) in enumerate(zip(columns, units, strict=True)):
        values, blank = table.numbers(i)
        own = speeds(values, unit, sizes)
        speed[:, place] = usable_speeds(table, own, sizes.is_usable & ~blank, log)
        last[place] = values[-1]
    if not table.is_ended and is_last_cut(table, columns[-1], last[-1], last[:-1], log):
        speed[-1, -1] = np.nan
    named_by = naming_columns(table.header, columns)
    kernels = _cell_kernels(table, columns, named_by, log)
    if layout.of(*KERNEL_ROLES):
        kernels = _with_row_settings(table, layout, kernels)
    others = layout.of(Role.UNKNOWN, Role.POOLED, Role.COUNT, Role.VERDICT, Role.ERROR)
    unknown = unknown_columns(
        table, layout, list(set(others) - {*columns, *named_by.values()}), log
    )
    rows, places = np.nonzero(~np.isnan(speed) & sizes.is_usable[:, None])
    entries = Entries(
        row_problems(table, layout, "per-device").take(rows),
        sizes.coded.take(rows),
        kernels.take(places * len(table) + rows),
        speed[rows, places],
        None if unknown is None else unknown.take(rows),
    )
    return long_tables(entries, sizes, units[0])


# A tuner's result file has one row for at least this share of its sizes. It may tune a few twice.
_SHARE_WITH_ONE_ROW = 0.9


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
        table = table.with_numbers(i, np.where(np.isposinf(values), -1.0, values), blank)
    return table


def _transposed(kernel: Kernel) -> Kernel:
    """Exchange the tile of one of aiter's own kernels, which is named by aiter's M and N."""
    shape = kernel.shape._replace(tile_m=kernel.shape.tile_n, tile_n=kernel.shape.tile_m)
    return replace(kernel, shape=shape) if kernel.index is None else kernel


def _are_winners(entries: Entries) -> bool:
    """Return whether there are several kernels but one row for each size, as a tuner leaves."""
    problems, sizes = entries.problems.merged(), entries.sizes
    most_sizes = len(problems.values) * len(sizes.values)
    if len(entries.kernels.values) < 2 or len(entries.speed) > 2 * most_sizes:
        return False
    pairs = problems.codes.astype(np.int64) * len(sizes.values) + sizes.codes
    return bool((np.unique(pairs, return_counts=True)[1] == 1).mean() >= _SHARE_WITH_ONE_ROW)


@contextmanager
def _about_header(table: InputTable) -> Iterator[None]:
    """Make an error in the block mean that the table, by its header, is not one for us."""
    with refused_as(UnusableBenchmarks):
        try:
            yield
        except InputError as error:
            if str(error).startswith(f"{table.line_word} "):  # It names a place of its own.
                raise
            with within(table.place_of_header):
                raise


def _is_winners(table: InputTable, options: ReadOptions) -> bool:
    """Return whether a table has only a `winner` for each problem, as `to_frame` writes them."""
    roles = {role_of(name) for name in table.header if name not in options.dimensions}
    return "winner" in map(key, table.header) and not roles & {Role.MEASUREMENT, Role.NAME}


def _unit_column(table: InputTable, options: ReadOptions) -> int | None:
    """Return the column that gives each row's unit, if no column's name gives one."""
    stated = set(map(key, (*options.dimensions, *names_in(options.kernel_columns))))
    header = table.header
    if any(is_main_measurement(name) and stated_unit(name) for name in header):
        return None
    named = (
        i for i, x in enumerate(header) if re.search("units?$", key(x)) and key(x) not in stated
    )
    return next((i for i in named if any(map(unit_named, table.parsed(i).values))), None)


def _with_row_units(table: InputTable, column: int, log: ReadLog) -> tuple[InputTable, Coded]:
    """Take the column of units out of a table, and the rows of such as megabytes with it."""
    codes, cells = table.parsed(column)
    units = list(map(unit_named, cells))
    if len({is_rate(unit) for unit in units if unit}) > 1:
        raise InputError(f"the column {quote(table.header[column])} has both times and rates")
    others = [cell for cell, unit in zip(cells, units, strict=True) if not (unit or is_blank(cell))]
    kept = ~np.isin(cells, others)[codes]
    log.add("other_unit", table.line(~kept), np.count_nonzero(~kept), first_few(map(quote, others)))
    table = replace(table, data=table.data.remove_column(column)).where(kept)
    usual = next(filter(None, units))
    return table, Coded(codes, [unit or usual for unit in units]).take(
        np.flatnonzero(kept)
    ).merged()


def _in_one_unit(table: InputTable, columns: Sequence[int], units: Coded) -> InputTable:
    """Convert the times of rows that have several units to the first of those."""
    for i in columns if len(units.values) > 1 else ():
        values, blank = table.numbers(i)
        converted = [in_unit(values, own, units.values[0]) for own in units.values]
        table = table.with_numbers(i, np.choose(units.codes, converted), blank)
    return table


def _tool_for(table: InputTable, options: ReadOptions) -> tuple[Tool, ReadOptions]:
    """Return the tool that wrote a table, and the options in the names of its translation."""
    tool = tool_of(table.header)
    if options.dimensions and (tool.is_swapped or tool.name == "Tensile"):
        tool = Tool()  # The dimensions are the columns as the user sees them.
    times = options.time_columns(table.header)
    stated = set(map(key, (*times, *options.dimensions, *names_in(options.kernel_columns))))
    tool = tool._replace(dropped=set(tool.dropped) - stated)
    # A tool's own time has a known unit, so a stated one is for the other files of a folder.
    unit = options.unit if times or not tool.name else None
    return tool, replace(
        options, unit=unit, time_column=[tool.renamed.get(key(x), x) for x in times]
    )


def _read_long(
    table: InputTable, reading: Reading, tool: Tool, kind: Kind, log: ReadLog
) -> list[LongTable]:
    layout, (unit,), _ = reading
    sizes = sizes_of(table, layout, log)
    entries, kept = read_long(table, layout, sizes, layout.of(Role.MEASUREMENT)[0], unit, log)
    if tool.is_swapped:
        kernels = list(map(_transposed, entries.kernels.values))
        entries = entries._replace(kernels=entries.kernels._replace(values=kernels))
    measured = entries if kept.all() else entries.take(np.flatnonzero(kept))
    tables = long_tables(measured, sizes, unit, kind)
    if kind == "timings" and _are_winners(entries):
        return [replace(x, kind="winners", timed=True) for x in tables]
    return tables


def _roles(
    written: Sequence[str], table: InputTable, tool: Tool, reading: Reading, options: ReadOptions
) -> Roles:
    """Return the role of each column, under the name that it has in the file."""
    header = table.header
    words = dict(zip(header, role_words(header, reading, options), strict=True))
    words |= {old: words.get(new, "unused") for new, old in table.written_as.items()}
    for name in (name for name in written if key(name) in tool.rewritten):
        words[name] = "kernel" if key(name) in tool.naming else "problem type"
    settings = set(reading.layout.of(Role.SETTING)) - reading.layout.stated
    guessed = frozenset(header[i] for i in settings if role_of(header[i]) is Role.UNKNOWN)
    columns = {name: words.get(name, "unused") for name in written}
    return Roles(columns, ", ".join(dict.fromkeys(reading.units)), guessed)


def read_table(
    table: InputTable, options: ReadOptions, log: ReadLog
) -> tuple[str, list[LongTable]]:
    """Return what kind of table this is, in a word or two, and its measurements."""
    written, units = table.header, None
    with _about_header(table):
        tool, options = _tool_for(table, options)
    log.add("swapped", count=len(table) * tool.is_swapped)
    per = Problem(unit="per-CU" if "gflopspercu" in map(key, written) else "")
    table = _translated(table, tool)
    if is_winners := not options.time_column and _is_winners(table, options):
        winner = next(name for name in table.header if key(name) == "winner")
        names = ["kernel" if name == winner else name for name in table.header]
        data = table.data.rename_columns(names).append_column("gflops", [np.ones(len(table))])
        table = replace(table, data=data, written_as={"kernel": winner})
        options = replace(options, unit=None)
    with _about_header(table):
        if (column := _unit_column(table, options)) is not None:
            table, units = _with_row_units(table, column, log)
            if not options.unit or len(units.values) > 1:
                options = replace(options, unit=units.values[0])
        if tool.name == "Tensile":
            reading = tensile_reading(table, options)
        else:
            reading = reading_of(table, options, log, is_plain=not tool.name)
    if units is not None:
        table = _in_one_unit(table, reading.layout.of(Role.MEASUREMENT), units)
    if reading.is_wide:
        name, tables = "wide", read_wide(table, reading.layout, reading.units, log)
        tables = (
            [replace(x, problem=per | x.problem) for x in tables]
            if tool.name == "Tensile"
            else tables
        )
    else:
        kind: Kind = "winners" if is_winners else "timings"
        name, tables = tool.name or "long", _read_long(table, reading, tool, kind, log)
    roles = _roles(written, table, tool, reading, options)
    return name, [
        replace(x, roles=roles._replace(unit="") if is_winners else roles) for x in tables
    ]
