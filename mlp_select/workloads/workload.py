"""Workloads: which sizes a program calls, and how often."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.discovery import Frame
from mlp_select.data.notes import Note, ReadLog, note
from mlp_select.data.readers.size_list import SIZE_FORMS
from mlp_select.errors import InputError, within
from mlp_select.files.text import PathLike
from mlp_select.gemm.epilogue import serves
from mlp_select.gemm.problem import Problem, choose
from mlp_select.gemm.sizes import Size, find_rows
from mlp_select.workloads.calls import read_calls

_MOST_CALLS = 2**53  # that a float holds exactly


class NotCalled(InputError):
    """A workload has none of the measured sizes of a problem type."""


@dataclass(frozen=True, eq=False)
class Workload:
    """The distinct calls in a file, in the order of their first appearance.

    `arguments` has, for each row, those of its first call as `hipblaslt-bench` takes them: text,
    by names in lower case. A list of sizes has none.
    """

    sizes: np.ndarray  # [rows, (M, N, batch, K)]
    calls: np.ndarray  # [rows]
    problems: tuple[Problem, ...]  # [rows]
    notes: tuple[Note, ...] = ()
    arguments: tuple[Mapping[str, str], ...] = ()  # [rows]

    def __post_init__(self) -> None:
        if not self.arguments:
            object.__setattr__(self, "arguments", tuple({} for _ in self.problems))

    def take(self, mask: Iterable[bool]) -> "Workload":
        rows = np.flatnonzero(list(mask))
        return replace(
            self,
            sizes=self.sizes[rows],
            calls=self.calls[rows],
            problems=tuple(self.problems[i] for i in rows),
            arguments=tuple(self.arguments[i] for i in rows),
        )

    def fits(self, problem: Problem) -> np.ndarray:
        """Which calls this problem's kernels run, as far as transposes, types and epilogues tell.

        A kernel that is built with a bias also serves calls with none.
        """
        operands = Problem(problem.transposes, problem.types, coarse=problem.coarse)
        verdicts = {}
        for own in set(self.problems):
            is_served = problem.coarse or serves(problem.epilogue, own.epilogue)
            verdicts[own] = is_served and operands.is_compatible(own)
        return np.array([verdicts[own] for own in self.problems], bool)


def source_name(source: PathLike | Frame) -> str:
    """What messages call a file, or a table in memory."""
    return f"the {type(source).__name__}" if isinstance(source, Frame) else str(source)


def read_workload(path: PathLike | Frame, *, problem_type: str | None = None) -> Workload:
    """Read which sizes a program calls, and how often.

    `path` is a hipBLASLt call log or profile, a TunableOp CSV, a list of sizes, or a table with
    the columns m, n, k and perhaps batch and calls: a CSV, a Parquet file, a DataFrame or an Arrow
    table. `problem_type` keeps only the calls of that type.

    >>> import pandas as pd
    >>> workload = read_workload(pd.DataFrame({"m": [8, 8], "n": 16, "k": 32, "calls": [3, 4]}))
    >>> workload.sizes.tolist(), workload.calls.tolist()
    ([[8, 16, 1, 32]], [7.0])
    """
    log = ReadLog()
    counts: Counter[tuple[Problem, Size]] = Counter()
    arguments: dict[tuple[Problem, Size], Mapping[str, str]] = {}
    with within(source_name(path)):
        for call in read_calls(path if isinstance(path, Frame) else Path(path), log):
            if not 0 <= call.number < _MOST_CALLS:
                place = f"{log.line_word} {call.line}"
                raise InputError(f"{place}: a call count must be from 0 up to 2^53")
            if log.admits(call.size, call.line):
                counts[call.problem, call.size] += call.number
                arguments.setdefault((call.problem, call.size), call.arguments)
        if not counts:
            dropped = "".join(f"; {x.number} {x.text}" for x in log.notes(""))
            raise InputError(f"no sizes found; expected lines of {SIZE_FORMS}, or a log{dropped}")
        problems, sizes = zip(*counts, strict=True)
        chosen = choose(problems, problem_type if set(problems) != {Problem()} else None, None)
    workload = Workload(
        np.array(sizes, np.int64),
        np.array(list(counts.values()), np.float64),
        problems,
        tuple(log.notes(source_name(path))),
        tuple(map(dict, arguments.values())),
    )
    return workload.take(problem in chosen for problem in problems)


def weighted_by(benchmarks: Benchmarks, workload: Workload, file: str) -> Benchmarks:
    """The benchmarks with the workload's calls on the sizes that were measured."""
    rows = find_rows(workload.sizes, benchmarks.sizes)
    measured = (rows >= 0) & (workload.calls > 0)
    fits = exact = workload.fits(benchmarks.problem)
    if not (exact & measured).any():  # kernels are often tuned without the program's epilogue
        fits = workload.fits(replace(benchmarks.problem, epilogue=""))
    used = fits & measured
    if not used.any():
        raise NotCalled(
            f"{file}: none of its calls has a measured size of {benchmarks.problem}, so there is "
            "nothing to weight; `suggest` lists the sizes to benchmark"
        )
    doubts = {
        "other_problem_calls": ~fits,
        "other_epilogue_calls": used & ~exact,
        "unmeasured_calls": fits & (rows < 0),
    }
    notes = [note(x, int(workload.calls[y].sum()), file=file) for x, y in doubts.items() if y.any()]
    calls = np.bincount(rows[used], workload.calls[used], len(benchmarks.sizes))
    return replace(benchmarks, calls=calls, notes=(*benchmarks.notes, *workload.notes, *notes))
