"""The table of file formats. Whatever has to tell what a file is asks `format_of`."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mlp_select.data.discovery import PARQUET_ENDINGS, YAML_ENDINGS
from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import RawTable
from mlp_select.data.readers import (
    bench_log,
    client_log,
    inductor,
    table_files,
    tensile_files,
    triton,
    tunableop,
    tune_timings,
    vllm,
    wide_csv,
)
from mlp_select.data.readers.probe import Contents, Probe
from mlp_select.data.readers.refusals import NotBenchmarks, OnlyCalls, UnusableBenchmarks
from mlp_select.data.readers.size_list import starts_as_size
from mlp_select.data.timings import columns_in
from mlp_select.files.packed import is_packed
from mlp_select.files.text import read_lines
from mlp_select.rocm.bench_output import HEADER, TUNING_FILE
from mlp_select.rocm.call_log import has_call, joined_lines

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


def _log_reader(read: Callable[[Path, ReadLog], Sequence[RawTable]]) -> Reader:
    return lambda probe, log: Contents(read(probe.path, log))


def _ends_in(*endings: str) -> Callable[[Probe], bool]:
    return lambda probe: probe.ending in endings


def _has_line(pattern: re.Pattern[str], *clues: str) -> Callable[[Probe], bool]:
    return lambda probe: probe.has_line(pattern.search, *clues)


def _read_empty(probe: Probe, log: ReadLog) -> Contents:
    log.add("empty_file")
    return Contents()


def _read_tunableop(probe: Probe, log: ReadLog) -> Contents:
    if not (raw_tables := tunableop.tunableop_winners(probe.path, log)):
        raise OnlyCalls
    return Contents(raw_tables)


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
NETWORK_YAML = Format("YAML", tensile_files.is_network_yaml, tensile_files.read_yaml)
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
        lambda x, log: table_files.read_frame(x.path, x.options, log),
    ),
    Format("vLLM tuned file", lambda x: vllm.is_vllm_file(x.path), _log_reader(vllm.vllm_winners)),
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
    Format("YAML", _ends_in(*YAML_ENDINGS), tensile_files.read_yaml),
    TUNE_TIMINGS,
    Format(
        "hipblaslt-bench output",
        lambda probe: probe.table and bench_log.is_bench_output(probe.table),
        _log_reader(bench_log.read_bench_log),
    ),
    Format(
        "wide CSV",
        lambda x: x.table and wide_csv.is_header(x.table.keys),
        tensile_files.read_wide_csv,
    ),
    Format("CSV", lambda probe: probe.table, table_files.read_csv),
    Format(
        "Tensile client log",
        lambda probe: probe.has_line(bool, client_log.HEADER),
        _log_reader(client_log.read_client_log),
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
    Format("CSV", table_files.other_table, table_files.read_csv),
    Format("empty file", lambda probe: not probe.has_line(str.strip, ""), _read_empty),
    Format("size list", _is_size_list, _workload),
    Format("unknown", lambda probe: True, Refusal(_UNKNOWN)),
)


def format_of(probe: Probe) -> Format:
    """Return the format of a file, from its name and its content."""
    return next(candidate for candidate in FORMATS if candidate.sniff(probe))
