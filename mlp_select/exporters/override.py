"""Write the file for `HIPBLASLT_TUNING_OVERRIDE_FILE`.

ROCm 6.4 reads exactly 37 fields by position, and later versions need a header above every row.
This layout suits both, since 6.4 drops a header, whose sizes are not numbers.
"""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from mlp_select.errors import InputError, option, quote
from mlp_select.exporters.choices import Choice
from mlp_select.files.text import read_lines
from mlp_select.problems import epilogue
from mlp_select.rocm.bench_output import (
    HEADER,
    OVERRIDE_KEY,
    TUNING_FILE,
    TUNING_FILE_COLUMNS,
    parse_bench,
)
from mlp_select.rocm.call import Call, operand_arguments

_FIELD = re.compile(r"[\w.+:-]+", re.ASCII)  # The format has no quoting.
_HEADER = ",".join(TUNING_FILE_COLUMNS)


class OverrideRow(NamedTuple):
    """One row of the file."""

    call: Call
    solution: int  # Its index.
    text: str  # The header and the row, each with a line end.


def _field(name: str, value: object) -> str:
    if not _FIELD.fullmatch(str(value)):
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
