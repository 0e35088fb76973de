"""One pick in NumPy. For a single size, a call into JAX costs more than the whole network."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.gemm.predicates import ANY_SIZE, Rule, passes
from mlp_select.gemm.sizes import Size
from mlp_select.inference.pick_rule import pick_one, runtime_order
from mlp_select.network.ranges import Ranges
from mlp_select.network.weights import Block, Layer, Network
from mlp_select.space.features import features_of_one

_Product = Callable[[np.ndarray], np.ndarray]


class _Step(NamedTuple):
    """A block, as products with vectors that end in 1."""

    linear1_and_res: _Product
    linear2: _Product
    hidden: int
    hidden_zeros: np.ndarray  # `maximum` is faster against an array than against a number
    out_zeros: np.ndarray


def _affine(layer: Layer) -> np.ndarray:
    """`[out + 1, in + 1]`: it takes a vector that ends in 1, and gives one."""
    inputs, outputs = layer.kernel.shape
    matrix = np.zeros((outputs + 1, inputs + 1), np.float32)
    matrix[:-1, :-1] = np.asarray(layer.kernel).T
    matrix[:-1, -1] = layer.bias
    matrix[-1, -1] = 1
    return matrix


def _step(block: Block) -> _Step:
    linear1, linear2, res = map(_affine, block)
    linear2[-1] = 0  # the 1 comes through `res`
    hidden_zeros, out_zeros = (np.zeros(len(x), np.float32) for x in (linear1, linear2))
    return _Step(np.vstack([linear1, res]).dot, linear2.dot, len(linear1), hidden_zeros, out_zeros)


class SinglePicker:
    """The network rearranged for the fewest NumPy calls, which is what one size costs.

    Biases are folded into the matrices, and `linear1` and `res` share one product.
    """

    def __init__(
        self, network: Network, ranges: Ranges | None, rules: Sequence[Rule], table: Sequence[int]
    ) -> None:
        self._mean = np.append(network.mean, np.float32(0))
        self._scale = np.append(network.scale, np.float32(1))
        plain = list(map(_step, network.blocks))
        self._steps: dict[int | None, list[_Step]] = {None: plain}
        if ranges is not None:
            for box in range(len(ranges.boxes)):
                self._steps[box] = plain.copy()
                shifted = ranges.folded(network, box).blocks[ranges.block]
                self._steps[box][ranges.block] = _step(shifted)
        self._dense = _affine(network.dense)[:-1].dot
        self._rules = [None if rule == ANY_SIZE else rule for rule in rules]
        self._order = runtime_order(table)

    def position(self, size: Size, box: int | None) -> int:
        """The logit that the runtime picks for a size in this box, or `NONE`."""
        x = np.array((*features_of_one(*size), 1.0), np.float32)
        x -= self._mean
        x /= self._scale
        for linear1_and_res, linear2, hidden, hidden_zeros, out_zeros in self._steps[box]:
            both = linear1_and_res(x)
            x = linear2(np.maximum(both[:hidden], hidden_zeros))
            x += both[hidden:]
            x = np.maximum(x, out_zeros)
        return pick_one(self._dense(x), self._order, lambda i: self._accepts(i, size))

    def _accepts(self, position: int, size: Size) -> bool:
        rule = self._rules[position]
        if rule is None:
            return True
        if any(rule.intensity):  # NumPy's integers round it to float32, as the other paths do
            return bool(passes(rule, list(np.array(size, np.int32))))
        return passes(rule, size)
