"""Five-fold pick quality beside the baselines and the forest, scored from the saved selector.

The fold is the row number mod 5. With --split SEED the rows are shuffled first. The exit status is
1 if the selector is clearly behind another picker.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import (
    ALL_TABLES,
    DIMENSIONS,
    fit_forest,
    forest_inputs,
    print_header,
    print_row,
    read_table,
)

import mlp_select as ms
from mlp_select.evaluation.evaluate import baseline_outcomes
from mlp_select.evaluation.scores import PLAIN, SELECTOR, TITLES

FOLDS = 5
MAIN_TABLES = ("a100-mixed", "a100-timm", "a100-waves", "simulated")
WITH_FOREST = (*MAIN_TABLES, "h100-mixed", *DIMENSIONS)


class Run(NamedTuple):
    """One table with the settings to score on it."""

    benchmarks: ms.Benchmarks
    config: ms.Config
    split: int | None = None
    share: float = 1.0  # This share of the training timings is kept, and all of the best kernel's.
    forest: bool = False


class Result(NamedTuple):
    """The scores of a run, and the size of its network."""

    efficiency: dict[str, np.ndarray]  # Each picker's efficiency on every held-out problem.
    macs: int
    ranges: int


def thinned(benchmarks: ms.Benchmarks, share: float) -> ms.Benchmarks:
    """Thin a table as a small budget would: one kernel is always timed, and the rest sometimes."""
    tried = np.random.default_rng(0).random(benchmarks.speed.shape) < share
    tried[:, benchmarks.efficiency.mean(axis=0).argmax()] = True
    speed = np.where(tried, benchmarks.speed, np.nan)
    table = replace(benchmarks, speed=speed)
    return table.take(table.best > 0)


def one_fold(run: Run, fold: int) -> Result:
    """Train without one fold, and score every picker on it."""
    rows = np.arange(len(run.benchmarks.sizes))
    if run.split is not None:
        rows = np.random.default_rng(run.split).permutation(rows)
    train, test = (run.benchmarks.take(x) for x in (rows % FOLDS != fold, rows % FOLDS == fold))
    if run.share < 1:
        train = thinned(train, run.share)
    with tempfile.TemporaryDirectory() as folder:
        ms.save(ms.fit(train, run.config), folder)
        own = {SELECTOR: (selector := ms.load(folder))}
        if train.space.is_gemm:
            own[PLAIN] = ms.load(Path(folder, "library.yaml")).replace(ranges=None)
    scores = {name: ms.evaluate(x, test, baselines=False).efficiency for name, x in own.items()}
    scores |= {name: x.efficiency for name, x in baseline_outcomes(train, test).items()}
    forests = {"forest": False} | ({"forest on clamped sizes": True} if train.space.is_gemm else {})
    for name, clamped in forests.items() if run.forest else ():
        inputs = forest_inputs(test.sizes, test.space, clamped=clamped)
        picked = fit_forest(train, clamped=clamped).predict(inputs).argmax(axis=1)
        scores[name] = test.efficiency[np.arange(len(picked)), picked]
    return Result(
        scores, selector.network.macs, len(selector.ranges.boxes if selector.ranges else ())
    )


def five_fold(runs: Sequence[Run], jobs: int) -> Iterator[Result]:
    """Yield one result for each run, with the largest network and the most ranges of its folds."""
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        pending = [[pool.submit(one_fold, run, fold) for fold in range(FOLDS)] for run in runs]
        for folds in pending:
            scores, macs, ranges = zip(*(fold.result() for fold in folds), strict=True)
            joined = {name: np.concatenate([x[name] for x in scores]) for name in scores[0]}
            yield Result(joined, max(macs), max(ranges))


def report(name: str, result: Result) -> list[str]:
    """Print a table's rows, and return the pickers that are clearly ahead."""
    ahead = []
    print_header(name, "mean", "P10", "P1", "unmeasured picks", "our lead ± standard error")
    for picker, values in result.efficiency.items():
        lead = result.efficiency[SELECTOR] - values
        error = lead.std(ddof=1) / len(lead) ** 0.5
        figures = [f"{x:.4f}" for x in (values.mean(), *np.quantile(values, [0.1, 0.01]))]
        compared = "" if picker == SELECTOR else f"{lead.mean():+.4f} ± {error:.4f}"
        print_row([TITLES.get(picker, picker), *figures, (values == 0).sum(), compared])
        if lead.mean() < -2 * error:
            ahead.append(f"{name}: behind {picker}")
    print(f"\nat most {result.macs:,} multiply-adds and {result.ranges} ranges")
    return ahead


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tables", nargs="+", default=(*MAIN_TABLES, *DIMENSIONS), choices=[*ALL_TABLES, "all"]
    )
    parser.add_argument("--config", default="default", help="a YAML file or a preset")
    parser.add_argument("--max-macs", type=int, help="another budget of multiply-adds")
    parser.add_argument("--no-forest", action="store_true", help="save the time of the forest")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the fits")
    parser.add_argument("--split", type=int, help="the seed of a fresh split")
    parser.add_argument("--share", type=float, default=1, help="train on this share of the timings")
    parser.add_argument("--jobs", type=int, default=1, help="fits to run at once")
    args = parser.parse_args()
    names = ALL_TABLES if "all" in args.tables else args.tables
    config = ms.load_config(args.config)
    config = config.replace(max_macs=args.max_macs or config.max_macs, seed=args.seed)
    with_forest = () if args.no_forest else WITH_FOREST
    runs = [Run(read_table(x), config, args.split, args.share, x in with_forest) for x in names]
    results = zip(names, five_fold(runs, args.jobs), strict=True)
    if ahead := [line for name, result in results for line in report(name, result)]:
        sys.exit("\n".join(["", *ahead]))


if __name__ == "__main__":
    main()
