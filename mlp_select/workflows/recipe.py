"""Training many problem types by one recipe, several at once."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np

from mlp_select import __version__
from mlp_select.data.benchmarks import Benchmarks
from mlp_select.errors import InputError, TrainingError
from mlp_select.evaluation.cross_validation import stage
from mlp_select.gemm.problem import Problem
from mlp_select.inference.metadata import Metadata
from mlp_select.inference.selector import Selector
from mlp_select.report.html import render_report
from mlp_select.report.verdict import verdict
from mlp_select.store import summary
from mlp_select.tensile.target import Target
from mlp_select.training.config import Config
from mlp_select.training.side_by_side import Progress
from mlp_select.workflows.train import train
from mlp_select.workflows.workers import in_workers, worker_count

FAILURES = (InputError, TrainingError, MemoryError)  # These end one problem type, not all.


@dataclass(frozen=True)
class Recipe:
    """What every problem type is trained with."""

    config: Config
    target: Target = field(default_factory=Target)
    metadata: Metadata = field(default_factory=Metadata)
    prior: Benchmarks | None = None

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
        if self.prior is not None:
            digest.update(Recipe(self.config).digest(self.prior).encode())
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
    metadata = recipe.metadata.set(summary.DIGEST, digest)
    try:
        trained = train(
            benchmarks,
            recipe.config,
            progress=progress,
            metadata=metadata,
            prior=recipe.prior,
            **asdict(recipe.target),
        )
        selector, scores = trained.selector, trained.held_out or trained.measured
        advice = verdict(selector, scores)
        selector = selector.replace(metadata=selector.metadata.set(summary.VERDICT, advice))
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
