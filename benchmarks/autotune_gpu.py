"""`ms.autotune` against `triton.autotune` on a real GPU, for a matmul and a softmax.

Each tunes the same sizes from nothing. The time spent includes compiling, and each side has its own
empty cache. The two picks at each size are then timed afresh, in turns. It needs PyTorch.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

import mlp_select as ms

LONGEST = 8192
ROUNDS = 4  # The picks are timed this often each, and the order alternates.

Size = tuple[int, ...]
Launch = Callable[..., None]


def matmul(a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):  # type: ignore[no-untyped-def]
    """Compute `c = a @ b`, all row-major."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        across, down = inner[None, :], inner[:, None]
        left = tl.load(a + rows * K + across, mask=(rows < M) & (across < K), other=0.0)
        right = tl.load(b + down * N + columns, mask=(down < K) & (columns < N), other=0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * N + columns, total.to(tl.float16), mask=(rows < M) & (columns < N))


def softmax(x, y, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):  # type: ignore[no-untyped-def]
    """Compute the softmax of each row of `x`, whose values are too small to overflow."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, N, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)[None, :]
        values = tl.load(x + rows * N + columns, mask=(rows < M) & (columns < N), other=-1e4)
        sums += tl.exp(values.to(tl.float32))
    total = tl.sum(sums, 1)[:, None]
    for start in range(0, N, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)[None, :]
        inside = (rows < M) & (columns < N)
        values = tl.load(x + rows * N + columns, mask=inside).to(tl.float32)
        tl.store(y + rows * N + columns, (tl.exp(values) / total).to(tl.float16), mask=inside)


MATMUL_CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, num_warps=8 if m * n > 8192 else 4)
    for m, n, k in itertools.product((16, 32, 64, 128), (32, 64, 128, 256), (32, 64, 128))
]
SOFTMAX_CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n}, num_warps=warps)
    for m, n, warps in itertools.product((1, 2, 4, 8), (256, 512, 1024, 2048), (2, 4, 8))
]


def drawn_sizes(count: int, dimensions: int) -> list[Size]:
    """Return distinct sizes, even in the logarithm: any token count, and widths in steps of 64."""
    steps, rng = np.array([1, 64, 64][:dimensions]), np.random.default_rng(0)
    logs = rng.uniform([0, 7, 7][:dimensions], np.log2(LONGEST), (4 * count, dimensions))
    sizes = (np.ceil(2**logs / steps) * steps).astype(int).tolist()
    return list(dict.fromkeys(map(tuple, sizes)))[:count]


def compare(
    function: Any, configs: Sequence[Any], launch: Launch, sizes: Sequence[Size], do_bench: Any
) -> None:
    def tune(autotune: Any) -> tuple[list[Launch], float, int]:
        """Return a launch of the pick at each size, the seconds taken, and the timings taken."""
        timings = itertools.count()

        def counted(*args: Any, **options: Any) -> Any:
            next(timings)
            return do_bench(*args, **options)

        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=scratch)
        jitted, picks = triton.jit(function), list[Launch]()
        kernel = autotune(configs, key=[*"MNK"[: len(sizes[0])]], do_bench=counted)(jitted)
        start = time.perf_counter()
        for size in sizes:
            launch(kernel, *size)
            picks.append(partial(launch, jitted, *size, **kernel.best_config.all_kwargs()))
        torch.cuda.synchronize()
        return picks, time.perf_counter() - start, next(timings)

    def relative_speed(theirs: Launch, ours: Launch) -> float:
        times: dict[Launch, list[float]] = {theirs: [], ours: []}
        for pick in [theirs, ours, ours, theirs] * (ROUNDS // 2):
            times[pick].append(do_bench(pick, quantiles=(0.5, 0.2, 0.8))[0])
        return statistics.median(times[theirs]) / statistics.median(times[ours])

    with tempfile.TemporaryDirectory() as scratch:
        theirs, ours = tune(triton.autotune), tune(ms.autotune)
        speeds = list(map(relative_speed, theirs[0], ours[0]))
    print(
        f"| {function.__name__} | {theirs[1]:.1f} | {ours[1]:.1f} | {theirs[2]} | {ours[2]} "
        f"| {statistics.geometric_mean(speeds):.3f} | {min(speeds):.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, default=200, help="how many for each kernel")
    parser.add_argument("--rep", type=int, default=10, help="milliseconds for one timing")
    args = parser.parse_args()
    do_bench = partial(triton.testing.do_bench, warmup=args.rep / 4, rep=args.rep)
    a, b, c = (torch.randn(LONGEST**2, dtype=torch.float16, device="cuda") for _ in range(3))

    def launch_matmul(kernel: Any, m: int, n: int, k: int, **config: int) -> None:
        def grid(x: Any) -> Size:
            return triton.cdiv(m, x["BLOCK_M"]), triton.cdiv(n, x["BLOCK_N"])

        kernel[grid](a, b, c, m, n, k, **config)

    def launch_softmax(kernel: Any, m: int, n: int, **config: int) -> None:
        kernel[lambda x: (triton.cdiv(m, x["BLOCK_M"]),)](a, c, m, n, **config)

    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}, {args.sizes} sizes\n")
    print("| Kernel | Triton, s | Ours, s | Triton's timings | Ours | Speed of our picks | Worst |")
    print("|---" * 7 + "|")
    compare(matmul, MATMUL_CONFIGS, launch_matmul, drawn_sizes(args.sizes, 3), do_bench)
    compare(softmax, SOFTMAX_CONFIGS, launch_softmax, drawn_sizes(args.sizes, 2), do_bench)


if __name__ == "__main__":
    main()
