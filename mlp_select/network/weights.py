"""The network's weights, as immutable arrays.

Inference uses these directly, because importing Flax also imports optax. `forward.py` runs them,
and `flax_module.py` wraps them in NNX modules for training.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Union

import numpy as np

if TYPE_CHECKING:
    import jax

Array = Union["jax.Array", np.ndarray]


class Layer(NamedTuple):
    """The weights of Tensile's DenseLayer."""

    kernel: Array  # [in, out], as in Flax
    bias: Array  # [out]


class Block(NamedTuple):
    """The weights of Tensile's ResBlock."""

    linear1: Layer
    linear2: Layer
    res: Layer


class Network(NamedTuple):
    """The weights of Tensile's network: a scaler, residual blocks and a final layer.

    The features of a problem become `x = (features - mean) / scale`. Each block then computes
    `x = relu(linear2(relu(linear1(x))) + res(x))`, and `dense(x)` gives a logit for each kernel.
    A layer is `x @ kernel + bias`.

    >>> import mlp_select as ms
    >>> network = ms.MLPNet.create(blocks=[(8, 6)], kernels=3).weights()
    >>> network.widths, network.dense.kernel.shape, network.macs
    (((8, 6),), (6, 3), 234)
    """

    mean: Array  # [features]
    scale: Array  # [features]
    blocks: tuple[Block, ...]
    dense: Layer

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Every layer, in order."""
        return (*(layer for block in self.blocks for layer in block), self.dense)

    @property
    def widths(self) -> tuple[tuple[int, int], ...]:
        """The hidden and the output width of each block."""
        return tuple((len(block.linear1.bias), len(block.res.bias)) for block in self.blocks)

    @property
    def macs(self) -> int:
        """The multiply-adds of one forward pass."""
        return sum(layer.kernel.size for layer in self.layers)


def count_macs(inputs: int, widths: Sequence[tuple[int, int]], outputs: int) -> int:
    """Return the multiply-adds of blocks with these widths and of a final layer."""
    total = 0
    for hidden, out in widths:
        total += inputs * hidden + hidden * out + inputs * out
        inputs = out
    return total + inputs * outputs
