"""A workload says which GEMM sizes a program calls, and how often.

Its summary adds a rough estimate of each size's share of the work.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.notes import Note, note
from mlp_select.data.sources import Frame, source_name
from mlp_select.errors import InputError, first_few, option, quote, within
from mlp_select.files.text import PathLike
from mlp_select.problems.epilogue import serves
from mlp_select.problems.problem_type import Problem, choose
from mlp_select.problems.sizes import find_rows, flops
from mlp_select.rocm.call import Call, computation, logged_workspace
from mlp_select.workloads.sources import (
    Reading,
    described,
    listed_rows,
    no_sizes,
    read_source,
    rows_of,
)
from mlp_select.workloads.tokens import (
    Tokens,
    decode_advice,
    decode_note,
    is_decode,
    token_counts,
    weighted_for_decode,
)


class NotCalled(InputError):
    """A workload has none of the measured sizes of a problem type."""


@dataclass(frozen=True, eq=False)
class Workload:
    """The GEMMs of a program: a row for each problem type and size, in order of appearance.

    Attributes:
        sizes: The rows' (M, N, batch, K), in hipBLASLt's order of M and N.
        calls: How often each row is called.
        problems: Each row's transposes, data types and epilogue, as far as they are known.
        notes: What was dropped, assumed or left out in reading.
        arguments: For each row, the arguments of its most frequent call as `hipblaslt-bench`
            takes them: text, by lower-case names. A list of sizes has none.
        layers: The layer of a model that makes each call, or "" if that is unknown. Where it is
            known, N is the token count.
        calls_per_step: How often one step of the model makes each call, or 0 if that is unknown.
        variants: For a row whose calls differ in strides, those calls. Otherwise it is empty.
    """

    sizes: np.ndarray
    calls: np.ndarray
    problems: tuple[Problem, ...]
    notes: tuple[Note, ...] = ()
    arguments: tuple[Mapping[str, str], ...] = ()
    layers: tuple[str, ...] = ()
    calls_per_step: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    variants: tuple[tuple[Call, ...], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        rows = len(self.problems)
        unknown = {
            "arguments": tuple({} for _ in range(rows)),
            "layers": ("",) * rows,
            "calls_per_step": np.zeros(rows, np.int64),
            "variants": ((),) * rows,
        }
        for name, default in unknown.items():
            if len(getattr(self, name)) != rows:
                object.__setattr__(self, name, default)

    def take(self, mask: Iterable[bool]) -> "Workload":
        """Return the rows for which `mask` is true."""
        return self.in_order(np.flatnonzero(list(mask)))

    def in_order(self, rows: np.ndarray) -> "Workload":
        """Return the rows at these positions."""
        return Workload(
            self.sizes[rows],
            self.calls[rows],
            tuple(self.problems[i] for i in rows),
            self.notes,
            tuple(self.arguments[i] for i in rows),
            tuple(self.layers[i] for i in rows),
            self.calls_per_step[rows],
            tuple(self.variants[i] for i in rows),
        )

    def distinct_calls(self) -> Iterator[Call]:
        """Yield a call for each row, or several for a row whose calls differ in strides."""
        for row, (m, n, batch, k) in enumerate(self.sizes.tolist()):
            call = Call(self.problems[row], (m, n, batch, k), float(self.calls[row]))
            call = call._replace(layer=self.layers[row], per_step=int(self.calls_per_step[row]))
            variants = self.variants[row] or (call._replace(arguments=self.arguments[row]),)
            total = sum(own.number for own in variants) or 1
            for own in variants:
                number = own.number * (call.number / total)  # A caller may have replaced `calls`.
                yield call._replace(number=number, arguments=own.arguments)

    def least_workspace(self, unstated: int | None = None) -> int | None:
        """Return the least bytes of workspace that a call gives, or None if no log states any.

        A call whose log does not tell counts as giving `unstated`, if that is given.
        """
        arguments = (*self.arguments, *(call.arguments for own in self.variants for call in own))
        stated = set(map(logged_workspace, arguments))
        if stated <= {None}:
            return None
        return min(x for x in (unstated if y is None else y for y in stated) if x is not None)

    def fits(self, problem: Problem) -> np.ndarray:
        """Return which rows this problem's kernels can run, by transposes, types and epilogue.

        A kernel that is built with a bias also serves calls with none.
        """
        operands = Problem(problem.transposes, problem.types, coarse=problem.coarse)
        verdicts = {}
        for own in set(self.problems):
            is_served = problem.coarse or serves(problem.epilogue, own.epilogue)
            verdicts[own] = is_served and operands.is_compatible(own)
        return np.array([verdicts[own] for own in self.problems], bool)


Source = PathLike | Frame | Workload
Sources = Source | Iterable[Source]


def _listed(sources: Sources) -> list[Source]:
    is_one = isinstance(sources, str | os.PathLike | Frame) or not isinstance(sources, Iterable)
    listed: list[Source] = [sources] if is_one else list(sources)  # type: ignore[list-item,arg-type]
    for source in listed:
        if not isinstance(source, str | os.PathLike | Frame | Workload):
            raise InputError(f"expected a path, a DataFrame or a Workload, found {quote(source)}")
    return listed


def workload_name(sources: Sources) -> str:
    """Return what messages call these files, tables in memory or workloads."""
    listed = _listed(sources)
    return first_few("the Workload" if isinstance(x, Workload) else source_name(x) for x in listed)


def workload_title(sources: Sources) -> str:
    """Return what a report calls a workload. Unlike `workload_name`, it names a config's model."""
    paths = (x for x in _listed(sources) if isinstance(x, str | os.PathLike))
    return first_few(map(described, paths)) or workload_name(sources)


def _readings(sources: Sequence[Source], tp: int | None, tokens: Tokens | None) -> list[Reading]:
    """Read every file once, though several sources may name it."""
    counts = None if tokens is None else token_counts(tokens)
    readings: list[Reading] = []
    seen: set[object] = set()
    for source in sources:
        if isinstance(source, Workload):
            readings.append(Reading("list", list(source.distinct_calls()), source.notes))
        else:
            readings += read_source(source, 1 if tp is None else tp, counts, seen)
    if (tp, counts) != (None, None) and all(reading.kind != "model" for reading in readings):
        name = option("tokens" if tp is None else "tp")
        raise InputError(f"{name} applies to a model's config.json, and no source is one")
    return readings


def _of_type(calls: Sequence[Call], problem_type: str | None, name: str) -> list[Call]:
    """Keep the calls of one problem type. A list of sizes states none, so it is kept whole."""
    problems = {call.problem for call in calls}
    with within(name):
        chosen = set(choose(problems, problem_type if problems != {Problem()} else None, None))
    return [call for call in calls if call.problem in chosen]


def _workload(merged: Iterable[tuple[Call, tuple[Call, ...]]], notes: Iterable[Note]) -> Workload:
    rows, variants = zip(*merged, strict=True)
    return Workload(
        np.array([row.size for row in rows], np.int64),
        np.array([row.number for row in rows], np.float64),
        tuple(row.problem for row in rows),
        tuple(dict.fromkeys(notes)),
        tuple(dict(row.arguments) for row in rows),
        tuple(row.layer for row in rows),
        np.array([row.per_step for row in rows], np.int64),
        variants,
    )


def has_replays(notes: Iterable[Note]) -> bool:
    """Return whether a trace has replayed graphs, whose calls it does not show."""
    return any(own.kind == "replayed_graphs" for own in notes)


def read_workload(
    path: Sources,
    *,
    problem_type: str | None = None,
    tp: int | None = None,
    tokens: Tokens | None = None,
    decode_weight: float | None = None,
) -> Workload:
    """Read which GEMM sizes a program calls, and how often.

    Args:
        path: One source or a list of them, whose counts are summed. A source is a hipBLASLt log or
            profile, a PyTorch trace, a model's `config.json`, a TunableOp file, a list of sizes, a
            table with the columns m, n and k (also a DataFrame), or a `Workload`. A folder, a
            glob, or a name with `%i` stands for several files.
        problem_type: Keeps only the calls of this type, such as "TN bf16".
        tp: The number of tensor-parallel ranks that a model is split over. The default is 1.
        tokens: The token counts at which a model runs. The default is the batch sizes that vLLM
            captures, and a spread of prefill sizes.
        decode_weight: Multiplies the calls of up to 512 tokens, which a log understates if the
            server replays graphs.

    Returns:
        The workload. Its `notes` say what was dropped or left out.

    Raises:
        InputError: A source cannot be read, names an unknown architecture, or has no sizes.

    >>> import pandas as pd
    >>> workload = read_workload(pd.DataFrame({"m": [8, 8], "n": 16, "k": 32, "calls": [3, 4]}))
    >>> workload.sizes.tolist(), workload.calls.tolist()
    ([[8, 16, 1, 32]], [7.0])
    """
    sources = _listed(path)
    readings = _readings(sources, tp, tokens)
    calls = [call for reading in readings for call in reading.calls]
    notes = [own for reading in readings for own in reading.notes]
    if not calls:
        raise no_sizes(workload_name(sources) or "no source was given", notes)
    if decode_weight is None:
        # A weight cannot bring back the calls of graphs that a trace has only seen replayed.
        recorded = [x for x in readings if x.kind in ("log", "trace") and not has_replays(x.notes)]
        notes += decode_note(call for own in recorded for call in own.calls)
    else:
        calls = weighted_for_decode(calls, decode_weight)
    return _workload(rows_of(_of_type(calls, problem_type, workload_name(sources))), notes)


def read_rows(path: PathLike, *, problem_type: str | None = None) -> Workload:
    """Read a workload as `read_workload` does, but keep every row of a list or table, in order."""
    if (listed := listed_rows(Path(path))) is None:
        return read_workload(path, problem_type=problem_type)
    calls = _of_type(listed.calls, problem_type, str(path))
    return _workload([(call, ()) for call in calls], listed.notes)


def weighted_by(benchmarks: Benchmarks, workload: Workload, file: str) -> Benchmarks:
    """Return the benchmarks with the workload's call counts on the sizes that were measured."""
    rows = find_rows(workload.sizes, benchmarks.sizes)
    measured = (rows >= 0) & (workload.calls > 0)
    fits = exact = workload.fits(benchmarks.problem)
    if not (exact & measured).any():  # Kernels are often tuned without the call's epilogue.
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
    notes = [*benchmarks.notes, *workload.notes, *notes]
    workspace = workload.least_workspace()
    return replace(benchmarks, calls=calls, notes=tuple(notes), workspace=workspace)


# These are roughly an MI300X's figures for 16-bit types. Only their ratios matter.
_LAUNCH_SECONDS = 5e-6
_FLOPS = 5e14
_ELEMENTS_PER_SECOND = 1.5e12


def guessed_seconds(sizes: np.ndarray) -> np.ndarray:
    """Return a roofline estimate: a launch, plus the longer of the arithmetic and the traffic."""
    m, n, batch, k = sizes.astype(np.float64).T
    elements = batch * (m * k + n * k + m * n)
    return _LAUNCH_SECONDS + np.maximum(flops(sizes) / _FLOPS, elements / _ELEMENTS_PER_SECOND)


def _shares(workload: Workload) -> np.ndarray:
    seconds = workload.calls * guessed_seconds(workload.sizes)
    return seconds / (seconds.sum() or 1)


def with_decode_advice(workload: Workload) -> Workload:
    """Add the note on weighting decode to a workload that has recorded calls of few tokens."""
    rows = zip(workload.sizes.tolist(), workload.arguments, strict=True)
    is_recorded = any("transa" in arguments and is_decode(size) for size, arguments in rows)
    advice = note("decode_understated", 1, detail=decode_advice())
    if not is_recorded or advice in workload.notes or has_replays(workload.notes):
        return workload
    return replace(workload, notes=(*workload.notes, advice))


def heaviest_first(workload: Workload) -> Workload:
    """Return the workload with its rows in order of their share of the work."""
    return workload.in_order(np.argsort(-_shares(workload), kind="stable"))


def summary_of(workload: Workload) -> dict[str, Any]:
    """Return what `mlp-select workload --json` prints."""
    shares, sizes = _shares(workload).tolist(), workload.sizes.tolist()
    rows = [
        {
            "problem_type": computation(workload.problems[row]).type_label,
            **dict(zip(("m", "n", "batch", "k"), size, strict=True)),
            "calls": int(workload.calls[row]),
            "share": shares[row],
            "layer": workload.layers[row] or None,
            "calls_per_step": int(workload.calls_per_step[row]) or None,
        }
        for row, size in enumerate(sizes)
    ]
    return {
        "sizes": len(rows),
        "calls": int(workload.calls.sum()),
        "decode_share": sum(x for x, size in zip(shares, sizes, strict=True) if is_decode(size)),
        "rows": rows,
        "notes": [note._asdict() for note in workload.notes],
    }
