"""An evaluation as tables, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.evaluation.evaluate import Comparison
from mlp_select.evaluation.scores import (
    OF_TIMED_PICKS,
    PLAIN,
    SELECTOR,
    TITLES,
    Evaluation,
    Score,
)
from mlp_select.files.table import Table
from mlp_select.problems.space import Space, Value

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
_STAR_NOTE = "* Leaves out the picks that have no timing"
_BOUNDS_NOTE = (
    "The mean leaves out only the untried picks, and counts the others as 0. Its range is from all "
    "untried picks at 0 to all at 1, and the 95% interval allows for that too"
)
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
    if value is None or score.bounds == (0, 1):
        return ""
    leaves_out = score.bounds and score.untried
    leaves_out = leaves_out or (figure in OF_TIMED_PICKS and score.cannot_run + score.skipped)
    return f"*{value:.3f}" if leaves_out else f"{value:.3f}"


def _has_gaps(scores: Mapping[str, Score]) -> bool:
    return any(score.bounds and score.untried for score in scores.values())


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
    if _has_gaps(scores):
        notes.append(_BOUNDS_NOTE)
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
    if _has_gaps(scores):
        ranges = ["{:.3f} to {:.3f}".format(*x.bounds or ()) for x in scores.values()]
        for row, cell in zip(
            [header, *rows], ["range", ranges[0], "", "", *ranges[1:]], strict=True
        ):
            row.insert(2, cell)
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
