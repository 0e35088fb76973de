"""A network's first blocks without their zeros, for large batches on a CPU.

A unit is a short sum of weighted rows of `[units, sizes]`. Units with about as many terms form a
group, which XLA turns into one vectorised loop. Writing out each unit apart is no faster, and takes
five times as long to compile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlp_select.network.sparsity import joined
from mlp_select.network.weights import Array, Block, Layer

# The terms of a unit in each group. More groups pad less, but each is compiled apart.
_GROUP_LIMITS = (1, 4, 16, 64, 256)
# A term costs about as much as this many multiply-adds of a matrix product.
_TERM_COST = 4


class _Group(NamedTuple):
    rows: Array  # [terms, units]: which of the layer's inputs
    weights: Array  # [terms, units], padded with zeros
    bias: Array  # [units]


class SparseBlock(NamedTuple):
    hidden: tuple[_Group, ...]  # of the block's inputs
    outputs: tuple[_Group, ...]  # of its inputs and then its hidden units
    positions: Array  # of the block's own outputs among those of the groups


def _grouped(layer: Layer) -> tuple[tuple[_Group, ...], np.ndarray]:
    """The groups, and the layer's outputs in the order in which they give them."""
    terms = np.count_nonzero(layer.kernel, axis=0).clip(min=1)
    group_of = np.searchsorted(_GROUP_LIMITS, terms)
    groups = []
    for number in np.unique(group_of):
        units = group_of == number
        kernel = np.asarray(layer.kernel)[:, units]
        rows = np.argsort(kernel == 0, axis=0, kind="stable")[: terms[units].max()]
        weights = np.take_along_axis(kernel, rows, axis=0)
        groups.append(_Group(rows.astype(np.int32), weights, layer.bias[units]))
    return tuple(groups), np.argsort(group_of, kind="stable")


def _sparse(block: Block) -> SparseBlock:
    hidden, order = _grouped(block.linear1)
    linear2 = Layer(block.linear2.kernel[order], block.linear2.bias)
    outputs, order = _grouped(joined(block._replace(linear2=linear2)))
    return SparseBlock(hidden, outputs, np.argsort(order).astype(np.int32))


def sparse_blocks(blocks: Sequence[Block]) -> tuple[SparseBlock, ...]:
    """As many of the first blocks as are quicker this way."""
    found = []
    for block in blocks:
        sparse = _sparse(block)
        shapes = [group.rows.shape for group in (*sparse.hidden, *sparse.outputs)]
        cost = _TERM_COST * sum(terms * units for terms, units in shapes)
        longest = max(terms for terms, _ in shapes)
        if cost > sum(layer.kernel.size for layer in block) or longest > _GROUP_LIMITS[-1]:
            break
        found.append(sparse)
    return tuple(found)


def _take(x: jax.Array, rows: Array) -> jax.Array:
    return x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _apply_group(group: _Group, x: jax.Array) -> jax.Array:
    total = jnp.asarray(group.bias[:, None])
    for rows, weights in zip(group.rows, group.weights, strict=True):
        total += weights[:, None] * _take(x, rows)
    return jax.nn.relu(total)


def apply_sparse_block(block: SparseBlock, x: jax.Array) -> jax.Array:
    """`[inputs, sizes] -> [outputs, sizes]`.

    Without the barriers, XLA computes a unit anew for each term that reads it.
    """
    x = jax.lax.optimization_barrier(x)
    hidden = [_apply_group(group, x) for group in block.hidden]
    units = jax.lax.optimization_barrier(jnp.concatenate([x, *hidden]))
    outputs = jnp.concatenate([_apply_group(group, units) for group in block.outputs])
    return _take(jax.lax.optimization_barrier(outputs), block.positions)
