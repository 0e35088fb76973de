"""The CSV file that `mlp-select workload` writes, and that reads back as the same workload."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mlp_select.data.formats.columns import needed_fields
from mlp_select.data.formats.csv_text import CsvFile, TextTable, find_header, text_tables
from mlp_select.data.notes import ReadLog
from mlp_select.data.sources import PARQUET_ENDINGS
from mlp_select.errors import InputError, quote, within
from mlp_select.files.atomic import write_file
from mlp_select.files.text import PathLike, cell_text, key, plain_path, plain_spaces, text_cell
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import Size
from mlp_select.rocm.call import (
    PROBLEM_ARGUMENTS,
    Call,
    call_problem,
    call_size,
    computation,
    labelled_problem,
)

if TYPE_CHECKING:
    from mlp_select.workloads.workload import Workload

COLUMNS = ("problem_type", "m", "n", "batch", "k", "calls")
# A file has those of these columns for which the workload has any value.
_FURTHER_COLUMNS = ("layer", "calls_per_step", "arguments")
_KEYS = {key(name) for name in (*COLUMNS, *_FURTHER_COLUMNS)}


def _label(problem: Problem) -> str:
    """Return the problem's label. One that would not read back raises `InputError`."""
    return labelled_problem(computation(problem).type_label).type_label


def _csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def plain_csv(workload: Workload) -> str:
    """Return the six `COLUMNS`, with one row for each problem type and size."""
    counts: Counter[tuple[object, ...]] = Counter()
    for call in workload.distinct_calls():
        counts[_label(call.problem), *call.size] += round(call.number)
    return _csv([COLUMNS, *((*row, count) for row, count in counts.items())])


def _further_cells(call: Call) -> tuple[object, ...]:
    arguments = " ".join(f"{name}={value}" for name, value in call.arguments.items())
    return text_cell(call.layer), call.per_step or "", arguments


def write_workload(workload: Workload, path: PathLike, *, force: bool = False) -> None:
    """Write the workload with its layers and its logged arguments, such as strides."""
    path = Path(path)
    if plain_path(path) != path or path.suffix.lower() in PARQUET_ENDINGS:
        raise InputError(f"{path}: a workload is written as plain CSV, so name it .csv")
    rows = [
        (_label(call.problem), *call.size, round(call.number), *_further_cells(call))
        for call in workload.distinct_calls()
    ]
    header = (*COLUMNS, *_FURTHER_COLUMNS)
    kept = [i for i, name in enumerate(header) if name in COLUMNS or any(row[i] for row in rows)]
    text = _csv([row[i] for i in kept] for row in (header, *rows))
    write_file(path, text.encode(), force=force)


def find_workload_header(path: Path) -> CsvFile | None:
    """Return the file's header if `workload` wrote it. Other tables have a reader of their own."""

    def is_header(keys: list[str]) -> bool:
        is_ours = set(keys) <= {"", *_KEYS} or "callsperstep" in keys or "arguments" in keys
        return is_ours and {"problemtype", *"mnk"} <= set(keys)

    return find_header(path, is_header)


def _arguments(cell: str, problem: Problem, size: Size) -> Mapping[str, str]:
    """Parse the logged arguments. They no longer hold if someone has edited the type or size."""
    pairs = [word.partition("=") for word in cell.split()]
    if wrong := [name for name, equals, _ in pairs if not (name and equals)]:
        raise InputError(f"an argument is name=value, found {quote(wrong[0])}")
    arguments = {name.lower(): value for name, _, value in pairs}
    is_same_size = not {*"mnk"} <= arguments.keys() or call_size(arguments) == size
    states_type = not arguments.keys().isdisjoint(PROBLEM_ARGUMENTS)
    is_same_type = not states_type or call_problem(arguments).agrees_with(problem)
    return arguments if is_same_size and is_same_type else {}


def _call(cells: Mapping[str, str], table: TextTable, line: int) -> Call:
    problem = labelled_problem(cells["problemtype"])
    dimensions = [cells.get(name, "") for name in ("m", "n", "batch", "k")]
    size = table.numbers.size(dimensions, range(4))
    with within("the call count"):
        number = table.numbers.whole(cells.get("calls", "1"))
        per_step = table.numbers.whole(cells.get("callsperstep") or "0")
        if not 0 <= per_step < 2**31:
            raise InputError(f"{per_step} is no count of calls in a step")
    arguments = _arguments(cells.get("arguments", ""), problem, size)
    layer = cell_text(cells.get("layer", ""))
    return Call(problem, size, number, arguments, line, layer, per_step)


def written_calls(csv_file: CsvFile, log: ReadLog) -> Iterator[Call]:
    """Yield a call for each row of a file that `find_workload_header` has recognised."""
    for table in text_tables(csv_file, needed_fields, log):
        keys = list(map(key, table.header))
        if repeated := [name for name in keys if name and keys.count(name) > 1]:
            raise InputError(f"{table.place_of_header}: two columns are named {repeated[0]}")
        for line, cells, _ in table.rows:
            with within(f"line {line}"):
                yield _call(dict(zip(keys, map(plain_spaces, cells), strict=True)), table, line)
