"""`mlp-select suggest`."""

from __future__ import annotations

import logging
from typing import Annotated

from typer import Option

from mlp_select.cli import flags, output

log = logging.getLogger(__name__)


def suggest(
    selector: flags.SelectorPath,
    count: Annotated[int, Option("--count", "-n", min=1, help="How many sizes.")] = 20,
    workload: flags.Workload = None,
    problem_type: flags.ProblemType = None,
    gpu: flags.Gpu = None,
    json: flags.Json = False,
) -> None:
    """Name the sizes most worth benchmarking next, as a Tensile config takes them."""
    from mlp_select.store.loading import load
    from mlp_select.workflows.suggest import suggest, suggest_for_workload

    loaded = load(selector, problem_type=problem_type, gpu=gpu)
    if workload is None:
        sizes = suggest(loaded, count)
    else:
        sizes = suggest_for_workload(loaded, count, workload, problem_type)
    if len(sizes) < count:
        log.warning("there are only %d unmeasured sizes to suggest", len(sizes))
    if json:
        output.print_json(sizes.tolist())
    elif len(sizes):
        print("- ProblemSizes:", *(f"  - Exact: {size}" for size in sizes.tolist()), sep="\n")
