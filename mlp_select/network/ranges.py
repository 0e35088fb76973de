"""Size ranges: how one network tells apart sizes that Tensile's clamp makes equal.

A deployed library can hold a row for each range of sizes, each with its own copy of the network.
Training gives one block an extra input for each range. That input is 0 or 1, so the copies differ
only in the biases of that block.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import le
from typing import NamedTuple, cast

from mlp_select.gemm.predicates import Number
from mlp_select.gemm.sizes import INT32_MAX, Size
from mlp_select.network.pytrees import Pytree
from mlp_select.network.weights import Array, Layer, Network


class Box(NamedTuple):
    """The sizes from `low` to `high` in (M, N, batch, K), both ends included."""

    low: Size = (1, 1, 1, 1)
    high: Size = (INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX)

    def holds(self, size: Sequence[Number]) -> Number:
        """Return whether a size is in the box. It is four numbers within int32, or four arrays."""
        inside = size[0] >= 1  # A bound that no size can pass is not worth a comparison.
        for x, low, high in zip(size, self.low, self.high, strict=True):
            inside = inside & (x >= low) if low > 1 else inside
            inside = inside & (x <= high) if high < INT32_MAX else inside
        return inside

    def intersection(self, other: "Box") -> "Box | None":
        """Return the sizes that are in both boxes, or None if there are none."""
        low, high = tuple(map(max, self.low, other.low)), tuple(map(min, self.high, other.high))
        return Box(cast(Size, low), cast(Size, high)) if all(map(le, low, high)) else None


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
        """Return the position of the box that holds one size, or None."""
        m, n, batch, k = size
        for position, (low, high) in enumerate(self.boxes):  # `holds` would double `select`'s time.
            if (
                low[0] <= m <= high[0]
                and low[1] <= n <= high[1]
                and low[2] <= batch <= high[2]
                and low[3] <= k <= high[3]
            ):
                return position
        return None

    def folded(self, network: Network, box: int) -> Network:
        """Return the network with one box's biases added, which serves the sizes in that box."""
        linear1, _, res = block = network.blocks[self.block]
        block = block._replace(
            linear1=Layer(linear1.kernel, linear1.bias + self.linear1[box]),
            res=Layer(res.kernel, res.bias + self.res[box]),
        )
        blocks = (*network.blocks[: self.block], block, *network.blocks[self.block + 1 :])
        return network._replace(blocks=blocks)
