"""The logits of one problem, in as few NumPy calls as possible.

This is a special case of `network/forward.py`, kept because it is faster for a single problem,
where the calls cost more than the arithmetic. `benchmarks/speed.py --only one_size` measures it.
"""

import struct
import threading
from collections.abc import Callable, Sequence

import numpy as np

from mlp_select.network.ranges import Ranges
from mlp_select.network.sparsity import joined, without_unused_units
from mlp_select.network.weights import Layer, Network
from mlp_select.space.features import PYTHON, feature_columns
from mlp_select.space.space import Space

_Product = Callable[[np.ndarray, np.ndarray], np.ndarray]  # It writes to its second argument.


def _product(layer: Layer) -> _Product:
    """Return the layer as one matrix product, for inputs that start with a constant 1."""
    return np.vstack([layer.bias, layer.kernel], dtype=np.float32).T.copy().dot


def _hidden_products(network: Network) -> list[_Product]:
    return [_product(x) for block in network.blocks for x in (block.linear1, joined(block))]


class _Units(threading.local):
    """Arrays for the values of all units. Each thread has its own, and reuses them for every call.

    A block works on one array: a constant 1, its inputs, and then its hidden units.
    """

    def __init__(self, features: int, widths: Sequence[tuple[int, int]]) -> None:
        inputs = [features, *(out for _, out in widths)]
        hidden = [*(width for width, _ in widths), 0]
        arrays = [np.ones(1 + x + y, np.float32) for x, y in zip(inputs, hidden, strict=True)]
        layers = []
        for i, own in enumerate(arrays[:-1]):
            layers.append((own[: 1 + inputs[i]], own[1 + inputs[i] :]))
            layers.append((own, arrays[i + 1][1 : 1 + inputs[i + 1]]))
        # `maximum` is faster against an array of zeros than against a number.
        with_zeros = [(source, target, np.zeros_like(target)) for source, target in layers]
        self.views = (arrays[0][1 : 1 + features], with_zeros, arrays[-1])


class SingleForward:
    """A network that is rearranged for one problem at a time."""

    def __init__(self, network: Network, space: Space, ranges: Ranges | None) -> None:
        network, ranges = without_unused_units(network, ranges)
        self._space, self._ranges = space, ranges
        self._mean, self._scale = (np.float32(x) for x in (network.mean, network.scale))
        self._write = struct.Struct(f"{len(network.mean)}f").pack_into
        self._units = _Units(len(network.mean), network.widths)
        self._products: dict[int | None, list[_Product]] = {None: _hidden_products(network)}
        for box in range(len(ranges.boxes) if ranges else 0):
            assert ranges is not None
            self._products[box] = _hidden_products(ranges.folded(network, box))
        self._dense = np.vstack([*network.dense][::-1], dtype=np.float32).T.copy().dot

    def logits(self, problem: Sequence[int]) -> np.ndarray:
        """Return the logits of one encoded problem, which is given as Python ints."""
        features, layers, last = self._units.views
        self._write(features, 0, *feature_columns(self._space, problem, PYTHON))
        features -= self._mean
        features /= self._scale
        box = None if self._ranges is None else self._ranges.box_of(problem)
        for product, (source, target, zeros) in zip(self._products[box], layers, strict=True):
            np.maximum(product(source, target), zeros, out=target)
        return self._dense(last)
