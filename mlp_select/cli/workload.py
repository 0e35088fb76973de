"""The command `mlp-select workload`."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mlp_select.cli import flags, output
from mlp_select.files.table import Table

_MOST_PRINTED = 40  # The table has no more rows than this.
_FEW_COUNTS = 4  # A shape with more token counts than this has one row for all of them.


def _by_shape(rows: Sequence[Mapping[str, Any]]) -> list[list[Mapping[str, Any]]]:
    """Group the sizes that differ only in N, if they are many. The heaviest group comes first."""
    shapes = defaultdict(list)
    for x in rows:
        shapes[x["problem_type"], x["m"], x["batch"], x["k"], x["layer"]].append(x)
    split = ([own] if len(own) > _FEW_COUNTS else [[x] for x in own] for own in shapes.values())
    groups = [group for own in split for group in own]
    return sorted(groups, key=lambda group: -sum(x["share"] for x in group))


def _cells(group: Sequence[Mapping[str, Any]]) -> list[object]:
    first, counts = group[0], sorted(x["n"] for x in group)
    n = counts[0] if len(counts) == 1 else f"{len(counts)} from {counts[0]} to {counts[-1]}"
    share, calls = (sum(x[name] for x in group) for name in ("share", "calls"))
    size = (first["m"], n, first["batch"], first["k"])
    return [f"{share:.1%}", first["problem_type"], *size, calls, first["layer"] or ""]


def _print_table(summary: Mapping[str, Any]) -> None:
    groups = _by_shape(summary["rows"])
    header = ["share", "problem type", "M", "N", "batch", "K", "calls"]
    header += ["layer"] * any(row["layer"] for row in summary["rows"])
    cells = [_cells(group)[: len(header)] for group in groups[:_MOST_PRINTED]]
    output.print_table(Table(header, cells, left=(1, 7)))
    if rest := [row for group in groups[_MOST_PRINTED:] for row in group]:
        print(f"{len(rest):,} more sizes have {sum(x['share'] for x in rest):.1%} of the work.")
    if len(cells) < summary["sizes"]:
        print("--csv lists every size.")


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
    from mlp_select.workloads.tokens import MOST_DECODE_TOKENS
    from mlp_select.workloads.workload import (
        heaviest_first,
        read_workload,
        summary_of,
        with_decode_advice,
    )
    from mlp_select.workloads.workload_file import plain_csv, write_workload

    if csv and (json or path):
        raise InputError("--csv prints the workload, so it goes with neither --json nor -o")
    read = read_workload(sources, problem_type=problem_type, **model)
    read = read if "decode_weight" in model else with_decode_advice(read)
    warn_about(read.notes)
    summary = summary_of(heaviest_first(read))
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
        if any(note.kind == "mostly_elsewhere" for note in read.notes):
            print("They leave out most of the model's work, which hipBLASLt does not run.")
