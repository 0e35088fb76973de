"""Call logs, profiles and lists of sizes."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mlp_select.data.raw_table import ReadLog
from mlp_select.data.readers import long_csv, wide_csv
from mlp_select.data.readers.bench_log import call_problem, call_size
from mlp_select.data.readers.csv_text import CsvFile, find_header, fitted, header_cells, key, whole
from mlp_select.data.readers.tunableop import LINE as TUNABLEOP_LINE
from mlp_select.data.readers.tunableop import tunableop_cells
from mlp_select.errors import InputError, quote, within
from mlp_select.files.text import read_lines
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import Size

CALL_LINE = re.compile(r"hipblaslt-bench\s.*-m\s|^\s*- *\{.*function: *matmul", re.MULTILINE)
_FLAG = re.compile(r"(?<!\S)--?([A-Za-z]\w*)(?:[\s=]+(?!--?[A-Za-z])(\S+))?")
_PAIR = re.compile(r"(?<!\w)(\w+): *([^,}\s]*)")
_EXACT = re.compile(r"-\s*Exact:\s*\[(.*)\]", re.IGNORECASE)
_STARTS_AS_SIZE = re.compile(
    r'[\s"(\[,;]*[-+]?[\d.]+[\s",;x\u00d7*|]+-?\d|[mnk] *[=:]', re.IGNORECASE
)
_COUNT_KEYS = ("calls", "callcount", "count", "weight")
_BATCH_NAMES = ("b", "batch", "batch_count")
SIZE_FORMS = "M,N,K or M,N,batch,K"


class Call(NamedTuple):
    problem: Problem
    size: Size
    number: int = 1


def parse_size(text: str, order: Sequence[str] = ()) -> Size:
    """`MxNxK`, or `MxNxBATCHxK` in Tensile's order; or by name, as `m=64,n=64,k=128`.

    `order` names the numbers, where a heading has given another order.
    """
    if named := re.findall(r"(?<![a-z])([a-z_]+) *[=:] *([^\s,;]+)", text.lower()):
        names = dict.fromkeys(_BATCH_NAMES, "batch_count")
        if unknown := {name for name, _ in named} - {*"mnk", *names}:
            raise InputError(f"a size has m, n, k and batch, found {quote(min(unknown))}")
        return call_size({names.get(name, name): value for name, value in named})
    fields = re.split(r"\s*[,;xX\u00d7*|]\s*|\s+", text.replace('"', "").strip("()[] \t\n,;|"))
    if re.search(r"\d,\d{3}\b", text) and re.search(r"\d\s*[\sxX;]\s*\d", text):
        raise InputError(f"{quote(text.strip())} seems to have thousands separators; remove them")
    if order:
        if len(fields) != len(order):
            raise InputError(f"expected {' '.join(order)}, found {quote(text.strip())}")
        return parse_size(" ".join(map("=".join, zip(order, fields, strict=True))))
    match fields:
        case [m, n, k]:
            return whole(m), whole(n), 1, whole(k)
        case [m, n, batch, k]:
            return whole(m), whole(n), whole(batch), whole(k)
    raise InputError(f"a size is {SIZE_FORMS}, found {quote(text.strip())}")


def _logged_calls(path: Path) -> Iterator[tuple[int, Call]]:
    """A call log or a profile. Neither is run or parsed as YAML: real profiles are not valid."""
    for number, line in enumerate(read_lines(path), start=1):
        if CALL_LINE.search(line):
            pairs = (_FLAG if "hipblaslt-bench" in line else _PAIR).findall(line)
            call = {name.lower(): value or "true" for name, value in pairs}
            with within(f"line {number}"):
                count = whole(call.get("call_count", "1"))
                yield number, Call(call_problem(call), call_size(call), count)


def _table_calls(csv_file: CsvFile, log: ReadLog) -> Iterator[tuple[int, Call]]:
    """A CSV with m, n, k and perhaps batch and calls; or the sizes of a benchmark CSV."""
    rows = csv_file.rows()
    header = next(rows)
    keys = [key(cell) for cell in header_cells(header)]
    with within(f"line {header.line}"):
        columns = (
            wide_csv.size_columns(keys) if wide_csv.is_header(keys) else long_csv.size_columns(keys)
        )
        count_column = long_csv.column(keys, _COUNT_KEYS)
    for row in rows:
        with within(f"line {row.line}"):
            if [key(cell) for cell in row.cells[: len(keys)]] == keys:
                log.add("repeated_header", row.line)
            elif (cells := fitted(row, len(keys))) is None:
                log.add("cut_row", row.line)
            else:
                count = 1 if count_column is None else csv_file.whole(cells[count_column])
                yield row.line, Call(Problem(), csv_file.size(cells, columns), count)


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


def read_calls(path: Path, log: ReadLog) -> Iterator[tuple[int, Call]]:
    for line in read_lines(path):
        if CALL_LINE.search(line):
            return _logged_calls(path)
        if TUNABLEOP_LINE.match(line):
            return ((0, Call(cell.problem, cell.size)) for cell in tunableop_cells(path, log))
    csv_file = find_header(path, lambda keys: long_csv.has_sizes(keys) or wide_csv.is_header(keys))
    return _table_calls(csv_file, log) if csv_file else _listed_calls(path)
