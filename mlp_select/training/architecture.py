"""The network that training starts from: fitted to a budget, or taken from an existing selector."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from mlp_select import limits
from mlp_select.errors import InputError, option
from mlp_select.gemm.kernels import Kernel, match
from mlp_select.inference.selector import Selector
from mlp_select.network.flax_module import random_network
from mlp_select.network.weights import Block, Layer, Network, count_macs
from mlp_select.space.features import FEATURES
from mlp_select.training.config import Config
from mlp_select.training.distillation import TrainingSet
from mlp_select.training.encoder import EncoderPlan, build_encoder, constructed_blocks

DEFAULT_MACS = 30_000
# Of the budget, at most. Chosen on the simulated tables, between 3,000 and 100,000 multiply-adds.
_ENCODER_SHARE = 0.6
_LAST_LAYER_SHARE = 0.4
_LAST_WIDTH = 32  # the usual width before the logits
_LEAST_KERNELS = 8  # are affordable in any budget that has room for their logits
_LANES = 8  # widths are multiples of this, which fills a CPU's vectors
_TWO_BLOCK_WIDTHS = range(512, 23, -_LANES)  # below these, one wider block does better
_ONE_BLOCK_WIDTHS = (32, 24, 16, 12, 10, 8, 6, 4)
_FIRST_LOGITS = 4  # times mean efficiency, so that a new network picks the best single kernel
_MASKED_LOGIT = -1e6

Widths = Sequence[tuple[int, int]]


class Start(NamedTuple):
    network: Network
    frozen: int  # this many first blocks are an encoder, and are not trained


def budget(config: Config) -> int:
    """Blocks that the user gave are limited only by a budget that the user gave."""
    return config.max_macs or (DEFAULT_MACS if config.blocks is None else limits.WEIGHTS // 2)


def affordable_kernels(config: Config) -> int:
    in_last_layer = int(budget(config) * _LAST_LAYER_SHARE / _LAST_WIDTH)
    return max(in_last_layer, min(budget(config) // FEATURES, _LEAST_KERNELS))


def _widths_of(blocks: Sequence[Block]) -> list[tuple[int, int]]:
    return [(len(block.linear1.bias), len(block.res.bias)) for block in blocks]


def _head_widths() -> Iterator[Widths]:
    """From the largest to none at all. The second of two blocks narrows by about a third."""
    for width in _TWO_BLOCK_WIDTHS:
        yield [(width, width), (width, min(width, max(_LAST_WIDTH, width // 2 // _LANES * _LANES)))]
    for width in _ONE_BLOCK_WIDTHS:
        yield [(width, width)]


def _within_budget(
    encoders: Iterable[tuple[Block, ...]], kernels: int, config: Config
) -> tuple[tuple[Block, ...], Widths]:
    """The first encoder that leaves enough for the head, and the widths of that head."""
    macs = budget(config)
    for encoder in encoders:
        fixed = _widths_of(encoder)
        options = [*_head_widths(), []] if config.blocks is None else [config.blocks]
        costs = [count_macs(FEATURES, [*fixed, *widths], kernels) for widths in options]
        room = min(macs, DEFAULT_MACS) if config.max_macs is None else macs
        last_layer = kernels * _LAST_WIDTH if kernels > _LAST_WIDTH else 0
        if not encoder or count_macs(FEATURES, fixed, 0) <= _ENCODER_SHARE * (room - last_layer):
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
    """The scaler, the best encoder that the budget affords, and random blocks after it."""

    def encoders() -> Iterator[tuple[Block, ...]]:
        if config.blocks is None if config.encoder is None else config.encoder:
            yield from (build_encoder(plan, *scaler) for plan in plans)
        yield ()

    _, efficiency, weights = training_set
    encoder, widths = _within_budget(encoders(), efficiency.shape[1], config)
    inputs = len(encoder[-1].res.bias) if encoder else FEATURES
    head = random_network(inputs, widths, efficiency.shape[1], seed=config.seed)
    mean = weights.astype(np.float32) @ efficiency / weights.sum()
    dense = Layer(head.dense.kernel, (_FIRST_LOGITS * (mean - mean.max())).astype(np.float32))
    return Start(Network(*scaler, encoder + head.blocks, dense), len(encoder))


def inherited_network(init: Selector, kernels: Sequence[Kernel], config: Config) -> Start:
    """The network of `init`, with a logit for each of `kernels`. A new kernel's is the average."""
    if config.blocks is not None or config.encoder is not None:
        raise InputError(
            f"{option('init')} keeps its network's shape; blocks and encoder cannot be set"
        )
    network = jax.device_get(init.network)
    macs = count_macs(FEATURES, network.widths, len(kernels))
    if config.max_macs is not None and macs > config.max_macs:
        raise InputError(
            f"{option('init')} needs {macs:,} multiply-adds, above {option('max_macs')}"
        )
    frozen, masked = init.provenance.encoder_blocks, np.isin(init.kernels, init.provenance.masked)
    if frozen is None:  # a foreign file, or an old card
        frozen = constructed_blocks(network)
        masked |= network.dense.bias <= _MASKED_LOGIT
    logits = match(kernels, init.solutions)
    new = (logits < 0) | masked[logits]
    kernel, bias = (np.asarray(x)[..., logits] for x in network.dense)
    kernel[:, new] = network.dense.kernel.mean(axis=1, keepdims=True)
    bias[new] = np.median(network.dense.bias[~masked])
    return Start(network._replace(dense=Layer(kernel, bias)), frozen)


def mask_logits(network: Network, kernels: np.ndarray) -> Network:
    """The network with the logits in the mask `kernels` far below any other, at every size."""
    kernel, bias = network.dense
    dense = Layer(np.where(kernels[None], 0, kernel), np.where(kernels, _MASKED_LOGIT, bias))
    return network._replace(dense=dense)
