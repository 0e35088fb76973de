"""The command `mlp-select workload`."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mlp_select.cli import flags, output
from mlp_select.files.table import Table

log = logging.getLogger(__name__)

_MOST_PRINTED = 500  # Rows of the table. A model's default workload has about 300.


def _print_table(summary: Mapping[str, Any]) -> None:
    rows = summary["rows"][:_MOST_PRINTED]
    header = ["share", "problem type", "M", "N", "batch", "K", "calls"]
    cells = [
        [f"{x['share']:.1%}", x["problem_type"], x["m"], x["n"], x["batch"], x["k"], x["calls"]]
        for x in rows
    ]
    if any(row["layer"] for row in rows):
        header.append("layer")
        cells = [[*own, row["layer"] or ""] for own, row in zip(cells, rows, strict=True)]
    output.print_table(Table(header, cells, left=(1, 7)))
    if rest := summary["rows"][_MOST_PRINTED:]:
        share = sum(row["share"] for row in rest)
        print(f"{len(rest):,} more sizes have {share:.1%} of the work; --csv lists them all.")


@flags.with_groups(model=flags.MODEL)
def workload(
    sources: flags.Sources,
    model: dict[str, Any],
    problem_type: flags.ProblemType = None,
    csv: Annotated[
        bool, Option("--csv", help="Print the columns problem_type,m,n,batch,k,calls.")
    ] = False,
    path: Annotated[
        Path | None,
        Option(
            "--output", "-o", help="Write those columns, and any layers and strides, to a file."
        ),
    ] = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """List the GEMMs of logs, traces or a model's config, by their share of the work."""
    from mlp_select.data.notes import warn_about
    from mlp_select.errors import InputError
    from mlp_select.workloads.tokens import MOST_DECODE_TOKENS, decode_advice
    from mlp_select.workloads.workload import heaviest_first, read_workload, summary_of
    from mlp_select.workloads.workload_file import plain_csv, write_workload

    if csv and (json or path):
        raise InputError("--csv prints the workload, so it goes with neither --json nor -o")
    read = read_workload(sources, problem_type=problem_type, **model)
    warn_about(read.notes)
    summary = summary_of(heaviest_first(read))
    is_advised = "decode_weight" in model or any(x.kind == "decode_understated" for x in read.notes)
    if summary["decode_share"] and any(read.arguments) and not is_advised:
        log.warning("%s", decode_advice())
    if path is not None:
        write_workload(read, path, force=force)
    if csv:
        sys.stdout.write(plain_csv(heaviest_first(read)))
    elif json:
        output.print_json({**summary, "file": path and str(path)})
    elif path is not None:
        print(f"Wrote {path}, with {summary['sizes']:,} sizes and {summary['calls']:,} calls.")
    else:
        _print_table(summary)
        print(
            f"\n{summary['sizes']:,} sizes, {summary['calls']:,} calls. Shares are of estimated "
            f"GEMM time; sizes of up to {MOST_DECODE_TOKENS} tokens (N) have "
            f"{summary['decode_share']:.0%}."
        )
