"""Compare reading a long table with pandas, and training many problem types with training one.

python benchmarks/reading.py table [ROWS]
python benchmarks/reading.py types [COUNT]

The data is simulated. Each job runs in a process of its own, imports included.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from common import print_header, print_row

KERNELS = 200
ROUNDS = 9
TITLES = ("Seconds", "CPU seconds", "Peak MiB")
WRITE_TABLE = """
import sys, numpy as np, pyarrow as pa, pyarrow.csv
rows, kernels, rng = int(sys.argv[2]), int(sys.argv[3]), np.random.default_rng(0)
sizes = np.repeat(rng.integers(1, 16384, (rows // kernels, 3)), kernels, axis=0)
names = [f"gemm_MT{32 << i % 4}x{32 << i // 4 % 4}x64_variant{i}" for i in range(kernels)]
kernel = pa.array(names).take(np.arange(len(sizes)) % kernels)
time = (sizes.prod(axis=1) * rng.uniform(1e-8, 2e-8, len(sizes)) + 4).round(3)
table = pa.table([*sizes.T, kernel, time], ["m", "n", "k", "kernel", "time_us"])
pyarrow.csv.write_csv(table, sys.argv[1], pyarrow.csv.WriteOptions(quoting_style="none"))
"""
WRITE_TYPES = """
import sys, pandas as pd, mlp_select as ms
counts = [(60 + 13 * i % 35, 8 + 5 * i % 11) for i in range(int(sys.argv[2]))]
frames = [ms.simulate(*count, seed=i).to_frame() for i, count in enumerate(counts)]
pd.concat(x.assign(types=f"type{i}") for i, x in enumerate(frames)).to_csv(sys.argv[1], index=False)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float


def cost(*arguments: object, **environment: str) -> Cost:
    """Run Python with these arguments, and return what the process cost."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} failed")
    return Cost(
        time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    )


def print_costs(title: str, peer: tuple[str, Cost], ours: tuple[str, Cost]) -> None:
    print_header(title, *TITLES)
    for name, own in (peer, ours):
        print_row([name, f"{own.seconds:.1f}", f"{own.cpu_seconds:.1f}", f"{own.peak_mib:.0f}"])
    print_row(["Ratio", *(f"{x / y:.2f}" for x, y in zip(ours[1], peer[1], strict=True))])


def long_table(folder: Path, rows: int = 10_000_000) -> None:
    """Time `read_benchmarks` and `pandas.read_csv` on one CSV, in alternating rounds."""
    path = folder / "long.csv"
    cost("-c", WRITE_TABLE, path, rows, KERNELS)
    jobs = {
        "pandas.read_csv": "import sys, pandas; pandas.read_csv(sys.argv[1])",
        "read_benchmarks": "import sys, mlp_select; mlp_select.read_benchmarks(sys.argv[1])",
    }
    rounds = [[cost("-c", code, path) for code in jobs.values()] for _ in range(ROUNDS)]
    peer, ours = (
        (name, Cost(*map(statistics.median, zip(*costs, strict=True))))
        for name, costs in zip(jobs, zip(*rounds, strict=True), strict=True)
    )
    print_costs(f"{rows:,} rows, {path.stat().st_size >> 20} MiB", peer, ours)


def many_types(folder: Path, count: int = 20) -> None:
    """Time `train --all` on types with different sizes and kernels, with no compiled code kept."""
    costs = []
    for types in (1, count):
        data, cache = folder / f"{types}.csv", str(folder / f"cache-{types}")
        cost("-c", WRITE_TYPES, data, types)
        command = ("-m", "mlp_select", "train", data, "-o", folder / str(types), "--all")
        costs.append((str(types), cost(*command, JAX_COMPILATION_CACHE_DIR=cache)))
    print_costs("Problem types", *costs)


if __name__ == "__main__":
    benchmarks = {"table": long_table, "types": many_types}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[sys.argv[1]](Path(scratch), *map(int, sys.argv[2:]))
