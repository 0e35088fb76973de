"""Learn whether kernels refuse sizes that are much smaller than their tile.

Some autotuners, such as PyTorch Inductor's, offer no tile that is twice the size or more. A forest
learns that for each kernel and dimension apart, and only within the measured sizes. This module
learns one limit for all kernels and dimensions, which also holds below the smallest measured size.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from mlp_select.problems.kernel import Kernel
from mlp_select.surrogate.targets import Targets
from mlp_select.surrogate.tiling import dimensions, shapes_of

_LEAST_FAILURES = 20  # Fewer failures than this may have other causes. It was set by judgement.


def overhang(sizes: np.ndarray, kernels: Sequence[Kernel], columns: np.ndarray) -> np.ndarray:
    """Return the largest ratio of tile to size along M, N and K, as `[sizes, columns]`.

    A size counts as no less than the smallest tile of all `kernels`, since some kernel must run it.
    The ratio is 0 for a kernel whose tile is not known.

    >>> kernels = [Kernel("a_MT16x64x32"), Kernel("b_MT128x64x32")]
    >>> overhang(np.array([[4, 64, 1, 64]]), kernels, np.arange(2)).tolist()
    [[1.0, 8.0]]
    """
    shapes, (m, n, _, k) = shapes_of(kernels), dimensions(sizes[:, None])
    ratios = [
        tile[columns] / np.maximum(size, tile.min())
        for tile, size in ((shapes.tile_m, m), (shapes.tile_n, n), (shapes.depth, k))
    ]
    return reduce(np.maximum, ratios) * shapes.known[columns]


def overhang_limit(targets: Targets, kernels: Sequence[Kernel]) -> float:
    """Return the overhang from which every try failed, or infinity if the table shows none."""
    if not targets.space.is_gemm:
        return math.inf
    ratios = overhang(targets.sizes, kernels, np.arange(len(kernels)))
    beyond = ratios[targets.failed & (ratios > ratios[targets.known].max(initial=1))]
    return float(beyond.min()) if len(beyond) >= _LEAST_FAILURES else math.inf
