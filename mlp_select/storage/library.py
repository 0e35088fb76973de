"""`Library`: an installed library or shipped logic files, which pick from tables of sizes."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import ArrayLike

from mlp_select.errors import InputError, option
from mlp_select.limits import MIB
from mlp_select.model.metadata import Metadata
from mlp_select.model.selector import names_of
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import MOST_LISTED, Device, Problem, choose, listing
from mlp_select.problems.sizes import Size, as_int32, as_sizes, label
from mlp_select.problems.space import GEMM, Space
from mlp_select.rocm.logic_file import Logic, LogicLookup
from mlp_select.rocm.matching import NO_SOLUTION, Pick
from mlp_select.rocm.stock.folder import StockLibrary, completed, entries, staleness
from mlp_select.rocm.stock.lookup import Lookup, find_kernels

log = logging.getLogger(__name__)

CANNOT_EVALUATE = (
    "the library answers with a row that cannot be evaluated here, such as Origami's model"
)


class Tables(Protocol):
    """The tables of an installed library, or those of some logic files."""

    @property
    def by_index(self) -> Mapping[int, Kernel]: ...
    def kernel(self, index: int) -> Kernel: ...
    def pick(self, size: Sequence[int]) -> Pick: ...


@dataclass(frozen=True, eq=False, repr=False)
class Library:
    """An installed library, or shipped logic files, for one problem type on one GPU.

    `ms.load` gives one, and it picks as the runtime would. It has a selector's `pick`, `top_k`,
    `select`, `settings`, `ranking` and `name`, but tables in place of a network. So it works only
    outside `jit`, and cannot be saved or fine-tuned. For an installed library, a solution index is
    the build's own::

        stock = ms.load("/opt/rocm", problem_type="TN bf16", gpu="gfx942 304cu")
        stock.picks([[4096, 1024, 1, 8192]])
    """

    space: ClassVar[Space] = GEMM

    place: str
    problem: Problem
    lookup: Tables
    aliases: Mapping[int, Kernel] = field(default_factory=dict)  # See `named_as`.
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def device(self) -> Device:
        """The GPU that the library picks for."""
        return self.problem.device

    @cached_property
    def solutions(self) -> tuple[Kernel, ...]:
        """The kernels that the library picks among."""
        return tuple(self.aliases.get(i, x) for i, x in self.lookup.by_index.items())

    @cached_property
    def kernels(self) -> tuple[str, ...]:
        """The name of each kernel."""
        return tuple(kernel.name for kernel in self.solutions)

    @cached_property
    def table(self) -> tuple[int, ...]:
        """The solution index of each kernel."""
        return tuple(self.lookup.by_index)

    def picks(self, sizes: ArrayLike) -> list[int | None]:
        """Look up each size.

        Args:
            sizes: Rows of (M, N, batch, K).

        Returns:
            For each size its solution index, -1 if it has none, or None if that cannot be known.

        Raises:
            InputError: A size is not valid.
        """
        return [self.lookup.pick(size) for size in as_sizes(sizes).reshape(-1, 4).tolist()]

    def pick(self, sizes: ArrayLike) -> np.ndarray:
        """Return `picks` as an array `[...]`. A pick that cannot be known raises `InputError`."""
        sizes = as_sizes(sizes)
        picks = self.picks(sizes)
        if None in picks:
            size = sizes.reshape(-1, 4)[picks.index(None)]
            raise InputError(f"{self.place}: at {label(size)} {CANNOT_EVALUATE}")
        return np.array(picks, np.int64).reshape(sizes.shape[:-1])

    def top_k(self, sizes: ArrayLike, k: int) -> np.ndarray:
        """Return the picks as `[..., k]`. A table has no runners-up, so the other ranks are -1."""
        if k < 1:
            raise InputError(f"k must be at least 1, found {k}")
        picks = self.pick(sizes)
        ranked = np.full((*picks.shape, min(k, len(self.table))), NO_SOLUTION)
        ranked[..., 0] = picks
        return ranked

    def select(self, m: int, n: int, k: int, *, batch: int = 1) -> str:
        """Return the name of the kernel for one size. If there is none, raise `InputError`."""
        return self._kernel_for((m, n, batch, k)).name

    def settings(self, m: int, n: int, k: int, *, batch: int = 1) -> dict[str, Any]:
        """Return the typed settings of the kernel that `select` names."""
        return dict(self._kernel_for((m, n, batch, k)).settings)

    def ranking(self, m: int, n: int, k: int, *, batch: int = 1) -> list[str]:
        """Return the name of the pick, if there is one. A table has no runners-up."""
        index = int(self.pick((m, n, batch, k)))
        return [] if index == NO_SOLUTION else [self.name(index)]

    def outlook(self, index: int, size: Sequence[int]) -> tuple[str, list[str]]:
        """Return whether a pick is "ok" or "cannot_run", and any reasons for doubt.

        The runtime checks the workspace of a table's pick, but not that of a network's.
        """
        lookup, size = self.lookup, as_int32(np.asarray(size)).tolist()
        if not isinstance(lookup, Lookup):
            return "ok", []
        more = f"more workspace than {lookup.workspace / MIB:g} MiB"
        if lookup.can_run(index, size) is False:
            return "cannot_run", [f"the pick needs {more}, so the call fails"]
        if not lookup.is_starved(index, size):
            return "ok", []
        need = f"the pick is Stream-K and may need {more}; in builds around ROCm 7.0"
        if lookup.strict.pick(size) == index:
            return "cannot_run", [f"{need} the call then fails"]
        return "ok", [f"{need} the library then picks another kernel"]

    def _kernel_for(self, size: Size) -> Kernel:
        if (index := int(self.pick(size))) == NO_SOLUTION:
            raise InputError(f"no kernel accepts the size {label(size)}")
        status, reasons = self.outlook(index, size)
        if status != "ok":
            log.warning("%s: %s", label(size), *reasons)
        return self.lookup.kernel(index)

    def name(self, index: ArrayLike) -> Any:
        """Return the library's own name for a solution index, or a list for an array of them.

        Other solutions may share a name.
        """
        return names_of(index, lambda number: self.lookup.kernel(number).name)

    def replace(self, **changes: Any) -> "Library":
        """Return a copy with other fields, such as `metadata`."""
        return dataclasses.replace(self, **changes)

    def named_as(self, kernels: Sequence[Kernel]) -> "Library":
        """Return a copy whose solutions have the names that some data gives them."""
        if not isinstance(self.lookup, Lookup):
            return self
        found = find_kernels(kernels, self.lookup, trust_indices=True).indices
        aliases = {i: x for i, x in zip(found, kernels, strict=True) if i is not None}
        return self.replace(aliases=aliases)

    def __repr__(self) -> str:
        return f"Library({self.place}, {self.problem})"


def warn_if_stale(stock: StockLibrary) -> None:
    """Warn if this is a deployed folder whose install has changed since."""
    if changes := staleness(stock, quick=True):
        log.warning("%s is stale, so deploy again: %s", stock.root, "; ".join(changes))


def _warn_of_cu_counts(problem: Problem, offered: Iterable[Problem]) -> None:
    if counts := sorted({x.device.cu_count for x in offered if x.device.cu_count}):
        log.warning(
            "the library picks otherwise on a GPU with %s compute units; for one of those, pass %s",
            " or ".join(map(str, counts)),
            option("gpu", f"{problem.device.architecture} {counts[-1]}cu"),
        )


def installed(stock: StockLibrary, problem: Problem, workspace: int) -> Library:
    """Open one problem type of an install. What `problem` leaves open gets the usual value."""
    problem = completed(problem, stock)
    problem = problem.on(architecture=stock.architecture(problem.device.architecture))
    lookup = stock.lookup(problem, workspace=workspace)
    if lookup.call.device.cu_count is None:
        operands = Problem(problem.transposes, problem.types)
        offered = (
            x for x, _ in entries(stock, problem.device.architecture) if operands.agrees_with(x)
        )
        _warn_of_cu_counts(problem, offered)
    return Library(str(stock.root), problem, lookup)


def only_problem(problems: Sequence[Problem]) -> Problem:
    """Return the one problem that these all describe, with or without a CU count, or refuse."""
    problem = max(problems, key=lambda x: bool(x.device.cu_count))
    if not all(map(problem.agrees_with, problems)):
        raise InputError(
            f"holds {len(set(problems))} problem types or GPUs; choose one, such as:\n"
            f"{listing(sorted(set(problems))[:MOST_LISTED])}"
        )
    return problem


def fitting(
    problems: Sequence[Problem], wanted: Problem, problem_type: str | None
) -> list[Problem]:
    """Return the problems that could serve `wanted` and that `problem_type` names."""
    on_gpu = Problem().on(cu_count=wanted.device.cu_count)
    found = [x for x in problems if x.is_compatible(wanted) and x.agrees_with(on_gpu)]
    if not found:
        offered = listing(sorted(set(problems))[:MOST_LISTED])
        raise InputError(f"holds nothing for the {wanted}. There is:\n{offered}")
    return choose(found, problem_type, None)


def shipped(
    place: str, logics: Sequence[Logic], wanted: Problem, problem_type: str | None
) -> Library:
    """Open one problem type of logic files. A GPU with no CU count gets those that name none."""
    chosen = fitting([x.problem for x in logics], wanted, problem_type)
    if not wanted.device.cu_count and (general := [x for x in chosen if not x.device.cu_count]):
        _warn_of_cu_counts(only_problem(general), chosen)
        chosen = general
    lookup = LogicLookup([x for x in logics if x.problem in chosen])
    return Library(place, only_problem(chosen), lookup)
