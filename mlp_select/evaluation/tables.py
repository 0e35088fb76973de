"""An evaluation in words: tables for the terminal and the report alike, and the verdict."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.evaluation.evaluate import Comparison
from mlp_select.evaluation.scores import LIBRARY_DEFAULT, PLAIN, SELECTOR, TITLES, Evaluation, Score
from mlp_select.files.table import Table
from mlp_select.model.selector import Selector
from mlp_select.problems.space import Space, Value
from mlp_select.storage.library import Library

_FIGURES = {
    "mean": "mean",
    "geometric_mean": "geomean",
    "p10": "P10",
    "p1": "P1",
    "worst": "worst",
    "time_ratio": "time ratio",
    "agreement": "agreement",
}
_COUNTS = {"cannot_run": "cannot run", "skipped": "skipped", "untried": "untried"}
_OF_TIMED_PICKS = ("geometric_mean", "time_ratio")
_STAR_NOTE = "* Leaves out the picks that have no timing, which count as 0 in the mean"
_RANGES_NOTE = (
    "This selector uses size ranges, as `select` and `deploy` do. library.yaml and logic.yaml "
    "hold the network without them"
)


def _problem_header(space: Space) -> str:
    """Return the header of a column of `_problem_label`s."""
    return "MxNxBATCHxK" if space.is_gemm else "problem"


def _problem_label(space: Space, values: Sequence[Value]) -> str:
    """Return the text for a problem that is given by its values."""
    return space.label(space.row(values), separator=", ")


def _cell(score: Score, figure: str) -> str:
    value = getattr(score, figure)
    if value is None:
        return ""
    leaves_out = figure in _OF_TIMED_PICKS and score.cannot_run + score.skipped + score.untried
    return f"*{value:.3f}" if leaves_out else f"{value:.3f}"


def _footer(scores: Mapping[str, Score], rows: list[list[str]]) -> str:
    own, notes = scores[SELECTOR], []
    if own.top_k:
        top_k = ", ".join(f"top-{k} {value:.3f}" for k, value in own.top_k.items())
        what = "Agreement" if own.mean is None else "Mean efficiency"
        notes.append(f"{what} of the best of the first k: {top_k}")
    if PLAIN in scores:
        notes.append(_RANGES_NOTE)
    if any(cell.startswith("*") for row in rows for cell in row):
        notes.append(_STAR_NOTE)
    return ".\n".join(notes)


def _table(title: str, scores: Mapping[str, Score]) -> Table:
    own = scores[SELECTOR]
    timed = own.mean is not None
    figures = list(_FIGURES) if timed else ["agreement"]
    counts = list(_COUNTS) if timed else ["cannot_run"]
    rows = []
    for name, score in scores.items():
        values = (_cell(score, figure) for figure in figures)
        rows.append([TITLES[name], *values, *(str(getattr(score, count)) for count in counts)])
    for end, caption in reversed(list(enumerate(("  95% from", "  95% to")))):
        ends = (f"{own.intervals[x][end]:.3f}" if x in own.intervals else "" for x in figures)
        rows.insert(1, [caption, *ends, *[""] * len(counts)])
    header = ["", *(_FIGURES[x] for x in figures), *(_COUNTS[x] for x in counts)]
    return Table(header, rows, title=title, footer=_footer(scores, rows))


def score_tables(evaluation: Evaluation) -> list[Table]:
    """Return the tables for all sizes, for the unseen ones, and for a workload's calls."""
    rows, seen = len(evaluation.trained_on), int(evaluation.trained_on.sum())
    timed = evaluation.benchmarks.kind == "timings"
    what = "Efficiency" if timed else "Agreement with the winner (lost speed cannot be known)"
    data = "simulated sizes" if evaluation.benchmarks.simulated else "sizes"
    flag = f"; {seen:,} of them were trained on, which flatters the selector" if seen else ""
    tables = (
        (f"{what} on {rows:,} {data}, {evaluation.method}{flag}", evaluation.scores),
        (f"On the {rows - seen:,} sizes that were not trained on", evaluation.unseen_scores),
        ("Weighted by the workload's calls", evaluation.scores_by_calls),
    )
    return [_table(title, scores) for title, scores in tables if scores]


def worst_sizes_table(evaluation: Evaluation, count: int) -> Table:
    """Return the sizes at which the picks are worst."""
    space, is_timed = evaluation.benchmarks.space, evaluation.benchmarks.kind == "timings"

    def outcome(row: Mapping[str, Any]) -> str:
        has_figure = row["status"] == "ok" and is_timed
        return f"{row['efficiency']:.3f}" if has_figure else row["status"].replace("_", " ")

    rows = [
        (
            _problem_label(space, x["size"]),
            outcome(x),
            "yes" if x["trained_on"] else "no",
            x["picked"],
            x["best"],
        )
        for x in evaluation.worst_sizes(count)
    ]
    header = (_problem_header(space), "efficiency", "trained on", "picked", "best")
    return Table(header, rows, left=(0, 3, 4), title="Worst sizes")


def changes_table(comparison: Comparison, benchmarks: Benchmarks) -> Table:
    """Return the sizes that got slower or, if the data has only winners, another pick."""
    space = benchmarks.space
    if benchmarks.kind == "winners":
        different = [
            (_problem_label(space, x["size"]), x["old"], x["new"], x["winner"])
            for x in comparison.different
        ]
        return Table((_problem_header(space), "old", "new", "winner"), different, left=range(4))
    slower = [
        (
            _problem_label(space, x["size"]),
            f"{x['slowdown']:.1%}",
            x["status"].replace("_", " "),
            x["old"],
            x["new"],
        )
        for x in comparison.slower
    ]
    header = (_problem_header(space), "slower by", "new pick", "old", "new")
    return Table(header, slower, left=(0, 3, 4))


_NO = "Do not deploy"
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
        return _NO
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
