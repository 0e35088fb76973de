"""A Flax NNX mirror of Tensile's StandardScaler, DenseLayer, ResBlock and MLPNet."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from mlp_select.network.features import FEATURES, features
from mlp_select.network.weights import (
    Array,
    Block,
    Layer,
    Network,
    apply_block,
    apply_layer,
    standardise,
)


def _along_last_axis(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Flax has the units last, and `network.py` first. XLA cancels the moves between layers."""
    return jnp.moveaxis(function(jnp.moveaxis(x, -1, 0)), 0, -1)


class StandardScaler(nnx.Module):
    """`(x - mean) / scale`. Neither is an `nnx.Param`, so optimisers leave them alone."""

    def __init__(self, mean: Array, scale: Array) -> None:
        self.mean = nnx.Variable(jnp.asarray(mean))
        self.scale = nnx.Variable(jnp.asarray(scale))

    def __call__(self, x: jax.Array) -> jax.Array:
        return _along_last_axis(partial(standardise, self.mean[...], self.scale[...]), x)


class DenseLayer(nnx.Module):
    """`x @ kernel + bias`."""

    def __init__(self, layer: Layer) -> None:
        self.kernel = nnx.Param(jnp.asarray(layer.kernel))
        self.bias = nnx.Param(jnp.asarray(layer.bias))

    def weights(self) -> Layer:
        return Layer(self.kernel[...], self.bias[...])

    def __call__(self, x: jax.Array) -> jax.Array:
        return _along_last_axis(partial(apply_layer, self.weights()), x)


class ResBlock(nnx.Module):
    """`relu(linear2(relu(linear1(x))) + res(x))`."""

    def __init__(self, block: Block) -> None:
        self.linear1 = DenseLayer(block.linear1)
        self.linear2 = DenseLayer(block.linear2)
        self.res = DenseLayer(block.res)

    def weights(self) -> Block:
        return Block(self.linear1.weights(), self.linear2.weights(), self.res.weights())

    def __call__(self, x: jax.Array) -> jax.Array:
        return _along_last_axis(partial(apply_block, self.weights()), x)


class MLPNet(nnx.Module):
    """Tensile's network as a module: sizes `[..., (M, N, batch, K)]` to logits `[..., kernels]`.

    `MLPNet(selector.network)` wraps trained weights, `MLPNet.create` draws new ones, and
    `weights()` gives them back for `selector.replace(network=...)`.

    >>> MLPNet.create(blocks=[(16, 8)], kernels=3)(jnp.array([[64, 64, 1, 64]])).shape
    (1, 3)
    """

    def __init__(self, network: Network) -> None:
        self.scaler = StandardScaler(network.mean, network.scale)
        self.res_blocks = nnx.List([ResBlock(block) for block in network.blocks])
        self.dense = DenseLayer(network.dense)

    @classmethod
    def create(cls, *, blocks: Sequence[tuple[int, int]], kernels: int, seed: int = 0) -> "MLPNet":
        """A random network with an identity scaler. A block is (hidden width, output width)."""
        return cls(random_network(FEATURES, blocks, kernels, seed=seed))

    def weights(self) -> Network:
        blocks = tuple(block.weights() for block in self.res_blocks)
        return Network(self.scaler.mean[...], self.scaler.scale[...], blocks, self.dense.weights())

    def from_features(self, x: jax.Array) -> jax.Array:
        """The logits for features that are already computed."""
        x = self.scaler(x)
        for block in self.res_blocks:
            x = block(x)
        return self.dense(x)

    def __call__(self, sizes: ArrayLike) -> jax.Array:
        return self.from_features(features(sizes))


def random_network(
    inputs: int, widths: Sequence[tuple[int, int]], outputs: int, *, seed: int
) -> Network:
    """LeCun-normal weights, drawn on the host so that every device starts alike."""
    rng = np.random.default_rng(seed)

    def layer(fan_in: int, fan_out: int, gain: float = 1.0) -> Layer:
        kernel = rng.normal(0.0, gain / fan_in**0.5, (fan_in, fan_out))
        return Layer(kernel.astype(np.float32), np.zeros(fan_out, np.float32))

    blocks, width = [], inputs
    for hidden, out in widths:
        blocks.append(Block(layer(width, hidden), layer(hidden, out), layer(width, out)))
        width = out
    mean, scale = np.zeros(inputs, np.float32), np.ones(inputs, np.float32)
    return Network(mean, scale, tuple(blocks), layer(width, outputs, gain=0.1))
