"""Replay `suggest` on a measured table, against random sampling with as many and twice as many.

For each of five folds, both start from the same 50 random sizes of the other four folds, and are
scored on the fold. `suggest` chooses among those folds' remaining sizes.
"""

import argparse
from collections import defaultdict

import numpy as np
from common import TABLES, print_header, print_row, read_table

import mlp_select as ms
from mlp_select.gemm.sizes import find_rows

START, ROUNDS, SCORED = 50, (75, 100, 150), (100, 150)


def replay(benchmarks: ms.Benchmarks, config: ms.Config) -> dict[tuple[str, int], np.ndarray]:
    """The efficiency at every size, for each way of sampling and number of measurements."""
    rows = np.arange(len(benchmarks.sizes))
    scores: dict[tuple[str, int], np.ndarray] = defaultdict(lambda: np.zeros(len(rows)))

    def fit_and_score(way: str, measured: np.ndarray, test: np.ndarray) -> ms.Selector:
        selector = ms.fit(benchmarks.take(measured), config)
        evaluation = ms.evaluate(selector, benchmarks.take(test), baselines=False)
        scores[way, len(measured)][test] = evaluation.efficiency
        return selector

    for fold in range(5):
        test, pool = (
            rows[rows % 5 == fold],
            np.random.default_rng(fold).permutation(rows[rows % 5 != fold]),
        )
        for count in sorted({*SCORED, *(2 * x for x in SCORED)}):
            fit_and_score("random", pool[:count], test)
        measured = pool[:START]
        selector = fit_and_score("suggest", measured, test)
        for count in ROUNDS:
            sizes = ms.suggest(selector, count - len(measured), candidates=benchmarks.sizes[pool])
            measured = np.concatenate([measured, find_rows(sizes, benchmarks.sizes)])
            selector = fit_and_score("suggest", measured, test)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tables", nargs="+", default=["a100-mixed", "a100-timm"], choices=list(TABLES)
    )
    parser.add_argument("--config", default="fast", help="a YAML file or a preset")
    args = parser.parse_args()
    print_header(
        "table",
        "measured",
        "`suggest`",
        "random",
        "random, twice as many",
        "lead over that ± standard error",
    )
    for name in args.tables:
        scores = replay(read_table(name), ms.load_config(args.config))
        for count in SCORED:
            ours, same, twice = (
                scores["suggest", count],
                scores["random", count],
                scores["random", 2 * count],
            )
            lead = f"{(ours - twice).mean():+.3f} ± {(ours - twice).std() / len(ours) ** 0.5:.3f}"
            print_row([name, count, *(f"{x.mean():.3f}" for x in (ours, same, twice)), lead])


if __name__ == "__main__":
    main()
