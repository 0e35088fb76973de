"""Choose, for each call of a workload, the solution of one build that should run it.

hipBLASLt's override file and PyTorch's result file both name solutions for exact sizes, by an
index that means something only within one build.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import SKIPPED, Benchmarks, fastest_runnable
from mlp_select.data.packing import unpack_timings
from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.exporters.deploy.placement import Overrides, overrides_of
from mlp_select.exporters.deploy.tiers import trusted_boxes
from mlp_select.model.network import Box
from mlp_select.model.selector import Selector, require_gemm
from mlp_select.problems import epilogue
from mlp_select.problems.kernel import Kernel, KernelKey, match, without_indices
from mlp_select.problems.predicates import can_run
from mlp_select.problems.problem_type import Problem, revisions_agree
from mlp_select.problems.sizes import Size, as_int32
from mlp_select.problems.workspace import workspace_of
from mlp_select.rocm.call import Call
from mlp_select.rocm.stock.folder import StockLibrary, completed
from mlp_select.rocm.stock.lookup import Lookup, find_kernels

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
    timings, revision = packed.benchmarks, packed.benchmarks.device.revision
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
