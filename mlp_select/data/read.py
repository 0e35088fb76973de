"""Reading files, folders, globs and DataFrames as `Benchmarks`."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mlp_select.data import screening
from mlp_select.data.benchmarks import Benchmarks, Roles, with_note
from mlp_select.data.formats.detect import read_files, read_frames, read_solutions
from mlp_select.data.formats.reader import Contents
from mlp_select.data.library import with_library
from mlp_select.data.long_table import LongTable
from mlp_select.data.merge import group, in_one_space, merge
from mlp_select.data.notes import Note, note, warn_about
from mlp_select.data.packing import stored_prior
from mlp_select.data.rivals import (
    Parts,
    split_by_file,
    split_by_precision,
    split_by_type,
    without_file_labels,
)
from mlp_select.data.simulation import simulated_table
from mlp_select.data.sources import (
    Data,
    ReadOptions,
    names_in,
    names_option,
    paths_and_frames,
    readings_error,
    source_name,
)
from mlp_select.data.timings import stored_constraints
from mlp_select.errors import InputError, command, first_few, option, quote
from mlp_select.files.text import key
from mlp_select.model.selector import Picker
from mlp_select.problems.constraints import applicable
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import MOST_LISTED, Problem, choose, listing
from mlp_select.rocm.solutions import problems_of
from mlp_select.rocm.stock.conditions import parse_problem
from mlp_select.rocm.stock.folder import StockLibrary, open_library
from mlp_select.workloads.workload import read_workload, weighted_by

log = logging.getLogger(__name__)

_NOTES_IN_ERROR = 10
_SHORT_NAME = 200  # A Tensile name that lists every parameter has more characters than this.


def _with_pooling_notes(table: Benchmarks, tables: Sequence[LongTable]) -> Benchmarks:
    """Note where tables were joined without proof that they belong together."""
    gpu = table.problem.device.architecture
    vague = sum(bool(gpu) and not raw.problem.device.architecture for raw in tables)
    table = with_note(table, "gpu_assumed", vague, gpu)
    tensile_names = [raw.kernels[0] for raw in tables if raw.problem.family.startswith("Ci")]
    short = sum(not x.identity and len(x.name) < _SHORT_NAME for x in tensile_names)
    return with_note(table, "short_names", short if len(tables) > 1 else 0)


def _screened(table: Benchmarks, patterns: Sequence[str]) -> Benchmarks:
    table = screening.exclude(table, patterns)
    if table.kind == "timings" and table.solutions and not table.simulated:
        table = screening.trust_measurements(screening.screen_too_fast(table))
    return screening.set_aside_unrun_sizes(table)


class Dataset:
    """All that was read, from which the table of each problem type and device is made."""

    def __init__(self, data: Data, options: ReadOptions) -> None:
        paths, frames = paths_and_frames(data)
        self.options = options
        self.name = ", ".join(map(source_name, (*paths, *frames)))
        self.library: StockLibrary | None = None
        if options.library is not None:
            self.library = open_library(options.library)
        self._patterns = screening.exclusion_patterns(options.exclude)
        is_one_name = len(paths) == 1 and isinstance(paths[0], str) and not frames
        self._simulated = simulated_table(str(paths[0])) if is_one_name else None
        self.files: list[Contents] = []
        if self._simulated is None:
            self.files = read_files(paths, options) + read_frames(frames, options)
        tables = (raw for file in self.files for raw in file.tables)
        self._groups: dict[Problem, list[LongTable]] = {}
        self._deciding: dict[Problem, list[str]] = {}
        self._doubts: dict[str, list[str]] = defaultdict(list)  # These are by the kind of note.
        for problem, own in group([raw for raw in tables if len(raw.sizes)]).items():
            for part, raws in self._rivals(problem, in_one_space(own)).items():
                raws, labels = without_file_labels(
                    in_one_space([*self._groups.get(part, ()), *raws])
                )
                self._groups[part] = raws
                self._doubts["unused_column"] += map(quote, labels)
        # A file's roles are final only now that it has been compared with the others.
        final = {(raw.path, raw.problem): raw.roles for own in self._groups.values() for raw in own}
        for i, file in enumerate(self.files):
            own = [replace(x, roles=final.get((x.path, x.problem), x.roles)) for x in file.tables]
            self.files[i] = file._replace(tables=own)
        self._further = read_solutions(options.solutions) if options.solutions else ()

    def _rivals(self, problem: Problem, tables: list[LongTable]) -> Parts:
        """Split the tables of one problem type into those whose kernels compete."""

        def split(parts: Parts, how: Callable[[Problem, list[LongTable]], Parts]) -> Parts:
            return {x: y for part, raws in parts.items() for x, y in how(part, raws).items()}

        parts, options = {problem: tables}, self.options
        if not options.pools("precision"):
            exempt = list(map(key, names_in(options.kernel_columns)))
            precisions = split_by_precision(problem, tables, exempt)
            lower = (x for raws in [*precisions.values()][1:] for raw in raws for x in raw.kernels)
            self._doubts["other_precision"] += dict.fromkeys(kernel.name for kernel in lower)
            parts = split(precisions, split_by_type)
            self._doubts["other_type"] += (x.type_label for x in parts if x not in precisions)
        if options.pools("files"):
            return parts
        by_file = split(parts, split_by_file)
        self._doubts["files_disagree"] += (x.build for x in by_file if x not in parts)
        return by_file

    @property
    def is_simulated(self) -> bool:
        return self._simulated is not None

    @property
    def roles(self) -> Roles:
        """What each column of the tables was taken for."""
        return Roles.of(raw.roles for own in self._groups.values() for raw in own)

    @property
    def notes(self) -> tuple[Note, ...]:
        """The notes on the files. Each table has its own besides."""
        notes = [x for file in self.files for x in file.notes]
        for kind, found in self._doubts.items():
            if names := list(dict.fromkeys(found)):
                notes.append(note(kind, len(names), detail=first_few(names)))
        return tuple(notes)

    @cached_property
    def _solutions(self) -> dict[Problem, list[Kernel]]:
        """The kernels with parameters, by their problem."""
        known = [x for file in self.files for x in file.solutions] + list(self._further)
        by_problem = defaultdict(list)
        for kernel, problem in zip(known, problems_of(known), strict=True):
            by_problem[problem].append(kernel)
        return by_problem

    @cached_property
    def _stated(self) -> tuple[str | None, str | None]:
        """The type and the GPU in the options, where there is a library and no file states them."""
        if self.library is None:
            return None, None
        lacks_type = not any(problem.transposes and problem.types for problem in self._groups)
        lacks_gpu = not any(problem.device.architecture for problem in self._groups)
        options = self.options
        return options.problem_type if lacks_type else None, options.gpu if lacks_gpu else None

    def rows(self, problem: Problem) -> int:
        """Count the distinct sizes of a problem type, without making its table."""
        if self._simulated is not None:
            return len(self._simulated.sizes)
        return len(np.unique(np.concatenate([x.sizes for x in self._groups[problem]]), axis=0))

    def problems(self) -> list[Problem]:
        """Return the problem types that the options choose."""
        if self._simulated is not None:
            return [self._simulated.problem]
        if not self._groups:
            return []
        members = {problem: [raw.problem for raw in own] for problem, own in self._groups.items()}
        stated_type, stated_gpu = self._stated
        problem_type = None if stated_type else self.options.problem_type
        return choose(self._groups, problem_type, None if stated_gpu else self.options.gpu, members)

    def files_of(self, problem: Problem) -> list[Contents]:
        """Return the files that have measurements of a problem type."""
        paths = {raw.path for raw in self._groups.get(problem, ())}
        return [file for file in self.files if file.tables and file.path in paths]

    def _deciding_columns(self, problem: Problem) -> list[str]:
        """Return the columns that are pooled although they change the winner."""
        tables = self._groups.get(problem, ())
        if problem not in self._deciding and any(x.unknown is not None for x in tables):
            from mlp_select.data.pooling import deciding_columns

            self._deciding[problem] = deciding_columns(tables)
        return self._deciding.get(problem, [])

    def refuse_pooling(self, problem: Problem) -> None:
        """Raise an `InputError` if rows would be pooled whose winners differ."""
        if not (columns := self._deciding_columns(problem)):
            return
        size = next(x.size_columns for x in self._groups[problem] if x.size_columns)
        options = self.options
        # A wide table stays one only if its times are stated beside the columns of its kernels.
        times = Roles.of(x.roles for x in self._groups[problem]).named("time")
        kernels = {"kernel_columns": [*names_in(options.kernel_columns), *columns]}
        readings = {
            "If it describes the problem": {"dims": [*(options.dimensions or size), *columns]},
            "If it tells kernels apart": kernels | {"time_column": times * (len(times) > 1)},
            "To pool its rows on purpose": {"pool": [*names_in(options.pool), *columns]},
        }
        raise readings_error(
            f"{self.name}: the column {' and '.join(map(quote, columns))} varies for one size and "
            "kernel, and changes the winner by more than the noise, so its rows are not repeats",
            readings,
        )

    def table(self, problem: Problem) -> Benchmarks:
        """Make the table of one problem type. It has no sizes if none has a timing."""
        if self._simulated is not None:
            return _screened(self._simulated, self._patterns)
        tables = self._groups[problem]
        fitting = (own for x, own in self._solutions.items() if x.agrees_with(problem))
        table = merge(tables, problem, list(itertools.chain.from_iterable(fitting)))
        columns = self._deciding_columns(problem)
        table = with_note(table, "changes_winner", len(columns), first_few(map(quote, columns)))
        table = replace(table, roles=Roles.of(raw.roles for raw in tables))
        table = _screened(_with_pooling_notes(table, tables), self._patterns)
        if self.library is None or not len(table.sizes):
            return table
        table = replace(table, problem=table.problem | parse_problem(*self._stated))
        return with_library(table, self.library)

    def table_with_digests(self, problem: Problem) -> Benchmarks:
        """Make the table to train or to score on, with all that its files say and keep."""
        self.refuse_pooling(problem)
        table = self.table(problem)
        digests = (file.digests.result() for file in self.files_of(problem) if file.digests)
        files = {name: x for own in digests for name, x in own.items()}
        # A `Tuner` and `tune` keep the constraints of their timings beside them.
        folders = {Path(name).parent for name in files if Path(name).name.startswith("timings")}
        stored = [text for folder in sorted(folders) for text in stored_constraints(folder)]
        constraints = applicable(stored, table.space, table.solutions)
        priors = (stored_prior(Path(name), table.problem, table.space) for name in files)
        return replace(
            table, files=files, constraints=constraints, prior=next(filter(None, priors), None)
        )

    def no_measurements(self, notes: Sequence[Note] = ()) -> InputError:
        """Return the error for data that gave nothing, with the notes that say why."""
        reasons = "".join(f"\n  {note}" for note in (*self.notes, *notes)[:_NOTES_IN_ERROR])
        return InputError(f"{self.name or 'no data was given'}: no measurements found{reasons}")


def _too_many(dataset: Dataset, problems: Sequence[Problem]) -> InputError:
    largest = sorted(problems, key=dataset.rows, reverse=True)[:MOST_LISTED]
    lines = (f"{listing([x])}  # {dataset.rows(x):,} sizes" for x in largest)
    pooled = {"other_precision": "precision", "other_type": "precision", "files_disagree": "files"}
    hints = [
        f"{x}. To let them compete, pass {names_option('pool', [pooled[x.kind]])}"
        for x in dataset.notes
        if x.kind in pooled
    ]
    if dataset.options.dimensions:
        hints.append(f"For one selector, add the column that tells them apart to {option('dims')}")
    which = "one" if len(largest) == len(problems) else f"one; the {len(largest)} largest are"
    return InputError(
        f"the data mixes {len(problems)} problem types or GPUs, whose kernels do not compete. "
        f"Train a selector for each with {command('train --all', 'train_all')}, or choose "
        f"{which}:\n" + "\n".join((*lines, *hints))
    )


def read_benchmarks(paths: Data, **options: Any) -> Benchmarks:
    """Read benchmark data into one table. Its `notes` say what was dropped, and why.

    Args:
        paths: Files, folders, globs, pandas DataFrames or Arrow tables, alone or in a list.
        **options: Any of the keywords below. `train_all` and the commands take the same.

    Keyword Args:
        unit: The unit of a table whose header states none, such as "us" or "tflops".
        problem_type: Words that choose one problem type if there are several, such as "TN bf16".
        gpu: Words that choose one GPU if there are several, such as "gfx942".
        exclude: Kernels to leave out, as names, patterns with `*`, or files of those.
        solutions: Further files with the kernels' Tensile parameters.
        workload: A log or a list of GEMM calls, whose counts weight the sizes.
        library: An installed library that holds the kernels.
        kernel_columns: Further columns of a table that tell kernels apart.
        triton_key: The names of the fields in the key of Triton's autotuner.
        dims: For other kernels than GEMMs, the columns that describe a problem, or a selector's
            `space`. Each holds whole numbers or categories. The other columns identify the kernel.
        pool: Columns whose rows are to be taken as repeats, even if they change the winner.
            "precision" lets kernels compete that compute at different precisions, and "files"
            pools files that disagree.
        time_column: The column that holds the time or the rate. If several are named, each is
            that of another kernel.

    Returns:
        The measurements of one problem type on one device. Their `roles` say what each column of
        a table was taken for.

    Raises:
        InputError: A file is faulty, nothing was measured, the data mixes problem types or GPUs, or
            a table can be read in two ways.

    >>> import pandas as pd
    >>> timings = pd.DataFrame({"length": 512, "dtype": "bf16", "unroll": [2, 4], "us": [8, 5]})
    >>> table = read_benchmarks(timings, dims=["length", "dtype"])
    >>> table.space.names, table.kernels
    (('length', 'dtype'), ('unroll=2', 'unroll=4'))
    """
    dataset = Dataset(paths, ReadOptions(**options))
    problems = dataset.problems()
    if not problems:
        raise dataset.no_measurements()
    if len(problems) > 1:
        raise _too_many(dataset, problems)
    table = dataset.table_with_digests(problems[0])
    if not len(table.sizes):
        raise dataset.no_measurements(table.notes)
    table = replace(table, notes=(*dataset.notes, *table.notes))
    if (workload := dataset.options.workload) is None:
        return table
    if not table.space.is_gemm:
        raise InputError(
            f"a workload has GEMM sizes, so it cannot weight problems of {table.space}"
        )
    return weighted_by(table, read_workload(workload), source_name(workload))


def warn_about_data(notes: Iterable[Note], *, simulated: bool) -> None:
    """Log what a command's user should know about the data that it has read."""
    if simulated:
        log.warning("this data is simulated, and describes no real GPU")
    warn_about(notes)


def read_for(selector: Picker | None, data: Data, **options: Any) -> Benchmarks:
    """Read data for a command, by the selector's dimensions unless others are stated, and warn."""
    if selector is not None and not selector.space.is_gemm:
        options = {"dims": selector.space.names} | options
    benchmarks = read_benchmarks(data, **options)
    warn_about_data(benchmarks.notes, simulated=benchmarks.simulated)
    return benchmarks
