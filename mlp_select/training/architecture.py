"""The network that training starts from: fitted to a budget, or taken from an existing selector."""

from collections.abc import Sequence

import jax
import numpy as np

from mlp_select import limits
from mlp_select.errors import InputError, option
from mlp_select.network.features import FEATURES
from mlp_select.network.flax_module import random_network
from mlp_select.network.weights import Block, Layer, Network, count_macs
from mlp_select.training.config import Config
from mlp_select.training.encoder import encoders, fit_scaler

DEFAULT_MACS = 30_000
_ENCODER_SHARE = 0.6  # of the budget, at most
_LAST_LAYER_SHARE = 0.4
_LAST_WIDTH = 32
_SILENT_LOGIT = -1e6
_LEAST_SPREAD = 0.5  # a rare flag is not blown up by standardising it

Widths = Sequence[tuple[int, int]]


def budget(config: Config) -> int:
    """Blocks that the user gave are limited only by a budget that the user gave."""
    return config.max_macs or (DEFAULT_MACS if config.blocks is None else limits.WEIGHTS // 2)


def affordable_kernels(config: Config) -> int:
    return max(int(budget(config) * _LAST_LAYER_SHARE / _LAST_WIDTH), min(budget(config) // 12, 8))


def _widths_of(blocks: Sequence[Block]) -> list[tuple[int, int]]:
    return [(len(block.linear1.bias), len(block.res.bias)) for block in blocks]


def _widest(encoder: Widths, kernels: int, macs: int) -> Widths:
    """The largest blocks within the budget: two if they are not too narrow, else one, else none."""
    two = ([(w, w), (w, last)] for w in range(512, 23, -4) for last in (w * 3 // 4, w // 2))
    one = ([(w, w)] for w in range(32, 3, -1))
    fitting = (x for x in (*two, *one) if count_macs(FEATURES, [*encoder, *x], kernels) <= macs)
    return next(fitting, [])


def _plan(
    options: list[tuple[Block, ...]], kernels: int, config: Config
) -> tuple[tuple[Block, ...], Widths]:
    macs = budget(config)
    use_encoder = config.blocks is None if config.encoder is None else config.encoder
    for encoder in options if use_encoder else [()]:
        fixed = _widths_of(encoder)
        widths = _widest(fixed, kernels, macs) if config.blocks is None else config.blocks
        cheap = count_macs(FEATURES, fixed, 0) <= _ENCODER_SHARE * macs
        if cheap and (needed := count_macs(FEATURES, [*fixed, *widths], kernels)) <= macs:
            return encoder, widths
    raise InputError(
        f"the network needs {needed:,} multiply-adds for {kernels} kernels, but the limit is "
        f"{macs:,}; change {option('max_macs')}, {option('max_kernels')} or {option('blocks')}"
    )


def new_network(sizes: np.ndarray, kernels: int, config: Config) -> tuple[Network, Network]:
    """The part that stays fixed, whose last layer is unused, and a random head to follow it."""
    mean, scale = fit_scaler(sizes)
    encoder, widths = _plan(encoders(mean, scale, sizes), kernels, config)
    inputs = len(encoder[-1].res.bias) if encoder else FEATURES
    head = random_network(inputs, widths, kernels, seed=config.seed)
    return Network(mean, scale, encoder, head.dense), head


def split_network(network: Network, fixed: int, logits: np.ndarray) -> tuple[Network, Network]:
    """The same two parts of a trained network. Output i is its logit `logits[i]`, or new if -1."""
    network = jax.device_get(network)
    kernel, bias = (np.asarray(x)[..., logits] for x in network.dense)
    new = logits < 0
    kernel[:, new] = network.dense.kernel.mean(axis=1, keepdims=True)
    bias[new] = np.median(network.dense.bias)
    head = network._replace(blocks=network.blocks[fixed:], dense=Layer(kernel, bias))
    return network._replace(blocks=network.blocks[:fixed]), head


def _with_inputs(head: Network, scale: np.ndarray, shift: np.ndarray) -> Network:
    """The head that computes from x what this one computes from `x * scale + shift`."""

    def moved(layer: Layer) -> Layer:
        kernel = np.asarray(layer.kernel, np.float64)
        bias = layer.bias + shift @ kernel
        return Layer((kernel * scale[:, None]).astype(np.float32), bias.astype(np.float32))

    if not head.blocks:
        return head._replace(dense=moved(head.dense))
    linear1, linear2, res = head.blocks[0]
    return head._replace(blocks=(Block(moved(linear1), linear2, moved(res)), *head.blocks[1:]))


def standardised(head: Network, inputs: np.ndarray, *, trained: bool) -> Network:
    """The head with a scaler of its own for these inputs, which training needs.

    A trained head keeps its outputs. A new one gets zero weights for the inputs that never vary.
    No gradient reaches those, so a value that training never saw cannot move the picks.
    """
    varies = inputs.min(axis=0) < inputs.max(axis=0)
    mean = np.where(varies, inputs.mean(axis=0, dtype=np.float64), inputs[0]).astype(np.float32)
    scale = np.maximum(inputs.std(axis=0, dtype=np.float64), _LEAST_SPREAD).astype(np.float32)
    head = _with_inputs(head, *((scale, mean) if trained else (varies, np.zeros_like(mean))))
    return head._replace(mean=mean, scale=scale)


def masked_logits(network: Network) -> np.ndarray:
    """What `mask_logits` did to a network that has no card to say so."""
    return np.asarray(network.dense.bias) <= _SILENT_LOGIT


def mask_logits(network: Network, kernels: np.ndarray) -> Network:
    """The network with the logits in the mask `kernels` far below any other, at every size."""
    kernel, bias = network.dense
    dense = Layer(np.where(kernels[None], 0, kernel), np.where(kernels, _SILENT_LOGIT, bias))
    return network._replace(dense=dense)


def fold_scaler(fixed: Network, head: Network) -> Network:
    """One network, with the head's scaler folded into its first layers."""
    scale = 1 / np.asarray(head.scale, np.float64)
    head = _with_inputs(head, scale, -np.asarray(head.mean) * scale)
    return fixed._replace(blocks=fixed.blocks + head.blocks, dense=head.dense)
