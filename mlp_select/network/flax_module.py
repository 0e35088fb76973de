"""Tensile's StandardScaler, ResBlock and MLPNet in Flax NNX. A DenseLayer is `nnx.Linear`."""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from mlp_select.network.weights import Array, Block, Layer, Network
from mlp_select.space.features import FEATURES, features

_LAST_LAYER_GAIN = 0.1  # so that the first logits are about equal


class _NoKeys:
    """In place of `nnx.Rngs` where the weights are given. To make its keys is slow."""

    def params(self) -> None:
        return None


def _linear(layer: Layer) -> nnx.Linear:
    # The default precision of GPUs and TPUs is low enough to change picks.
    return nnx.Linear(
        *layer.kernel.shape,
        kernel_init=lambda *_: jax.device_put(layer.kernel),
        bias_init=lambda *_: jax.device_put(layer.bias),
        precision="highest",
        rngs=cast(nnx.Rngs, _NoKeys()),
    )


def _weights(linear: nnx.Linear) -> Layer:
    assert linear.bias is not None
    return Layer(linear.kernel[...], linear.bias[...])


class StandardScaler(nnx.Module):
    """`(x - mean) / scale`. Neither is an `nnx.Param`, so optimisers leave them alone."""

    def __init__(self, mean: Array, scale: Array) -> None:
        self.mean = nnx.Variable(jnp.asarray(mean))
        self.scale = nnx.Variable(jnp.asarray(scale))

    def __call__(self, x: jax.Array) -> jax.Array:
        mean, scale = (jnp.broadcast_to(value[...], x.shape) for value in (self.mean, self.scale))
        return (x - mean) / scale


class ResBlock(nnx.Module):
    """`relu(linear2(relu(linear1(x))) + res(x))`."""

    def __init__(self, block: Block) -> None:
        self.linear1 = _linear(block.linear1)
        self.linear2 = _linear(block.linear2)
        self.res = _linear(block.res)

    def weights(self) -> Block:
        return Block(_weights(self.linear1), _weights(self.linear2), _weights(self.res))

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.linear2(nnx.relu(self.linear1(x))) + self.res(x))


class Head(nnx.Module):
    """The end of an `MLPNet`: the blocks that `fit` trains, and the final layer."""

    def __init__(self, blocks: Sequence[Block], dense: Layer) -> None:
        self.res_blocks = nnx.List([ResBlock(block) for block in blocks])
        self.dense = _linear(dense)

    def weights(self) -> tuple[tuple[Block, ...], Layer]:
        return tuple(block.weights() for block in self.res_blocks), _weights(self.dense)

    def __call__(self, x: jax.Array) -> jax.Array:
        for block in self.res_blocks:
            x = block(x)
        return self.dense(x)


class MLPNet(nnx.Module):
    """Tensile's network as a module: sizes `[..., (M, N, batch, K)]` to logits `[..., kernels]`.

    `MLPNet(selector.network)` wraps trained weights, and `MLPNet.create` draws new ones. Any optax
    loop can train it. `weights()` gives the result, for a `Selector` or for its `replace`.

    >>> sizes = jnp.array([[64, 64, 1, 64], [4096, 512, 1, 1024]])
    >>> model = MLPNet.create(blocks=[(16, 8)], kernels=3)
    >>> model(sizes).shape, type(model.res_blocks[0].linear1).__name__
    ((2, 3), 'Linear')
    """

    def __init__(self, network: Network) -> None:
        self.scaler = StandardScaler(network.mean, network.scale)
        self.res_blocks = nnx.List([ResBlock(block) for block in network.blocks])
        self.dense = _linear(network.dense)

    @classmethod
    def create(
        cls,
        *,
        blocks: Sequence[tuple[int, int]],
        kernels: int,
        seed: int = 0,
        scaler: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> "MLPNet":
        """A random network. A block is (hidden width, output width).

        `scaler` is the features' mean and scale, as `fit_scaler` gives them. Without one, the
        features are not scaled.
        """
        network = random_network(FEATURES, blocks, kernels, seed=seed)
        return cls(network._replace(mean=scaler[0], scale=scaler[1]) if scaler else network)

    def weights(self) -> Network:
        blocks = tuple(block.weights() for block in self.res_blocks)
        return Network(self.scaler.mean[...], self.scaler.scale[...], blocks, _weights(self.dense))

    def set_head(self, blocks: Sequence[Block], dense: Layer) -> None:
        """Put in other weights for the last blocks and the final layer."""
        for position, block in enumerate(blocks, len(self.res_blocks) - len(blocks)):
            self.res_blocks[position] = ResBlock(block)
        self.dense = _linear(dense)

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
    return Network(mean, scale, tuple(blocks), layer(width, outputs, gain=_LAST_LAYER_GAIN))
