"""The selector: a network, the kernels that it chooses among, and the runtime's way of choosing."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, SupportsInt

import numpy as np

from mlp_select.errors import InputError, quote
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import INT32_MAX, Size, as_int32, as_sizes, label
from mlp_select.inference.metadata import Metadata
from mlp_select.inference.pick_rule import NONE
from mlp_select.inference.provenance import Provenance
from mlp_select.inference.single_pick import SinglePicker
from mlp_select.network.pytrees import pytree
from mlp_select.network.ranges import Ranges
from mlp_select.network.weights import Network

if TYPE_CHECKING:
    import jax
    from numpy.typing import ArrayLike

    from mlp_select.inference.jax_pick import JaxPicker


@pytree("network", "ranges")
@dataclass(frozen=True, eq=False, repr=False)
class Selector:
    """An immutable pytree whose leaves are the network's weights.

    `logits`, `pick` and `top_k` take sizes `[..., (M, N, batch, K)]`. They are jitted, and work
    under a caller's `jit`, `vmap` and `grad`. `select` takes one size, and does not import JAX.

    `kernels` and `table` give each logit's kernel name and solution index. `pick` and `top_k`
    return solution indices. In a selector that we trained, these are the logits' positions.

    With `ranges`, sizes past Tensile's clamp get other biases. `replace(ranges=None)` is the plain
    network, which is what `library.yaml` and a logic file hold.

    `ms.fit`, `ms.train` and `ms.load` give selectors. This one is made by hand: it scores one
    kernel with a constant, and the other with M, which is the first of the 12 features.

    >>> import mlp_select as ms
    >>> from mlp_select.network.weights import Layer
    >>> kernel = np.zeros((12, 2), np.float32)
    >>> kernel[0, 1] = 1
    >>> dense = Layer(kernel, bias=np.float32([100, 0]))
    >>> network = ms.Network(np.zeros(12, np.float32), np.ones(12, np.float32), (), dense)
    >>> selector = ms.Selector(network, (ms.Kernel("small"), ms.Kernel("large")))
    >>> selector.select(m=4096, n=64, k=64)
    'large'
    >>> selector.pick([[32, 64, 1, 64], [4096, 64, 1, 64]]).tolist()
    [0, 1]
    >>> selector.top_k([32, 64, 1, 64], 2).tolist()
    [0, 1]
    >>> selector.logits([32, 64, 1, 64]).tolist()
    [100.0, 32.0]
    >>> import jax
    >>> index = jax.jit(ms.Selector.pick)(selector, np.array([4096, 64, 1, 64]))
    >>> selector.name(index)
    'large'
    """

    has_network: ClassVar[bool] = True  # a `Library` has tables in its place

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

    def logits(self, sizes: ArrayLike) -> jax.Array:
        """The network's scores, `[..., kernels]`, in the order of `kernels`.

        A higher score is a better kernel. Scores take no account of which kernels can run a size.
        """
        return self._in_jax.logits(sizes)

    def pick(self, sizes: ArrayLike) -> jax.Array:
        """The solution that the runtime would launch, `[...]`; -1 where none accepts the size.

        If the top score's kernel rejects the size, this is not the runner-up but a kernel from
        early in the table. Like the runtime, it ignores the workspace limit.
        """
        return self._in_jax.pick(sizes)

    def top_k(self, sizes: ArrayLike, k: int) -> jax.Array:
        """The best-scored solutions that can run each size, `[..., k]`, padded with -1.

        A `k` above the number of kernels is reduced to it.
        """
        if k < 1:
            raise InputError(f"k must be at least 1, found {k}")
        return self._in_jax.top_k(sizes, min(k, len(self.table)))

    def select(self, m: int, n: int, k: int, *, batch: int = 1) -> str:
        """The name of the kernel that `pick` gives for one size, computed in NumPy.

        Where two scores agree to the last few bits, rounding can make it the other of the two.
        """
        size = (m, n, batch, k)
        plain = type(m) is type(n) is type(k) is type(batch) is int
        if not (plain and min(size) > 0 and max(size) <= INT32_MAX):
            size = _plain_size(size)
        box = None if self.ranges is None else self.ranges.box_of(size)
        position = self._single.position(size, box)
        if position == NONE:
            raise InputError(f"no kernel accepts the size {label((m, n, batch, k))}")
        return self.kernels[position]

    def name(self, index: SupportsInt) -> str:
        """The kernel name for a solution index from `pick` or `top_k`."""
        if (position := int(logit_positions(self, int(index)))) == NONE:
            raise InputError(f"no solution has the index {quote(int(index))}")
        return self.kernels[position]

    def replace(self, **changes: Any) -> Selector:
        """A copy with other fields, such as `network` or `metadata`.

        Another `network` comes without the ranges and the encoder that belonged to this one.
        """
        if "network" in changes:
            provenance = dataclasses.replace(self.provenance, encoder_blocks=None)
            changes = {"ranges": None, "provenance": provenance, **changes}
        return dataclasses.replace(self, **changes)

    @cached_property
    def _in_jax(self) -> JaxPicker:
        from mlp_select.inference.jax_pick import JaxPicker

        rules = [kernel.rule for kernel in self.solutions]
        return JaxPicker(self.network, self.ranges, rules, self.table)

    @cached_property
    def _single(self) -> SinglePicker:
        rules = [kernel.rule for kernel in self.solutions]
        return SinglePicker(self.network, self.ranges, rules, self.table)

    def __getstate__(self) -> dict[str, object]:
        """Without the caches, which would make unpickling import JAX."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        return f"Selector({len(self.solutions)} kernels, {self.problem})"


def _plain_size(size: Size) -> Size:
    """Python ints within int32, from any other way to give a size."""
    m, n, batch, k = as_int32(as_sizes(size)).tolist()
    return m, n, batch, k


def logit_positions(selector: Selector, indices: ArrayLike) -> np.ndarray:
    """The logit of each solution index, and -1 for an index that is not in the table."""
    table, indices = np.array(selector.table), np.asarray(indices)
    order = np.argsort(table)
    positions = order[np.searchsorted(table[order], indices).clip(max=len(table) - 1)]
    return np.where(table[positions] == indices, positions, NONE)
