"""Replay `Tuner` on real timings of thousands of configs, beside Kernel Tuner and Optuna.

Every search is answered from the same table. A failed timing counts, and a repeated one is free.
"""

import argparse
import contextlib
import io
import itertools
import json
import resource
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import print_header, print_row, shared_data
from sklearn.ensemble import ExtraTreesRegressor

import mlp_select as ms

COUNTS = (25, 50, 100, 200)
COUNTS_WITH_PRIOR = (10, 25, 50, 100)
EXPERTS = {"h100-experts": ["num_tokens"], "amd-fp4-experts": ["token", "inter_dim"]}
TIMINGS_FOR_A_SIZE = 25
ONE_PROBLEM = {"n": 1}

# A search takes a table with a row for each config, a number of timings and a seed. It returns the
# rows that it has timed, in order.
Search = Callable[[pd.DataFrame, int, int], list[int]]


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(shared_data() / "large-spaces" / f"{name}.csv")


def tables_by_gpu(name: str) -> dict[str, pd.DataFrame]:
    groups = read(name).groupby("gpu")
    return {str(gpu): own.drop(columns="gpu").reset_index(drop=True) for gpu, own in groups}


def settings_of(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns="ms")


def rows_by_config(table: pd.DataFrame) -> dict[tuple[int, ...], int]:
    return {tuple(x): row for row, x in enumerate(settings_of(table).to_numpy().tolist())}


def shares(table: pd.DataFrame) -> np.ndarray:
    """Return each config's share of the best speed, which is 0 if it fails."""
    return (table.ms.min() / table.ms).fillna(0).to_numpy()


def ours(
    table: pd.DataFrame, timings: int | None, seed: int, prior: pd.DataFrame | None = None
) -> list[int]:
    """Search with `Tuner`. With no number of `timings`, it stops by itself."""
    earlier = None
    if prior is not None:
        kernels = [ms.Kernel(settings=x) for x in settings_of(prior).to_dict("records")]
        speed, space = (1 / prior.ms).fillna(-1), ms.Space.of(["n"], [(1,)])
        earlier = ms.Benchmarks(np.array([[1]]), np.array([speed]), tuple(kernels), space=space)
    tuner = ms.Tuner(
        settings_of(table).to_dict("records"),
        dims=["n"],
        max_timings=timings,
        tolerance=0 if timings else None,
        prior=earlier,
        seed=seed,
    )
    row_of, rows = rows_by_config(table), []
    while names := tuner.ask(ONE_PROBLEM):
        rows.append(row_of[tuple(tuner.config(names[0]).values())])
        milliseconds = table.ms[rows[-1]]
        tuner.tell(ONE_PROBLEM, names[0], milliseconds / 1e3 if milliseconds > 0 else None)
    return rows


def random_search(table: pd.DataFrame, timings: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).permutation(len(table))[:timings].tolist()


def forest_search(table: pd.DataFrame, timings: int, seed: int) -> list[int]:
    """Start at random, then time the configs whose trees' mean plus deviation is highest."""
    logs = np.log2(np.maximum(settings_of(table).to_numpy(), 0.5))
    products = [x + y for x, y in itertools.combinations(logs.T, 2)]
    features = np.column_stack([logs, logs % 1 == 0, *products]).astype(np.float32)
    rows, speed = random_search(table, 8, seed), shares(table)
    while len(rows) < timings:
        forest = ExtraTreesRegressor(16, random_state=seed).fit(features[rows], speed[rows])
        guesses = np.array([tree.predict(features) for tree in forest.estimators_])
        hope = guesses.mean(axis=0) + guesses.std(axis=0)
        hope[rows] = -np.inf
        rows += np.argsort(-hope)[: 2 if len(rows) < 50 else 4].tolist()
    return rows[:timings]


def optuna_search(table: pd.DataFrame, timings: int, seed: int) -> list[int]:
    """Search with Optuna's default sampler. A config that the table lacks costs no timing."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    values = {name: sorted(set(own)) for name, own in settings_of(table).items()}
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    row_of, speed, rows = rows_by_config(table), shares(table), dict[int, None]()
    for _ in range(5 * timings):  # It may repeat itself without end.
        trial = study.ask()
        config = tuple(own[trial.suggest_int(x, 0, len(own) - 1)] for x, own in values.items())
        if (row := row_of.get(config)) is not None:
            rows[row] = None
        study.tell(trial, 0 if row is None else speed[row])
        if len(rows) == timings:
            break
    return list(rows)


def kernel_tuner_search(table: pd.DataFrame, timings: int, seed: int, strategy: str) -> list[int]:
    """Search with one of Kernel Tuner's strategies, in its mode that replays a cache file."""
    import random

    import kernel_tuner

    values = {name: sorted(set(own)) for name, own in settings_of(table).items()}
    row_of, cache = rows_by_config(table), {}
    for config, row in row_of.items():
        result = table.ms[row] if table.ms[row] > 0 else "RuntimeFailedConfig"
        costs = dict.fromkeys(("compile_time", "verification_time", "benchmark_time"), 0)
        entry = dict(zip(values, config, strict=True)) | costs | {"time": result}
        cache[",".join(map(str, config))] = entry

    def is_listed(config: dict[str, int]) -> bool:
        return tuple(config[name] for name in values) in row_of

    header = {"device_name": "replay", "kernel_name": "kernel", "problem_size": [1]}
    header |= {"tune_params_keys": list(values), "objective": "time"}
    random.seed(seed)
    np.random.seed(seed)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path = Path(folder) / "cache.json"
        path.write_text(json.dumps(header | {"tune_params": values, "cache": cache}))
        with warnings.catch_warnings(action="ignore"):
            results, _ = kernel_tuner.tune_kernel(
                "kernel",
                "__global__ void kernel() {}",
                1,
                [],
                values,
                restrictions=is_listed,
                strategy=strategy,
                strategy_options={"max_fevals": timings},
                cache=str(path),
                simulation_mode=True,
                quiet=True,
            )
    return list(dict.fromkeys(row_of[tuple(x[name] for name in values)] for x in results))[:timings]


SEARCHES: dict[str, Search] = {
    "mlp-select": ours,
    "Kernel Tuner, genetic_algorithm": partial(kernel_tuner_search, strategy="genetic_algorithm"),
    "Kernel Tuner, hybrid_vndx": partial(kernel_tuner_search, strategy="hybrid_vndx"),
    "Optuna, TPE": optuna_search,
    "A plain forest search": forest_search,
    "Random": random_search,
}


def curve(search: Search, timings: int, table: pd.DataFrame, seed: int) -> np.ndarray:
    """Return the share of the best speed that a search has found after each timing."""
    found = np.maximum.accumulate(shares(table)[search(table, timings, seed)])
    return np.pad(found, (0, timings - len(found)), "edge")


def cells(curves: np.ndarray, counts: Sequence[int]) -> list[str]:
    """Return the mean after each of `counts` timings, and the largest standard error."""
    at = curves[:, np.array(counts) - 1]
    return [*(f"{x:.3f}" for x in at.mean(axis=0)), f"{at.std(axis=0).max() / len(at) ** 0.5:.3f}"]


def for_each(pool: Executor, job: Callable[..., Any], tables: Iterable[Any], seeds: int) -> Any:
    return list(pool.map(job, *zip(*itertools.product(tables, range(seeds)), strict=True)))


def plot(curves: dict[str, dict[str, np.ndarray]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (name, own) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        for title, runs in own.items():
            width = 2.5 if title == "mlp-select" else 1.2
            axes.plot(range(1, runs.shape[1] + 1), runs.mean(axis=0), label=title, linewidth=width)
        axes.set(title=name, xlabel="Timings", ylabel="Share of the best speed", ylim=(0.4, 1.01))
        axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=90)


def from_nothing(pool: Executor, args: argparse.Namespace) -> None:
    print_header("Table", "Search", *map(str, COUNTS), "Standard error")
    curves: dict[str, dict[str, np.ndarray]] = {"convolution": {}, "gemm": {}}
    for name, own in curves.items():
        for title, search in list(SEARCHES.items())[: 1 if args.no_peers else None]:
            job = partial(curve, search, COUNTS[-1])
            own[title] = np.array(for_each(pool, job, tables_by_gpu(name).values(), args.seeds))
            print_row([name, title, *cells(own[title], COUNTS)])
    if args.plot:
        plot(curves, args.plot)


def stopped(table: pd.DataFrame, seed: int) -> tuple[float, int]:
    rows = ours(table, None, seed)
    return shares(table)[rows].max(), len(rows)


def by_itself(pool: Executor, args: argparse.Namespace) -> None:
    print_header("Left to stop by itself", "Mean", "Worst", "Timings")
    for name in ("convolution", "gemm"):
        found, counts = np.array(
            for_each(pool, stopped, tables_by_gpu(name).values(), args.seeds)
        ).T
        print_row([name, f"{found.mean():.3f}", f"{found.min():.3f}", f"{counts.mean():.0f}"])


def in_order(table: pd.DataFrame, timings: int, seed: int, prior: pd.DataFrame) -> list[int]:
    row_of, ranked = rows_by_config(table), settings_of(prior.sort_values("ms"))
    return [row_of[tuple(x)] for x in ranked.to_numpy().tolist()[:timings]]


def curve_with_prior(search: Any, tables: tuple[pd.DataFrame, ...], seed: int) -> np.ndarray:
    return curve(partial(search, prior=tables[1]), COUNTS_WITH_PRIOR[-1], tables[0], seed)


def with_prior(pool: Executor, args: argparse.Namespace) -> None:
    print_header("With a prior", "Search", *map(str, COUNTS_WITH_PRIOR), "Standard error")
    for name in ("convolution", "gemm"):
        pairs = list(itertools.permutations(tables_by_gpu(name).values(), 2))
        for title, search in {"mlp-select": ours, "In the prior's order": in_order}.items():
            curves = np.array(for_each(pool, partial(curve_with_prior, search), pairs, args.seeds))
            print_row([name, title, *cells(curves, COUNTS_WITH_PRIOR)])


def size_by_size(name: str, batch: int, table: pd.DataFrame, seed: int) -> tuple[float, float]:
    """Return the mean share of the best speed and the mean number of timings, over the sizes."""
    dims, results = EXPERTS[name], []
    configs = settings_of(table).drop(columns=dims).drop_duplicates().to_dict("records")
    tuner = ms.Tuner(configs, dims=dims, max_timings=TIMINGS_FOR_A_SIZE, seed=seed)
    for size, own in table.groupby(dims, sort=False):
        listed = settings_of(own).drop(columns=dims).to_dict("records")
        names = [",".join(f"{x}={y}" for x, y in config.items()) for config in listed]
        seconds, count = dict(zip(names, own.ms / 1e3, strict=True)), 0
        while asked := tuner.ask(size, among=names, count=batch):
            for kernel in asked:
                tuner.tell(size, kernel, seconds[kernel])
            count += len(asked)
        results.append((min(seconds.values()) / seconds[str(tuner.best(size, among=names))], count))
    return tuple(np.mean(results, axis=0))


def experts(pool: Executor, args: argparse.Namespace) -> None:
    print_header("Size by size", "Batch", "Mean", "Timings for a size")
    for name, batch in itertools.product(EXPERTS, (1, 4)):
        results = for_each(pool, partial(size_by_size, name, batch), [read(name)], args.seeds)
        share, count = np.mean(results, axis=0)
        print_row([name, batch, f"{share:.4f}", f"{count:.1f}"])


def own_work(grid: dict[str, list[int]]) -> tuple[float, float, float]:
    """Return the CPU seconds and the peak GB of a search, and the CPU seconds of the forest."""

    def seconds(values: np.ndarray) -> np.ndarray:  # A simulated kernel.
        return 1 + np.square(np.log2(values) - 3).sum(axis=-1) + np.sin(values.sum(axis=-1)) / 2

    started = time.process_time()
    tuner = ms.Tuner(grid, dims=["n"], max_timings=COUNTS[-1], tolerance=0)
    timed = []
    while names := tuner.ask(ONE_PROBLEM):
        timed.append(list(tuner.config(names[0]).values()))
        tuner.tell(ONE_PROBLEM, names[0], float(seconds(np.array(timed[-1]))))
    own = time.process_time() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    space = np.array(list(itertools.product(*grid.values())), np.float32)
    started = time.process_time()
    ExtraTreesRegressor(100).fit(timed, 1 / seconds(np.array(timed))).predict(space)
    return own, peak, time.process_time() - started


def cost(pool: Executor, args: argparse.Namespace) -> None:
    print_header("Configs", "CPU seconds", "Peak memory", "100 extra trees", "Ratio")
    lengths = (5, 5, 5, 5, 5, 5, 4, 4)
    grid = {f"setting{i}": [2**x for x in range(n)] for i, n in enumerate(lengths)}
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        own, peak, forest = fresh.submit(own_work, grid).result()
    figures = f"{own:.1f}", f"{peak:.2f} GB", f"{forest:.2f}", f"{own / forest:.1f}"
    print_row([f"{np.prod(lengths):,}", *figures])


PARTS = {part.__name__: part for part in (from_nothing, by_itself, with_prior, experts, cost)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--seeds", type=int, default=10, help="for each GPU")
    parser.add_argument("--no-peers", action="store_true", help="run our search alone")
    parser.add_argument("--plot", type=Path, help="an image of speed against timings")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        for part in args.only:
            PARTS[part](pool, args)


if __name__ == "__main__":
    main()
