"""A plain long CSV: m, n, k, an optional batch, the kernel, and a time or a rate."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import (
    Cell,
    RawTable,
    looks_cut,
    named_kernel,
    tables_of_cells,
)
from mlp_select.data.readers.csv_text import CsvFile, fitted, header_cells, key
from mlp_select.errors import InputError, first_few, option, quote, within
from mlp_select.gemm.device import Device
from mlp_select.gemm.elements import element_type, type_label
from mlp_select.gemm.problem import Problem
from mlp_select.tensile.types import name_prefix, problem_of_prefix

_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_GFLOPS = {"mflops": 1e-3, "gflops": 1.0, "tflops": 1e3}
UNITS = (*_SECONDS, *_GFLOPS)

_UNIT_WORDS = {
    **{unit: unit for unit in UNITS},
    **{f"{start}{end}": unit for unit, starts in
       {"s": [""], "ms": ["m", "milli"], "us": ["u", "micro"], "ns": ["n", "nano"]}.items()
       for start in starts for end in ("sec", "secs", "second", "seconds")},
}  # fmt: skip
_TIME_WORDS = {"time", "latency", "duration", "runtime", "elapsed"}
_RATE_WORDS = {"rate", "speed", "perf", "performance", "throughput"}
_SIDE_WORDS = {"std", "stdev", "stddev", "err", "error", "min", "max", "cpu", "compile", "gb"}

_SIZE_KEYS = (
    ("m", "sizem"),
    ("n", "sizen"),
    ("batch", "batchcount", "batchsize", "b"),
    ("k", "sizek"),
)
_KERNEL_KEYS = ("solution", "solutionname", "kernel", "kernelname", "kernelid", "config", "name")
_PROBLEM_KEYS = (("transa",), ("transb",), ("dtype", "datatype"), ("gpu", "arch", "device"))


def column(keys: Sequence[str], names: Sequence[str]) -> int | None:
    """The column with the first of `names` that the header has."""
    for name in names:
        if keys.count(name) > 1:
            raise InputError(f"two columns are named {name}")
        if name in keys:
            return keys.index(name)
    return None


def size_columns(keys: Sequence[str]) -> list[int | None]:
    return [column(keys, names) for names in _SIZE_KEYS]


def has_sizes(keys: Sequence[str]) -> bool:
    m, n, _, k = (any(name in keys for name in names) for names in _SIZE_KEYS)
    return m and n and k


def is_header(keys: Sequence[str]) -> bool:
    return has_sizes(keys) and any(name in keys for name in _KERNEL_KEYS)


def is_header_row(cells: Sequence[str]) -> bool:
    return not any(cell.strip().isdigit() for cell in cells) and has_sizes([*map(key, cells)])


def _words(cell: str) -> list[str]:
    text = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[MUN]S$)", " ", cell).casefold().replace("\u03bc", "u")
    return re.findall(
        r"[a-z]+", re.sub(r"([mgt]) ?flops?([/_ ]|[_ ]per[_ ])s(ec)?\b", r"\1flops", text)
    )


def _value_column(header: Sequence[str], unit: str | None) -> tuple[int, str]:
    """The column that holds the measurement, and its unit."""
    units: dict[int, str | None] = {}
    for i, words in enumerate(map(_words, header)):
        stated = next((_UNIT_WORDS[word] for word in words if word in _UNIT_WORDS), None)
        kinds = (
            _SECONDS if _TIME_WORDS & set(words) else _GFLOPS if _RATE_WORDS & set(words) else {}
        )
        if stated or kinds or words in (["value"], ["result"]):
            units[i] = stated or (unit if unit in (kinds or UNITS) else None)
    if not units:
        raise InputError("no column holds a time or a rate; name it like time_us or gflops")
    main = [i for i in units if not _SIDE_WORDS & set(_words(header[i]))] or list(units)
    fitting = [i for i in main if units[i] and unit in (None, units[i])]
    fitting = [i for i in fitting if units[i] in _GFLOPS] or fitting
    names = first_few(quote(header[i]) for i in fitting or main)
    if len(fitting) > 1:
        raise InputError(f"the columns {names} could each be the measurement; keep one")
    if not fitting and unit:
        raise InputError(f"{option('unit')} {unit} does not fit the column {names}")
    if not fitting:
        raise InputError(
            f"the column {names} has no unit; pass {option('unit')} ({', '.join(UNITS)})"
        )
    return fitting[0], str(units[fitting[0]])


class _Columns(NamedTuple):
    width: int
    size: list[int | None]
    kernel: int
    value: int
    unit: str
    problem: list[int | None]


def _columns(header: list[str], unit: str | None) -> _Columns:
    keys = [key(cell) for cell in header]
    problem = [column(keys, names) for names in _PROBLEM_KEYS]
    kernel = column(keys, _KERNEL_KEYS) or 0
    return _Columns(len(header), size_columns(keys), kernel, *_value_column(header, unit), problem)


@lru_cache(maxsize=1024)
def _problem(prefix: str, trans_a: str, trans_b: str, dtype: str, gpu: str) -> Problem:
    element = element_type(dtype).label
    stated = Problem((trans_a + trans_b).upper(), type_label(*[element] * 3), device=Device(gpu))
    return stated | problem_of_prefix(prefix) | Problem(unit="per-device")


def _gflops(value: float, unit: str, size: Sequence[int]) -> float:
    """-1, 0 and whatever else is no measurement pass through unchanged."""
    if not 0 < value < np.inf:
        return value
    m, n, batch, k = size
    return (
        value * _GFLOPS[unit]
        if unit in _GFLOPS
        else 2e-9 * m * n * batch * k / _SECONDS[unit] / value
    )


def _cells(csv_file: CsvFile, unit: str | None, log: ReadLog) -> Iterator[Cell]:
    columns = None
    values_by_size: dict[tuple[int, ...], list[float]] = {}
    for row in csv_file.rows():
        with within(f"line {row.line}"):
            if columns is None or is_header_row(row.cells):
                log.add("repeated_header", row.line, columns is not None)
                columns = _columns(header_cells(row), unit)
                continue
            if (cells := fitted(row, columns.width)) is None:
                log.add("cut_row", row.line)
                continue
            size = csv_file.size(cells, columns.size)
            value, name = csv_file.number(cells[columns.value]), cells[columns.kernel].strip()
            if not name:
                raise InputError("the kernel has no name")
            if not log.admits(size, row.line) or value is None:
                continue
            peers = values_by_size.setdefault(size, [])
            if not row.ended:
                cut = columns.value == len(cells) - 1 and looks_cut(value, np.array(peers))
                log.add("cut_number" if cut else "no_line_end", row.line)
                if cut:
                    continue
            peers.append(value)
            stated = ("" if i is None else cells[i].strip() for i in columns.problem)
            problem = _problem(name_prefix(name), *stated)
            yield Cell(problem, size, named_kernel(name), _gflops(value, columns.unit, size))


def read_long(csv_file: CsvFile, unit: str | None, log: ReadLog) -> list[RawTable]:
    return tables_of_cells(_cells(csv_file, unit, log), "timings", log)
