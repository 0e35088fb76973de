"""Replay `tune` and `suggest` on measured tables, against timing random whole rows or pairs.

The sizes of four folds are the candidates, and the selector is scored on the fifth. `tune` pays for
every request, failed ones too. With --prior, it starts from another GPU's table.
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

import numpy as np
from common import ALL_TABLES, print_header, print_row, read_table

import mlp_select as ms
from mlp_select.problems.sizes import find_rows, flops

FOLDS = 5
WHOLE_ROWS = {"a100-mixed": 300, "a100-timm": 150}
OTHER_WHOLE_ROWS = 150
SUGGEST_ROUNDS = (25, 50, 75, 100)
WITH_PRIOR, WITHOUT_PRIOR = 500, 1500  # These are numbers of timings.
RANDOM_WIDTH = 5  # Random search times this many kernels at each of its sizes.

# A way takes the candidates' table and a config. It returns a selector and its cost in timings.
Way = Callable[[ms.Benchmarks, ms.Config], tuple[ms.Selector, int]]


def random_rows(pool: ms.Benchmarks, config: ms.Config, rows: int) -> tuple[ms.Selector, int]:
    chosen = pool.take(np.random.default_rng(config.seed).permutation(len(pool.sizes))[:rows])
    return ms.fit(chosen, config), chosen.speed.size


def random_pairs(pool: ms.Benchmarks, config: ms.Config, timings: int) -> tuple[ms.Selector, int]:
    rng = np.random.default_rng(config.seed)
    chosen = pool.take(rng.permutation(len(pool.sizes))[: timings // RANDOM_WIDTH])
    rounds = rng.permuted(np.indices(chosen.speed.shape)[1], axis=1)
    timed = rounds < timings // len(chosen.sizes)
    return ms.fit(replace(chosen, speed=np.where(timed, chosen.speed, np.nan)), config), timed.sum()


def suggested_rows(pool: ms.Benchmarks, config: ms.Config) -> tuple[ms.Selector, int]:
    selector, measured = None, np.zeros(0, np.int64)
    for count in SUGGEST_ROUNDS:
        sizes = ms.suggest(selector, count - len(measured), candidates=pool.sizes)
        measured = np.concatenate([measured, find_rows(sizes, pool.sizes)])
        selector = ms.fit(pool.take(measured), config)
    assert selector is not None
    return selector, pool.take(measured).speed.size


def tuned(
    pool: ms.Benchmarks, config: ms.Config, timings: int, prior: ms.Benchmarks | None = None
) -> tuple[ms.Selector, int]:
    row_of = {tuple(size): row for row, size in enumerate(pool.sizes.tolist())}
    column_of = {name: column for column, name in enumerate(pool.kernels)}
    requests = []

    def measure(size: tuple[int, ...], kernel: str) -> float | None:
        requests.append((size, kernel))
        speed = pool.speed[row_of[size], column_of[kernel]]
        return float(flops(np.array(size)) / 1e9 / speed) if speed > 0 else None

    result = ms.tune(
        measure, pool.sizes, pool.kernels, max_timings=timings, config=config, prior=prior
    )
    return result.selector, len(requests)


def held_out(table: ms.Benchmarks, config: ms.Config, way: Way, run: int) -> tuple[np.ndarray, int]:
    """Return the efficiency at each size of one fold, and its cost. Each run has its own seed."""
    is_held = np.arange(len(table.sizes)) % FOLDS == run % FOLDS
    selector, cost = way(table.take(~is_held), config.replace(seed=run))
    return ms.evaluate(selector, table.take(is_held), baselines=False).efficiency, cost


def ways_for(name: str, kernels: int, args: argparse.Namespace) -> dict[str, Way]:
    """Return the ways to compare, by title. The first is the peer."""
    if args.prior:
        prior = read_table(args.prior)
        shuffled = replace(prior, speed=np.random.default_rng(0).permutation(prior.speed, axis=1))
        return {
            "`tune`, three times the timings": partial(tuned, timings=WITHOUT_PRIOR),
            "random pairs": partial(random_pairs, timings=WITH_PRIOR),
            "`tune`": partial(tuned, timings=WITH_PRIOR),
            f"`tune` from {args.prior}": partial(tuned, timings=WITH_PRIOR, prior=prior),
            "`tune` from that, shuffled": partial(tuned, timings=WITH_PRIOR, prior=shuffled),
        }
    rows = SUGGEST_ROUNDS[-1] if args.suggest else WHOLE_ROWS.get(name, OTHER_WHOLE_ROWS)
    ways: dict[str, Way] = {f"{rows} random whole rows": partial(random_rows, rows=rows)}
    if args.suggest:
        return ways | {f"{rows} whole rows from `suggest`": suggested_rows}
    for part in args.parts:
        ways[f"`tune`, 1/{part}"] = partial(tuned, timings=rows * kernels // part)
    return ways


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=list(WHOLE_ROWS), choices=ALL_TABLES)
    parser.add_argument("--config", default="default", help="a YAML file or a preset")
    parser.add_argument("--parts", nargs="+", type=int, default=[3, 5], help="3 is a third")
    parser.add_argument("--suggest", action="store_true", help="replay suggest's sizes instead")
    parser.add_argument("--prior", choices=ALL_TABLES, help="replay a start from this table")
    parser.add_argument("--no-shapes", action="store_true", help="hide the kernels' names")
    parser.add_argument("--repeats", type=int, default=1, help="of all folds, with other seeds")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    args = parser.parse_args()
    config, runs = ms.load_config(args.config), range(FOLDS * args.repeats)
    print_header("Table", "Timings spent on", "Timings", "Mean", "P10", "Unusable", "Lead")
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        started = {}
        for name in args.tables:
            table = read_table(name)
            if args.no_shapes:
                nameless = tuple(ms.Kernel(f"kernel{i}") for i in range(len(table.kernels)))
                table = replace(table, solutions=nameless)
            for title, way in ways_for(name, len(table.kernels), args).items():
                started[name, title] = pool.map(partial(held_out, table, config, way), runs)
        peers: dict[str, np.ndarray] = {}
        for (name, title), results in started.items():
            folds, costs = zip(*results, strict=True)
            efficiency = np.concatenate(folds).reshape(args.repeats, -1)
            ahead = (efficiency - peers.setdefault(name, efficiency)).mean(axis=0)
            lead = f"{ahead.mean():+.4f} ± {ahead.std() / len(ahead) ** 0.5:.4f}"
            figures = f"{efficiency.mean():.4f}", f"{np.quantile(efficiency, 0.1):.3f}"
            unusable = f"{(efficiency == 0).mean():.2%}"
            cost = f"{np.mean(costs):,.0f}"
            print_row([name, title, cost, *figures, unusable, lead if ahead.any() else ""])


if __name__ == "__main__":
    main()
