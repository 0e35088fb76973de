"""`report.html`: one file that needs no network and no script."""

from collections.abc import Sequence

import jinja2

from mlp_select.evaluation.result import Evaluation
from mlp_select.evaluation.scores import clamp_ceiling, share_past_clamp
from mlp_select.gemm.sizes import label
from mlp_select.inference.selector import Selector
from mlp_select.report import plots
from mlp_select.report.tables import score_tables

_WORST_SIZES = 12


def render_report(selector: Selector, evaluation: Evaluation, warnings: Sequence[str] = ()) -> str:
    """The HTML of a report on `selector`, from the result of `evaluate` or `cross_validate`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlp_select.report", "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["size"] = label
    benchmarks, curve = evaluation.benchmarks, selector.provenance.curve
    timed = benchmarks.kind == "timings"
    return environment.get_template("report.html.jinja").render(
        selector=selector,
        benchmarks=benchmarks,
        timed=timed,
        warnings=warnings,
        tables=score_tables(evaluation),
        worst=evaluation.worst_sizes(_WORST_SIZES),
        most_picked=plots.most_picked(evaluation),
        past_clamp=share_past_clamp(benchmarks.sizes),
        ceiling=clamp_ceiling(benchmarks),
        distribution=timed and plots.distribution(evaluation),
        pick_map=plots.pick_map(evaluation),
        loss_map=plots.loss_map(evaluation),
        kernel_curve=plots.kernel_curve(benchmarks, len(selector.solutions)),
        training_curve=curve and plots.training_curve(curve),
    )
