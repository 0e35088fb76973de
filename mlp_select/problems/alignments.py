"""The alignments that a table shows its kernels to need, such as an M that 8 divides.

A selector holds them as it holds stated constraints. They differ from those in that Tensile's files
may be written without them, since the network itself is made to respect them too.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.problems.predicates import Number
from mlp_select.problems.sizes import CLAMP
from mlp_select.problems.space import Space

_MOST_CHANCE = 0.01  # Failures that had other causes would fall like this no more often.
_LARGEST_MULTIPLE = 1024
# Failures at odd sizes leave open whether a kernel needs 2 or 16, the widest usual vector. It is
# held to as much of that as all of its timings have.
_WIDEST_VECTOR = 16


class Alignment(NamedTuple):
    """A kernel runs only where a dimension is a multiple of a number."""

    kernel: str
    dimension: str
    multiple: int

    def __str__(self) -> str:
        return f"{self.kernel} needs {self.dimension} % {self.multiple} == 0"


def _multiple(ran: np.ndarray, failed: np.ndarray) -> int:
    """Return the multiple that explains some failures, or 1. These are one dimension's values."""
    common = int(np.gcd.reduce(ran))
    divisors = np.flatnonzero(common % np.arange(1, min(common, _LARGEST_MULTIPLE) + 1) == 0) + 1
    explained = [int(np.count_nonzero(failed % divisor)) for divisor in divisors]
    if not (most := max(explained, default=0)):
        return 1
    # This is the chance that so many tries, drawn at random, would all be failures.
    chance = np.prod((len(failed) - np.arange(most)) / (len(failed) + len(ran) - np.arange(most)))
    least = int(divisors[explained.index(most)])
    return math.lcm(least, math.gcd(common, _WIDEST_VECTOR)) if chance < _MOST_CHANCE else 1


def alignments_of(
    kernel: str, ran: np.ndarray, failed: np.ndarray, space: Space
) -> Iterator[Alignment]:
    """Yield what one kernel needs, given the problems at which it ran and those at which it failed.

    A failure at a problem that is smaller than any that ran, or of another category, has a plainer
    cause and does not count.

    >>> ran, failed = np.arange(8, 800, 8)[:, None], np.array([[4], [33], [513]])
    >>> print(*alignments_of("wide", ran, failed, Space.of(["n"], [(1,)])))
    wide needs n % 8 == 0
    """
    if not len(ran):
        return
    for i, is_number in enumerate(space.is_number):
        values = failed[:, i]
        failed = failed[values >= ran[:, i].min() if is_number else np.isin(values, ran[:, i])]
    for i in np.flatnonzero(space.is_number).tolist() if len(failed) else ():
        if (multiple := _multiple(ran[:, i], failed[:, i])) > 1:
            yield Alignment(kernel, space.names[i], multiple)


def _needs(
    alignments: Sequence[Alignment], space: Space, kernels: Sequence[str]
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield each dimension's position and multiple, with a mask `[1, kernels]` of who needs it."""
    names = defaultdict(set)
    for kernel, dimension, multiple in alignments:
        names[space.names.index(dimension), multiple].add(kernel)
    for (position, multiple), own in names.items():
        yield position, multiple, np.array([[name in own for name in kernels]])


def are_aligned(
    alignments: Sequence[Alignment], space: Space, kernels: Sequence[str], problem: Sequence[Number]
) -> Number:
    """Return whether each pair is aligned, for an array `[rows, 1]` of each dimension."""
    verdict: Number = np.ones((1, len(kernels)), bool)
    for position, multiple, needs in _needs(alignments, space, kernels):
        verdict = verdict & ((problem[position] % multiple == 0) | ~needs)
    return verdict


def hidden_by_clamp(
    alignments: Sequence[Alignment], space: Space, kernels: Sequence[str], sizes: np.ndarray
) -> np.ndarray:
    """Return the pairs `[sizes, kernels]` whose alignment Tensile's network cannot see."""
    hidden = np.zeros((len(sizes), len(kernels)), bool)
    for position, _, needs in _needs(alignments if space.is_gemm else (), space, kernels):
        hidden |= (sizes[:, position, None] >= CLAMP[position]) & needs
    return hidden
