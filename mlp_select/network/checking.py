"""Checking that weights form a network, before they are stored or exported and once they are read.

The faults of Tensile's own files have other key paths, and are found by `tensile/validation.py`.
"""

from collections.abc import Iterator

import numpy as np

from mlp_select import limits
from mlp_select.errors import raise_faults
from mlp_select.network.weights import Array, Block, Layer, Network


def named_arrays(network: Network) -> dict[str, Array]:
    """Return every array of a network by its path, such as `blocks.0.linear1.kernel`."""
    layers = {
        f"blocks.{number}.{name}": layer
        for number, block in enumerate(network.blocks)
        for name, layer in block._asdict().items()
    }
    arrays = {"mean": network.mean, "scale": network.scale}
    for path, layer in {**layers, "dense": network.dense}.items():
        arrays |= {f"{path}.kernel": layer.kernel, f"{path}.bias": layer.bias}
    return arrays


def from_named_arrays(arrays: dict[str, np.ndarray]) -> Network:
    """Return the network that `named_arrays` took apart. A missing array raises `KeyError`."""

    def layer(path: str) -> Layer:
        return Layer(arrays[f"{path}.kernel"], arrays[f"{path}.bias"])

    count = len({path.split(".")[1] for path in arrays if path.startswith("blocks.")})
    blocks = (Block(*(layer(f"blocks.{i}.{x}") for x in Block._fields)) for i in range(count))
    return Network(arrays["mean"], arrays["scale"], tuple(blocks), layer("dense"))


def _expected_shapes(network: Network, inputs: int, outputs: int) -> Iterator[tuple[int, ...]]:
    """Yield the shape that each array must have, in the order of `named_arrays`."""
    yield from ((inputs,), (inputs,))
    for block in network.blocks:
        hidden, out = block.linear1.bias.size, block.res.bias.size
        yield from ((inputs, hidden), (hidden,), (hidden, out), (out,), (inputs, out), (out,))
        inputs = out
    yield from ((inputs, outputs), (outputs,))


def checked_network(network: Network, inputs: int, outputs: int) -> Network:
    """Return a network as float32 NumPy arrays, or raise an `InputError` that lists its faults."""
    limits.check(len(network.blocks), limits.BLOCKS, "blocks")
    limits.check(network.macs, limits.WEIGHTS, "weights")
    with np.errstate(over="ignore"):
        arrays = {path: np.asarray(x, np.float32) for path, x in named_arrays(network).items()}
    faults = []
    shapes = _expected_shapes(network, inputs, outputs)
    for (path, array), shape in zip(arrays.items(), shapes, strict=True):
        if array.shape != shape or not array.size:
            faults.append(f"{path} must have the shape {list(shape)}, found {list(array.shape)}")
        if not np.isfinite(array).all():
            faults.append(f"{path} must hold finite float32 numbers")
    if not arrays["scale"].all():
        faults.append("scale must not hold 0")
    raise_faults(faults)
    return from_named_arrays(arrays)
