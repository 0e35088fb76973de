"""`mlp-select select`."""

import csv as csvlib
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlp_select.cli import output
from mlp_select.data.readers.calls import parse_size
from mlp_select.data.workload import read_workload
from mlp_select.errors import InputError
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import as_sizes, label
from mlp_select.store.loading import load
from mlp_select.workflows.select import describe_picks

log = logging.getLogger(__name__)

_EXPLAINED = 4


def _sizes(
    arguments: Sequence[str], problem: Problem, problem_type: str | None
) -> Iterator[np.ndarray]:
    if all(re.fullmatch(r"(\w+=)?\d+,?", argument) for argument in arguments):
        arguments = [" ".join(arguments)]  # one size, typed with spaces
    for argument in arguments:
        if os.path.exists(argument):  # noqa: PTH110 (Path.exists raises on a name that is too long)
            workload = read_workload(argument, problem_type=problem_type)
            output.warn_about(workload.notes)
            if others := int((~workload.fits(problem)).sum()):
                log.warning(
                    "%s: %d sizes are not of the selector's %s; see --problem-type",
                    argument,
                    others,
                    problem,
                )
            yield workload.sizes
        else:
            try:
                yield as_sizes([parse_size(argument)])
            except InputError as error:
                raise InputError(f"{argument}: neither a file nor a size: {error}") from None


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
    print(f"{label(pick['size'])}  {pick['kernel'] or '(none)'}")
    for rank, name in enumerate(pick["ranked"] if ranked else ()):
        logit = f"  (logit {pick['logits'][rank]:.2f})" if "logits" in pick else ""
        print(f"  {rank + 1}. {name}{logit}")
    if pick.get("margin") is not None:
        print(f"  margin over the runner-up: {pick['margin']:.2f}")
    for near in pick.get("nearest", ()):
        print(f"  nearest measured: {label(near['size'])}, {near['octaves']:.2f} octaves away")


def run(
    path: Path,
    arguments: Sequence[str],
    top: int | None,
    problem_type: str | None,
    gpu: str | None,
    *,
    explain: bool,
    csv: bool,
    json: bool,
) -> None:
    if csv and (json or explain):
        raise InputError("--csv does not go with --json or --explain")
    selector = load(path, problem_type=problem_type, gpu=gpu)
    sizes = np.concatenate(list(_sizes(arguments, selector.problem, problem_type)))
    ranks = max(top or _EXPLAINED, 2) if explain else top
    picks = describe_picks(selector, sizes, ranks or 1, explain=explain)
    if json:
        output.print_json(picks)
    elif csv:
        _print_csv(picks, min(ranks or 0, len(selector.kernels)))
    for pick in picks:
        if not (json or csv):
            _print(pick, ranked=ranks is not None)
        for warning in pick["warnings"]:
            sys.stdout.flush()
            log.warning("%s: %s", label(pick["size"]), warning)
