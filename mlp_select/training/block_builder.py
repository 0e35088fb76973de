"""Construct a residual block's weights from piecewise linear formulas."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from mlp_select.network.weights import Block, Layer

# A linear expression is a vector with a coefficient for each input of a block, for each hidden
# unit, and last for the constant 1.
_UNITS = 1024
ONE = np.eye(1, _UNITS + 1, _UNITS)[0]

# float32 has 24 bits. With terms rounded to these, every sum is exact in any order.
_STEP_BITS, _SLOPE_BITS = 9, 16


def _unit(position: int) -> np.ndarray:
    unit = np.zeros(_UNITS + 1)
    unit[position] = 1
    return unit


class BlockBuilder:
    """Collects the hidden units and the outputs of one block."""

    def __init__(self, inputs: int) -> None:
        self.inputs = [_unit(i) for i in range(inputs)]
        self._hidden: dict[bytes, int] = {}
        self._outputs: list[np.ndarray] = []

    def hidden(self, expression: np.ndarray) -> np.ndarray:
        """Add the hidden unit `relu(expression)` of the inputs. Equal expressions share a unit."""
        position = self._hidden.setdefault((expression + 0.0).tobytes(), len(self._hidden))
        return _unit(len(self.inputs) + position)

    def output(self, expression: np.ndarray) -> np.ndarray:
        """Add the output `relu(expression)`, and return it as an input of the next block."""
        self._outputs.append(expression)
        return _unit(len(self._outputs) - 1)

    def next_builder(self) -> "BlockBuilder":
        """Return a builder for the block that reads this one's outputs."""
        return BlockBuilder(len(self._outputs))

    def block(self) -> Block:
        """Return the weights."""
        if not self._hidden:
            self.hidden(0 * ONE)  # A layer cannot be empty.
        hidden = np.array([np.frombuffer(x) for x in self._hidden], np.float32).T
        out = np.array(self._outputs, np.float32).T
        inputs, units = len(self.inputs), len(self.inputs) + len(self._hidden)
        return Block(
            Layer(hidden[:inputs].copy(), hidden[-1].copy()),
            Layer(out[inputs:units].copy(), out[-1].copy()),
            Layer(out[:inputs].copy(), np.zeros_like(out[-1])),
        )


def rounded(value: float, bits: int = _STEP_BITS) -> float:
    """Round to `bits` binary places."""
    return round(value * 2**bits) / 2**bits


def zigzag(hinges: Sequence[np.ndarray]) -> np.ndarray:
    """Return how far x is from a multiple of `2 * step`, given `relu(x - i * step)` for each i."""
    return hinges[0] + sum(2 * (-1) ** i * hinge for i, hinge in enumerate(hinges) if i)


def staircase(
    builder: BlockBuilder,
    x: np.ndarray,
    edges: Sequence[float],
    heights: Sequence[float],
    width: float = 1,
) -> np.ndarray:
    """Return the function of x that is 0 at first, and `heights[i]` from `edges[i] + width` on."""
    total, before = 0 * ONE, 0.0
    for edge, height in zip(edges, heights, strict=True):
        below = builder.hidden((edge + width) * ONE - x) - builder.hidden(edge * ONE - x)
        total = total + (height - before) * (ONE - below / width)
        before = height
    return total


def polyline(
    builder: BlockBuilder,
    x: np.ndarray,
    knots: Sequence[float],
    values: Sequence[float],
    bits: int = _SLOPE_BITS,
) -> np.ndarray:
    """Return the function of x that runs straight between `values`, and is flat outside them.

    It is built from the last knot down, so that no term grows with x and sums stay exact.
    """
    reached, before = rounded(values[-1], bits), 0.0
    total = reached * ONE
    for (end, start), value in zip(pairwise(knots[::-1]), values[-2::-1], strict=True):
        slope = rounded((reached - value) / (end - start), bits)
        total = total - (slope - before) * builder.hidden(end * ONE - x)
        reached, before = reached - slope * (end - start), slope
    # No input is below 1, so a first knot there needs no unit.
    return total + before * builder.hidden(knots[0] * ONE - x) if knots[0] > 1 else total


def rising_polyline(
    builder: BlockBuilder, x: np.ndarray, knots: Sequence[float], values: Sequence[float]
) -> np.ndarray:
    """Return a polyline that is 0 up to the first knot, and whose last slope goes on.

    Its units are 0 below the first knot, as a staircase's are 0 above its last edge. So the two can
    be added without mixing large terms and fine ones, which float32 would round.
    """
    total, reached, before = 0 * ONE, 0.0, 0.0
    for (start, end), value in zip(pairwise(knots), values[1:], strict=True):
        slope = rounded((value - reached) / (end - start), _SLOPE_BITS)
        total = total + (slope - before) * builder.hidden(x - start * ONE)
        reached, before = reached + slope * (end - start), slope
    return total
