"""The weight layout: Flax's `[in, out]` kernels against the file's flat, row-major `[out, in]`.

The index functions define it for one entry. The tests hold the array functions to them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlp_select.network.weights import Array, Layer


def flat_index(row: int, column: int, inputs: int) -> int:
    """Where `kernel[row, column]` is in the file's `weight`."""
    return column * inputs + row


def kernel_index(flat: int, inputs: int) -> tuple[int, int]:
    """Where `weight[flat]` is in the kernel."""
    return flat % inputs, flat // inputs


def kernel_shape(weights: int, biases: int) -> tuple[int, int]:
    """`(in, out)` from the lengths of `weight` and `bias`; the file stores no shape."""
    return weights // biases, biases


def file_lengths(shape: tuple[int, int]) -> tuple[int, int]:
    """The lengths of `weight` and `bias` for a kernel of this shape."""
    return shape[0] * shape[1], shape[1]


def encode_vector(values: Array) -> list[float]:
    """Nine significant digits, which preserve a float32."""
    return [float(f"{value:.9g}") for value in np.asarray(values, np.float32).ravel().tolist()]


def decode_vector(values: Sequence[float]) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.array(values, np.float64).astype(np.float32)


def encode_layer(layer: Layer) -> dict[str, list[float]]:
    return {"weight": encode_vector(np.asarray(layer.kernel).T), "bias": encode_vector(layer.bias)}


def decode_layer(node: Mapping[str, Any]) -> Layer:
    inputs, outputs = kernel_shape(len(node["weight"]), len(node["bias"]))
    kernel = decode_vector(node["weight"]).reshape(outputs, inputs).T
    return Layer(np.ascontiguousarray(kernel), decode_vector(node["bias"]))
