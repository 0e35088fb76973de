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

FAILURES = (InputError, TrainingError, MemoryError)  # of one type, which do not stop the others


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


class Task(NamedTuple):
    problem: Problem
    benchmarks: Benchmarks
    recipe: Recipe
    digest: str


class Fitted(NamedTuple):
    selector: Selector
    report: str


def _fit(task: Task, progress: Progress | None = None) -> tuple[Problem, Fitted | Exception]:
    """It writes nothing, so a worker that runs it can be killed at any time."""
    problem, benchmarks, recipe, digest = task
    metadata = recipe.metadata.set(summary.DIGEST, digest)
    try:
        trained = train(
            benchmarks, recipe.config, progress=progress, metadata=metadata, **asdict(recipe.target)
        )
        selector, scores = trained.selector, trained.held_out or trained.measured
        advice = verdict(selector, scores)
        selector = selector.replace(metadata=selector.metadata.set(summary.VERDICT, advice))
        return problem, Fitted(selector, render_report(selector, scores, trained.warnings))
    except FAILURES as error:
        return problem, error


def fit_each(
    tasks: Iterable[Task], count: int, jobs: int | None, progress: Progress | None
) -> Iterator[tuple[Problem, Fitted | Exception]]:
    if (workers := min(jobs or worker_count(count), count)) > 1:
        return in_workers(_fit, tasks, workers)
    return (_fit(task, stage(progress, i, count)) for i, task in enumerate(tasks))
