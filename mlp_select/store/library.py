"""A library that we did not train, standing in for a selector."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, Protocol, SupportsInt

import numpy as np
from numpy.typing import ArrayLike

from mlp_select.errors import InputError, option, quote
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import MOST_LISTED, Problem, choose, listing
from mlp_select.gemm.sizes import as_sizes, label
from mlp_select.inference.metadata import Metadata
from mlp_select.inference.provenance import Provenance
from mlp_select.inference.selector import Selector
from mlp_select.tensile.logic_lookup import LogicLookup
from mlp_select.tensile.logic_reader import Logic
from mlp_select.tensile.matching import NO_SOLUTION, Pick
from mlp_select.tensile.stock import Lookup, StockLibrary
from mlp_select.tensile.stock.catalogue import completed, entries
from mlp_select.tensile.stock.manifest import staleness
from mlp_select.tensile.stock.naming import find_kernels

log = logging.getLogger(__name__)

CANNOT_EVALUATE = (
    "the library answers with a row that cannot be evaluated here, such as Origami's model"
)


class Picks(Protocol):
    """What an installed library and a set of logic files both offer."""

    @property
    def by_index(self) -> Mapping[int, Kernel]: ...
    def kernel(self, index: int) -> Kernel: ...
    def pick(self, size: Sequence[int]) -> Pick: ...


class Library(Selector):
    """An installed library, or shipped logic files, for one problem type on one GPU.

    `ms.load` gives one, and it picks as the runtime would. It has tables in place of a network, so
    it works outside `jit` only, and cannot be saved or fine-tuned. For an installed library, a
    solution index is the build's own::

        stock = ms.load("/opt/rocm", problem_type="TN bf16", gpu="gfx942 304cu")
        stock.picks([[4096, 1024, 1, 8192]])
    """

    has_network = False
    metadata, provenance, ranges = Metadata(), Provenance(), None

    def __init__(
        self,
        place: str,
        problem: Problem,
        lookup: Picks,
        aliases: Mapping[int, Kernel] | None = None,
    ) -> None:
        object.__setattr__(self, "problem", problem)
        self.place, self.lookup, self._aliases = place, lookup, aliases or {}

    @property
    def network(self) -> NoReturn:
        raise InputError(
            f"{self.place} picks from tables of sizes, and is no network; train a selector for this"
        )

    @cached_property
    def solutions(self) -> tuple[Kernel, ...]:
        return tuple(self._aliases.get(i, x) for i, x in self.lookup.by_index.items())

    @cached_property
    def table(self) -> tuple[int, ...]:
        return tuple(self.lookup.by_index)

    def picks(self, sizes: ArrayLike) -> list[int | None]:
        """For each size a solution index; -1 if there is none; None if it cannot be known."""
        return [self.lookup.pick(size) for size in as_sizes(sizes).reshape(-1, 4).tolist()]

    def pick(self, sizes: ArrayLike) -> Any:
        """As `picks`, in the shape of `sizes`. A pick that cannot be known is an error."""
        sizes = as_sizes(sizes)
        picks = self.picks(sizes)
        if None in picks:
            size = sizes.reshape(-1, 4)[picks.index(None)]
            raise InputError(f"{self.place}: at {label(size)} {CANNOT_EVALUATE}")
        return np.array(picks, np.int64).reshape(sizes.shape[:-1])

    def top_k(self, sizes: ArrayLike, k: int) -> Any:
        """A table has no runners-up, so all but the first are -1."""
        if k < 1:
            raise InputError(f"k must be at least 1, found {k}")
        picks = self.pick(sizes)
        ranked = np.full((*picks.shape, min(k, len(self.table))), NO_SOLUTION)
        ranked[..., 0] = picks
        return ranked

    def select(self, m: int, n: int, k: int, *, batch: int = 1) -> str:
        if (index := int(self.pick((m, n, batch, k)))) == NO_SOLUTION:
            raise InputError(f"no kernel accepts the size {label((m, n, batch, k))}")
        return self.name(index)

    def name(self, index: SupportsInt) -> str:
        """The library's own name, which other solutions may share."""
        try:
            return self.lookup.kernel(int(index)).name
        except KeyError:
            raise InputError(f"no solution has the index {quote(int(index))}") from None

    def named_as(self, kernels: Sequence[Kernel]) -> "Library":
        """With its solutions called what some data calls them, which may be just an index."""
        if not isinstance(self.lookup, Lookup):
            return self
        found = find_kernels(kernels, self.lookup, trust_indices=True).indices
        aliases = {i: x for i, x in zip(found, kernels, strict=True) if i is not None}
        return Library(self.place, self.problem, self.lookup, aliases)

    def __repr__(self) -> str:
        return f"Library({self.place}, {self.problem})"


def warn_if_stale(stock: StockLibrary) -> None:
    if stock.manifest and (changes := staleness(stock.manifest)):
        log.warning("%s is stale, so deploy again: %s", stock.root, "; ".join(changes))


def _warn_of_cu_counts(problem: Problem, offered: Iterable[Problem]) -> None:
    if counts := sorted({x.device.cu_count for x in offered if x.device.cu_count}):
        log.warning(
            "the library picks otherwise on a GPU with %s compute units; for one of those, pass %s",
            " or ".join(map(str, counts)),
            option("gpu", f"{problem.gpu} {counts[-1]}cu"),
        )


def installed(stock: StockLibrary, problem: Problem, workspace: int) -> Library:
    """What `problem` leaves out is the library's only choice, or else a plain GEMM's."""
    problem = completed(problem, stock)
    problem = problem.on(architecture=stock.architecture(problem.gpu))
    lookup = stock.lookup(problem, workspace=workspace)
    if lookup.call.device.cu_count is None:
        operands = Problem(problem.transposes, problem.types)
        offered = (x for x, _ in entries(stock, problem.gpu) if operands.agrees_with(x))
        _warn_of_cu_counts(problem, offered)
    return Library(str(stock.root), problem, lookup)


def only_problem(problems: Sequence[Problem]) -> Problem:
    """One that names a CU count also stands for the same problem on the whole architecture."""
    problem = max(problems, key=lambda x: bool(x.cu_count))
    if not all(map(problem.agrees_with, problems)):
        raise InputError(
            f"holds {len(set(problems))} problem types or GPUs; choose one, such as:\n"
            f"{listing(sorted(set(problems))[:MOST_LISTED])}"
        )
    return problem


def fitting(
    problems: Sequence[Problem], wanted: Problem, problem_type: str | None
) -> list[Problem]:
    """Those that could serve `wanted`, and that `problem_type` names."""
    on_gpu = Problem().on(cu_count=wanted.device.cu_count)
    found = [x for x in problems if x.is_compatible(wanted) and x.agrees_with(on_gpu)]
    if not found:
        offered = listing(sorted(set(problems))[:MOST_LISTED])
        raise InputError(f"holds nothing for the {wanted}. There is:\n{offered}")
    return choose(found, problem_type, None)


def shipped(
    place: str, logics: Sequence[Logic], wanted: Problem, problem_type: str | None
) -> Library:
    """As in an install, a GPU whose CU count is unknown meets the files that name none."""
    chosen = fitting([x.problem for x in logics], wanted, problem_type)
    if not wanted.cu_count and (general := [x for x in chosen if not x.cu_count]):
        _warn_of_cu_counts(only_problem(general), chosen)
        chosen = general
    lookup = LogicLookup([x for x in logics if x.problem in chosen])
    return Library(place, only_problem(chosen), lookup)
