"""`report.html`: one file that needs no network and no script.

Its figures are inline SVG: curves, and maps with a point for each problem.
"""

import colorsys
import io
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.coverage import efficiency_table, greedy
from mlp_select.evaluation.scores import (
    LIBRARY_DEFAULT,
    SELECTOR,
    TITLES,
    Evaluation,
    clamp_ceiling,
    share_past_clamp,
)
from mlp_select.evaluation.tables import score_tables, worst_sizes_table
from mlp_select.evaluation.templates import render
from mlp_select.evaluation.verdict import verdict
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import UNKNOWN_SHAPE, Kernel, KernelShape
from mlp_select.problems.sizes import CLAMP, DIMENSIONS
from mlp_select.problems.space import Dimension
from mlp_select.storage.library import Library

COLOURS = ("#0b62c4", "#d9822b", "#2a9d6f", "#8a63c9", "#1c2530", "#d62728", "#8c6d31", "#b8b400")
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
        known = picks.efficiency[~evaluation.unknown(name)]
        if name != LIBRARY_DEFAULT and len(
            known
        ):  # The library's pick is known at only some sizes.
            values = np.quantile(known, shares, method="inverted_cdf")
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
    efficiency, weights = efficiency_table(benchmarks, np.arange(len(benchmarks.solutions)))
    chosen = greedy(efficiency, weights, [int((weights @ efficiency).argmax())], max(kept, 32))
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


_LIGHTNESSES = (0.25, 0.7, 0.5)
_GOLDEN_TURN = 0.381966  # Hues that are this share of a turn apart never repeat.
_MOST_POINTS = 1500
_MOST_IN_LEGEND = 14
_MOST_TICKS = 8
_WORST_POINTS = 100  # So many of the worst problems are drawn, however the rest is thinned.
_JITTER = 0.3  # Named dimensions have few values, so points are spread this far around theirs.
# A user's longer names are cut to fit the margins.
_LONGEST_TICK = 8
_LONGEST_TITLE = 40


def _places(benchmarks: Benchmarks) -> np.ndarray:
    """Return where each problem lies along each dimension: a number's octave, or a category."""
    is_category = [bool(dimension.categories) for dimension in benchmarks.space.dimensions]
    return np.where(is_category, benchmarks.sizes, np.log2(np.maximum(benchmarks.sizes, 0.5)))


def _winner_entropy(winners: np.ndarray, *places: np.ndarray) -> float:
    """Return how unsure the winner still is, once these places are known to within an octave."""
    _, groups = np.unique(np.round(places), axis=1, return_inverse=True)
    pairs, counts = np.unique(np.stack([groups, winners]), axis=1, return_counts=True)
    return float(-counts @ np.log(counts / np.bincount(groups)[pairs[0]]))


def _two_dimensions(benchmarks: Benchmarks, places: np.ndarray) -> list[int]:
    """Choose the axes: the GEMM dimensions that vary most, or those that tell the winner best."""
    by_spread = np.argsort(-places.std(axis=0), kind="stable").tolist()
    if benchmarks.space.is_gemm:
        return sorted(by_spread[:2])
    winners, columns = benchmarks.winners, places.T
    first = min(by_spread, key=lambda i: _winner_entropy(winners, columns[i]))
    others = [i for i in by_spread if i != first] or [first]
    return [first, min(others, key=lambda i: _winner_entropy(winners, columns[first], columns[i]))]


def _drawable(text: str, longest: int) -> str:
    """Return a user's text so that Matplotlib draws it as it is, in a font that it has."""
    plain = "".join(x if x.isascii() and x.isprintable() else "?" for x in text[:longest])
    return plain.replace("$", r"\$")


def _label_axis(axis: Axis, dimension: Dimension) -> None:
    def tick(place: float, _: object) -> str:
        if not dimension.categories:
            return f"{2**place:.0f}" if place >= -1 else ""
        is_category = 0 <= place <= dimension.largest
        return _drawable(dimension.categories[int(place)], _LONGEST_TICK) if is_category else ""

    axis.set_label_text(_drawable(dimension.name, _LONGEST_TITLE))
    axis.set_major_locator(MaxNLocator(_MOST_TICKS - 1, integer=True, min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(tick))


def _map_axes(
    benchmarks: Benchmarks, right: float
) -> tuple[Axes, np.ndarray, np.ndarray, np.ndarray]:
    """Return labelled axes, every problem's two coordinates, and the rows that are drawn."""
    axes, places, space = new_axes(right), _places(benchmarks), benchmarks.space
    chosen = _two_dimensions(benchmarks, places)
    lines = (axes.axvline, axes.axhline)
    for i, axis, line in zip(chosen, (axes.xaxis, axes.yaxis), lines, strict=True):
        _label_axis(axis, Dimension(DIMENSIONS[i]) if space.is_gemm else space.dimensions[i])
        if space.is_gemm and benchmarks.sizes[:, i].max() > CLAMP[i]:
            line(np.log2(CLAMP[i]), color=GREY, linestyle="--", linewidth=1)
    points = places[:, chosen]
    if not space.is_gemm:
        points = points + np.random.default_rng(0).uniform(-_JITTER, _JITTER, points.shape)
    rows = np.arange(0, len(points), 1 + len(points) // _MOST_POINTS)
    return axes, points[:, 0], points[:, 1], rows


class Picked(NamedTuple):
    """A kernel that the selector picks somewhere."""

    name: str
    sizes: int  # The number of sizes that it is picked for.
    tile: str  # It is empty if the tile is unknown.
    colour: str


def _colour(number: int) -> str:
    """Return a colour of the palette. After those come hues a golden angle apart, all distinct."""
    if number < len(COLOURS):
        return COLOURS[number]
    lightness = _LIGHTNESSES[number % len(_LIGHTNESSES)]
    return mpl.colors.to_hex(colorsys.hls_to_rgb(number * _GOLDEN_TURN % 1, lightness, 0.7))


def _tile(shape: KernelShape) -> str:
    if not (shape.tile_m and shape.tile_n):
        return ""
    tile = "x".join(str(x) for x in (shape.tile_m, shape.tile_n, shape.depth) if x)
    return f"{tile}, split {shape.split}" if (shape.split or 1) > 1 else tile


def picked_kernels(evaluation: Evaluation, kernels: Sequence[Kernel]) -> list[Picked]:
    """Return every kernel that is picked, the most picked first. `kernels` give their shapes."""
    shapes = {kernel.name: kernel.shape for kernel in kernels}
    counts = Counter(evaluation.outcomes[SELECTOR].kernel.tolist()).most_common()
    return [
        Picked(name, count, _tile(shapes.get(name, UNKNOWN_SHAPE)), _colour(number))
        for number, (name, count) in enumerate(counts)
    ]


def pick_map(evaluation: Evaluation, kernels: Sequence[Picked]) -> str:
    """Draw which kernel is picked where. Kernels appear as numbers, as their names are long."""
    axes, x, y, rows = _map_axes(evaluation.benchmarks, right=0.69)
    colours = {kernel.name: kernel.colour for kernel in kernels}
    picked = evaluation.outcomes[SELECTOR].kernel[rows]
    axes.scatter(x[rows], y[rows], s=16, c=[colours[name] for name in picked], linewidths=0)
    for number, kernel in enumerate(kernels[:_MOST_IN_LEGEND], start=1):
        label = f"{number}: {kernel.tile}" if kernel.tile else str(number)
        axes.plot([], [], "o", markersize=5, color=kernel.colour, label=label)
    axes.figure.legend(loc="center right", frameon=False, handletextpad=0, fontsize="small")
    return svg(axes)


def loss_map(evaluation: Evaluation) -> str:
    """Draw how much speed the pick loses where."""
    axes, x, y, rows = _map_axes(evaluation.benchmarks, right=0.95)
    lost = 100 * (1 - evaluation.filled(SELECTOR, np.nan))  # An unknown loss is not drawn.
    rows = np.union1d(rows, np.argsort(-lost)[:_WORST_POINTS])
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
        distribution=timed and distribution(evaluation),
        pick_map=pick_map(evaluation, picked),
        loss_map=loss_map(evaluation),
        kernel_curve=kernel_curve(benchmarks, len(selector.solutions)),
        training_curve=curve and training_curve(curve),
    )
