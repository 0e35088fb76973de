"""Five-fold pick quality against the network's budget of multiply-adds, as a table and a plot."""

import argparse
import itertools
from pathlib import Path

import numpy as np
from common import ALL_TABLES, print_header, print_row, read_table
from matplotlib.figure import Figure
from quality import MAIN_TABLES, Run, five_fold

import mlp_select as ms
from mlp_select.evaluation.scores import SELECTOR

BUDGETS = (3000, 7000, 15_000, 30_000, 100_000)
LABELS = {"a100-waves": "a100-waves (simulated)", "simulated": "our simulated GPU"}


def plot(figures: dict[str, list[tuple[float, float]]], path: Path) -> None:
    """Draw each table's mean and tenth percentile against the budget."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, 2)
    for panel, (axes, title) in enumerate(zip(panels, ("mean", "P10"), strict=True)):
        for name, points in figures.items():
            axes.plot(BUDGETS, [x[panel] for x in points], "o-", label=LABELS.get(name, name))
        axes.set(xscale="log", xlabel="budget (multiply-adds)", ylabel=f"{title} efficiency")
        axes.set_xticks(BUDGETS, [f"{x:,}" for x in BUDGETS])
        axes.minorticks_off()
        axes.grid(color="#e6e8eb")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=MAIN_TABLES, choices=ALL_TABLES)
    parser.add_argument("--config", default="default", help="a YAML file or a preset")
    parser.add_argument("--jobs", type=int, default=1, help="fits to run at once")
    parser.add_argument("-o", "--output", type=Path, default="budget.png", help="the plot")
    args = parser.parse_args()
    config = ms.load_config(args.config)
    runs = [
        Run(table, config.replace(max_macs=macs))
        for table, macs in itertools.product(map(read_table, args.tables), BUDGETS)
    ]
    results, figures = five_fold(runs, args.jobs), {}
    print_header("mean / P10", *(f"{macs:,}" for macs in BUDGETS))
    for name in args.tables:
        scores = [next(results).efficiency[SELECTOR] for _ in BUDGETS]
        figures[name] = [(x.mean(), float(np.quantile(x, 0.1))) for x in scores]
        print_row([name, *(f"{mean:.4f} / {p10:.3f}" for mean, p10 in figures[name])])
    plot(figures, args.output)


if __name__ == "__main__":
    main()
