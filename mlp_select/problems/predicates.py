"""Which sizes a kernel accepts. Tensile calls these conditions the kernel's problem predicate.

The checks use operators only, so one definition serves Python ints, NumPy and JAX. They divide
instead of multiplying, which keeps them exact in int32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlp_select.problems.sizes import INT32_MAX, as_int32

# This is one kernel's number, or an array with the numbers of many kernels. Plain ints, NumPy and
# JAX share their operators, but they share no type that a checker could follow.
Number = Any

_LOWEST_ADDRESS_LIMIT = 2**16  # A higher bound comes from 32-bit addresses, not from the kernel.


class Rule(NamedTuple):
    """The size conditions of one kernel or, with arrays in place of numbers, of many kernels.

    The default accepts every size. Tuples of four follow (M, N, batch, K). A limit of 0 means
    that there is no limit.
    """

    low: tuple[Number, ...] = (1, 1, 1, 1)
    high: tuple[Number, ...] = (INT32_MAX,) * 4  # These come from the 32-bit address limits.
    multiple: tuple[Number, ...] = (1, 1, 1, 1)
    tile: tuple[Number, ...] = (1, 1)  # The next two limits count tiles of this size.
    max_tiles: Number = 0  # The launch grid holds this many tiles, over the whole batch.
    max_synchronised_tiles: Number = 0  # The split-K synchroniser holds this many.
    max_outputs: Number = 0  # The workspace holds this many outputs, counted as M * N * batch.
    intensity: tuple[Number, ...] = (0.0, 0.0)  # The least and the most flops for a byte.
    element_bytes: tuple[Number, ...] = (4.0, 4.0, 4.0)  # The bytes of an element of A, B and C.

    @property
    def is_general(self) -> bool:
        """Whether every size is accepted, address and launch-grid limits aside."""
        restricted = self.max_synchronised_tiles or self.max_outputs or any(self.intensity)
        return not restricted and (
            max(*self.low, *self.multiple) == 1 and min(self.high) >= _LOWEST_ADDRESS_LIMIT
        )


ANY_SIZE = Rule()


def stack(rules: Sequence[Rule]) -> Rule:
    """Return one `Rule` whose numbers are arrays `[kernels]`."""

    def column(values: Sequence[Any], default: Any) -> Any:
        if isinstance(default, tuple):
            return tuple(map(column, zip(*values, strict=True), default))
        return np.array(values, np.float32 if isinstance(default, float) else np.int32)

    return Rule(*column(rules, ANY_SIZE))


def _product_at_most(limit: Number, a: Number, b: Number, c: Number) -> Number:
    return (limit == 0) | (a <= limit // b // c)


def _as_float(value: Number) -> Number:
    return value.astype(np.float32) if hasattr(value, "astype") else value


def _intensity_fits(rule: Rule, size: Sequence[Number]) -> Number:
    m, n, _, k = map(_as_float, size)
    bytes_a, bytes_b, bytes_c = rule.element_bytes
    least, most = rule.intensity
    ratio = 2 * (k + 1) / (k / n * bytes_a + k / m * bytes_b + 2 * bytes_c)  # Beta is not 0.
    return (ratio >= least) & ((most == 0) | (ratio <= most))


def passes(rule: Rule, size: Sequence[Number]) -> Number:
    """Return whether `size = (M, N, batch, K)` passes Tensile's problem predicate."""
    m, n, batch, _ = size
    tiles = ((m - 1) // rule.tile[0] + 1, (n - 1) // rule.tile[1] + 1, batch)
    verdict = _product_at_most(rule.max_tiles, *tiles) & _intensity_fits(rule, size)
    verdict &= _product_at_most(rule.max_synchronised_tiles, *tiles)
    for x, low, high, multiple in zip(size, rule.low, rule.high, rule.multiple, strict=True):
        verdict &= (x >= low) & (x <= high) & (x % multiple == 0)
    return verdict


def can_run(rule: Rule, size: Sequence[Number]) -> Number:
    """Return whether a size passes, and also fits the workspace, which Tensile's MLP ignores."""
    return passes(rule, size) & _product_at_most(rule.max_outputs, *size[:3])


def can_run_table(rules: Sequence[Rule], sizes: np.ndarray) -> np.ndarray:
    """Return `can_run` as `[sizes, kernels]`. Kernels that share a rule share the work."""
    if set(rules) <= {ANY_SIZE}:  # Kernels of other spaces than Tensile's have no other rule.
        return np.ones((len(sizes), len(rules)), bool)
    size = tuple(as_int32(sizes).T)
    verdicts = {rule: can_run(rule, size) for rule in set(rules)}
    return np.stack([verdicts[rule] for rule in rules], axis=1)
