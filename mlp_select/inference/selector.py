"""The selector: a network, the kernels that it chooses among, and the runtime's way of choosing."""

import dataclasses
import operator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jax
import numpy as np

from mlp_select.errors import InputError, quote
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.predicates import ANY_SIZE, stack
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import INT32_MAX, as_int32, as_sizes, label
from mlp_select.inference import pick_rule
from mlp_select.inference.batched import RowFunction, over_sizes
from mlp_select.inference.metadata import Metadata
from mlp_select.inference.numpy_pick import SinglePicker
from mlp_select.inference.provenance import Provenance
from mlp_select.network.ranges import Ranges
from mlp_select.network.weights import Network, scores

_Arrays = tuple[Network, Ranges | None, pick_rule.KernelArrays]


def _logits(arrays: _Arrays, sizes: jax.Array) -> jax.Array:
    network, ranges, _ = arrays
    return scores(network, sizes, ranges).T


def _pick(arrays: _Arrays, sizes: jax.Array) -> jax.Array:
    network, ranges, kernels = arrays
    return pick_rule.pick(scores(network, sizes, ranges), kernels, sizes)


@cache
def _top_k(k: int) -> RowFunction:
    def top_k(arrays: _Arrays, sizes: jax.Array) -> jax.Array:
        network, ranges, kernels = arrays
        return pick_rule.top_k(scores(network, sizes, ranges), kernels, sizes, k)

    return top_k


@dataclass(frozen=True, eq=False, repr=False)
class Selector:
    """An immutable pytree whose leaves are the network's weights.

    `logits`, `pick` and `top_k` take sizes `[..., (M, N, batch, K)]`. They are jitted, and work
    under a caller's `jit`, `vmap` and `grad`.

    `kernels` and `table` give each logit's kernel name and solution index. `pick` and `top_k`
    return solution indices. In a selector that we trained, these are the logits' positions.

    With `ranges`, sizes past Tensile's clamp get other biases. `replace(ranges=None)` is the plain
    network, which is what `library.yaml` and a logic file hold.
    """

    network: Network
    solutions: tuple[Kernel, ...]
    table: tuple[int, ...] = ()
    problem: Problem = dataclasses.field(default_factory=Problem)
    metadata: Metadata = dataclasses.field(default_factory=Metadata)
    provenance: Provenance = dataclasses.field(default_factory=Provenance)
    ranges: Ranges | None = None

    def __post_init__(self) -> None:
        if not self.table:
            object.__setattr__(self, "table", tuple(range(len(self.solutions))))
        if len(self.table) != len(self.solutions):
            raise InputError(f"{len(self.solutions)} kernels, but a table of {len(self.table)}")

    @property
    def device(self) -> Device:
        return self.problem.device

    @cached_property
    def kernels(self) -> tuple[str, ...]:
        return tuple(kernel.name for kernel in self.solutions)

    def logits(self, sizes: Any) -> jax.Array:
        """The network's scores, `[..., kernels]`."""
        return over_sizes(_logits, self._arrays, sizes)

    def pick(self, sizes: Any) -> jax.Array:
        """The solution that the runtime would launch, `[...]`; -1 where none accepts the size.

        If the top score's kernel rejects the size, this is not the runner-up but a kernel from
        early in the table. Like the runtime, it ignores the workspace limit.
        """
        return over_sizes(_pick, self._arrays, sizes)

    def top_k(self, sizes: Any, k: int) -> jax.Array:
        """The best-scored solutions that can run each size, `[..., k]`, padded with -1.

        A `k` above the number of kernels is reduced to it.
        """
        if k < 1:
            raise InputError(f"k must be at least 1, found {k}")
        return over_sizes(_top_k(min(k, len(self.table))), self._arrays, sizes)

    def select(self, m: int, n: int, k: int, *, batch: int = 1) -> str:
        """The name of the kernel that `pick` gives for one size, without the cost of a JAX call."""
        size = (m, n, batch, k)
        plain = type(m) is type(n) is type(k) is type(batch) is int
        if not (plain and min(size) > 0 and max(size) <= INT32_MAX):
            size = _plain_size(size)
        box = None if self.ranges is None else self.ranges.box_of(size)
        position = self._singles[box].position(size)
        if position is None:
            position = int(logit_positions(self, self.pick(size)))
        if position == pick_rule.NONE:
            raise InputError(f"no kernel accepts the size {label((m, n, batch, k))}")
        return self.kernels[position]

    def name(self, index: Any) -> str:
        """The kernel name for a solution index from `pick` or `top_k`."""
        if (position := int(logit_positions(self, index))) == pick_rule.NONE:
            raise InputError(f"no solution has the index {quote(int(index))}")
        return self.kernels[position]

    def replace(self, **changes: Any) -> "Selector":
        """A copy with other fields, such as `network` or `metadata`.

        Another `network` comes without the ranges and the encoder that belonged to this one.
        """
        if "network" in changes:
            provenance = dataclasses.replace(self.provenance, encoder_blocks=None)
            changes = {"ranges": None, "provenance": provenance, **changes}
        return dataclasses.replace(self, **changes)

    @cached_property
    def _order(self) -> list[int]:
        return np.argsort(self.table).tolist()

    @cached_property
    def _arrays(self) -> _Arrays:
        rules = [kernel.rule for kernel in self.solutions]
        stacked = stack(rules) if set(rules) != {ANY_SIZE} else None
        table, order = np.array(self.table, np.int32), np.array(self._order, np.int32)
        with jax.ensure_compile_time_eval():  # a caller's trace must not get into the cache
            return jax.device_put(
                (self.network, self.ranges, pick_rule.KernelArrays(table, order, stacked))
            )

    @cached_property
    def _singles(self) -> dict[int | None, SinglePicker]:
        """For the plain network, and for each range."""
        rules = [ANY_SIZE if x.rule == ANY_SIZE else x.rule for x in self.solutions]
        network, ranges = jax.device_get((self.network, self.ranges))
        networks: dict[int | None, Network] = {None: network}
        if ranges is not None:
            networks.update((box, ranges.folded(network, box)) for box in range(len(ranges.boxes)))
        return {box: SinglePicker(x, rules, self._order) for box, x in networks.items()}

    def __repr__(self) -> str:
        return f"Selector({len(self.solutions)} kernels, {self.problem})"


def _plain_size(size: tuple[Any, ...]) -> Any:
    """Python ints within int32, from any other way to give a size."""
    try:
        plain = tuple(map(operator.index, size))
        if min(plain) > 0 and max(plain) <= INT32_MAX:
            return plain
    except TypeError:
        pass
    return tuple(as_int32(as_sizes(size)).tolist())


def logit_positions(selector: Selector, indices: Any) -> np.ndarray:
    """The logit of each solution index, and -1 for an index that is not in the table."""
    table, order, indices = np.array(selector.table), np.array(selector._order), np.asarray(indices)
    positions = order[np.searchsorted(table[order], indices).clip(max=len(table) - 1)]
    return np.where(table[positions] == indices, positions, pick_rule.NONE)


jax.tree_util.register_dataclass(
    Selector,
    data_fields=["network", "ranges"],
    meta_fields=["solutions", "table", "problem", "metadata", "provenance"],
)
