"""Fixed first blocks that compute what a ReLU network is bad at learning.

Tensile gives the network raw sizes and their remainders mod 256. Kernel speed follows their
logarithms, sharp thresholds and divisibility. All three are piecewise linear on whole numbers, so
ordinary blocks with constructed weights compute them, and the runtime needs no change. Every
weight is a power of two, which makes the results exact in float32 in any order of summation.
"""

from collections.abc import Sequence

import numpy as np
from sklearn.preprocessing import StandardScaler

from mlp_select.gemm.sizes import CLAMP, clamp
from mlp_select.network.features import FEATURES, REMAINDER_FEATURES, SIZE_FEATURES, features_of_one
from mlp_select.network.weights import Block, Layer, Network

# A linear expression is a vector of coefficients: of a block's inputs and hidden units, then of 1.
_UNITS = 256
_ONE = np.eye(_UNITS + 1)[-1]


class _BlockBuilder:
    def __init__(self, inputs: int) -> None:
        self.inputs = list(np.eye(inputs, _UNITS + 1))
        self._hidden: list[np.ndarray] = []
        self._outputs: list[np.ndarray] = []

    def hidden(self, expression: np.ndarray) -> np.ndarray:
        """A hidden unit, `relu(expression)` of the inputs."""
        self._hidden.append(expression)
        return np.eye(1, _UNITS + 1, len(self.inputs) + len(self._hidden) - 1)[0]

    def output(self, expression: np.ndarray) -> np.ndarray:
        """An output, `relu(expression)`, as an expression for the next block."""
        self._outputs.append(expression)
        return np.eye(1, _UNITS + 1, len(self._outputs) - 1)[0]

    @property
    def width(self) -> int:
        return len(self._outputs)

    def block(self) -> Block:
        hidden, out = (np.array(x, np.float32).T for x in (self._hidden, self._outputs))
        inputs, units = len(self.inputs), len(self.inputs) + len(self._hidden)
        return Block(
            Layer(hidden[:inputs], hidden[-1]),
            Layer(out[inputs:units], out[-1]),
            Layer(out[:inputs], np.zeros_like(out[-1])),
        )


def _zigzag(hinges: Sequence[np.ndarray]) -> np.ndarray:
    """From `relu(x - i * step)` for i = 0, 1, ...: how far x is from a multiple of 2 * step."""
    return hinges[0] + sum(2 * (-1) ** i * hinge for i, hinge in enumerate(hinges) if i)


def _add_magnitude(builder: _BlockBuilder, x: np.ndarray, cap: int, steps: range) -> None:
    """About log2(x), and a flag for x > 2^i wherever 2^i is in `steps`."""
    log = 16 * _ONE
    for power in (2**i for i in range(cap.bit_length())):
        below = builder.hidden(min(power + 1, cap) * _ONE - x)
        log = log - below / min(power, cap // 2)  # the last hinge stands for all higher ones too
        if min(power, cap - 1) in steps:
            builder.output(_ONE - below)
    builder.output(log)


def _fold_remainder(builder: _BlockBuilder, remainder: np.ndarray) -> list[np.ndarray]:
    """Hinges at 0, 8, 16 and 24 on the distance to a multiple of 64."""
    to_64 = _zigzag([builder.hidden(remainder - at * _ONE) for at in range(0, 256, 32)])
    return [builder.output(to_64 - at * _ONE) for at in range(0, 32, 8)]


def _add_alignment(builder: _BlockBuilder, folded: list[np.ndarray]) -> None:
    """Flags for a multiple of 4, 8, 16, 32 and 64, and for 2 mod 4."""
    to_16 = _zigzag(folded)
    hinges = [builder.hidden(to_16 - at * _ONE) for at in range(0, 8, 2)]
    to_4 = _zigzag(hinges)
    for distance in (to_4, _zigzag(hinges[::2]), to_16, _zigzag(folded[::2]), folded[0]):
        builder.output(_ONE - distance)
    builder.output(to_4 - _ONE)


def fit_scaler(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The features' mean and scale. Those of whole numbers are rounded so that scaling is exact."""
    scaler = StandardScaler().fit([features_of_one(*size) for size in sizes.tolist()])
    mean, scale = scaler.mean_, scaler.scale_
    whole = [*SIZE_FEATURES, *REMAINDER_FEATURES]
    mean[whole], scale[whole] = np.round(mean[whole]), 2 ** np.round(np.log2(scale[whole]))
    return mean.astype(np.float32), scale.astype(np.float32)


def encoders(mean: np.ndarray, scale: np.ndarray, sizes: np.ndarray) -> list[tuple[Block, ...]]:
    """The blocks for this scaler: the full encoder, then ever cheaper ones, then none."""
    measured = [range(x.min(), x.max()) for x in clamp(sizes).T]

    def build(*, aligned: bool, steps: bool) -> tuple[Block, ...]:
        first = last = _BlockBuilder(FEATURES)
        raw = [x * scale[i] + mean[i] * _ONE for i, x in enumerate(first.inputs)]
        dimensions = [raw[i] for i in SIZE_FEATURES]
        if aligned:
            dimensions = [first.output(x) for x in dimensions]
            remainders = [first.output(raw[i]) for i in REMAINDER_FEATURES]
            folded = [_fold_remainder(first, raw[i]) for i in REMAINDER_FEATURES]
            last = _BlockBuilder(first.width)
            for remainder, hinges in zip(remainders, folded, strict=True):
                last.output(remainder / 256)
                _add_alignment(last, hinges)
        for x, cap, span in zip(dimensions, CLAMP, measured, strict=True):
            _add_magnitude(last, x, cap, span if steps else range(0))
        return (first.block(), last.block()) if aligned else (last.block(),)

    options = ((True, True), (False, True), (False, False))
    return [*(build(aligned=aligned, steps=steps) for aligned, steps in options), ()]


def constructed_blocks(network: Network) -> int:
    """How many first blocks are an encoder, which no file records. Training never gives these."""
    for count, block in enumerate(network.blocks):
        mantissas = np.abs(np.frexp(np.asarray(block.linear1.kernel))[0])
        if not np.isin(mantissas, (0, 0.5)).all():
            return count
    return len(network.blocks)
