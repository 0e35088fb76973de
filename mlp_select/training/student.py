"""Train the student, which is the part of the network after the encoder.

The encoder never changes, so its outputs are computed once. The rest is an `MLPNet` of its own,
whose features are those outputs and a flag for each size range. For the gradient steps these
features are whitened, and every width is padded with idle units to one of a few sizes, so that
different tables share compiled code. Both are undone afterwards.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from mlp_select.model.flax_module import MLPNet
from mlp_select.model.network import Block, Box, Layer, Network, Ranges
from mlp_select.problems.space import Space
from mlp_select.training.architecture import Start
from mlp_select.training.distillation import TrainingSet
from mlp_select.training.loop import Optimisation, train_model
from mlp_select.training.scaler import fit_whitening
from mlp_select.training.size_ranges import box_numbers, encode

_WIDTH_BUCKET, _KERNEL_BUCKET = 16, 32
_INPUT_BUCKET, _LEAST_INPUTS = 32, 64
_IDLE_LOGIT = -1e4
_RANGE_DROPOUT = 0.3  # Share of samples whose size range is hidden, so the plain network is good.


class Student(NamedTuple):
    """The result of training."""

    network: Network
    ranges: Ranges | None
    curve: tuple[float, ...]  # The efficiency that the picks lost on the batches of each round.


def _with_first_layers(head: Network, change: Callable[[Layer], Layer]) -> Network:
    """Apply `change` to the layers that read the inputs."""
    if not head.blocks:
        return head._replace(dense=change(head.dense))
    linear1, linear2, res = head.blocks[0]
    return head._replace(blocks=(Block(change(linear1), linear2, change(res)), *head.blocks[1:]))


def _resized(
    head: Network, inputs: int, widths: Sequence[tuple[int, int]], kernels: int
) -> Network:
    """Cut the layers, or pad them with units that stay at 0 and with logits that never win."""

    def resized(layer: Layer, fan_in: int, fan_out: int, idle: float = 0) -> Layer:
        kernel, bias = np.zeros((fan_in, fan_out), np.float32), np.full(fan_out, idle, np.float32)
        rows, columns = np.minimum(kernel.shape, layer.kernel.shape)
        kernel[:rows, :columns] = layer.kernel[:rows, :columns]
        bias[:columns] = layer.bias[:columns]
        return Layer(kernel, bias)

    no_scaling, blocks = (np.zeros(inputs, np.float32), np.ones(inputs, np.float32)), []
    for block, (hidden, out) in zip(head.blocks, widths, strict=True):
        shapes = ((inputs, hidden), (hidden, out), (inputs, out))
        blocks.append(Block(*(resized(x, *shape) for x, shape in zip(block, shapes, strict=True))))
        inputs = out
    return Network(*no_scaling, tuple(blocks), resized(head.dense, inputs, kernels, _IDLE_LOGIT))


def _bucket(count: int, size: int) -> int:
    return count + -count % size


def train_student(
    start: Start,
    training_set: TrainingSet,
    space: Space,
    boxes: Sequence[Box],
    optimisation: Optimisation,
    rng: np.random.Generator,
) -> Student:
    """Train the blocks of `start` that are not its encoder, and the biases for each of `boxes`."""
    network, frozen, is_new = start
    encoded = encode(network, frozen, training_set.sizes, space)
    whitening, width = fit_whitening(encoded), encoded.shape[1]
    head = network._replace(blocks=network.blocks[frozen:])
    if is_new:  # Random weights suit whitened inputs as they are.
        varies = whitening.varies[:, None]
        head = _with_first_layers(head, lambda x: Layer(x.kernel * varies, x.bias))
    else:
        head = _with_first_layers(head, whitening.unfold)

    widths, kernels = head.widths, len(head.dense.bias)
    all_inputs = max(_bucket(width + len(boxes), _INPUT_BUCKET), _LEAST_INPUTS)
    all_widths = [(_bucket(x, _WIDTH_BUCKET), _bucket(y, _WIDTH_BUCKET)) for x, y in widths]
    # A user's own loss must not see idle logits.
    all_kernels = kernels if optimisation.loss else _bucket(kernels, _KERNEL_BUCKET)
    inputs = np.pad(whitening.apply(encoded), ((0, 0), (0, all_inputs - width)))
    efficiency = np.pad(training_set.efficiency, ((0, 0), (0, all_kernels - kernels)))
    numbers = box_numbers(boxes, training_set.sizes)
    # A problem that no kernel runs teaches nothing, and its loss would count the idle logits.
    shares = training_set.weights * (efficiency.any(axis=1) + 1e-12)
    shares /= shares.sum()

    def draw(count: int) -> tuple[np.ndarray, np.ndarray]:
        rows = rng.permutation(np.repeat(np.arange(len(inputs)), rng.multinomial(count, shares)))
        x, box = inputs.take(rows, axis=0), numbers[rows]
        shown = np.flatnonzero((box >= 0) & (rng.random(count) >= _RANGE_DROPOUT))
        x[shown, width + box[shown]] = 1
        return x, efficiency.take(rows, axis=0)

    model = MLPNet(_resized(head, all_inputs, all_widths, all_kernels), None, encoder_blocks=0)
    curve = train_model(model, draw, optimisation)
    head = _resized(jax.device_get(model.weights()), width + len(boxes), widths, kernels)

    ranges = None
    if boxes:
        linear1, _, res = head.blocks[0]
        ranges = Ranges(linear1.kernel[width:], res.kernel[width:], tuple(boxes), frozen)
    head = _with_first_layers(_resized(head, width, widths, kernels), whitening.fold)
    network = network._replace(blocks=network.blocks[:frozen] + head.blocks, dense=head.dense)
    return Student(network, ranges, curve)
