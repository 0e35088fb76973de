"""What each row of an `InputTable` says: its size, its kernel, and whether the kernel ran well."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import CANNOT_RUN, SKIPPED
from mlp_select.data.formats.arrow_table import InputTable
from mlp_select.data.formats.columns import FAIL_KEYS, NAME_KEYS, Layout, Role, role_of
from mlp_select.data.formats.csv_text import NumberFormat, is_blank
from mlp_select.data.formats.reader import kernel_name
from mlp_select.data.long_table import UNNAMED, Coded
from mlp_select.data.notes import ReadLog
from mlp_select.errors import first_few, quote
from mlp_select.files.text import key, plain_spaces
from mlp_select.problems.epilogue import OFF, ON
from mlp_select.problems.kernel import Kernel, index_name, launched
from mlp_select.problems.settings import Setting, typed
from mlp_select.problems.space import GEMM, Space
from mlp_select.rocm.bench_output import LAUNCH_ARGUMENTS, MOST_ERROR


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


_NO_SETTING = re.compile("remarks?|notes?|comments?|description|layer|rank")
_PROBLEMS_TO_JUDGE_BY = 10  # With fewer problems, a real setting's value may well occur only once.


def _is_setting(table: InputTable, column: int, problems: np.ndarray) -> bool:
    """Return whether most of a column's values recur at several problems, as a setting's do.

    Those of a layer's name or of a further measurement do not.
    """
    codes, values = table.distinct([column])
    some_problem = np.empty(len(values), problems.dtype)
    some_problem[codes] = problems
    recurring = np.count_nonzero(np.bincount(codes[some_problem[codes] != problems]))
    return bool(problems.max() < _PROBLEMS_TO_JUDGE_BY or 2 * recurring >= len(values))


def with_remaining_columns(table: InputTable, layout: Layout) -> Layout:
    """Make settings of the columns that have no other role, as named dimensions call for.

    A column such as `batch` is more likely a dimension that was left out, so it stays unknown.
    """
    named = ((i, table.header[i]) for i in layout.of(Role.UNKNOWN))
    remaining = [
        i for i, x in named if role_of(x) is not Role.SIZE and not _NO_SETTING.fullmatch(key(x))
    ]
    if not remaining:
        return layout
    problems = table.distinct(layout.of(Role.SIZE))[0]
    settings = [i for i in remaining if _is_setting(table, i, problems)]
    if not settings and not layout.of(Role.NAME, Role.INDEX, Role.SETTING):
        settings = remaining
    return layout.with_role(settings, Role.SETTING)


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
