"""The report's curves, and what all its figures share. Each figure is inline SVG."""

import io
from collections.abc import Sequence

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.evaluation.result import LIBRARY_DEFAULT, SELECTOR, TITLES, Evaluation
from mlp_select.training import pruning

COLOURS = ("#0b62c4", "#d9822b", "#2a9d6f", "#8a63c9", "#c94f7c", "#6d9dc5", "#8c6d31", "#b8b400")
GREY = "#9aa1a9"


def new_axes(right: float = 0.98) -> Axes:
    """Return empty axes. The margins are fixed, as fitting them takes as long as drawing."""
    margins = {"left": 0.14, "right": right, "bottom": 0.13, "top": 0.98}
    axes = Figure(figsize=(5.4, 3.6)).subplots(gridspec_kw=margins)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e8eb", linewidth=0.7)
    axes.set_axisbelow(True)
    return axes


def svg(axes: Axes) -> str:
    """Return a figure as an SVG element. The same data gives the same bytes."""
    text = io.StringIO()
    with mpl.rc_context({"svg.hashsalt": "mlp-select", "svg.fonttype": "none"}):
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        axes.figure.savefig(text, format="svg", metadata=metadata)  # type: ignore[union-attr]
    page = text.getvalue()
    return "<svg " + page[page.index("viewBox=") :].replace(
        ' xmlns="http://www.w3.org/2000/svg"', ""
    )


def distribution(evaluation: Evaluation) -> str:
    """Draw each picker's efficiencies, from the worst size to the best."""
    axes, lowest = new_axes(), 0.9
    shares = np.linspace(0, 1, 401)
    for (name, picks), colour in zip(evaluation.outcomes.items(), COLOURS, strict=False):
        if name != LIBRARY_DEFAULT:  # The library's own pick is known at only some sizes.
            values = np.quantile(picks.efficiency, shares, method="inverted_cdf")
            width, layer = (2.4, 3) if name == SELECTOR else (1.3, 2)
            axes.plot(
                100 * shares, values, color=colour, label=TITLES[name], lw=width, zorder=layer
            )
            lowest = min(lowest, values[0] if name == SELECTOR else values[20])
    axes.set(xlabel="sizes, worst first (%)", ylabel="efficiency", ylim=(lowest - 0.03, 1.01))
    axes.legend(loc="lower right", frameon=False)
    return svg(axes)


def kernel_curve(benchmarks: Benchmarks, kept: int) -> str:
    """Draw the best that any picker could do, against the number of kernels that it has."""
    efficiency, weights = pruning.efficiency_table(benchmarks, np.arange(len(benchmarks.solutions)))
    chosen = pruning.greedy(
        efficiency, weights, [int((weights @ efficiency).argmax())], max(kept, 32)
    )
    reach = weights @ np.maximum.accumulate(efficiency[:, chosen], axis=1)
    axes = new_axes()
    axes.plot(np.arange(1, len(reach) + 1), reach, color=COLOURS[0], marker="o", markersize=3)
    axes.axvline(kept, color=GREY, linestyle="--", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure = "mean efficiency" if benchmarks.kind == "timings" else "agreement"
    axes.set(xlabel="kernels", ylabel=f"{figure} of perfect picks")
    return svg(axes)


def training_curve(curve: Sequence[float]) -> str:
    """Draw the efficiency that the network lost while it was trained."""
    axes = new_axes()
    axes.plot(np.arange(1, len(curve) + 1) / len(curve) * 100, curve, color=COLOURS[0], marker=".")
    axes.set(xlabel="steps done (%)", ylabel="efficiency lost on training batches", ylim=(0, None))
    return svg(axes)
