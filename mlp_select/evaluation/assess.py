"""The job of `evaluate`: scores, or cross-validation, and a comparison with what came before."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.read import read_for
from mlp_select.data.sources import Data
from mlp_select.errors import InputError, option, within
from mlp_select.evaluation.evaluate import Comparison, compare, evaluate
from mlp_select.evaluation.scores import Evaluation
from mlp_select.files.atomic import check_file, write_file
from mlp_select.model.selector import Selector
from mlp_select.storage.folder import is_selector_folder
from mlp_select.storage.library import Library
from mlp_select.storage.loading import load_for

log = logging.getLogger(__name__)

WORST_SIZES = 5


@dataclass(frozen=True)
class Assessment:
    """The result of the command `evaluate`."""

    evaluation: Evaluation
    comparison: Comparison | None
    passed: bool  # Whether no size slowed down by more than `max_slowdown`.

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        evaluation = self.evaluation
        seen = evaluation.benchmarks.take(evaluation.trained_on)
        return {
            **evaluation.to_dict(),
            "worst_sizes": evaluation.worst_sizes(WORST_SIZES),
            "trained_on_sizes": [list(seen.space.decode(size)) for size in seen.sizes],
            "against": self.comparison and asdict(self.comparison),
        }


def _unrepeatable(selector: Selector) -> list[str]:
    """Return what went into this selector that its config does not record."""
    provenance, found = selector.provenance, []
    if not provenance.config:
        found.append("has no card, so its settings are unknown")
    if provenance.loss:
        found.append(f"was trained with the loss {provenance.loss}")
    if "fine_tuned" in selector.metadata and selector.metadata["fine_tuned"].value:
        found.append("was fine-tuned from another")
    return found


def _cross_validated(
    selector: Selector, benchmarks: Benchmarks, folds: int, progress: Callable[[float], None] | None
) -> Evaluation:
    # Scoring alone should not load the trainer.
    from mlp_select.training.config import Config
    from mlp_select.training.cross_validation import cross_validate

    with within("the selector's config"):
        config = Config(**selector.provenance.config)
    if differences := _unrepeatable(selector):
        log.warning(
            "the selector %s. The folds score another recipe: a new network with the default "
            "loss. In Python, cross_validate takes loss and init",
            " and ".join(differences),
        )
    evaluation = cross_validate(benchmarks, config, folds=folds, progress=progress)
    other = " of another recipe than the selector's" if differences else ""
    return replace(evaluation, method=evaluation.method + other)


def _load_with_data(
    path: Path, data: Data, **reading: Any
) -> tuple[Selector | Library, Benchmarks]:
    """Load a selector and read its data. Among several problem types, the data chooses."""
    choice: dict[str, Any] = {name: reading.get(name) for name in ("problem_type", "gpu")}
    if not path.is_dir() or is_selector_folder(path):
        selector = load_for(path, None, **choice)
        return selector, read_for(selector, data, **reading)
    benchmarks = read_for(None, data, **reading)
    return load_for(path, benchmarks.problem, **choice), benchmarks


def assess(
    path: Path,
    data: Data,
    *,
    folds: int | None = None,
    against: Path | None = None,
    max_slowdown: float | None = None,
    report: Path | None = None,
    force: bool = False,
    progress: Callable[[float], None] | None = None,
    **reading: Any,
) -> Assessment:
    """Do what `mlp-select evaluate` does, for the selector or the library at `path`.

    With `folds`, the selector's config is cross-validated instead, and only that reports progress.
    Any size may lose the share `max_slowdown` of the speed that it has with the picks of `against`.
    """
    if max_slowdown is not None and (against is None or not max_slowdown < 1):
        raise InputError(
            f"{option('max_slowdown')} needs {option('against')}, and a share below 1, such as 0.05"
        )
    if report:
        check_file(report, force=force)
    selector, benchmarks = _load_with_data(path, data, **reading)
    comparison = compare(selector, against, benchmarks) if against else None
    if max_slowdown is not None and benchmarks.kind == "winners":
        log.warning(
            "the data has only winners, so %s has no speeds to check", option("max_slowdown")
        )

    if isinstance(selector, Library):
        if folds:
            raise InputError(
                f"{selector.place} was not trained, so {option('folds')} does not apply"
            )
        evaluation = evaluate(selector.named_as(benchmarks.solutions), benchmarks)
    elif folds:
        evaluation = _cross_validated(selector, benchmarks, folds, progress)
    else:
        evaluation = evaluate(selector, benchmarks)
        if not len(selector.provenance.sizes):
            log.warning("the selector has no card, so the sizes that it was trained on are unknown")
    if report:
        from mlp_select.evaluation.report import render_report  # It loads matplotlib.

        write_file(report, render_report(selector, evaluation).encode(), force=force)
    passed = comparison is None or max_slowdown is None or comparison.worst_slowdown <= max_slowdown
    return Assessment(evaluation, comparison, passed)
