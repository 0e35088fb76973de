"""Tensile's StandardScaler, ResBlock and MLPNet as Flax NNX modules.

Tensile's DenseLayer is `nnx.Linear`.
"""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from mlp_select.errors import InputError
from mlp_select.model.network import Array, Block, Layer, Network, res_block, run_layers
from mlp_select.problems.space import GEMM, Space

_LAST_LAYER_GAIN = 0.1  # The last layer starts small, so that the first logits are about equal.


class Fixed(nnx.Variable):
    """A weight that was fitted or constructed. `nnx.Optimizer(wrt=nnx.Param)` leaves it alone."""


class _NoKeys:
    """Stands in for `nnx.Rngs` where the weights are given, because making keys is slow."""

    def params(self) -> None:
        return None


def _linear(layer: Layer, *, fixed: bool = False) -> nnx.Linear:
    kernel, bias = jax.device_put(layer)
    linear = nnx.Linear(
        *kernel.shape,
        kernel_init=lambda *_: kernel,
        bias_init=lambda *_: bias,
        precision="highest",  # The default precision of GPUs and TPUs changes picks.
        rngs=cast(nnx.Rngs, _NoKeys()),
    )
    if fixed:
        linear.kernel, linear.bias = Fixed(kernel), Fixed(bias)  # type: ignore[assignment]
    return linear


def _weights(linear: nnx.Linear) -> Layer:
    assert linear.bias is not None
    return Layer(linear.kernel[...], linear.bias[...])


def constructed_blocks(network: Network) -> int:
    """Return how many of the first blocks are a constructed encoder.

    Their `linear1` holds only zeros and powers of two, which training never gives. Weights that are
    being traced cannot be inspected, and count as trained.
    """
    for count, block in enumerate(network.blocks):
        kernel = block.linear1.kernel
        if isinstance(kernel, jax.core.Tracer):
            return count
        if not np.isin(np.abs(np.frexp(np.asarray(kernel))[0]), (0, 0.5)).all():
            return count
    return len(network.blocks)


class StandardScaler(nnx.Module):
    """Computes `(x - mean) / scale`. Both are `Fixed`."""

    def __init__(self, mean: Array, scale: Array) -> None:
        self.mean = Fixed(jax.device_put(mean))
        self.scale = Fixed(jax.device_put(scale))

    def __call__(self, x: jax.Array) -> jax.Array:
        mean, scale = (jnp.broadcast_to(vector[...], x.shape) for vector in (self.mean, self.scale))
        return (x - mean) / scale


class ResBlock(nnx.Module):
    """Computes `relu(linear2(relu(linear1(x))) + res(x))`."""

    def __init__(self, block: Block, *, fixed: bool = False) -> None:
        self.linear1 = _linear(block.linear1, fixed=fixed)
        self.linear2 = _linear(block.linear2, fixed=fixed)
        self.res = _linear(block.res, fixed=fixed)

    def weights(self) -> Block:
        """Return the current weights as plain arrays."""
        return Block(_weights(self.linear1), _weights(self.linear2), _weights(self.res))

    def __call__(self, x: jax.Array) -> jax.Array:
        return res_block(x, self.linear1, self.linear2, self.res, nnx.relu)


class MLPNet(nnx.Module):
    """Tensile's network as a Flax module, which maps problems to a logit for each kernel.

    `fit` trains this module, and so can any optax loop. `weights()` then gives the result, for a
    new `Selector` or for `Selector.replace`. The scaler and the constructed encoder of a fitted
    selector are not `nnx.Param`, so `nnx.Optimizer(wrt=nnx.Param)` leaves them alone.

    Args:
        network: The weights, such as `selector.network`. `MLPNet.create` draws new ones.
        space: The space of the problems, such as `selector.space`. With None, the module takes
            features that are already computed.
        encoder_blocks: How many of the first blocks stay fixed. By default they are the
            constructed ones.

    >>> sizes = jnp.array([[64, 64, 1, 64], [4096, 512, 1, 1024]])
    >>> model = MLPNet.create(blocks=[(16, 8)], kernels=3)
    >>> model(sizes).shape, type(model.res_blocks[0].linear1).__name__
    ((2, 3), 'Linear')
    """

    def __init__(
        self, network: Network, space: Space | None = GEMM, *, encoder_blocks: int | None = None
    ) -> None:
        fixed = constructed_blocks(network) if encoder_blocks is None else encoder_blocks
        self.space = nnx.static(space)
        self.scaler = StandardScaler(network.mean, network.scale)
        self.res_blocks = nnx.List(
            [ResBlock(block, fixed=i < fixed) for i, block in enumerate(network.blocks)]
        )
        self.dense = _linear(network.dense)

    @classmethod
    def create(
        cls,
        *,
        blocks: Sequence[tuple[int, int]],
        kernels: int,
        seed: int = 0,
        scaler: tuple[np.ndarray, np.ndarray] | None = None,
        space: Space = GEMM,
    ) -> "MLPNet":
        """Return a network with random weights.

        Args:
            blocks: The hidden and the output width of each block.
            kernels: The number of logits.
            seed: The seed of the weights.
            scaler: The features' mean and scale, as `fit_scaler` gives them. Without one, the
                features are not scaled.
            space: The space of the problems.
        """
        network = random_network(space.feature_count, blocks, kernels, seed=seed)
        return cls(network._replace(mean=scaler[0], scale=scaler[1]) if scaler else network, space)

    def weights(self) -> Network:
        """Return the current weights as plain arrays."""
        blocks = tuple(block.weights() for block in self.res_blocks)
        return Network(self.scaler.mean[...], self.scaler.scale[...], blocks, _weights(self.dense))

    def from_features(self, x: jax.Array) -> jax.Array:
        """Return the logits for features that are already computed."""
        return run_layers([self.scaler, *self.res_blocks, self.dense], x)

    def __call__(self, sizes: ArrayLike) -> jax.Array:
        """Return the logits `[..., kernels]` for encoded problems `[..., dimensions]`.

        Raises:
            InputError: The problems or the network do not belong to the module's space.
        """
        if self.space is None:
            return self.from_features(jnp.asarray(sizes))
        if self.scaler.mean.shape != (self.space.feature_count,):
            raise InputError(
                f"the network is not one for problems {self.space}; "
                "use MLPNet(selector.network, selector.space)"
            )
        return self.from_features(self.space.feature_rows(sizes, jnp))


def random_network(
    inputs: int, widths: Sequence[tuple[int, int]], outputs: int, *, seed: int
) -> Network:
    """Return LeCun-normal weights. They are drawn on the host, so every device starts alike."""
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
