"""Read once, and train a selector for each problem type and device."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, with_note
from mlp_select.data.discovery import Data, Frame, Paths
from mlp_select.data.notes import Note
from mlp_select.data.options import ReadOptions
from mlp_select.data.priors import prior_for
from mlp_select.errors import InputError, option
from mlp_select.files.atomic import write_file
from mlp_select.files.lock import exclusive
from mlp_select.files.text import PathLike
from mlp_select.gemm.problem import Problem
from mlp_select.inference.metadata import Metadata
from mlp_select.report.index import render_index
from mlp_select.space.space import Space
from mlp_select.store import summary
from mlp_select.store.folder import is_selector_folder, replaceable_files, save
from mlp_select.store.loading import selector_folders
from mlp_select.store.summary import TypeResult, TypeStatus
from mlp_select.tensile.target import Target
from mlp_select.training.config import Config
from mlp_select.training.side_by_side import Progress
from mlp_select.workflows.priors import read_priors
from mlp_select.workflows.reading import Dataset
from mlp_select.workflows.recipe import FAILURES, Recipe, TrainedType, TypeToTrain, fit_each
from mlp_select.workloads.workload import NotCalled, Workload, read_workload, weighted_by

LEAST_SIZES = 10  # With fewer, five folds hold out one size each, and no score can be trusted.


@dataclass(frozen=True)
class TrainedAll:
    """The result of `train_all`: what became of each problem type.

    Attributes:
        folder: The folder that holds the selector folders.
        results: The status and the scores of each problem type, the largest first.
        notes: What was dropped from the data, or is doubtful.
        simulated: Whether the data was simulated.
    """

    folder: Path
    results: tuple[TypeResult, ...]
    notes: tuple[Note, ...]
    simulated: bool = False

    @property
    def folders(self) -> list[Path]:
        """The selector folders that fit today's data."""
        return [self.folder / x.key for x in self.results if x.status in ("trained", "unchanged")]

    def to_dict(self) -> dict[str, Any]:
        """Return what `summary.json` holds."""
        return {
            "kind": summary.KIND,
            "simulated": self.simulated,
            "results": list(map(asdict, self.results)),
            "notes": [note._asdict() for note in self.notes],
        }


class _Due(NamedTuple):
    """A problem type that is to be trained."""

    recipe: Recipe
    digest: str
    may_replace: bool  # Whether what is in its folder may be replaced.


def _shortfall(benchmarks: Benchmarks) -> str:
    """Return why the data is too little to train on, or nothing if it is enough."""
    if benchmarks.kind == "baseline":
        return "only one kernel was timed for each size"
    if len(benchmarks.sizes) < LEAST_SIZES:
        return f"it takes {LEAST_SIZES} measured sizes"
    if np.count_nonzero((benchmarks.speed > 0).any(axis=0)) < 2:
        return "only one kernel was measured, so there is nothing to pick"
    return ""


def _table(dataset: Dataset, problem: Problem, workload: Workload | None) -> Benchmarks:
    table = dataset.table_with_digests(problem)
    if workload is None or not len(table.sizes):
        return table
    try:
        return weighted_by(table, workload, "")
    except NotCalled:
        return with_note(table, "not_called", 1)


def _keys(problems: Sequence[Problem]) -> Iterator[str]:
    """Yield a distinct folder name for each problem. Tables of unknown types can share a key."""
    uses: Counter[str] = Counter()
    for key in (problem.key for problem in problems):
        uses[key] += 1
        yield key if uses[key] == 1 else f"{key}-{uses[key]}"


def _without_selector(
    problem: Problem, folder: Path, status: TypeStatus, sizes: int, reason: str
) -> TypeResult:
    if is_selector_folder(folder):
        reason += ". The selector that is in its folder stays"
    return TypeResult(folder.name, problem.type_label, problem.gpu_label, status, sizes, reason)


def _earlier(folder: Path, results: Sequence[TypeResult]) -> Iterator[TypeResult]:
    """List the selectors that this run did not come to, since `deploy` takes them too."""
    done = {result.key for result in results}
    for other in (x for x in selector_folders(folder) if x.name not in done):
        try:
            yield summary.stored_result(other, "earlier")
        except InputError as error:
            yield TypeResult(other.name, "unknown", "unknown", "earlier", 0, str(error))


def _write_summary(outcome: TrainedAll) -> None:
    notes = list(map(str, outcome.notes))
    page = render_index(outcome.results, notes, simulated=outcome.simulated)
    text = json.dumps(outcome.to_dict(), indent=2, allow_nan=False) + "\n"
    write_file(outcome.folder / summary.SUMMARY, text.encode(), force=True)
    write_file(outcome.folder / summary.INDEX, page.encode(errors="replace"), force=True)


def train_each(
    data: Data,
    folder: Path,
    options: ReadOptions,
    recipe: Recipe,
    *,
    force: bool = False,
    progress: Progress | None = None,
    jobs: int | None = None,
    old: Data | None = None,
) -> TrainedAll:
    """Do what `train_all` does, with the options as values. `old` holds the priors."""
    if jobs is not None and jobs < 1:
        raise InputError(f"{option('jobs')} must be at least 1, found {jobs}")
    summary.check_place(folder, force=force)
    workload = None if options.workload is None else read_workload(options.workload)
    dataset = Dataset(data, options)
    if not (problems := dataset.problems()):
        raise dataset.no_measurements()
    for problem in problems:
        dataset.refuse_pooling(problem)
    folders = {x: folder / key for x, key in zip(problems, _keys(problems), strict=True)}
    notes = [*dataset.notes, *(workload.notes if workload else ())]
    workload = workload and replace(workload, notes=())
    results: dict[Problem, TypeResult] = {}
    due: dict[Problem, _Due] = {}

    @cache
    def priors(space: Space) -> list[Benchmarks]:
        return [] if old is None else read_priors(old, space, options)

    @contextmanager
    def listing_failure(problem: Problem) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            sizes, reason = dataset.rows(problem), str(error) or "out of memory"
            results[problem] = _without_selector(problem, folders[problem], "failed", sizes, reason)

    def look_at(problem: Problem) -> None:
        table, own = _table(dataset, problem, workload), folders[problem]
        notes.extend(note._replace(file=own.name) for note in table.notes)
        if reason := _shortfall(table):
            sizes = len(table.sizes)
            results[problem] = _without_selector(problem, own, "too little data", sizes, reason)
            return
        own_recipe = replace(recipe, prior=prior_for(priors(table.space), table.problem))
        digest, stored = own_recipe.digest(table), summary.stored_digest(own)
        if stored == digest and not force:
            results[problem] = summary.stored_result(own, "unchanged")
            return
        may_replace = force or stored is not None
        replaceable_files(own, force=may_replace)
        due[problem] = _Due(own_recipe, digest, may_replace)

    def keep(problem: Problem, fitted: TrainedType | Exception) -> None:
        if isinstance(fitted, Exception):
            raise fitted
        own = folders[problem]
        save(fitted.selector, own, force=due[problem].may_replace, report=fitted.report)
        results[problem] = summary.stored_result(own, "trained")

    problems = sorted(problems, key=dataset.rows, reverse=True)
    with exclusive(folder):
        try:
            for problem in problems:
                with listing_failure(problem):
                    look_at(problem)
            # The tables are made again, since all of them at once could fill the memory.
            tasks = (
                TypeToTrain(x, _table(dataset, x, workload), due[x].recipe, due[x].digest)
                for x in due
            )
            for done, (problem, fitted) in enumerate(fit_each(tasks, len(due), jobs, progress), 1):
                with listing_failure(problem):
                    keep(problem, fitted)
                if progress is not None:
                    progress(done / len(due))
        finally:  # After Ctrl-C too, the summary tells what the folder holds.
            ordered = [results[x] for x in problems if x in results]
            listed = (*ordered, *_earlier(folder, ordered))
            outcome = TrainedAll(folder, listed, tuple(notes), dataset.is_simulated)
            if listed:
                _write_summary(outcome)
    return outcome


def train_all(
    data: Data,
    folder: PathLike,
    config: Config | None = None,
    *,
    force: bool = False,
    progress: Progress | None = None,
    metadata: Mapping[str, object] | None = None,
    unit: str | None = None,
    problem_type: str | None = None,
    gpu: str | None = None,
    exclude: str | Paths = (),
    solutions: Paths = (),
    workload: PathLike | Frame | None = None,
    library: PathLike | None = None,
    kernel_columns: str | Sequence[str] = (),
    triton_key: str | Sequence[str] = (),
    architecture: str | None = None,
    cu_count: int | None = None,
    device_names: Sequence[str] | None = None,
    tensile_version: str | None = None,
    jobs: int | None = None,
    dims: str | Sequence[str] = (),
    pool: str | Sequence[str] = (),
    prior: Data | None = None,
) -> TrainedAll:
    """Train a selector for each problem type in the data, as `mlp-select train --all` does.

    A type that fails or has too little data is listed in the result, in `summary.json` and in
    `index.html`, and does not stop the others. The arguments that are not listed here are those of
    `read_benchmarks` and of `train`.

    Args:
        data: Files, folders, globs or tables, as for `read_benchmarks`.
        folder: The folder below which each problem type gets a selector folder.
        config: The settings for every problem type.
        force: Whether to train a type again whose data and settings have not changed.
        jobs: How many types are trained at once, each in a process of its own. The default is one
            for each core, if there are enough types.
        prior: The data of another GPU or build. Each type takes its prior from there.

    Returns:
        What became of each problem type.

    Raises:
        InputError: The data cannot be read, or another run is writing to `folder`.

    >>> import tempfile
    >>> import mlp_select as ms
    >>> config = ms.Config(steps=100, samples=500, trees=6, max_macs=3000)
    >>> timings = ms.simulate(100, 4).to_frame()
    >>> data = [timings.assign(types="bf16"), timings[:8].assign(types="fp16")]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     [result.status for result in ms.train_all(data, folder, config).results]
    ['trained', 'too little data']
    """
    options = ReadOptions(
        unit=unit,
        problem_type=problem_type,
        gpu=gpu,
        exclude=exclude,
        solutions=solutions,
        workload=workload,
        library=library,
        kernel_columns=kernel_columns,
        triton_key=triton_key,
        dims=dims,
        pool=pool,
    )
    target = Target(architecture, cu_count, device_names, tensile_version)
    recipe = Recipe(config or Config(), target, Metadata(metadata))
    return train_each(
        data, Path(folder), options, recipe, force=force, progress=progress, jobs=jobs, old=prior
    )
