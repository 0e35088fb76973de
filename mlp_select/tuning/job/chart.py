"""The charts of `tune`'s report: for each layer shape, the speed-up against the token count."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import FuncFormatter, MaxNLocator

from mlp_select.evaluation.report import COLOURS, GREY, new_axes, svg
from mlp_select.problems.sizes import DIMENSIONS

_MOST_CHARTS = 12  # The shapes that take the most time get a chart. The tables have every size.
_CHANGED = COLOURS[0]
_STOCK = GREY
_HANDED_BACK = COLOURS[1]

SizeRow = Mapping[str, Any]


class Chart(NamedTuple):
    title: str  # The page escapes this, so no user's text is drawn.
    svg: str


def _colour(row: SizeRow) -> str:
    if row["handed_back"]:
        return _HANDED_BACK
    before, after = ((row[side]["kernel"], row[side]["index"]) for side in ("before", "after"))
    return _STOCK if before == after else _CHANGED


def _draw(rows: Sequence[SizeRow], column: int) -> str:
    axes = new_axes()
    octaves = np.log2([row["size"][column] for row in rows])
    low, high = np.transpose([row["interval"] for row in rows])
    colours = [_colour(row) for row in rows]
    axes.axhline(1, color="#59636e", linewidth=0.8)
    axes.vlines(octaves, low, high, colors=colours, linewidth=1)
    axes.scatter(octaves, [row["speedup"] for row in rows], s=18, c=colours, linewidths=0, zorder=3)
    axes.set(xlabel=f"tokens ({DIMENSIONS[column]})", ylabel="speed-up")
    axes.set_xlim(np.floor(octaves.min()) - 0.4, np.ceil(octaves.max()) + 0.4)
    axes.set_ylim(min(low.min(), 0.95) - 0.02, max(high.max(), 1.05) * 1.03)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda exponent, _: f"{2**exponent:.0f}"))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return svg(axes)


def shape_charts(result: Mapping[str, Any]) -> list[Chart]:
    """Return a chart for each group of the workload's sizes that differ only in the token count."""
    shapes: dict[tuple[str, int, str], list[SizeRow]] = defaultdict(list)
    for problem in (x for x in result["problems"] if x["varies"]):
        for row in (x for x in problem["sizes"] if x["speedup"] and not x["unseen"]):
            column = DIMENSIONS.index("N" if row["layer"] else problem["varies"])
            fixed = [
                f"{name}={value}"
                for i, (name, value) in enumerate(zip(DIMENSIONS, row["size"], strict=True))
                if i != column and (name, value) != ("batch", 1)
            ]
            shapes[problem["problem_type"], column, ", ".join(fixed)].append(row)

    def weight(rows: Sequence[SizeRow]) -> float:
        return sum(row["calls"] * row["before"]["us"] for row in rows)

    charts = []
    heaviest = sorted(shapes.items(), key=lambda item: -weight(item[1]))[:_MOST_CHARTS]
    for (problem_type, column, shape), rows in heaviest:
        layer = f"{rows[0]['layer']}: " if rows[0]["layer"] else ""
        kind = "" if problem_type == "unknown" else f" ({problem_type})"
        charts.append(Chart(f"{layer}{shape}{kind}", _draw(rows, column)))
    return charts
