"""The network that training starts from: sized to a budget, or taken from an existing selector."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from mlp_select import limits
from mlp_select.errors import InputError, option
from mlp_select.model.flax_module import constructed_blocks, random_network
from mlp_select.model.network import Block, Layer, Network, count_macs
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import Kernel, match
from mlp_select.problems.space import Space, feature_count
from mlp_select.training.config import Config
from mlp_select.training.distillation import TrainingSet
from mlp_select.training.encoder import EncoderPlan, build_encoder

DEFAULT_MACS = 30_000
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


def affordable_kernels(config: Config, space: Space) -> int:
    """Return how many logits the budget has room for."""
    in_last_layer = int(budget(config) * _LAST_LAYER_SHARE / _LAST_WIDTH)
    return max(in_last_layer, min(budget(config) // feature_count(space), _LEAST_KERNELS), 1)


def _widths_of(blocks: Sequence[Block]) -> list[tuple[int, int]]:
    return [(len(block.linear1.bias), len(block.res.bias)) for block in blocks]


def _head_widths() -> Iterator[Widths]:
    """Yield the widths of the trained blocks, from the largest to the smallest."""
    for width in _TWO_BLOCK_WIDTHS:
        yield [(width, width), (width, min(width, max(_LAST_WIDTH, width // 2 // _LANES * _LANES)))]
    for width in _ONE_BLOCK_WIDTHS:
        yield [(width, width)]


def _within_budget(
    encoders: Iterable[tuple[Block, ...]], features: int, kernels: int, config: Config
) -> tuple[tuple[Block, ...], Widths]:
    """Return the first encoder that leaves enough for the trained blocks, and their widths."""
    macs = budget(config)
    for encoder in encoders:
        fixed = _widths_of(encoder)
        if len(fixed) + len(config.blocks or ()) > limits.BLOCKS:
            continue
        options = [*_head_widths(), []] if config.blocks is None else [config.blocks]
        costs = [count_macs(features, [*fixed, *widths], kernels) for widths in options]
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
) -> Start:
    """Return the scaler, the best encoder that the budget affords, and random blocks after it."""

    def encoders() -> Iterator[tuple[Block, ...]]:
        if config.blocks is None if config.encoder is None else config.encoder:
            yield from (build_encoder(plan, *scaler) for plan in plans)
        yield ()

    (_, efficiency, weights), features = training_set, len(scaler[0])
    encoder, widths = _within_budget(encoders(), features, efficiency.shape[1], config)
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
    network = jax.device_get(init.network)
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
