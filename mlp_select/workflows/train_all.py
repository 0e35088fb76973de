"""Read once, and train a selector for each problem type and device."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlp_select import __version__
from mlp_select.data.benchmarks import Benchmarks, with_note
from mlp_select.data.discovery import Data, Frame, Paths
from mlp_select.data.notes import Note
from mlp_select.data.reading import Dataset, ReadOptions
from mlp_select.data.workload import NotCalled, Workload, read_workload, weighted_by
from mlp_select.errors import InputError, TrainingError
from mlp_select.evaluation.cross_validation import stage
from mlp_select.files.atomic import write_file
from mlp_select.files.text import PathLike
from mlp_select.gemm.problem import Problem
from mlp_select.inference.metadata import Metadata
from mlp_select.report.index import render_index
from mlp_select.report.verdict import verdict
from mlp_select.store import summary
from mlp_select.store.folder import is_selector_folder, replaceable_files
from mlp_select.store.loading import selector_folders
from mlp_select.store.summary import Status, TypeResult
from mlp_select.tensile.target import Target
from mlp_select.training.config import Config
from mlp_select.workflows.train import train

LEAST_SIZES = 10  # with fewer, five folds hold out one size each, and no score can be trusted

Progress = Callable[[float], None]


@dataclass(frozen=True)
class TrainedAll:
    """The result of `train_all`: what became of each problem type, the largest first."""

    folder: Path
    results: tuple[TypeResult, ...]
    notes: tuple[Note, ...]  # what was dropped from the data, or is doubtful
    simulated: bool = False

    @property
    def folders(self) -> list[Path]:
        """The selector folders that fit today's data."""
        return [self.folder / x.key for x in self.results if x.status in ("trained", "unchanged")]

    def to_dict(self) -> dict[str, Any]:
        """What `summary.json` holds."""
        return {
            "kind": summary.KIND,
            "simulated": self.simulated,
            "results": list(map(asdict, self.results)),
            "notes": [note._asdict() for note in self.notes],
        }


@dataclass(frozen=True)
class Recipe:
    """What every problem type is trained with."""

    config: Config
    target: Target = field(default_factory=Target)
    metadata: Metadata = field(default_factory=Metadata)

    def digest(self, benchmarks: Benchmarks) -> str:
        """Of all that decides the selector. The files' names and other contents do not."""
        kernels = [(x, x.source, x.shape, x.config, x.problem_type) for x in benchmarks.solutions]
        limits = (benchmarks.kind, benchmarks.excluded, benchmarks.pickable)
        recipe = (__version__, self.config.model_dump(), asdict(self.target), self.metadata)
        described = json.dumps([benchmarks.problem, kernels, limits, recipe], default=repr)
        digest = hashlib.sha256(described.encode())
        measured = (benchmarks.sizes, benchmarks.speed, benchmarks.failed_sizes)
        for array in (*measured, benchmarks.calls, benchmarks.baseline):
            digest.update(b"none" if array is None else np.ascontiguousarray(array).tobytes())
        return digest.hexdigest()


def _shortfall(benchmarks: Benchmarks) -> str:
    """Why the data is too little to train on. Empty if it is not."""
    if benchmarks.kind == "baseline":
        return "only one kernel was timed for each size"
    if len(benchmarks.sizes) < LEAST_SIZES:
        return f"it takes {LEAST_SIZES} measured sizes"
    if np.count_nonzero((benchmarks.speed > 0).any(axis=0)) < 2:
        return "only one kernel was measured, so there is nothing to pick"
    return ""


def _train_one(
    benchmarks: Benchmarks, folder: Path, recipe: Recipe, force: bool, progress: Progress | None
) -> Status:
    digest, stored = recipe.digest(benchmarks), summary.stored_digest(folder)
    if stored == digest and not force:
        return "unchanged"
    force = force or stored is not None
    replaceable_files(folder, force=force)
    metadata = recipe.metadata.set(summary.DIGEST, digest)
    trained = train(
        benchmarks, recipe.config, progress=progress, metadata=metadata, **asdict(recipe.target)
    )
    selector = trained.selector
    advice = verdict(selector, trained.held_out or trained.measured)
    selector = selector.replace(metadata=selector.metadata.set(summary.VERDICT, advice))
    replace(trained, selector=selector).save(folder, force=force)
    return "trained"


def _table(dataset: Dataset, problem: Problem, workload: Workload | None) -> Benchmarks:
    table = dataset.table_with_digests(problem)
    if workload is None or not len(table.sizes):
        return table
    try:
        return weighted_by(table, workload, "")
    except NotCalled:
        return with_note(table, "not_called", 1)


def _keys(problems: Sequence[Problem]) -> Iterator[str]:
    """Tables that tell nothing of their type, and share no kernel, have the same key."""
    uses: Counter[str] = Counter()
    for key in (problem.key for problem in problems):
        uses[key] += 1
        yield key if uses[key] == 1 else f"{key}-{uses[key]}"


def _without_selector(
    problem: Problem, folder: Path, status: Status, sizes: int, reason: str
) -> TypeResult:
    if is_selector_folder(folder):
        reason += ". The selector that is in its folder stays"
    return TypeResult(folder.name, problem.type_label, problem.gpu_label, status, sizes, reason)


def _earlier(folder: Path, results: Sequence[TypeResult]) -> Iterator[TypeResult]:
    """Selectors that this run did not come to. `deploy` takes them too, so they are listed."""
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
) -> TrainedAll:
    """`train_all`, with its options as values."""
    summary.check_place(folder, force=force)
    workload = None if options.workload is None else read_workload(options.workload)
    dataset = Dataset(data, options)
    if not (problems := dataset.problems()):
        raise dataset.no_measurements()
    key_of = dict(zip(problems, _keys(problems), strict=True))
    notes = [*dataset.notes, *(workload.notes if workload else ())]
    workload = workload and replace(workload, notes=())
    results: list[TypeResult] = []

    def result_of(problem: Problem, own: Path) -> TypeResult:
        table = _table(dataset, problem, workload)
        notes.extend(note._replace(file=own.name) for note in table.notes)
        if reason := _shortfall(table):
            return _without_selector(problem, own, "too little data", len(table.sizes), reason)
        share = stage(progress, len(results), len(problems))
        return summary.stored_result(own, _train_one(table, own, recipe, force, share))

    try:
        for problem in sorted(problems, key=dataset.rows, reverse=True):
            own = folder / key_of[problem]
            try:
                results.append(result_of(problem, own))
            except (InputError, TrainingError, MemoryError) as error:
                sizes, reason = dataset.rows(problem), str(error) or "out of memory"
                results.append(_without_selector(problem, own, "failed", sizes, reason))
            if progress is not None:
                progress(len(results) / len(problems))
    finally:  # after Ctrl-C too, the summary tells what the folder holds
        listed = (*results, *_earlier(folder, results))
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
) -> TrainedAll:
    """What `mlp-select train --all` does: a selector folder below `folder` for each problem type.

    A type that fails or has too little data is listed in the result, in `summary.json` and in
    `index.html`, and does not stop the others. One whose data and settings are those of its folder
    is not trained again, unless `force` is given. The other arguments are those of
    `read_benchmarks` and of `train`.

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
        unit, problem_type, gpu, exclude, solutions, workload, library, kernel_columns, triton_key
    )
    target = Target(architecture, cu_count, device_names, tensile_version)
    recipe = Recipe(config or Config(), target, Metadata(metadata))
    return train_each(data, Path(folder), options, recipe, force=force, progress=progress)
