"""The file for `HIPBLASLT_TUNING_OVERRIDE_FILE`.

ROCm 6.4 reads exactly 37 fields by position, and later versions need a header above every row.
This layout suits both: 6.4 drops the header, whose sizes are not numbers.
"""

import math
import re
from collections.abc import Iterable

from mlp_select.errors import InputError, option, quote
from mlp_select.exporters.choices import Call, Choice, leading_dimensions
from mlp_select.gemm import epilogue
from mlp_select.gemm.elements import bench_spelling, labels_in

_COLUMNS = """transA transB grouped_gemm batch_count m n k alpha lda stride_a beta ldb stride_b ldc
stride_c ldd stride_d a_type b_type c_type d_type compute_type scaleA scaleB scaleC scaleD amaxD
activation_type bias_vector bias_type rotating_buffer hipblaslt-Gflops hipblaslt-GB/s us
solution_index gcnArchName CUs""".split()  # noqa: SIM905
# What the runtime matches a call by. A row also meets calls of that size with another epilogue.
_KEY = (
    "transA",
    "transB",
    "batch_count",
    "m",
    "n",
    "k",
    "a_type",
    "b_type",
    "c_type",
    "compute_type",
)
_FIELD = re.compile(r"[\w.+:-]+", re.ASCII)  # the format has no quoting
_USUAL_COMPUTE = {"f64_r": "f64_r", "i8_r": "i32_r"}

Row = dict[str, object]


def _field(name: str, value: object) -> str:
    if not _FIELD.fullmatch(str(value)):
        raise InputError(f"an override file cannot hold the {name} {quote(value)}")
    return str(value)


def _types(call: Call) -> Row:
    """As the call's own log spells them, where there is one."""
    a, b, out = (bench_spelling(x, call.problem.gpu) for x in labels_in(call.problem.types))
    is_xf32 = "xf32" in epilogue.words(call.problem.epilogue)
    compute = "xf32_r" if is_xf32 else _USUAL_COMPUTE.get(a, "f32_r")
    usual = {"a_type": a, "b_type": b, "c_type": out, "d_type": out, "compute_type": compute}
    types = {name: call.arguments.get(name, x).lower() for name, x in usual.items()}
    compute = types["compute_type"].removeprefix("c_").replace("_fast", "")  # as profiles have it
    return {**types, "compute_type": compute}


def _row(call: Call, choice: Choice) -> Row:
    m, n, batch, k = call.size
    lda, ldb, ldc = leading_dimensions(call)
    speed = choice.speed or 0
    return dict.fromkeys(_COLUMNS, 0) | {
        "transA": call.problem.transposes[0],
        "transB": call.problem.transposes[1],
        **{"m": m, "n": n, "k": k, "batch_count": batch, "alpha": 1},
        **{"lda": lda, "ldb": ldb, "ldc": ldc, "ldd": ldc},
        **_types(call),
        "activation_type": "none",
        "bias_type": "f32_r",
        "hipblaslt-Gflops": f"{speed:.6g}",
        "us": f"{2e-3 * math.prod(call.size) / speed if speed else 0:.6g}",
        "solution_index": choice.kernel.index,
        "gcnArchName": call.problem.gpu or "unknown",
        "CUs": call.problem.device.cu_count or 0,
    }


def override_rows(chosen: Iterable[tuple[Call, Choice]]) -> list[Row]:
    """One row for each key, since older versions try only one: that of the most frequent call."""
    rows: dict[tuple[object, ...], Row] = {}
    for call, choice in sorted(chosen, key=lambda pair: -pair[0].number):
        # Older versions drop the index 0, and no version applies a row to a grouped GEMM.
        if choice.kernel.index and "grouped" not in epilogue.words(call.problem.epilogue):
            row = _row(call, choice)
            rows.setdefault(tuple(row[name] for name in _KEY), row)
    return list(rows.values())


def encode_override(rows: Iterable[Row], revision: str) -> bytes:
    if not revision:
        raise InputError(
            "hipBLASLt ignores an override file that does not name its build, and the selector "
            f"does not know it; pass {option('revision')} with what hipblaslt-bench prints after "
            "'hipBLASLt git version:'"
        )
    lines = [f"Git Version: {_field('revision', revision)}"]
    for row in rows:
        lines += [",".join(_COLUMNS), ",".join(_field(name, row[name]) for name in _COLUMNS)]
    return "".join(f"{line}\n" for line in lines).encode()
