"""The report's figures, as inline SVG. Kernels appear as numbers, so no user's text is drawn."""

import colorsys
import io
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.evaluation.result import LIBRARY_DEFAULT, SELECTOR, TITLES, Evaluation
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.shape import UNKNOWN_SHAPE, KernelShape
from mlp_select.gemm.sizes import CLAMP, DIMENSIONS
from mlp_select.training import pruning

_COLOURS = ("#0b62c4", "#d9822b", "#2a9d6f", "#8a63c9", "#c94f7c", "#6d9dc5", "#8c6d31", "#b8b400")
_GREY = "#9aa1a9"
_LIGHTNESSES, _GOLDEN_TURN = (0.25, 0.7, 0.5), 0.381966
_MOST_POINTS, _MOST_IN_LEGEND = 1500, 14


def _axes(right: float = 0.98) -> Axes:
    """The margins are fixed, since to work them out takes as long as to draw."""
    margins = {"left": 0.14, "right": right, "bottom": 0.13, "top": 0.98}
    axes = Figure(figsize=(5.4, 3.6)).subplots(gridspec_kw=margins)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e8eb", linewidth=0.7)
    axes.set_axisbelow(True)
    return axes


def svg(axes: Axes) -> str:
    text = io.StringIO()
    with mpl.rc_context({"svg.hashsalt": "mlp-select", "svg.fonttype": "none"}):
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        axes.figure.savefig(text, format="svg", metadata=metadata)  # type: ignore[union-attr]
    svg = text.getvalue()
    return "<svg " + svg[svg.index("viewBox=") :].replace(' xmlns="http://www.w3.org/2000/svg"', "")


def distribution(evaluation: Evaluation) -> str:
    axes, lowest = _axes(), 0.9
    shares = np.linspace(0, 1, 401)
    for (name, picks), colour in zip(evaluation.outcomes.items(), _COLOURS, strict=False):
        if name != LIBRARY_DEFAULT:  # it is known at only some sizes
            values = np.quantile(picks.efficiency, shares, method="inverted_cdf")
            width, layer = (2.4, 3) if name == SELECTOR else (1.3, 2)
            axes.plot(
                100 * shares, values, color=colour, label=TITLES[name], lw=width, zorder=layer
            )
            lowest = min(lowest, values[0] if name == SELECTOR else values[20])
    axes.set(xlabel="sizes, worst first (%)", ylabel="efficiency", ylim=(lowest - 0.03, 1.01))
    axes.legend(loc="lower right", frameon=False)
    return svg(axes)


def _size_axes(sizes: np.ndarray, right: float) -> tuple[Axes, np.ndarray, np.ndarray, np.ndarray]:
    """Axes of the two dimensions that vary most, and the rows to draw on them."""
    axes = _axes(right)
    across, up = sorted(np.argsort(-np.log2(sizes).std(axis=0), kind="stable")[:2])
    for dimension, axis, line in (
        (across, axes.xaxis, axes.axvline),
        (up, axes.yaxis, axes.axhline),
    ):
        axis.set_label_text(DIMENSIONS[dimension])
        axis.set_major_locator(MaxNLocator(7, integer=True))
        axis.set_major_formatter(FuncFormatter(lambda exponent, _: f"{2**exponent:.0f}"))
        if sizes[:, dimension].max() > CLAMP[dimension]:
            line(np.log2(CLAMP[dimension]), color=_GREY, linestyle="--", linewidth=1)
    rows = np.arange(0, len(sizes), 1 + len(sizes) // _MOST_POINTS)
    return axes, np.log2(sizes[:, across]), np.log2(sizes[:, up]), rows


class Picked(NamedTuple):
    name: str
    sizes: int  # how many it is picked for
    tile: str  # empty if it is unknown
    colour: str


def _colour(number: int) -> str:
    """After the palette, hues a golden angle apart, which never repeat."""
    if number < len(_COLOURS):
        return _COLOURS[number]
    lightness = _LIGHTNESSES[number % len(_LIGHTNESSES)]
    return mpl.colors.to_hex(colorsys.hls_to_rgb(number * _GOLDEN_TURN % 1, lightness, 0.7))


def _tile(shape: KernelShape) -> str:
    if not (shape.tile_m and shape.tile_n):
        return ""
    tile = "x".join(str(x) for x in (shape.tile_m, shape.tile_n, shape.depth) if x)
    return f"{tile}, split {shape.split}" if (shape.split or 1) > 1 else tile


def picked_kernels(evaluation: Evaluation, kernels: Sequence[Kernel]) -> list[Picked]:
    """Every kernel that is picked, the most picked first. `kernels` give their shapes."""
    shapes = {kernel.name: kernel.shape for kernel in kernels}
    counts = Counter(evaluation.outcomes[SELECTOR].kernel.tolist()).most_common()
    return [
        Picked(name, count, _tile(shapes.get(name, UNKNOWN_SHAPE)), _colour(number))
        for number, (name, count) in enumerate(counts)
    ]


def pick_map(evaluation: Evaluation, kernels: Sequence[Picked]) -> str:
    axes, x, y, rows = _size_axes(evaluation.benchmarks.sizes, right=0.69)
    colours = {kernel.name: kernel.colour for kernel in kernels}
    picked = evaluation.outcomes[SELECTOR].kernel[rows]
    axes.scatter(x[rows], y[rows], s=16, c=[colours[name] for name in picked], linewidths=0)
    for number, kernel in enumerate(kernels[:_MOST_IN_LEGEND], start=1):
        label = f"{number}: {kernel.tile}" if kernel.tile else str(number)
        axes.plot([], [], "o", markersize=5, color=kernel.colour, label=label)
    axes.figure.legend(loc="center right", frameon=False, handletextpad=0, fontsize="small")
    return svg(axes)


def loss_map(evaluation: Evaluation) -> str:
    axes, x, y, rows = _size_axes(evaluation.benchmarks.sizes, right=0.95)
    lost = 100 * (1 - evaluation.efficiency)
    rows = np.union1d(rows, np.argsort(-lost)[:100])  # thinning must not hide the worst
    rows = rows[np.argsort(lost[rows], kind="stable")]
    timed = evaluation.benchmarks.kind == "timings"
    colours = mpl.colors.LinearSegmentedColormap.from_list(
        "lost", ["#c9d3dd", "#f0a030", "#b3001b"], N=25
    )
    points = axes.scatter(x[rows], y[rows], c=lost[rows], s=16, cmap=colours, linewidths=0)
    points.set_clim(0, 25 if timed else 100)
    if timed:
        bar = axes.figure.colorbar(points, label="speed lost (%)", extend="max")
        bar.solids.set(rasterized=False, edgecolor="face")  # type: ignore[union-attr]
    return svg(axes)


def kernel_curve(benchmarks: Benchmarks, kept: int) -> str:
    efficiency, weights = pruning.efficiency_table(benchmarks, np.arange(len(benchmarks.solutions)))
    chosen = pruning.greedy(
        efficiency, weights, [int((weights @ efficiency).argmax())], max(kept, 32)
    )
    reach = weights @ np.maximum.accumulate(efficiency[:, chosen], axis=1)
    axes = _axes()
    axes.plot(np.arange(1, len(reach) + 1), reach, color=_COLOURS[0], marker="o", markersize=3)
    axes.axvline(kept, color=_GREY, linestyle="--", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure = "mean efficiency" if benchmarks.kind == "timings" else "agreement"
    axes.set(xlabel="kernels", ylabel=f"{figure} of perfect picks")
    return svg(axes)


def training_curve(curve: Sequence[float]) -> str:
    axes = _axes()
    axes.plot(np.arange(1, len(curve) + 1) / len(curve) * 100, curve, color=_COLOURS[0], marker=".")
    axes.set(xlabel="steps done (%)", ylabel="efficiency lost on training batches", ylim=(0, None))
    return svg(axes)
