"""`mlp-select select`."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlp_select.cli import flags, output
from mlp_select.errors import InputError

if TYPE_CHECKING:
    from mlp_select.evaluation.picks import PickRecord, Selection

log = logging.getLogger(__name__)

_MOST_WARNINGS = 50


def _label(record: PickRecord) -> str:
    """Return a record's problem as it could be typed."""
    if "size" in record:
        return "x".join(map(str, record["size"]))
    return ",".join(f"{name}={value}" for name, value in record["problem"].items())


def _csv_rows(selection: Selection) -> Iterator[list[object]]:
    ranks, more = selection.ranks, ("index", "status") if selection.of_a_build else ()
    yield [*selection.space.names, "kernel", *(f"rank{i + 1}" for i in range(ranks)), *more]
    for pick in selection.picks:
        values = pick.get("size") or pick["problem"].values()
        names = [pick["kernel"], *pick["ranked"], *[""] * ranks][: ranks + 1]
        yield [*values, *names, *(pick[key] for key in more)]


def _print(pick: PickRecord, selection: Selection) -> None:
    kernel = pick["kernel"] or f"({pick.get('status', 'none')})"
    if selection.of_a_build and pick["index"] is not None:
        kernel = f"{pick['index']}  {kernel}"
    if pick.get("status") == "cannot_run":
        kernel += "  (cannot run)"
    print(f"{_label(pick)}  {kernel}")
    for rank, name in enumerate(pick["ranked"] if selection.ranks else ()):
        logit = f"  (logit {pick['logits'][rank]:.2f})" if "logits" in pick else ""
        print(f"  {rank + 1}. {name}{logit}")
    if pick.get("margin") is not None:
        print(f"  margin over the runner-up: {pick['margin']:.2f}")
    for near in pick.get("nearest", ()):
        print(f"  nearest measured: {_label(near)}, {near['octaves']:.2f} octaves away")


def select(
    selector: flags.SelectorPath,
    sizes: Annotated[
        list[str],
        Argument(
            help="Problems, as MxNxK, MxNxBATCHxK or name=value,name=value; or files of them."
        ),
    ],
    top: Annotated[
        int | None, Option(min=1, help="Also rank this many kernels that can run each problem.")
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Show runners-up, margin and nearest measured problems.")
    ] = False,
    problem_type: flags.ProblemType = None,
    gpu: flags.Gpu = None,
    workspace: Annotated[
        str | None,
        Option(help="What callers give an installed library. [default: as logged, or 128MiB]"),
    ] = None,
    csv: Annotated[bool, Option("--csv", help="Print the result as CSV.")] = False,
    json: flags.Json = False,
) -> None:
    """Show the kernel that is picked for each problem."""
    from mlp_select.evaluation.picks import SelectOptions, select

    if csv and (json or explain):
        raise InputError("--csv does not go with --json or --explain")
    selection = select(selector, sizes, SelectOptions(top, explain, problem_type, gpu, workspace))
    if json:
        output.print_json(selection.picks)
    elif csv:
        output.print_csv(_csv_rows(selection))
    warnings = 0
    for pick in selection.picks:
        if not (json or csv):
            _print(pick, selection)
        for warning in pick["warnings"]:
            warnings += 1
            if warnings <= _MOST_WARNINGS:
                sys.stdout.flush()
                log.warning("%s: %s", _label(pick), warning)
    if warnings > _MOST_WARNINGS:
        log.warning("and %d more, which --json lists", warnings - _MOST_WARNINGS)
