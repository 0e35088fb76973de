"""The forward pass in JAX.

Between layers an array is `[units, ...]`. The layers are narrow and the sizes many, so with the
sizes along the last axis a CPU's vector lanes are full, whatever the widths.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mlp_select.network.ranges import Ranges
from mlp_select.network.sparse_forward import SparseBlock, apply_sparse_block
from mlp_select.network.weights import Array, Block, Layer, Network
from mlp_select.space.features import features


def _spread(vector: Array, x: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(vector, x.shape, (0,))


def standardise(mean: Array, scale: Array, x: jax.Array) -> jax.Array:
    return (x - _spread(mean, x)) / _spread(scale, x)


def apply_layer(layer: Layer, x: jax.Array) -> jax.Array:
    # The default precision of GPUs and TPUs is low enough to change picks.
    product = jnp.tensordot(layer.kernel.T, x, axes=1, precision="highest")
    return product + _spread(layer.bias, product)


def apply_block(block: Block, x: jax.Array) -> jax.Array:
    hidden = jax.nn.relu(apply_layer(block.linear1, x))
    return jax.nn.relu(apply_layer(block.linear2, hidden) + apply_layer(block.res, x))


def _apply_ranged_block(block: Block, x: jax.Array, ranges: Ranges, sizes: ArrayLike) -> jax.Array:
    size = tuple(jnp.moveaxis(jnp.asarray(sizes), -1, 0))
    inside = jnp.stack([box.holds(size) for box in ranges.boxes]).astype(jnp.float32)
    hidden_shift, out_shift = (
        jnp.tensordot(shift.T, inside, axes=1, precision="highest")
        for shift in (ranges.linear1, ranges.res)
    )
    hidden = jax.nn.relu(apply_layer(block.linear1, x) + hidden_shift)
    return jax.nn.relu(apply_layer(block.linear2, hidden) + apply_layer(block.res, x) + out_shift)


def scores(
    network: Network,
    sizes: ArrayLike,
    ranges: Ranges | None = None,
    sparse: Sequence[SparseBlock] = (),
) -> jax.Array:
    """`[rows, (M, N, batch, K)] -> [kernels, rows]`. `sparse` stands in for the first blocks."""
    x = standardise(network.mean, network.scale, features(sizes, axis=0))
    for number, block in enumerate(network.blocks):
        if ranges is not None and number == ranges.block:
            x = _apply_ranged_block(block, x, ranges, sizes)
        elif number < len(sparse):
            x = apply_sparse_block(sparse[number], x)
        else:
            x = apply_block(block, x)
    return apply_layer(network.dense, x)
