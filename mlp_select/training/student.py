"""The student: the network that training starts from, and the training of all but its encoder.

A new network is sized to a budget, and one that is fine-tuned comes from an existing selector.

The encoder never changes, so its outputs are computed once. The rest is an `MLPNet` of its own,
whose features are those outputs and a flag for each size range. For the gradient steps these
features are whitened, and every width is padded with idle units to one of a few sizes, so that
different tables share compiled code. Both are undone afterwards.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from mlp_select import limits
from mlp_select.errors import InputError, option
from mlp_select.model.flax_module import MLPNet, constructed_blocks, random_network
from mlp_select.model.network import (
    NUMPY,
    Block,
    Box,
    Layer,
    Network,
    Ranges,
    count_macs,
    layers_of,
    run_layers,
)
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import Kernel, match
from mlp_select.problems.space import GEMM, Space
from mlp_select.training.clamp_guard import without_guard
from mlp_select.training.config import Config
from mlp_select.training.distillation import TrainingSet
from mlp_select.training.encoder import EncoderPlan, build_encoder
from mlp_select.training.loop import Optimisation, train_model
from mlp_select.training.scaler import fit_whitening
from mlp_select.training.size_ranges import box_numbers

DEFAULT_MACS = 30_000
_USUAL_MACS = 12_000
_MANY_PROBLEMS = 3000
# These two are the largest shares of the budget. They were chosen on the simulated tables, between
# 3,000 and 100,000 multiply-adds.
_ENCODER_SHARE = 0.6
_LAST_LAYER_SHARE = 0.4
_LAST_WIDTH = 32  # The usual width before the logits.
_LEAST_KERNELS = 8  # Any budget that has room for their logits keeps this many kernels.
_LANES = 8  # Widths are multiples of this, which fills a CPU's vectors.
_TWO_BLOCK_WIDTHS = range(512, 23, -_LANES)  # Below these, one wider block does better.
_ONE_BLOCK_WIDTHS = (32, 24, 16, 12, 10, 8, 6, 4)
_FIRST_LOGITS = 4  # Mean efficiency times this is the first bias, which picks the best kernel.
_MASKED_LOGIT = -1e6

Widths = Sequence[tuple[int, int]]


class Start(NamedTuple):
    """The weights before training."""

    network: Network
    frozen: int  # This many of the first blocks are an encoder, and are not trained.
    is_new: bool  # The other weights are random.


def budget(config: Config) -> int:
    """Return the most multiply-adds. The default limit does not apply to a user's own blocks."""
    return config.max_macs or (DEFAULT_MACS if config.blocks is None else limits.WEIGHTS // 2)


def budgets_to_try(config: Config, problems: int, plans: Sequence[EncoderPlan]) -> list[int]:
    """Return the multiply-adds to try in turn. Most tables gain nothing from more than a part.

    It takes the whole budget to count tiles and waves exactly, or to learn thousands of problems.
    """
    most = budget(config)
    if config.blocks is not None or problems >= _MANY_PROBLEMS or any(x.exact for x in plans):
        return [most]
    return sorted({min(most, max(_USUAL_MACS, most * _USUAL_MACS // DEFAULT_MACS)), most})


def affordable_kernels(config: Config, space: Space) -> int:
    """Return how many logits the budget has room for."""
    in_last_layer = int(budget(config) * _LAST_LAYER_SHARE / _LAST_WIDTH)
    return max(in_last_layer, min(budget(config) // space.feature_count, _LEAST_KERNELS), 1)


def _widths_of(blocks: Sequence[Block]) -> list[tuple[int, int]]:
    return [(len(block.linear1.bias), len(block.res.bias)) for block in blocks]


def _head_widths() -> Iterator[Widths]:
    """Yield the widths of the trained blocks, from the largest to the smallest."""
    for width in _TWO_BLOCK_WIDTHS:
        yield [(width, width), (width, min(width, max(_LAST_WIDTH, width // 2 // _LANES * _LANES)))]
    for width in _ONE_BLOCK_WIDTHS:
        yield [(width, width)]


def _within_budget(
    encoders: Iterable[tuple[Block, ...]],
    features: int,
    kernels: int,
    config: Config,
    macs: int,
    spare: int,
) -> tuple[tuple[Block, ...], Widths]:
    """Return the first encoder that leaves enough for the trained blocks, and their widths."""
    for encoder in encoders:
        fixed = _widths_of(encoder)
        if len(fixed) + len(config.blocks or ()) > limits.BLOCKS:
            continue
        given = [(hidden, max(out - spare, 1)) for hidden, out in config.blocks or ()]
        options = [*_head_widths(), []] if config.blocks is None else [given]
        wider = ([(x, out + spare) for x, out in (*fixed, *widths)] for widths in options)
        costs = [count_macs(features, widths, kernels) for widths in wider]
        room = min(macs, DEFAULT_MACS) if config.max_macs is None else macs
        last_layer = kernels * _LAST_WIDTH if kernels > _LAST_WIDTH else 0
        if not encoder or count_macs(features, fixed, 0) <= _ENCODER_SHARE * (room - last_layer):
            for widths, cost in zip(options, costs, strict=True):
                if cost <= macs:
                    return encoder, widths
    raise InputError(
        f"the network needs {costs[-1]:,} multiply-adds for {kernels} kernels, but the limit is "
        f"{macs:,}; change {option('max_macs')}, {option('max_kernels')} or {option('blocks')}"
    )


def new_network(
    scaler: tuple[np.ndarray, np.ndarray],
    plans: Iterable[EncoderPlan],
    training_set: TrainingSet,
    config: Config,
    macs: int,
    spare: int,
) -> Start:
    """Return the scaler, the best encoder that `macs` affords, and random blocks after it.

    There is room left for `spare` more outputs in each block.
    """

    def encoders() -> Iterator[tuple[Block, ...]]:
        if config.blocks is None if config.encoder is None else config.encoder:
            yield from (build_encoder(plan, *scaler) for plan in plans)
        yield ()

    (_, efficiency, weights), features = training_set, len(scaler[0])
    encoder, widths = _within_budget(encoders(), features, efficiency.shape[1], config, macs, spare)
    inputs = len(encoder[-1].res.bias) if encoder else features
    head = random_network(inputs, widths, efficiency.shape[1], seed=config.seed)
    mean = weights.astype(np.float32) @ efficiency / weights.sum()
    dense = Layer(head.dense.kernel, (_FIRST_LOGITS * (mean - mean.max())).astype(np.float32))
    return Start(Network(*scaler, encoder + head.blocks, dense), len(encoder), is_new=True)


def inherited_network(init: Selector, kernels: Sequence[Kernel], config: Config) -> Start:
    """Return the network of `init` with a logit for each of `kernels`. A new one is the average."""
    if config.blocks is not None or config.encoder is not None:
        raise InputError(
            f"{option('init')} keeps its network's shape; blocks and encoder cannot be set"
        )
    network = without_guard(jax.device_get(init.network))
    macs = count_macs(len(network.mean), network.widths, len(kernels))
    if config.max_macs is not None and macs > config.max_macs:
        raise InputError(
            f"{option('init')} needs {macs:,} multiply-adds, above {option('max_macs')}"
        )
    frozen, masked = init.provenance.encoder_blocks, np.isin(init.kernels, init.provenance.masked)
    if frozen is None:  # The file is not ours, or its card is of an early format.
        frozen = constructed_blocks(network)
        masked |= network.dense.bias <= _MASKED_LOGIT
    logits = match(kernels, init.solutions)
    new = (logits < 0) | masked[logits]
    kernel, bias = (np.asarray(x)[..., logits] for x in network.dense)
    kernel[:, new] = network.dense.kernel.mean(axis=1, keepdims=True)
    bias[new] = np.median(network.dense.bias[~masked])
    return Start(network._replace(dense=Layer(kernel, bias)), frozen, is_new=False)


def mask_logits(network: Network, kernels: np.ndarray) -> Network:
    """Push the logits in the mask `kernels` far below any other, for every problem."""
    kernel, bias = network.dense
    dense = Layer(np.where(kernels[None], 0, kernel), np.where(kernels, _MASKED_LOGIT, bias))
    return network._replace(dense=dense)


_WIDTH_BUCKET = 16
_KERNEL_BUCKET = 32
_INPUT_BUCKET = 32
_LEAST_INPUTS = 64
_IDLE_LOGIT = -1e4
_ROWS_AT_ONCE = 2048  # The activations of this many problems stay in the CPU's cache.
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


def encode(network: Network, blocks: int, sizes: np.ndarray, space: Space = GEMM) -> np.ndarray:
    """Return the outputs `[problems, width]` of the scaler and the first `blocks` blocks.

    This runs in NumPy. Every fit has an encoder of another shape, and compiling it would take
    longer than this does.
    """
    layers = layers_of(network, NUMPY)[: 1 + blocks]
    parts = np.array_split(sizes, 1 + len(sizes) // _ROWS_AT_ONCE)
    return np.concatenate([run_layers(layers, space.feature_rows(part)) for part in parts])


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
    shares = training_set.weights * ((efficiency > 0).any(axis=1) + 1e-12)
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
