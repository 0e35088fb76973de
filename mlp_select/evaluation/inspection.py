"""What `inspect` says of a selector, a library, a workload or benchmark files, as plain data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from mlp_select.data.benchmarks import CANNOT_RUN, SKIPPED, Benchmarks, Roles
from mlp_select.data.formats.detect import NETWORK_YAML, RUNTIME_FILE
from mlp_select.data.formats.reader import (
    Contents,
    NotBenchmarks,
    OnlyCalls,
    Probe,
    UnusableBenchmarks,
)
from mlp_select.data.long_table import UNNAMED, LongTable
from mlp_select.data.notes import Note
from mlp_select.data.read import Dataset
from mlp_select.data.sources import ReadOptions
from mlp_select.errors import InputError, within
from mlp_select.evaluation.scores import share_past_clamp
from mlp_select.files.text import PathLike
from mlp_select.model.selector import Selector
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.space import Space
from mlp_select.problems.workspace import BENCH_WORKSPACE
from mlp_select.rocm.logic_file import export_errors
from mlp_select.rocm.stock.conditions import parse_problem
from mlp_select.rocm.stock.folder import (
    StockLibrary,
    count_solutions,
    emptied,
    entries,
    export_line,
    is_library_folder,
    open_library,
    staleness,
    top_name,
)
from mlp_select.storage.folder import (
    KIND,
    is_selector_folder,
    is_summarised,
    load_folder,
    stored_result,
)
from mlp_select.storage.library import installed
from mlp_select.storage.loading import load, selector_folders
from mlp_select.workloads.sources import is_model_or_trace
from mlp_select.workloads.workload import Workload, read_workload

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
    architectures = (
        [stock.architecture(given.device.architecture)]
        if given.device.architecture
        else list(stock.folders)
    )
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


def _dimensions(space: Space) -> Summary:
    """Return the categories of each named dimension. A whole number has none."""
    return {} if space.is_gemm else {x.name: list(x.categories) for x in space.dimensions}


def summarise_selector(selector: Selector) -> Summary:
    """Describe a selector's problem, kernels, network and scores."""
    general = [kernel.rule.is_general for kernel in selector.solutions]
    return {
        "kind": "selector",
        "problem_type": selector.problem.type_label,
        "gpu": selector.problem.gpu_label,
        "dimensions": _dimensions(selector.space),
        "kernels": len(selector.kernels),
        "kernel_names": list(selector.kernels),
        "kernels_with_size_conditions": general.count(False),
        "blocks": [list(widths) for widths in selector.network.widths],
        "macs": selector.network.macs,
        "sizes": len(selector.provenance.sizes),
        "can_export_logic": selector.space.is_gemm and not export_errors(selector),
        "scores": dict(selector.provenance.scores),
        "metadata": selector.metadata.to_dict(),
    }


def _summarise_selectors(folders: Sequence[Path]) -> Summary:
    for folder in folders:
        load_folder(folder, parameters=False)  # Loading is what validates it.
    return {"kind": KIND, "results": [asdict(stored_result(x, "trained")) for x in folders]}


def _cells(tables: Sequence[LongTable]) -> dict[str, int]:
    return {
        "valid": sum(int(np.count_nonzero(x.speed > 0)) for x in tables),
        "skipped": sum(int(np.count_nonzero(x.speed == SKIPPED)) for x in tables),
        "cannot_run": sum(int(np.count_nonzero(x.speed == CANNOT_RUN)) for x in tables),
        "untried": sum(int(np.count_nonzero(~x.tried())) for x in tables),
    }


def _summarise_table(table: Benchmarks) -> Summary:
    named = np.array([name != UNNAMED for name in table.kernels], bool)
    rows = len(table.sizes)
    return {
        "problem_type": table.problem.type_label,
        "gpu": table.problem.gpu_label,
        "data": table.kind,
        "simulated": table.simulated,
        "dimensions": _dimensions(table.space),
        "sizes": rows,
        "kernels": int(named.sum()),
        "measured_kernels": int((named & (table.speed > 0).any(axis=0)).sum()),
        "kernels_with_parameters": sum(x.parameters is not None for x in table.solutions),
        "general_kernels": int((named & table.general).sum()) if rows else 0,
        "cells": _cells([LongTable.of(table)]),
        **table.roles.to_dict(),
        "past_clamp": share_past_clamp(table.sizes) if rows and table.space.is_gemm else 0.0,
    }


def _summarise_file(file: Contents) -> Summary:
    tables = file.tables
    kernels = {x for raw in tables for x in raw.kernels if x.name != UNNAMED}
    return {
        "path": str(file.path),
        "format": file.format,
        "sizes": len({(raw.problem, *size) for raw in tables for size in raw.sizes.tolist()}),
        "kernels": len(kernels or file.solutions),
        "cells": _cells(tables),
        **Roles.of(raw.roles for raw in tables).to_dict(),
    }


def summarise_tables(
    tables: Sequence[Benchmarks], files: Sequence[Contents] = (), notes: Sequence[Note] = ()
) -> Summary:
    """Describe benchmarks. `sizes` adds up over tables. With none, `kernels` counts solutions."""
    notes = [*notes, *(x for table in tables for x in table.notes)]
    names = {name for table in tables for name in table.kernels} - {UNNAMED}
    return {
        "kind": "benchmarks",
        "sizes": sum(len(table.sizes) for table in tables),
        "kernels": len(names) if tables else sum(len(file.solutions) for file in files),
        **Roles.of(table.roles for table in tables).to_dict(),
        "tables": list(map(_summarise_table, tables)),
        "files": list(map(_summarise_file, files)),
        "notes": [note._asdict() for note in notes],
    }


def _summarise_workload(workload: Workload) -> Summary:
    return {
        "kind": "workload",
        "sizes": len(workload.sizes),
        "kernels": 0,
        "calls": int(workload.calls.sum()),
        "problem_types": dict(Counter(problem.type_label for problem in workload.problems)),
        "notes": [note._asdict() for note in workload.notes],
    }


def holds_selector(path: Path) -> bool:
    """Return whether a path is a selector folder, or a file with a network."""
    if not path.is_file():
        return is_selector_folder(path)
    with within(path):
        return any(x.sniff(Probe(path)) for x in (RUNTIME_FILE, NETWORK_YAML))


def _as_workload(paths: Sequence[str], options: ReadOptions, refusal: NotBenchmarks) -> Summary:
    """Summarise a file as a workload. If that fails, raise `refusal` unless it surely is one."""
    if len(paths) != 1 or not Path(paths[0]).is_file():
        raise refusal
    try:
        return _summarise_workload(read_workload(paths[0], problem_type=options.problem_type))
    except InputError:
        if isinstance(refusal, OnlyCalls):
            raise
        raise refusal from None


def summarise(paths: Sequence[str], **reading: Any) -> Summary:
    """Describe whatever the paths hold, as `mlp-select inspect` does."""
    options = ReadOptions(**reading)
    if len(paths) == 1 and is_library_folder(Path(paths[0])):
        library = open_library(paths[0])
        return summarise_library(library, options.problem_type, options.gpu, options.library)
    if len(paths) == 1 and is_model_or_trace(Path(paths[0])):
        return _summarise_workload(read_workload(paths[0], problem_type=options.problem_type))
    if len(paths) == 1 and holds_selector(Path(paths[0])):
        selector = load(paths[0], problem_type=options.problem_type, gpu=options.gpu)
        return summarise_selector(selector)
    if len(paths) == 1 and is_summarised(Path(paths[0])):
        return _summarise_selectors(selector_folders(Path(paths[0])))
    try:
        dataset = Dataset(paths, options)
    except UnusableBenchmarks:
        raise
    except NotBenchmarks as refusal:
        return _as_workload(paths, options, refusal)
    if not (tables := list(map(dataset.table, dataset.problems()))) and not dataset.files:
        raise InputError(f"{', '.join(paths)}: holds no CSV, YAML or log file")
    if not (tables or any(file.solutions for file in dataset.files)):
        raise dataset.no_measurements()
    return summarise_tables(tables, dataset.files, dataset.notes)
