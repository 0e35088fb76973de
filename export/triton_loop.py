"""From Triton's autotune cache to a pruner, so that a new size times three configs and not all.

It autotunes a GEMM on some sizes, trains on the cache that this leaves, and then autotunes other
sizes with and without the pruner. It needs PyTorch, Triton 3.4 or later, and a GPU.
"""

import argparse
import itertools
import os
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton
import triton.language as tl

import mlp_select as ms

MOST_TOKENS, MOST_WIDTH = 4096, 8192

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-o", "--output", type=Path, required=True, help="for the cache and selector")
parser.add_argument("--sizes", type=int, default=100, help="how many to train on")
parser.add_argument("--unseen", type=int, default=30, help="how many to check")
parser.add_argument("--config", default="default", help="a YAML file or a preset")
args = parser.parse_args()

os.environ["TRITON_CACHE_DIR"] = str(args.output / "cache")
os.environ["JAX_PLATFORMS"] = "cpu"  # on the GPU, JAX would take most of its memory


@triton.jit(do_not_specialize=["M"])
def gemm(a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):  # type: ignore[no-untyped-def]
    """`c = a @ b`, row-major. N is a multiple of BLOCK_N, and K of BLOCK_K."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows * K + inner[None, :], mask=rows < M)
        total = tl.dot(left, tl.load(b + inner[:, None] * N + columns), total)
    tl.store(c + rows * N + columns, total.to(tl.float16), mask=rows < M)


configs = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, num_warps=8 if m * n > 8192 else 4)
    for m, n, k in itertools.product((16, 32, 64, 128), (32, 64, 128, 256), (64, 128))
]
do_bench = partial(triton.testing.do_bench, warmup=1, rep=3)  # ms; the defaults are 25 and 100
autotune = partial(triton.autotune, configs, key=["M", "N", "K"], do_bench=do_bench)
a, b, c = (
    torch.randn(rows * MOST_WIDTH, dtype=torch.float16, device="cuda")
    for rows in (MOST_TOKENS, MOST_WIDTH, MOST_TOKENS)
)


def launch(kernel: triton.KernelInterface, m: int, n: int, k: int, **config: int) -> None:
    kernel[lambda x: (triton.cdiv(m, x["BLOCK_M"]), n // x["BLOCK_N"])](a, b, c, m, n, k, **config)


def time_winner(kernel: triton.runtime.Autotuner, size: tuple[int, int, int]) -> float:
    launch(kernel, *size)
    return do_bench(partial(launch, gemm, *size, **kernel.best_config.all_kwargs()))


def launch_all(kernel: triton.KernelInterface, sizes: list[tuple[int, int, int]]) -> float:
    """The seconds that it takes, which are nearly all autotuning."""
    start = time.monotonic()
    for size in sizes:
        launch(kernel, *size)
    return time.monotonic() - start


# Linear layers, even in the logarithm: M tokens, and widths that are multiples of 256.
rng, steps = np.random.default_rng(0), np.array([1, 256, 256])
highest = np.log2([MOST_TOKENS, MOST_WIDTH, MOST_WIDTH])
logs = rng.uniform([0, 7, 7], highest, (2 * (args.sizes + args.unseen), 3))
drawn = np.ceil(2**logs / steps).astype(int) * steps
sizes = list(dict.fromkeys((m, n, k) for m, n, k in drawn.tolist()))
unseen, seen = sizes[: args.unseen], sizes[args.unseen :][: args.sizes]

# 1. Autotune as usual, and keep the timings.
launch_all(autotune(cache_results=True)(gemm), seen)

# 2. Train on them.
benchmarks = ms.read_benchmarks(args.output / "cache", triton_key="M,N,K")
selector = ms.fit(benchmarks, ms.load_config(args.config))
ms.save(selector, args.output / "selector", force=True)
print(f"Trained on {len(benchmarks.sizes)} sizes and {len(benchmarks.kernels)} configs.")

# 3. Let the selector say which configs are worth timing.
pruner = ms.triton_pruner(ms.load(args.output / "selector"))
pruned = autotune(prune_configs_by={"early_config_prune": pruner})(gemm)
full = autotune()(gemm)
print(
    f"Autotuning {len(unseen)} unseen sizes took {launch_all(pruned, unseen):.2f} s with the "
    f"pruner, and {launch_all(full, unseen):.2f} s without."
)

# Both winners are timed afresh and in turns, so that neither gains from a lucky timing.
speeds = []
for size in unseen:
    rounds = [[time_winner(x, size) for x in (full, pruned)] for _ in range(3)]
    full_time, pruned_time = np.median(rounds, axis=0)
    speeds.append(full_time / pruned_time)
print(
    f"Speed of its winners against the full search's: geomean "
    f"{statistics.geometric_mean(speeds):.3f}, worst {min(speeds):.2f}"
)
