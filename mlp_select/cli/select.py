"""`mlp-select select`."""

from __future__ import annotations

import csv as csvlib
import logging
import sys
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument, Option

from mlp_select.cli import flags, output
from mlp_select.errors import InputError

log = logging.getLogger(__name__)

_EXPLAINED = 4  # kernels that `--explain` ranks


def _inert(name: str | None) -> str:
    """A spreadsheet runs a cell that starts like a formula, even a quoted one."""
    return f"'{name}" if name and name[0] in "=+-@\t\r" else name or ""


def _print_csv(picks: Sequence[dict[str, Any]], top: int) -> None:
    writer = csvlib.writer(sys.stdout, quoting=csvlib.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(["m", "n", "batch", "k", "kernel", *(f"rank{i + 1}" for i in range(top))])
    for pick in picks:
        names = [pick["kernel"], *pick["ranked"], *[""] * top][: top + 1]
        writer.writerow([*pick["size"], *map(_inert, names)])


def _print(pick: dict[str, Any], *, ranked: bool) -> None:
    print(f"{output.size_label(pick['size'])}  {pick['kernel'] or '(none)'}")
    for rank, name in enumerate(pick["ranked"] if ranked else ()):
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
    csv: Annotated[bool, Option("--csv", help="Print the result as CSV.")] = False,
    json: flags.Json = False,
) -> None:
    """Show the kernel that the runtime would launch for each size."""
    from mlp_select.store.loading import load
    from mlp_select.workflows.select import describe_picks, read_sizes

    if csv and (json or explain):
        raise InputError("--csv does not go with --json or --explain")
    loaded = load(selector, problem_type=problem_type, gpu=gpu)
    ranks = max(top or _EXPLAINED, 2) if explain else top
    wanted = read_sizes(sizes, loaded.problem, problem_type)
    picks = describe_picks(loaded, wanted, ranks or 1, explain=explain)
    if json:
        output.print_json(picks)
    elif csv:
        _print_csv(picks, min(ranks or 0, len(loaded.kernels)))
    for pick in picks:
        if not (json or csv):
            _print(pick, ranked=ranks is not None)
        for warning in pick["warnings"]:
            sys.stdout.flush()
            log.warning("%s: %s", output.size_label(pick["size"]), warning)
