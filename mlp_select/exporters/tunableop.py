"""Write the result file of PyTorch's TunableOp.

A row whose solution cannot run its call leaves the output unwritten, and nothing reports that. So
a row names a solution only where that was seen to run the call, and is `Default` otherwise.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mlp_select.data.formats.tunableop import (
    DEFAULT,
    TunableFile,
    TunableRow,
    read_tunableop,
    winner_kernel,
)
from mlp_select.errors import InputError, option, quote, within
from mlp_select.exporters.choices import (
    Choice,
    Chooser,
    Encoded,
    Named,
    Served,
    calls_in,
    choosers,
    least_workspace,
    served_calls,
    serving,
    warn_of_another_build,
    warn_of_runners_up,
    workload_files,
)
from mlp_select.files.text import PathLike
from mlp_select.problems import epilogue
from mlp_select.problems.elements import bench_spelling, element_type
from mlp_select.problems.problem_type import Device, plain_architecture, revisions_agree
from mlp_select.problems.workspace import BENCH_WORKSPACE
from mlp_select.rocm.call import Call, operand_arguments
from mlp_select.workloads.serving import as_served
from mlp_select.workloads.workload import Sources, Workload

log = logging.getLogger(__name__)

Key = tuple[str, str]  # An operator, and the signature of its parameters.

_TYPES = {"f32_r": "float", "f64_r": "double", "f16_r": "Half", "bf16_r": "BFloat16"}
_TYPES |= {"f8_r": "Float8_e4m3fn", "f8_fnuz_r": "Float8_e4m3fnuz"}
_TYPES |= {"bf8_r": "Float8_e5m2", "bf8_fnuz_r": "Float8_e5m2fnuz"}
_TYPES |= {"f32_c": "c10::complex<float>", "f64_c": "c10::complex<double>"}
_IN_AN_OPERATOR = {"bias", "relu", "gelu", "scaled", "scaled-vector", "xf32"}
_FIRST_WITH_LEADING_DIMENSIONS = (2, 7)
# A benchmark times packed operands. Below this, no other layout passes a kernel's address limit.
_SAFE_LEADING_DIMENSION = 1 << 20
_FIELD = re.compile(r'[^\s,"]+')  # PyTorch splits at commas, and neither trims nor unquotes.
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
        if field and not _FIELD.fullmatch(field):
            raise InputError(f"a result file cannot hold {quote(field)}")
    return ",".join(fields) + "\n"


def encode_tunableop(validators: Mapping[str, str], winners: Mapping[Key, Winner]) -> bytes:
    """Return the file's content."""
    lines = [f"Validator,{name},{value}\n" for name, value in validators.items()]
    return "".join(lines + [_line((*key, *winner)) for key, winner in winners.items()]).encode()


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
        keyed[row.operator, row.signature].append((row.call, serving(row.call, offered)))
    copied = {row.call.problem.family for row in rows}
    device = Device(plain_architecture(validators.get("GCN_ARCH_NAME", "")))
    for stated, own in served_calls(workload, offered):
        call = as_served(stated, device)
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
            warn_of_another_build(path)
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
    read = calls_in(workload)
    # PyTorch refuses a kernel that needs all of its workspace.
    offered = choosers(selectors, library, max(least_workspace(workspace, selectors, read) - 1, 0))
    listed = {path: _tunable(path) for path in workload_files(workload)}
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
        if key not in keyed or not is_beaten(row, serving(row.call, offered))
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
    warn_of_runners_up(chosen)
    left = sum(winner.name == DEFAULT for winner in winners.values())
    return Encoded(encode_tunableop(target, winners), len(winners) - left, left)
