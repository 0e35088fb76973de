"""A selector's `logits`, `pick` and `top_k` in JAX, for any number of problems.

Problems on the host are cut into chunks and padded to one of a few lengths. So memory does not grow
with problems times kernels, and the number of compiles is bounded. Large batches are split over the
local devices.

A constructed encoder is nearly all zeros, and on a CPU skipping them makes `pick` 1.6 times as fast
for a network of 7,000 multiply-adds. A unit of such a sparse block is a short sum of weighted rows
of `[units, problems]`. Units with about as many terms form a group, which XLA turns into one
vectorised loop. Writing out each unit apart is hardly faster, and takes up to three times as long
to compile.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from mlp_select.model.network import (
    Array,
    Block,
    Layer,
    Network,
    Ops,
    Ranges,
    features_read,
    joined,
    layers_of,
    run_layers,
    without_unused_units,
)
from mlp_select.model.pick import NONE, Choices, pick_positions
from mlp_select.model.pytrees import is_traced
from mlp_select.problems.constraints import Validity
from mlp_select.problems.predicates import ANY_SIZE, Rule, can_run, passes, stack
from mlp_select.problems.sizes import as_int32
from mlp_select.problems.space import Space

# Activations are `[units, ...]`. The layers are narrow and the problems many, so this layout fills
# a CPU's vector lanes whatever the widths. Products use the highest precision, because the
# default of GPUs and TPUs changes picks.
UNITS_FIRST = Ops(
    jnp,
    stack=jnp.stack,
    matmul=lambda x, kernel: jnp.tensordot(kernel.T, x, axes=1, precision="highest"),
    broadcast=lambda vector, x: jax.lax.broadcast_in_dim(vector, x.shape, (0,)),
    relu=lambda x: jnp.where(x > 0, x, 0),  # One instruction, where `maximum` also tests for NaN.
)

# These are the most terms that a unit of each group has. More groups would pad less, but each
# is compiled apart.
_GROUP_LIMITS = (1, 2, 4, 8, 16, 64, 256)
# A term costs about as much as this many multiply-adds of a matrix product.
_TERM_COST = 4


class _UnitGroup(NamedTuple):
    """Units that are computed together. Term t of unit u is `weights[t, u] * x[rows[t, u]]`."""

    rows: Array  # [terms, units]
    weights: Array  # [terms, units], padded with zeros
    bias: Array  # [units]


class SparseBlock(NamedTuple):
    """A block as groups of units."""

    hidden: tuple[_UnitGroup, ...]  # These read the block's inputs.
    outputs: tuple[_UnitGroup, ...]  # These read its inputs, followed by its hidden units.

    @property
    def macs(self) -> int:
        """The multiply-adds that are done for one problem, padding included."""
        return sum(group.weights.size for group in (*self.hidden, *self.outputs))


def _grouped(layer: Layer) -> tuple[tuple[_UnitGroup, ...], np.ndarray]:
    """Return a layer's groups, and the positions of its outputs in the order of the groups."""
    terms = np.count_nonzero(layer.kernel, axis=0).clip(min=1)
    group_of = np.searchsorted(_GROUP_LIMITS, terms)
    groups = []
    for number in np.unique(group_of):
        units = group_of == number
        kernel = np.asarray(layer.kernel)[:, units]
        rows = np.argsort(kernel == 0, axis=0, kind="stable")[: terms[units].max()]
        weights = np.take_along_axis(kernel, rows, axis=0)
        groups.append(_UnitGroup(rows.astype(np.int32), weights, layer.bias[units]))
    return tuple(groups), np.argsort(group_of, kind="stable")


def _sparse(block: Block) -> tuple[SparseBlock, np.ndarray]:
    """Return a block's sparse form, and the order in which that gives the outputs."""
    hidden, order = _grouped(block.linear1)
    linear2 = Layer(block.linear2.kernel[order], block.linear2.bias)
    outputs, order = _grouped(joined(block._replace(linear2=linear2)))
    return SparseBlock(hidden, outputs), order


def _reading_in_order(network: Network, block: int, order: np.ndarray) -> Network:
    """Return the network in which a block, or else the last layer, has its inputs in `order`."""

    def reordered(layer: Layer) -> Layer:
        return Layer(layer.kernel[order], layer.bias)

    if block == len(blocks := list(network.blocks)):
        return network._replace(dense=reordered(network.dense))
    linear1, linear2, res = blocks[block]
    blocks[block] = Block(reordered(linear1), linear2, reordered(res))
    return network._replace(blocks=tuple(blocks))


def sparse_blocks(network: Network, most: int) -> tuple[tuple[SparseBlock, ...], Network]:
    """Return the sparse form of as many of the first blocks as are faster that way, up to `most`.

    Also return the network whose later layers read those blocks' outputs in their new order.
    """
    found = []
    for number in range(most):
        sparse, order = _sparse(block := network.blocks[number])
        longest = max(len(group.rows) for group in (*sparse.hidden, *sparse.outputs))
        is_faster = _TERM_COST * sparse.macs <= sum(layer.kernel.size for layer in block)
        if not is_faster or longest > _GROUP_LIMITS[-1]:
            break
        found.append(sparse)
        network = _reading_in_order(network, number + 1, order)
    return tuple(found), network


def _take(x: jax.Array, rows: Array) -> jax.Array:
    return x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _apply_group(group: _UnitGroup, x: jax.Array) -> jax.Array:
    total = jnp.asarray(group.bias[:, None])
    for rows, weights in zip(group.rows, group.weights, strict=True):
        total += weights[:, None] * _take(x, rows)
    return UNITS_FIRST.relu(total)


def apply_sparse_block(block: SparseBlock, x: jax.Array) -> jax.Array:
    """Apply a block to activations `[inputs, problems]`, and return `[outputs, problems]`."""
    # Without the barriers, XLA computes a unit anew for each term that reads it.
    x = jax.lax.optimization_barrier(x)
    hidden = [_apply_group(group, x) for group in block.hidden]
    units = jax.lax.optimization_barrier(jnp.concatenate([x, *hidden]))
    outputs = jnp.concatenate([_apply_group(group, units) for group in block.outputs])
    return jax.lax.optimization_barrier(outputs)


# This takes a pytree of arrays and problems `[rows, dimensions]`, and returns `[rows, ...]`.
RowFunction = Callable[[Any, jax.Array], jax.Array]

# A CPU takes this many rows through the network at once, so the activations stay in its cache.
# With a quarter as many, a small network took 1.4 times as long. It is not a power of two, because
# 512 took a quarter longer than 496.
_CPU_STEP = 2032
_LENGTHS = (16, 128, 1008, 2 * _CPU_STEP, 16 * _CPU_STEP)  # Rows in one device's call.
_MOST_ON_ONE_DEVICE = _LENGTHS[2]
_ROWS = "rows"
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # A CPU with narrower ones uses those.


def _in_steps(function: RowFunction, arrays: object, sizes: jax.Array) -> jax.Array:
    rows = sizes.shape[0]
    step = _CPU_STEP if jax.default_backend() == "cpu" else _LENGTHS[-1]
    if not isinstance(rows, int) or rows <= step:  # Under `jax.export`, a shape can be symbolic.
        return function(arrays, sizes)
    padded = jnp.pad(sizes, ((0, -rows % step), (0, 0)), constant_values=1)
    steps = padded.reshape(-1, step, sizes.shape[1])
    results = jax.lax.map(lambda part: function(arrays, part), steps)
    return results.reshape(-1, *results.shape[2:])[:rows]


@cache
def _compiled(
    function: RowFunction, mesh: Mesh | None, *, is_outermost: bool = False
) -> Callable[[object, Array], jax.Array]:
    def run(arrays: object, sizes: jax.Array) -> jax.Array:
        return _in_steps(function, arrays, sizes)

    if mesh is None:  # Only the outermost `jit` may have options.
        return jax.jit(run, compiler_options=_WIDE_VECTORS if is_outermost else None)
    whole, split = PartitionSpec(), PartitionSpec(_ROWS)
    return jax.jit(jax.shard_map(run, mesh=mesh, in_specs=(whole, split), out_specs=split))


def _start(
    function: RowFunction, arrays: object, sizes: np.ndarray, length: int, shares: int
) -> jax.Array:
    """Dispatch one chunk, padded to `length` and split over `shares` devices."""
    padded = np.ones((length, sizes.shape[1]), np.int32)
    padded[: len(sizes)] = as_int32(sizes)
    if shares == 1:
        return _compiled(function, None, is_outermost=True)(arrays, padded)
    mesh = Mesh(np.array(jax.local_devices()), (_ROWS,))
    whole = jax.device_put(arrays, NamedSharding(mesh, PartitionSpec()))
    split = jax.device_put(padded, NamedSharding(mesh, PartitionSpec(_ROWS)))
    return _compiled(function, mesh)(whole, split)


def _on_host(function: RowFunction, arrays: object, sizes: np.ndarray) -> np.ndarray:
    shares = jax.local_device_count() if len(sizes) > _MOST_ON_ONE_DEVICE else 1
    length = shares * next((x for x in _LENGTHS if x * shares >= len(sizes)), _LENGTHS[-1])

    def run(start: int) -> np.ndarray:
        part = sizes[start : start + length]
        with jax.core.eval_context():  # All is known, so compute it even inside a caller's `jit`.
            return np.asarray(_start(function, arrays, part, length, shares))[: len(part)]

    if len(sizes) <= length:
        return run(0)
    # XLA cannot spread products this small over the cores, but it runs whole chunks side by side.
    # With several devices, one chunk keeps them all busy.
    with ThreadPoolExecutor(os.cpu_count() if shares == 1 else 1) as pool:
        return np.concatenate(list(pool.map(run, range(0, len(sizes), length))))


def over_sizes(function: RowFunction, arrays: object, sizes: Array) -> jax.Array:
    """Apply `function` to problems `[..., dimensions]`: checked NumPy arrays, or traced ones."""
    result: Array
    rows = sizes.reshape(-1, sizes.shape[-1])
    if not isinstance(rows, np.ndarray):
        result = _compiled(function, None)(arrays, rows)
    elif is_traced(arrays):
        result = _compiled(function, None)(arrays, jnp.asarray(as_int32(rows)))
    else:
        result = _on_host(function, arrays, rows)
    return jax.device_put(result.reshape((*sizes.shape[:-1], *result.shape[1:])))


# From this many problems on, a CPU skips the zeros of the first blocks. That code is compiled for
# one network only, while all networks of the same widths share the plain code.
_MANY_SIZES = 100_000
_MOST_UNROLLED = 64  # That code also has a step for each kernel, if there are no more than this.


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
    validity: Validity | None = field(metadata={"static": True})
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


def _argmax(scores: jax.Array, *, is_unrolled: bool) -> jax.Array:
    """Return the argmax of `[kernels, rows]`, in a way that a CPU vectorises, unlike `argmax`."""
    if is_unrolled:  # This is one pass and not three, but takes longer to compile.
        best, position = scores[0], jnp.zeros(scores.shape[1], jnp.float32)
        for kernel, own in enumerate(scores[1:], start=1):
            best, position = (
                jnp.where(own > best, own, best),
                jnp.where(own > best, kernel, position),
            )
        return jax.lax.optimization_barrier(position).astype(jnp.int32)
    positions = jax.lax.broadcasted_iota(jnp.float32, scores.shape, 0)
    is_top = scores == scores.max(axis=0, keepdims=True)
    return jnp.where(is_top, positions, len(scores) - 1).min(axis=0).astype(jnp.int32)


def _scores(arrays: _Arrays, problems: jax.Array) -> jax.Array:
    """Return the logits as `[kernels, rows]`."""
    dimensions = arrays.space.split(problems, jnp)
    features = arrays.space.features(dimensions, jnp)
    for position in arrays.unread_features:  # Any values will do, and XLA drops the formula.
        features[position] = features[0]
    layers = layers_of(arrays.network, UNITS_FIRST, arrays.ranges, dimensions)
    layers[1 : 1 + len(arrays.sparse)] = [partial(apply_sparse_block, x) for x in arrays.sparse]
    return run_layers(layers, jnp.stack(features))


def _is_valid(space: Space, problems: jax.Array) -> jax.Array:
    return space.is_valid(problems.astype(jnp.promote_types(problems.dtype, jnp.int32)))


def _meets_constraints(arrays: _Arrays, problems: jax.Array) -> jax.Array | bool:
    """Return whether each kernel meets the constraints at each problem, as `[rows, kernels]`."""
    if arrays.validity is None:
        return True
    dimensions = list(problems.astype(jnp.int32).T[:, :, None])
    with jax.enable_x64(True):  # A product of two dimensions does not fit in 32 bits.
        return arrays.validity(dimensions)


def _indices(arrays: _Arrays, positions: jax.Array, is_valid: jax.Array) -> jax.Array:
    return jnp.where(is_valid & (positions != NONE), arrays.table[positions], NONE)


def _logits(arrays: _Arrays, problems: jax.Array) -> jax.Array:
    return _scores(arrays, problems).T


def _pick(arrays: _Arrays, problems: jax.Array) -> jax.Array:
    scores = jax.lax.stop_gradient(_scores(arrays, problems))
    valid = _meets_constraints(arrays, problems)
    if arrays.validity is not None:
        scores = jnp.where(jnp.transpose(valid), scores, -jnp.inf)
    positions = top = _argmax(
        scores, is_unrolled=bool(arrays.sparse) and len(scores) <= _MOST_UNROLLED
    )

    def with_fallback() -> jax.Array:
        accepts = passes(*_rules_and_sizes(arrays, problems)) & valid
        return pick_positions(scores.T, accepts, arrays.order, jnp)[:, 0].astype(jnp.int32)

    if arrays.conditions is not None:
        # The top score nearly always accepts its size, and then no other kernel is checked.
        accepted = passes(_rule_of(arrays.conditions, top), tuple(problems.astype(jnp.int32).T))
        positions = jax.lax.cond(accepted.all(), lambda: top, with_fallback)
    if arrays.validity is not None:
        positions = jnp.where(jnp.any(valid, axis=1), positions, NONE)
    return _indices(arrays, positions, _is_valid(arrays.space, problems))


@cache
def _top_k(k: int) -> RowFunction:
    def top_k(arrays: _Arrays, problems: jax.Array) -> jax.Array:
        logits = jnp.where(
            _meets_constraints(arrays, problems), _logits(arrays, problems), -jnp.inf
        )
        if arrays.conditions is not None:
            logits = jnp.where(can_run(*_rules_and_sizes(arrays, problems)), logits, -jnp.inf)
        best, positions = jax.lax.top_k(logits, k)
        positions = jnp.where(best == -jnp.inf, NONE, positions)
        return _indices(arrays, positions, _is_valid(arrays.space, problems)[:, None])

    return top_k


class JaxPicker:
    """A selector's arrays on the device, and the jitted functions of them."""

    def __init__(self, network: Network, space: Space, ranges: Ranges | None, choices: Choices):
        table, order, rules, validity = choices
        arrays = _Arrays(network, ranges, table, order, _conditions(rules), space, validity)
        with jax.ensure_compile_time_eval():  # A caller's trace must not get into the cache.
            self._arrays = jax.device_put(arrays)

    @cached_property
    def _without_zeros(self) -> _Arrays:
        weights = jax.device_get((self._arrays.network, self._arrays.ranges))
        network, ranges = without_unused_units(*weights)
        sparse, network = sparse_blocks(network, ranges.block if ranges else len(network.blocks))
        arrays = replace(
            self._arrays,
            network=network,
            ranges=ranges,
            sparse=sparse,
            unread_features=tuple(np.flatnonzero(~features_read(network)).tolist()),
        )
        with jax.ensure_compile_time_eval():
            return jax.device_put(arrays)

    def _run(self, function: RowFunction, problems: ArrayLike) -> jax.Array:
        space = self._arrays.space
        given = jnp.asarray(problems) if is_traced(problems) else _checked(space, problems)
        space.check_shape(given.shape)
        many = isinstance(given, np.ndarray) and given[..., 0].size >= _MANY_SIZES
        is_sparse = many and jax.default_backend() == "cpu" and not is_traced(self._arrays)
        result = over_sizes(function, self._without_zeros if is_sparse else self._arrays, given)
        if (
            (validity := self._arrays.validity)
            and function is not _logits
            and not is_traced(result)
        ):
            rows = np.reshape(given, (-1, given.shape[-1]))
            indices = np.asarray(result).reshape(len(rows), -1 if len(rows) else 1)
            validity.check(rows[indices[:, 0] == NONE])
        return result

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
