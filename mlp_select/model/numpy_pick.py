"""A selector's `logits`, `pick` and `top_k` in NumPy, for problems `[rows, dimensions]`.

For up to some thousands of problems, this is over before JAX could be imported. The results equal
the selector's own, except where rounding settles a near-tie.

The logits of one problem, in as few NumPy calls as possible.

This is a special case of `forward.py`, kept because it is faster for a single problem,
where the calls cost more than the arithmetic. `benchmarks/speed.py --only one_size` measures it.

Picking for one problem, in NumPy. A call into JAX would cost more than the whole network.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from mlp_select.errors import InputError
from mlp_select.model.network import NUMPY, Network, Ranges, forward
from mlp_select.model.pick_rule import NONE, pick_positions, runtime_order
from mlp_select.model.sparsity import features_read, joined, without_unused_units
from mlp_select.problems.predicates import ANY_SIZE, Number, Rule, can_run, passes, stack
from mlp_select.problems.sizes import INT32_MAX, as_int32
from mlp_select.problems.space import PYTHON, Space, feature_columns

if TYPE_CHECKING:
    from mlp_select.model.selector import Selector


def _dimensions(selector: Selector, problems: ArrayLike) -> tuple[np.ndarray, ...]:
    rows = as_int32(selector.space.checked(problems))
    return tuple(rows.reshape(-1, rows.shape[-1]).T)


def _verdicts(check: Callable[..., Number], selector: Selector, problems: ArrayLike) -> np.ndarray:
    """Return whether each kernel passes `check` for each problem, as `[rows, kernels]`."""
    columns = [x[:, None] for x in _dimensions(selector, problems)]
    if not selector.space.is_gemm:
        return np.ones((len(columns[0]), len(selector.table)), bool)
    return check(stack([kernel.rule for kernel in selector.solutions]), columns)


def _indices(selector: Selector, positions: np.ndarray) -> np.ndarray:
    return np.where(positions == NONE, NONE, np.array(selector.table)[positions])


def logits(selector: Selector, problems: ArrayLike) -> np.ndarray:
    """Return the network's scores, `[rows, kernels]`."""
    dimensions = _dimensions(selector, problems)
    return forward(selector.network, selector.space, dimensions, NUMPY, selector.ranges)


def pick(selector: Selector, problems: ArrayLike) -> np.ndarray:
    """Return each problem's solution index, or -1 where no kernel accepts it."""
    scores, accepts = logits(selector, problems), _verdicts(passes, selector, problems)
    return _indices(selector, pick_positions(scores, accepts, runtime_order(selector.table))[:, 0])


def top_k(selector: Selector, problems: ArrayLike, k: int) -> np.ndarray:
    """Return the best-scored solutions that can run each problem, `[rows, k]`, padded with -1."""
    runs = _verdicts(can_run, selector, problems)
    scores = np.where(runs, logits(selector, problems), -np.inf)
    best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return _indices(selector, np.where(np.take_along_axis(runs, best, axis=1), best, NONE))


_MOST_FOLDED_MEAN = (
    32  # A mean of this many scales costs 5 of float32's 24 bits if it is folded in.
)

_Product = Callable[..., np.ndarray]  # It takes a vector, and perhaps an array for the result.
_Step = tuple[_Product, np.ndarray, np.ndarray, np.ndarray]  # A product, source, target and zeros.


def _products(network: Network) -> list[_Product]:
    """Return each layer as one product, for inputs that start with a constant 1.

    The scaler is folded into the layers that read the features. That changes no bit of an encoder's
    outputs, because its inputs have whole means and scales that are powers of two.
    """
    layers = [x for block in network.blocks for x in (block.linear1, joined(block))]
    matrices = [np.vstack([bias, kernel], dtype=float) for kernel, bias in [*layers, network.dense]]
    for matrix in matrices[:2]:
        weights = matrix[1 : 1 + len(network.mean)]
        weights /= np.asarray(network.scale)[:, None]
        matrix[0] -= np.asarray(network.mean) @ weights
    return [matrix.astype(np.float32).T.dot for matrix in matrices]


def _is_centred(network: Network) -> bool:
    """Return whether the means are small enough to be folded in without losing precision."""
    is_small = np.abs(network.mean) <= _MOST_FOLDED_MEAN * np.abs(network.scale)
    return bool(is_small[features_read(network)].all())


class _Units(threading.local):
    """Arrays for the values of all units. Each thread has its own, and reuses them for every call.

    A block works on one array, which holds a constant 1, its inputs, and then its hidden units.
    """

    def __init__(self, network: Network, products: Mapping[int | None, list[_Product]]) -> None:
        inputs = [len(network.mean), *(out for _, out in network.widths)]
        hidden = [*(width for width, _ in network.widths), 0]
        arrays = [np.ones(1 + x + y, np.float32) for x, y in zip(inputs, hidden, strict=True)]
        views = []
        for i, own in enumerate(arrays[:-1]):
            views.append((own[: 1 + inputs[i]], own[1 + inputs[i] :]))
            views.append((own, arrays[i + 1][1 : 1 + inputs[i + 1]]))
        # `fmax` is faster against an array of zeros than against a number.
        operands = [(source, target, np.zeros_like(target)) for source, target in views]
        steps: dict[int | None, list[_Step]] = {
            box: [(product, *x) for product, x in zip(own[:-1], operands, strict=True)]
            for box, own in products.items()
        }
        self.parts = (arrays[0][1 : 1 + inputs[0]], steps, arrays[-1])


class SingleForward:
    """A network that is rearranged for one problem at a time."""

    def __init__(self, network: Network, space: Space, ranges: Ranges | None) -> None:
        network, ranges = without_unused_units(network, ranges)
        self._mean = None if _is_centred(network) else np.float32(network.mean)
        if self._mean is not None:
            network = network._replace(mean=np.zeros_like(network.mean))
        products: dict[int | None, list[_Product]] = {None: _products(network)}
        if ranges is not None:
            products |= {i: _products(ranges.folded(network, i)) for i in range(len(ranges.boxes))}
        self._space, self._ranges = space, ranges
        self._write: Callable[..., None] = struct.Struct(f"{len(network.mean)}f").pack_into
        self._units, self._dense = _Units(network, products), products[None][-1]

    def logits(self, problem: Sequence[int]) -> np.ndarray:
        """Return the logits of one encoded problem, which is given as Python ints."""
        features, steps, last = self._units.parts
        self._write(features, 0, *feature_columns(self._space, problem, PYTHON))
        if self._mean is not None:
            features -= self._mean
        box, fmax = None if self._ranges is None else self._ranges.box_of(problem), np.fmax
        for product, source, target, zeros in steps[box]:
            fmax(product(source, target), zeros, target)
        return self._dense(last)


def encode_arguments(
    space: Space, m: Any, n: Any, k: Any, batch: Any, others: dict[str, Any]
) -> Sequence[int]:
    """Return the arguments of `Selector.select` as an encoded problem, in ints within int32."""
    count = 1 if batch is None else batch
    # The usual call for a GEMM skips `space.row`, which would take as long as the network.
    if (
        type(m) is type(n) is type(k) is type(count) is int
        and 0 < m <= INT32_MAX
        and 0 < n <= INT32_MAX
        and 0 < k <= INT32_MAX
        and 0 < count <= INT32_MAX
        and space.is_gemm
        and not others
    ):
        return m, n, count, k
    given = {"m": m, "n": n, "k": k, "batch": batch}
    row = space.row({name: value for name, value in given.items() if value is not None} | others)
    return as_int32(np.array(row)).tolist() if space.is_gemm else row


def _accepts(rule: Rule, size: Sequence[int]) -> bool:
    # With NumPy's integers the intensity is computed in float32, as it is on every other path.
    numbers = list(np.array(size, np.int32)) if any(rule.intensity) else size
    return rule == ANY_SIZE or passes(rule, numbers)


class SinglePicker:
    """A selector's picks for one encoded problem. `rules` is empty if no kernel has conditions."""

    def __init__(
        self,
        network: Network,
        space: Space,
        ranges: Ranges | None,
        rules: Sequence[Rule],
        table: Sequence[int],
    ) -> None:
        self._logits = SingleForward(network, space, ranges).logits
        self._space, self._rules, self._order = space, rules, runtime_order(table)
        self._stacked_rules = stack(rules or [ANY_SIZE] * len(table))

    def position(self, problem: Sequence[int]) -> int:
        """Return the position of the logit that is picked."""
        logits = self._logits(problem)
        top = int(logits.argmax())
        if not self._rules or _accepts(self._rules[top], problem):
            return top
        accepts = passes(self._stacked_rules, list(np.array(problem, np.int32)))
        position = pick_positions(logits[None], accepts[None], self._order).item()
        if position == NONE:
            raise InputError(f"no kernel accepts the size {self._space.label(problem)}")
        return position

    def ranking(self, problem: Sequence[int]) -> list[int]:
        """Return the positions of the kernels that can run the problem, best first."""
        positions = np.argsort(-self._logits(problem), kind="stable")
        if self._rules:
            runs = can_run(self._stacked_rules, list(np.array(problem, np.int32)))
            positions = positions[runs[positions]]
        return positions.tolist()
