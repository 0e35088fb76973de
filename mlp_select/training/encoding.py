"""Running a network's first blocks on the host, once, for the sizes that training draws from.

Every fit has an encoder of another shape, and to compile it would take longer than this.
"""

import numpy as np

from mlp_select.network.weights import Network
from mlp_select.space.features import features_in_numpy

_ROWS_AT_ONCE = 2048


def encode(network: Network, blocks: int, sizes: np.ndarray) -> np.ndarray:
    """The outputs of the scaler and of the first `blocks` blocks, `[sizes, width]`."""
    parts = []
    for part in np.array_split(sizes, 1 + len(sizes) // _ROWS_AT_ONCE):
        x = (features_in_numpy(part) - network.mean) / network.scale
        for linear1, linear2, res in network.blocks[:blocks]:
            hidden = np.maximum(x @ linear1.kernel + linear1.bias, 0)
            x = np.maximum(hidden @ linear2.kernel + linear2.bias + (x @ res.kernel + res.bias), 0)
        parts.append(x)
    return np.concatenate(parts)


def logits_of(network: Network, sizes: np.ndarray) -> np.ndarray:
    x = encode(network, len(network.blocks), sizes)
    return np.asarray(x @ network.dense.kernel + network.dense.bias)
