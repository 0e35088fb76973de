"""The forward pass, written once for NumPy, JAX, Flax and ONNX.

Each function takes an `Ops`, which holds the few operations in which those libraries differ.
`NUMPY` is defined here, JAX's are in `jax_ops.py`, and ONNX's in `exporters/onnx_graph.py`.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mlp_select.network.ranges import Ranges
from mlp_select.network.weights import Array, Block, Layer, Network
from mlp_select.space.features import feature_columns
from mlp_select.space.space import Space

Tensor = Any  # An array of NumPy or JAX, or a value in an ONNX graph. They share no static type.


class Ops(NamedTuple):
    """How one array library computes with activations, which hold a vector for each problem."""

    xp: Any  # The namespace of elementwise functions, such as `numpy`.
    stack: Callable[[Sequence[Tensor]], Tensor]  # Joins one array for each unit into activations.
    matmul: Callable[[Tensor, Array], Tensor]  # Multiplies activations by a kernel `[in, out]`.
    broadcast: Callable[[Array, Tensor], Tensor]  # Shapes a vector `[units]` like activations.
    relu: Callable[[Tensor], Tensor]


NUMPY = Ops(
    np,
    stack=partial(np.stack, axis=-1),
    matmul=np.matmul,
    broadcast=lambda vector, _: np.asarray(vector),
    relu=lambda x: np.maximum(x, 0),
)


def standardise(mean: Array, scale: Array, x: Tensor, ops: Ops = NUMPY) -> Tensor:
    """Apply Tensile's StandardScaler to features."""
    return (x - ops.broadcast(mean, x)) / ops.broadcast(scale, x)


def apply_layer(layer: Layer, x: Tensor, ops: Ops = NUMPY) -> Tensor:
    """Apply Tensile's DenseLayer."""
    product = ops.matmul(x, layer.kernel)
    return product + ops.broadcast(layer.bias, product)


def apply_block(
    block: Block, x: Tensor, ops: Ops = NUMPY, shifts: Sequence[Tensor] | None = None
) -> Tensor:
    """Apply Tensile's ResBlock. `shifts` are added to the outputs of `linear1` and `res`."""
    hidden, skip = apply_layer(block.linear1, x, ops), apply_layer(block.res, x, ops)
    if shifts is not None:
        hidden, skip = hidden + shifts[0], skip + shifts[1]
    return ops.relu(apply_layer(block.linear2, ops.relu(hidden), ops) + skip)


def _range_shifts(ranges: Ranges, size: Sequence[Tensor], ops: Ops) -> list[Tensor]:
    inside = ops.stack([ops.xp.float32(box.holds(size)) for box in ranges.boxes])
    return [ops.matmul(inside, biases) for biases in (ranges.linear1, ranges.res)]


class Shortcuts(NamedTuple):
    """Ways to spare work that hold for one network's weights only."""

    blocks: Sequence[Callable[[Tensor], Tensor]] = ()  # Faster forms of the first blocks.
    unread_features: Collection[int] = ()  # The features that no weight reads.


_NO_SHORTCUTS = Shortcuts()


def activations(
    network: Network,
    space: Space,
    problem: Sequence[Tensor],
    ops: Ops = NUMPY,
    ranges: Ranges | None = None,
    shortcuts: Shortcuts = _NO_SHORTCUTS,
) -> Tensor:
    """Return the outputs of the last block. `problem` holds one array for each dimension."""
    features = feature_columns(space, problem, ops.xp)
    for position in shortcuts.unread_features:  # Any values will do, and XLA drops the formula.
        features[position] = features[0]
    x = standardise(network.mean, network.scale, ops.stack(features), ops)
    for number, block in enumerate(network.blocks):
        if ranges is not None and number == ranges.block:
            x = apply_block(block, x, ops, _range_shifts(ranges, problem, ops))
        elif number < len(shortcuts.blocks):
            x = shortcuts.blocks[number](x)
        else:
            x = apply_block(block, x, ops)
    return x


def forward(
    network: Network,
    space: Space,
    problem: Sequence[Tensor],
    ops: Ops = NUMPY,
    ranges: Ranges | None = None,
    shortcuts: Shortcuts = _NO_SHORTCUTS,
) -> Tensor:
    """Return a logit for each kernel. `problem` holds one array for each dimension."""
    x = activations(network, space, problem, ops, ranges, shortcuts)
    return apply_layer(network.dense, x, ops)
