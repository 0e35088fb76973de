"""Telling the format of each file or table in memory, and reading it by itself.

`FORMATS` lists every format that is read. Whatever has to tell what a file is asks `format_of`.
pyarrow is imported only when there is a table to read.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mlp_select.data.formats import bench_log, inductor, triton, tunableop, tune_timings, vllm
from mlp_select.data.formats.calls import starts_as_size
from mlp_select.data.formats.columns import layout_of
from mlp_select.data.formats.csv_text import CsvFile, find_header, header_cells, is_tensile_header
from mlp_select.data.formats.reader import (
    Contents,
    NotBenchmarks,
    OnlyCalls,
    Probe,
    UnusableBenchmarks,
    refused_as,
)
from mlp_select.data.formats.tensile import (
    CLIENT_LOG_HEADER,
    is_network_yaml,
    read_client_log,
    read_tensile_yaml,
    read_wide_csv,
    solutions_file_of,
)
from mlp_select.data.formats.units import is_measurement
from mlp_select.data.long_table import LongTable
from mlp_select.data.notes import ReadLog, note
from mlp_select.data.sources import (
    PARQUET_ENDINGS,
    TABLE_ENDINGS,
    YAML_ENDINGS,
    Frame,
    Paths,
    ReadOptions,
    as_list,
    find_files,
    source_name,
)
from mlp_select.data.timings import columns_in, timings_columns
from mlp_select.errors import InputError, option, within
from mlp_select.files.packed import is_packed
from mlp_select.files.text import read_lines, sha256
from mlp_select.problems.kernel import Kernel, with_distinct_names
from mlp_select.rocm.bench_output import HEADER, TUNING_FILE
from mlp_select.rocm.call_log import has_call, joined_lines
from mlp_select.rocm.solutions import problems_of

if TYPE_CHECKING:
    from mlp_select.data.formats.arrow_table import InputTable


def _read_tables(
    inputs: Iterable["InputTable"], medium: str, options: ReadOptions, log: ReadLog
) -> Contents:
    from mlp_select.data.formats.tables import read_table

    kind, tables = "long", []
    for table in inputs:
        if timings_columns(table.header):
            kind, own = "tune", tune_timings.read_frame(table, log)
        else:
            kind, own = read_table(table, options, log)
        tables += own
    return Contents(tables, format=f"{kind} {medium}")


def read_frame(source: Path | Frame, options: ReadOptions, log: ReadLog) -> Contents:
    """Read a table in memory, or a Parquet file."""
    from mlp_select.data.formats.arrow_table import frame_tables

    medium = "Parquet file" if isinstance(source, Path) else "table"
    return _read_tables(frame_tables(source, log), medium, options, log)


def other_table(probe: Probe) -> CsvFile | None:
    """Find the header of a table of times that lacks the dimensions which are expected."""

    def is_header(keys: list[str]) -> bool:
        has_time = any(re.search("time|latency|duration|[mun]s$|flops|^seconds", x) for x in keys)
        return has_time and sum(map(bool, keys)) > 2 and not any(map(str.isdigit, keys))

    is_table = probe.ending in (*TABLE_ENDINGS, ".txt") or probe.options.dimensions
    csv_file = find_header(probe.path, is_header) if is_table else None
    is_timed = csv_file and any(map(is_measurement, next(csv_file.rows()).cells))
    return csv_file if is_timed else None


def read_csv(probe: Probe, log: ReadLog) -> Contents:
    """Read a CSV. One that lacks the dimensions gets an error that names or suggests them."""
    csv_file = probe.table or other_table(probe)
    assert csv_file is not None
    if not probe.table:  # This refuses a large file before it is parsed.
        with within(f"line {csv_file.header_line}"), refused_as(UnusableBenchmarks):
            layout_of(header_cells(next(csv_file.rows())), probe.options, lambda _: False)
    from mlp_select.data.formats.arrow_table import csv_tables

    tables = csv_tables(csv_file, probe.options, log)
    return _read_tables(tables, "CSV", probe.options, log)


Reader = Callable[[Probe, ReadLog], Contents]

_MIOPEN_ENTRY = re.compile(r"-NC?D?HWC?-[\w-]+=\w+:")
_PROFILER_HEADER = re.compile(
    r"\b(TotalDurationNs|Total Time \(ns\)|Kernel_Name|KernelName.*BeginNs)"
)
_HOW_TO_MAKE_A_TABLE = "Save a CSV with a row for each problem and kernel, and the time of each"
_UNKNOWN = (
    "not a benchmark file: found no header with SizeI and SizeJ, or with m, n, k and kernel, and "
    "no lines of a Tensile, hipblaslt-bench, TunableOp, Inductor or Triton run"
)


class Format(NamedTuple):
    """A kind of file: how to recognise one, and how to read its measurements."""

    name: str
    sniff: Callable[[Probe], object]
    read: Reader


@dataclass(frozen=True)
class Refusal:
    """The reader of a format that holds no measurements which we can use."""

    reason: str
    error: type[NotBenchmarks] = NotBenchmarks

    def __call__(self, probe: Probe, log: ReadLog) -> Contents:
        raise self.error(self.reason)


def _log_reader(read: Callable[[Path, ReadLog], Sequence[LongTable]]) -> Reader:
    return lambda probe, log: Contents(read(probe.path, log))


def _ends_in(*endings: str) -> Callable[[Probe], bool]:
    return lambda probe: probe.ending in endings


def _has_line(pattern: re.Pattern[str], *clues: str) -> Callable[[Probe], bool]:
    return lambda probe: probe.has_line(pattern.search, *clues)


def _read_empty(probe: Probe, log: ReadLog) -> Contents:
    log.add("empty_file")
    return Contents()


def _read_tunableop(probe: Probe, log: ReadLog) -> Contents:
    if not (tables := tunableop.tunableop_winners(probe.path, log)):
        raise OnlyCalls
    return Contents(tables)


def _is_profile(probe: Probe) -> bool:
    return probe.ending in YAML_ENDINGS and "function: matmul" in probe.start[:1000]


def _is_inductor_log(probe: Probe) -> bool:
    """Return whether a log has Inductor's blocks, unless a key for Triton's messages was given."""
    wants_triton = probe.options.triton_key and probe.has_line(triton.PRINTED.search, "Triton")
    return not wants_triton and probe.has_line(inductor.BLOCK.search, "AUTOTUNE")


def _is_size_list(probe: Probe) -> bool:
    lines = Counter(map(starts_as_size, filter(str.strip, read_lines(probe.path))))
    return lines[True] > lines[False]


_workload = Refusal("", OnlyCalls)

RUNTIME_FILE = Format(
    "runtime file",
    lambda probe: is_packed(probe.path),
    Refusal("a runtime file, which holds no measurements"),
)
NETWORK_YAML = Format("YAML", is_network_yaml, read_tensile_yaml)
TUNE_TIMINGS = Format(
    "tune CSV",
    lambda probe: columns_in(probe.path),
    _log_reader(lambda path, log: tune_timings.read_files([path], log)),
)
TUNABLEOP = Format(
    "TunableOp CSV", _has_line(tunableop.LINE, "TunableOp", "Validator"), _read_tunableop
)
CALL_LOG = Format(
    "call log", lambda probe: any(has_call(x) for _, x in joined_lines(probe.path)), _workload
)

# The first format that recognises a file is its format. Those that are told by the file's name come
# first, then those told by its first lines, and last those that take a search of the whole file.
FORMATS = (
    RUNTIME_FILE,
    Format(
        "archive",
        _ends_in(".tar", ".tgz", ".zip", ".zst"),
        Refusal("an archive; unpack it first"),
    ),
    Format(
        "workbook", _ends_in(".xlsx", ".xls", ".ods"), Refusal("a workbook; save it as CSV first")
    ),
    Format("empty file", lambda x: x.path.is_file() and not x.path.stat().st_size, _read_empty),
    Format(
        "Parquet file",
        _ends_in(*PARQUET_ENDINGS),
        lambda x, log: read_frame(x.path, x.options, log),
    ),
    Format("vLLM tuned file", lambda x: vllm.is_vllm_file(x.path), _log_reader(vllm.vllm_winners)),
    Format(
        "vLLM tuned file",
        lambda probe: vllm.is_block_gemm_file(probe.path),
        Refusal(
            "one of vLLM's files for its block-scaled GEMM. Of vLLM's tuned files, only those of "
            "the experts are read, whose names start with E=",
            UnusableBenchmarks,
        ),
    ),
    Format("Triton cache", triton.is_cache, triton.read_cache),
    Format(
        "JSON",
        _ends_in(".json"),
        Refusal(
            "holds no timings. Triton writes its own to *.autotune.json files if `triton.autotune` "
            "is given cache_results=True; a trace or a model's config is a workload"
        ),
    ),
    Format("profile", _is_profile, _workload),
    NETWORK_YAML,
    Format("YAML", _ends_in(*YAML_ENDINGS), read_tensile_yaml),
    TUNE_TIMINGS,
    Format(
        "hipblaslt-bench output",
        lambda probe: probe.table and bench_log.is_bench_output(probe.table),
        _log_reader(bench_log.read_bench_log),
    ),
    Format(
        "wide CSV",
        lambda x: x.table and is_tensile_header(x.table.keys),
        read_wide_csv,
    ),
    Format("CSV", lambda probe: probe.table, read_csv),
    Format(
        "Tensile client log",
        lambda probe: probe.has_line(bool, CLIENT_LOG_HEADER),
        _log_reader(read_client_log),
    ),
    Format(
        "hipblaslt-bench output",
        _has_line(re.compile(f"{HEADER.pattern}|{TUNING_FILE.pattern}"), "transA", "Git Version"),
        _log_reader(bench_log.read_bench_log),
    ),
    TUNABLEOP,
    Format("Inductor log", _is_inductor_log, inductor.read_log),
    Format("Triton log", _has_line(triton.PRINTED, "Triton autotuning"), triton.read_printed),
    CALL_LOG,
    Format(
        "MIOpen database",
        _has_line(_MIOPEN_ENTRY, "HW"),
        Refusal(f"a database of MIOpen. {_HOW_TO_MAKE_A_TABLE}", UnusableBenchmarks),
    ),
    Format(
        "profiler statistics",
        _has_line(_PROFILER_HEADER, "Name"),
        Refusal(f"a profiler's times, with no sizes. {_HOW_TO_MAKE_A_TABLE}", UnusableBenchmarks),
    ),
    Format("CSV", other_table, read_csv),
    Format("empty file", lambda probe: not probe.has_line(str.strip, ""), _read_empty),
    Format("size list", _is_size_list, _workload),
    Format("unknown", lambda probe: True, Refusal(_UNKNOWN)),
)


def format_of(probe: Probe) -> Format:
    """Return the format of a file, from its name and its content."""
    return next(candidate for candidate in FORMATS if candidate.sniff(probe))


def _digests(paths: Sequence[Path]) -> dict[str, str]:
    return {str(x): sha256(x) for path in paths for x in (path, solutions_file_of(path)) if x}


def _with_shared_solutions(contents: Contents, seen: dict[Hashable, Kernel]) -> Contents:
    """Keep one copy of each solution, since the files of one tuning run repeat them."""
    if not contents.solutions:
        return contents
    pairs = zip(contents.solutions, problems_of(contents.solutions), strict=True)
    copies = tuple(seen.setdefault((x.name, x.identity, x.source, own), x) for x, own in pairs)
    copy_of = dict(zip(contents.solutions, copies, strict=True))
    tables = [
        replace(raw, kernels=tuple(copy_of.get(x, x) for x in raw.kernels))
        for raw in contents.tables
    ]
    return Contents(tables, copies, contents.format)


def _with_dimensions(contents: Contents, dims: Sequence[str]) -> Contents:
    """Keep the tables that have the dimensions which the user named, if they named any."""
    wanted = sorted(map(str.casefold, dims))
    named = (raw for raw in contents.tables if not raw.space.is_gemm)
    fitting = [raw for raw in named if sorted(map(str.casefold, raw.space.names)) == wanted]
    if not (dims and contents.tables):
        return contents
    if not fitting:
        raise UnusableBenchmarks(
            f"its problems have the dimensions {contents.tables[0].space}, not "
            f"({', '.join(dims)}); this format needs no {option('dims')}"
        )
    return contents._replace(tables=fitting)


def _read_timings(paths: Sequence[Path], dims: Sequence[str], log: ReadLog) -> Contents:
    return Contents(tune_timings.read_files(paths, log, dims))


def read_files(paths: Paths, options: ReadOptions) -> list[Contents]:
    """Read every file. One that a folder holds, but that is of no use, is skipped with a note."""
    named = find_files(paths)
    siblings = {sibling for path in named if (sibling := solutions_file_of(path))}
    files: list[Contents] = []
    seen: dict[Hashable, Kernel] = {}
    timings: dict[Path, list[Path]] = defaultdict(list)
    hasher = ThreadPoolExecutor(1)  # Hashing takes no interpreter lock, so it runs beside parsing.

    def add(own: Sequence[Path], name: str, read: Callable[[ReadLog], Contents]) -> None:
        log, digests = ReadLog(), hasher.submit(_digests, own)
        contents = _with_dimensions(read(log), options.dimensions)
        contents = _with_shared_solutions(contents._replace(format=contents.format or name), seen)
        path = own[0] if len(own) == 1 else own[0].parent
        tables = [replace(raw, path=path) for raw in contents.tables]
        notes = log.notes(str(path))
        files.append(contents._replace(tables=tables, path=path, notes=notes, digests=digests))

    try:
        for path in (path for path in named if path not in siblings):
            with within(path):
                try:
                    with refused_as(NotBenchmarks):
                        found = format_of(probe := Probe(path, options))
                    if isinstance(found.read, Refusal):  # A large archive is not worth hashing.
                        found.read(probe, ReadLog())
                    if found is TUNE_TIMINGS:
                        timings[path.parent].append(path)
                    else:
                        add([path], found.name, partial(found.read, probe))
                except NotBenchmarks as error:
                    if named[path]:
                        raise
                    skipped = note("skipped_file", 1, file=str(path), detail=str(error))
                    files.append(Contents(format="skipped", path=path, notes=[skipped]))
        # A time that one process confirmed replaces another's, so a folder's timings are one table.
        for own in timings.values():
            add(own, TUNE_TIMINGS.name, partial(_read_timings, own, options.dimensions))
    except BaseException:
        hasher.shutdown(wait=False, cancel_futures=True)
        raise
    hasher.shutdown(wait=False)
    return files


def read_frames(frames: Sequence[Frame], options: ReadOptions) -> list[Contents]:
    """Read each table in memory."""
    files = []
    for position, frame in enumerate(frames):
        log, name = ReadLog(), source_name(frame) + f" at {position}" * (len(frames) > 1)
        with within(name):
            contents = _with_dimensions(read_frame(frame, options, log), options.dimensions)
        files.append(contents._replace(notes=log.notes(name)))
    return files


def read_solutions(paths: Paths) -> tuple[Kernel, ...]:
    """Return the kernels with parameters in these files, named as in the CSVs beside them."""
    csvs = (path.with_suffix(".csv") for path in find_files(paths))
    files = read_files([*as_list(paths), *(csv for csv in csvs if csv.is_file())], ReadOptions())
    kernels = list({x: x for file in files for x in file.solutions})
    if not kernels:
        raise InputError(f"{', '.join(map(str, as_list(paths)))}: no solutions found")
    return with_distinct_names(kernels)
