"""The main job: score the recipe on held-out sizes, then fit the selector that ships."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.coverage import efficiency_table
from mlp_select.data.read import read_for
from mlp_select.data.sources import Data, ReadOptions
from mlp_select.errors import InputError, option
from mlp_select.evaluation.evaluate import evaluate
from mlp_select.evaluation.folds import folds_of, places_of
from mlp_select.evaluation.scores import FEW_GAPS, PLAIN, SELECTOR, Evaluation, clamp_ceiling
from mlp_select.files.text import PathLike
from mlp_select.model.selector import Selector, require_network
from mlp_select.problems.constraints import Constraints, as_constraints
from mlp_select.problems.kernel import match
from mlp_select.rocm.logic_file import Target, export_errors, export_warnings
from mlp_select.storage.folder import LOGIC, replaceable_files, save
from mlp_select.storage.loading import load
from mlp_select.training.config import Config
from mlp_select.training.cross_validation import Progress, held_out, side_by_side, without_rows
from mlp_select.training.fit import constrained, fit, prior_used, provenance_entries, with_held_out
from mlp_select.training.kernel_subset import FEW_SIZES, candidates
from mlp_select.training.loop import Loss
from mlp_select.training.priors import read_prior


@dataclass(frozen=True)
class Trained:
    """The result of `train`: the selector that ships, and how good it is.

    Attributes:
        selector: The selector, fitted to all the data.
        held_out: The scores of the same recipe on sizes that it did not see. These are the figures
            to go by. It is None if nothing was held out.
        measured: The selector's scores on the sizes that it was trained on.
        ceiling: The highest mean that Tensile's clamp allows on those sizes, without size ranges.
        warnings: What is doubtful about the data or the result.
    """

    selector: Selector
    held_out: Evaluation | None
    measured: Evaluation
    ceiling: float
    warnings: tuple[str, ...]

    @property
    def logic_needs(self) -> list[str]:
        """What is missing for a `logic.yaml`. The list is empty if the folder gets one."""
        return export_errors(self.selector)

    @property
    def prior_used(self) -> bool | None:
        """Whether the timings bore the prior out, so that it counted. It is None without one."""
        return prior_used(self.selector)

    def to_dict(self, folder: PathLike) -> dict[str, Any]:
        """Return the result as plain data, for a selector that is saved in `folder`."""
        return {
            "folder": str(folder),
            **self.measured.benchmarks.roles.to_dict(),
            "kernels": len(self.selector.kernels),
            "macs": self.selector.network.macs,
            "ranges": len(self.selector.ranges.boxes) if self.selector.ranges else 0,
            **self.selector.provenance.scores,
            "logic": None if self.logic_needs else str(Path(folder, LOGIC)),
            "logic_needs": self.logic_needs,
            "constraints": self.selector.constraints,
            "prior_used": self.prior_used,
            "warnings": self.warnings,
        }

    def save(self, folder: PathLike, *, force: bool = False) -> None:
        """Write the selector folder, with its `report.html`.

        Args:
            folder: The folder to write.
            force: Whether to replace a selector that is already there.

        Raises:
            InputError: The folder holds a selector and `force` is not set, or is not a folder.
        """
        from mlp_select.evaluation.report import render_report  # It loads matplotlib.

        report = render_report(self.selector, self.held_out or self.measured, self.warnings)
        save(self.selector, folder, force=force, report=report)


def _folds(benchmarks: Benchmarks, config: Config) -> list[np.ndarray]:
    """Return the held-out rows. A small table is cross-validated, as one share says too little."""
    rows = len(benchmarks.sizes)
    if rows < 2 or not (config.folds or config.holdout):
        return []
    places = places_of(benchmarks, config.seed)
    is_held = places < config.holdout
    if config.folds or len(np.unique(places)) < FEW_SIZES or is_held.all() or not is_held.any():
        return folds_of(benchmarks, config.folds or 5, config.seed)
    return [np.flatnonzero(is_held)]


def _without_ranges(estimate: Evaluation) -> Evaluation:
    outcomes = dict(estimate.outcomes)
    outcomes[SELECTOR] = outcomes.pop(PLAIN, outcomes[SELECTOR])
    return replace(estimate, outcomes=outcomes)


def _data_warnings(benchmarks: Benchmarks, config: Config) -> Iterator[str]:
    if (rows := len(benchmarks.sizes)) < FEW_SIZES:
        yield (
            f"only {rows} sizes: with under {FEW_SIZES} there is little to learn from, "
            "and the scores are rough. `mlp-select suggest` names sizes to add"
        )
    if benchmarks.kind == "winners":
        yield "the data names only winners, so scores are agreement; lost speed cannot be known"
    timed = candidates(benchmarks, config.replace(require_parameters=False))
    if len(timed) == 1:
        yield "only one kernel has a timing, so the selector always picks it"
    if len(kept := candidates(benchmarks, config)) < len(timed):
        efficiency, weights = efficiency_table(benchmarks, kept)
        reach = efficiency.max(axis=1)
        yield (
            f"only {len(kept):,} of {len(timed):,} timed kernels have parameters, and only "
            f"those are used. That caps mean efficiency at {weights @ reach:.3f}, "
            f"a cost of {1 - weights @ reach:.1%}, and leaves {(reach == 0).sum()} sizes with no "
            f"timed kernel. Add the rest with {option('solutions')}, or pass "
            f"{option('require_parameters', False)} and do without logic.yaml"
        )


def _fallback_warnings(selector: Selector, benchmarks: Benchmarks) -> Iterator[str]:
    """Warn if Tensile's runtime has no safe kernel to fall back to."""
    if not selector.space.is_gemm:
        return
    columns = match(selector.solutions, benchmarks.solutions)
    never_fails = (columns < 0) | benchmarks.general[columns]
    by_rule = np.array([kernel.rule.is_general for kernel in selector.solutions])
    general = (never_fails & by_rule)[np.argsort(selector.table)]
    if not general.any():
        yield (
            "there is no general kernel, one that runs every size. Where no kernel accepts a size, "
            "the runtime reads out of bounds; benchmark a kernel without size conditions"
        )
    elif not general[:2].all():
        yield "positions 0 and 1 are not both general kernels, so the runtime may fall back further"


def _gain_warnings(selector: Selector, estimate: Evaluation | None) -> Iterator[str]:
    if estimate is None or len(selector.solutions) == 1:
        return
    own, single = (estimate.unknown(name).mean() for name in (SELECTOR, "best_single"))
    if max(own, single) > FEW_GAPS:
        yield (
            f"the table is sparse: {own:.0%} of the held-out picks have no timing, and "
            f"{single:.0%} of the best single kernel's. Go by the ranges, or time more kernels"
        )
        return
    lead, error = estimate.lead_over("best_single")
    if lead <= 2 * error:
        yield (
            f"on held-out sizes the network is not clearly better than the best single kernel "
            f"({lead:+.3f}, standard error {error:.3f})"
        )


def train(
    benchmarks: Benchmarks,
    config: Config | None = None,
    *,
    constraints: Constraints = (),
    init: Selector | None = None,
    loss: Loss | None = None,
    progress: Callable[[float], None] | None = None,
    metadata: Mapping[str, object] | None = None,
    architecture: str | None = None,
    cu_count: int | None = None,
    device_names: Sequence[str] | None = None,
    tensile_version: str | None = None,
    prior: Benchmarks | None = None,
) -> Trained:
    """Score a recipe on held-out sizes, then fit it to all of them, as `mlp-select train` does.

    Args:
        benchmarks: The timings or winners to learn from.
        config: The settings, which also say how many sizes are held out.
        constraints: Expressions that a pick must meet, as for `fit`.
        init: A selector to fine-tune.
        loss: A loss of your own, as for `fit`.
        progress: A function that is called with the share of the work that is done.
        metadata: Entries of your own for the selector's card.
        architecture: The GPU's architecture, if the data does not state it.
        cu_count: Its number of compute units, likewise.
        device_names: The `DeviceNames` for the logic file.
        tensile_version: The version of Tensile for the logic file, as x.y.z.
        prior: The timings or winners of another GPU or build, as for `fit`.

    Returns:
        The selector, with its scores and warnings.

    Raises:
        InputError: The data has no winner at any size, or does not fit `init`.
        TrainingError: The training diverged.

    >>> import mlp_select as ms
    >>> config = ms.Config(steps=100, samples=500, trees=6, max_macs=3000)
    >>> trained = ms.train(ms.simulate(120, 4), config, cu_count=104, metadata={"rack": 7})
    >>> trained.held_out.method, trained.selector.device.cu_count
    ('held out from training', 104)
    """
    config = config or Config()
    target = Target(architecture, cu_count, device_names, tensile_version)
    benchmarks = replace(
        constrained(benchmarks, constraints, init),
        solutions=target.kernels(benchmarks.solutions),
        problem=target.problem(benchmarks.problem, benchmarks.solutions),
        prior=prior or benchmarks.prior,
    )
    entries = provenance_entries(benchmarks, config, init).update(metadata or {})
    folds = _folds(benchmarks, config)

    def fit_stage(number: int, progress: Progress) -> Selector:
        data = without_rows(folds[number], benchmarks) if number < len(folds) else benchmarks
        return fit(data, config, init=init, loss=loss, progress=progress)

    *of_folds, selector = side_by_side(fit_stage, len(folds) + 1, benchmarks, progress)
    estimate = held_out(benchmarks, folds, of_folds, init) if folds else None
    # The held-out score decides nothing about the selector, or it would flatter the outcome.
    if estimate is not None and selector.ranges is None:
        estimate = _without_ranges(estimate)
    measured, ceiling = evaluate(selector, benchmarks, baselines=False), clamp_ceiling(benchmarks)
    scores: dict[str, Any] = {
        "held_out": estimate and estimate.to_dict(),
        "measured": {**measured.to_dict(), "ceiling": ceiling},
    }
    warnings = (
        *_data_warnings(benchmarks, config),
        *_fallback_warnings(selector, benchmarks),
        *_gain_warnings(selector, estimate),
    )
    provenance = replace(selector.provenance, scores=scores)
    if estimate is not None:
        efficiency = estimate.filled(SELECTOR, np.nan)
        provenance = with_held_out(
            provenance, estimate.benchmarks.sizes, efficiency, selector.space
        )
    selector = selector.replace(
        solutions=target.kernels(selector.solutions),
        metadata=selector.metadata.update(entries),
        provenance=provenance,
    )
    if not export_errors(selector):
        warnings += tuple(export_warnings(selector))
    return Trained(selector, estimate, measured, ceiling, warnings)


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return those of the options that `train` takes for a logic file, and those of reading."""
    names = {field.name for field in fields(Target)}
    target = {name: value for name, value in options.items() if name in names}
    return target, {name: value for name, value in options.items() if name not in names}


def train_folder(
    data: Data,
    folder: Path,
    config: Config,
    *,
    constraints: Constraints = (),
    init: Path | None = None,
    prior: Data | None = None,
    metadata: Mapping[str, object] | None = None,
    force: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Trained:
    """Do what `mlp-select train` does: read the files, `train`, and write the selector folder.

    The options are those of `train_all`. Whatever can be refused is refused before the training.
    """
    target, reading = split_options(options)
    constraints = as_constraints(constraints)
    replaceable_files(folder, force=force)
    start = None
    if init is not None:
        start = load(init, problem_type=reading.get("problem_type"), gpu=reading.get("gpu"))
        require_network(start)
    benchmarks = read_for(start, data, **reading)
    earlier = read_prior(prior, benchmarks, ReadOptions(**reading)) if prior else None
    try:
        entries = provenance_entries(benchmarks, config, start).update(metadata or {})
    except TypeError as error:
        raise InputError(f"{option('meta')} {error}") from None
    trained = train(
        benchmarks,
        config,
        constraints=constraints,
        init=start,
        prior=earlier,
        progress=progress,
        metadata=entries,
        **target,
    )
    trained.save(folder, force=force)
    return trained
