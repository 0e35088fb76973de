"""Keep Tensile's network from kernels that need an alignment, wherever the clamp hides that.

Training cannot promise this for every size, so the weights are constructed. For each such
dimension, every block gets one more unit, which is 1 if the dimension is clamped and else 0. The
last layer takes a large penalty off the logits of those kernels for it. A selector knows the true
size, so its size ranges switch the units off, and its alignments decide.
"""

from collections.abc import Sequence

import numpy as np

from mlp_select.model.network import Block, Layer, Network, Ranges
from mlp_select.problems.alignments import Alignment, hidden_by_clamp
from mlp_select.problems.sizes import CLAMP
from mlp_select.problems.space import GEMM, SIZE_FEATURES, Space

_PENALTY = 10_000  # This is far above any gap between logits, and far below an excluded kernel's.
_OFF = -4  # A range adds this to the bias of the units.


def guarded_dimensions(alignments: Sequence[Alignment], space: Space) -> list[int]:
    """Return the positions of the dimensions that each need a unit."""
    return sorted({space.names.index(x.dimension) for x in alignments if space.is_gemm})


def _padded(layer: Layer, inputs: int, outputs: int) -> Layer:
    return Layer(
        np.pad(layer.kernel, ((0, inputs), (0, outputs))), np.pad(layer.bias, (0, outputs))
    )


def with_guard(
    network: Network, ranges: Ranges | None, alignments: Sequence[Alignment], kernels: Sequence[str]
) -> tuple[Network, Ranges | None]:
    """Add the units to a GEMM's network. `ranges` must cover all sizes past the clamp."""
    positions = guarded_dimensions(alignments, GEMM)
    if not (count := len(positions)) or not network.blocks:
        return network, ranges
    blocks = []
    for number, (linear1, linear2, res) in enumerate(network.blocks):
        inputs = count if number else 0
        kernel, bias = map(np.array, _padded(res, inputs, count))
        for unit, position in enumerate(positions, start=-count):
            if number:
                kernel[unit, unit] = 1
            else:  # This is `2 * (x - clamp + 0.5)`, whose margin allows for rounding.
                feature = SIZE_FEATURES[position]
                kernel[feature, unit] = 2 * network.scale[feature]
                bias[unit] = 2 * (network.mean[feature] - CLAMP[position] + 0.5)
        blocks.append(
            Block(_padded(linear1, inputs, 0), _padded(linear2, 0, count), Layer(kernel, bias))
        )
    each_clamped = np.eye(len(CLAMP), dtype=np.int64)[positions] * np.array([CLAMP])
    penalties = -_PENALTY * hidden_by_clamp(alignments, GEMM, kernels, each_clamped)
    dense = Layer(
        np.vstack([network.dense.kernel, penalties], dtype=np.float32), network.dense.bias
    )
    if ranges is not None:
        shifts = np.pad(ranges.res, ((0, 0), (0, count)), constant_values=_OFF)
        ranges = Ranges(ranges.linear1, shifts, ranges.boxes, ranges.block)
    return network._replace(blocks=tuple(blocks), dense=dense), ranges


def without_guard(network: Network) -> Network:
    """Take the units out again, so that fine-tuning starts from the trained weights alone."""
    kernel, bias = network.dense
    while network.blocks and np.isin(kernel[-1], (0, -_PENALTY)).all() and kernel[-1].any():
        blocks = []
        for number, (linear1, linear2, res) in enumerate(network.blocks):
            inputs = slice(-1 if number else None)
            first = Layer(linear1.kernel[inputs], linear1.bias)
            second = Layer(linear2.kernel[:, :-1], linear2.bias[:-1])
            blocks.append(Block(first, second, Layer(res.kernel[inputs, :-1], res.bias[:-1])))
        kernel = kernel[:-1]
        network = network._replace(blocks=tuple(blocks), dense=Layer(kernel, bias))
    return network
