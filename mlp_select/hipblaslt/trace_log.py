"""Read the `[Trace]` lines that hipBLASLt logs with mask 2, or from log level 2 up.

They describe each matrix, but name neither the scale modes nor the solution that ran.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from mlp_select.errors import InputError, quote, within
from mlp_select.gemm.elements import element_type
from mlp_select.hipblaslt.arguments import WORKSPACE, call_problem, call_size
from mlp_select.hipblaslt.call import Call

_ADVICE = "log the calls with HIPBLASLT_LOG_MASK=32 HIPBLASLT_LOG_FILE=calls.%i.log"
_CALL = re.compile(r"\[(Trace|Api)\] ?\[rocblaslt_matmul\]", re.IGNORECASE)
_DESCRIPTION = re.compile(r"\b([ABCD]|compute)desc=\[([^\]]*)\]", re.IGNORECASE)
_POINTER = re.compile(r" \w+Pointer=\w+")
_WORKSPACE = re.compile(r"workSpaceSizeInBytes=(\d{1,18})(?!\d)", re.IGNORECASE)
_TYPES = {"R_16F": "f16_r", "R_16BF": "bf16_r", "R_32F": "f32_r", "R_64F": "f64_r"}
_TYPES |= {"R_8I": "i8_r", "R_32I": "i32_r", "C_32F": "f32_c", "C_64F": "f64_c"}
_COMPUTE_TYPES = {"16F": "f16_r", "32F": "f32_r", "32XF": "xf32_r", "64F": "f64_r", "32I": "i32_r"}
_COMPUTE_TYPES |= {"32F_16F": "f32_f16_r", "32F_16BF": "f32_bf16_r"}
# The arguments that each part of a name such as EPILOGUE_GELU_AUX_BIAS stands for.
_EPILOGUE_PARTS: dict[str, dict[str, str]] = {
    **{part: {} for part in ("ROCBLASLT", "EPILOGUE", "DEFAULT", "EXT")},
    **{part: {"activation_type": part.lower()} for part in ("RELU", "GELU", "SWISH", "CLAMP")},
    "BIAS": {"bias_vector": "true"},
    "AUX": {"use_e": "true"},
}


def is_call(line: str) -> bool:
    """Return whether hipBLASLt logged this line for a call of its matmul."""
    return "][" in line and bool(_CALL.search(line))


def stated_workspace(line: str) -> str | None:
    """Return the bytes of workspace that the line of a call states."""
    found = _WORKSPACE.search(line) if is_call(line) else None
    return found[1] if found else None


def _epilogue(name: str) -> dict[str, str]:
    return {x: y for part in name.split("_") for x, y in _EPILOGUE_PARTS[part].items()}


def _arguments(described: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Translate the descriptions of A, B, C, D and the computation. A gap raises `KeyError`."""
    compute, a, d = described["compute"], described["a"], described["d"]
    call = {f"trans{x}": compute[f"trans{x}"].removeprefix("OP_") for x in "ab"}
    call |= {"m": d["rows"], "n": d["cols"], "k": a["cols" if call["transa"] == "N" else "rows"]}
    call["batch_count"] = d.get("batch_count", "1")
    for operand in "abcd":
        matrix = described[operand]
        call |= {f"{operand}_type": _TYPES[matrix["type"]], f"ld{operand}": matrix["ld"]}
        if "batch_stride" in matrix:
            call[f"stride_{operand}"] = matrix["batch_stride"]
    call["compute_type"] = _COMPUTE_TYPES[compute["computetype"].removeprefix("COMPUTE_")]
    call |= _epilogue(compute["epilogue"])
    if "bias_vector" in call:
        usual = call["d_type"] if element_type(call["d_type"]).bytes > 1 else "f32_r"
        call["bias_type"] = _TYPES.get(compute.get("biastype", ""), usual)
    return call


@lru_cache(maxsize=4096)
def _call(descriptions: tuple[tuple[str, str], ...], scalars: tuple[tuple[str, str], ...]) -> Call:
    described = {
        name.lower(): {x.lower(): y.upper() for x, y in re.findall(r"(\w+)=(\S+)", text)}
        for name, text in descriptions
    }
    try:
        arguments = _arguments(described) | dict(scalars)
    except KeyError as error:  # 8-bit floats end here too, since their scale modes are not logged.
        raise InputError(
            f"a [Trace] line does not tell enough about {quote(error.args[0])}; {_ADVICE}"
        ) from None
    return Call(call_problem(arguments), call_size(arguments), arguments=arguments)


def traced_calls(lines: Iterable[tuple[int, str]]) -> Iterator[Call]:
    """Yield a call for each `[Trace]` line. `[Api]` lines repeat those, with no sizes."""
    has_calls = False
    for number, line in lines:
        if (found := _CALL.search(line)) and found[1].lower() == "trace":
            descriptions = _DESCRIPTION.findall(_POINTER.sub("", line))
            scalars = re.findall(r" (alpha|beta)=(-?[\d.]+)(?!\S)", line)
            if workspace := stated_workspace(line):
                scalars.append((WORKSPACE, workspace))
            with within(f"line {number}"):
                yield _call(tuple(descriptions), tuple(scalars))._replace(line=number)
            has_calls = True
    if not has_calls:
        raise InputError(f"this hipBLASLt log has no sizes; {_ADVICE}")
