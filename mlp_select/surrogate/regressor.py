"""The teacher's small network, in NumPy.

It is fitted many times in one run, each time in less than JAX takes to compile a training step.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

# From five-fold runs on the A100 and the simulated tables. Half or twice any of them changes the
# teacher's mean efficiency by less than 0.002.
_WIDTH = 32
_LEARNING_RATE, _WEIGHT_DECAY, _WARM_UP_STEPS = 0.015, 0.1, 30
_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.99

# The loss's derivative by the outputs, from the outputs and the targets.
Slope = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Regressor(NamedTuple):
    """`h = relu(x @ first)`, then `(h + relu(h @ second + bias)) @ last`. One input must be 1."""

    first: np.ndarray
    second: np.ndarray
    bias: np.ndarray
    last: np.ndarray

    def from_first_layer(self, before_relu: np.ndarray) -> np.ndarray:
        """The outputs `[rows]` from `(x @ first).T`, which callers can often compute in parts."""
        hidden = np.maximum(before_relu, 0)
        extra = self.second.T @ hidden
        extra += self.bias[:, None]
        return self.last @ hidden + self.last @ np.maximum(extra, 0, out=extra)


def gradients(weights: Regressor, x: np.ndarray, targets: np.ndarray, slope: Slope) -> Regressor:
    hidden = np.maximum(x @ weights.first, 0)
    extra = np.maximum(hidden @ weights.second + weights.bias, 0)
    both = hidden + extra
    by_output = slope((both @ weights.last).reshape(targets.shape), targets).ravel()
    by_both = by_output[:, None] * weights.last
    by_extra = by_both * (extra > 0)
    by_hidden = (by_both + by_extra @ weights.second.T) * (hidden > 0)
    return Regressor(x.T @ by_hidden, hidden.T @ by_extra, by_extra.sum(axis=0), by_output @ both)


def _views(flat: np.ndarray, inputs: int) -> Regressor:
    matrix = flat.reshape(-1, _WIDTH)
    return Regressor(matrix[:inputs], matrix[inputs:-2], matrix[-2], matrix[-1])


def fit_regressor(
    batches: Iterable[tuple[np.ndarray, np.ndarray]],
    spreads: np.ndarray,
    steps: int,
    slope: Slope,
    rng: np.random.Generator,
) -> Regressor:
    """AdamW over batches of inputs and targets. `spreads` scales each input's first weights."""
    flat = rng.standard_normal((len(spreads) + _WIDTH + 2) * _WIDTH, np.float32)
    weights = _views(flat, len(spreads))
    weights.first[:] *= spreads[:, None]
    weights.second[:] *= _WIDTH**-0.5
    weights.bias[:] = 0
    weights.last[:] *= 0.02 * _WIDTH**-0.5  # the first outputs are about 0
    mean, squares = np.zeros_like(flat), np.zeros_like(flat)
    for step, (x, targets) in zip(range(1, steps + 1), batches, strict=False):
        gradient = np.concatenate([part.ravel() for part in gradients(weights, x, targets, slope)])
        mean += (gradient - mean) * ((1 - _MOMENTUM) / (1 - _MOMENTUM**step))
        squares += (gradient**2 - squares) * (
            (1 - _SQUARES_MOMENTUM) / (1 - _SQUARES_MOMENTUM**step)
        )
        mean += 1e-20  # an idle unit's would decay to subnormal numbers, which are slow
        squares += 1e-16
        rate = _LEARNING_RATE * min(step / _WARM_UP_STEPS, 1 - (step - 1) / steps)
        flat -= rate * (mean / np.sqrt(squares) + _WEIGHT_DECAY * flat)
    return weights
