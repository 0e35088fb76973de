"""Writing a residual block's weights by hand, from piecewise linear formulas."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from mlp_select.network.weights import Block, Layer

# A linear expression is a vector of coefficients: of a block's inputs and hidden units, then of 1.
_UNITS = 1024
ONE = np.eye(1, _UNITS + 1, _UNITS)[0]

# float32 has 24 bits. With terms rounded to these, every sum is exact in any order.
_STEP_BITS, _SLOPE_BITS = 9, 16


def _unit(position: int) -> np.ndarray:
    unit = np.zeros(_UNITS + 1)
    unit[position] = 1
    return unit


class BlockBuilder:
    def __init__(self, inputs: int) -> None:
        self.inputs = [_unit(i) for i in range(inputs)]
        self._hidden: dict[bytes, int] = {}
        self._outputs: list[np.ndarray] = []

    def hidden(self, expression: np.ndarray) -> np.ndarray:
        """A hidden unit, `relu(expression)` of the inputs. Equal expressions share one."""
        position = self._hidden.setdefault((expression + 0.0).tobytes(), len(self._hidden))
        return _unit(len(self.inputs) + position)

    def output(self, expression: np.ndarray) -> np.ndarray:
        """An output, `relu(expression)`, as an expression for the next block."""
        self._outputs.append(expression)
        return _unit(len(self._outputs) - 1)

    def next_builder(self) -> "BlockBuilder":
        return BlockBuilder(len(self._outputs))

    def block(self) -> Block:
        if not self._hidden:
            self.hidden(0 * ONE)  # a layer cannot be empty
        hidden = np.array([np.frombuffer(x) for x in self._hidden], np.float32).T
        out = np.array(self._outputs, np.float32).T
        inputs, units = len(self.inputs), len(self.inputs) + len(self._hidden)
        return Block(
            Layer(hidden[:inputs].copy(), hidden[-1].copy()),
            Layer(out[inputs:units].copy(), out[-1].copy()),
            Layer(out[:inputs].copy(), np.zeros_like(out[-1])),
        )


def rounded(value: float, bits: int = _STEP_BITS) -> float:
    return round(value * 2**bits) / 2**bits


def zigzag(hinges: Sequence[np.ndarray]) -> np.ndarray:
    """From `relu(x - i * step)` for i = 0, 1, ...: how far x is from a multiple of 2 * step."""
    return hinges[0] + sum(2 * (-1) ** i * hinge for i, hinge in enumerate(hinges) if i)


def staircase(
    builder: BlockBuilder,
    x: np.ndarray,
    edges: Sequence[float],
    heights: Sequence[float],
    width: float = 1,
) -> np.ndarray:
    """0 at first, and `heights[i]` from `edges[i] + width` on. Past the last, its units are 0."""
    total, before = 0 * ONE, 0.0
    for edge, height in zip(edges, heights, strict=True):
        below = builder.hidden((edge + width) * ONE - x) - builder.hidden(edge * ONE - x)
        total = total + (height - before) * (ONE - below / width)
        before = height
    return total


def polyline(
    builder: BlockBuilder, x: np.ndarray, knots: Sequence[float], values: Sequence[float]
) -> np.ndarray:
    """0 up to the first knot, then straight from value to value. The last slope goes on."""
    total, reached, before = 0 * ONE, 0.0, 0.0
    for (start, end), value in zip(pairwise(knots), values[1:], strict=True):
        slope = rounded((value - reached) / (end - start), _SLOPE_BITS)
        total = total + (slope - before) * builder.hidden(x - start * ONE)
        reached, before = reached + slope * (end - start), slope
    return total
