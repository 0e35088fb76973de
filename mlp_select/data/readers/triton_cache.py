"""The files that `triton.autotune(cache_results=True)` writes: every config's time at one key."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlp_select.data.cells import CANNOT_RUN
from mlp_select.data.discovery import TRITON_ENDING
from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import Cell, RawTable, tables_of_cells
from mlp_select.data.readers.tables.kernels import configured_kernel
from mlp_select.errors import InputError, option, quote, within
from mlp_select.files.text import plain_path, read_text
from mlp_select.gemm import epilogue
from mlp_select.gemm.elements import element_type, type_label
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import Size

_SKIPPED_FIELD = "_"
_DIMENSIONS = {"m": "m", "n": "n", "k": "k", "batch": "batch", "b": "batch"}
_NOT_SETTINGS = ("kwargs", "pre_hook")
_LONGEST_TIME = 1e30  # milliseconds


def _is_type(value: object) -> bool:
    return isinstance(value, str) and value.startswith(("torch.", "tl."))


def _fields(values: Sequence[object], names: Sequence[str], log: ReadLog) -> dict[str, object]:
    """The key's values by name. The file has no names, so the user gives them."""
    if not names and len(values) == 3:
        log.add("key_assumed")
        names = ("m", "n", "k")
    if len(names) != len(values):
        raise InputError(
            f"the key starts with {len(values)} values, {quote(tuple(values))}; name each in "
            f"{option('triton_key')}, as in M,N,K,batch, with {_SKIPPED_FIELD} for one to pass over"
        )
    named = zip(names, values, strict=True)
    return {_DIMENSIONS.get(x.lower(), x): value for x, value in named if x != _SKIPPED_FIELD}


def _size(fields: dict[str, object]) -> Size:
    numbers = []
    for name in ("m", "n", "batch", "k"):
        value = fields.get(name, 1 if name == "batch" else None)
        if type(value) is not int:
            raise InputError(
                f"the key's {name} must be a whole number, found {quote(value)}; "
                f"check {option('triton_key')}"
            )
        numbers.append(value)
    m, n, batch, k = numbers
    return m, n, batch, k


def _problem(function: str, fields: dict[str, object], types: Sequence[str]) -> Problem:
    """The first three tensors are taken for A, B and the output."""
    labels = [element_type(name).label for name in types]
    details = [f"{x}={value}" for x, value in fields.items() if x not in _DIMENSIONS]
    if labels and len(labels) != 3:
        details.append(f"tensors={'/'.join(labels)}")
    return Problem(
        types=type_label(*labels[:3]) if len(labels) >= 3 else "",
        family=function,
        epilogue=epilogue.label(details),
        unit="per-device",
    )


def _kernel(config: dict[str, Any]) -> Kernel:
    if not isinstance(own := config.get("kwargs", {}), dict):
        raise InputError(f"kwargs must be a mapping, found {quote(own)}")
    settings = own | {name: x for name, x in config.items() if name not in _NOT_SETTINGS}
    kernel = configured_kernel("", {x: str(y) for x, y in settings.items() if y is not None})
    if not kernel.name:
        raise InputError("the config has no settings")
    return kernel


def _timing(entry: object, size: Size) -> tuple[Kernel, float]:
    """Of several times, in milliseconds, the first is the median."""
    match entry:
        case [dict(config), [int() | float() as time, *_] | (int() | float() as time)]:
            if time > _LONGEST_TIME:  # Infinity: it exceeds the GPU's resources
                return _kernel(config), CANNOT_RUN
            return _kernel(config), 2e-6 * math.prod(size) / time if time > 0 else math.nan
    raise InputError("expected a config and its times")


def _document(path: Path) -> tuple[list[object], list[object]]:
    try:
        document = json.loads(read_text(path))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {error}") from None
    match document:
        case {"key": list(key), "configs_timings": list(entries)}:
            return key, entries
    raise InputError("not Triton's autotune cache, which has the lists key and configs_timings")


def read_triton_cache(path: Path, names: Sequence[str], log: ReadLog) -> list[RawTable]:
    """`names` are those in `triton.autotune(key=...)`. The tensors' types follow their values."""
    key, entries = _document(path)
    fields = _fields([x for x in key if not _is_type(x)], names, log)
    name = plain_path(path).name
    function = name[: -len(TRITON_ENDING)] if name.lower().endswith(TRITON_ENDING) else ""
    problem = _problem(function, fields, [str(x) for x in key if _is_type(x)])
    if not log.admits(size := _size(fields)):
        return []
    cells = []
    for position, entry in enumerate(entries):
        with within(f"configs_timings[{position}]"):
            cells.append(Cell(problem, size, *_timing(entry, size)))
    return tables_of_cells(cells, "timings", log)
