"""The command `mlp-select suggest`."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlp_select.cli import flags, output

if TYPE_CHECKING:
    import numpy as np

    from mlp_select.data.timings import Pair
    from mlp_select.model.selector import Selector
    from mlp_select.problems.space import Space

log = logging.getLogger(__name__)


def _selector_or_workload(path: Path, problem_type: str | None, gpu: str | None) -> Selector | None:
    """Load a selector, or return None for a workload. For anything else, fail as `load` does."""
    from mlp_select.errors import InputError
    from mlp_select.storage.loading import load
    from mlp_select.workloads.workload import read_workload

    try:
        return load(path, problem_type=problem_type, gpu=gpu)
    except InputError as error:
        try:
            read_workload(path)
        except InputError:
            raise error from None
    return None


def _by_name(row: Sequence[int] | np.ndarray, space: Space) -> dict[str, object]:
    return dict(zip(space.names, space.decode(row), strict=True))


def _print_sizes(sizes: np.ndarray, space: Space, json: bool) -> None:
    if json:
        output.print_json(sizes.tolist() if space.is_gemm else [_by_name(x, space) for x in sizes])
    elif len(sizes) and space.is_gemm:
        print("- ProblemSizes:", *(f"  - Exact: {size}" for size in sizes.tolist()), sep="\n")
    elif len(sizes):
        output.print_csv([space.names, *map(space.decode, sizes)])


def _print_pairs(pairs: Sequence[Pair], space: Space, json: bool) -> None:
    from mlp_select.tuning.backends.command import request_line

    def record(pair: Pair) -> dict[str, object]:
        assert pair.kernel is not None
        where = {"size": pair.size} if space.is_gemm else {"problem": _by_name(pair.size, space)}
        return {**where, "kernel": pair.kernel.name, "settings": dict(pair.kernel.settings)}

    if json:
        output.print_json(list(map(record, pairs)))
    elif pairs:
        print(*(request_line(pair, space) for pair in pairs), sep="\n")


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
    dims: flags.Dims = None,
    problem_type: flags.ProblemType = None,
    gpu: flags.Gpu = None,
    json: flags.Json = False,
) -> None:
    """Name the sizes, or the pairs of size and kernel, most worth benchmarking next."""
    from mlp_select.data.formats.calls import read_named_calls
    from mlp_select.data.sources import ReadOptions
    from mlp_select.problems.problem_type import Problem
    from mlp_select.problems.space import GEMM
    from mlp_select.tuning.backends.command import read_kernels
    from mlp_select.tuning.suggest import calls_in, suggest, suggest_pairs

    is_table = bool(dims) and selector is not None and selector.is_file()
    loaded = (
        _selector_or_workload(selector, problem_type, gpu) if selector and not is_table else None
    )
    if loaded is None:
        workload = workload or selector
    options = ReadOptions(problem_type=problem_type, gpu=gpu, dims=loaded.space if loaded else dims)
    timed = output.read_and_warn(data, options) if data else None
    known = timed or loaded
    space, calls, listed = known.space if known else GEMM, None, None
    if workload and (names := options.dimensions if space.is_gemm else space.names):
        own, rows, counts = read_named_calls(workload, names)
        space = space | own if known else own
        listed = space.recode(rows, own), counts
    elif workload:
        problem = loaded.problem if loaded else timed.problem if timed else Problem()
        calls = calls_in(workload, problem_type, problem)
        listed = (calls.sizes, calls.calls) if loaded else None

    if kernels or data:
        named = read_kernels(kernels) if kernels else ()
        pairs = suggest_pairs(
            count, timed=timed, kernels=named, workload=calls or listed, space=space
        )
        _print_pairs(pairs, space, json)
        found, what = len(pairs), "pairs"
    else:
        candidates, weights = listed or (None, None)
        if loaded and candidates is not None:  # This names a category that the selector lacks.
            candidates, space = loaded.space.recode(candidates, space), loaded.space
        sizes = suggest(loaded or calls or space, count, candidates=candidates, calls=weights)
        _print_sizes(sizes, space, json)
        found, what = len(sizes), "sizes"
    if found < count:
        log.warning("there are only %d unmeasured %s to suggest", found, what)
