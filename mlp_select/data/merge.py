"""Raw tables to one table: which belong together, and which evidence is used."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, with_note
from mlp_select.data.cells import Cells, combine
from mlp_select.data.raw_table import UNNAMED, RawTable
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import find_rows


def group(raw_tables: Sequence[RawTable]) -> dict[Problem, list[RawTable]]:
    """The raw tables by problem type and GPU.

    A raw table that leaves something unknown joins the one group that it agrees with. If it does
    not even know its transposes, it must also share a kernel name with that group.
    """
    names: dict[Problem, set[str]] = defaultdict(set)
    for raw in raw_tables:
        names[raw.problem].update(kernel.name for kernel in raw.kernels)
    groups: dict[Problem, list[Problem]] = {}
    for own in sorted(names, key=lambda x: (not x.family, x.fields.count(""), x)):
        fitting = [
            problem
            for problem, members in groups.items()
            if own.agrees_with(problem)
            and (own.transposes or any(names[own] & names[member] for member in members))
        ]
        if len(fitting) == 1:
            groups[fitting[0] | own] = [*groups.pop(fitting[0]), own]
        else:
            groups.setdefault(own, []).append(own)
    return {x: [raw for raw in raw_tables if raw.problem in groups[x]] for x in sorted(groups)}


def _table(raw_tables: Sequence[RawTable], problem: Problem, known: Iterable[Kernel]) -> Benchmarks:
    sizes, speed, kernels, repeats, conflicts = combine(
        [Cells(raw.sizes, raw.speed, raw.kernels) for raw in raw_tables], known
    )
    plain_names = {kernel.plain_name for kernel in kernels if kernel.identity}
    namesakes = sum(bool(kernel.identity) for kernel in kernels) - len(plain_names)
    table = Benchmarks(sizes, speed, kernels, problem=problem, kind=raw_tables[0].kind)
    for kind, number, text in (
        ("repeats", repeats, "cells were timed more than once; the median is used"),
        ("conflict", conflicts, "cells have both a timing and a -1; the -1 counts"),
        (
            "repeated_name",
            namesakes,
            "kernels share a name but not their parameters; they are kept apart, as name#digest",
        ),
    ):
        table = with_note(table, kind, number, text)
    return table


def _contested(logs: Sequence[RawTable]) -> tuple[list[RawTable], list[RawTable]]:
    """The logs' rows for sizes at which they tried several kernels, and their other rows."""
    tried: dict[tuple[int, ...], set[str]] = defaultdict(set)
    for raw in logs:
        for size, speed in zip(raw.sizes.tolist(), raw.speed, strict=True):
            names = (raw.kernels[i].name for i in np.flatnonzero(~np.isnan(speed)))
            tried[tuple(size)].update(name for name in names if name != UNNAMED)
    timings, baselines = [], []
    for raw in logs:
        several = np.array([len(tried[tuple(size)]) > 1 for size in raw.sizes.tolist()])
        named = np.array([kernel.name != UNNAMED for kernel in raw.kernels])
        if several.any():
            kept = named & ~np.isnan(raw.speed[several]).all(axis=0)
            kernels = tuple(x for x, keep in zip(raw.kernels, kept, strict=True) if keep)
            speed = raw.speed[several][:, kept]
            timings.append(RawTable(raw.problem, raw.sizes[several], speed, kernels))
        if not several.all():
            baselines.append(replace(raw, sizes=raw.sizes[~several], speed=raw.speed[~several]))
    return timings, baselines


def merge(raw_tables: Sequence[RawTable], problem: Problem, known: Sequence[Kernel]) -> Benchmarks:
    """The best evidence that the tables hold: timings, or else winners, or else a baseline.

    `known` are kernels with parameters, which lend them to kernels of the same name.
    """
    of_kind = {
        kind: [x for x in raw_tables if x.kind == kind]
        for kind in ("timings", "winners", "baseline")
    }
    contested, baselines = _contested(of_kind["baseline"])
    timings = of_kind["timings"] + contested
    if not (timings or of_kind["winners"]):
        return _table(baselines, problem, known)
    merged = _table(timings or of_kind["winners"], problem, known)
    if timings:
        text = "winner-only rows are left out, since there are timings"
        merged = with_note(
            merged, "winners_unused", sum(len(x.sizes) for x in of_kind["winners"]), text
        )
    if timings and baselines:
        logged = _table(baselines, problem, ())
        speed = np.append(logged.best, 0)[find_rows(merged.sizes, logged.sizes)]
        merged = replace(merged, baseline=np.where(speed > 0, speed, np.nan))
    text = "log rows timed one kernel for their size: a baseline, not training data"
    return with_note(merged, "baseline", sum(len(raw.sizes) for raw in baselines), text)
