"""The verdict: one or two sentences on whether a selector is worth deploying.

A pick that was not timed is unknown. A search times the kernels that it thinks well of, so leaving
such picks out flatters a picker. The verdict lets that favour the rival, and never the selector.
"""

import numpy as np

from mlp_select.data.formats import vllm
from mlp_select.evaluation.scores import FEW_GAPS, LIBRARY_DEFAULT, SELECTOR, TITLES, Evaluation
from mlp_select.model.selector import Selector
from mlp_select.storage.library import Library

_NO = "Do not deploy"
_CLEAR = 2  # A lead of this many standard errors is taken to be real.
_LEAST_SIZES = 5  # With fewer sizes, a standard error means nothing.
_LEAST_TIMED = 0.1  # A rival must be timed at this share of the sizes, to be judged by those.
_LOADABLE = ("best_single", "gridbased")  # A library could hold these in place of a network.


def _rival(evaluation: Evaluation, unseen: np.ndarray) -> tuple[str | None, np.ndarray]:
    """Return the rival and the rows to judge by: the library's own pick, or the best baseline."""
    outcomes = evaluation.outcomes
    if LIBRARY_DEFAULT in outcomes:
        timed = unseen & (outcomes[LIBRARY_DEFAULT].speed > 0)
        if timed.sum() >= _LEAST_SIZES:
            return LIBRARY_DEFAULT, timed
    # For vLLM, anyone can copy the nearest file.
    names = [*_LOADABLE, *["nearest"] * (evaluation.benchmarks.problem.family == vllm.FAMILY)]
    leads = {x: evaluation.lead_over(x, unseen)[0] for x in names if x in outcomes}
    return min(leads, key=leads.__getitem__, default=None), unseen


def _has_gaps(evaluation: Evaluation, pickers: list[str], rows: np.ndarray) -> bool:
    return any(evaluation.unknown(name)[rows].mean() > FEW_GAPS for name in pickers)


def _advice(evaluation: Evaluation, rival: str | None, rows: np.ndarray) -> str:
    if rival is None:
        return "No verdict without baselines"

    def lead(ours: float, theirs: float) -> tuple[float, float]:
        """Return the lead and its error, if unknown picks have these efficiencies."""
        values = evaluation.filled(SELECTOR, ours) - evaluation.filled(rival, theirs)
        return evaluation.mean_and_error(values, rows)

    timed = np.count_nonzero(rows & ~evaluation.unknown(rival))
    least, error = lead(0, np.nan if timed >= max(_LEAST_TIMED * rows.sum(), _LEAST_SIZES) else 1)
    if least > _CLEAR * error:
        if (evaluation.outcomes[SELECTOR].status[rows] == "cannot_run").any():
            return "Deploy only after checking the picks that cannot run"
        is_sparse = _has_gaps(evaluation, [SELECTOR], rows)
        return "Deploy only after timing the picks that are untried" if is_sparse else "Deploy"
    if _has_gaps(evaluation, [SELECTOR, rival], rows):
        return _NO if lead(1, 0)[0] <= 0 else "No verdict, since too many picks were not timed"
    if lead(np.nan, np.nan)[0] <= 0:
        return _NO
    return "Measure more sizes before you deploy, as the gain may be chance"


def _share(evaluation: Evaluation, picker: str, rows: np.ndarray) -> str:
    """Return a picker's mean efficiency, or the range of it that the untimed picks leave."""
    low, high = (f"{evaluation.filled(picker, x)[rows].mean():.1%}" for x in (0, 1))
    return low if low == high else f"{low} to {high}"


def _figures(
    selector: Selector | Library, evaluation: Evaluation, rival: str | None, rows: np.ndarray
) -> str:
    benchmarks = evaluation.benchmarks
    is_trained = not isinstance(selector, Library) and len(selector.provenance.sizes) > 0
    sizes = f"{rows.sum():,} {'unseen ' * is_trained}{'simulated ' * benchmarks.simulated}sizes"
    own, score = _share(evaluation, SELECTOR, rows), evaluation.score(SELECTOR, rows)
    text, figure = f"on {sizes} the picks reach {own} of the best speed", "mean"
    if benchmarks.kind != "timings":
        text, figure = f"on {sizes} {own} of the picks are the winner", "agreement"
    text += " (95% interval: {:.1%} to {:.1%})".format(*score.intervals[figure])
    if rival is not None:
        text += f", against {_share(evaluation, rival, rows)} for the {TITLES[rival]}"
    if score.cannot_run:
        text += f"; {score.cannot_run:,} of them cannot run"
    if rival is not None and _has_gaps(evaluation, [SELECTOR, rival], rows):
        text += ". The ranges allow for the picks that were not timed"
        if (both := rows & ~evaluation.unknown(SELECTOR) & ~evaluation.unknown(rival)).any():
            ours, theirs = (_share(evaluation, name, both) for name in (SELECTOR, rival))
            text += f"; at the {both.sum():,} sizes where both were, it is {ours} against {theirs}"
    return text


def is_no_better(evaluation: Evaluation) -> bool:
    """Return whether the verdict is not to deploy."""
    unseen = ~evaluation.trained_on
    return unseen.sum() >= _LEAST_SIZES and _advice(evaluation, *_rival(evaluation, unseen)) == _NO


def verdict(selector: Selector | Library, evaluation: Evaluation) -> str:
    """Say whether to deploy, judging only by sizes that the selector was not trained on."""
    unseen = ~evaluation.trained_on
    if unseen.sum() < _LEAST_SIZES:
        return f"No verdict: fewer than {_LEAST_SIZES} of these sizes were kept from training."
    rival, rows = _rival(evaluation, unseen)
    advice = "As it stands" if isinstance(selector, Library) else _advice(evaluation, rival, rows)
    return f"{advice}: {_figures(selector, evaluation, rival, rows)}."
