"""Tensile's rule for going from logits to a kernel, for NumPy, JAX and ONNX alike.

The runtime lists the kernels by ascending solution index. It brings the top score to the front by
swapping position 0 with every later position that beats it, and takes the first entry that accepts
the size. The rest of the list is not sorted.

So the top score wins if it accepts the size. Otherwise only the first two accepting kernels of the
original list matter. The first of them is taken, unless it still holds position 0 when the second
is reached: then it is swapped to a place behind the second, and the second is taken.

Where no kernel has size conditions, as in every space but Tensile's, this is a plain argmax.
`exporters/c_header.h.jinja` repeats the rule in C.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mlp_select.model.network import Tensor
from mlp_select.problems.predicates import ANY_SIZE, Rule

NONE = -1  # The pick for a problem that no kernel can run.


def runtime_order(table: Sequence[int]) -> np.ndarray:
    """Return the positions of the logits in the order of the runtime's list."""
    return np.argsort(table).astype(np.int32)


class Choices(NamedTuple):
    """What the rule needs to know about a selector's kernels, in the order of the logits."""

    table: np.ndarray  # Each kernel's solution index.
    order: np.ndarray  # The positions of the kernels in the order of the runtime's list.
    rules: tuple[Rule, ...]  # Each kernel's size conditions, or nothing if no kernel has any.


def choices_of(table: Sequence[int], rules: Sequence[Rule]) -> Choices:
    """Return the choices among kernels with these solution indices and size conditions."""
    conditions = tuple(rules) if set(rules) - {ANY_SIZE} else ()
    return Choices(np.array(table, np.int32), runtime_order(table), conditions)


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
