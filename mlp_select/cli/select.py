"""`mlp-select select`."""

from __future__ import annotations

import csv as csvlib
import logging
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlp_select.cli import flags, output
from mlp_select.errors import InputError

if TYPE_CHECKING:
    from mlp_select.workflows.select import Selection
    from mlp_select.workflows.select.network import Pick

log = logging.getLogger(__name__)

_MOST_WARNINGS = 50
_FEW_SIZES = 10  # whose lines fit a pipe's buffer, so that a closed one needs no handling


def _inert(name: str | None) -> str:
    """A spreadsheet runs a cell that starts like a formula, even a quoted one."""
    return f"'{name}" if name and name[0] in "=+-@\t\r" else name or ""


def _print_csv(selection: Selection) -> None:
    writer = csvlib.writer(sys.stdout, quoting=csvlib.QUOTE_NONNUMERIC, lineterminator="\n")
    ranks, more = selection.ranks, ("index", "status") if selection.of_a_build else ()
    ranked = (f"rank{i + 1}" for i in range(ranks))
    writer.writerow(["m", "n", "batch", "k", "kernel", *ranked, *more])
    for pick in selection.picks:
        names = [pick["kernel"], *pick["ranked"], *[""] * ranks][: ranks + 1]
        writer.writerow([*pick["size"], *map(_inert, names), *(pick[key] for key in more)])


def _print(pick: Pick, selection: Selection) -> None:
    kernel = pick["kernel"] or f"({pick.get('status', 'none')})"
    if selection.of_a_build and pick["index"] is not None:
        kernel = f"{pick['index']}  {kernel}"
    print(f"{output.size_label(pick['size'])}  {kernel}")
    for rank, name in enumerate(pick["ranked"] if selection.ranks else ()):
        logit = f"  (logit {pick['logits'][rank]:.2f})" if "logits" in pick else ""
        print(f"  {rank + 1}. {name}{logit}")
    if pick.get("margin") is not None:
        print(f"  margin over the runner-up: {pick['margin']:.2f}")
    for near in pick.get("nearest", ()):
        print(
            f"  nearest measured: {output.size_label(near['size'])}, "
            f"{near['octaves']:.2f} octaves away"
        )


def select(
    selector: flags.SelectorPath,
    sizes: Annotated[
        list[str], Argument(help="MxNxK, MxNxBATCHxK, m=..,n=..,k=.., or files of sizes.")
    ],
    top: Annotated[
        int | None, Option(min=1, help="Also rank this many kernels that can run each size.")
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Show runners-up, margin and nearest measured sizes.")
    ] = False,
    problem_type: flags.ProblemType = None,
    gpu: flags.Gpu = None,
    workspace: Annotated[
        str | None, Option(help="What callers give an installed library. [default: 128MiB]")
    ] = None,
    csv: Annotated[bool, Option("--csv", help="Print the result as CSV.")] = False,
    json: flags.Json = False,
) -> None:
    """Show the kernel that the runtime would launch for each size."""
    from mlp_select.workflows.select import SelectOptions, select

    if csv and (json or explain):
        raise InputError("--csv does not go with --json or --explain")
    selection = select(selector, sizes, SelectOptions(top, explain, problem_type, gpu, workspace))
    if json:
        output.print_json(selection.picks)
    elif csv:
        _print_csv(selection)
    warnings = 0
    for pick in selection.picks:
        if not (json or csv):
            _print(pick, selection)
        for warning in pick["warnings"]:
            warnings += 1
            if warnings <= _MOST_WARNINGS:
                sys.stdout.flush()
                log.warning("%s: %s", output.size_label(pick["size"]), warning)
    if warnings > _MOST_WARNINGS:
        log.warning("and %d more, which --json lists", warnings - _MOST_WARNINGS)


def run_if_plain(arguments: list[str]) -> bool:
    """Run `select PATH SIZE... [--json]` without Typer, and say whether that was the command.

    To convert any argument, Typer imports pydantic, which takes as long as the rest of the job.
    """
    json = arguments[-1:] == ["--json"]
    match arguments[:-1] if json else arguments:
        case ["select", path, *sizes] if not path.startswith("-") and 0 < len(sizes) <= _FEW_SIZES:
            if all(re.fullmatch(r"[\dx]+", size) for size in sizes):
                select(Path(path), sizes, json=json)
                return True
    return False
