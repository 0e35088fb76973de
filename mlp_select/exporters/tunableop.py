"""The result file of PyTorch's TunableOp.

A row whose solution cannot run its size leaves the output unwritten, and nothing reports that. So
a row names a solution only where that was seen to run the very call, and is `Default` otherwise.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from mlp_select.data.readers.tunableop import TunableFile
from mlp_select.errors import InputError, option, quote
from mlp_select.exporters.choices import (
    Call,
    Choice,
    Chooser,
    is_same_revision,
    is_tunableop_name,
    leading_dimensions,
)
from mlp_select.gemm import epilogue
from mlp_select.gemm.elements import bench_spelling, element_type, labels_in
from mlp_select.gemm.labels import plain_architecture

DEFAULT = "Default"

Key = tuple[str, str]  # an operator, and the signature of its parameters

_TYPES = {"f32_r": "float", "f64_r": "double", "f16_r": "Half", "bf16_r": "BFloat16"}
_TYPES |= {"f8_r": "Float8_e4m3fn", "f8_fnuz_r": "Float8_e4m3fnuz"}
_TYPES |= {"bf8_r": "Float8_e5m2", "bf8_fnuz_r": "Float8_e5m2fnuz"}
_IN_AN_OPERATOR = {"bias", "relu", "gelu", "scaled", "scaled-vector", "xf32"}
_FIRST_WITH_LEADING_DIMENSIONS = (2, 7)
# Kernels were timed on packed operands. Below this, no other layout passes an address limit.
_SAFE_LEADING_DIMENSION = 1 << 20
_FIELD = re.compile(r'[^\s,"]+')  # PyTorch splits at commas, and neither trims nor unquotes


def _is_old(validators: Mapping[str, str]) -> bool:
    version = tuple(map(int, re.findall(r"\d+", validators["PT_VERSION"])[:2]))
    return version < _FIRST_WITH_LEADING_DIMENSIONS


def check_build(validators: Mapping[str, str], chooser: Chooser) -> None:
    """An index of another build names some other solution."""
    if "PT_VERSION" not in validators:
        raise InputError(
            "PyTorch ignores a result file without its own Validator lines; pass "
            f"{option('validators')} with a result file that TunableOp wrote on the target machine"
        )
    theirs = plain_architecture(validators.get("GCN_ARCH_NAME", ""))
    if theirs and chooser.problem.gpu not in ("", theirs):
        raise InputError(f"the selector is for {chooser.problem.gpu}, the validators for {theirs}")
    ours = chooser.problem.device.revision
    theirs = validators.get("HIPBLASLT_VERSION", "").partition("-")[2]
    if not is_same_revision(ours, theirs):
        raise InputError(
            f"the selector was timed with hipBLASLt {ours}, but this PyTorch uses {theirs}, in "
            "which an index names another solution; time the build that PyTorch uses"
        )


def _type_names(call: Call) -> list[str | None]:
    """PyTorch's, for A, B, the output and the bias."""
    a, b, out = (bench_spelling(x, call.problem.gpu) for x in labels_in(call.problem.types))
    usual = {"a_type": a, "b_type": b, "d_type": out, "bias_type": out}
    logged = (call.arguments.get(name, x) for name, x in usual.items())
    return [_TYPES.get(bench_spelling(x, call.problem.gpu)) for x in logged]


def key_of(call: Call, validators: Mapping[str, str]) -> Key | None:
    """None for a call that no operator makes."""
    m, n, batch, k = call.size
    words, transposes = epilogue.words(call.problem.epilogue), call.problem.transposes
    a, b, out, bias = _type_names(call)
    signature = f"{transposes.lower()}_{m}_{n}_{k}" + (f"_B_{batch}" if batch > 1 else "")
    if not _is_old(validators):
        signature += "_ld_{}_{}_{}".format(*leading_dimensions(call))
    if not (a and b and out) or words - _IN_AN_OPERATOR or (batch > 1 and words - {"xf32"}):
        return None
    if words & {"scaled", "scaled-vector"} or element_type(a).bytes == 1:
        if not _is_old(validators):
            row_wise = int("scaled-vector" in words)
            signature += f"_rw_{row_wise}_bias_{bias if 'bias' in words else None}"
        return f"ScaledGemmTunableOp_{a}_{b}_{out}_{transposes}", signature
    if not a == b == out:
        return None
    kind = "GemmStridedBatched" if batch > 1 else "GemmAndBias" if "bias" in words else "Gemm"
    return f"{kind}TunableOp_{'tf32' if 'xf32' in words else a}_{transposes}", signature


def seen_to_run(chooser: Chooser, call: Call, key: Key) -> Choice | None:
    """The best solution that was timed at this size, with these types and this epilogue."""
    timed = chooser.problem
    if epilogue.words(timed.epilogue) != epilogue.words(call.problem.epilogue):
        return None
    packed = leading_dimensions(call._replace(arguments={}))
    pairs = zip(leading_dimensions(call), packed, strict=True)
    if any(own != least and own >= _SAFE_LEADING_DIMENSION for own, least in pairs):
        return None
    choice = chooser.measured.get(call.size)
    if choice and choice.kernel.index is None and timed.family != key[0]:
        return None  # rocBLAS numbers its solutions for each operator
    return choice


def _name(choice: Choice, key: Key, validators: Mapping[str, str]) -> str:
    if choice.kernel.index is None and is_tunableop_name(choice.kernel.name):
        return choice.kernel.name
    transposes = f"{key[0][-2:]}_" if _is_old(validators) else ""
    return f"Gemm_Hipblaslt_{transposes}{choice.kernel.index}"


def winners(chosen: Iterable[tuple[Key, Choice | None]], theirs: TunableFile) -> dict[Key, str]:
    """Calls with and without an activation share a key, so they must agree on its solution.

    Where we have none, the one that PyTorch itself found is kept.
    """
    names: dict[Key, set[str]] = defaultdict(set)
    for key, choice in chosen:
        names[key].add(_name(choice, key, theirs.validators) if choice else DEFAULT)
    tuned = {(x.operator, x.signature): x.winner for x in reversed(theirs.rows)}
    kept = {key: name for key, name in tuned.items() if is_tunableop_name(name)}
    return {
        key: min(own) if len(own) == 1 and own != {DEFAULT} else kept.get(key, DEFAULT)
        for key, own in names.items()
    }


def _line(fields: Sequence[str]) -> str:
    for field in fields:
        if field and not _FIELD.fullmatch(field):
            raise InputError(f"a result file cannot hold {quote(field)}")
    return ",".join(fields) + "\n"


def encode_tunableop(validators: Mapping[str, str], names: Mapping[Key, str]) -> bytes:
    """PyTorch does not use a row's time."""
    lines = [f"Validator,{name},{value}\n" for name, value in validators.items()]
    return "".join(lines + [_line((*key, name, "0")) for key, name in names.items()]).encode()
