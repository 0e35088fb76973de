"""Telling a file's format from its content, and reading it into parts."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mlp_select.data import bench_log, client_log, long, tunableop, wide
from mlp_select.data.parts import UNNAMED, Part, Tally, check_extent, parts_of_cells
from mlp_select.data.table import find_table
from mlp_select.data.workload import CALL_LINE
from mlp_select.errors import InputError, within
from mlp_select.files.text import NotText, ending, plain_path, read_lines, read_text
from mlp_select.kernels import Kernel
from mlp_select.tensile import logic_reader, solutions

YAML_ENDINGS = (".yaml", ".yml")
_BINARY_ENDINGS = {
    ".tar": "an archive; unpack it first",
    ".tgz": "an archive; unpack it first",
    ".zip": "an archive; unpack it first",
    ".zst": "an archive; unpack it first",
    ".xlsx": "a workbook; save it as CSV first",
    ".dat": "a runtime file, which holds no measurements",
}
_SIGNATURES = {
    "Tensile client log": re.compile(re.escape(client_log.HEADER)),
    "hipblaslt-bench output": re.compile(rf"{bench_log.HEADER}.*hipblaslt-Gflops"),
    "TunableOp CSV": tunableop.LINE,
}


class NotBenchmarks(InputError):
    """A file holds something else, or cannot be used. A folder may contain such files."""


@dataclass(frozen=True)
class Contents:
    format: str
    parts: list[Part] = field(default_factory=list)
    solutions: tuple[Kernel, ...] = ()  # kernels with parameters


def solutions_file_of(path: Path) -> Path | None:
    """The YAML beside a CSV that has its name."""
    if ending(path) != ".csv":
        return None
    names = (plain_path(path).stem + end for end in (".yaml", ".yml", ".yaml.xz", ".yaml.gz"))
    return next((sibling for name in names if (sibling := path.with_name(name)).is_file()), None)


def winners_part(table: logic_reader.WinnerTable, tally: Tally) -> Part:
    rows = [i for i, size in enumerate(table.sizes) if tally.admits(size)]
    check_extent(len(rows), len(table.kernels))
    speed = np.full((len(rows), len(table.kernels)), np.nan, np.float32)
    speed[np.arange(len(rows)), np.array(table.winners, np.int64)[rows]] = 1
    sizes = np.array([table.sizes[i] for i in rows], np.int64).reshape(-1, 4)
    return Part(solutions.problem_of(table.kernels[0]), sizes, speed, table.kernels, "winners")


def _read_yaml(path: Path, tally: Tally) -> Contents:
    text = read_text(path)
    if "function: matmul" in text[:1000]:
        raise InputError("a workload, which has no timings; pass it with --workload")
    document = solutions.parse_list(text)
    if logic_reader.is_list_logic(document):
        table = logic_reader.winner_table(document)
        parts = [winners_part(table, tally)] if table.sizes else []
        return Contents(f"{table.kind} logic file".strip(), parts, table.kernels)
    if logic_reader.is_mlp_logic(document):
        return Contents("MLP logic file", solutions=logic_reader.mlp_logic_kernels(document))
    if solutions.is_solutions_file(document):
        return Contents("solutions file", solutions=solutions.solutions_file_kernels(document))
    raise InputError("neither a solutions file nor a logic file")


def _sibling_solutions(path: Path) -> tuple[Kernel, ...] | None:
    """None if there is no such file, or it is YAML of another kind, such as a training config."""
    if sibling := solutions_file_of(path):
        with within(f"its solutions file {sibling.name}"):
            document = solutions.parse_list(read_text(sibling))
            if solutions.is_solutions_file(document):
                return solutions.solutions_file_kernels(document)
    return None


def _read_csv(path: Path, unit: str | None, tally: Tally) -> Contents | None:
    table = find_table(path, lambda keys: wide.is_header(keys) or long.is_header(keys))
    if table is None:
        return None
    if not wide.is_header(table.keys):
        return Contents("long CSV", long.read_long(table, unit, tally))
    try:
        known = _sibling_solutions(path)
    except InputError as error:
        raise NotBenchmarks(str(error)) from None
    try:
        parts = wide.read_wide(table, known, tally)
    except wide.PairingError as error:
        raise NotBenchmarks(str(error)) from None
    kernels = tuple(x for part in parts for x in part.kernels if x.parameters is not None)
    return Contents("wide CSV" if known is None else "wide CSV with solutions", parts, kernels)


def _log_format(lines: Iterable[str]) -> str | None:
    found = None
    for line in lines:
        for name, signature in _SIGNATURES.items():
            if signature.search(line):
                return name
        if found is None and line.strip():
            found = "unknown"
        if CALL_LINE.search(line):
            found = "workload"
    return found


def _read_log(path: Path, tally: Tally) -> Contents:
    match name := _log_format(read_lines(path)):
        case None:
            tally.add("empty_file")
            return Contents("empty file")
        case "Tensile client log":
            return Contents(name, client_log.read_client_log(path, tally))
        case "hipblaslt-bench output":
            return Contents(name, bench_log.read_bench_log(path, tally))
        case "TunableOp CSV":
            cells = [x for x in tunableop.tunableop_cells(path, tally) if x.kernel != UNNAMED]
            if cells:
                return Contents(name, parts_of_cells(cells, "winners", tally))
        case "unknown":
            raise NotBenchmarks(
                "not a benchmark file: found no header with SizeI and SizeJ, or with m, n, k and "
                "kernel, and no lines of a Tensile, hipblaslt-bench or TunableOp run"
            )
    raise NotBenchmarks("a workload, which has no timings; pass it with --workload")


def read_file(path: Path, unit: str | None, tally: Tally) -> Contents:
    if reason := _BINARY_ENDINGS.get(ending(path)):
        raise NotBenchmarks(reason)
    if ending(path) in YAML_ENDINGS and path.stat().st_size:
        try:
            return _read_yaml(path, tally)
        except InputError as error:
            raise NotBenchmarks(str(error)) from None
    try:
        return _read_csv(path, unit, tally) or _read_log(path, tally)
    except NotText as error:  # a CSV is surely meant as data, but a build log or a note is not
        raise (error if ending(path) == ".csv" else NotBenchmarks(str(error))) from None
