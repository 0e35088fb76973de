"""Size ranges: how one network tells apart sizes that Tensile's clamp makes equal.

A deployed library can hold a row for each range of sizes, each with its own copy of the network.
The copies differ only in the biases of one block, which is what an extra input for the range
comes to once it is folded in.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlp_select.gemm.predicates import Number
from mlp_select.gemm.sizes import INT32_MAX, Size
from mlp_select.network.pytrees import Pytree
from mlp_select.network.weights import Array, Layer, Network


class Box(NamedTuple):
    """The sizes from `low` to `high` in (M, N, batch, K), both ends included."""

    low: Size = (1, 1, 1, 1)
    high: Size = (INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX)

    def holds(self, size: Sequence[Number]) -> Number:
        """For one size within int32, or for four arrays."""
        inside = True
        for x, low, high in zip(size, self.low, self.high, strict=True):
            inside = inside & (x >= low) & (x <= high)
        return inside

    def intersection(self, other: "Box") -> "Box | None":
        low, high = np.maximum(self.low, other.low), np.minimum(self.high, other.high)
        return Box(tuple(low.tolist()), tuple(high.tolist())) if (low <= high).all() else None


@dataclass(frozen=True, eq=False)
class Ranges(Pytree):
    """Boxes that do not overlap, and what each adds to the biases of the block `block`.

    A size in no box gets the plain network.
    """

    _arrays = ("linear1", "res")

    linear1: Array  # [boxes, hidden]
    res: Array  # [boxes, out]
    boxes: tuple[Box, ...]
    block: int

    def box_of(self, size: Sequence[int]) -> int | None:
        return next((i for i, box in enumerate(self.boxes) if box.holds(size)), None)

    def folded(self, network: Network, box: int) -> Network:
        """The plain network that serves one box."""
        linear1, _, res = block = network.blocks[self.block]
        block = block._replace(
            linear1=Layer(linear1.kernel, linear1.bias + self.linear1[box]),
            res=Layer(res.kernel, res.bias + self.res[box]),
        )
        blocks = (*network.blocks[: self.block], block, *network.blocks[self.block + 1 :])
        return network._replace(blocks=blocks)
