"""The kernel of each row, from its name, its solution index, its settings, or several of those."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import UNNAMED, Coded, kernel_name
from mlp_select.data.readers.csv_text import NumberFormat, is_blank
from mlp_select.data.readers.tables.header import NAME_KEYS, Role, role_of
from mlp_select.data.readers.tables.layout import Layout
from mlp_select.data.readers.tables.table import InputTable
from mlp_select.files.text import key, plain_spaces
from mlp_select.problems.kernel import Kernel, index_name, launched
from mlp_select.problems.settings import Setting, typed
from mlp_select.rocm.bench_output import LAUNCH_ARGUMENTS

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


def kernels_of(table: InputTable, layout: Layout, log: ReadLog) -> Coded:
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
