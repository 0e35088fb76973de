"""The logits of one problem, in as few NumPy calls as possible.

This is a special case of `forward.py`, kept because it is faster for a single problem,
where the calls cost more than the arithmetic. `benchmarks/speed.py --only one_size` measures it.
"""

import struct
import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mlp_select.network.ranges import Ranges
from mlp_select.network.sparsity import features_read, joined, without_unused_units
from mlp_select.network.weights import Network
from mlp_select.space.features import PYTHON, feature_columns
from mlp_select.space.space import Space

_MOST_FOLDED_MEAN = (
    32  # A mean of this many scales costs 5 of float32's 24 bits if it is folded in.
)

_Product = Callable[..., np.ndarray]  # It takes a vector, and perhaps an array for the result.
_Step = tuple[_Product, np.ndarray, np.ndarray, np.ndarray]  # A product, source, target and zeros.


def _products(network: Network) -> list[_Product]:
    """Return each layer as one product, for inputs that start with a constant 1.

    The scaler is folded into the layers that read the features. That changes no bit of an encoder's
    outputs, because its inputs have whole means and scales that are powers of two.
    """
    layers = [x for block in network.blocks for x in (block.linear1, joined(block))]
    matrices = [np.vstack([bias, kernel], dtype=float) for kernel, bias in [*layers, network.dense]]
    for matrix in matrices[:2]:
        weights = matrix[1 : 1 + len(network.mean)]
        weights /= np.asarray(network.scale)[:, None]
        matrix[0] -= np.asarray(network.mean) @ weights
    return [matrix.astype(np.float32).T.dot for matrix in matrices]


def _is_centred(network: Network) -> bool:
    """Return whether the means are small enough to be folded in without losing precision."""
    is_small = np.abs(network.mean) <= _MOST_FOLDED_MEAN * np.abs(network.scale)
    return bool(is_small[features_read(network)].all())


class _Units(threading.local):
    """Arrays for the values of all units. Each thread has its own, and reuses them for every call.

    A block works on one array, which holds a constant 1, its inputs, and then its hidden units.
    """

    def __init__(self, network: Network, products: Mapping[int | None, list[_Product]]) -> None:
        inputs = [len(network.mean), *(out for _, out in network.widths)]
        hidden = [*(width for width, _ in network.widths), 0]
        arrays = [np.ones(1 + x + y, np.float32) for x, y in zip(inputs, hidden, strict=True)]
        views = []
        for i, own in enumerate(arrays[:-1]):
            views.append((own[: 1 + inputs[i]], own[1 + inputs[i] :]))
            views.append((own, arrays[i + 1][1 : 1 + inputs[i + 1]]))
        # `fmax` is faster against an array of zeros than against a number.
        operands = [(source, target, np.zeros_like(target)) for source, target in views]
        steps: dict[int | None, list[_Step]] = {
            box: [(product, *x) for product, x in zip(own[:-1], operands, strict=True)]
            for box, own in products.items()
        }
        self.parts = (arrays[0][1 : 1 + inputs[0]], steps, arrays[-1])


class SingleForward:
    """A network that is rearranged for one problem at a time."""

    def __init__(self, network: Network, space: Space, ranges: Ranges | None) -> None:
        network, ranges = without_unused_units(network, ranges)
        self._mean = None if _is_centred(network) else np.float32(network.mean)
        if self._mean is not None:
            network = network._replace(mean=np.zeros_like(network.mean))
        products: dict[int | None, list[_Product]] = {None: _products(network)}
        if ranges is not None:
            products |= {i: _products(ranges.folded(network, i)) for i in range(len(ranges.boxes))}
        self._space, self._ranges = space, ranges
        self._write: Callable[..., None] = struct.Struct(f"{len(network.mean)}f").pack_into
        self._units, self._dense = _Units(network, products), products[None][-1]

    def logits(self, problem: Sequence[int]) -> np.ndarray:
        """Return the logits of one encoded problem, which is given as Python ints."""
        features, steps, last = self._units.parts
        self._write(features, 0, *feature_columns(self._space, problem, PYTHON))
        if self._mean is not None:
            features -= self._mean
        box, fmax = None if self._ranges is None else self._ranges.box_of(problem), np.fmax
        for product, source, target, zeros in steps[box]:
            fmax(product(source, target), zeros, target)
        return self._dense(last)
