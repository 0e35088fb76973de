"""Time and peak memory of `mlp-select train` on a simulated table and on a tenth of it."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

from common import print_header, print_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, default=100_000)
    parser.add_argument("--kernels", type=int, default=1000)
    args = parser.parse_args()
    print_header("simulated table", "time", "peak memory", "held-out mean", "best single kernel")
    for sizes in (args.sizes // 10, args.sizes):
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as out:
            command = ["train", f"simulated:{sizes}x{args.kernels}", "-o", folder, "--json"]
            start = time.perf_counter()
            child = subprocess.Popen([sys.executable, "-m", "mlp_select", *command], stdout=out)
            _, status, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - start
            if status:
                sys.exit("training failed")
            out.seek(0)
            scores = json.load(out)["held_out"]["scores"]
        gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        means = (f"{scores[name]['mean']:.3f}" for name in ("selector", "best_single"))
        print_row(
            [f"{sizes:,} x {args.kernels:,}", f"{seconds:.0f} s", f"{gigabytes:.2f} GB", *means]
        )


if __name__ == "__main__":
    main()
