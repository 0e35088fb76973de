"""`mlp-select suggest`."""

import logging
from pathlib import Path

from mlp_select.cli import output
from mlp_select.data.workload import read_workload
from mlp_select.errors import InputError
from mlp_select.store.loading import load
from mlp_select.workflows.suggest import suggest

log = logging.getLogger(__name__)


def run(
    path: Path,
    count: int,
    file: Path | None,
    problem_type: str | None,
    gpu: str | None,
    *,
    json: bool,
) -> None:
    selector = load(path, problem_type=problem_type, gpu=gpu)
    if file is None:
        sizes = suggest(selector, count)
    else:
        workload = read_workload(file, problem_type=problem_type)
        output.warn_about(workload.notes)
        fits = workload.fits(selector.problem)
        if not fits.any():
            raise InputError(f"{file}: no call is of the selector's {selector.problem}")
        if not fits.all():
            log.warning(
                "%s: %d sizes are of another problem type, so left out", file, (~fits).sum()
            )
        sizes = suggest(
            selector, count, candidates=workload.sizes[fits], calls=workload.calls[fits]
        )
    if len(sizes) < count:
        log.warning("there are only %d unmeasured sizes to suggest", len(sizes))
    if json:
        output.print_json(sizes.tolist())
    elif len(sizes):
        print("- ProblemSizes:", *(f"  - Exact: {size}" for size in sizes.tolist()), sep="\n")
