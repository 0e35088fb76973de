"""Five-fold pick quality beside the baselines and the forest, scored from the saved selector.

The fold is the row number mod 5. With --split SEED the rows are shuffled first. The exit status is
1 if the selector is clearly behind another picker.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import ALL_TABLES, fit_forest, forest_inputs, print_header, print_row, read_table

import mlp_select as ms
from mlp_select.evaluation.baselines import baseline_outcomes
from mlp_select.evaluation.result import PLAIN, SELECTOR, TITLES

FOLDS = 5
WITH_FOREST = ("a100-mixed", "a100-timm", "a100-waves", "simulated")


class Run(NamedTuple):
    benchmarks: ms.Benchmarks
    config: ms.Config
    split: int | None = None
    share: float = 1.0  # of the training timings are kept, beside the first kernel's
    forest: bool = False


class Result(NamedTuple):
    efficiency: dict[str, np.ndarray]  # each picker's, at every held-out size
    macs: int
    ranges: int


def thinned(benchmarks: ms.Benchmarks, share: float) -> ms.Benchmarks:
    """As a tuning run with a small budget leaves a table: one kernel always, the rest sometimes."""
    tried = np.random.default_rng(0).random(benchmarks.speed.shape) < share
    tried[:, benchmarks.efficiency.mean(axis=0).argmax()] = True
    speed = np.where(tried, benchmarks.speed, np.nan)
    table = ms.Benchmarks(benchmarks.sizes, speed, benchmarks.solutions, problem=benchmarks.problem)
    return table.take(table.best > 0)


def one_fold(run: Run, fold: int) -> Result:
    rows = np.arange(len(run.benchmarks.sizes))
    if run.split is not None:
        rows = np.random.default_rng(run.split).permutation(rows)
    train, test = (run.benchmarks.take(x) for x in (rows % FOLDS != fold, rows % FOLDS == fold))
    if run.share < 1:
        train = thinned(train, run.share)
    with tempfile.TemporaryDirectory() as folder:
        ms.save(ms.fit(train, run.config), folder)
        selector, library = ms.load(folder), ms.load(Path(folder, "library.yaml"))
    own = {SELECTOR: selector, PLAIN: library.replace(ranges=None)}
    scores = {name: ms.evaluate(x, test, baselines=False).efficiency for name, x in own.items()}
    scores |= {name: x.efficiency for name, x in baseline_outcomes(train, test).items()}
    if run.forest:
        picked = fit_forest(train).predict(forest_inputs(test.sizes)).argmax(axis=1)
        scores["forest"] = test.efficiency[np.arange(len(picked)), picked]
    return Result(
        scores, selector.network.macs, len(selector.ranges.boxes if selector.ranges else ())
    )


def five_fold(runs: Sequence[Run], jobs: int) -> Iterator[Result]:
    """One result for each run, with the largest network and the most ranges of its folds."""
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        pending = [[pool.submit(one_fold, run, fold) for fold in range(FOLDS)] for run in runs]
        for folds in pending:
            scores, macs, ranges = zip(*(fold.result() for fold in folds), strict=True)
            joined = {name: np.concatenate([x[name] for x in scores]) for name in scores[0]}
            yield Result(joined, max(macs), max(ranges))


def report(name: str, result: Result) -> list[str]:
    """Print a table's rows, and give the pickers that are clearly ahead."""
    ahead = []
    print_header(name, "mean", "P10", "unmeasured picks", "our lead ± standard error")
    for picker, values in result.efficiency.items():
        lead = result.efficiency[SELECTOR] - values
        error = lead.std(ddof=1) / len(lead) ** 0.5
        figures = f"{values.mean():.4f}", f"{np.quantile(values, 0.1):.4f}", (values == 0).sum()
        compared = "" if picker == SELECTOR else f"{lead.mean():+.4f} ± {error:.4f}"
        print_row([TITLES.get(picker, picker), *figures, compared])
        if lead.mean() < -2 * error:
            ahead.append(f"{name}: behind {picker}")
    print(f"\nat most {result.macs:,} multiply-adds and {result.ranges} ranges")
    return ahead


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=WITH_FOREST, choices=[*ALL_TABLES, "all"])
    parser.add_argument("--config", default="default", help="a YAML file or a preset")
    parser.add_argument("--split", type=int, help="the seed of a fresh split")
    parser.add_argument("--share", type=float, default=1, help="train on this share of the timings")
    parser.add_argument("--jobs", type=int, default=1, help="fits to run at once")
    args = parser.parse_args()
    names = ALL_TABLES if "all" in args.tables else args.tables
    config = ms.load_config(args.config)
    runs = [Run(read_table(x), config, args.split, args.share, x in WITH_FOREST) for x in names]
    results = zip(names, five_fold(runs, args.jobs), strict=True)
    if ahead := [line for name, result in results for line in report(name, result)]:
        sys.exit("\n".join(["", *ahead]))


if __name__ == "__main__":
    main()
