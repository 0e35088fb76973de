"""A selector's `logits`, `pick` and `top_k` in JAX."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mlp_select.gemm.predicates import ANY_SIZE, Rule, can_run, passes, stack
from mlp_select.inference.batched import RowFunction, is_traced, over_sizes
from mlp_select.inference.pick_rule import NONE, pick_positions, runtime_order
from mlp_select.network.forward import Shortcuts, forward
from mlp_select.network.jax_ops import JAX_UNITS_FIRST
from mlp_select.network.ranges import Ranges
from mlp_select.network.sparse_forward import SparseBlock, apply_sparse_block, sparse_blocks
from mlp_select.network.sparsity import features_read, without_unused_units
from mlp_select.network.weights import Array, Network
from mlp_select.space.features import split_dimensions
from mlp_select.space.space import Space

# From this many problems on, a CPU skips the zeros of the first blocks. That code is compiled for
# one network only, while all networks of the same widths share the plain code.
_MANY_SIZES = 100_000


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Arrays:
    """What the jitted functions need of a selector. Unlike it, this has no kernel names."""

    network: Network
    ranges: Ranges | None
    table: Array  # Each logit's solution index.
    order: Array  # The logits in the order of the runtime's list.
    conditions: Rule | None  # See `_conditions`.
    space: Space = field(metadata={"static": True})
    sparse: tuple[SparseBlock, ...] = ()  # These stand in for the first blocks.
    unread_features: tuple[int, ...] = field(default=(), metadata={"static": True})


def _conditions(rules: Sequence[Rule]) -> Rule | None:
    """Stack the rules, with None for each number that no kernel sets. Return None if all are."""
    if set(rules) <= {ANY_SIZE}:
        return None
    return jax.tree.map(lambda x, unset: x if (x != unset).any() else None, stack(rules), ANY_SIZE)


def _rule_of(conditions: Rule | None, kernels: Array) -> Rule:
    """Return these kernels' rules. Unset numbers are constants, whose divisions XLA removes."""
    return jax.tree.map(lambda unset, x: unset if x is None else x[kernels], ANY_SIZE, conditions)


def _rules_and_sizes(arrays: _Arrays, sizes: jax.Array) -> tuple[Rule, tuple[jax.Array, ...]]:
    """Return the arguments with which a predicate gives `[rows, kernels]`."""
    rules = _rule_of(arrays.conditions, np.arange(len(arrays.table))[None])
    return rules, tuple(sizes.astype(jnp.int32).T[:, :, None])


def _argmax(scores: jax.Array) -> jax.Array:
    """Return the argmax of `[kernels, rows]`, in a way that a CPU vectorises, unlike `argmax`."""
    positions = jax.lax.broadcasted_iota(jnp.float32, scores.shape, 0)
    is_top = scores == scores.max(axis=0, keepdims=True)
    return jnp.where(is_top, positions, len(scores) - 1).min(axis=0).astype(jnp.int32)


def _scores(arrays: _Arrays, problems: jax.Array) -> jax.Array:
    """Return the logits as `[kernels, rows]`."""
    dimensions = split_dimensions(arrays.space, problems, jnp)
    blocks = [partial(apply_sparse_block, block) for block in arrays.sparse]
    shortcuts = Shortcuts(blocks, arrays.unread_features)
    return forward(
        arrays.network, arrays.space, dimensions, JAX_UNITS_FIRST, arrays.ranges, shortcuts
    )


def _is_valid(space: Space, problems: jax.Array) -> jax.Array:
    if space.is_gemm:  # A size has no upper limit, because it is clamped.
        return reduce(jnp.minimum, split_dimensions(space, problems, jnp)) >= 1
    return space.is_valid(problems.astype(jnp.promote_types(problems.dtype, jnp.int32)))


def _indices(arrays: _Arrays, positions: jax.Array, is_valid: jax.Array) -> jax.Array:
    return jnp.where(is_valid & (positions != NONE), arrays.table[positions], NONE)


def _logits(arrays: _Arrays, problems: jax.Array) -> jax.Array:
    return _scores(arrays, problems).T


def _pick(arrays: _Arrays, problems: jax.Array) -> jax.Array:
    scores = jax.lax.stop_gradient(_scores(arrays, problems))
    positions = top = _argmax(scores)

    def with_fallback() -> jax.Array:
        accepts = passes(*_rules_and_sizes(arrays, problems))
        return pick_positions(scores.T, accepts, arrays.order, jnp)[:, 0].astype(jnp.int32)

    if arrays.conditions is not None:
        # The top score nearly always accepts its size, and then no other kernel is checked.
        accepted = passes(_rule_of(arrays.conditions, top), tuple(problems.astype(jnp.int32).T))
        positions = jax.lax.cond(accepted.all(), lambda: top, with_fallback)
    return _indices(arrays, positions, _is_valid(arrays.space, problems))


@cache
def _top_k(k: int) -> RowFunction:
    def top_k(arrays: _Arrays, problems: jax.Array) -> jax.Array:
        logits = _logits(arrays, problems)
        if arrays.conditions is not None:
            logits = jnp.where(can_run(*_rules_and_sizes(arrays, problems)), logits, -jnp.inf)
        best, positions = jax.lax.top_k(logits, k)
        positions = jnp.where(best == -jnp.inf, NONE, positions)
        return _indices(arrays, positions, _is_valid(arrays.space, problems)[:, None])

    return top_k


class JaxPicker:
    """A selector's arrays on the device, and the jitted functions of them."""

    def __init__(
        self,
        network: Network,
        space: Space,
        ranges: Ranges | None,
        rules: Sequence[Rule],
        table: Sequence[int],
    ) -> None:
        indices, order = np.array(table, np.int32), runtime_order(table)
        arrays = _Arrays(network, ranges, indices, order, _conditions(rules), space)
        with jax.ensure_compile_time_eval():  # A caller's trace must not get into the cache.
            self._arrays = jax.device_put(arrays)

    @cached_property
    def _without_zeros(self) -> _Arrays:
        weights = jax.device_get((self._arrays.network, self._arrays.ranges))
        network, ranges = without_unused_units(*weights)
        arrays = replace(
            self._arrays,
            network=network,
            ranges=ranges,
            sparse=sparse_blocks(network.blocks),
            unread_features=tuple(np.flatnonzero(~features_read(network)).tolist()),
        )
        with jax.ensure_compile_time_eval():
            return jax.device_put(arrays)

    def _run(self, function: RowFunction, problems: ArrayLike) -> jax.Array:
        space = self._arrays.space
        given = jnp.asarray(problems) if is_traced(problems) else _checked(space, problems)
        space.check_shape(given.shape)
        many = isinstance(given, np.ndarray) and given[..., 0].size >= _MANY_SIZES
        if many and jax.default_backend() == "cpu" and not is_traced(self._arrays):
            return over_sizes(function, self._without_zeros, given)
        return over_sizes(function, self._arrays, given)

    def logits(self, problems: ArrayLike) -> jax.Array:
        return self._run(_logits, problems)

    def pick(self, problems: ArrayLike) -> jax.Array:
        return self._run(_pick, problems)

    def top_k(self, problems: ArrayLike, k: int) -> jax.Array:
        return self._run(_top_k(k), problems)


def _checked(space: Space, problems: ArrayLike) -> np.ndarray:
    """Check encoded problems. Encode those that come as a table or that hold a category's name."""
    if space.is_gemm or isinstance(problems, np.ndarray | jax.Array):
        return space.checked(problems)
    is_list = isinstance(problems, list | tuple)
    if is_list and all(type(x) not in (str, bool, dict) for x in np.array(problems, object).flat):
        return space.checked(problems)
    return space.rows(problems)
