"""How many timings the search of `tune` takes on four simulated GPUs, against one.

The simulated bench runs as real processes, which sleep for as long as a timing would take. So this
measures all that the GPUs wait for: starting the bench, the search's own work, and uneven shares.
"""

import argparse
import csv
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

from common import print_header, print_row

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import samples
import simulated_bench
import stock

TILES = (16, 32, 64, 96, 128, 192, 256)
LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # Those of Llama 3 8B.


def add_kernels(documents: dict) -> None:
    """Give the library more kernels than the budget can try, so that the search does not end."""
    shapes = itertools.product(TILES, TILES, (1, 2, 4, 8))
    documents[stock.GRID]["solutions"] += [
        stock.solution(1000 + i, (a, b), split) for i, (a, b, split) in enumerate(shapes)
    ]


def search_timings(folder: Path, devices: str, budget: int) -> int:
    output = folder / f"on-{devices}"
    arguments = ["tune", "calls.log", "-o", output, "--devices", devices, "--budget", f"{budget}s"]
    arguments += ["--bench", "bench", "--library", "library", "--config", "tiny.yaml"]
    command = [sys.executable, "-m", "mlp_select", *map(str, arguments)]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    with (output / "timings.csv").open() as file:
        return sum(row["stage"] == "search" for row in csv.DictReader(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=180, help="seconds for each of the two runs")
    parser.add_argument("--start", type=float, default=0.5, help="seconds to start the bench")
    parser.add_argument("--timing", type=float, default=0.1, help="seconds for one timing")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stock.install(folder / "library", change=add_kernels)
        seconds = {"start_seconds": args.start, "timing_seconds": args.timing}
        simulated_bench.program(folder / "bench", gpus=[{}] * 4, sleeps=True, **seconds)
        sizes = [(m, n, 1, k) for m, k in LAYERS for n in (1, 16, 128, 2048)]
        (folder / "calls.log").write_text("".join(map(stock.call, sizes)))
        (folder / "tiny.yaml").write_text(samples.TINY_YAML)
        counts = [search_timings(folder, x, args.budget) for x in ("0", "0,1,2,3")]
    print_header("Simulated GPUs", "Timings of the search", "Ratio")
    for gpus, count in zip((1, 4), counts, strict=True):
        print_row([gpus, count, f"{count / counts[0]:.2f}"])


if __name__ == "__main__":
    main()
