"""Convert weights between Flax's `[in, out]` matrices and the file's flat, row-major `[out, in]`.

The index functions define the layout for one entry, and the tests compare the others with them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlp_select.network.weights import Array, Layer


def flat_index(row: int, column: int, inputs: int) -> int:
    """Return where `kernel[row, column]` is in the file's `weight`."""
    return column * inputs + row


def kernel_index(flat: int, inputs: int) -> tuple[int, int]:
    """Return where `weight[flat]` is in the weight matrix."""
    return flat % inputs, flat // inputs


def kernel_shape(weights: int, biases: int) -> tuple[int, int]:
    """Return `(in, out)` from the lengths of `weight` and `bias`. The file stores no shape."""
    return weights // biases, biases


def file_lengths(shape: tuple[int, int]) -> tuple[int, int]:
    """Return the lengths of `weight` and `bias` for a matrix of this shape."""
    return shape[0] * shape[1], shape[1]


def encode_vector(values: Array) -> list[float]:
    """Return the values with nine significant digits, which preserve a float32."""
    return [float(f"{value:.9g}") for value in np.asarray(values, np.float32).ravel().tolist()]


def decode_vector(values: Sequence[float]) -> np.ndarray:
    """Return the values as float32. One that is too large becomes infinite."""
    with np.errstate(over="ignore"):
        return np.array(values, np.float64).astype(np.float32)


def encode_layer(layer: Layer) -> dict[str, list[float]]:
    """Return a layer as the file stores it."""
    return {"weight": encode_vector(np.asarray(layer.kernel).T), "bias": encode_vector(layer.bias)}


def decode_layer(node: Mapping[str, Any]) -> Layer:
    """Return the layer that the file stores."""
    inputs, outputs = kernel_shape(len(node["weight"]), len(node["bias"]))
    kernel = decode_vector(node["weight"]).reshape(outputs, inputs).T
    return Layer(np.ascontiguousarray(kernel), decode_vector(node["bias"]))
