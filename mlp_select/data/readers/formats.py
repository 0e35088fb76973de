"""Telling a file's format from its content, and reading it into raw tables."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mlp_select.data.cells import check_extent
from mlp_select.data.discovery import PARQUET_ENDINGS, Frame
from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import NotBenchmarks, OnlyCalls, RawTable, UnusableBenchmarks
from mlp_select.data.readers import bench_log, client_log, tunableop, wide_csv
from mlp_select.data.readers.csv_text import find_header
from mlp_select.data.readers.size_list import starts_as_size
from mlp_select.data.readers.tables.from_csv import tables_in
from mlp_select.data.readers.tables.header import has_sizes
from mlp_select.data.readers.tables.reading import read_table
from mlp_select.data.readers.tables.table import Table
from mlp_select.data.readers.triton_cache import read_triton_cache
from mlp_select.errors import InputError, within
from mlp_select.files.packed import is_packed
from mlp_select.files.text import NotText, ending, plain_path, read_lines, read_text, sha256
from mlp_select.gemm.kernels import Kernel
from mlp_select.hipblaslt import bench_output
from mlp_select.hipblaslt.call_log import has_call
from mlp_select.tensile import logic_reader, solutions

YAML_ENDINGS = (".yaml", ".yml")
_BINARY_ENDINGS = {
    ".tar": "an archive; unpack it first",
    ".tgz": "an archive; unpack it first",
    ".zip": "an archive; unpack it first",
    ".zst": "an archive; unpack it first",
    ".xlsx": "a workbook; save it as CSV first",
}
_SIGNATURES = {
    "Tensile client log": re.compile(re.escape(client_log.HEADER)),
    "hipblaslt-bench output": re.compile(
        f"{bench_output.HEADER.pattern}|{bench_output.TUNING_FILE.pattern}"
    ),
    "TunableOp CSV": tunableop.LINE,
}


@dataclass(frozen=True)
class Hints:
    """What a user says about files that do not say it themselves."""

    unit: str | None = None
    kernel_columns: Sequence[str] = ()
    triton_key: Sequence[str] = ()


@dataclass(frozen=True)
class FileContents:
    format: str
    raw_tables: list[RawTable] = field(default_factory=list)
    solutions: tuple[Kernel, ...] = ()  # kernels with parameters
    digest: str = ""  # the file's SHA-256, if it was taken along the way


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
        raise OnlyCalls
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


def _read_tables(tables: Iterable[Table], medium: str, hints: Hints, log: ReadLog) -> FileContents:
    kind, raw_tables = "long", []
    for table in tables:
        kind, own = read_table(table, hints.unit, hints.kernel_columns, log)
        raw_tables += own
    return FileContents(f"{kind} {medium}", raw_tables)


def read_frame(source: Path | Frame, hints: Hints, log: ReadLog) -> FileContents:
    """A table in memory, or a Parquet file."""
    from mlp_select.data.readers.tables import arrow

    log.line_word = "row"
    table = arrow.parquet_or_frame(source)
    medium = "Parquet file" if isinstance(source, Path) else "table"
    return _read_tables([] if table is None else [table], medium, hints, log)


def _read_csv(path: Path, hints: Hints, log: ReadLog) -> FileContents | None:
    table = find_header(path, lambda keys: wide_csv.is_header(keys) or has_sizes(keys))
    if table is None or bench_log.is_bench_output(table):
        return None
    if not wide_csv.is_header(table.keys):
        tables = tables_in(table, log)
        with ThreadPoolExecutor(1) as pool:  # parsing took every core, but what follows takes one
            digest = pool.submit(sha256, path)
            return replace(_read_tables(tables, "CSV", hints, log), digest=digest.result())
    try:
        known = _sibling_solutions(path)
    except InputError as error:
        raise UnusableBenchmarks(str(error)) from None
    raw_tables = wide_csv.read_wide(table, known, log)
    kernels = tuple(x for raw in raw_tables for x in raw.kernels if x.parameters is not None)
    return FileContents(
        "wide CSV" if known is None else "wide CSV with solutions", raw_tables, kernels
    )


def _log_format(lines: Iterable[str]) -> str | None:
    """None for an empty file."""
    kinds: Counter[str] = Counter()
    for line in filter(str.strip, lines):
        for name, signature in _SIGNATURES.items():
            if signature.search(line):
                return name
        kinds["call" if has_call(line) else "size" if starts_as_size(line) else "other"] += 1
    if not kinds:
        return None
    return "workload" if kinds["call"] or kinds["size"] > kinds["other"] else "unknown"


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
    raise OnlyCalls


def read_file(path: Path, hints: Hints, log: ReadLog) -> FileContents:
    if is_packed(path):
        raise NotBenchmarks("a runtime file, which holds no measurements")
    if reason := _BINARY_ENDINGS.get(ending(path)):
        raise NotBenchmarks(reason)
    if not path.is_file() or not path.stat().st_size:
        return _read_log(path, log)
    if ending(path) in PARQUET_ENDINGS:
        return read_frame(path, hints, log)
    if ending(path) == ".json":
        return FileContents("Triton cache", read_triton_cache(path, hints.triton_key, log))
    if ending(path) in YAML_ENDINGS:
        try:
            return _read_yaml(path, log)
        except NotBenchmarks:
            raise
        except InputError as error:
            raise NotBenchmarks(str(error)) from None
    try:
        return _read_csv(path, hints, log) or _read_log(path, log)
    except NotText as error:  # a CSV is surely meant as data, but a build log or a note is not
        raise (error if ending(path) == ".csv" else NotBenchmarks(str(error))) from None
