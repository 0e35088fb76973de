"""How many timings the search of `tune` takes on four simulated GPUs, against one.

The simulated bench runs as real processes, which sleep for as long as a timing would take. So this
measures all that the GPUs wait for: starting the bench, the search's own work, and uneven shares.
With --fake-clock only the bench moves the clock, so the CPU's speed and load do not count.
"""

import argparse
import csv
import itertools
import sys
import tempfile
from pathlib import Path

import pytest
from common import print_header, print_row

import mlp_select as ms

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import simulated_bench
import simulated_tuning
import stock

TILES = (16, 32, 64, 96, 128, 192, 256)
LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # Those of Llama 3 8B.


def add_kernels(documents: dict) -> None:
    """Give the library more kernels than the budget can try, so that the search does not end."""
    shapes = itertools.product(TILES, TILES, (1, 2, 4, 8))
    documents[stock.GRID]["solutions"] += [
        stock.solution(1000 + i, (a, b), split) for i, (a, b, split) in enumerate(shapes)
    ]


def search_timings(devices: str, args: argparse.Namespace) -> int:
    """Tune on these GPUs, and return how many timings the search took."""
    machine = {"gpus": [{}] * 4, "start_seconds": args.start, "timing_seconds": args.timing}
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        simulated_tuning.without_training(patch)
        if args.fake_clock:
            simulated_bench.in_this_process(patch, fake_clock=True, **machine)
        bench = simulated_bench.program(Path("bench"), sleeps=True, **machine)
        library = stock.install(Path("library"), change=add_kernels)
        sizes = [(m, n, 1, k) for m, k in LAYERS for n in (1, 16, 128, 2048)]
        Path("calls.log").write_text("".join(map(stock.call, sizes)))
        ms.tune_workload(
            "calls.log", "out", budget=args.budget, devices=devices, bench=bench, library=library
        )
        with Path("out/timings.csv").open() as file:
            return sum(row["stage"] == "search" for row in csv.DictReader(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=180, help="seconds for each of the two runs")
    parser.add_argument("--start", type=float, default=0.5, help="seconds to start the bench")
    parser.add_argument("--timing", type=float, default=0.1, help="seconds for one timing")
    parser.add_argument("--fake-clock", action="store_true", help="run without waiting")
    args = parser.parse_args()
    counts = [search_timings(devices, args) for devices in ("0", "0,1,2,3")]
    print_header("Simulated GPUs", "Timings of the search", "Ratio")
    for gpus, count in zip((1, 4), counts, strict=True):
        print_row([gpus, count, f"{count / counts[0]:.2f}"])


if __name__ == "__main__":
    main()
