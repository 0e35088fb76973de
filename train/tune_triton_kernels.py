"""Tune the configs of a Triton GEMM on this GPU, and check the result on sizes that were not seen.

It needs PyTorch and Triton. The sizes are those of linear layers: M tokens, N outputs, K inputs.
"""

import argparse
import itertools
import os
import statistics
import time

import numpy as np
import torch
import triton
import triton.language as tl

import mlp_select as ms

os.environ["JAX_PLATFORMS"] = "cpu"  # On the GPU, JAX would take most of its memory.

MOST_TOKENS, MOST_WIDTH = 8192, 16384

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-o", "--output", help="a selector folder to write")
parser.add_argument("--timings", type=int, default=3000, help="how many to spend on tuning")
parser.add_argument("--unseen", type=int, default=80, help="how many sizes to check")
parser.add_argument("--config", default="default", help="a YAML file or a preset")
args = parser.parse_args()


@triton.jit(do_not_specialize=["m"])
def gemm(a, b, c, m, n, k, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):  # type: ignore[no-untyped-def]
    """Compute `c = a @ b.T` for row-major matrices. K must be a multiple of BLOCK_K."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    steps = tl.arange(0, BLOCK_K)
    left = a + (rows % m)[:, None] * k + steps[None, :]
    right = b + (columns % n)[None, :] * k + steps[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _ in range(0, k, BLOCK_K):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += BLOCK_K
        right += BLOCK_K
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(c + rows[:, None] * n + columns[None, :], total.to(tl.float16), mask=inside)


configs = {}
for tile_m, tile_n, depth in itertools.product(
    (16, 32, 64, 128, 256), (32, 64, 128, 256), (64, 128)
):
    if tile_m * tile_n <= 128 * 256:
        config = {"BLOCK_M": tile_m, "BLOCK_N": tile_n, "BLOCK_K": depth}
        config["num_warps"] = 8 if tile_m * tile_n >= 128 * 128 else 4
        config["num_stages"] = 4 if (tile_m + tile_n) * depth <= 128 * 192 else 3
        configs[",".join(f"{name}={value}" for name, value in config.items())] = config

a, b, c = (
    torch.randn(rows * MOST_WIDTH, dtype=torch.float16, device="cuda")
    for rows in (MOST_TOKENS, MOST_WIDTH, MOST_TOKENS)
)


def measure(size: tuple[int, int, int, int], kernel: str) -> float | None:
    (m, n, _, k), config = size, configs[kernel]
    launch = gemm[triton.cdiv(m, config["BLOCK_M"]), triton.cdiv(n, config["BLOCK_N"])]
    try:
        milliseconds = triton.testing.do_bench(
            lambda: launch(a, b, c, m, n, k, **config), warmup=1, rep=3, return_mode="median"
        )
    except triton.OutOfResources:
        return None
    return milliseconds / 1e3


m, n, k = 83, 384, 256
expected = a[: m * k].view(m, k) @ b[: n * k].view(n, k).T
for kernel in configs:
    c.zero_()
    if measure((m, n, 1, k), kernel):
        torch.testing.assert_close(c[: m * n].view(m, n), expected, atol=0.1, rtol=0.01)

# The sizes are log-uniform, and their widths are multiples of 128.
rng, steps = np.random.default_rng(0), np.array([1, 128, 128])
logs = rng.uniform([0, 8, 8], np.log2([MOST_TOKENS, MOST_WIDTH, MOST_WIDTH]), (1200, 3))
drawn = np.ceil(2**logs / steps).astype(int) * steps
sizes = list(dict.fromkeys((m, n, 1, k) for m, n, k in drawn.tolist()))
unseen, candidates = sizes[: args.unseen], sizes[args.unseen :]

start, gpu = time.monotonic(), torch.cuda.get_device_properties(0)
tuned = ms.tune(
    measure,
    candidates,
    list(configs),
    max_timings=args.timings,
    config=ms.load_config(args.config),
    device=ms.Device(model=gpu.name, cu_count=gpu.multi_processor_count),
)
print(
    f"Tuned {len(configs)} configs on {gpu.name} in {time.monotonic() - start:.0f} s, with "
    f"{np.isfinite(tuned.benchmarks.speed).sum()} timings at {len(tuned.benchmarks.sizes)} sizes."
)
if args.output:
    ms.save(tuned.selector, args.output)

# The rivals are chosen with hindsight, from every config's time at the unseen sizes. All are then
# timed afresh and in turns, so that none gains from a lucky timing.
table = np.array([[measure(size, x) or np.inf for x in configs] for size in unseen])
single = list(configs)[np.log(table).mean(axis=0).argmin()]
times = []
for size, row in zip(unseen, table, strict=True):
    rivals = single, tuned.selector.select(*size[:2], size[3]), list(configs)[row.argmin()]
    repeats = [[measure(size, x) or np.inf for x in rivals] for _ in range(3)]
    times.append(np.median(repeats, axis=0))
print(f"Speed-up over the best single config ({single}) on {len(unseen)} unseen sizes:")
for column, name in ((1, "selector"), (2, "best config at each size")):
    speedups = [x[0] / x[column] for x in times]
    print(f"  {name}: geomean {statistics.geometric_mean(speedups):.3f}, worst {min(speedups):.2f}")
