"""Training the blocks after the encoder, with the size range as an extra input.

For the gradient steps their inputs are whitened, and every width is padded with idle units to one
of a few sizes, so that different tables share compiled code. Both are undone afterwards.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from mlp_select.network.flax_module import Head, MLPNet
from mlp_select.network.ranges import Box, Ranges
from mlp_select.network.weights import Block, Layer
from mlp_select.training.config import Config
from mlp_select.training.distillation import TrainingSet
from mlp_select.training.encoding import encode
from mlp_select.training.loop import train_head
from mlp_select.training.losses import Loss
from mlp_select.training.scaler import fit_whitening
from mlp_select.training.size_ranges import box_numbers

_WIDTH_BUCKET, _KERNEL_BUCKET = 16, 32
_INPUT_BUCKET, _LEAST_INPUTS = 32, 64
_IDLE_LOGIT = -1e4
_PLAIN_SHARE = 0.3  # of the draws from a box hide it, so that the plain network serves it too

Weights = tuple[tuple[Block, ...], Layer]  # of a head


class Student(NamedTuple):
    ranges: Ranges | None
    curve: tuple[float, ...]  # the efficiency that was lost on the batches along the way


def _with_first_layers(weights: Weights, change: Callable[[Layer], Layer]) -> Weights:
    """With `change` applied to the layers that read the head's inputs."""
    blocks, dense = weights
    if not blocks:
        return (), change(dense)
    linear1, linear2, res = blocks[0]
    return (Block(change(linear1), linear2, change(res)), *blocks[1:]), dense


def _resized(
    weights: Weights, inputs: int, widths: Sequence[tuple[int, int]], kernels: int
) -> Weights:
    """Cut, or padded with units that stay at 0 and with logits that never win."""

    def resized(layer: Layer, fan_in: int, fan_out: int, idle: float = 0) -> Layer:
        kernel, bias = np.zeros((fan_in, fan_out), np.float32), np.full(fan_out, idle, np.float32)
        rows, columns = np.minimum(kernel.shape, layer.kernel.shape)
        kernel[:rows, :columns], bias[:columns] = (
            layer.kernel[:rows, :columns],
            layer.bias[:columns],
        )
        return Layer(kernel, bias)

    blocks = []
    for block, (hidden, out) in zip(weights[0], widths, strict=True):
        shapes = ((inputs, hidden), (hidden, out), (inputs, out))
        blocks.append(Block(*(resized(x, *shape) for x, shape in zip(block, shapes, strict=True))))
        inputs = out
    return tuple(blocks), resized(weights[1], inputs, kernels, _IDLE_LOGIT)


def _bucket(count: int, size: int) -> int:
    return count + -count % size


def train_student(
    model: MLPNet,
    training_set: TrainingSet,
    config: Config,
    *,
    frozen: int,
    boxes: Sequence[Box],
    is_new: bool,
    most_steps: int,
    loss: Loss | None,
    progress: Callable[[float], None],
    rng: np.random.Generator,
) -> Student:
    """Train `model` in place, but for its scaler and its first `frozen` blocks."""
    network = jax.device_get(model.weights())
    encoded = encode(network, frozen, training_set.sizes)
    whitening, width = fit_whitening(encoded), encoded.shape[1]
    weights, widths = (network.blocks[frozen:], network.dense), network.widths[frozen:]
    if is_new:  # random weights suit whitened inputs as they are
        varies = whitening.varies[:, None]
        weights = _with_first_layers(weights, lambda x: Layer(x.kernel * varies, x.bias))
    else:
        weights = _with_first_layers(weights, whitening.unfold)

    kernels = len(network.dense.bias)
    all_inputs = max(_bucket(width + len(boxes), _INPUT_BUCKET), _LEAST_INPUTS)
    all_widths = [(_bucket(x, _WIDTH_BUCKET), _bucket(y, _WIDTH_BUCKET)) for x, y in widths]
    all_kernels = kernels if loss else _bucket(kernels, _KERNEL_BUCKET)  # a user's sees no padding
    inputs = np.pad(whitening.apply(encoded), ((0, 0), (0, all_inputs - width)))
    efficiency = np.pad(training_set.efficiency, ((0, 0), (0, all_kernels - kernels)))
    numbers, shares = box_numbers(boxes, training_set.sizes), training_set.weights

    def draw(count: int) -> tuple[np.ndarray, np.ndarray]:
        rows = rng.permutation(
            np.repeat(np.arange(len(inputs)), rng.multinomial(count, shares / shares.sum()))
        )
        x, box = inputs.take(rows, axis=0), numbers[rows]
        shown = np.flatnonzero((box >= 0) & (rng.random(count) >= _PLAIN_SHARE))
        x[shown, width + box[shown]] = 1
        return x, efficiency.take(rows, axis=0)

    head = Head(*_resized(weights, all_inputs, all_widths, all_kernels))
    curve = train_head(head, draw, config, most_steps=most_steps, loss=loss, progress=progress)

    weights, ranges = (
        _resized(jax.device_get(head.weights()), width + len(boxes), widths, kernels),
        None,
    )
    if boxes:
        linear1, _, res = weights[0][0]
        ranges = Ranges(linear1.kernel[width:], res.kernel[width:], tuple(boxes), frozen)
    weights = _with_first_layers(_resized(weights, width, widths, kernels), whitening.fold)
    model.set_head(*weights)
    return Student(ranges, curve)
