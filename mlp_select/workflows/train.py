"""The main job: score the recipe on held-out sizes, then fit the selector that ships."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, require_comparable
from mlp_select.evaluation.evaluate import evaluate, held_out, random_folds, stage
from mlp_select.evaluation.result import Evaluation
from mlp_select.evaluation.scores import clamp_ceiling
from mlp_select.files.text import PathLike
from mlp_select.gemm.kernels import match
from mlp_select.inference.selector import Selector
from mlp_select.report.html import render_report
from mlp_select.store.folder import save
from mlp_select.training import pruning
from mlp_select.training.config import Config
from mlp_select.training.fit import FEW_SIZES, fit
from mlp_select.training.kernel_subset import candidates
from mlp_select.training.losses import Loss


@dataclass(frozen=True)
class Trained:
    selector: Selector  # fitted to all the data
    held_out: Evaluation | None  # the honest figure; None if nothing was held out
    measured: Evaluation  # the selector on the sizes that it was trained on
    ceiling: float  # the most that the clamp allows for `measured`'s mean
    warnings: tuple[str, ...]

    def save(self, folder: PathLike, *, force: bool = False) -> None:
        """Write the selector folder, with its `report.html`."""
        report = render_report(self.selector, self.held_out or self.measured, self.warnings)
        save(self.selector, folder, force=force, report=report)


def _folds(benchmarks: Benchmarks, config: Config) -> list[np.ndarray]:
    """One held-out share of a small table says too little, so that is cross-validated."""
    rows = len(benchmarks.sizes)
    if rows < 2 or not (config.folds or config.holdout):
        return []
    if config.folds or rows < FEW_SIZES:
        return random_folds(benchmarks, config.folds or 5, config.seed)
    shuffled = np.concatenate(random_folds(benchmarks, rows, config.seed))
    return [np.sort(shuffled[: np.clip(round(rows * config.holdout), 1, rows - 1)])]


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
        efficiency, weights = pruning.efficiency_table(benchmarks, kept)
        reach = efficiency.max(axis=1)
        yield (
            f"only {len(kept):,} of {len(timed):,} timed kernels have parameters, and only "
            f"those are used. That caps mean efficiency at {weights @ reach:.3f}, "
            f"a cost of {1 - weights @ reach:.1%}, and leaves {(reach == 0).sum()} sizes with no "
            "timed kernel. Add the rest with --solutions, or pass --no-require-parameters and do "
            "without logic.yaml"
        )


def _selector_warnings(
    selector: Selector, benchmarks: Benchmarks, estimate: Evaluation | None
) -> Iterator[str]:
    in_data = np.append(pruning.is_general(benchmarks), True)[
        match(selector.solutions, benchmarks.solutions)
    ]
    general = (in_data & [x.rule.is_general for x in selector.solutions])[
        np.argsort(selector.table)
    ]
    if not general.any():
        yield (
            "there is no general kernel, one that runs every size. Where no kernel accepts a size, "
            "the runtime reads out of bounds; benchmark a kernel without size conditions"
        )
    elif not general[:2].all():
        yield "positions 0 and 1 are not both general kernels, so the runtime may fall back further"
    if estimate is not None and len(selector.solutions) > 1:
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
    init: Selector | None = None,
    loss: Loss | None = None,
    progress: Callable[[float], None] | None = None,
) -> Trained:
    """What `mlp-select train` does. The arguments are those of `fit`."""
    config = config or Config()
    require_comparable(benchmarks)
    folds = _folds(benchmarks, config)

    def fit_stage(data: Benchmarks, number: int) -> Selector:
        return fit(
            data, config, init=init, loss=loss, progress=stage(progress, number, len(folds) + 1)
        )

    estimate = held_out(benchmarks, folds, fit_stage, init) if folds else None
    selector = fit_stage(benchmarks, len(folds))
    measured, ceiling = evaluate(selector, benchmarks, baselines=False), clamp_ceiling(benchmarks)
    scores: dict[str, Any] = {
        "held_out": estimate and estimate.to_dict(),
        "measured": {**measured.to_dict(), "ceiling": ceiling},
    }
    warnings = (
        *_data_warnings(benchmarks, config),
        *_selector_warnings(selector, benchmarks, estimate),
    )
    selector = selector.replace(provenance=replace(selector.provenance, scores=scores))
    return Trained(selector, estimate, measured, ceiling, warnings)
