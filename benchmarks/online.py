"""Replay `Tuner` on measured tables, whose problems arrive one by one in the order of the rows.

The peers are timing every pair, and timing as many random kernels at each problem as the tuner
did. Every request counts, failed ones too. With --cost, the tuner's own work for a new problem is
compared with one refit of a 200-tree forest.
"""

import argparse
import time
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from common import ALL_TABLES, fit_forest, print_header, print_row, read_table

import mlp_select as ms

TABLES = ("a100-mixed", "a100-timm", "a100-waves", "h100-mixed")
RANDOM_REPEATS = 20
COST_WINDOW = 200  # The cost is the mean over this many of the last problems.


def replay(tuner: ms.Tuner, table: ms.Benchmarks, rows: Iterable[int]) -> np.ndarray:
    """Return the efficiency of `best`, the number of timings and the tuner's seconds, by row."""
    column_of = {name: column for column, name in enumerate(table.kernels)}
    work, results = table.space.work(table.sizes), []
    for row in rows:
        problem, speed = table.space.decode(table.sizes[row]), table.speed[row].tolist()
        count, started = 0, time.process_time()
        while names := tuner.ask(problem):
            for name in names:
                own = speed[column_of[name]]
                tuner.tell(problem, name, work[row] / own if own > 0 else None)
            count += len(names)
        best, seconds = tuner.best(problem), time.process_time() - started
        own = speed[column_of[best]] if best else 0
        results.append((own / table.best[row] if own > 0 else 0, count, seconds))
    return np.array(results).T


def random_search(table: ms.Benchmarks, counts: np.ndarray) -> float:
    """Return the mean efficiency of the best of `counts` random kernels at each problem."""
    rng, efficiency = np.random.default_rng(0), table.efficiency
    timed = np.arange(efficiency.shape[1]) < np.maximum(counts, 1)[:, None]
    draws = (rng.permuted(timed, axis=1) for _ in range(RANDOM_REPEATS))
    return float(np.mean([(efficiency * drawn).max(axis=1) for drawn in draws]))


def tuner_for(table: ms.Benchmarks, seed: int, prior: ms.Benchmarks | None = None) -> ms.Tuner:
    return ms.Tuner(table.solutions, dims=table.space, prior=prior, seed=seed)


def print_quality(title: str, table: ms.Benchmarks, tuner: ms.Tuner) -> None:
    efficiency, counts, _ = replay(tuner, table, range(len(table.sizes)))
    first, *_, last = (f"{part.mean():.1f}" for part in np.array_split(counts, 4))
    timings = (
        f"{table.speed.size:,}",
        f"{counts.sum():,.0f} ({counts.sum() / table.speed.size:.1%})",
    )
    scores = f"{efficiency.mean():.4f}", f"{np.quantile(efficiency, 0.01):.3f}"
    unusable, peer = (efficiency == 0).sum(), f"{random_search(table, counts):.3f}"
    print_row([title, *timings, f"{first}, {last}", *scores, unusable, peer])


def print_cost(title: str, table: ms.Benchmarks, seed: int) -> None:
    tuner = tuner_for(table, seed)
    seconds = replay(tuner, table, range(len(table.sizes)))[2]
    timed, started = tuner.benchmarks(), time.process_time()
    fit_forest(timed)
    forest = time.process_time() - started
    times = seconds.mean(), seconds[-COST_WINDOW:].mean(), seconds.max(), forest
    ratio = f"{seconds[-COST_WINDOW:].mean() / forest:.3f}"
    print_row([title, f"{len(table.sizes):,}", *(f"{1e3 * x:,.1f}" for x in times), ratio])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=TABLES, choices=ALL_TABLES)
    parser.add_argument("--problems", type=int, default=480, help="the first rows of each table")
    parser.add_argument("--prior", choices=ALL_TABLES, help="also start from this table")
    parser.add_argument("--cost", action="store_true", help="measure the tuner's own work instead")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    tables = {name: read_table(name).take(slice(args.problems)) for name in args.tables}
    if args.cost:
        costs = "Mean, ms", f"Last {COST_WINDOW}, ms", "Worst, ms", "Forest, ms", "Last / forest"
        print_header("Table", "Problems", *costs)
        for name, table in (tables | {"simulated": ms.simulate(5000)}).items():
            print_cost(name, table, args.seed)
        return
    timings = "Every pair", "Timings", "For each problem, first and last quarter"
    print_header("Table", *timings, "Mean", "P1", "Unusable", "Random search")
    priors: dict[str, ms.Benchmarks | None] = {"": None}
    if args.prior:
        prior = read_table(args.prior)
        shuffled = replace(prior, speed=np.random.default_rng(0).permutation(prior.speed, axis=1))
        priors |= {f", from {args.prior}": prior, ", from that shuffled": shuffled}
    for name, table in tables.items():
        for title, start in priors.items():
            print_quality(name + title, table, tuner_for(table, args.seed, start))


if __name__ == "__main__":
    main()
