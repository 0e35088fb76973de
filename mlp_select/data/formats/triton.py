"""What Triton's autotuner leaves behind.

`triton.autotune(cache_results=True)` writes a file with every config's time at one key.
`TRITON_PRINT_AUTOTUNING=1` prints only the winner. Neither names the fields of the key.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mlp_select.data.benchmarks import CANNOT_RUN
from mlp_select.data.formats.reader import (
    Cell,
    Contents,
    Probe,
    UnusableBenchmarks,
    refused_as,
    tables_of_cells,
)
from mlp_select.data.notes import ReadLog
from mlp_select.data.sources import TRITON_ENDING, ReadOptions, names_in
from mlp_select.errors import InputError, first_few, option, quote, within
from mlp_select.files.text import plain_path, plain_spaces, read_lines, read_text, without_colours
from mlp_select.problems import epilogue
from mlp_select.problems.elements import element_type, type_label
from mlp_select.problems.kernel import Kernel, split_name, typed
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.space import GEMM, Space

PRINTED = re.compile(r"Triton autotuning for function (?:JITFunction\([\w.]*:)?([\w.]+)")

_PRINTED_KEY = re.compile(r"with key as \((.*)\)")
_PRINTED_FIELD = re.compile(r"'[^']*'|\([^()]*\)|[^,\s][^,]*")
_PRINTED_CONFIG = re.compile(r"best config selected: (.*);")
_SKIPPED_FIELD = "_"
_GEMM_FIELDS = {"m": "m", "n": "n", "k": "k", "batch": "batch", "b": "batch"}
_NOT_SETTINGS = ("kwargs", "pre_hook")
_LONGEST_MILLISECONDS = 1e30  # Triton records infinity for a config that does not fit the GPU.


class _Key(NamedTuple):
    """What one key of the autotuner stands for."""

    problem: Problem
    size: tuple[Any, ...]
    dims: tuple[str, ...]  # It is empty for a GEMM.


def _fields(values: Sequence[object], options: ReadOptions, log: ReadLog) -> dict[str, object]:
    """Name the values of a key. `dims` can name them, and may end in the tensors' `dtype`."""
    dims = options.dimensions
    names = names_in(options.triton_key) or [
        x for x in dims if x != "dtype" or len(dims) == len(values)
    ]
    if not names and len(values) == 3:
        log.add("key_assumed", count="key_assumed" not in log.counts)
        names = ["m", "n", "k"]
    if len(names) != len(values):
        raise InputError(
            f"the key starts with {len(values)} values, {quote(tuple(values))}; name each in "
            f"{option('triton_key')}, as in M,N,K,batch, with {_SKIPPED_FIELD} for one to pass over"
        )
    return {x: value for x, value in zip(names, values, strict=True) if x != _SKIPPED_FIELD}


def _key(function: str, key: Sequence[object], options: ReadOptions, log: ReadLog) -> _Key:
    """Interpret a key, in which the tensors' types follow the values. They are A, B, the output."""
    types = [x for x in key if isinstance(x, str) and x.startswith(("torch.", "tl."))]
    fields = _fields([x for x in key if x not in types], options, log)
    as_gemm = {_GEMM_FIELDS.get(x.lower(), x): value for x, value in fields.items()}
    dims = options.dimensions or (() if as_gemm.keys() >= {*"mnk"} else tuple(fields))
    if "dtype" in dims and "dtype" not in fields and types:
        fields["dtype"], types = types[0].partition(".")[2], []
    fields = fields if dims else {"batch": 1} | as_gemm
    size = tuple(fields.pop(name, None) for name in dims or GEMM.names)
    for name, value in zip(dims or GEMM.names, size, strict=True):
        if not (isinstance(value, int | str) if dims else type(value) is int):
            raise InputError(
                f"the key's {name} must be a whole number, found {quote(value)}; "
                f"check {option('triton_key')}"
            )
    if dims:
        Space.of(dims, [size]).row(size)  # This refuses a number that is out of range.
    labels = [element_type(name).label for name in types]
    details = [f"{name}={value}" for name, value in fields.items()]
    if labels and len(labels) != 3:
        details.append(f"tensors={'/'.join(labels)}")
    operands = type_label(*labels[:3]) if len(labels) >= 3 else ""
    problem = Problem("", operands, function, epilogue.label(details), "per-device")
    return _Key(problem, size, dims)


def _kernel(settings: Mapping[str, object]) -> Kernel:
    kernel = Kernel(settings={x: value for x, value in settings.items() if value is not None})
    if not kernel.name:
        raise InputError("the config has no settings")
    return kernel


def _timing(entry: object, work: float) -> tuple[Kernel, float]:
    """Parse a config and its times in milliseconds, of which the first is the median."""
    match entry:
        case [dict(config), [int() | float() as time, *_] | (int() | float() as time)]:
            if not isinstance(own := config.get("kwargs", {}), dict):
                raise InputError(f"kwargs must be a mapping, found {quote(own)}")
            kernel = _kernel(own | {x: config[x] for x in config if x not in _NOT_SETTINGS})
            if time > _LONGEST_MILLISECONDS:
                return kernel, CANNOT_RUN
            return kernel, 1e3 * work / time if time > 0 else math.nan
    raise InputError("expected a config and its times")


def is_cache(probe: Probe) -> bool:
    """Return whether a file is one of the cache, even if it has been renamed."""
    is_named = plain_path(probe.path).name.lower().endswith(TRITON_ENDING)
    return is_named or (probe.ending == ".json" and "configs_timings" in probe.start)


@refused_as(UnusableBenchmarks)
def read_cache(probe: Probe, log: ReadLog) -> Contents:
    """Read one file of the cache. The cache holds every autotuned kernel, not only the wanted."""
    text, name = read_text(probe.path), plain_path(probe.path).name
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {error}") from None
    match document:
        case {"key": list(values), "configs_timings": list(entries)}:
            function = name[: -len(TRITON_ENDING)] if name.lower().endswith(TRITON_ENDING) else ""
            key = _key(function, values, probe.options, log)
        case _:
            raise InputError(
                "not Triton's autotune cache, which has the lists key and configs_timings"
            )
    if not (key.dims or log.admits(key.size)):
        return Contents()
    cells, work = [], 1 if key.dims else 2e-9 * math.prod(key.size)
    for position, entry in enumerate(entries):
        with within(f"configs_timings[{position}]"):
            cells.append(Cell(key.problem, key.size, *_timing(entry, work)))
    return Contents(tables_of_cells(cells, "timings", log, key.dims))


def _printed_winners(probe: Probe, log: ReadLog) -> Iterator[tuple[int, str, list[object], Kernel]]:
    """Yield the line, the function, the key and the winner of each message."""
    function, key = "", None
    for number, line in enumerate(map(without_colours, read_lines(probe.path)), start=1):
        line = plain_spaces(line)
        if found := PRINTED.search(line):
            log.add("cut_row", number - 1, bool(function))
            function, key = found[1], None
        if function and (found := _PRINTED_KEY.search(line)):
            key = [typed(x.strip().strip("'")) for x in _PRINTED_FIELD.findall(found[1])]
        if function and (found := _PRINTED_CONFIG.search(line)):
            if key is None:
                raise InputError(
                    f"line {number}: this Triton does not print the key, so the size is unknown. "
                    "Upgrade it, and pass cache_results=True to `triton.autotune`; its cache "
                    "folder then has the time of every config"
                )
            with within(f"line {number}"):
                yield number, function, list(key), _kernel(split_name(found[1])[1])
            function = ""
    log.add("cut_row", count=bool(function))


@refused_as(UnusableBenchmarks)
def read_printed(probe: Probe, log: ReadLog) -> Contents:
    """Read the winners in a log. Functions whose key does not fit the options are left out."""
    cells: dict[tuple[str, ...], list[Cell]] = defaultdict(list)
    misfits: dict[str, str] = {}
    for line, function, values, winner in _printed_winners(probe, log):
        try:
            key = _key(function, values, probe.options, log)
        except InputError as error:
            misfits.setdefault(function, f"line {line}: {function}: {error}")
            continue
        if key.dims or log.admits(key.size, line):
            cells[key.dims].append(Cell(key.problem, key.size, winner, 1))
    if misfits and not cells:
        raise InputError(next(iter(misfits.values())))
    log.add("other_kernels", count=len(misfits), detail=first_few(misfits))
    return Contents(
        [x for dims in cells for x in tables_of_cells(cells[dims], "winners", log, dims)]
    )
