"""`report.html`: one file that needs no network and no script."""

from collections.abc import Sequence

import jinja2

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.evaluation.result import Evaluation
from mlp_select.evaluation.scores import clamp_ceiling, share_past_clamp
from mlp_select.gemm.sizes import label
from mlp_select.inference.selector import Selector
from mlp_select.report import plots
from mlp_select.report.tables import score_tables
from mlp_select.report.verdict import verdict

_WORST_SIZES = 12


def _subject(selector: Selector, benchmarks: Benchmarks) -> str:
    """What is known of the selector and of the problem."""
    facts = [f"{len(selector.solutions):,} kernels, and {len(benchmarks.solutions):,} in the data"]
    if selector.has_network:
        facts.append(f"{selector.network.macs:,} multiply-adds")
        if selector.ranges is not None:
            facts.append(f"{len(selector.ranges.boxes)} size ranges")
    labels = (benchmarks.problem.type_label, benchmarks.problem.gpu_label)
    return "; ".join([*facts, *(text for text in labels if text != "unknown")])


def render_report(selector: Selector, evaluation: Evaluation, warnings: Sequence[str] = ()) -> str:
    """The HTML of a report on `selector`, from the result of `evaluate` or `cross_validate`.

    >>> import mlp_select as ms
    >>> benchmarks = ms.simulate(60, 4)
    >>> config = ms.Config(steps=100, samples=500, trees=6, max_macs=3000)
    >>> selector = ms.fit(benchmarks.take(slice(40)), config)
    >>> "20 unseen simulated sizes" in render_report(selector, ms.evaluate(selector, benchmarks))
    True
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlp_select.report", "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["size"] = label
    benchmarks, curve = evaluation.benchmarks, selector.provenance.curve
    timed = benchmarks.kind == "timings"
    picked = plots.picked_kernels(evaluation, (*benchmarks.solutions, *selector.solutions))
    return environment.get_template("report.html.jinja").render(
        verdict=verdict(selector, evaluation),
        subject=_subject(selector, benchmarks),
        benchmarks=benchmarks,
        timed=timed,
        warnings=warnings,
        tables=score_tables(evaluation),
        worst=evaluation.worst_sizes(_WORST_SIZES),
        picked=picked,
        past_clamp=share_past_clamp(benchmarks.sizes),
        ceiling=round(clamp_ceiling(benchmarks), 3) if selector.has_network else 1,
        distribution=timed and plots.distribution(evaluation),
        pick_map=plots.pick_map(evaluation, picked),
        loss_map=plots.loss_map(evaluation),
        kernel_curve=plots.kernel_curve(benchmarks, len(selector.solutions)),
        training_curve=curve and plots.training_curve(curve),
    )
