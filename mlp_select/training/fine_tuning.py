"""Line up new measurements with the selector that is being fine-tuned.

A solution index and a timing belong to one build of the library. What a kernel is, such as its
parameters and the sizes that it accepts, carries over to another build.
"""

from dataclasses import replace

import numpy as np

from mlp_select.data.benchmarks import UNTRIED, Benchmarks
from mlp_select.data.screening import is_excluded
from mlp_select.errors import InputError, first_few, option, within
from mlp_select.model.selector import Selector, require_network
from mlp_select.problems.kernel import Kernel, match, without_indices
from mlp_select.problems.problem_type import is_same_revision
from mlp_select.training.config import Config
from mlp_select.training.kernel_subset import too_many_kernels


def _is_another_build(benchmarks: Benchmarks, old: Selector) -> bool:
    """Return whether the revisions differ. If one is not stated, a changed index shows it too."""
    new, before = benchmarks.device.revision, old.device.revision
    if new and before:
        return not is_same_revision(new, before)
    positions = match(benchmarks.solutions, old.solutions)
    pairs = zip(benchmarks.solutions, positions, strict=True)
    indices = [(kernel.index, old.solutions[i].index) for kernel, i in pairs if i >= 0]
    verdicts = {a == b for a, b in indices if a is not None and b is not None}
    if verdicts:
        return False in verdicts
    # Nothing ties the two together, so the indices of one must not get the revision of the other.
    return bool(new) or any(kernel.index is not None for kernel in benchmarks.solutions)


def _without_its_build(old: Selector) -> Selector:
    """Return the selector without what holds only in its own build."""
    return replace(
        old,
        solutions=without_indices(old.solutions, old.device.revision),
        problem=replace(old.problem, build="").on(revision=""),
        provenance=replace(old.provenance, packed_timings=b"", packed_failed_sizes=b""),
    )


def _described(kernel: Kernel, old: Kernel) -> Kernel:
    """Return the old selector's description of a kernel, with the index that the data gives it."""
    if kernel.identity:
        return kernel
    return old if kernel.index is None else replace(old, index=kernel.index)


def reconciled(benchmarks: Benchmarks, old: Selector) -> tuple[Benchmarks, Selector]:
    """Make the measurements and the old selector agree about the kernels, the space and the build.

    Returns:
        The measurements, with what the old selector knows about kernels that they only name. And
        the old selector, which loses its indices and timings if they are of another build.

    Raises:
        InputError: The two have other problem types or dimensions, or no kernel in common.
    """
    with within(option("init")):
        benchmarks = benchmarks.in_space(require_network(old).space)
    if not old.problem.is_compatible(benchmarks.problem):
        raise InputError(
            f"{option('init')} is for {old.problem}, the data for {benchmarks.problem}"
        )
    if _is_another_build(benchmarks, old):
        old = _without_its_build(old)
    positions = match(benchmarks.solutions, old.solutions)
    if positions.max() < 0:
        raise InputError(
            f"the data has none of the kernels of {option('init')} ({first_few(old.kernels, 1)})"
        )
    kernels = tuple(
        kernel if i < 0 else _described(kernel, old.solutions[i])
        for kernel, i in zip(benchmarks.solutions, positions, strict=True)
    )
    return replace(benchmarks, solutions=kernels, problem=benchmarks.problem | old.problem), old


def with_kernels_of(old: Selector, benchmarks: Benchmarks, config: Config) -> Benchmarks:
    """Return the measurements with exactly the kernels of `old` first, whether timed or not."""
    if config.max_kernels is not None and config.max_kernels < len(old.solutions):
        raise too_many_kernels(len(old.solutions))
    fallbacks = np.argsort(old.table)[: 2 if old.space.is_gemm else 0]
    if is_excluded(old.solutions, benchmarks.excluded)[fallbacks].any():
        raise InputError(
            "an excluded kernel is one of the two that the runtime falls back to, whatever the "
            f"network says; train without {option('keep_kernels')}, and rebuild"
        )
    columns = match(old.solutions, benchmarks.solutions)

    def kept(kernel: Kernel, column: int) -> Kernel:
        if column < 0:
            return kernel
        new = benchmarks.solutions[column]
        if kernel.parameters is None and new.identity:
            return replace(new, name=kernel.name)
        return kernel if new.index is None else replace(kernel, index=new.index)

    others = np.setdiff1d(np.arange(len(benchmarks.solutions)), columns)
    kernels = (*map(kept, old.solutions, columns), *(benchmarks.solutions[i] for i in others))
    order = np.concatenate([columns, others])
    speed = np.where(order < 0, UNTRIED, benchmarks.speed[:, order])
    return replace(benchmarks, speed=speed, solutions=kernels, failed=None)
