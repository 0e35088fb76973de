"""The kernels of a new selector, in the order of its logits."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.screening import is_excluded
from mlp_select.errors import InputError, first_few, option
from mlp_select.gemm.kernels import Kernel, match
from mlp_select.inference.selector import Selector
from mlp_select.training import pruning
from mlp_select.training.architecture import affordable_kernels
from mlp_select.training.config import Config

_MOST_TIMED_KERNELS = 128  # by default; more only fit the noise


class KernelSubset(NamedTuple):
    kernels: tuple[Kernel, ...]
    columns: np.ndarray  # each one's column in the benchmarks, or -1
    pinned: int  # this many at the front stay, even if they are never picked


def candidates(benchmarks: Benchmarks, config: Config) -> np.ndarray:
    """The columns that may be kept: if any kernel has parameters, only such kernels."""
    timed = np.fmax.reduce(benchmarks.speed, axis=0) > 0
    if benchmarks.pickable:
        timed &= np.isin(benchmarks.kernels, benchmarks.pickable)
    described = timed & np.array([x.parameters is not None for x in benchmarks.solutions])
    return np.flatnonzero(described if config.require_parameters and described.any() else timed)


def _too_many(kernels: int) -> InputError:
    return InputError(
        f"{option('keep_kernels')} keeps {kernels} kernels, above {option('max_kernels')}"
    )


def _same_as(old: Selector, benchmarks: Benchmarks, config: Config) -> KernelSubset:
    if config.max_kernels is not None and config.max_kernels < len(old.solutions):
        raise _too_many(len(old.solutions))
    if is_excluded(old.solutions, benchmarks.excluded)[np.argsort(old.table)[:2]].any():
        raise InputError(
            "an excluded kernel is one of the two that the runtime falls back to, whatever the "
            f"network says; train without {option('keep_kernels')}, and rebuild"
        )
    columns = match(old.solutions, benchmarks.solutions)

    def described(kernel: Kernel, column: int) -> Kernel:
        if kernel.parameters is not None or column < 0 or not benchmarks.solutions[column].identity:
            return kernel
        return replace(benchmarks.solutions[column], name=kernel.name)

    return KernelSubset(tuple(map(described, old.solutions, columns)), columns, len(columns))


def with_known_kernels(benchmarks: Benchmarks, old: Selector) -> Benchmarks:
    """The benchmarks, with what the old selector knows about kernels that they only name."""
    if not old.problem.is_compatible(benchmarks.problem):
        raise InputError(
            f"{option('init')} is for {old.problem}, the data for {benchmarks.problem}"
        )
    positions = match(benchmarks.solutions, old.solutions)
    if positions.max() < 0:
        raise InputError(
            f"the data has none of the kernels of {option('init')} ({first_few(old.kernels, 1)})"
        )
    kernels = (
        old.solutions[i] if i >= 0 and not kernel.identity else kernel
        for kernel, i in zip(benchmarks.solutions, positions, strict=True)
    )
    return replace(benchmarks, solutions=tuple(kernels), problem=benchmarks.problem | old.problem)


def choose_kernels(benchmarks: Benchmarks, config: Config, old: Selector | None) -> KernelSubset:
    if old is not None and config.keep_kernels:
        return _same_as(old, benchmarks, config)
    columns = candidates(benchmarks, config)
    efficiency, weights = pruning.efficiency_table(benchmarks, columns)
    first = pruning.fallbacks(efficiency, weights, benchmarks.general[columns])
    if config.keep_kernels:
        if config.max_kernels is not None and config.max_kernels < len(columns):
            raise _too_many(len(columns))
        chosen = list(dict.fromkeys([*first, *range(len(columns))]))
    else:
        most, required = config.max_kernels or affordable_kernels(config), first
        if config.max_kernels is None and benchmarks.kind == "timings":
            most = min(most, _MOST_TIMED_KERNELS)
        if config.max_kernels is None and old is not None:  # they may serve the old sizes
            inherited = match([benchmarks.solutions[i] for i in columns], old.solutions) >= 0
            required = list(dict.fromkeys([*first, *np.flatnonzero(inherited).tolist()]))
            most = max(most, len(required))
        chosen = pruning.best_subset(efficiency, weights, required, most)
    kernels = tuple(benchmarks.solutions[i] for i in columns[chosen])
    return KernelSubset(
        kernels, columns[chosen], len(chosen) if config.keep_kernels else len(first)
    )
