"""The command `mlp-select evaluate`."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from mlp_select.cli import flags, output

if TYPE_CHECKING:
    from mlp_select.evaluation.assess import Assessment
    from mlp_select.evaluation.evaluate import Comparison

log = logging.getLogger(__name__)

_LISTED_SIZES = 50


def _change(comparison: Comparison, has_speeds: bool) -> str:
    if has_speeds:
        return (
            f"mean {comparison.old_mean:.3f} before, {comparison.new_mean:.3f} now. "
            f"{comparison.faster} sizes got faster and {len(comparison.slower)} slower; "
            f"at {comparison.unknown} the old pick is unknown or was never measured."
        )
    return (
        f"the winner is picked at {comparison.old_mean:.1%} of the sizes before, "
        f"{comparison.new_mean:.1%} now. The pick is different at {len(comparison.different)} "
        f"sizes, and the old one unknown at {comparison.unknown}. The data has only winners, so "
        "what that gains or costs cannot be known."
    )


def _print(assessment: Assessment, against: Path | None) -> None:
    from mlp_select.evaluation.assess import WORST_SIZES
    from mlp_select.evaluation.tables import changes_table, score_tables, worst_sizes_table

    evaluation, comparison = assessment.evaluation, assessment.comparison
    output.print_tables(score_tables(evaluation))
    if (worst := worst_sizes_table(evaluation, WORST_SIZES)).rows:
        output.print_table(worst)
    if comparison is None:
        return
    print(f"\nAgainst {against}: {_change(comparison, evaluation.benchmarks.kind != 'winners')}")
    if (changes := changes_table(comparison, evaluation.benchmarks)).rows:
        output.print_table(changes._replace(rows=changes.rows[:_LISTED_SIZES]))
    if len(changes.rows) > _LISTED_SIZES:
        print("--json lists them all.")


@flags.with_groups(reading=flags.READING)
def evaluate(
    selector: flags.SelectorPath,
    data: flags.Data,
    reading: dict[str, Any],
    folds: Annotated[
        int | None,
        Option(min=2, help="Cross-validate the selector's config instead, with this many folds."),
    ] = None,
    against: Annotated[
        Path | None, Option(help="An older selector, an installed library, or shipped logic files.")
    ] = None,
    max_slowdown: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            help="With --against, exit with 1 if any size loses more than this share of its speed.",
        ),
    ] = None,
    report: Annotated[Path | None, Option(help="Also write an HTML report.")] = None,
    workload: flags.Workload = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Score a selector against measurements and baselines."""
    from mlp_select.evaluation.assess import assess

    with output.progress_bar("Cross-validating") as progress:
        assessment = assess(
            selector,
            data,
            folds=folds,
            against=against,
            max_slowdown=max_slowdown,
            report=report,
            force=force,
            progress=progress,
            workload=workload,
            **reading,
        )
    if json:
        output.print_json(assessment.to_dict())
    else:
        _print(assessment, against)
    comparison = assessment.comparison
    if comparison and not assessment.passed:
        slower = 100 * comparison.worst_slowdown
        log.warning("a size got %.1f%% slower, past --max-slowdown", slower)
        raise Exit(1)
