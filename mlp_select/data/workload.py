"""Workloads: which sizes a program calls, and how often."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.notes import Note
from mlp_select.data.raw_table import ReadLog
from mlp_select.data.readers.calls import SIZE_FORMS, read_calls
from mlp_select.errors import InputError, within
from mlp_select.files.text import PathLike
from mlp_select.gemm.problem import Problem, choose
from mlp_select.gemm.sizes import Size, find_rows


@dataclass(frozen=True, eq=False)
class Workload:
    """The distinct calls in a file, in the order of their first appearance."""

    sizes: np.ndarray  # [rows, (M, N, batch, K)]
    calls: np.ndarray  # [rows]
    problems: tuple[Problem, ...]  # [rows]
    notes: tuple[Note, ...] = ()

    def take(self, mask: Iterable[bool]) -> "Workload":
        rows = np.flatnonzero(list(mask))
        problems = tuple(self.problems[i] for i in rows)
        return replace(self, sizes=self.sizes[rows], calls=self.calls[rows], problems=problems)

    def fits(self, problem: Problem) -> np.ndarray:
        """Which calls have this problem's transposes and types, as far as those are known."""
        wanted = Problem(problem.transposes, problem.types)
        return np.array([wanted.agrees_with(own) for own in self.problems], bool)


def read_workload(path: PathLike, *, problem_type: str | None = None) -> Workload:
    """Read a hipBLASLt call log or profile, a TunableOp CSV, a CSV of sizes or a list of them."""
    log = ReadLog()
    counts: Counter[tuple[Problem, Size]] = Counter()
    with within(path):
        for line, call in read_calls(Path(path), log):
            if not 0 <= call.number < 2**53:
                raise InputError(f"line {line}: a call count must be from 0 up to 2^53")
            if log.admits(call.size, line):
                counts[call.problem, call.size] += call.number
        if not counts:
            dropped = "".join(f"; {x.number} {x.text}" for x in log.notes(""))
            raise InputError(f"no sizes found; expected lines of {SIZE_FORMS}, or a log{dropped}")
        problems, sizes = zip(*counts, strict=True)
        chosen = choose(problems, problem_type if set(problems) != {Problem()} else None, None)
    calls = np.array(list(counts.values()), np.float64)
    workload = Workload(np.array(sizes, np.int64), calls, problems, tuple(log.notes(str(path))))
    return workload.take(problem in chosen for problem in problems)


def weighted_by(benchmarks: Benchmarks, workload: Workload, file: str) -> Benchmarks:
    """The benchmarks with the workload's calls on the sizes that were measured."""
    fits = workload.fits(benchmarks.problem)
    rows = np.where(fits, find_rows(workload.sizes, benchmarks.sizes), -1)
    calls = np.bincount(rows[rows >= 0], workload.calls[rows >= 0], len(benchmarks.sizes))
    if not calls.any():
        raise InputError(
            f"{file}: none of its calls has a measured size of {benchmarks.problem}, so there is "
            "nothing to weight; `suggest` lists the sizes to benchmark"
        )
    left_out = (
        ("other_problem_calls", ~fits, "calls are of another problem type, and weight nothing"),
        (
            "unmeasured_calls",
            fits & (rows < 0),
            "calls are of unmeasured sizes, and weight nothing",
        ),
    )
    notes = [
        Note(file, x, int(workload.calls[y].sum()), text) for x, y, text in left_out if y.any()
    ]
    return replace(benchmarks, calls=calls, notes=(*benchmarks.notes, *workload.notes, *notes))
