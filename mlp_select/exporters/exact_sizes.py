"""The two exports that name a build's solutions for a workload's exact sizes.

One is the file for `HIPBLASLT_TUNING_OVERRIDE_FILE`. ROCm 6.4 reads exactly 37 fields by position,
and later versions need a header above every row. Our layout suits both, since 6.4 drops a header,
whose sizes are not numbers.

The other is the result file of PyTorch's TunableOp. A row whose solution cannot run its call leaves
the output unwritten, and nothing reports that. So a row names a solution only where that was seen
to run the call, and is `Default` otherwise.

Neither makes a user's file worse. A winner in a file that is passed stays, unless the selector's
own timings ran it against a faster solution.
"""

import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mlp_select.data.formats.tunableop import (
    DEFAULT,
    TunableFile,
    TunableRow,
    read_tunableop,
    winner_kernel,
)
from mlp_select.data.notes import warn_about
from mlp_select.errors import InputError, option, quote, within
from mlp_select.exporters.choices import Choice, Chooser, chooser
from mlp_select.exporters.deploy.placement import callers_workspace
from mlp_select.files.text import PathLike, read_lines
from mlp_select.model.selector import Selector
from mlp_select.problems import epilogue
from mlp_select.problems.elements import bench_spelling, element_type
from mlp_select.problems.problem_type import Problem, plain_architecture, revisions_agree
from mlp_select.problems.workspace import BENCH_WORKSPACE, LEAST_WORKSPACE, as_bytes
from mlp_select.rocm.bench_output import (
    HEADER,
    OVERRIDE_KEY,
    TUNING_FILE,
    TUNING_FILE_COLUMNS,
    parse_bench,
)
from mlp_select.rocm.call import Call, operand_arguments
from mlp_select.rocm.stock.folder import open_library
from mlp_select.workloads.sources import text_files
from mlp_select.workloads.workload import Sources, Workload, read_workload

_OVERRIDE_FIELD = re.compile(r"[\w.+:-]+", re.ASCII)  # The format has no quoting.
_HEADER = ",".join(TUNING_FILE_COLUMNS)


class OverrideRow(NamedTuple):
    """One row of the file."""

    call: Call
    solution: int  # Its index.
    text: str  # The header and the row, each with a line end.


def _field(name: str, value: object) -> str:
    if not _OVERRIDE_FIELD.fullmatch(str(value)):
        raise InputError(f"an override file cannot hold the {name} {quote(value)}")
    return str(value)


def _call_fields(call: Call) -> dict[str, object]:
    lda, ldb, ldc = call.leading_dimensions
    return {
        **dict(zip(("m", "n", "batch_count", "k"), call.size, strict=True)),
        **{"lda": lda, "ldb": ldb, "ldc": ldc, "ldd": ldc},
        **operand_arguments(call.problem, call.arguments),
    }


def override_key(call: Call) -> tuple[object, ...]:
    """Return what hipBLASLt matches a call to a row by."""
    fields = _call_fields(call)
    return tuple(fields[name.lower()] for name in OVERRIDE_KEY)


def override_row(call: Call, choice: Choice) -> OverrideRow | None:
    """Return the row that gives this call this kernel, or None if the format cannot say that."""
    # Older versions drop the index 0, and no version applies a row to a grouped GEMM.
    if not choice.kernel.index or "grouped" in epilogue.words(call.problem.epilogue):
        return None
    speed = choice.speed or 0
    fields = _call_fields(call) | {
        "alpha": 1,
        "activation_type": "none",
        "bias_type": "f32_r",
        "hipblaslt-gflops": f"{speed:.6g}",
        "us": f"{2e-3 * math.prod(call.size) / speed if speed else 0:.6g}",
        "solution_index": choice.kernel.index,
        "gcnarchname": call.problem.device.architecture or "unknown",
        "cus": call.problem.device.cu_count or 0,
    }
    row = ",".join(_field(name, fields.get(name.lower(), 0)) for name in TUNING_FILE_COLUMNS)
    return OverrideRow(call, choice.kernel.index, f"{_HEADER}\n{row}\n")


def read_override(path: Path) -> list[OverrideRow]:
    """Return the rows of a tuning or override file as they are written. Other files have none."""
    if not TUNING_FILE.search(next(filter(str.strip, read_lines(path)), "")):
        return []
    parsed = {row.line: row for row in parse_bench(read_lines(path)) if row.in_tuning_file}
    rows, header = [], _HEADER
    for number, line in enumerate(map(str.strip, read_lines(path)), start=1):
        if HEADER.search(line):
            header = line
        elif (row := parsed.get(number)) and row.kernel.index is not None and not row.failed:
            call = Call(row.problem, row.size, 1, row.arguments, number)
            rows.append(OverrideRow(call, row.kernel.index, f"{header}\n{line}\n"))
    return rows


def encode_override(rows: Iterable[OverrideRow], revision: str) -> bytes:
    """Return the file's content, for the build of hipBLASLt with this git revision."""
    if not revision:
        raise InputError(
            "hipBLASLt ignores an override file that does not name its build, and the selector "
            f"does not know it; pass {option('revision')} with what hipblaslt-bench prints after "
            "'hipBLASLt git version:'"
        )
    return f"Git Version: {_field('revision', revision)}\n{''.join(x.text for x in rows)}".encode()


Key = tuple[str, str]  # An operator, and the signature of its parameters.

_TYPES = {"f32_r": "float", "f64_r": "double", "f16_r": "Half", "bf16_r": "BFloat16"}
_TYPES |= {"f8_r": "Float8_e4m3fn", "f8_fnuz_r": "Float8_e4m3fnuz"}
_TYPES |= {"bf8_r": "Float8_e5m2", "bf8_fnuz_r": "Float8_e5m2fnuz"}
_TYPES |= {"f32_c": "c10::complex<float>", "f64_c": "c10::complex<double>"}
_IN_AN_OPERATOR = {"bias", "relu", "gelu", "scaled", "scaled-vector", "xf32"}
_FIRST_WITH_LEADING_DIMENSIONS = (2, 7)
# A benchmark times packed operands. Below this, no other layout passes a kernel's address limit.
_SAFE_LEADING_DIMENSION = 1 << 20
_TUNABLEOP_FIELD = re.compile(
    r'[^\s,"]+'
)  # PyTorch splits at commas, and neither trims nor unquotes.
_BUILD_VALIDATORS = ("GCN_ARCH_NAME", "HIPBLASLT_VERSION", "ROCBLAS_VERSION")


class Winner(NamedTuple):
    """What one row says about its key."""

    name: str = DEFAULT
    time: str = "0"  # PyTorch does not use it.


def _is_old(validators: Mapping[str, str]) -> bool:
    """Return whether this PyTorch's keys lack the leading dimensions."""
    version = tuple(map(int, re.findall(r"\d{1,9}", validators.get("PT_VERSION", ""))[:2]))
    return version < _FIRST_WITH_LEADING_DIMENSIONS


def has_same_solutions(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Return whether a winner's name means the same under both sets of validators."""
    is_same_build = all(first.get(name) == second.get(name) for name in _BUILD_VALIDATORS)
    return is_same_build and _is_old(first) == _is_old(second)


def check_build(validators: Mapping[str, str], chooser: Chooser) -> None:
    """Refuse a PyTorch with another GPU or build, in which an index names another solution."""
    if "PT_VERSION" not in validators:
        raise InputError(
            "PyTorch ignores a result file without its own Validator lines; pass "
            f"{option('validators')} with a result file that TunableOp wrote on the target machine"
        )
    problem = chooser.problem
    theirs = plain_architecture(validators.get("GCN_ARCH_NAME", ""))
    if theirs and problem.device.architecture not in ("", theirs):
        raise InputError(
            f"the selector is for {problem.device.architecture}, the validators for {theirs}"
        )
    revision = validators.get("HIPBLASLT_VERSION", "").partition("-")[2]
    builds = {"hipBLASLt": (problem.device.revision, revision)}
    kernels = chooser.timings.solutions if chooser.timings else ()
    if any(kernel.name.startswith("Gemm_Rocblas_") for kernel in kernels):
        builds["rocBLAS"] = problem.build.rpartition("+")[2], validators.get("ROCBLAS_VERSION", "")
    for library, (ours, theirs) in builds.items():
        if not revisions_agree(ours, theirs):
            raise InputError(
                f"the selector was timed with {library} {ours}, but this PyTorch uses {theirs}, in "
                "which an index names another solution; time the build that PyTorch uses"
            )


def _type_names(call: Call) -> list[str | None]:
    """Return PyTorch's names for the types of A, B, the output and the bias."""
    types = operand_arguments(call.problem, call.arguments)
    names = [types[f"{operand}_type"] for operand in "abd"]
    names.append(call.arguments.get("bias_type", types["d_type"]))
    return [_TYPES.get(bench_spelling(name, call.problem.device.architecture)) for name in names]


def key_of(call: Call, validators: Mapping[str, str]) -> Key | None:
    """Return the key under which PyTorch looks up a call, or None if no operator makes it."""
    m, n, batch, k = call.size
    words, transposes = epilogue.words(call.problem.epilogue), call.problem.transposes
    a, b, out, bias = _type_names(call)
    is_batched = batch > 1 or call.problem.family.startswith("GemmStridedBatched")
    signature = f"{transposes.lower()}_{m}_{n}_{k}" + (f"_B_{batch}" if is_batched else "")
    if not _is_old(validators):
        signature += "_ld_{}_{}_{}".format(*call.leading_dimensions)
    if not (a and b and out) or words - _IN_AN_OPERATOR or (is_batched and words - {"xf32"}):
        return None
    if words & {"scaled", "scaled-vector"} or element_type(a).bytes == 1:
        if not _is_old(validators):
            row_wise = int("scaled-vector" in words)
            signature += f"_rw_{row_wise}_bias_{bias if 'bias' in words else None}"
        return f"ScaledGemmTunableOp_{a}_{b}_{out}_{transposes}", signature
    if not a == b == out:
        return None
    kind = "GemmStridedBatched" if is_batched else "GemmAndBias" if "bias" in words else "Gemm"
    return f"{kind}TunableOp_{'tf32' if 'xf32' in words else a}_{transposes}", signature


def seen_to_run(chooser: Chooser, call: Call, key: Key) -> Choice | None:
    """Return the best solution that was timed at this size, with these types and this epilogue."""
    timed, choice = chooser.problem, chooser.measured.get(call.size)
    if epilogue.words(timed.epilogue) != epilogue.words(call.problem.epilogue):
        return None
    if "TunableOp" in timed.family and "_ld_" in key[1]:  # It tuned each layout by itself.
        if call.size in chooser.by_strides:
            choice = chooser.by_strides[call.size].get(call.leading_dimensions)
        elif not call.is_packed:  # Cards of earlier releases do not record the layouts.
            return None
    else:
        packed = call._replace(arguments={}).leading_dimensions
        pairs = zip(call.leading_dimensions, packed, strict=True)
        if any(own != least and own >= _SAFE_LEADING_DIMENSION for own, least in pairs):
            return None
    if choice and choice.kernel.index is None and timed.family != key[0]:
        return None  # rocBLAS numbers its solutions anew for each operator.
    return choice


def shared_winner(
    choices: Iterable[Choice | None], key: Key, validators: Mapping[str, str]
) -> Winner:
    """Return the solution for a key. Calls with and without an activation share one key.

    It is `Default` unless all of the key's calls were seen to run one solution.
    """
    transposes = f"{key[0][-2:]}_" if _is_old(validators) else ""

    def name(choice: Choice | None) -> str:
        if choice is None or choice.kernel.index is None:
            return choice.kernel.name if choice else DEFAULT
        return f"Gemm_Hipblaslt_{transposes}{choice.kernel.index}"

    first, *others = set(map(name, choices))
    return Winner() if others else Winner(first)


def measured_rows(files: Iterable[TunableFile]) -> dict[Key, TunableRow]:
    """Return the rows that hold a tuning run's result. PyTorch uses the first row of a key.

    `Default` is such a result if it has a time, since it then beat every other candidate.
    """
    rows: dict[Key, TunableRow] = {}
    for row in (row for file in files for row in file.rows):
        is_tuned = row.winner != DEFAULT or re.search("[1-9]", row.time)
        if row.winner and is_tuned:
            rows.setdefault((row.operator, row.signature), row)
    return rows


def is_beaten(row: TunableRow, chooser: Chooser | None) -> bool:
    """Return whether the selector's own timings show a faster solution than this row's."""
    return chooser is not None and chooser.beats(row.call, winner_kernel(row.winner).index)


def kept_winner(row: TunableRow) -> Winner:
    """Return a row's own winner. A time that a spreadsheet wrote with a comma gets its point."""
    time = row.time.replace(",", ".")
    return Winner(row.winner, time if re.fullmatch(r"[\d.]+(?:[eE][-+]?\d+)?", time) else "0")


def _line(fields: Sequence[str]) -> str:
    for field in fields:
        if field and not _TUNABLEOP_FIELD.fullmatch(field):
            raise InputError(f"a result file cannot hold {quote(field)}")
    return ",".join(fields) + "\n"


def encode_tunableop(validators: Mapping[str, str], winners: Mapping[Key, Winner]) -> bytes:
    """Return the file's content."""
    lines = [f"Validator,{name},{value}\n" for name, value in validators.items()]
    return "".join(lines + [_line((*key, *winner)) for key, winner in winners.items()]).encode()


log = logging.getLogger(__name__)

Named = Sequence[tuple[str, Selector]]
Served = tuple[Call, Chooser | None]  # A call, and the selector for its problem type.


class Encoded(NamedTuple):
    """A file's content, and what it covers."""

    content: bytes
    rows: int  # The rows that name a solution.
    left: int  # The calls that are left to the library's own choice.


def _read(workload: Sources | None) -> Workload | None:
    if workload is None:
        return None
    read = read_workload(workload)
    warn_about(() if isinstance(workload, Workload) else read.notes)
    return read


def _workspace(given: int | str | None, selectors: Named, workload: Workload | None) -> int:
    """Return the workspace that is given, or else the least that any caller is known to give."""
    if given is not None:
        return as_bytes(given)
    logged = None if workload is None else workload.least_workspace()
    known = callers_workspace(selector for _, selector in selectors)
    return min(x for x in (LEAST_WORKSPACE, logged, *known) if x is not None)


def _choosers(selectors: Named, library: PathLike | None, workspace: int) -> list[Chooser]:
    """A selector that cannot be exported is left out with a warning, unless none can be."""
    stock = None if library is None else open_library(library).source
    found, faults = [], []
    for name, selector in selectors:
        try:
            found.append(chooser(selector, stock, workspace))
        except InputError as error:
            faults.append(f"{name}: {error}")
    if not found:
        raise InputError("\n".join(faults))
    for fault in faults:
        log.warning("%s; it is left out", fault)
    if len(gpus := {x.problem.device.architecture for x in found} - {""}) > 1:
        raise InputError(
            f"a file serves one GPU, but the selectors are for {', '.join(sorted(gpus))}"
        )
    return found


def _serving(call: Call, offered: Sequence[Chooser]) -> Chooser | None:
    """Return the selector for a call, preferring one that was timed on just such calls."""
    operands = Problem(call.problem.transposes, call.problem.types)
    wanted = epilogue.words(call.problem.epilogue)

    def distance(own: Chooser) -> tuple[int, bool, bool]:
        other_words = len(epilogue.words(own.problem.epilogue) ^ wanted)
        return other_words, call.size not in own.measured, own.problem.family != call.problem.family

    fitting = (
        own
        for own in offered
        if operands.is_compatible(own.problem)
        and epilogue.serves(own.problem.epilogue or epilogue.PLAIN, call.problem.epilogue)
    )
    return min(fitting, key=distance, default=None)


def _calls(workload: Workload | None, offered: Sequence[Chooser]) -> Iterator[Served]:
    """Yield a workload's calls, or the measured ones. An untyped size is for every selector."""
    if workload is None:
        yield from ((call, own) for own in offered for call in own.measured_calls())
        return
    for call in workload.distinct_calls():
        problem = call.problem
        if not (problem.transposes and problem.types):
            agreeing = [x for x in offered if problem.is_compatible(x.problem)]
            yield from ((call._replace(problem=problem | x.problem), x) for x in agreeing)
        else:
            own = _serving(call, offered)
            device = (own or offered[0]).problem.device
            yield call._replace(problem=replace(problem, device=problem.device | device)), own


def _files(workload: Sources | None) -> list[Path]:
    """Return the workload's files, which may hold winners of their own."""
    sources = workload if isinstance(workload, list | tuple) else [workload]
    return [path for x in sources if isinstance(x, str | os.PathLike) for path in text_files(x)]


def _warn_of_runners_up(choices: Iterable[Choice]) -> None:
    if count := sum(choice.is_runner_up for choice in choices):
        log.warning(
            "at %d sizes the fastest kernel may need more than %s, or cannot be asked for by its "
            "index alone; the next best is used",
            count,
            option("workspace"),
        )


def _warn_of_another_build(path: Path) -> None:
    log.warning("%s: its winners are of another build, so only its calls are used", path)


def _revision(offered: Sequence[Chooser], given: str | None) -> str:
    known = list(filter(None, (given, *(x.problem.device.revision for x in offered))))
    for other in known[1:]:
        if not revisions_agree(known[0], other):
            raise InputError(
                f"a selector was timed with hipBLASLt {other}, and an index names another solution "
                f"in {known[0]}; time that build, or match by name with {option('library')}"
            )
    return known[0].strip() if known else ""


def _own_override_rows(files: Iterable[Path], revision: str) -> Iterator[OverrideRow]:
    for path in files:
        with within(path):
            rows = read_override(path)
        if all(revisions_agree(revision, x.call.problem.device.revision) for x in rows):
            yield from rows
        else:
            _warn_of_another_build(path)


def override_file(
    selectors: Named,
    *,
    workload: Sources | None = None,
    revision: str | None = None,
    library: PathLike | None = None,
    workspace: int | str | None = None,
) -> Encoded:
    """Return hipBLASLt's override file. It checks each row's solution, so a prediction is safe."""
    read = _read(workload)
    offered = _choosers(selectors, library, _workspace(workspace, selectors, read))
    calls, revision = list(_calls(read, offered)), _revision(offered, revision)
    chosen = [(call, choice) for call, own in calls if own and (choice := own.best(call))]
    ours, theirs = defaultdict(list), defaultdict(list)
    for call, choice in sorted(chosen, key=lambda pair: -pair[0].number):
        if row := override_row(call, choice):
            ours[override_key(row.call)].append(row)
    for row in _own_override_rows(_files(workload), revision):
        theirs[override_key(row.call)].append(row)

    def is_beaten(row: OverrideRow) -> bool:
        own = _serving(row.call, offered)
        return (
            override_key(row.call) in ours and own is not None and own.beats(row.call, row.solution)
        )

    # Older versions try only one row of a key, so the most frequent call gets it.
    rows = {key: own[:1] for key, own in ours.items()}
    kept = {key: own for key, own in theirs.items() if not all(map(is_beaten, own))}
    if not (rows := rows | kept):
        raise InputError(
            "no call is of a selector's problem type and near its measured sizes, with a solution "
            "of hipBLASLt's, so there is nothing to override"
        )
    if shared := sum(len({x.solution for x in ours[key]}) > 1 for key in ours.keys() - kept.keys()):
        log.warning(
            "at %d sizes, calls that differ in strides or epilogue have different winners, but an "
            "override file cannot tell them apart; the most frequent call's winner is used",
            shared,
        )
    _warn_of_runners_up(choice for _, choice in chosen)
    left = sum(override_key(call) not in rows for call, _ in calls)
    content = encode_override((row for own in rows.values() for row in own), revision)
    return Encoded(content, len(rows), left)


def _tunable(path: PathLike) -> TunableFile:
    with within(path):
        return read_tunableop(path)


def _warn_of_doubts(offered: Sequence[Chooser], choices: Sequence[Choice]) -> None:
    if any(not x.problem.device.revision for x in offered):
        log.warning(
            "the build that was timed is not on record. If this PyTorch has a hipBLASLt of its "
            "own, these indices name other solutions, and results can be silently wrong"
        )
    if unbounded := sum(not choice.is_bounded for choice in choices):
        log.warning(
            "%d rows name a kernel whose workspace is unknown. Pass %s to check it, or give "
            "PyTorch more than the benchmark had: HIPBLASLT_WORKSPACE_SIZE=%d for its default",
            unbounded,
            option("library"),
            BENCH_WORKSPACE // 1024 + 1,
        )


def _keyed(
    workload: Workload | None,
    listed: Sequence[TunableFile],
    offered: Sequence[Chooser],
    validators: dict[str, str],
) -> dict[Key, list[Served]]:
    """Group the calls by PyTorch's key. Keys that PyTorch wrote itself are copied as they are."""
    keyed = defaultdict(list)
    rows = [row for file in listed for row in file.rows]
    for row in rows:
        keyed[row.operator, row.signature].append((row.call, _serving(row.call, offered)))
    copied = {row.call.problem.family for row in rows}
    for call, own in _calls(workload, offered):
        if call.problem.family not in copied and (key := key_of(call, validators)):
            keyed[key].append((call, own))
    return keyed


def _own_tunable_rows(
    files: Mapping[Path, TunableFile], validators: Mapping[str, str]
) -> dict[Key, TunableRow]:
    """Return the user's measured winners that hold under these validators."""
    usable = []
    for path, file in files.items():
        if has_same_solutions(file.validators, validators):
            usable.append(file)
        elif measured_rows([file]):
            _warn_of_another_build(path)
    return measured_rows(usable)


def tunableop_file(
    selectors: Named,
    *,
    workload: Sources | None = None,
    validators: PathLike | None = None,
    library: PathLike | None = None,
    workspace: int | str | None = None,
) -> Encoded:
    """Return TunableOp's result file. By default its validators are the workload's own."""
    read = _read(workload)
    # PyTorch refuses a kernel that needs all of its workspace.
    offered = _choosers(selectors, library, max(_workspace(workspace, selectors, read) - 1, 0))
    listed = {path: _tunable(path) for path in _files(workload)}
    files = listed if validators is None else {Path(validators): _tunable(validators)} | listed
    stated = (file.validators for file in files.values() if file.validators or validators)
    target = next(stated, {})
    keyed = _keyed(read, list(listed.values()), offered, target)
    for own in offered:
        check_build(target, own)
    theirs = _own_tunable_rows(files, target)
    kept = {
        key
        for key, row in theirs.items()
        if key not in keyed or not is_beaten(row, _serving(row.call, offered))
    }
    winners, chosen = {}, []
    for key, calls in keyed.items():
        choices = [seen_to_run(own, call, key) if own else None for call, own in calls]
        winners[key] = shared_winner(choices, key, target)
        chosen += [choice for choice in choices if choice and key not in kept]
    for key, row in theirs.items():
        if key in kept or winners[key].name == DEFAULT:
            winners[key] = kept_winner(row)
    if not chosen and not kept:
        log.warning(
            "no call was timed with its own size, types and epilogue, so none gets our pick"
        )
    if chosen:
        _warn_of_doubts(offered, chosen)
    _warn_of_runners_up(chosen)
    left = sum(winner.name == DEFAULT for winner in winners.values())
    return Encoded(encode_tunableop(target, winners), len(winners) - left, left)
