"""Finding the files that a workload names, reading their calls, and summing equal calls."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from mlp_select import limits
from mlp_select.data.formats import tunableop
from mlp_select.data.formats.bench_log import bench_calls
from mlp_select.data.formats.calls import SIZE_FORMS, listed_calls, table_calls
from mlp_select.data.formats.detect import CALL_LOG, TUNABLEOP
from mlp_select.data.formats.reader import Probe
from mlp_select.data.notes import Note, ReadLog, note
from mlp_select.data.sources import PARQUET_ENDINGS, Frame, find_files, source_name
from mlp_select.errors import InputError, within
from mlp_select.files.text import PathLike, ending, open_stream, read_lines
from mlp_select.rocm.bench_output import TUNING_FILE
from mlp_select.rocm.call import LAYOUT, WORKSPACE, Call
from mlp_select.rocm.call_log import logged_calls
from mlp_select.workloads.model_config import model_calls, model_name
from mlp_select.workloads.torch_trace import trace_calls
from mlp_select.workloads.workload_file import find_workload_header, written_calls

# Calls of one problem type and size are kept apart if they differ in one of these arguments.
_DISTINGUISHING = (*LAYOUT, "solution_index", WORKSPACE)


def tallied(calls: Iterable[Call]) -> list[Call]:
    """Return the distinct calls in order of appearance, each with its total count."""
    first: dict[object, Call] = {}
    counts: dict[int, float] = defaultdict(float)
    for call in calls:
        key = (call.problem, call.size, call.layer, *map(call.arguments.get, _DISTINGUISHING))
        counts[id(first.setdefault(key, call))] += call.number
    return [call._replace(number=counts[id(call)]) for call in first.values()]


def _row(calls: Sequence[Call]) -> tuple[Call, tuple[Call, ...]]:
    if len(calls) == 1:
        return calls[0], ()
    per_step = {call.layer: call.per_step for call in calls if call.layer}
    variants = tallied(call._replace(layer="") for call in calls)
    # A logged call says more than one that was worked out, however often that is made.
    usual = max(variants, key=lambda x: ("transa" in x.arguments, bool(x.arguments), x.number))
    total = sum(call.number for call in calls)
    merged = usual._replace(number=total, layer="+".join(per_step), per_step=sum(per_step.values()))
    return merged, tuple(variants) if len(variants) > 1 else ()


def rows_of(calls: Iterable[Call]) -> list[tuple[Call, tuple[Call, ...]]]:
    """Return one merged call for each problem type and size, and its variants if it has several."""
    by_row = defaultdict(list)
    for call in calls:
        by_row[call.problem, call.size].append(call)
    return [_row(own) for own in by_row.values()]


# A "log" or a "trace" records a running program. A "tuned" file is TunableOp's or hipBLASLt's, and
# a "list" is a list or a table of sizes.
Kind = Literal["model", "trace", "log", "tuned", "list"]

_MOST_CALLS = 2**53  # A float holds every whole number up to this.
_DROPPED_ROWS = ("bad_dimension", "too_large", "cut_row")  # Kinds of notes.
_CONFIG = "config.json"
_PROCESS_ID = "%i"  # hipBLASLt replaces this in HIPBLASLT_LOG_FILE.
_JSON_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*["}]')
_TRACE_KEY = re.compile(rb'"(?:traceEvents|schemaVersion|ph)"\s*:')
_MODEL_KEY = re.compile(rb'"(?:architectures|model_type|hidden_size)"\s*:')
_JSON_CALL = re.compile(rb'"function"\s*:\s*"matmul"')


class Reading(NamedTuple):
    """The distinct calls of one file or table."""

    kind: Kind
    calls: Sequence[Call]
    notes: Sequence[Note]


def _json_start(path: Path) -> bytes:
    """Return the start of the file if it opens as JSON does, and nothing otherwise."""
    with open_stream(path, limits.TRACE_BYTES) as stream:
        start = stream.read(limits.CONFIG_BYTES)
    return start if _JSON_START.match(start) else b""


def _json_kind(start: bytes) -> Kind | None:
    return "trace" if _TRACE_KEY.search(start) else "model" if _MODEL_KEY.search(start) else None


def is_model_or_trace(path: Path) -> bool:
    """Return whether this is a PyTorch trace, a model's config, or a folder with that config."""
    path = path / _CONFIG if path.is_dir() else path
    try:
        return _json_kind(_json_start(path)) is not None
    except InputError:
        return False


def _files(source: PathLike) -> dict[Path, bool]:
    """Return the files that a source stands for, and whether it names each or just holds it.

    A model's folder stands for its config. `%i` stands for any process, as it does to hipBLASLt.
    """
    path = Path(source).expanduser()
    if (path / _CONFIG).is_file() and is_model_or_trace(path):
        return {path / _CONFIG: True}
    if path.is_dir():
        traces = (x for x in sorted(path.rglob("[!.]*.json*")) if ending(x) == ".json")
        return find_files(path) | dict.fromkeys(filter(is_model_or_trace, traces), False)
    return find_files(path if path.exists() else os.fspath(source).replace(_PROCESS_ID, "*"))


def described(source: PathLike) -> str:
    """Return what a report calls a source: its model if it is a config, or else its name."""
    path = Path(source).expanduser()
    config = path / _CONFIG if path.is_dir() else path
    is_model = is_model_or_trace(config) and _json_kind(_json_start(config)) == "model"
    return model_name(config) if is_model else os.fspath(source)


def text_files(source: PathLike) -> list[Path]:
    """Return a source's files of text, other than traces and configs."""
    files = (x for x in _files(source) if ending(x) not in PARQUET_ENDINGS)
    return [path for path in files if not is_model_or_trace(path) and _is_text(path)]


def _is_text(path: Path) -> bool:
    try:
        next(read_lines(path), "")
    except InputError:
        return False
    return True


def _text_calls(path: Path, log: ReadLog) -> tuple[Kind, Iterator[Call]]:
    if table := find_workload_header(path):
        return "list", written_calls(table, log)
    probe = Probe(path)
    if TUNABLEOP.sniff(probe):  # This goes first, as such a line can end in a logged call.
        return "tuned", (row.call for row in tunableop.read_tunableop(path, log).rows)
    if TUNING_FILE.match(next(read_lines(path), "")):  # ROCm 6.4 writes it with no header.
        return "tuned", iter(bench_calls(path, log))
    if CALL_LOG.sniff(probe):
        return "log", logged_calls(path)
    calls = table_calls(path, log)
    return "list", listed_calls(path) if calls is None else calls


def _calls(
    source: Path | Frame, log: ReadLog, tp: int, tokens: Sequence[int] | None
) -> tuple[Kind, Iterator[Call]]:
    """Return the kind of a source and its calls. Only a model's config uses `tp` and `tokens`."""
    if not isinstance(source, Path) or ending(source) in PARQUET_ENDINGS:
        return "list", table_calls(source, log) or iter(())
    start = _json_start(source)
    if _json_kind(start) == "trace":
        return "trace", trace_calls(source, log)
    if _json_kind(start) or source.name == _CONFIG:
        return "model", iter(model_calls(source, tp, tokens, log))
    if start and ending(source) == ".json" and not _JSON_CALL.search(start):
        raise InputError(
            "this JSON is neither a model's config, which has `architectures`, nor a PyTorch "
            "trace, which has `traceEvents`"
        )
    return _text_calls(source, log)


def _admitted(calls: Iterable[Call], log: ReadLog) -> Iterator[Call]:
    for call in calls:
        if not 0 <= call.number < _MOST_CALLS:
            raise InputError(f"{log.line_word} {call.line}: a call count must be from 0 up to 2^53")
        if log.admits(call.size, call.line):
            yield call


def no_sizes(name: str, notes: Iterable[Note]) -> InputError:
    """Return the error for a source with no calls, with the notes that may explain it."""
    reasons = "".join(f"; {own._replace(file='')}" for own in itertools.islice(notes, 5))
    return InputError(
        f"{name}: no sizes found; expected lines of {SIZE_FORMS}, a log, a PyTorch trace or a "
        f"model's config{reasons}"
    )


def _read(source: Path | Frame, tp: int, tokens: Sequence[int] | None) -> Reading:
    name, log = source_name(source), ReadLog()
    with within(name):
        kind, calls = _calls(source, log, tp, tokens)
        distinct = tallied(_admitted(calls, log))
        # A process that never called hipBLASLt, such as a server's front end, leaves an empty log.
        is_text = isinstance(source, Path) and ending(source) not in PARQUET_ENDINGS
        if not distinct and is_text and not any(map(str.strip, read_lines(Path(name)))):
            return Reading(kind, [], [note("empty_file", 1, file=name)])
    if not distinct:
        raise no_sizes(name, log.notes(name))
    return Reading(kind, distinct, log.notes(name))


def read_source(
    source: PathLike | Frame, tp: int, tokens: Sequence[int] | None, seen: set[object]
) -> Iterator[Reading]:
    """Read each file of a source that is not in `seen`, and add it there.

    A file that a folder merely holds is skipped with a note if it cannot be read.
    """
    if isinstance(source, Frame):
        yield _read(source, tp, tokens)
        return
    for path, is_named in _files(source).items():
        if path.resolve() not in seen:
            seen.add(path.resolve())
            try:
                yield _read(path, tp, tokens)
            except InputError as error:
                if is_named:
                    raise
                cause = str(error).removeprefix(f"{path}: ")
                yield Reading("list", [], [note("skipped_file", 1, file=str(path), detail=cause)])


def listed_rows(path: Path) -> Reading | None:
    """Return every row of a list or a table of sizes, with repeats. Other sources give None."""
    if not path.is_file():
        return None
    log = ReadLog()
    with within(path):
        kind, calls = _calls(path, log, 1, None)
        if kind != "list":
            return None
        rows = list(_admitted(calls, log))
        if dropped := [own for own in log.notes("") if own.kind in _DROPPED_ROWS]:
            raise InputError(f"{dropped[0]}; mend or remove them, so that the rows stay in step")
    return Reading(kind, rows, log.notes(str(path))) if rows else None
