"""Compile a family of blocked C GEMM kernels, tune them with real timings, and check the result.

The check is on sizes that tuning never saw. It needs gcc or clang, and an idle core.
"""

import argparse
import ctypes
import itertools
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import mlp_select as ms

# A timing is the fastest of at least this many runs, which take at least this long together.
LEAST_RUNS, LEAST_SECONDS = 3, 0.004
MOST_DIMENSION, MOST_PRODUCT = 2048, 2**28

# C = A B in fp32, column-major. A tile of C stays in registers for `depth` steps of K. With `pack`,
# A's part is first copied into one piece, which pays only if many columns of B then use it.
SOURCE = """
#include <string.h>
typedef float vec __attribute__((vector_size(32), aligned(4), may_alias));

static inline __attribute__((always_inline)) void gemm(
    int rows, int columns, int depth, int pack,
    long m, long n, long k, const float *a, const float *b, float *c) {
  float packed[64 * 512] __attribute__((aligned(64))), tile[64];
  memset(c, 0, m * n * sizeof *c);
  for (long k0 = 0; k0 < k; k0 += depth)
    for (long i0 = 0; i0 < m; i0 += rows) {
      long steps = k - k0 < depth ? k - k0 : depth, height = m - i0 < rows ? m - i0 : rows;
      const float *panel = a + i0 + k0 * m;
      long stride = m;
      if (pack) {
        for (long p = 0; p < steps; p++)
          memcpy(packed + p * rows, panel + p * m, rows * sizeof *a);
        panel = packed, stride = rows;
      }
      for (long j0 = 0; j0 < n; j0 += columns) {
        vec sum[columns][rows / 8];
        for (int j = 0; j < columns; j++)
          for (int i = 0; i < rows / 8; i++) sum[j][i] = (vec){0};
        for (long p = 0; p < steps; p++)
          for (int j = 0; j < columns; j++)
            for (int i = 0; i < rows / 8; i++)
              sum[j][i] += *(const vec *)(panel + p * stride + 8 * i) * b[k0 + p + (j0 + j) * k];
        for (int j = 0; j < columns; j++) {
          if (j0 + j >= n) break;
          float *out = c + i0 + (j0 + j) * m;
          for (int i = 0; i < rows / 8; i++) *(vec *)(tile + 8 * i) = sum[j][i];
          if (height == rows) for (int i = 0; i < rows; i++) out[i] += tile[i];
          else for (int i = 0; i < height; i++) out[i] += tile[i];
        }
      }
    }
}
"""
ARGUMENTS = "long m, long n, long k, const float *a, const float *b, float *c"
TILES = [(16, 6), (64, 1), (8, 12), (32, 2), (24, 4), (8, 4), (16, 3), (32, 3), (8, 8), (32, 1)]
FAMILY = [
    (*tile, depth, pack) for depth, pack, tile in itertools.product((128, 16, 512), (1, 0), TILES)
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-o", "--output", help="a selector folder to write")
parser.add_argument("--timings", type=int, default=4000, help="how many to spend on tuning")
parser.add_argument("--unseen", type=int, default=100, help="how many sizes to check")
parser.add_argument("--kernels", type=int, default=len(FAMILY), help="use only the first few")
parser.add_argument("--config", default="default", help="a YAML file or a preset")
args = parser.parse_args()


def compile_kernels() -> dict[str, Callable[..., None]]:
    """Return the kernels by name. A name states the tile, so a timing speaks for similar ones."""
    family = FAMILY[: args.kernels]
    functions = [
        f"void kernel{i}({ARGUMENTS}) {{ gemm({str(x)[1:-1]}, m, n, k, a, b, c); }}"
        for i, x in enumerate(family)
    ]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "kernels.c"), Path(folder, "kernels.so")
        source.write_text("\n".join([SOURCE, *functions]))
        flags = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        loaded = ctypes.CDLL(str(library))
    name = "BLOCK_M={},BLOCK_N={},BLOCK_K={},pack={}"
    return {name.format(*x): loaded[f"kernel{i}"] for i, x in enumerate(family)}


kernels = compile_kernels()
rng = np.random.default_rng(0)
# The buffers are longer than any operand, since a tile at the edge reads past its end.
a, b, c = rng.random((3, (MOST_DIMENSION + 64) ** 2), np.float32)
pointers = [ctypes.c_void_p(x.ctypes.data) for x in (a, b, c)]


def measure(size: tuple[int, int, int, int], kernel: str) -> float:
    m, n, _, k = map(ctypes.c_long, size)
    runs: list[float] = []
    while len(runs) < LEAST_RUNS or sum(runs) < LEAST_SECONDS:
        start = time.perf_counter()
        kernels[kernel](m, n, k, *pointers)
        runs.append(time.perf_counter() - start)
    return min(runs)


m, n, k = 83, 29, 531
expected = b[: n * k].reshape(n, k) @ a[: k * m].reshape(k, m)
for kernel in kernels:
    measure((m, n, 1, k), kernel)
    np.testing.assert_allclose(c[: n * m].reshape(n, m), expected, rtol=1e-4, err_msg=kernel)

# The sizes are log-uniform. Half of their dimensions are rounded up to a multiple of 16.
steps = rng.choice([1, 16], (1200, 3))
drawn = np.ceil(2 ** rng.uniform([3, 0, 4], np.log2(MOST_DIMENSION), steps.shape) / steps) * steps
distinct = dict.fromkeys((m, n, 1, k) for m, n, k in drawn.astype(int).tolist())
sizes = [size for size in distinct if np.prod(size) <= MOST_PRODUCT]
unseen, candidates = sizes[: args.unseen], sizes[args.unseen :]

start, config = time.monotonic(), ms.load_config(args.config)
tuned = ms.tune(measure, candidates, list(kernels), max_timings=args.timings, config=config)
print(
    f"Tuned {len(kernels)} kernels in {time.monotonic() - start:.0f} s, with "
    f"{np.isfinite(tuned.benchmarks.speed).sum()} timings at {len(tuned.benchmarks.sizes)} sizes."
)
if args.output:
    ms.save(tuned.selector, args.output)

# The rivals are chosen with hindsight, from every kernel's time at the unseen sizes. All are then
# timed afresh and in turns, so that none gains from a lucky timing.
table = np.array([[measure(size, kernel) for kernel in kernels] for size in unseen])
single = list(kernels)[np.log(table).mean(axis=0).argmin()]
times = []
for size, row in zip(unseen, table, strict=True):
    rivals = single, tuned.selector.select(*size[:2], size[3]), list(kernels)[row.argmin()]
    times.append(np.median([[measure(size, x) for x in rivals] for _ in range(3)], axis=0))
print(f"Speed-up over the best single kernel ({single}) on {len(unseen)} unseen sizes:")
for column, name in ((1, "selector"), (2, "best kernel at each size")):
    speedups = [x[0] / x[column] for x in times]
    print(f"  {name}: geomean {statistics.geometric_mean(speedups):.3f}, worst {min(speedups):.2f}")
