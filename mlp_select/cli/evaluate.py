"""`mlp-select evaluate`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlp_select.cli import output
from mlp_select.cli.arguments import read_data
from mlp_select.errors import InputError, within
from mlp_select.evaluation.comparison import Comparison, compare
from mlp_select.evaluation.evaluate import cross_validate, evaluate
from mlp_select.evaluation.result import Evaluation
from mlp_select.files.atomic import check_file, write_file
from mlp_select.gemm.sizes import label
from mlp_select.report.tables import score_tables
from mlp_select.store.loading import load
from mlp_select.training.config import Config

log = logging.getLogger(__name__)

_WORST_SIZES, _SLOWER_SIZES = 5, 50


def _print(evaluation: Evaluation) -> None:
    output.print_scores(score_tables(evaluation))
    rows = [
        (
            label(x["size"]),
            f"{x['efficiency']:.3f}" if x["status"] == "ok" else x["status"].replace("_", " "),
            "yes" if x["trained_on"] else "no",
            x["picked"],
            x["best"],
        )
        for x in evaluation.worst_sizes(_WORST_SIZES)
    ]
    if rows:
        print("Worst sizes:")
        header = ("MxNxBATCHxK", "efficiency", "trained on", "picked", "best")
        output.print_table(header, rows, left=(0, 3, 4))


def _print_comparison(comparison: Comparison, old: Path) -> None:
    print(
        f"\nAgainst {old}: mean {comparison.old_mean:.3f} before, {comparison.new_mean:.3f} now. "
        f"{comparison.faster} sizes got faster and {len(comparison.slower)} slower; "
        f"at {comparison.unknown} the old pick was never measured."
    )
    rows = [
        (
            label(x["size"]),
            f"{x['slowdown']:.1%}",
            x["status"].replace("_", " "),
            x["old"],
            x["new"],
        )
        for x in comparison.slower[:_SLOWER_SIZES]
    ]
    if rows:
        output.print_table(
            ("MxNxBATCHxK", "slower by", "new pick", "old", "new"), rows, left=(0, 3, 4)
        )
    if len(comparison.slower) > _SLOWER_SIZES:
        print("--json lists them all.")


def run(
    path: Path,
    data: Sequence[str],
    reading: Mapping[str, Any],
    folds: int | None,
    against: Path | None,
    max_slowdown: float | None,
    report: Path | None,
    *,
    force: bool,
    json: bool,
) -> bool:
    """Whether no size slowed down by more than `max_slowdown`."""
    if max_slowdown is not None and (against is None or not max_slowdown < 1):
        raise InputError("--max-slowdown needs --against, and a share below 1, such as 0.05")
    if report:
        check_file(report, force=force)
    selector = load(path, problem_type=reading.get("problem_type"), gpu=reading.get("gpu"))
    benchmarks = read_data(data, reading)
    comparison = compare(selector, against, benchmarks) if against else None
    if folds:
        with within(f"{path}: config"):
            config = Config(**selector.provenance.config)
        with output.progress_bar("Cross-validating") as progress:
            evaluation = cross_validate(benchmarks, config, folds=folds, progress=progress)
    else:
        evaluation = evaluate(selector, benchmarks)
        if not len(selector.provenance.sizes):
            log.warning("%s has no card, so the sizes that it was trained on are unknown", path)
    if report:
        from mlp_select.report.html import render_report  # plotting is slow to import

        write_file(report, render_report(selector, evaluation).encode(), force=force)

    if json:
        trained_on = evaluation.benchmarks.sizes[evaluation.trained_on].tolist()
        details = {
            "worst_sizes": evaluation.worst_sizes(_WORST_SIZES),
            "trained_on_sizes": trained_on,
        }
        output.print_json(
            {**evaluation.to_dict(), **details, "against": comparison and asdict(comparison)}
        )
    else:
        _print(evaluation)
        if comparison and against:
            _print_comparison(comparison, against)
    if comparison and max_slowdown is not None and comparison.worst_slowdown > max_slowdown:
        log.warning(
            "a size got %.1f%% slower, past --max-slowdown", 100 * comparison.worst_slowdown
        )
        return False
    return True
