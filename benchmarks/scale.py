"""Time training: against a forest, on winners alone, with named dimensions, and on large tables.

Every figure is from a fresh process, whose compile cache is empty unless the row says otherwise.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from common import (
    DIMENSIONS,
    TABLES,
    fit_forest,
    median_seconds,
    print_header,
    print_row,
    read_table,
    shared_data,
)

TIMED_FIT = """
import sys, time, mlp_select as ms
benchmarks, fit = ms.read_benchmarks(sys.argv[1]), ms.fit
start = time.perf_counter()
fit(benchmarks)
print(time.perf_counter() - start)
"""


class Process(NamedTuple):
    """The time, the peak memory and the output of a process that has ended."""

    seconds: float
    gigabytes: float
    out: str


def python(*arguments: object, cache: str | None = None) -> Process:
    """Run a fresh interpreter, with an empty compile cache unless `cache` names one."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as out:
        env = os.environ | {"XDG_CACHE_HOME": cache or folder}
        env.pop("JAX_COMPILATION_CACHE_DIR", None)
        command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
        child = subprocess.Popen(command, stdout=out, env=env, cwd=folder)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit("training failed")
        out.seek(0)
        gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        return Process(seconds, gigabytes, out.read())


def train(data: str | Path, cache: str | None = None, dims: str | None = None) -> Process:
    flags = ["-o", "selector", "--json", *(["--dims", dims] if dims else [])]
    return python("-m", "mlp_select", "train", data, *flags, cache=cache)


def compared(title: str, ours: float, peer: str, theirs: float) -> None:
    print_row([title, f"{ours:.1f} s", peer, f"{theirs:.1f} s", f"{ours / theirs:.2f}"])


def forest(rounds: int) -> None:
    """Time the whole `train` command against one fit of the peer forest."""
    path = shared_data() / TABLES["a100-mixed"]
    with tempfile.TemporaryDirectory() as cache:
        train(path, cache)
        jobs = {
            "first run": partial(train, path),
            "later runs": partial(train, path, cache),
            "forest": partial(fit_forest, read_table("a100-mixed")),
        }
        seconds = median_seconds(jobs, rounds)
    for run in ("first run", "later runs"):
        compared(f"`train` on a100-mixed, {run}", seconds[run], "the forest", seconds["forest"])


def winners(rounds: int) -> None:
    """Time a fit on winners alone against fits on full tables."""

    def one_fit(name: str) -> float:
        path = shared_data() / TABLES[name]
        return statistics.median(float(python("-c", TIMED_FIT, path).out) for _ in range(rounds))

    ours = one_fit("gfx90a-logic")
    for name in ("a100-mixed", "a100-waves"):
        compared("A fit on the gfx90a logic file", ours, f"one on {name}", one_fit(name))


def named(rounds: int) -> None:
    """Time `train` on the convolutions against GEMMs, and on ten copies with other batch sizes."""
    name = "mi300x-convolutions"
    path = shared_data() / TABLES[name]
    dims = DIMENSIONS[name].replace(" ", ",")
    table = pd.read_csv(path)
    copies = pd.concat(table.assign(batch=table.batch + 1000 * i) for i in range(10))
    with tempfile.TemporaryDirectory() as folder:
        copies.to_csv(larger := Path(folder, "copies.csv"), index=False)
        jobs = {
            "gemms": partial(train, shared_data() / TABLES["a100-mixed"]),
            "one": partial(train, path, dims=dims),
            "ten": partial(train, larger, dims=dims),
        }
        seconds = median_seconds(jobs, rounds)
    compared("`train` on the convolutions", seconds["one"], "on a100-mixed", seconds["gemms"])
    compared("The same with ten times the rows", seconds["ten"], "as they are", seconds["one"])


def large(sizes: int, kernels: int) -> None:
    """Show how the time and the memory grow when a table has ten times the rows."""
    print_header("simulated table", "time", "peak memory", "held-out mean", "best single kernel")
    for rows in (sizes // 10, sizes):
        seconds, gigabytes, out = train(f"simulated:{rows}x{kernels}")
        scores = json.loads(out)["held_out"]["scores"]
        means = (f"{scores[name]['mean']:.3f}" for name in ("selector", "best_single"))
        print_row([f"{rows:,} x {kernels:,}", f"{seconds:.0f} s", f"{gigabytes:.2f} GB", *means])


def main() -> None:
    ratios = {job.__name__: job for job in (forest, winners, named)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[*ratios, "large"], choices=[*ratios, "large"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sizes", type=int, default=100_000, help="of the large table")
    parser.add_argument("--kernels", type=int, default=1000)
    args = parser.parse_args()
    if chosen := [job for name, job in ratios.items() if name in args.only]:
        print_header("job", "ours", "peer", "its time", "ratio")
    for job in chosen:
        job(args.rounds)
    if "large" in args.only:
        large(args.sizes, args.kernels)


if __name__ == "__main__":
    main()
