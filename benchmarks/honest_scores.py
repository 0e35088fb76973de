"""Set the score that `train` prints on a thinned table beside the true one from the full table.

Each run thins part of a real table as a user would, and trains on that. The truth is the shipped
selector's mean efficiency on all the other problems, with every timing of the full table.
"""

import argparse
import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np
from common import print_header, print_row, read_table
from online import replay, tuner_for

import mlp_select as ms
from mlp_select.evaluation.verdict import verdict

POOL = 250  # A user measures at most this many problems.
CLUSTERS, COPIES = 40, 5
GUIDED_TIMINGS = 500
PRIORS = {"h100-mixed": "a100-mixed", "a100-mixed": "h100-mixed"}

table_of = cache(read_table)
# A way takes the table's name, the problems that may be measured, and a seed.
Way = Callable[[str, ms.Benchmarks, int], ms.Benchmarks]


def whole_rows(name: str, pool: ms.Benchmarks, seed: int) -> ms.Benchmarks:
    return pool


def by_a_tuner(name: str, pool: ms.Benchmarks, seed: int) -> ms.Benchmarks:
    replay(tuner := tuner_for(pool, seed), pool, range(len(pool.sizes)))
    return tuner.benchmarks()


def with_a_prior(name: str, pool: ms.Benchmarks, seed: int) -> ms.Benchmarks:
    row_of = {tuple(size): row for row, size in enumerate(pool.sizes.tolist())}

    def measure(size: tuple[int, ...], kernel: str) -> float | None:
        speed = pool.speed[row_of[size], pool.kernels.index(kernel)]
        return float(pool.space.work(np.array(size)) / speed) if speed > 0 else None

    config, prior = ms.load_config("fast").replace(seed=seed), table_of(PRIORS[name])
    options = {"max_timings": GUIDED_TIMINGS, "config": config, "prior": prior}
    return ms.tune(measure, pool.sizes, pool.kernels, **options).benchmarks  # type: ignore[arg-type]


def clustered(name: str, pool: ms.Benchmarks, seed: int) -> ms.Benchmarks:
    """Copy a few real problems to adjacent sizes. The copies' timings are simulated as equal."""
    few, along = pool.take(slice(CLUSTERS)), "m" if pool.space.is_gemm else "batch"
    step = np.array(pool.space.names) == along
    return few.join(*(replace(few, sizes=few.sizes + i * step) for i in range(1, COPIES)))


WAYS: dict[Way, tuple[str, ...]] = {
    whole_rows: ("a100-timm", "mi300x-convolutions"),
    by_a_tuner: ("a100-mixed", "a100-timm", "mi300x-convolutions", "a100-attention"),
    with_a_prior: tuple(PRIORS),
    clustered: ("a100-timm", "mi300x-convolutions"),
}


class Run(NamedTuple):
    """What `train` printed, and what is true."""

    mean: float
    low: float
    high: float
    truth: float
    cannot_run: float  # The share of the picks on the other problems that have no timing there.
    advice: str
    true_lead: float  # This is over the kernel that is the best single one on the other problems.


def one_run(config: ms.Config, way: Way, name: str, seed: int) -> Run:
    logging.disable(logging.WARNING)
    full = table_of(name)
    rows = np.random.default_rng(seed).permutation(len(full.sizes))
    trained = ms.train(way(name, full.take(rows[:POOL]), seed), config.replace(seed=seed))
    assert trained.held_out is not None
    score, others = trained.held_out.scores["selector"], full.take(rows[POOL:])
    truth = ms.evaluate(trained.selector, others, baselines=False).efficiency
    advice = verdict(trained.selector, trained.held_out).split()[0].strip(":")
    lead = truth.mean() - others.efficiency.mean(axis=0).max()
    return Run(
        score.mean or 0, *score.intervals["mean"], truth.mean(), np.mean(truth == 0), advice, lead
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--config", default="default", help="a YAML file or a preset")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    args = parser.parse_args()
    run, everything = partial(one_run, ms.load_config(args.config)), []
    print_header("Thinned", "Table", "Printed", "Interval", "True", "Inside", "Unusable", "Deploy")
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        started = {
            (way, name): pool.map(partial(run, way, name), range(args.seeds))
            for way, names in WAYS.items()
            for name in names
        }
        for (way, name), results in started.items():
            everything += (runs := list(results))
            mean, low, high, truth, unusable = np.mean([x[:5] for x in runs], axis=0)
            inside = sum(x.low <= x.truth <= x.high for x in runs)
            figures = f"{mean:.3f}", f"{low:.3f} to {high:.3f}", f"{truth:.3f}", inside
            deploy = Counter(x.advice for x in runs)["Deploy"]
            print_row([way.__name__.replace("_", " "), name, *figures, f"{unusable:.1%}", deploy])
    inside = sum(x.low <= x.truth <= x.high for x in everything)
    wrong = sum(x.advice == "Deploy" and x.true_lead <= 0 for x in everything)
    print(f"\nThe truth lay in the interval in {inside} of {len(everything)} runs.")
    print(f"{wrong} verdicts said to deploy what is no better than the best single kernel.")


if __name__ == "__main__":
    main()
