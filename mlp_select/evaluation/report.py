"""`report.html`: one file that needs no network and no script."""

from collections.abc import Sequence

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.evaluation import plots
from mlp_select.evaluation.plots import loss_map, pick_map, picked_kernels
from mlp_select.evaluation.scores import Evaluation, clamp_ceiling, share_past_clamp
from mlp_select.evaluation.tables import score_tables, verdict, worst_sizes_table
from mlp_select.evaluation.templates import render
from mlp_select.model.selector import Selector
from mlp_select.storage.library import Library

_WORST_SIZES = 12


def _subject(selector: Selector | Library, benchmarks: Benchmarks) -> str:
    """Return a line that describes the selector and the problem type."""
    facts = [f"{len(selector.solutions):,} kernels, and {len(benchmarks.solutions):,} in the data"]
    if not isinstance(selector, Library):
        facts.append(f"{selector.network.macs:,} multiply-adds")
        if selector.ranges is not None:
            facts.append(f"{len(selector.ranges.boxes)} size ranges")
    labels = (benchmarks.problem.type_label, benchmarks.problem.gpu_label)
    return "; ".join([*facts, *(text for text in labels if text != "unknown")])


def render_report(
    selector: Selector | Library, evaluation: Evaluation, warnings: Sequence[str] = ()
) -> str:
    """Render a report on a selector.

    Args:
        selector: The selector that the report is about.
        evaluation: The result of `evaluate` or of `cross_validate`.
        warnings: Sentences to show at the top.

    Returns:
        One HTML page, with its figures inside it.

    >>> import mlp_select as ms
    >>> benchmarks = ms.simulate(60, 4)
    >>> config = ms.Config(steps=100, samples=500, trees=6, max_macs=3000)
    >>> selector = ms.fit(benchmarks.take(slice(40)), config)
    >>> "20 unseen simulated sizes" in render_report(selector, ms.evaluate(selector, benchmarks))
    True
    """
    benchmarks = evaluation.benchmarks
    curve = () if isinstance(selector, Library) else selector.provenance.curve
    timed = benchmarks.kind == "timings"
    picked = picked_kernels(evaluation, (*benchmarks.solutions, *selector.solutions))
    return render(
        "report.html.jinja",
        verdict=verdict(selector, evaluation),
        subject=_subject(selector, benchmarks),
        benchmarks=benchmarks,
        timed=timed,
        warnings=warnings,
        tables=score_tables(evaluation),
        worst=worst_sizes_table(evaluation, _WORST_SIZES),
        picked=picked,
        past_clamp=share_past_clamp(benchmarks.sizes, benchmarks.space),
        ceiling=round(clamp_ceiling(benchmarks), 3) if not isinstance(selector, Library) else 1,
        distribution=timed and plots.distribution(evaluation),
        pick_map=pick_map(evaluation, picked),
        loss_map=loss_map(evaluation),
        kernel_curve=plots.kernel_curve(benchmarks, len(selector.solutions)),
        training_curve=curve and plots.training_curve(curve),
    )
