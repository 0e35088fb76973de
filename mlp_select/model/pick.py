"""Tensile's rule for going from logits to a kernel, and a selector's picks in NumPy.

The runtime lists the kernels by ascending solution index. It brings the top score to the front by
swapping position 0 with every later position that beats it, and takes the first entry that accepts
the size. The rest of the list is not sorted.

So the top score wins if it accepts the size. Otherwise only the first two accepting kernels of the
original list matter. The first of them is taken, unless it still holds position 0 when the second
is reached: then it is swapped to a place behind the second, and the second is taken.

Where no kernel has size conditions, as in every space but Tensile's, this is a plain argmax. JAX
and ONNX use the same functions, and `exporters/c_header.h.jinja` repeats the rule in C.

A selector's constraints come before all this: a kernel that breaks one is as good as absent.

NumPy picks for up to some thousands of problems, which is over before JAX could be imported. Its
results equal those of JAX, except where rounding settles a near-tie. For a single problem the calls
into NumPy cost more than the arithmetic, so `SingleForward` makes as few as possible.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mlp_select.errors import InputError
from mlp_select.model.network import (
    NUMPY,
    Network,
    Ranges,
    Tensor,
    features_read,
    forward,
    joined,
    without_unused_units,
)
from mlp_select.model.pytrees import is_traced
from mlp_select.problems.constraints import Validity
from mlp_select.problems.predicates import ANY_SIZE, Number, Rule, can_run, passes, stack
from mlp_select.problems.sizes import INT32_MAX, as_int32
from mlp_select.problems.space import PYTHON, Space

NONE = -1  # The pick for a problem that no kernel can run.


def runtime_order(table: Sequence[int]) -> np.ndarray:
    """Return the positions of the logits in the order of the runtime's list."""
    return np.argsort(table).astype(np.int32)


class Choices(NamedTuple):
    """What the rule needs to know about a selector's kernels, in the order of the logits."""

    table: np.ndarray  # Each kernel's solution index.
    order: np.ndarray  # The positions of the kernels in the order of the runtime's list.
    rules: tuple[Rule, ...]  # Each kernel's size conditions, or nothing if no kernel has any.
    validity: Validity | None  # The constraints and the alignments, if there are any.


def choices_of(table: Sequence[int], rules: Sequence[Rule], validity: Validity | None) -> Choices:
    """Return the choices among kernels with these solution indices and size conditions."""
    conditions = tuple(rules) if set(rules) - {ANY_SIZE} else ()
    return Choices(np.array(table, np.int32), runtime_order(table), conditions, validity)


def pick_positions(logits: Tensor, accepts: Tensor, order: Any, xp: Any = np) -> Tensor:
    """Return the position of the logit that the runtime picks, or `NONE`, as `[rows, 1]`.

    `logits` and `accepts` are `[rows, kernels]`, and `order` comes from `runtime_order`.
    """
    argmax = partial(xp.argmax, axis=1, keepdims=True)
    is_accepted = partial(xp.take_along_axis, accepts, axis=1)

    places = np.arange(len(order))[None]
    listed_logits, listed_accepts = (xp.take(x, order, axis=1) for x in (logits, accepts))
    first = argmax(listed_accepts)
    later = argmax(listed_accepts & (first < places))
    second = xp.where(later > first, later, first)
    first_still_leads = argmax(xp.where(second >= places, listed_logits, -np.inf)) == first
    fallback = xp.take(order, xp.where(first_still_leads, second, first), axis=0)

    top = argmax(logits)
    position = xp.where(is_accepted(top), top, fallback)
    return xp.where(is_accepted(position), position, NONE)


def pick_among_valid(
    logits: Tensor, accepts: Tensor, valid: Tensor, order: Any, xp: Any = np
) -> Tensor:
    """Return what `pick_positions` does if only the kernels of the mask `valid` exist."""
    return pick_positions(xp.where(valid, logits, -np.inf), accepts & valid, order, xp)


def implied_efficiency(logits: np.ndarray, runs: np.ndarray, temperature: float) -> np.ndarray:
    """Return each kernel's speed as a share of that of the best kernel that `runs`.

    The default loss trains the logits towards efficiency divided by `temperature`, and this undoes
    that. After another loss only the order of the kernels is meaningful.

    >>> implied_efficiency(np.array([[0.0, -10, 5]]), np.array([[True, True, False]]), 0.02)
    array([[1. , 0.8, 0. ]])
    """
    usable = runs & np.isfinite(logits)
    best = np.where(usable, logits, -np.inf).max(axis=1, keepdims=True)
    gaps = np.subtract(logits, best, out=np.full(logits.shape, -np.inf), where=usable)
    return (1 + temperature * gaps).clip(min=0)


# A mean of this many scales costs 5 of float32's 24 bits if it is folded in.
_MOST_FOLDED_MEAN = 32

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
        self._write(features, 0, *self._space.features(problem, PYTHON))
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
    given = {name: value for name, value in given.items() if value is not None} | others
    try:
        row = space.row(given)
    except (TypeError, InputError):
        if is_traced(given):
            raise InputError(
                "`select`, `settings` and `ranking` need a problem that is known while JAX traces, "
                "such as an array's shape; for a traced problem, use `pick`"
            ) from None
        raise
    return row if max(row) <= INT32_MAX else as_int32(np.array(row)).tolist()


def _accepts(rule: Rule, size: Sequence[int]) -> bool:
    # With NumPy's integers the intensity is computed in float32, as it is on every other path.
    numbers = list(np.array(size, np.int32)) if any(rule.intensity) else size
    return rule == ANY_SIZE or passes(rule, numbers)


class NumpyPicker:
    """A selector's picks. Batches are encoded problems `[rows, dimensions]`."""

    def __init__(self, network: Network, space: Space, ranges: Ranges | None, choices: Choices):
        self._network, self._space, self._ranges = network, space, ranges
        self._table, self._order, self._rules, self._validity = choices
        self._stacked_rules = stack(self._rules or [ANY_SIZE])

    def _dimensions(self, problems: ArrayLike) -> list[np.ndarray]:
        rows = as_int32(self._space.checked(problems))
        return list(rows.reshape(-1, rows.shape[-1]).T)

    def _verdicts(self, check: Callable[..., Number], problems: ArrayLike) -> np.ndarray:
        """Return whether each kernel passes `check` for each problem, as `[rows, kernels]`."""
        columns = [x[:, None] for x in self._dimensions(problems)]
        if not self._rules:
            return np.ones((len(columns[0]), len(self._table)), bool)
        return check(self._stacked_rules, columns)

    def valid(self, problems: ArrayLike) -> np.ndarray:
        """Return whether each kernel meets the constraints at each problem, `[rows, kernels]`."""
        columns = [x[:, None] for x in self._dimensions(problems)]
        if self._validity is None:
            return np.ones((len(columns[0]), len(self._table)), bool)
        valid = self._validity(columns)
        self._validity.check(np.hstack(columns)[~valid.any(axis=1)])
        return valid

    def _positions(self, logits: np.ndarray, problems: ArrayLike) -> np.ndarray:
        accepts, valid = self._verdicts(passes, problems), self.valid(problems)
        return pick_among_valid(logits, accepts, valid, self._order)[:, 0]

    def _indices(self, positions: np.ndarray) -> np.ndarray:
        return np.where(positions == NONE, NONE, self._table[positions])

    def logits(self, problems: ArrayLike) -> np.ndarray:
        """Return the network's scores, `[rows, kernels]`."""
        return forward(self._network, self._space, self._dimensions(problems), NUMPY, self._ranges)

    def pick(self, problems: ArrayLike) -> np.ndarray:
        """Return each problem's solution index, or -1 where no kernel accepts it."""
        return self._indices(self._positions(self.logits(problems), problems))

    def top_k(self, problems: ArrayLike, k: int) -> np.ndarray:
        """Return the best-scored solutions that can run, as `[rows, k]`, padded with -1."""
        runs = self._verdicts(can_run, problems) & self.valid(problems)
        scores = np.where(runs, self.logits(problems), -np.inf)
        best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        return self._indices(np.where(np.take_along_axis(runs, best, axis=1), best, NONE))

    @cached_property
    def _single_logits(self) -> Callable[[Sequence[int]], np.ndarray]:
        return SingleForward(self._network, self._space, self._ranges).logits

    def position(self, problem: Sequence[int]) -> int:
        """Return the position of the logit that is picked for one problem."""
        logits = self._single_logits(problem)
        top = int(logits.argmax())
        is_valid = self._validity is None or self._validity.is_plainly_valid(top, problem)
        if is_valid and (not self._rules or _accepts(self._rules[top], problem)):
            return top
        if (position := self._positions(logits[None], problem).item()) != NONE:
            return position
        label = self._space.label(problem)
        if self._validity is None or self.valid(problem).any():
            raise InputError(f"no kernel accepts the size {label}")
        raise InputError(
            f"at {label}, no kernel of the selector meets the constraints {self._validity}"
        )

    def ranking(self, problem: Sequence[int]) -> list[int]:
        """Return the positions of the kernels that can run one problem, best first."""
        positions = np.argsort(-self._single_logits(problem), kind="stable")
        if self._rules or self._validity:
            runs = self._verdicts(can_run, problem) & self.valid(problem)
            positions = positions[runs[0, positions]]
        return positions.tolist()
