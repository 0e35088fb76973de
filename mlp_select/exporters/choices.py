"""Choose, for each call of a workload, the solution of one build that should run it.

hipBLASLt's override file and PyTorch's result file both name solutions for exact sizes, by an
index that means something only within one build. Neither makes a user's file worse. A winner in a
file that is passed stays, unless the selector's own timings ran it against a faster solution.
"""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import SKIPPED, Benchmarks, fastest_runnable
from mlp_select.data.long_table import without_invalid
from mlp_select.data.notes import warn_about
from mlp_select.data.packing import unpack_timings
from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.exporters.deploy.placement import Overrides, callers_workspace, overrides_of
from mlp_select.exporters.deploy.tiers import trusted_boxes
from mlp_select.files.text import PathLike
from mlp_select.model.network import Box
from mlp_select.model.selector import Selector, require_gemm
from mlp_select.problems import epilogue
from mlp_select.problems.kernel import Kernel, KernelKey, match, without_indices
from mlp_select.problems.predicates import can_run
from mlp_select.problems.problem_type import Problem, revisions_agree
from mlp_select.problems.sizes import Size, as_int32
from mlp_select.problems.workspace import LEAST_WORKSPACE, as_bytes, workspace_of
from mlp_select.rocm.call import Call
from mlp_select.rocm.stock.folder import StockLibrary, completed, open_library
from mlp_select.rocm.stock.lookup import Lookup, find_kernels
from mlp_select.workloads.sources import text_files
from mlp_select.workloads.workload import Sources, Workload, read_workload

log = logging.getLogger(__name__)

# A user's own winner is replaced only by one that was this much faster in the same run. It is
# about the spread between repeated timings of one kernel.
_CLEAR_LEAD = 1.02


class Choice(NamedTuple):
    """The kernel for one call."""

    kernel: Kernel  # If it is hipBLASLt's, it has its index in the build.
    speed: float | None = None  # In GFLOP/s, if that was measured.
    is_bounded: bool = True  # Its workspace is known to be within the limit.
    is_runner_up: bool = False  # A faster kernel was timed, but may not be used.


def is_outside_hipblaslt(kernel: Kernel) -> bool:
    """Return whether this is one of TunableOp's other candidates, such as a rocBLAS solution."""
    return kernel.name == "Default" or kernel.name.startswith(("Gemm_Rocblas_", "Gemm_Cublaslt_"))


@dataclass(frozen=True, eq=False)
class Chooser:
    """The choices of one selector, for callers that give at least `workspace` bytes."""

    selector: Selector
    problem: Problem
    timings: Benchmarks | None  # Those in the selector's card.
    workspace: int
    lookup: Lookup | None = None  # The install, which knows each solution's index and needs.
    index_of: Mapping[KernelKey, int | None] = field(default_factory=dict)  # In that install.

    def _in_build(self, kernel: Kernel) -> Kernel | None:
        """Return the kernel as the build has it, or None if a file cannot ask for it.

        A file holds only the index, so it cannot ask for a kernel that needs launch settings.
        """
        if is_outside_hipblaslt(kernel):
            return kernel
        if self.lookup is None:
            return None if kernel.launch or kernel.index is None else kernel
        index = self.index_of.get(kernel.key)
        return None if index is None else self.lookup.kernel(index)

    def _choice(self, kernel: Kernel | None, size: Size, *, timed: bool = True) -> Choice | None:
        """Return the kernel as a choice if it may run this size within the workspace."""
        if kernel is None:
            return None
        in_int32 = as_int32(np.array(size)).tolist()
        if self.lookup is not None and kernel.index is not None:
            runs = self.lookup.can_run_timed if timed else self.lookup.can_run
            return Choice(kernel) if runs(kernel.index, in_int32) else None
        if not can_run(kernel.rule, in_int32):
            return None
        needed = workspace_of(kernel.shape).needed(size)
        if math.isinf(needed):  # PyTorch's own winners ran in its workspace.
            return Choice(kernel, is_bounded="TunableOp" in self.problem.family)
        return Choice(kernel) if needed <= self.workspace else None

    @cached_property
    def _timed_kernels(self) -> list[Kernel | None]:
        return list(map(self._in_build, self.timings.solutions)) if self.timings else []

    @cached_property
    def _speeds(self) -> dict[Size, np.ndarray]:
        if self.timings is None:
            return {}
        return dict(zip(map(tuple, self.timings.sizes.tolist()), self.timings.speed, strict=True))

    @cached_property
    def _overrides(self) -> Overrides:
        return overrides_of(self.selector)

    def _fastest(self, size: Size) -> Choice | None:
        assert self.timings is not None
        speeds, kernels = self._speeds[size], self._timed_kernels
        if size in self._overrides.keep_stock:  # `tune` found the stock pick to be no slower.
            return None
        if checked := self._overrides.exact.get(size):
            return self._choice(self._in_build(checked), size)
        column = fastest_runnable(speeds, lambda i: bool(self._choice(kernels[i], size)))
        if column is None or (choice := self._choice(kernels[column], size)) is None:
            return None
        speed = float(speeds[column]) if self.timings.kind == "timings" else None
        return choice._replace(speed=speed, is_runner_up=bool((speeds > speeds[column]).any()))

    @cached_property
    def measured(self) -> dict[Size, Choice | None]:
        """At each measured size, the fastest kernel that was seen to run and may be used."""
        return {size: self._fastest(size) for size in self._speeds}

    @cached_property
    def by_strides(self) -> dict[tuple[int, ...], dict[tuple[int, ...], Choice | None]]:
        """TunableOp's winners at each size, by the leading dimensions that they were tuned with."""
        found: dict[tuple[int, ...], dict[tuple[int, ...], Choice | None]] = defaultdict(dict)
        if self.timings is not None:
            winners = self.timings.strided_winners
            columns = match([Kernel(winner.kernel) for winner in winners], self.timings.solutions)
            for ((m, n, batch, k), leading, _), column in zip(winners, columns, strict=True):
                kernel = self._timed_kernels[column] if column >= 0 else None
                found[m, n, batch, k].setdefault(leading, self._choice(kernel, (m, n, batch, k)))
        return dict(found)

    def measured_calls(self) -> list[Call]:
        """Return a call for each size, and each set of leading dimensions, that was measured."""
        calls = []
        for size in self.measured:
            packed = Call(self.problem, size)
            for leading in self.by_strides.get(size, [packed.leading_dimensions]):
                arguments = dict(zip(("lda", "ldb", "ldc"), map(str, leading), strict=True))
                calls.append(packed._replace(arguments=arguments))
        return calls

    @cached_property
    def _network_kernels(self) -> list[Kernel | None]:
        masked = self.selector.provenance.masked
        return [None if x.name in masked else self._in_build(x) for x in self.selector.solutions]

    @cached_property
    def _trusted(self) -> list[Box]:
        return [] if self._overrides.exact_only else trusted_boxes(self.selector.provenance.sizes)

    def best(self, call: Call) -> Choice | None:
        """Return the measured best, or else the network's pick if measured sizes are near."""
        size = call.size
        if call.leading_dimensions in self.by_strides.get(size, {}):
            return self.by_strides[size][call.leading_dimensions]
        if size in self.measured:
            return self.measured[size]
        barred = self._overrides.no_network
        is_handed_back = size in self._overrides.keep_stock or any(x.holds(size) for x in barred)
        if is_handed_back or not any(x.holds(size) for x in self._trusted):
            return None
        order = np.argsort(-self.selector.in_numpy.logits([size])[0], kind="stable")
        order = order[self.selector.in_numpy.valid([size])[0, order]]
        choices = (self._choice(self._network_kernels[i], size, timed=False) for i in order)
        return next(filter(None, choices), None)

    def beats(self, call: Call, index: int | None) -> bool:
        """Return whether our choice was timed against this solution on this call, and won.

        Times of different programs or runs do not compare, so nothing less unseats a winner.
        """
        choice = self.measured.get(call.size)
        is_as_timed = epilogue.words(call.problem.epilogue) == epilogue.words(self.problem.epilogue)
        if not (choice and choice.speed and is_as_timed and call.is_packed) or index is None:
            return False
        pairs = zip(self._timed_kernels, self._speeds[call.size].tolist(), strict=True)
        rivals = [speed for kernel, speed in pairs if kernel and kernel.index == index]
        return bool(rivals) and all(SKIPPED <= x < choice.speed / _CLEAR_LEAD for x in rivals)


def _timings_of(selector: Selector) -> Benchmarks | None:
    """Return the card's timings. If they are of another build, their indices are dropped."""
    if (packed := unpack_timings(selector.provenance.packed_timings)) is None:
        return None
    timings = without_invalid(packed.benchmarks, selector.constraints)
    revision = timings.device.revision
    if revisions_agree(revision, selector.device.revision):
        return timings
    return replace(timings, solutions=without_indices(timings.solutions, revision))


def chooser(selector: Selector, library: StockLibrary | None, workspace: int) -> Chooser:
    """Return a selector's `Chooser`. Raise `InputError` if nothing tells its kernels' indices."""
    require_gemm(selector, "an override or TunableOp file")
    if not len(selector.provenance.sizes):
        raise InputError("it records no measured sizes; export the folder that `train` wrote")
    problem, timings = selector.problem, _timings_of(selector)
    kernels = [*selector.solutions, *(timings.solutions if timings else ())]
    kernels += set(overrides_of(selector).exact.values())
    in_hipblaslt = [kernel for kernel in kernels if not is_outside_hipblaslt(kernel)]
    if library is None or not in_hipblaslt:
        if not (problem.transposes and problem.types):
            raise InputError(f"its {problem} lacks the transposes or the data types")
        if len(in_hipblaslt) == len(kernels) and all(x.index is None for x in kernels):
            raise InputError(
                "its kernels have no solution index. Train on a log of hipblaslt-bench with "
                f"--print_kernel_info, or name the install with {option('library')}"
            )
        return Chooser(selector, problem, timings, workspace)
    problem = completed(problem, library)
    lookup = library.lookup(problem, workspace=workspace)
    found = find_kernels(in_hipblaslt, lookup, trust_indices=True)
    if set(found.indices) == {None}:
        names = first_few((quote(x.name, 100) for x in selector.solutions), 1)
        raise InputError(f"{library.root} has none of its kernels ({names}); is it another build?")
    # A kernel that the install has under another index shows that it is another build.
    revision = "" if found.renumbered else problem.device.revision
    device = replace(problem.device | lookup.call.device, revision=revision)
    problem = replace(problem, device=device)
    index_of = dict(zip((kernel.key for kernel in in_hipblaslt), found.indices, strict=True))
    return Chooser(selector, problem, timings, workspace, lookup, index_of)


Named = Sequence[tuple[str, Selector]]
Served = tuple[Call, Chooser | None]  # A call, and the selector for its problem type.


class Encoded(NamedTuple):
    """A file's content, and what it covers."""

    content: bytes
    rows: int  # The rows that name a solution.
    left: int  # The calls that are left to the library's own choice.


def calls_in(workload: Sources | None) -> Workload | None:
    """Read the workload, if there is one, and warn of what its notes say."""
    if workload is None:
        return None
    read = read_workload(workload)
    warn_about(() if isinstance(workload, Workload) else read.notes)
    return read


def least_workspace(given: int | str | None, selectors: Named, workload: Workload | None) -> int:
    """Return the workspace that is given, or else the least that any caller is known to give."""
    if given is not None:
        return as_bytes(given)
    logged = None if workload is None else workload.least_workspace()
    known = callers_workspace(selector for _, selector in selectors)
    return min(x for x in (LEAST_WORKSPACE, logged, *known) if x is not None)


def choosers(selectors: Named, library: PathLike | None, workspace: int) -> list[Chooser]:
    """Return each selector's `Chooser`. One that has none is left out, unless that leaves none."""
    stock = None if library is None else open_library(library).source
    found, faults = [], []
    for name, selector in selectors:
        try:
            found.append(chooser(selector, stock, workspace))
        except InputError as error:
            faults.append(f"{name}: {error}")
    if not found:
        raise InputError("\n".join(faults))
    for fault in faults:
        log.warning("%s; it is left out", fault)
    if len(gpus := {x.problem.device.architecture for x in found} - {""}) > 1:
        raise InputError(
            f"a file serves one GPU, but the selectors are for {', '.join(sorted(gpus))}"
        )
    return found


def serving(call: Call, offered: Sequence[Chooser]) -> Chooser | None:
    """Return the selector for a call, preferring one that was timed on just such calls."""
    operands = Problem(call.problem.transposes, call.problem.types)
    wanted = epilogue.words(call.problem.epilogue)

    def distance(own: Chooser) -> tuple[int, bool, bool]:
        other_words = len(epilogue.words(own.problem.epilogue) ^ wanted)
        return other_words, call.size not in own.measured, own.problem.family != call.problem.family

    fitting = (
        own
        for own in offered
        if operands.is_compatible(own.problem)
        and epilogue.serves(own.problem.epilogue or epilogue.PLAIN, call.problem.epilogue)
    )
    return min(fitting, key=distance, default=None)


def served_calls(workload: Workload | None, offered: Sequence[Chooser]) -> Iterator[Served]:
    """Yield a workload's calls, or the measured ones. An untyped size is for every selector."""
    if workload is None:
        yield from ((call, own) for own in offered for call in own.measured_calls())
        return
    for call in workload.distinct_calls():
        problem = call.problem
        if not (problem.transposes and problem.types):
            agreeing = [x for x in offered if problem.is_compatible(x.problem)]
            yield from ((call._replace(problem=problem | x.problem), x) for x in agreeing)
        else:
            own = serving(call, offered)
            device = (own or offered[0]).problem.device
            yield call._replace(problem=replace(problem, device=problem.device | device)), own


def workload_files(workload: Sources | None) -> list[Path]:
    """Return the workload's files, which may hold winners of their own."""
    sources = workload if isinstance(workload, list | tuple) else [workload]
    return [path for x in sources if isinstance(x, str | os.PathLike) for path in text_files(x)]


def warn_of_runners_up(choices: Iterable[Choice]) -> None:
    """Say at how many sizes the fastest kernel could not be used."""
    if count := sum(choice.is_runner_up for choice in choices):
        log.warning(
            "at %d sizes the fastest kernel may need more than %s, or cannot be asked for by its "
            "index alone; the next best is used",
            count,
            option("workspace"),
        )


def warn_of_another_build(path: Path) -> None:
    """Say that the winners in a user's file are dropped."""
    log.warning("%s: its winners are of another build, so only its calls are used", path)
