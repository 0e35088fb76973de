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
    from mlp_select.problems.space import Space

log = logging.getLogger(__name__)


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
        Path | None, Option(help="A file of kernels, as for `tune --command`. Suggests pairs.")
    ] = None,
    constraints: flags.Constraints = None,
    data: Annotated[
        list[str] | None, Option(help="The timings so far. Suggests pairs. Repeatable.")
    ] = None,
    dims: flags.Dims = None,
    problem_type: flags.ProblemType = None,
    gpu: flags.Gpu = None,
    json: flags.Json = False,
) -> None:
    """Name the sizes, or the pairs of size and kernel, most worth benchmarking next."""
    from mlp_select.tuning.suggest import suggest_from_files

    space, sizes, pairs = suggest_from_files(
        selector,
        count,
        workload=workload,
        kernels=kernels,
        constraints=constraints or (),
        data=data,
        dims=dims,
        problem_type=problem_type,
        gpu=gpu,
    )
    if sizes is None:
        _print_pairs(pairs, space, json)
    else:
        _print_sizes(sizes, space, json)
    found, what = (len(pairs), "pairs") if sizes is None else (len(sizes), "sizes")
    if found < count:
        log.warning("there are only %d unmeasured %s to suggest", found, what)
