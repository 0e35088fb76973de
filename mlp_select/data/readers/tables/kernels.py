"""The kernel of each row: a name, a solution index, config columns, or several of those."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import UNNAMED, kernel_name
from mlp_select.data.readers.csv_text import is_blank, key, whole
from mlp_select.data.readers.tables.header import NAME_KEYS, Role, column
from mlp_select.data.readers.tables.layout import Layout
from mlp_select.data.readers.tables.table import Table
from mlp_select.errors import within
from mlp_select.gemm.kernels import Kernel, index_name, launched
from mlp_select.gemm.shape import KernelShape, shape_in_name, shape_of
from mlp_select.hipblaslt.bench_output import LAUNCH_ARGUMENTS


def _setting(text: str) -> str:
    """64 for 64.0, as a column with a gap is saved."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def _pairs(settings: Mapping[str, str]) -> str:
    """Sorted, so that the order of a table's columns makes no second kernel."""
    return ",".join(f"{name}={settings[name]}" for name in sorted(settings, key=str.lower))


def _shape(name: str, settings: Mapping[str, str]) -> KernelShape:
    numbers = {x: int(text) for x, text in settings.items() if re.fullmatch("[0-9]{1,9}", text)}
    fields = zip(shape_of(numbers), shape_in_name(name), strict=True)
    return KernelShape(*(in_name if given is None else given for given, in_name in fields))


def configured_kernel(name: str, settings: Mapping[str, str], index: int | None = None) -> Kernel:
    """With no name it is called by its index, or else by its settings."""
    launch: list[str] = []
    config = dict(settings)
    if index is not None:  # as in a bench log, where 0 leaves a setting to the solution
        for column_name, value in settings.items():
            if key(column_name) == "launch":
                launch.append(config.pop(column_name))
            elif argument := LAUNCH_ARGUMENTS.get(key(column_name)):
                launch += [f"{argument}={value}"] if value != "0" else []
                del config[column_name]
        name = name or index_name(index)
    text = ",".join(launch)
    name = launched(name.removesuffix(f"#{text}"), text) or _pairs(config)
    shape = _shape(name, settings)
    return Kernel(name, shape=shape, index=index, launch=text, config=_pairs(config))


def _with_further_names(kernels: Sequence[Kernel], further: Sequence[str]) -> list[Kernel]:
    """A second naming column, such as an id, counts only where it tells two kernels apart."""
    seen: dict[Kernel, set[str]] = {}
    for kernel, text in zip(kernels, further, strict=True):
        seen.setdefault(kernel, set()).add(text)
    return [
        replace(kernel, config=",".join(filter(None, (text, kernel.config))))
        if len(seen[kernel]) > 1 and kernel.name != UNNAMED
        else kernel
        for kernel, text in zip(kernels, further, strict=True)
    ]


def kernels_of(table: Table, layout: Layout, log: ReadLog) -> tuple[np.ndarray, list[Kernel]]:
    """For each row a position among the distinct kernels, and those."""
    keys = table.keys
    with within(table.place_of_header):
        name_columns = [i for x in NAME_KEYS if (i := column(keys, [x])) is not None]
    index_columns, config_columns = layout.of(Role.INDEX), layout.of(Role.CONFIG)

    def describe(cells: dict[int, str]) -> tuple[Kernel, str]:
        given = {i: _setting(x) for i, x in cells.items() if not is_blank(x)}
        named = [i for i in name_columns if i in given]
        index = next((whole(given[i]) for i in index_columns if i in given), -1)
        settings = {table.header[i]: given[i] for i in config_columns if i in given}
        name = kernel_name(given[named[0]], log) if named else ""
        if not (name or settings or index >= 0):  # then a word such as "none" is the name
            name = next((cells[i] for i in name_columns if cells[i]), "")
        kernel = configured_kernel(name, settings, index if index >= 0 else None)
        return kernel, _pairs({table.header[i]: given[i] for i in named[1:]})

    columns = layout.of(Role.NAME, Role.INDEX, Role.CONFIG)
    codes, described = table.described(columns, describe)
    kernels = _with_further_names([x for x, _ in described], [x for _, x in described])
    position_of: dict[Kernel, int] = {}
    positions = np.array([position_of.setdefault(x, len(position_of)) for x in kernels], np.int32)
    return positions[codes], list(position_of)
