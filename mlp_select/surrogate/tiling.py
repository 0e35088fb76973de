"""How kernels divide a GEMM into tiles, and how the tiles fall into waves.

A workgroup computes one tile of the output. A wave is one workgroup on every compute unit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.problems.kernel import Kernel

# These stand in for a shape that is not known. Any middling values serve, because the models also
# learn each kernel's own speed.
_USUAL_TILE, _USUAL_DEPTH = 64, 32


class Shapes(NamedTuple):
    """The shapes of several kernels, with one array for each field."""

    tile_m: np.ndarray
    tile_n: np.ndarray
    depth: np.ndarray
    split: np.ndarray
    stream_k: np.ndarray  # It is 1 if the work is spread evenly over the compute units, else 0.
    known: np.ndarray  # It is 1 if the tile is known, else 0.

    def take(self, columns: np.ndarray) -> "Shapes":
        """Return the shapes of the kernels in `columns`, which may have any shape."""
        return Shapes(*(values[columns] for values in self))


def shapes_of(kernels: Sequence[Kernel]) -> Shapes:
    """Return the shapes of `kernels`, with usual values for what is not known."""
    rows = [
        (
            shape.tile_m or _USUAL_TILE,
            shape.tile_n or _USUAL_TILE,
            shape.depth or _USUAL_DEPTH,
            shape.split or 1,
            bool(shape.stream_k),
            bool(shape.tile_m and shape.tile_n),
        )
        for shape in (kernel.shape for kernel in kernels)
    ]
    return Shapes(*np.array(rows, np.float32).T)


class Tiling(NamedTuple):
    """The counts of tiles, waves and steps for pairs of size and kernel."""

    tiles_m: np.ndarray
    tiles_n: np.ndarray
    load: np.ndarray  # The number of workgroups for each compute unit.
    waves: np.ndarray
    steps: np.ndarray  # The steps of the main loop, over one workgroup's share of K.


def dimensions(sizes: np.ndarray) -> np.ndarray:
    """Return sizes `[..., 4]` as floats `[4, ...]`, whose products cannot overflow."""
    return np.moveaxis(sizes, -1, 0).astype(np.float32)


def tiling(sizes: np.ndarray, shapes: Shapes, cu_count: int) -> Tiling:
    """Return the counts for sizes `[..., 4]` and shapes that broadcast against `[...]`.

    >>> shapes = shapes_of([Kernel("a_MT128x64x32_GSU2")])
    >>> [x.item() for x in tiling(np.array([[1000, 512, 1, 100]]), shapes, cu_count=64)]
    [8.0, 8.0, 2.0, 2.0, 2.0]
    """
    m, n, batch, k = dimensions(sizes)
    tiles_m, tiles_n = np.ceil(m / shapes.tile_m), np.ceil(n / shapes.tile_n)
    load = tiles_m * tiles_n * batch * shapes.split / cu_count
    waves = np.where(shapes.stream_k > 0, load, np.ceil(load))
    return Tiling(tiles_m, tiles_n, load, waves, np.ceil(k / (shapes.split * shapes.depth)))
