"""How well `tune` keeps its word, on simulated GPUs whose true times are known.

By default it counts how often the reported interval holds the true speed-up, on GPUs that go wrong
in several ways. With --language-model it measures how close the picks come to the best that the
deployed kernels allow.
"""

import argparse
import logging
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
from common import print_header, print_row

import mlp_select as ms

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import simulated_tuning as simulated

TOKENS = [1, 2, 4, *range(8, 257, 8), *range(272, 513, 16), 1024, 2048, 4096, 8192]


def coverage(seeds: range) -> None:
    verdicts = defaultdict(list)
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            verdict = simulated.run_on_a_faulty_gpu(seed, Path(folder), patch)
        verdicts[simulated.FAULTS[seed % len(simulated.FAULTS)]].append(verdict)
    verdicts["all"] = [x for own in verdicts.values() for x in own]
    print_header(
        "GPU", "Runs", "Truth in the interval", "Median width", "Most overstated", "Worst size"
    )
    for fault, own in verdicts.items():
        widths = sorted(x.interval[1] / x.interval[0] - 1 for x in own)
        covered = sum(x.is_covered for x in own) / len(own)
        overstated = max(x.speedup / x.true_speedup - 1 for x in own)
        figures = f"{covered:.1%}", f"{widths[len(own) // 2]:.1%}", f"{overstated:.1%}"
        print_row([fault, len(own), *figures, f"{min(x.true_worst for x in own):.3f}"])


def language_model(seeds: range) -> None:
    calls = {(m, n, 1, k): x for (m, k), x in simulated.LLAMA.items() for n in TOKENS}
    decode = {size: count for size, count in calls.items() if size[1] <= 512}
    print_header("Seed", "Budget", "Used", "Checked", "Reported", "True", "Gap", "Gap in decode")
    for seed in seeds:
        for minutes in (10, 30):
            with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
                gpu = simulated.machine_in(
                    Path(folder), patch, change=simulated.with_many_tiles, seed=seed, noise=0.01
                )
                workload = simulated.write_sizes("sizes.csv", calls)
                result = ms.tune_workload(workload, "out", budget=60 * minutes, config="fast")
                checked = result.to_dict()["coverage"]["checked"]["sizes"]
                gaps = (simulated.gap_to_the_deployed_kernels(gpu, x) - 1 for x in (calls, decode))
                print_row(
                    [
                        *(seed, f"{minutes} min", f"{result.seconds / 60:.1f} min"),
                        *(f"{checked} of {len(calls)}", f"{result.speedup:.3f}"),
                        f"{simulated.true_speedups(gpu, calls)[0]:.3f}",
                        *(f"{gap:.1%}" for gap in gaps),
                    ]
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, help="the default is 200, or 2 for a language model")
    parser.add_argument("--language-model", action="store_true")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    if args.language_model:
        language_model(range(args.seeds or 2))
    else:
        coverage(range(args.seeds or 200))
