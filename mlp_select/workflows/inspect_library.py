"""Summarise an installed or a deployed library as plain data."""

from typing import Any

from mlp_select.files.text import PathLike
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.workspace import BENCH_WORKSPACE
from mlp_select.store.library import installed
from mlp_select.tensile.stock import StockLibrary, open_library
from mlp_select.tensile.stock.call import parse_problem
from mlp_select.tensile.stock.catalogue import count_solutions, entries
from mlp_select.tensile.stock.folder import export_line, top_name
from mlp_select.tensile.stock.staleness import emptied, staleness

Summary = dict[str, Any]


def _shards(stock: StockLibrary, architecture: str, wanted: Problem) -> list[Summary]:
    if stock.manifest and not stock.path_of(architecture, top_name(architecture)).exists():
        return []  # Its links lead to an install that is gone.
    summaries = []
    for problem, name in entries(stock, architecture):
        if wanted.agrees_with(problem):
            path = stock.path_of(architecture, name)
            summaries.append(
                {
                    "problem_type": problem.type_label,
                    "gpu": " ".join((problem.gpu_label, *problem.device.names)),
                    "shard": name,
                    "kernels": count_solutions(path) if path.exists() else None,
                }
            )
    return summaries


def _deployment(stock: StockLibrary, install: PathLike | None) -> Summary | None:
    if (manifest := stock.manifest) is None:
        return None
    source = None if install is None else open_library(install)
    changes = staleness(stock, source)
    return {
        **manifest.details,
        "library": str(manifest.library),
        "patched": list(manifest.patched),
        "stale": bool(changes),
        "changes": changes,
        "only_unsafe": bool(changes) and changes == emptied(stock, source),
        "line": None if changes else export_line(next(iter(stock.folders.values()))),
    }


def summarise_library(
    stock: StockLibrary, problem_type: str | None, gpu: str | None, install: PathLike | None = None
) -> Summary:
    """List a library's shards and, for one problem type, its kernels.

    A deployed folder is also checked by content, against `install` if that is given.
    """
    deployment = _deployment(stock, install)
    given = parse_problem(problem_type, gpu)
    architectures = [stock.architecture(given.gpu)] if given.gpu else list(stock.folders)
    wanted = Problem(given.transposes, given.types).on(cu_count=given.device.cu_count)
    shards = [x for architecture in architectures for x in _shards(stock, architecture, wanted)]
    counts = {x["shard"]: x["kernels"] or 0 for x in shards}
    summary = {
        "kind": "library",
        "devices": list(dict.fromkeys(x["gpu"] for x in shards)),
        "problem_types": list(dict.fromkeys(x["problem_type"] for x in shards)),
        "sizes": 0,
        "kernels": sum(counts.values()),
        "shards": shards,
        "stale": bool(deployment and deployment["stale"]),
        "deployment": deployment,
    }
    if given.transposes and given.types and len(architectures) == 1:
        kernels = installed(stock, given, BENCH_WORKSPACE).solutions
        summary["solutions"] = [{"index": x.index, "name": x.plain_name} for x in kernels]
    return summary
