"""`train_all`: read once, and train a selector for each problem type and device by one recipe."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlp_select import __version__
from mlp_select.data.benchmarks import Benchmarks, Roles, with_note
from mlp_select.data.notes import Note
from mlp_select.data.read import Dataset
from mlp_select.data.sources import Data, ReadOptions
from mlp_select.errors import InputError, TrainingError, option
from mlp_select.evaluation.report import render_report
from mlp_select.evaluation.templates import render_index
from mlp_select.evaluation.verdict import verdict
from mlp_select.files.atomic import exclusive, write_file
from mlp_select.files.text import PathLike
from mlp_select.model.metadata import Metadata
from mlp_select.model.selector import Selector
from mlp_select.problems.constraints import Constraints, as_constraints
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.space import Space
from mlp_select.rocm.logic_file import Target
from mlp_select.storage.folder import (
    DIGEST,
    INDEX,
    KIND,
    SUMMARY,
    VERDICT,
    TypeResult,
    TypeStatus,
    check_place,
    is_selector_folder,
    replaceable_files,
    save,
    stored_digest,
    stored_result,
)
from mlp_select.storage.loading import selector_folders
from mlp_select.training.config import Config
from mlp_select.training.cross_validation import Progress, stage
from mlp_select.training.priors import prior_for, read_priors
from mlp_select.training.train import split_options, train
from mlp_select.training.workers import in_workers, worker_count
from mlp_select.workloads.workload import NotCalled, Workload, read_workload, weighted_by

FAILURES = (InputError, TrainingError, MemoryError)  # These end one problem type, not all.


@dataclass(frozen=True)
class Recipe:
    """What every problem type is trained with."""

    config: Config
    target: Target = field(default_factory=Target)
    metadata: Metadata = field(default_factory=Metadata)
    prior: Benchmarks | None = None
    constraints: tuple[str, ...] = ()

    def digest(self, benchmarks: Benchmarks) -> str:
        """Return a digest of all that decides the selector. The files' names do not."""
        kernels = [(x, x.source, x.shape, x.config, x.problem_type) for x in benchmarks.solutions]
        limits = (benchmarks.kind, benchmarks.excluded, benchmarks.pickable)
        recipe = (__version__, self.config.model_dump(), asdict(self.target), self.metadata)
        described = json.dumps([benchmarks.problem, kernels, limits, recipe], default=repr)
        digest = hashlib.sha256(described.encode())
        measured = (benchmarks.sizes, benchmarks.speed, benchmarks.failed_sizes)
        for array in (*measured, benchmarks.calls, benchmarks.baseline):
            digest.update(b"none" if array is None else np.ascontiguousarray(array).tobytes())
        if not benchmarks.space.is_gemm:
            digest.update(repr(benchmarks.space).encode())
        if constraints := (*benchmarks.constraints, *self.constraints):
            digest.update(json.dumps(constraints).encode())
        if prior := self.prior or benchmarks.prior:
            digest.update(Recipe(self.config).digest(prior).encode())
        return digest.hexdigest()


class TypeToTrain(NamedTuple):
    """One problem type that a worker is to train."""

    problem: Problem
    benchmarks: Benchmarks
    recipe: Recipe
    digest: str


class TrainedType(NamedTuple):
    """What a worker gives back."""

    selector: Selector
    report: str


def _fit(
    task: TypeToTrain, progress: Progress | None = None
) -> tuple[Problem, TrainedType | Exception]:
    """Train one problem type. Nothing is written, so a worker can be killed at any time."""
    problem, benchmarks, recipe, digest = task
    metadata = recipe.metadata.set(DIGEST, digest)
    try:
        trained = train(
            benchmarks,
            recipe.config,
            progress=progress,
            metadata=metadata,
            prior=recipe.prior,
            constraints=recipe.constraints,
            **asdict(recipe.target),
        )
        selector, scores = trained.selector, trained.held_out or trained.measured
        advice = verdict(selector, scores)
        selector = selector.replace(metadata=selector.metadata.set(VERDICT, advice))
        return problem, TrainedType(selector, render_report(selector, scores, trained.warnings))
    except FAILURES as error:
        return problem, error


def fit_each(
    tasks: Iterable[TypeToTrain], count: int, jobs: int | None, progress: Progress | None
) -> Iterator[tuple[Problem, TrainedType | Exception]]:
    """Train `count` problem types, and yield each result or failure as it is ready."""
    if (workers := min(jobs or worker_count(count), count)) > 1:
        return in_workers(_fit, tasks, workers)
    return (_fit(task, stage(progress, i, count)) for i, task in enumerate(tasks))


LEAST_SIZES = 10  # With fewer, five folds hold out one size each, and no score can be trusted.


@dataclass(frozen=True)
class TrainedAll:
    """The result of `train_all`: what became of each problem type.

    Attributes:
        folder: The folder that holds the selector folders.
        results: The status and the scores of each problem type, the largest first.
        notes: What was dropped from the data, or is doubtful.
        simulated: Whether the data was simulated.
        roles: What each column of the tables was taken for.
    """

    folder: Path
    results: tuple[TypeResult, ...]
    notes: tuple[Note, ...]
    simulated: bool = False
    roles: Roles = field(default_factory=Roles)

    @property
    def folders(self) -> list[Path]:
        """The selector folders that fit today's data."""
        return [self.folder / x.key for x in self.results if x.status in ("trained", "unchanged")]

    def to_dict(self) -> dict[str, Any]:
        """Return what `summary.json` holds."""
        return {
            "kind": KIND,
            "simulated": self.simulated,
            **self.roles.to_dict(),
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
            yield stored_result(other, "earlier")
        except InputError as error:
            yield TypeResult(other.name, "unknown", "unknown", "earlier", 0, str(error))


def _write_summary(outcome: TrainedAll) -> None:
    notes = list(map(str, outcome.notes))
    page = render_index(outcome.results, notes, simulated=outcome.simulated)
    text = json.dumps(outcome.to_dict(), indent=2, allow_nan=False) + "\n"
    write_file(outcome.folder / SUMMARY, text.encode(), force=True)
    write_file(outcome.folder / INDEX, page.encode(errors="replace"), force=True)


def train_all(
    data: Data,
    folder: PathLike,
    config: Config | None = None,
    *,
    force: bool = False,
    progress: Progress | None = None,
    metadata: Mapping[str, object] | None = None,
    jobs: int | None = None,
    prior: Data | None = None,
    constraints: Constraints = (),
    **options: Any,
) -> TrainedAll:
    """Train a selector for each problem type in the data, as `mlp-select train --all` does.

    A type that fails or has too little data is listed in the result, in `summary.json` and in
    `index.html`, and does not stop the others.

    Args:
        data: Files, folders, globs or tables, as for `read_benchmarks`.
        folder: The folder below which each problem type gets a selector folder.
        config: The settings for every problem type.
        force: Whether to train a type again whose data and settings have not changed.
        progress: A function that is called with the share of the work that is done.
        metadata: Entries of your own for each card.
        jobs: How many types are trained at once, each in a process of its own. The default is one
            for each core, if there are enough types.
        prior: The data of another GPU or build. Each type takes its prior from there.
        constraints: Expressions that every pick must meet, as for `fit`.
        **options: The options of `read_benchmarks`; and `architecture`, `cu_count`, `device_names`
            and `tensile_version`, as for `train`.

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
    target, of_reading = split_options(options)
    reading, folder = ReadOptions(**of_reading), Path(folder)
    recipe = Recipe(
        config or Config(),
        Target(**target),
        Metadata(metadata),
        constraints=as_constraints(constraints),
    )
    if jobs is not None and jobs < 1:
        raise InputError(f"{option('jobs')} must be at least 1, found {jobs}")
    check_place(folder, force=force)
    workload = None if reading.workload is None else read_workload(reading.workload)
    dataset = Dataset(data, reading)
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
        return [] if prior is None else read_priors(prior, space, reading)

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
        digest, stored = own_recipe.digest(table), stored_digest(own)
        if stored == digest and not force:
            results[problem] = stored_result(own, "unchanged")
            return
        may_replace = force or stored is not None
        replaceable_files(own, force=may_replace)
        due[problem] = _Due(own_recipe, digest, may_replace)

    def keep(problem: Problem, fitted: TrainedType | Exception) -> None:
        if isinstance(fitted, Exception):
            raise fitted
        own = folders[problem]
        save(fitted.selector, own, force=due[problem].may_replace, report=fitted.report)
        results[problem] = stored_result(own, "trained")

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
            outcome = TrainedAll(folder, listed, tuple(notes), dataset.is_simulated, dataset.roles)
            if listed:
                _write_summary(outcome)
    return outcome
