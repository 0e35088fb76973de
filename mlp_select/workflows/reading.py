"""Files, folders, globs and DataFrames to `Benchmarks`."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mlp_select.data import screening
from mlp_select.data.benchmarks import Benchmarks, with_note
from mlp_select.data.discovery import Data, Frame, Paths, paths_and_frames
from mlp_select.data.grouping import group
from mlp_select.data.library import with_library
from mlp_select.data.merge import merge
from mlp_select.data.notes import Note
from mlp_select.data.raw_table import RawTable
from mlp_select.data.readers.formats import Hints
from mlp_select.data.readers.tables.units import UNITS
from mlp_select.data.simulation import simulated_table
from mlp_select.data.sources import File, read_files, read_frames, read_solutions
from mlp_select.errors import InputError, command, option
from mlp_select.files.text import PathLike
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import MOST_LISTED, Problem, choose, listing
from mlp_select.tensile.solutions import problems_of
from mlp_select.tensile.stock import StockLibrary, open_library
from mlp_select.tensile.stock.call import parse_problem
from mlp_select.workloads.workload import read_workload, source_name, weighted_by

_NOTES_IN_ERROR = 10
_SHORT_NAME = 200  # Tensile's names of every parameter are longer than this


def _names(given: str | Sequence[str]) -> list[str]:
    """From a list, from text with commas, or from both."""
    items = [given] if isinstance(given, str) else given
    return [name.strip() for item in items for name in str(item).split(",") if name.strip()]


@dataclass(frozen=True, eq=False)
class ReadOptions:
    """How benchmark data is read. `read_benchmarks` explains each."""

    unit: str | None = None
    problem_type: str | None = None
    gpu: str | None = None
    exclude: str | Paths = ()
    solutions: Paths = ()
    workload: PathLike | Frame | None = None
    library: PathLike | None = None
    kernel_columns: str | Sequence[str] = ()
    triton_key: str | Sequence[str] = ()

    @property
    def hints(self) -> Hints:
        unit = self.unit and self.unit.lower()
        if unit is not None and unit not in UNITS:
            raise InputError(f"{option('unit')} must be one of {', '.join(UNITS)}, found {unit!r}")
        return Hints(unit, _names(self.kernel_columns), _names(self.triton_key))


def _with_pooling_notes(table: Benchmarks, raw_tables: Sequence[RawTable]) -> Benchmarks:
    """Say where tables were joined on less than proof."""
    gpu = table.problem.gpu
    vague = sum(bool(gpu) and not raw.problem.gpu for raw in raw_tables)
    table = with_note(table, "gpu_assumed", vague, gpu)
    tensile_names = [raw.kernels[0] for raw in raw_tables if raw.problem.family.startswith("Ci")]
    short = sum(not x.identity and len(x.name) < _SHORT_NAME for x in tensile_names)
    return with_note(table, "short_names", short if len(raw_tables) > 1 else 0)


def _screened(table: Benchmarks, patterns: Sequence[str]) -> Benchmarks:
    table = screening.exclude(table, patterns)
    if table.kind == "timings" and table.solutions and not table.simulated:
        table = screening.trust_measurements(screening.screen_too_fast(table))
    return screening.set_aside_unrun_sizes(table)


class Dataset:
    """All that was read, from which the table of each problem type and device is made."""

    def __init__(self, data: Data, options: ReadOptions) -> None:
        paths, frames = paths_and_frames(data)
        self.options, hints = options, options.hints
        self.name = ", ".join(map(source_name, (*paths, *frames)))
        self.library: StockLibrary | None = None
        if options.library is not None:
            self.library = open_library(options.library)
        self._patterns = screening.exclusion_patterns(options.exclude)
        is_one_name = len(paths) == 1 and isinstance(paths[0], str) and not frames
        self._simulated = simulated_table(str(paths[0])) if is_one_name else None
        self.files: list[File] = []
        if self._simulated is None:
            self.files = read_files(paths, hints) + read_frames(frames, hints)
        raw_tables = (raw for file in self.files for raw in file.contents.raw_tables)
        self._groups = group([raw for raw in raw_tables if len(raw.sizes)])
        self._further = read_solutions(options.solutions) if options.solutions else ()

    @property
    def is_simulated(self) -> bool:
        return self._simulated is not None

    @property
    def notes(self) -> tuple[Note, ...]:
        """Those on the files. Each table has its own besides."""
        return tuple(itertools.chain.from_iterable(file.notes for file in self.files))

    @cached_property
    def _solutions(self) -> dict[Problem, list[Kernel]]:
        """The kernels with parameters, by their problem."""
        known = [x for file in self.files for x in file.contents.solutions] + list(self._further)
        by_problem = defaultdict(list)
        for kernel, problem in zip(known, problems_of(known), strict=True):
            by_problem[problem].append(kernel)
        return by_problem

    @cached_property
    def _stated(self) -> tuple[str | None, str | None]:
        """With a library, the type and the GPU that are given say what no file does."""
        if self.library is None:
            return None, None
        lacks_type = not any(problem.transposes and problem.types for problem in self._groups)
        lacks_gpu = not any(problem.gpu for problem in self._groups)
        options = self.options
        return options.problem_type if lacks_type else None, options.gpu if lacks_gpu else None

    def rows(self, problem: Problem) -> int:
        """How many distinct sizes it has, without making its table."""
        if self._simulated is not None:
            return len(self._simulated.sizes)
        return len(np.unique(np.concatenate([x.sizes for x in self._groups[problem]]), axis=0))

    def problems(self) -> list[Problem]:
        """Those that the options choose."""
        if self._simulated is not None:
            return [self._simulated.problem]
        if not self._groups:
            return []
        members = {problem: [raw.problem for raw in own] for problem, own in self._groups.items()}
        stated_type, stated_gpu = self._stated
        problem_type = None if stated_type else self.options.problem_type
        return choose(self._groups, problem_type, None if stated_gpu else self.options.gpu, members)

    def files_of(self, problem: Problem) -> list[File]:
        members = {raw.problem for raw in self._groups.get(problem, ())}
        return [x for x in self.files if any(y.problem in members for y in x.contents.raw_tables)]

    def table(self, problem: Problem) -> Benchmarks:
        """It may have no sizes, if none has a timing."""
        if self._simulated is not None:
            return _screened(self._simulated, self._patterns)
        raw_tables = self._groups[problem]
        fitting = (own for x, own in self._solutions.items() if x.agrees_with(problem))
        table = merge(raw_tables, problem, list(itertools.chain.from_iterable(fitting)))
        table = _screened(_with_pooling_notes(table, raw_tables), self._patterns)
        if self.library is None or not len(table.sizes):
            return table
        table = replace(table, problem=table.problem | parse_problem(*self._stated))
        return with_library(table, self.library)

    def table_with_digests(self, problem: Problem) -> Benchmarks:
        with ThreadPoolExecutor(1) as pool:  # hashing needs no interpreter lock, so it is free here
            digests = pool.map(lambda file: file.digests, self.files_of(problem))
            table = self.table(problem)
        return replace(table, files={name: x for own in digests for name, x in own.items()})

    def no_measurements(self, notes: Sequence[Note] = ()) -> InputError:
        reasons = "".join(f"\n  {note}" for note in (*self.notes, *notes)[:_NOTES_IN_ERROR])
        return InputError(f"{self.name or 'no data was given'}: no measurements found{reasons}")


def _too_many(dataset: Dataset, problems: Sequence[Problem]) -> InputError:
    largest = sorted(problems, key=dataset.rows, reverse=True)[:MOST_LISTED]
    lines = (f"{listing([x])}  # {dataset.rows(x):,} sizes" for x in largest)
    which = "one" if len(largest) == len(problems) else f"one; the {len(largest)} largest are"
    return InputError(
        f"the data mixes {len(problems)} problem types or GPUs, whose kernels do not compete. "
        f"Train a selector for each with {command('train --all', 'train_all')}, or choose "
        f"{which}:\n" + "\n".join(lines)
    )


def read_table(data: Data, options: ReadOptions) -> Benchmarks:
    """`read_benchmarks`, with its options as one value."""
    dataset = Dataset(data, options)
    problems = dataset.problems()
    if not problems:
        raise dataset.no_measurements()
    if len(problems) > 1:
        raise _too_many(dataset, problems)
    table = dataset.table_with_digests(problems[0])
    if not len(table.sizes):
        raise dataset.no_measurements(table.notes)
    table = replace(table, notes=(*dataset.notes, *table.notes))
    if options.workload is None:
        return table
    return weighted_by(table, read_workload(options.workload), source_name(options.workload))


def read_benchmarks(
    paths: Data,
    *,
    unit: str | None = None,
    problem_type: str | None = None,
    gpu: str | None = None,
    exclude: str | Paths = (),
    solutions: Paths = (),
    workload: PathLike | Frame | None = None,
    library: PathLike | None = None,
    kernel_columns: str | Sequence[str] = (),
    triton_key: str | Sequence[str] = (),
) -> Benchmarks:
    """Read benchmark data into one table. Its `notes` say what was dropped, and why.

    `paths` has files, folders, globs, pandas DataFrames or Arrow tables.

    `unit` is that of a table whose header has none, and `kernel_columns` are its columns that tell
    kernels apart. `triton_key` names the fields of the key in Triton's autotune cache.
    `problem_type` and `gpu` choose where the data mixes several. `exclude` has kernel names,
    patterns or files of them. `solutions` are further files with the kernels' parameters, and
    `library` is an installed library that holds the kernels. The calls in `workload` weight the
    sizes.

    >>> import pandas as pd
    >>> timings = pd.DataFrame({"m": 64, "n": 64, "k": 64, "unroll": [2, 4], "time_us": [8, 5]})
    >>> read_benchmarks(timings, kernel_columns=["unroll"]).kernels
    ('unroll=2', 'unroll=4')
    """
    options = ReadOptions(
        unit, problem_type, gpu, exclude, solutions, workload, library, kernel_columns, triton_key
    )
    return read_table(paths, options)
