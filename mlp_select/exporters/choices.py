"""For each call of a workload, the solution of a build that should run it.

hipBLASLt's override file and PyTorch's result file both name solutions by their index in one
build, for exact sizes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlp_select.data.packing import unpack_timings
from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.exporters.deploy.trust import trusted_boxes
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.predicates import can_run
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import Size, as_int32
from mlp_select.gemm.workspace import workspace_of
from mlp_select.inference import numpy_pick
from mlp_select.inference.selector import Selector
from mlp_select.network.ranges import Box
from mlp_select.tensile.stock import Lookup, StockLibrary
from mlp_select.tensile.stock.catalogue import completed
from mlp_select.tensile.stock.naming import find_kernels


class Call(NamedTuple):
    problem: Problem
    size: Size
    arguments: Mapping[str, str]  # as `Workload` has them
    number: float = 1


class Choice(NamedTuple):
    kernel: Kernel  # its index is the build's, if it is one of hipBLASLt's
    speed: float | None = None  # in GFLOP/s, if that was measured
    is_bounded: bool = True  # whether its workspace is known to be within the limit
    is_runner_up: bool = False  # whether a faster kernel may not be used


@dataclass(frozen=True, eq=False)
class Chooser:
    """One selector, for callers that give at least `workspace` bytes."""

    selector: Selector
    problem: Problem
    workspace: int
    lookup: Lookup | None  # gives indices to names, and knows each solution's needs

    def _in_build(self, kernels: Sequence[Kernel]) -> list[Kernel | None]:
        """None for what cannot be asked for: a setting beside the index is lost on the way."""
        if self.lookup is None:
            return [None if x.launch else x for x in kernels]
        indices = find_kernels(kernels, self.lookup, trust_indices=True).indices
        return [None if i is None else self.lookup.kernel(i) for i in indices]

    def _choice(self, kernel: Kernel | None, size: Size, speed: float | None) -> Choice | None:
        if kernel is None or (kernel.index is None and not is_tunableop_name(kernel.name)):
            return None
        in_int32 = as_int32(np.array(size)).tolist()
        if self.lookup is not None and kernel.index is not None:
            return Choice(kernel, speed) if self.lookup.can_run(kernel.index, in_int32) else None
        if not can_run(kernel.rule, in_int32):
            return None
        needed = workspace_of(kernel.shape).needed(size)
        if math.isinf(needed):  # PyTorch's own winners ran in its workspace
            return Choice(kernel, speed, is_bounded=is_tunableop_name(kernel.name))
        return Choice(kernel, speed) if needed <= self.workspace else None

    @cached_property
    def measured(self) -> dict[Size, Choice | None]:
        """At each measured size, the fastest solution that was seen to run and may be used."""
        if (timings := unpack_timings(self.selector.provenance.packed_timings)) is None:
            return {}
        benchmarks = timings.benchmarks
        kernels = self._in_build(benchmarks.solutions)

        def fastest(size: Size, speeds: np.ndarray) -> Choice | None:
            timed = np.flatnonzero(speeds > 0)
            for rank, i in enumerate(timed[np.argsort(-speeds[timed], kind="stable")]):
                speed = float(speeds[i]) if benchmarks.kind == "timings" else None
                if choice := self._choice(kernels[i], size, speed):
                    return choice._replace(is_runner_up=rank > 0)
            return None

        rows = zip(map(tuple, benchmarks.sizes.tolist()), benchmarks.speed, strict=True)
        return {size: fastest(size, speeds) for size, speeds in rows}

    @cached_property
    def _kernels(self) -> list[Kernel | None]:
        masked = self.selector.provenance.masked
        pairs = zip(self.selector.kernels, self._in_build(self.selector.solutions), strict=True)
        return [None if name in masked else kernel for name, kernel in pairs]

    @cached_property
    def _trusted(self) -> list[Box]:
        sizes = self.selector.provenance.sizes
        return trusted_boxes(sizes) if len(sizes) else []

    def best(self, size: Size) -> Choice | None:
        """The measured best; or the network's, near the measured sizes; or else none."""
        if size in self.measured:
            return self.measured[size]
        if not any(box.holds(size) for box in self._trusted):
            return None
        order = np.argsort(-numpy_pick.logits(self.selector, [size])[0], kind="stable")
        return next(filter(None, (self._choice(self._kernels[i], size, None) for i in order)), None)


def is_tunableop_name(name: str) -> bool:
    return name == "Default" or name.startswith(("Gemm_Hipblaslt_", "Gemm_Rocblas_"))


def chooser(selector: Selector, library: StockLibrary | None, workspace: int) -> Chooser:
    """Raises `InputError` if nothing tells the build's indices for the selector's kernels."""
    problem, kernels = selector.problem, selector.solutions
    if not len(selector.provenance.sizes):
        raise InputError("it records no measured sizes; export the folder that `train` wrote")
    if library is None:
        if not (problem.transposes and problem.types):
            raise InputError(f"its {problem} lacks the transposes or the data types")
        if all(x.index is None and not is_tunableop_name(x.name) for x in kernels):
            raise InputError(
                "its kernels have no solution index. Train on a log of hipblaslt-bench with "
                f"--print_kernel_info, or name the install with {option('library')}"
            )
        return Chooser(selector, problem, workspace, None)
    problem = completed(problem, library)
    lookup = library.lookup(problem, workspace=workspace)
    found = find_kernels(kernels, lookup, trust_indices=True)
    if set(found.indices) == {None}:
        names = first_few((quote(x.name, 100) for x in kernels), 1)
        raise InputError(f"{library.root} has none of its kernels ({names}); is it another build?")
    revision = "" if found.renumbered else problem.device.revision
    problem = replace(
        problem, device=replace(problem.device | lookup.call.device, revision=revision)
    )
    return Chooser(selector, problem, workspace, lookup)


def is_same_revision(first: str, second: str) -> bool:
    """Git shortens one hash to different lengths."""
    first, second = (x.lower().removesuffix("-dirty") for x in (first, second))
    return first.startswith(second) or second.startswith(first)


def leading_dimensions(call: Call) -> tuple[int, int, int]:
    """Of A, B and C. Those that the call leaves out, or gives too small, are packed."""
    m, n, _, k = call.size
    a, b = call.problem.transposes[0], call.problem.transposes[1]
    packed = {"lda": m if a == "N" else k, "ldb": k if b == "N" else n, "ldc": m}
    given = {name: call.arguments.get(name, "") for name in packed}
    lda, ldb, ldc = (
        max(int(given[name][:18]) if given[name].isdecimal() else 0, least)
        for name, least in packed.items()
    )
    return lda, ldb, ldc
