"""The picks of an installed library, or of shipped logic files."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from mlp_select.gemm.problem import Problem
from mlp_select.gemm.workspace import BENCH_WORKSPACE, as_bytes
from mlp_select.inference.pick_rule import NONE
from mlp_select.store.library import CANNOT_EVALUATE, Library, installed, warn_if_stale
from mlp_select.tensile.stock.call import parse_problem
from mlp_select.tensile.stock.folder import NoSuchProblem, open_library
from mlp_select.workflows.select.network import PickRecord
from mlp_select.workflows.select.request import Request


def _no_pick(size: Sequence[int], status: str, reason: str) -> PickRecord:
    nothing: PickRecord = {"kernel": None, "settings": None, "index": None, "ranked": []}
    return {"size": size, **nothing, "status": status, "warnings": [reason]}


def library_pick(library: Library, size: Sequence[int]) -> PickRecord:
    """Return the library's pick for one size, or the reason why there is none."""
    index = library.lookup.pick(size)
    if index is None:
        return _no_pick(size, "unknown", CANNOT_EVALUATE)
    if index == NONE:
        return _no_pick(size, "none", "the library has no solution for this size")
    kernel = library.lookup.kernel(index)
    found = {"kernel": kernel.name, "settings": dict(kernel.settings), "index": index}
    status, warnings = library.outlook(index, size)
    return {"size": size, **found, "ranked": [kernel.name], "status": status, "warnings": warnings}


def installed_picks(
    folder: Path,
    request: Request,
    problem_type: str | None,
    gpu: str | None,
    workspace: int | str | None,
) -> list[PickRecord]:
    """Look up each size under its own problem type, which the library may not have."""
    warn_if_stale(stock := open_library(folder))
    given = parse_problem(problem_type, gpu)
    limit = next(
        as_bytes(x) for x in (workspace, request.workspace, BENCH_WORKSPACE) if x is not None
    )

    @cache
    def library(problem: Problem) -> Library | NoSuchProblem:
        try:
            return installed(stock, Problem(device=given.device) | problem | given, limit)
        except NoSuchProblem as error:
            return error

    found = list(map(library, request.problems))
    if isinstance(found[0], NoSuchProblem) and not any(isinstance(x, Library) for x in found):
        raise found[0]
    return [
        library_pick(x, size) if isinstance(x, Library) else _no_pick(size, "none", str(x))
        for x, size in zip(found, request.sizes.tolist(), strict=True)
    ]
