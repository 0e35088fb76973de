"""Run a network's first blocks in NumPy, once, for all the problems that training draws from.

Every fit has an encoder of another shape, and compiling it would take longer than this does.
"""

import numpy as np

from mlp_select.network.forward import activations, apply_layer
from mlp_select.network.weights import Network
from mlp_select.space.space import GEMM, Space

_ROWS_AT_ONCE = 2048  # The activations of this many problems stay in the CPU's cache.


def encode(network: Network, blocks: int, sizes: np.ndarray, space: Space = GEMM) -> np.ndarray:
    """Return the outputs `[problems, width]` of the scaler and the first `blocks` blocks."""
    encoder = network._replace(blocks=network.blocks[:blocks])
    parts = np.array_split(sizes, 1 + len(sizes) // _ROWS_AT_ONCE)
    return np.concatenate([activations(encoder, space, list(part.T)) for part in parts])


def logits_of(network: Network, sizes: np.ndarray, space: Space = GEMM) -> np.ndarray:
    """Return the logits `[problems, kernels]` of the whole network."""
    return apply_layer(network.dense, encode(network, len(network.blocks), sizes, space))
