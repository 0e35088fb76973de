"""Rearranging a network so that it computes the same logits with less work.

This looks only at the weights, so a network from elsewhere or a pruned one gains as well.
"""

import numpy as np

from mlp_select.model.network import Array, Block, Layer, Network, Ranges


def _used(*kernels: Array) -> np.ndarray:
    """Return which inputs of these layers have a weight. One is always kept, so none is empty."""
    used = np.count_nonzero(np.hstack(kernels), axis=1) > 0
    used[0] |= not used.any()
    return used


def _cut(layer: Layer, inputs: np.ndarray, outputs: np.ndarray) -> Layer:
    return Layer(np.asarray(layer.kernel)[np.ix_(inputs, outputs)], np.asarray(layer.bias)[outputs])


def without_unused_units(network: Network, ranges: Ranges | None) -> tuple[Network, Ranges | None]:
    """Return the network and its ranges in NumPy, without the units that no logit depends on.

    Training gives no weight to an input that never varied, such as the batch in unbatched data.
    """
    every_feature = np.ones(len(network.mean), bool)
    outputs = _used(network.dense.kernel) if network.blocks else every_feature
    dense = _cut(network.dense, outputs, np.ones(len(network.dense.bias), bool))
    blocks: list[Block] = []
    for number, block in reversed(list(enumerate(network.blocks))):
        linear1, linear2, res = (np.asarray(layer.kernel) for layer in block)
        hidden = _used(linear2[:, outputs])
        inputs = _used(linear1[:, hidden], res[:, outputs]) if number else every_feature
        cut = Block(
            _cut(block.linear1, inputs, hidden),
            _cut(block.linear2, hidden, outputs),
            _cut(block.res, inputs, outputs),
        )
        blocks.insert(0, cut)
        if ranges is not None and ranges.block == number:
            shifts = np.asarray(ranges.linear1)[:, hidden], np.asarray(ranges.res)[:, outputs]
            ranges = Ranges(*shifts, ranges.boxes, number)
        outputs = inputs
    mean, scale = np.asarray(network.mean), np.asarray(network.scale)
    return Network(mean, scale, tuple(blocks), dense), ranges


def features_read(network: Network) -> np.ndarray:
    """Return which features have a weight. A constructed encoder needs fewer than half of them."""
    if not network.blocks:
        return _used(network.dense.kernel)
    return _used(network.blocks[0].linear1.kernel, network.blocks[0].res.kernel)


def joined(block: Block) -> Layer:
    """Return `res` and `linear2` as one layer, which reads the inputs and then the hidden units."""
    return Layer(
        np.vstack([block.res.kernel, block.linear2.kernel]), block.res.bias + block.linear2.bias
    )
