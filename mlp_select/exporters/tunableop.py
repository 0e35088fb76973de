"""Write the result file of PyTorch's TunableOp.

A row whose solution cannot run its call leaves the output unwritten, and nothing reports that. So
a row names a solution only where that was seen to run the call, and is `Default` otherwise.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mlp_select.data.formats.tunableop import DEFAULT, TunableFile, TunableRow, winner_kernel
from mlp_select.errors import InputError, option, quote
from mlp_select.exporters.choices import Choice, Chooser
from mlp_select.problems import epilogue
from mlp_select.problems.elements import bench_spelling, element_type
from mlp_select.problems.problem_type import plain_architecture, revisions_agree
from mlp_select.rocm.call import Call, operand_arguments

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
