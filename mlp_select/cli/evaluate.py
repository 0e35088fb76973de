"""The command `mlp-select evaluate`."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Exit, Option

from mlp_select.cli import flags, output

if TYPE_CHECKING:
    from mlp_select.evaluation.comparison import Comparison
    from mlp_select.evaluation.scores import Evaluation
    from mlp_select.problems.space import Space

log = logging.getLogger(__name__)

_LISTED_SIZES = 50


def _print(evaluation: Evaluation) -> None:
    from mlp_select.evaluation.job import WORST_SIZES
    from mlp_select.evaluation.tables import problem_header, problem_label, score_tables

    output.print_scores(score_tables(evaluation))
    space = evaluation.benchmarks.space
    rows = [
        (
            problem_label(space, x["size"]),
            f"{x['efficiency']:.3f}" if x["status"] == "ok" else x["status"].replace("_", " "),
            "yes" if x["trained_on"] else "no",
            x["picked"],
            x["best"],
        )
        for x in evaluation.worst_sizes(WORST_SIZES)
    ]
    if rows:
        print("Worst sizes:")
        header = (problem_header(space), "efficiency", "trained on", "picked", "best")
        output.print_table(header, rows, left=(0, 3, 4))


def _print_differences(comparison: Comparison, old: Path, space: Space) -> None:
    from mlp_select.evaluation.tables import problem_header, problem_label

    print(
        f"\nAgainst {old}: the winner is picked at {comparison.old_mean:.1%} of the sizes before, "
        f"{comparison.new_mean:.1%} now. The pick is different at {len(comparison.different)} "
        f"sizes, and the old one unknown at {comparison.unknown}. The data has only winners, so "
        "what that gains or costs cannot be known."
    )
    rows = [
        (problem_label(space, x["size"]), x["old"], x["new"], x["winner"])
        for x in comparison.different[:_LISTED_SIZES]
    ]
    if rows:
        output.print_table((problem_header(space), "old", "new", "winner"), rows, left=(0, 1, 2, 3))
    if len(comparison.different) > _LISTED_SIZES:
        print("--json lists them all.")


def _print_comparison(comparison: Comparison, old: Path, space: Space) -> None:
    from mlp_select.evaluation.tables import problem_header, problem_label

    print(
        f"\nAgainst {old}: mean {comparison.old_mean:.3f} before, {comparison.new_mean:.3f} now. "
        f"{comparison.faster} sizes got faster and {len(comparison.slower)} slower; "
        f"at {comparison.unknown} the old pick is unknown or was never measured."
    )
    rows = [
        (
            problem_label(space, x["size"]),
            f"{x['slowdown']:.1%}",
            x["status"].replace("_", " "),
            x["old"],
            x["new"],
        )
        for x in comparison.slower[:_LISTED_SIZES]
    ]
    if rows:
        output.print_table(
            (problem_header(space), "slower by", "new pick", "old", "new"), rows, left=(0, 3, 4)
        )
    if len(comparison.slower) > _LISTED_SIZES:
        print("--json lists them all.")


@flags.with_read_flags
def evaluate(
    context: Context,
    selector: flags.SelectorPath,
    data: flags.Data,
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
    from mlp_select.evaluation.job import EvaluateOptions, assess, load_with_data
    from mlp_select.files.atomic import check_file, write_file

    options = EvaluateOptions(folds, against, max_slowdown)
    if report:
        check_file(report, force=force)
    loaded, benchmarks = load_with_data(
        selector, flags.read_options(context), lambda options: output.read_and_warn(data, options)
    )
    with output.progress_bar("Cross-validating") if folds else nullcontext() as progress:
        assessment = assess(loaded, benchmarks, options, progress)
    if report:
        from mlp_select.evaluation.report import render_report

        write_file(report, render_report(loaded, assessment.evaluation).encode(), force=force)

    comparison = assessment.comparison
    if json:
        output.print_json(assessment.to_dict())
    else:
        _print(assessment.evaluation)
        if comparison and against:
            show = _print_differences if benchmarks.kind == "winners" else _print_comparison
            show(comparison, against, benchmarks.space)
    if comparison and not assessment.passed:
        slower = 100 * comparison.worst_slowdown
        log.warning("a size got %.1f%% slower, past --max-slowdown", slower)
        raise Exit(1)
