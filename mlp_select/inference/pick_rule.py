"""From logits to kernels, the way Tensile's runtime does it. Logits are `[kernels, rows]`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mlp_select.gemm.predicates import Rule, can_run, passes
from mlp_select.network.weights import Array

NONE = -1


class KernelArrays(NamedTuple):
    """The kernels as arrays, in logit order."""

    table: Array  # each one's solution index
    order: Array  # the logits by ascending solution index: the runtime's list
    rules: Rule | None  # None if every kernel accepts every size


def _walk(logits: jax.Array, order: Array, accepts: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The top logit if it is accepted, and otherwise the runtime's fallback.

    The runtime brings the top score to the front by swapping position 0 with every later one that
    beats it, then takes the first entry that passes. After those swaps a position holds its own
    kernel, or the leader that this kernel displaced. The rest of the list is not sorted.
    """
    order = jnp.asarray(order)
    State = tuple[jax.Array, jax.Array, jax.Array, jax.Array]

    def next_position(state: State) -> State:
        position, leader, lead, result = state
        own = order[position]
        score = logits[own]
        entry = jnp.where(score > lead, leader, own)
        result = jnp.where((result == NONE) & accepts(entry), entry, result)
        return position + 1, jnp.where(score > lead, own, leader), jnp.maximum(score, lead), result

    def unfinished(state: State) -> jax.Array:
        return (state[0] < len(order)) & jnp.any(state[3] == NONE)

    top = _top(logits)
    first = jnp.zeros_like(top) + order[0]
    start = (jnp.int32(1), first, logits[order[0]], jnp.where(accepts(top), top, NONE))
    return jax.lax.while_loop(unfinished, next_position, start)[3]


def _top(logits: jax.Array) -> jax.Array:
    """`argmax` as two plain reductions, which XLA vectorises on a CPU."""
    positions = jax.lax.broadcasted_iota(jnp.float32, logits.shape, 0)
    is_top = logits == logits.max(axis=0, keepdims=True)
    return jnp.where(is_top, positions, len(logits) - 1).min(axis=0).astype(jnp.int32)


def walk_one(logits: Sequence[float], order: Sequence[int], accepts: Callable[[int], bool]) -> int:
    """The fallback of `_walk` for one size, in plain Python."""
    leader = order[0]
    for entry in order[1:]:
        if logits[entry] > logits[leader]:
            entry, leader = leader, entry
        if accepts(entry):
            return entry
    return NONE


def _indices(solutions: KernelArrays, positions: jax.Array) -> jax.Array:
    return jnp.where(positions == NONE, NONE, jnp.asarray(solutions.table)[positions])


def pick(logits: jax.Array, solutions: KernelArrays, sizes: jax.Array) -> jax.Array:
    """The solution that the runtime launches for each of `sizes` `[rows, 4]`, or -1 for none."""
    logits = jax.lax.stop_gradient(logits)
    if solutions.rules is None:
        return jnp.asarray(solutions.table)[_top(logits)]
    size = tuple(sizes.astype(jnp.int32).T)

    def accepts(kernel: jax.Array) -> jax.Array:
        return passes(jax.tree.map(lambda x: jnp.asarray(x)[kernel], solutions.rules), size)

    return _indices(solutions, _walk(logits, solutions.order, accepts))


def top_k(logits: jax.Array, solutions: KernelArrays, sizes: jax.Array, k: int) -> jax.Array:
    """The `k` best-scored solutions that can run each size, padded with -1."""
    logits = logits.T
    if solutions.rules is not None:
        rules = jax.tree.map(lambda x: jnp.asarray(x)[None], solutions.rules)
        runs = can_run(rules, tuple(sizes.astype(jnp.int32).T[:, :, None]))
        logits = jnp.where(runs, logits, -jnp.inf)
    scores, positions = jax.lax.top_k(logits, k)
    return _indices(solutions, jnp.where(scores == -jnp.inf, NONE, positions))
