"""Write the file for `HIPBLASLT_TUNING_OVERRIDE_FILE`.

ROCm 6.4 reads exactly 37 fields by position, and later versions need a header above every row.
This layout suits both, since 6.4 drops a header, whose sizes are not numbers.
"""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mlp_select.errors import InputError, option, quote, within
from mlp_select.exporters.choices import (
    Choice,
    Chooser,
    Encoded,
    Named,
    calls_in,
    choosers,
    least_workspace,
    served_calls,
    serving,
    warn_of_another_build,
    warn_of_runners_up,
    workload_files,
)
from mlp_select.files.text import PathLike, read_lines
from mlp_select.problems import epilogue
from mlp_select.problems.problem_type import revisions_agree
from mlp_select.rocm.bench_output import (
    HEADER,
    OVERRIDE_KEY,
    TUNING_FILE,
    TUNING_FILE_COLUMNS,
    parse_bench,
)
from mlp_select.rocm.call import Call, operand_arguments
from mlp_select.workloads.workload import Sources

log = logging.getLogger(__name__)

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
            warn_of_another_build(path)


def override_file(
    selectors: Named,
    *,
    workload: Sources | None = None,
    revision: str | None = None,
    library: PathLike | None = None,
    workspace: int | str | None = None,
) -> Encoded:
    """Return hipBLASLt's override file. It checks each row's solution, so a prediction is safe."""
    read = calls_in(workload)
    offered = choosers(selectors, library, least_workspace(workspace, selectors, read))
    calls, revision = list(served_calls(read, offered)), _revision(offered, revision)
    chosen = [(call, choice) for call, own in calls if own and (choice := own.best(call))]
    ours, theirs = defaultdict(list), defaultdict(list)
    for call, choice in sorted(chosen, key=lambda pair: -pair[0].number):
        if row := override_row(call, choice):
            ours[override_key(row.call)].append(row)
    for row in _own_override_rows(workload_files(workload), revision):
        theirs[override_key(row.call)].append(row)

    def is_beaten(row: OverrideRow) -> bool:
        own = serving(row.call, offered)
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
    warn_of_runners_up(choice for _, choice in chosen)
    left = sum(override_key(call) not in rows for call, _ in calls)
    content = encode_override((row for own in rows.values() for row in own), revision)
    return Encoded(content, len(rows), left)
