"""Five-fold pick quality beside the baselines and the forest, scored from the exported library.

The fold is the row number mod 5. With --split SEED the rows are shuffled first.
"""

import argparse
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from common import (
    MI350X_ARCHIVE,
    TABLES,
    efficiency,
    fit_forest,
    forest_inputs,
    print_header,
    print_row,
    read_table,
    shared_data,
)

import mlp_select as ms
from mlp_select.evaluation.baselines import baseline_outcomes
from mlp_select.evaluation.result import SELECTOR, TITLES

# Mean, P10, and the most picks of an unmeasured kernel.
TARGETS = {"a100-mixed": (0.987, 0.955, 1), "a100-timm": (0.977, 0.930, 1)}
MOST_MACS = 30_000


def five_fold(
    benchmarks: ms.Benchmarks, config: ms.Config, split: int | None, *, forest: bool
) -> tuple[dict[str, np.ndarray], int, float]:
    """Each picker's efficiency at every size, the largest network, and the seconds of a fit."""
    rows = len(benchmarks.sizes)
    fold = (
        np.arange(rows) if split is None else np.random.default_rng(split).permutation(rows)
    ) % 5
    scores: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(rows))
    macs, seconds = 0, 0.0
    for left_out in (fold == i for i in range(5)):
        train, test = benchmarks.take(~left_out), benchmarks.take(left_out)
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            ms.save(ms.fit(train, config), folder)
            seconds += time.perf_counter() - start
            selector = ms.load(Path(folder, "library.yaml"))
        macs = max(macs, selector.network.macs)
        scores[SELECTOR][left_out] = ms.evaluate(selector, test, baselines=False).efficiency
        for name, picks in baseline_outcomes(train, test).items():
            scores[name][left_out] = picks.efficiency
        if forest:
            picked = fit_forest(train).predict(forest_inputs(test.sizes)).argmax(axis=1)
            scores["forest"][left_out] = efficiency(test)[np.arange(len(picked)), picked]
    return scores, macs, seconds / 5


def report(name: str, benchmarks: ms.Benchmarks, config: ms.Config, split: int | None) -> list[str]:
    """Print a table's rows, and give the targets that it misses."""
    scores, macs, seconds = five_fold(benchmarks, config, split, forest=name in TARGETS)
    missed = []
    print_header(name, "mean", "P10", "unmeasured picks", "our lead ± standard error")
    for picker, values in scores.items():
        lead = scores[SELECTOR] - values
        error = lead.std(ddof=1) / len(lead) ** 0.5
        figures = values.mean(), np.quantile(values, 0.1), int((values == 0).sum())
        compared = "" if picker == SELECTOR else f"{lead.mean():+.4f} ± {error:.4f}"
        print_row(
            [
                TITLES.get(picker, picker),
                f"{figures[0]:.4f}",
                f"{figures[1]:.4f}",
                figures[2],
                compared,
            ]
        )
        if lead.mean() < -2 * error:
            missed.append(f"{name}: behind {picker}")
        if picker == SELECTOR and name in TARGETS:
            mean, p10, unmeasured = TARGETS[name]
            if figures[0] < mean or figures[1] < p10 or figures[2] > unmeasured or macs > MOST_MACS:
                missed.append(
                    f"{name}: short of {mean} / {p10} / {unmeasured} in {MOST_MACS} multiply-adds"
                )
    print(f"\nat most {macs:,} multiply-adds; {seconds:.0f} s a fit")
    return missed


def read(name: str) -> ms.Benchmarks:
    if name != "mi350x":
        return read_table(name)
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(shared_data() / MI350X_ARCHIVE) as archive,
    ):
        archive.extractall(folder, filter="data")
        return ms.read_benchmarks(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tables", nargs="+", default=list(TARGETS), choices=[*TABLES, "mi350x", "all"]
    )
    parser.add_argument("--config", default="default", help="a YAML file or a preset")
    parser.add_argument("--split", type=int, help="the seed of a fresh split")
    args = parser.parse_args()
    names = [*TABLES, "mi350x"] if "all" in args.tables else args.tables
    config = ms.load_config(args.config)
    if missed := [line for name in names for line in report(name, read(name), config, args.split)]:
        sys.exit("\n".join(["", "Missed:", *missed]))


if __name__ == "__main__":
    main()
