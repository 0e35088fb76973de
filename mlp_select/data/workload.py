"""Workloads: which sizes a program calls, and how often."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlp_select.data import long, wide
from mlp_select.data.bench_log import call_problem, call_size
from mlp_select.data.benchmarks import Benchmarks, Note
from mlp_select.data.parts import Tally
from mlp_select.data.table import Table, find_table, fitted, header_cells, key, whole
from mlp_select.data.tunableop import LINE as TUNABLEOP_LINE
from mlp_select.data.tunableop import tunableop_cells
from mlp_select.errors import InputError, shown, within
from mlp_select.files.text import PathLike, read_lines
from mlp_select.problem import Problem, choose
from mlp_select.sizes import Size, find_rows

CALL_LINE = re.compile(r"hipblaslt-bench\s.*-m\s|^\s*- *\{.*function: *matmul", re.MULTILINE)
_FLAG = re.compile(r"(?<!\S)--?([A-Za-z]\w*)(?:[\s=]+(?!--?[A-Za-z])(\S+))?")
_PAIR = re.compile(r"(?<!\w)(\w+): *([^,}\s]*)")
_EXACT = re.compile(r"-\s*Exact:\s*\[(.*)\]", re.IGNORECASE)
_STARTS_AS_SIZE = re.compile(
    r'[\s"(\[,;]*[-+]?[\d.]+[\s",;x\u00d7*|]+-?\d|[mnk] *[=:]', re.IGNORECASE
)
_COUNT_KEYS = ("calls", "callcount", "count", "weight")
_BATCH_NAMES = ("b", "batch", "batch_count")
_SIZE_FORMS = "M,N,K or M,N,batch,K"


class Call(NamedTuple):
    problem: Problem
    size: Size
    number: int = 1


@dataclass(frozen=True, eq=False)
class Workload:
    """The distinct calls in a file, in the order of their first appearance."""

    sizes: np.ndarray  # [rows, (M, N, batch, K)]
    calls: np.ndarray  # [rows]
    problems: tuple[Problem, ...]  # [rows]
    notes: tuple[Note, ...] = ()

    def take(self, mask: Iterable[bool]) -> "Workload":
        rows = np.flatnonzero(list(mask))
        problems = tuple(self.problems[i] for i in rows)
        return replace(self, sizes=self.sizes[rows], calls=self.calls[rows], problems=problems)

    def fits(self, problem: Problem) -> np.ndarray:
        """Which calls have this problem's transposes and types, as far as those are known."""
        wanted = Problem(problem.transposes, problem.types)
        return np.array([wanted.agrees_with(own) for own in self.problems], bool)


def parse_size(text: str, order: Sequence[str] = ()) -> Size:
    """`MxNxK`, or `MxNxBATCHxK` in Tensile's order; or by name, as `m=64,n=64,k=128`.

    `order` names the numbers, where a heading has given another order.
    """
    if named := re.findall(r"(?<![a-z])([a-z_]+) *[=:] *([^\s,;]+)", text.lower()):
        names = dict.fromkeys(_BATCH_NAMES, "batch_count")
        if unknown := {name for name, _ in named} - {*"mnk", *names}:
            raise InputError(f"a size has m, n, k and batch, found {shown(min(unknown))}")
        return call_size({names.get(name, name): value for name, value in named})
    fields = re.split(r"\s*[,;xX\u00d7*|]\s*|\s+", text.replace('"', "").strip("()[] \t\n,;|"))
    if re.search(r"\d,\d{3}\b", text) and re.search(r"\d\s*[\sxX;]\s*\d", text):
        raise InputError(f"{shown(text.strip())} seems to have thousands separators; remove them")
    if order:
        if len(fields) != len(order):
            raise InputError(f"expected {' '.join(order)}, found {shown(text.strip())}")
        return parse_size(" ".join(map("=".join, zip(order, fields, strict=True))))
    match fields:
        case [m, n, k]:
            return whole(m), whole(n), 1, whole(k)
        case [m, n, batch, k]:
            return whole(m), whole(n), whole(batch), whole(k)
    raise InputError(f"a size is {_SIZE_FORMS}, found {shown(text.strip())}")


def _logged_calls(path: Path) -> Iterator[tuple[int, Call]]:
    """A call log or a profile. Neither is run or parsed as YAML: real profiles are not valid."""
    for number, line in enumerate(read_lines(path), start=1):
        if CALL_LINE.search(line):
            pairs = (_FLAG if "hipblaslt-bench" in line else _PAIR).findall(line)
            call = {name.lower(): value or "true" for name, value in pairs}
            with within(f"line {number}"):
                count = whole(call.get("call_count", "1"))
                yield number, Call(call_problem(call), call_size(call), count)


def _table_calls(table: Table, tally: Tally) -> Iterator[tuple[int, Call]]:
    """A CSV with m, n, k and perhaps batch and calls; or the sizes of a benchmark CSV."""
    rows = table.rows()
    header = next(rows)
    keys = [key(cell) for cell in header_cells(header)]
    with within(f"line {header.line}"):
        columns = wide.size_columns(keys) if wide.is_header(keys) else long.size_columns(keys)
        count_column = long.column(keys, _COUNT_KEYS)
    for row in rows:
        with within(f"line {row.line}"):
            if [key(cell) for cell in row.cells[: len(keys)]] == keys:
                tally.add("repeated_header", row.line)
            elif (cells := fitted(row, len(keys))) is None:
                tally.add("cut_row", row.line)
            else:
                count = 1 if count_column is None else table.whole(cells[count_column])
                yield row.line, Call(Problem(), table.size(cells, columns), count)


def _listed_calls(path: Path) -> Iterator[tuple[int, Call]]:
    """A size on each line, bare or as Tensile's `- Exact: [M, N, batch, K]`, below any title."""
    started, order = False, []
    for number, line in enumerate(read_lines(path), start=1):
        words = re.findall(r"[a-wyz_0-9]+", line[:200].lower())  # x separates
        if {*"mnk"} <= set(words) <= {*"mnk", *_BATCH_NAMES}:
            order = words
            continue
        text = line.partition("#")[0].strip()
        if exact := _EXACT.match(text):
            text = ",".join(exact[1].split(",")[:4])
        is_title = not started and not _STARTS_AS_SIZE.match(text)
        if text.strip(',;|\t" ') and not is_title:
            started = True
            with within(f"line {number}"):
                yield number, Call(Problem(), parse_size(text, () if exact else order))


def _calls(path: Path, tally: Tally) -> Iterator[tuple[int, Call]]:
    for line in read_lines(path):
        if CALL_LINE.search(line):
            return _logged_calls(path)
        if TUNABLEOP_LINE.match(line):
            return ((0, Call(cell.problem, cell.size)) for cell in tunableop_cells(path, tally))
    table = find_table(path, lambda keys: long.has_sizes(keys) or wide.is_header(keys))
    return _table_calls(table, tally) if table else _listed_calls(path)


def read_workload(path: PathLike, *, problem_type: str | None = None) -> Workload:
    """Read a hipBLASLt call log or profile, a TunableOp CSV, a CSV of sizes or a list of them."""
    tally = Tally()
    counts: Counter[tuple[Problem, Size]] = Counter()
    with within(path):
        for line, call in _calls(Path(path), tally):
            if not 0 <= call.number < 2**53:
                raise InputError(f"line {line}: a call count must be from 0 up to 2^53")
            if tally.admits(call.size, line):
                counts[call.problem, call.size] += call.number
        if not counts:
            dropped = "".join(f"; {x.number} {x.text}" for x in tally.notes(""))
            raise InputError(f"no sizes found; expected lines of {_SIZE_FORMS}, or a log{dropped}")
        problems, sizes = zip(*counts, strict=True)
        chosen = choose(problems, problem_type if set(problems) != {Problem()} else None, None)
    calls = np.array(list(counts.values()), np.float64)
    workload = Workload(np.array(sizes, np.int64), calls, problems, tuple(tally.notes(str(path))))
    return workload.take(problem in chosen for problem in problems)


def weighted_by(benchmarks: Benchmarks, workload: Workload, file: str) -> Benchmarks:
    """The benchmarks with the workload's calls on the sizes that were measured."""
    fits = workload.fits(benchmarks.problem)
    rows = np.where(fits, find_rows(workload.sizes, benchmarks.sizes), -1)
    calls = np.bincount(rows[rows >= 0], workload.calls[rows >= 0], len(benchmarks.sizes))
    if not calls.any():
        raise InputError(
            f"{file}: none of its calls has a measured size of {benchmarks.problem}, so there is "
            "nothing to weight; `suggest --workload` lists the sizes to benchmark"
        )
    left_out = (
        ("other_problem_calls", ~fits, "calls are of another problem type, and weight nothing"),
        (
            "unmeasured_calls",
            fits & (rows < 0),
            "calls are of unmeasured sizes, and weight nothing",
        ),
    )
    notes = [
        Note(file, x, int(workload.calls[y].sum()), text) for x, y, text in left_out if y.any()
    ]
    return replace(benchmarks, calls=calls, notes=(*benchmarks.notes, *workload.notes, *notes))
