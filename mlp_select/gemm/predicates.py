"""Which sizes a kernel accepts.

The checks use operators only, so one definition serves Python ints, NumPy and JAX. They divide
instead of multiplying, which keeps them exact in int32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlp_select.gemm.sizes import INT32_MAX, as_int32

# One kernel's number, or an array of those of many kernels. Plain ints, NumPy and JAX share their
# operators, but no type that a checker could follow through them.
Number = Any

_LOWEST_ADDRESS_LIMIT = 2**16  # a bound above this comes from 32-bit addresses, not from the kernel


class Rule(NamedTuple):
    """One kernel's size conditions or, with arrays for numbers, those of many kernels.

    The default accepts every size. Tuples of four follow (M, N, batch, K). A limit of 0 is none.
    """

    low: tuple[Number, ...] = (1, 1, 1, 1)
    high: tuple[Number, ...] = (INT32_MAX,) * 4  # from the 32-bit address limits
    multiple: tuple[Number, ...] = (1, 1, 1, 1)
    tile: tuple[Number, ...] = (1, 1)  # for the next two limits only; `Kernel.shape` always has it
    max_tiles: Number = 0  # tiles * batch that the launch grid holds
    max_synchronised_tiles: Number = 0  # tiles * batch that the split-K synchroniser holds
    max_outputs: Number = 0  # M * N * batch that the workspace holds
    intensity: tuple[Number, ...] = (0.0, 0.0)  # least and most flops per byte
    element_bytes: tuple[Number, ...] = (4.0, 4.0, 4.0)  # of A, B and C

    @property
    def is_general(self) -> bool:
        """Whether every size is accepted, address and launch-grid limits aside."""
        restricted = self.max_synchronised_tiles or self.max_outputs or any(self.intensity)
        return not restricted and (
            max(*self.low, *self.multiple) == 1 and min(self.high) >= _LOWEST_ADDRESS_LIMIT
        )


ANY_SIZE = Rule()


def stack(rules: Sequence[Rule]) -> Rule:
    """One `Rule` whose numbers are arrays `[kernels]`."""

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
    ratio = 2 * (k + 1) / (k / n * bytes_a + k / m * bytes_b + 2 * bytes_c)  # with beta != 0
    return (ratio >= least) & ((most == 0) | (ratio <= most))


def passes(rule: Rule, size: Sequence[Number]) -> Number:
    """Tensile's problem predicate, for `size = (M, N, batch, K)`."""
    m, n, batch, _ = size
    tiles = ((m - 1) // rule.tile[0] + 1, (n - 1) // rule.tile[1] + 1, batch)
    verdict = _product_at_most(rule.max_tiles, *tiles) & _intensity_fits(rule, size)
    verdict &= _product_at_most(rule.max_synchronised_tiles, *tiles)
    for x, low, high, multiple in zip(size, rule.low, rule.high, rule.multiple, strict=True):
        verdict &= (x >= low) & (x <= high) & (x % multiple == 0)
    return verdict


def can_run(rule: Rule, size: Sequence[Number]) -> Number:
    """`passes`, and the workspace check that the runtime's MLP path skips."""
    return passes(rule, size) & _product_at_most(rule.max_outputs, *size[:3])


def can_run_table(rules: Sequence[Rule], sizes: np.ndarray) -> np.ndarray:
    """`can_run` as `[sizes, kernels]`. Kernels that share a rule share the work."""
    size = tuple(as_int32(sizes).T)
    verdicts = {rule: can_run(rule, size) for rule in set(rules)}
    return np.stack([verdicts[rule] for rule in rules], axis=1)
