"""One sentence on whether a selector is worth deploying."""

import numpy as np

from mlp_select.evaluation.result import LIBRARY_DEFAULT, SELECTOR, TITLES, Evaluation
from mlp_select.inference.selector import Selector
from mlp_select.store.library import Library

_CLEAR = 2  # A lead of this many standard errors is taken to be real.
_LEAST_SIZES = 5  # With fewer sizes, a standard error means nothing.
_LOADABLE = ("best_single", "gridbased")  # A library could hold these in place of a network.


def _rival(evaluation: Evaluation, unseen: np.ndarray) -> tuple[str | None, np.ndarray]:
    """Return the rival and the rows to judge by: the library's own pick, or the best baseline."""
    outcomes = evaluation.outcomes
    if LIBRARY_DEFAULT in outcomes:
        timed = unseen & (outcomes[LIBRARY_DEFAULT].speed > 0)
        if timed.sum() >= _LEAST_SIZES:
            return LIBRARY_DEFAULT, timed
    means = {x: outcomes[x].efficiency[unseen].mean() for x in _LOADABLE if x in outcomes}
    return max(means, key=lambda name: means[name], default=None), unseen


def _advice(evaluation: Evaluation, rival: str | None, rows: np.ndarray) -> str:
    if rival is None:
        return "No verdict without baselines"
    lead, error = evaluation.lead_over(rival, rows)
    if lead <= 0:
        return "Do not deploy"
    if lead <= _CLEAR * error:
        return "Measure more sizes before you deploy, as the gain may be chance"
    if (evaluation.outcomes[SELECTOR].status[rows] == "cannot_run").any():
        return "Deploy only after checking the picks that cannot run"
    return "Deploy"


def _figures(
    selector: Selector | Library, evaluation: Evaluation, rival: str | None, rows: np.ndarray
) -> str:
    benchmarks, own = evaluation.benchmarks, evaluation.outcomes[SELECTOR]
    unseen = (
        "" if isinstance(selector, Library) or not len(selector.provenance.sizes) else "unseen "
    )
    sizes = f"{rows.sum():,} {unseen}{'simulated ' if benchmarks.simulated else ''}sizes"
    mean = own.efficiency[rows].mean()
    text = f"on {sizes} the picks reach {mean:.1%} of the best speed"
    if benchmarks.kind != "timings":
        text = f"on {sizes} {mean:.1%} of the picks are the winner"
    if rival is not None:
        theirs = evaluation.outcomes[rival].efficiency[rows].mean()
        text += f", against {theirs:.1%} for the {TITLES[rival]}"
    if failures := (own.status[rows] == "cannot_run").sum():
        text += f"; {failures:,} of them cannot run"
    return text


def verdict(selector: Selector | Library, evaluation: Evaluation) -> str:
    """Say whether to deploy, judging only by sizes that the selector was not trained on."""
    unseen = ~evaluation.trained_on
    if unseen.sum() < _LEAST_SIZES:
        return f"No verdict: fewer than {_LEAST_SIZES} of these sizes were kept from training."
    rival, rows = _rival(evaluation, unseen)
    advice = "As it stands" if isinstance(selector, Library) else _advice(evaluation, rival, rows)
    return f"{advice}: {_figures(selector, evaluation, rival, rows)}."
