"""One pick in NumPy. For a single size, a call into JAX costs more than the whole network."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlp_select.gemm.predicates import ANY_SIZE, Rule, passes
from mlp_select.gemm.sizes import Size
from mlp_select.inference.pick_rule import walk_one
from mlp_select.network.features import features_of_one
from mlp_select.network.weights import Array, Network

_CLOSE = 2e-5  # logits nearer than this, relatively, could swap under another order of summation


def _affine(kernel: Array, bias: Array) -> np.ndarray:
    """`[out + 1, in + 1]`: it takes a vector that ends in 1, and gives one."""
    matrix = np.zeros((kernel.shape[1] + 1, kernel.shape[0] + 1), np.float32)
    matrix[:-1, :-1], matrix[:-1, -1], matrix[-1, -1] = np.asarray(kernel).T, bias, 1
    return matrix


class SinglePicker:
    """The network rearranged for the fewest NumPy calls, which is what one size costs.

    Biases are folded into the matrices, and `linear1` and `res` share one product.
    """

    def __init__(self, network: Network, rules: Sequence[Rule], order: Sequence[int]) -> None:
        self._mean = np.append(network.mean, np.float32(0))
        self._scale = np.append(network.scale, np.float32(1))
        self._blocks: list[tuple[Any, ...]] = []
        for linear1, linear2, res in network.blocks:
            first, second = _affine(*linear1), _affine(*linear2)
            second[-1] = 0  # the 1 comes through `res`
            zeros = (np.zeros(len(x), np.float32) for x in (first, second))
            both = np.vstack([first, _affine(*res)])
            self._blocks.append((both.dot, second.dot, len(first), *zeros))
        self._dense = _affine(*network.dense)[:-1].dot
        self._rules, self._order = rules, order

    def position(self, size: Size) -> int | None:
        """The logit that the runtime picks: -1 if none passes, None if too close to call."""
        x = np.array((*features_of_one(*size), 1.0), np.float32)
        x -= self._mean
        x /= self._scale
        for first, second, split, hidden_zeros, out_zeros in self._blocks:
            both = first(x)
            x = second(np.maximum(both[:split], hidden_zeros))
            x += both[split:]
            x = np.maximum(x, out_zeros)
        logits = self._dense(x)
        top = int(logits.argmax())
        if (rule := self._rules[top]) is not ANY_SIZE and not passes(rule, size):
            return walk_one(logits.tolist(), self._order, lambda i: passes(self._rules[i], size))
        best = logits.item(top)
        logits[top] = -np.inf
        return top if best - logits.item(logits.argmax()) > _CLOSE * (1 + abs(best)) else None
