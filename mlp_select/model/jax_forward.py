"""The forward pass in JAX for large batches: its layout, and first blocks without their zeros.

A sparse block is a special case of `network.res_block`. A constructed encoder is nearly all zeros,
and on a CPU skipping them makes `pick` 1.6 times as fast for a network of 7,000 multiply-adds.

A unit is a short sum of weighted rows of `[units, problems]`. Units with about as many terms form a
group, which XLA turns into one vectorised loop. Writing out each unit apart is hardly faster, and
takes up to three times as long to compile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlp_select.model.network import Array, Block, Layer, Ops
from mlp_select.model.sparsity import joined

# Activations are `[units, ...]`. The layers are narrow and the problems many, so this layout fills
# a CPU's vector lanes whatever the widths. Products use the highest precision, because the
# default of GPUs and TPUs changes picks.
UNITS_FIRST = Ops(
    jnp,
    stack=jnp.stack,
    matmul=lambda x, kernel: jnp.tensordot(kernel.T, x, axes=1, precision="highest"),
    broadcast=lambda vector, x: jax.lax.broadcast_in_dim(vector, x.shape, (0,)),
    relu=lambda x: jnp.where(x > 0, x, 0),  # One instruction, where `maximum` also tests for NaN.
)

# These are the most terms that a unit of each group has. More groups would pad less, but each
# is compiled apart.
_GROUP_LIMITS = (1, 4, 16, 64, 256)
# A term costs about as much as this many multiply-adds of a matrix product.
_TERM_COST = 4


class _UnitGroup(NamedTuple):
    """Units that are computed together. Term t of unit u is `weights[t, u] * x[rows[t, u]]`."""

    rows: Array  # [terms, units]
    weights: Array  # [terms, units], padded with zeros
    bias: Array  # [units]


class SparseBlock(NamedTuple):
    """A block as groups of units."""

    hidden: tuple[_UnitGroup, ...]  # These read the block's inputs.
    outputs: tuple[_UnitGroup, ...]  # These read its inputs, followed by its hidden units.
    positions: Array  # Where each of the block's outputs is among those of the groups.

    @property
    def macs(self) -> int:
        """The multiply-adds that are done for one problem, padding included."""
        return sum(group.weights.size for group in (*self.hidden, *self.outputs))


def _grouped(layer: Layer) -> tuple[tuple[_UnitGroup, ...], np.ndarray]:
    """Return a layer's groups, and the positions of its outputs in the order of the groups."""
    terms = np.count_nonzero(layer.kernel, axis=0).clip(min=1)
    group_of = np.searchsorted(_GROUP_LIMITS, terms)
    groups = []
    for number in np.unique(group_of):
        units = group_of == number
        kernel = np.asarray(layer.kernel)[:, units]
        rows = np.argsort(kernel == 0, axis=0, kind="stable")[: terms[units].max()]
        weights = np.take_along_axis(kernel, rows, axis=0)
        groups.append(_UnitGroup(rows.astype(np.int32), weights, layer.bias[units]))
    return tuple(groups), np.argsort(group_of, kind="stable")


def _sparse(block: Block) -> SparseBlock:
    hidden, order = _grouped(block.linear1)
    linear2 = Layer(block.linear2.kernel[order], block.linear2.bias)
    outputs, order = _grouped(joined(block._replace(linear2=linear2)))
    return SparseBlock(hidden, outputs, np.argsort(order).astype(np.int32))


def sparse_blocks(blocks: Sequence[Block]) -> tuple[SparseBlock, ...]:
    """Return the sparse form of as many of the first blocks as are faster that way."""
    found = []
    for block in blocks:
        sparse = _sparse(block)
        longest = max(len(group.rows) for group in (*sparse.hidden, *sparse.outputs))
        is_faster = _TERM_COST * sparse.macs <= sum(layer.kernel.size for layer in block)
        if not is_faster or longest > _GROUP_LIMITS[-1]:
            break
        found.append(sparse)
    return tuple(found)


def _take(x: jax.Array, rows: Array) -> jax.Array:
    return x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _apply_group(group: _UnitGroup, x: jax.Array) -> jax.Array:
    total = jnp.asarray(group.bias[:, None])
    for rows, weights in zip(group.rows, group.weights, strict=True):
        total += weights[:, None] * _take(x, rows)
    return UNITS_FIRST.relu(total)


def apply_sparse_block(block: SparseBlock, x: jax.Array) -> jax.Array:
    """Apply a block to activations `[inputs, problems]`, and return `[outputs, problems]`."""
    # Without the barriers, XLA computes a unit anew for each term that reads it.
    x = jax.lax.optimization_barrier(x)
    hidden = [_apply_group(group, x) for group in block.hidden]
    units = jax.lax.optimization_barrier(jnp.concatenate([x, *hidden]))
    outputs = jnp.concatenate([_apply_group(group, units) for group in block.outputs])
    return _take(jax.lax.optimization_barrier(outputs), block.positions)
