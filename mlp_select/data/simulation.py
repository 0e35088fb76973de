"""A simulated GPU, for examples, tests and scale benchmarks. It models no real device."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import CANNOT_RUN, Benchmarks, check_extent
from mlp_select.errors import InputError
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.sizes import flops

_COMPUTE_UNITS = 104
_FLOPS_PER_UNIT = 1.5e12
_BYTES_PER_SECOND = 1.6e12
_LAUNCH_SECONDS = 4e-6
_TILES = (16, 32, 64, 128, 256)
_CHUNK = 2048


class _Kernels(NamedTuple):
    tile_m: np.ndarray
    tile_n: np.ndarray
    depth: np.ndarray
    split: np.ndarray  # K is split this many ways, which needs K >= 32 * split.
    vector: np.ndarray  # M must be a multiple of this load width.
    quality: np.ndarray


def _draw_kernels(count: int, rng: np.random.Generator) -> _Kernels:
    """Draw kernels at random. The first two run every size."""
    general = [(128, 128, 32, 1, 1), (32, 32, 32, 1, 1)]
    grid = itertools.product(_TILES, _TILES, (16, 32, 64), (1, 4, 16), (1, 4, 8))
    others = rng.permutation([shape for shape in grid if shape not in general])
    shapes = np.resize(np.concatenate([general, others]), (count, 5))
    return _Kernels(*shapes.T[:, None, :], quality=rng.uniform(0.9, 1.0, (1, count)))  # type: ignore[misc]


def _draw_sizes(count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw distinct sizes that are log-uniform and mostly aligned, as real sizes are."""
    sizes = np.empty((0, 4), np.int64)
    while len(sizes) < count:
        step = rng.choice([1, 8, 64], (count, 4), p=[0.2, 0.4, 0.4])
        drawn = (np.ceil(2 ** rng.uniform(4, 14.3, (count, 4)) / step) * step).astype(np.int64)
        drawn[:, 2] = rng.choice([1, 4, 16], count, p=[0.9, 0.05, 0.05])
        sizes = np.concatenate([sizes, drawn])
        sizes = sizes[np.sort(np.unique(sizes, axis=0, return_index=True)[1])]
    return sizes[:count]


def _gflops(sizes: np.ndarray, x: _Kernels) -> np.ndarray:
    """Return the speeds. Tiles run in waves over the compute units, unless memory is slower."""
    m, n, batch, k = sizes.T[:, :, None].astype(np.float64)
    tiles = np.ceil(m / x.tile_m) * np.ceil(n / x.tile_n) * batch * x.split
    steps = np.ceil(k / x.split / x.depth)
    reuse = x.tile_m * x.tile_n / (x.tile_m + x.tile_n)
    rate = _FLOPS_PER_UNIT * x.quality * reuse / (reuse + 14) * (1 - 0.2 / x.vector)
    per_tile = steps * (2 * x.tile_m * x.tile_n * x.depth / rate + 3e-8) + 1e-6
    compute = np.ceil(tiles / _COMPUTE_UNITS) * per_tile
    memory = 2 * batch * (m * k + k * n) / _BYTES_PER_SECOND
    output = batch * m * n * np.where(x.split > 1, 8 * x.split, 2) / _BYTES_PER_SECOND
    seconds = np.maximum(compute, memory) + output + _LAUNCH_SECONDS * (1 + (x.split > 1))
    runs = (m % x.vector == 0) & ((x.split == 1) | (k >= 32 * x.split))
    return np.where(runs, flops(sizes)[:, None] / seconds / 1e9, CANNOT_RUN)


def simulate(
    sizes: int = 1000, kernels: int = 48, *, seed: int = 0, noise: float = 0.02
) -> Benchmarks:
    """Simulate a table of timings, from a model of a GPU that runs tiles in waves.

    Args:
        sizes: The number of GEMM sizes.
        kernels: The number of kernels. Some of them cannot run every size.
        seed: The same seed gives the same table.
        noise: The standard deviation of a timing's logarithm.

    Returns:
        A table that is marked as simulated.

    Raises:
        InputError: An argument is out of range, or the table would be past the limits.

    >>> simulate(sizes=20, kernels=5).speed.shape
    (20, 5)
    """
    if sizes < 1 or kernels < 1 or seed < 0 or not 0 <= noise <= 1:
        raise InputError("simulate needs a size, a kernel, a seed from 0 up, and noise from 0 to 1")
    check_extent(sizes, kernels)
    kernel_rng, size_rng, noise_rng = np.random.default_rng(seed).spawn(3)
    shapes, drawn = _draw_kernels(kernels, kernel_rng), _draw_sizes(sizes, size_rng)
    speed = np.empty((sizes, kernels), np.float32)
    for start in range(0, sizes, _CHUNK):
        clean = _gflops(drawn[start : start + _CHUNK], shapes)
        noisy = clean * np.exp(noise_rng.normal(0, noise, clean.shape))
        speed[start : start + _CHUNK] = np.where(clean > 0, noisy, clean)
    names = (
        f"simulated{i}_MT{tile_m}x{tile_n}x{depth}_GSU{split}_VW{vector}"
        for i, (tile_m, tile_n, depth, split, vector) in enumerate(np.concatenate(shapes[:5]).T)
    )
    return Benchmarks(drawn, speed, tuple(map(Kernel, names)), simulated=True)


def simulated_table(source: str) -> Benchmarks | None:
    """Return the table for `simulated` or `simulated:SIZESxKERNELS`, unless a file is so named."""
    if source.partition(":")[0] != "simulated" or Path(source).exists():
        return None
    if not (extent := re.fullmatch(r"simulated(?::(\d{1,12})x(\d{1,12}))?", source)):
        raise InputError(f"{source}: expected simulated:SIZESxKERNELS, such as simulated:500x32")
    return simulate(*(int(count) for count in extent.groups() if count))
