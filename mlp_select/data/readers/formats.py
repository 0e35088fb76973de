"""Telling a file's format from its content, and reading it into raw tables."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mlp_select.data.cells import check_extent
from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import RawTable
from mlp_select.data.readers import (
    bench_log,
    bench_output,
    client_log,
    long_csv,
    tunableop,
    wide_csv,
)
from mlp_select.data.readers.call_log import has_call
from mlp_select.data.readers.csv_text import find_header
from mlp_select.errors import InputError, option, within
from mlp_select.files.text import NotText, ending, plain_path, read_lines, read_text
from mlp_select.gemm.kernels import Kernel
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
    "hipblaslt-bench output": re.compile(
        f"{bench_output.HEADER.pattern}|{bench_output.TUNING_FILE.pattern}"
    ),
    "TunableOp CSV": tunableop.LINE,
}


class NotBenchmarks(InputError):
    """A file holds something else, or cannot be used. A folder may contain such files."""


@dataclass(frozen=True)
class FileContents:
    format: str
    raw_tables: list[RawTable] = field(default_factory=list)
    solutions: tuple[Kernel, ...] = ()  # kernels with parameters


def solutions_file_of(path: Path) -> Path | None:
    """The YAML beside a CSV that has its name."""
    if ending(path) != ".csv":
        return None
    names = (plain_path(path).stem + end for end in (".yaml", ".yml", ".yaml.xz", ".yaml.gz"))
    return next((sibling for name in names if (sibling := path.with_name(name)).is_file()), None)


def winners_table(table: logic_reader.Logic, log: ReadLog) -> RawTable:
    rows = [i for i, size in enumerate(table.sizes) if log.admits(size)]
    check_extent(len(rows), len(table.kernels))
    speed = np.full((len(rows), len(table.kernels)), np.nan, np.float32)
    speed[np.arange(len(rows)), np.array(table.winners, np.int64)[rows]] = 1
    sizes = np.array([table.sizes[i] for i in rows], np.int64).reshape(-1, 4)
    return RawTable(table.problem, sizes, speed, table.kernels, "winners")


def _read_yaml(path: Path, log: ReadLog) -> FileContents:
    text = read_text(path)
    if "function: matmul" in text[:1000]:
        raise InputError(f"a workload, which has no timings; pass it with {option('workload')}")
    document = solutions.parse_list(text)
    if logic_reader.is_mlp_logic(document):
        return FileContents("MLP logic file", solutions=logic_reader.mlp_logic_kernels(document))
    if logic_reader.is_logic(document):
        table = logic_reader.read_logic(document)
        log.add("ranges_unused", count=len(table.ranges))
        raw_tables = [winners_table(table, log)] if table.sizes else []
        return FileContents(f"{table.kind} logic file".strip(), raw_tables, table.kernels)
    if solutions.is_solutions_file(document):
        return FileContents("solutions file", solutions=solutions.solutions_file_kernels(document))
    raise InputError("neither a solutions file nor a logic file")


def _sibling_solutions(path: Path) -> tuple[Kernel, ...] | None:
    """None if there is no such file, or it is YAML of another kind, such as a training config."""
    if sibling := solutions_file_of(path):
        with within(f"its solutions file {sibling.name}"):
            document = solutions.parse_list(read_text(sibling))
            if solutions.is_solutions_file(document):
                return solutions.solutions_file_kernels(document)
    return None


def _read_csv(path: Path, unit: str | None, log: ReadLog) -> FileContents | None:
    table = find_header(path, lambda keys: wide_csv.is_header(keys) or long_csv.is_header(keys))
    if table is None:
        return None
    if not wide_csv.is_header(table.keys):
        return FileContents("long CSV", long_csv.read_long(table, unit, log))
    try:
        known = _sibling_solutions(path)
    except InputError as error:
        raise NotBenchmarks(str(error)) from None
    try:
        raw_tables = wide_csv.read_wide(table, known, log)
    except wide_csv.PairingError as error:
        raise NotBenchmarks(str(error)) from None
    kernels = tuple(x for raw in raw_tables for x in raw.kernels if x.parameters is not None)
    return FileContents(
        "wide CSV" if known is None else "wide CSV with solutions", raw_tables, kernels
    )


def _log_format(lines: Iterable[str]) -> str | None:
    found = None
    for line in lines:
        for name, signature in _SIGNATURES.items():
            if signature.search(line):
                return name
        if found is None and line.strip():
            found = "unknown"
        if has_call(line):
            found = "workload"
    return found


def _read_log(path: Path, log: ReadLog) -> FileContents:
    match name := _log_format(read_lines(path)):
        case None:
            log.add("empty_file")
            return FileContents("empty file")
        case "Tensile client log":
            return FileContents(name, client_log.read_client_log(path, log))
        case "hipblaslt-bench output":
            return FileContents(name, bench_log.read_bench_log(path, log))
        case "TunableOp CSV":
            if raw_tables := tunableop.tunableop_winners(path, log):
                return FileContents(name, raw_tables)
        case "unknown":
            raise NotBenchmarks(
                "not a benchmark file: found no header with SizeI and SizeJ, or with m, n, k and "
                "kernel, and no lines of a Tensile, hipblaslt-bench or TunableOp run"
            )
    raise NotBenchmarks(f"a workload, which has no timings; pass it with {option('workload')}")


def read_file(path: Path, unit: str | None, log: ReadLog) -> FileContents:
    if reason := _BINARY_ENDINGS.get(ending(path)):
        raise NotBenchmarks(reason)
    if ending(path) in YAML_ENDINGS and path.stat().st_size:
        try:
            return _read_yaml(path, log)
        except InputError as error:
            raise NotBenchmarks(str(error)) from None
    try:
        return _read_csv(path, unit, log) or _read_log(path, log)
    except NotText as error:  # a CSV is surely meant as data, but a build log or a note is not
        raise (error if ending(path) == ".csv" else NotBenchmarks(str(error))) from None
