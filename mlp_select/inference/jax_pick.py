"""`logits`, `pick` and `top_k` in JAX. Inside this module, logits are `[kernels, rows]`."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mlp_select.gemm.predicates import ANY_SIZE, Rule, can_run, passes, stack
from mlp_select.gemm.sizes import as_sizes
from mlp_select.inference.batched import RowFunction, is_traced, over_sizes
from mlp_select.inference.pick_rule import NONE, runtime_order
from mlp_select.network.forward import scores
from mlp_select.network.ranges import Ranges
from mlp_select.network.sparse_forward import SparseBlock, sparse_blocks
from mlp_select.network.sparsity import without_unused_units
from mlp_select.network.weights import Array, Network

# From this many sizes on, a CPU skips the zeros of the first blocks. That code fits one network
# only, while all networks of the same widths share the plain code.
_MANY_SIZES = 100_000


class _Arrays(NamedTuple):
    network: Network
    ranges: Ranges | None
    table: jax.Array  # each logit's solution index
    order: jax.Array  # the logits in the order of the runtime's list
    rules: Rule | None  # from `_conditions`
    sparse: tuple[SparseBlock, ...] = ()


def _conditions(rules: Sequence[Rule]) -> Rule | None:
    """The rules as arrays, with None for a number that no kernel sets, or if none sets any."""
    if set(rules) == {ANY_SIZE}:
        return None
    return jax.tree.map(lambda x, unset: x if (x != unset).any() else None, stack(rules), ANY_SIZE)


def _rule_of(conditions: Rule | None, kernels: Array) -> Rule:
    """The numbers that no kernel sets are constants, so their slow divisions are compiled away."""
    return jax.tree.map(lambda unset, x: unset if x is None else x[kernels], ANY_SIZE, conditions)


def _top(logits: jax.Array) -> jax.Array:
    """`argmax` as two plain reductions, which XLA vectorises on a CPU."""
    positions = jax.lax.broadcasted_iota(jnp.float32, logits.shape, 0)
    is_top = logits == logits.max(axis=0, keepdims=True)
    return jnp.where(is_top, positions, len(logits) - 1).min(axis=0).astype(jnp.int32)


def _walk(
    logits: jax.Array, order: jax.Array, accepts: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """`pick_rule.pick_one` for many sizes: the runtime's swaps, for as long as a size has no pick.

    After its swap, a position holds its own kernel or the leader that this kernel displaced.
    """
    State = tuple[jax.Array, jax.Array, jax.Array, jax.Array]

    def next_position(state: State) -> State:
        position, leader, lead, result = state
        last = position == len(order)  # one step more tries a leader that only tied with the top
        own = order[jnp.minimum(position, len(order) - 1)]
        swaps = (logits[own] > lead) | last
        entry = jnp.where(swaps, leader, own)
        result = jnp.where((result == NONE) & accepts(entry), entry, result)
        return position + 1, jnp.where(swaps, own, leader), jnp.maximum(logits[own], lead), result

    def unfinished(state: State) -> jax.Array:
        position, _, _, result = state
        return (position <= len(order)) & jnp.any(result == NONE)

    top = _top(logits)
    first = jnp.zeros_like(top) + order[0]
    start = (jnp.int32(1), first, logits[order[0]], jnp.where(accepts(top), top, NONE))
    return jax.lax.while_loop(unfinished, next_position, start)[3]


def _indices(arrays: _Arrays, positions: jax.Array) -> jax.Array:
    return jnp.where(positions == NONE, NONE, arrays.table[positions])


def _logits(arrays: _Arrays, sizes: jax.Array) -> jax.Array:
    return scores(arrays.network, sizes, arrays.ranges, arrays.sparse).T


def _pick(arrays: _Arrays, sizes: jax.Array) -> jax.Array:
    logits = jax.lax.stop_gradient(scores(arrays.network, sizes, arrays.ranges, arrays.sparse))
    if arrays.rules is None:
        return arrays.table[_top(logits)]
    size = tuple(sizes.astype(jnp.int32).T)

    def accepts(kernel: jax.Array) -> jax.Array:
        return passes(_rule_of(arrays.rules, kernel), size)

    return _indices(arrays, _walk(logits, arrays.order, accepts))


@cache
def _top_k(k: int) -> RowFunction:
    def top_k(arrays: _Arrays, sizes: jax.Array) -> jax.Array:
        logits = _logits(arrays, sizes)
        if arrays.rules is not None:
            rules = _rule_of(arrays.rules, np.arange(len(arrays.table))[None])
            runs = can_run(rules, tuple(sizes.astype(jnp.int32).T[:, :, None]))
            logits = jnp.where(runs, logits, -jnp.inf)
        best, positions = jax.lax.top_k(logits, k)
        return _indices(arrays, jnp.where(best == -jnp.inf, NONE, positions))

    return top_k


class JaxPicker:
    """A selector's arrays on the device, and the jitted functions of them."""

    def __init__(
        self, network: Network, ranges: Ranges | None, rules: Sequence[Rule], table: Sequence[int]
    ) -> None:
        order = runtime_order(table)
        arrays = (network, ranges, np.array(table, np.int32), order, _conditions(rules))
        with jax.ensure_compile_time_eval():  # a caller's trace must not get into the cache
            self._arrays = _Arrays(*jax.device_put(arrays))

    @cached_property
    def _without_zeros(self) -> _Arrays:
        weights = jax.device_get((self._arrays.network, self._arrays.ranges))
        network, ranges = without_unused_units(*weights)
        sparse = sparse_blocks(network.blocks)
        with jax.ensure_compile_time_eval():
            network, ranges, sparse = jax.device_put((network, ranges, sparse))
        return self._arrays._replace(network=network, ranges=ranges, sparse=sparse)

    def _run(self, function: RowFunction, sizes: ArrayLike) -> jax.Array:
        given = jnp.asarray(sizes) if is_traced(sizes) else as_sizes(sizes)
        many = isinstance(given, np.ndarray) and given.size >= 4 * _MANY_SIZES
        if many and jax.default_backend() == "cpu" and not is_traced(self._arrays):
            return over_sizes(function, self._without_zeros, given)
        return over_sizes(function, self._arrays, given)

    def logits(self, sizes: ArrayLike) -> jax.Array:
        return self._run(_logits, sizes)

    def pick(self, sizes: ArrayLike) -> jax.Array:
        return self._run(_pick, sizes)

    def top_k(self, sizes: ArrayLike, k: int) -> jax.Array:
        return self._run(_top_k(k), sizes)
