"""`Selector`: a network, the kernels that it chooses among, and the space of its problems."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from mlp_select.errors import InputError, option, quote
from mlp_select.model.metadata import Metadata
from mlp_select.model.network import Network, Ranges
from mlp_select.model.pick import NONE, Choices, NumpyPicker, choices_of, encode_arguments
from mlp_select.model.pytrees import Pytree, is_traced
from mlp_select.problems.alignments import Alignment
from mlp_select.problems.constraints import Validity, as_constraints, check_names
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.kernel_list import KernelList
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import INT32_MAX
from mlp_select.problems.space import GEMM, Space

if TYPE_CHECKING:
    import jax
    from numpy.typing import ArrayLike

    from mlp_select.model.pick_jax import JaxPicker


@dataclass(frozen=True)
class Provenance:
    """The settings, data and scores of a fit. All are empty for a network that we did not train.

    Attributes:
        config: The settings of the fit.
        scores: The scores that `train` measured.
        curve: The efficiency that was lost on the training batches, from first to last.
        packed_sizes: `sizes` as bytes, which compare and hash where an array does not.
        packed_failed_sizes: `failed_sizes` as bytes.
        packed_timings: The measurements, as `data/packing.py` packs them.
        loss: The name of the user's own loss function, if there was one.
        encoder_blocks: How many of the first blocks were constructed, and not trained.
        masked: The excluded kernels that stay in the table but never win.
        overrides: What `deploy` must do at particular sizes. See `exporters/deploy/placement.py`.
        dimensions: The length of a row of `sizes`. A selector sets it from its space.
    """

    config: Mapping[str, Any] = field(default_factory=dict, hash=False)
    scores: Mapping[str, Any] = field(default_factory=dict, hash=False)
    curve: tuple[float, ...] = ()
    packed_sizes: bytes = field(default=b"", repr=False)
    packed_failed_sizes: bytes = field(default=b"", repr=False)
    packed_timings: bytes = field(default=b"", repr=False)
    loss: str = ""
    encoder_blocks: int | None = None
    masked: tuple[str, ...] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False, repr=False)
    dimensions: int = 4

    @property
    def sizes(self) -> np.ndarray:
        """The measured problems that the network was trained on, `[rows, dimensions]`."""
        return np.frombuffer(self.packed_sizes, np.int64).reshape(-1, self.dimensions)

    @property
    def failed_sizes(self) -> np.ndarray:
        """The problems that were tried, but at which no kernel got a timing."""
        return np.frombuffer(self.packed_failed_sizes, np.int64).reshape(-1, self.dimensions)


def pack_sizes(sizes: np.ndarray) -> bytes:
    """Return encoded problems as the bytes that a `Provenance` holds."""
    return np.asarray(sizes, np.int64).tobytes()


class Picker(Protocol):
    """Anything that picks kernels: a `Selector`, or a `Library`, which has no network."""

    @property
    def solutions(self) -> tuple[Kernel, ...]:
        """The kernels that it picks among."""

    @property
    def table(self) -> tuple[int, ...]:
        """The solution index of each kernel."""

    @property
    def problem(self) -> Problem:
        """The problem type and the GPU that it serves."""

    @property
    def space(self) -> Space:
        """The dimensions of its problems."""

    def pick(self, sizes: ArrayLike) -> Any:
        """Return a solution index for each problem, or -1 where there is none."""

    def name(self, index: ArrayLike) -> Any:
        """Return the name of the kernel with this solution index."""


def logit_positions(picker: Picker, indices: ArrayLike) -> np.ndarray:
    """Return the position of each solution index in `picker.table`, or -1 if it is not there."""
    table, indices = np.array(picker.table), np.asarray(indices)
    order = np.argsort(table)
    positions = order[np.searchsorted(table[order], indices).clip(max=len(table) - 1)]
    return np.where(table[positions] == indices, positions, NONE)


def names_of(indices: ArrayLike, name_of: Callable[[int], str]) -> Any:
    """Return the name for one solution index, or nested lists of names for an array of them.

    `name_of` raises a `KeyError` for an index that no kernel has.
    """
    if is_traced(indices):
        raise InputError("a traced index has no name yet; return it from `jit`, and name it then")
    given = np.asarray(indices)
    if given.size and given.dtype.kind not in "iu":
        raise InputError(f"a solution index must be a whole number, found {quote(indices)}")
    try:
        names = [name_of(index) for index in given.ravel().tolist()]
    except KeyError as error:
        (index,) = error.args
        meaning = ", which means that no kernel can run the problem" if index == NONE else ""
        raise InputError(f"no solution has the index {index}{meaning}") from None
    return np.array(names, object).reshape(given.shape).tolist()


def require_network(picker: object) -> Selector:
    """Return a trained selector as it is, and refuse a stock library or anything else."""
    if not isinstance(picker, Selector):
        raise InputError(f"{quote(picker, 200)} is no network; train a selector for this")
    return picker


def require_gemm(selector: Selector, target: str) -> None:
    """Refuse a selector of another space for `target`, which is something of Tensile's."""
    if not require_network(selector).space.is_gemm:
        raise InputError(
            f"{target} needs a selector of GEMM sizes, because Tensile and hipBLASLt know a "
            f"problem only by (M, N, batch, K) and compute their own features from it. This "
            f"selector has the dimensions {selector.space}. Call it from Python, or export it with "
            f"{option('to', 'c')} or {option('to', 'onnx')}"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Selector(Pytree):
    """A trained network that picks a kernel for a problem.

    It is an immutable pytree whose leaves are the weights. `logits`, `pick` and `top_k` take
    encoded problems `[..., dimensions]`, which for a GEMM are (M, N, batch, K). They are jitted,
    and work under a caller's `jit`, `vmap` and `grad`. `select`, `settings` and `ranking` take one
    problem, and do not import JAX. They work while JAX traces too, if the traced function closes
    over the selector and the problem is known, as an array's shape is.

    Args:
        network: The weights.
        solutions: The kernel that each logit scores.
        table: Each logit's solution index, which is what `pick` and `top_k` return. By default,
            and in a selector that we trained, it is the logit's position.
        problem: The problem type and the GPU.
        metadata: Typed entries that are stored with the selector.
        provenance: The settings, data and scores of its training.
        ranges: Other biases for sizes past Tensile's clamp. `replace(ranges=None)` is the plain
            network, which is what `library.yaml` and a logic file hold.
        space: The dimensions of a problem. By default they are Tensile's (M, N, batch, K).
        constraints: Expressions over the dimensions and the kernels' settings, such as
            "n % block == 0". No kernel is picked or ranked at a problem where one is false.
        alignments: What the timings have shown kernels to need, each as a kernel's name, a
            dimension and a multiple. They bind as the constraints do.

    Raises:
        InputError: `table` does not have one entry for each kernel, or a constraint is not valid.

    `ms.fit`, `ms.train` and `ms.load` give selectors. This one is made by hand: it scores one
    kernel with a constant, and the other with M, which is the first of Tensile's 12 features.

    >>> import numpy as np
    >>> import mlp_select as ms
    >>> from mlp_select.model.network import Layer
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

    _arrays = ("network", "ranges")
    _annotations = ("metadata", "provenance")

    network: Network
    solutions: tuple[Kernel, ...]
    table: tuple[int, ...] = ()
    problem: Problem = dataclasses.field(default_factory=Problem)
    metadata: Metadata = dataclasses.field(default_factory=Metadata)
    provenance: Provenance = dataclasses.field(default_factory=Provenance)
    ranges: Ranges | None = None
    space: Space = GEMM
    constraints: tuple[str, ...] = ()
    alignments: tuple[Alignment, ...] = ()

    def __post_init__(self) -> None:
        if not self.table:
            object.__setattr__(self, "table", tuple(range(len(self.solutions))))
        if len(self.table) != len(self.solutions):
            raise InputError(f"{len(self.solutions)} kernels, but a table of {len(self.table)}")
        object.__setattr__(self, "constraints", as_constraints(self.constraints))
        check_names(self.constraints, self.space, KernelList(self.solutions))
        alignments = tuple(Alignment(*x) for x in self.alignments if x[0] in self.kernels)
        object.__setattr__(self, "alignments", alignments)
        for _, dimension, multiple in alignments:
            if dimension not in self.space.names or not 1 <= multiple <= INT32_MAX:
                raise InputError(f"no dimension {quote(dimension)} is a multiple of {multiple}")
        if self.provenance.dimensions != (count := len(self.space.dimensions)):
            provenance = dataclasses.replace(self.provenance, dimensions=count)
            object.__setattr__(self, "provenance", provenance)

    @property
    def device(self) -> Device:
        """The GPU that the selector was trained for, as far as it is known."""
        return self.problem.device

    @cached_property
    def kernels(self) -> tuple[str, ...]:
        """The name of each logit's kernel."""
        return tuple(kernel.name for kernel in self.solutions)

    def logits(self, sizes: ArrayLike) -> jax.Array:
        """Return the network's scores, `[..., kernels]`, in the order of `kernels`.

        A higher score is a better kernel. The scores ignore size conditions and constraints.
        `sizes` and the errors are as for `pick`.
        """
        return self._in_jax.logits(sizes)

    def pick(self, sizes: ArrayLike) -> jax.Array:
        """Pick a kernel for each problem.

        The pick is the kernel with the top score among those that meet the constraints. For a GEMM
        it is what Tensile's runtime would launch: if that kernel rejects the size, the runtime
        takes one from early in the table and not the runner-up. Like the runtime, `pick` ignores
        the workspace limit.

        Args:
            sizes: Problems `[..., dimensions]`, as `space.encode` gives them. For a GEMM, these
                are rows of (M, N, batch, K).

        Returns:
            Solution indices `[...]`, with -1 where no kernel can run the problem.

        Raises:
            InputError: A problem is not valid, or has no pick because a constraint divides by zero
                there. Under `jit`, its pick is -1 instead.
        """
        return self._in_jax.pick(sizes)

    def top_k(self, sizes: ArrayLike, k: int) -> jax.Array:
        """Rank the best-scored kernels that can run each problem.

        Args:
            sizes: Problems `[..., dimensions]`, as for `pick`.
            k: How many kernels to rank. More than there are is the same as all.

        Returns:
            Solution indices `[..., k]`, best first, padded with -1.

        Raises:
            InputError: `k` is below 1, or a problem is not valid outside `jit`.
        """
        if k < 1:
            raise InputError(f"k must be at least 1, found {k}")
        return self._in_jax.top_k(sizes, min(k, len(self.table)))

    def select(
        self,
        /,
        m: Any = None,
        n: Any = None,
        k: Any = None,
        *,
        batch: Any = None,
        **dimensions: Any,
    ) -> str:
        """Return the name of the kernel that `pick` gives for one problem, without JAX.

        Where two scores agree to the last few bits, rounding can make it the other of the two.

        Args:
            m: A GEMM's M.
            n: A GEMM's N.
            k: A GEMM's K.
            batch: A GEMM's batch, which is 1 by default.
            **dimensions: In any other space, the value of each dimension, by name.

        Raises:
            InputError: A dimension is missing or unknown, a value is not allowed, or no kernel
                can run the problem.
        """
        problem = encode_arguments(self.space, m, n, k, batch, dimensions)
        return self.kernels[self.in_numpy.position(problem)]

    def settings(
        self,
        /,
        m: Any = None,
        n: Any = None,
        k: Any = None,
        *,
        batch: Any = None,
        **dimensions: Any,
    ) -> dict[str, Any]:
        """Return the typed settings of the kernel that `select` names, such as `{"BLOCK_M": 64}`.

        The arguments and errors are those of `select`. A kernel that was given none has those that
        its name tells of its tile, such as `tile_m`.
        """
        problem = encode_arguments(self.space, m, n, k, batch, dimensions)
        return self.solutions[self.in_numpy.position(problem)].known_settings

    def ranking(
        self,
        /,
        m: Any = None,
        n: Any = None,
        k: Any = None,
        *,
        batch: Any = None,
        **dimensions: Any,
    ) -> list[str]:
        """Return the kernels' names for one problem, best first, to fall back along if one fails.

        The arguments are those of `select`. This is `top_k` for all kernels, without JAX.
        """
        problem = encode_arguments(self.space, m, n, k, batch, dimensions)
        return [self.kernels[position] for position in self.in_numpy.ranking(problem)]

    def name(self, index: ArrayLike) -> Any:
        """Name the kernels that `pick` or `top_k` has given.

        Args:
            index: A solution index, or an array of them.

        Returns:
            The kernel's name. For an array, it is a list of names with the same nesting.

        Raises:
            InputError: No kernel has one of the indices, as none has -1.
        """
        return names_of(index, self._name_by_index.__getitem__)

    def replace(self, **changes: Any) -> Selector:
        """Return a copy with other fields, such as `network` or `metadata`.

        A new `network` comes without the ranges and the encoder that belonged to the old one.
        """
        if "network" in changes:
            provenance = dataclasses.replace(self.provenance, encoder_blocks=None)
            changes = {"ranges": None, "provenance": provenance, **changes}
        return dataclasses.replace(self, **changes)

    @cached_property
    def _name_by_index(self) -> dict[int, str]:
        return dict(zip(self.table, self.kernels, strict=True))

    @cached_property
    def _choices(self) -> Choices:
        # The conditions are on (M, N, batch, K), so they mean nothing in another space.
        rules = [kernel.rule for kernel in self.solutions] if self.space.is_gemm else []
        return choices_of(self.table, rules, self.validity)

    @cached_property
    def validity(self) -> Validity | None:
        """The constraints and the alignments, if there are any, for the package's own use."""
        validity = Validity(self.constraints, self.alignments, self.space, self.solutions)
        return validity if self.constraints or self.alignments else None

    @cached_property
    def _in_jax(self) -> JaxPicker:
        from mlp_select.model.pick_jax import JaxPicker

        return JaxPicker(self.network, self.space, self.ranges, self._choices)

    @cached_property
    def in_numpy(self) -> NumpyPicker:
        """The same picks without JAX, for the package's own use."""
        if is_traced((self.network, self.ranges)):
            raise InputError(
                "`select`, `settings` and `ranking` need the selector's weights, which are not "
                "known while it is an argument of `jit`; let the function close over the selector, "
                "or use `pick`"
            )
        return NumpyPicker(self.network, self.space, self.ranges, self._choices)

    def __repr__(self) -> str:
        problems = self.problem if self.space.is_gemm else self.space
        return f"Selector({len(self.solutions)} kernels, {problems})"
