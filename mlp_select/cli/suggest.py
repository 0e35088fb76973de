"""`mlp-select suggest`."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlp_select.cli import flags, output

if TYPE_CHECKING:
    from mlp_select.inference.selector import Selector

log = logging.getLogger(__name__)


def _selector_or_workload(path: Path, problem_type: str | None, gpu: str | None) -> Selector | None:
    """None if `path` is a workload. If it is neither, the error is that of a selector."""
    from mlp_select.errors import InputError
    from mlp_select.store.loading import load
    from mlp_select.workloads.workload import read_workload

    try:
        return load(path, problem_type=problem_type, gpu=gpu)
    except InputError as error:
        try:
            read_workload(path)
        except InputError:
            raise error from None
    return None


def suggest(
    selector: Annotated[
        Path | None, Argument(help="A selector or, before there is one, a workload.")
    ] = None,
    count: Annotated[int, Option("--count", "-n", min=1, help="How many sizes or pairs.")] = 20,
    workload: flags.Workload = None,
    kernels: Annotated[
        Path | None, Option(help="A file with a kernel's name on each line. Suggests pairs.")
    ] = None,
    data: Annotated[
        list[str] | None, Option(help="The timings so far. Suggests pairs. Repeatable.")
    ] = None,
    problem_type: flags.ProblemType = None,
    gpu: flags.Gpu = None,
    json: flags.Json = False,
) -> None:
    """Name the sizes, or the pairs of size and kernel, most worth benchmarking next."""
    from mlp_select.gemm.problem import Problem
    from mlp_select.tuning.backends.command import read_kernels, request_line
    from mlp_select.workflows.reading import ReadOptions
    from mlp_select.workflows.suggest import calls_in, suggest, suggest_pairs

    loaded = _selector_or_workload(selector, problem_type, gpu) if selector else None
    if loaded is None:
        workload = workload or selector
    options = ReadOptions(problem_type=problem_type, gpu=gpu)
    timed = output.read_and_warn(data, options) if data else None
    problem = loaded.problem if loaded else timed.problem if timed else Problem()
    calls = calls_in(workload, problem_type, problem) if workload else None

    if kernels or data:
        named = read_kernels(kernels) if kernels else ()
        pairs = suggest_pairs(count, timed=timed, kernels=named, workload=calls)
        lines = list(map(request_line, pairs))
        found: list[object] = [
            {"size": x.size, "kernel": x.kernel and x.kernel.name} for x in pairs
        ]
    else:
        if loaded and calls:
            sizes = suggest(loaded, count, candidates=calls.sizes, calls=calls.calls)
        else:
            sizes = suggest(loaded or calls, count)
        found = sizes.tolist()
        lines = ["- ProblemSizes:", *(f"  - Exact: {size}" for size in found)]
    if len(found) < count:
        what = "pairs" if kernels or data else "sizes"
        log.warning("there are only %d unmeasured %s to suggest", len(found), what)
    if json:
        output.print_json(found)
    elif found:
        print(*lines, sep="\n")
