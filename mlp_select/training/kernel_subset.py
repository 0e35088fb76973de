"""The kernels of a new selector, in the order of its logits."""

from dataclasses import replace

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.cells import UNTRIED
from mlp_select.data.screening import is_excluded
from mlp_select.errors import InputError, first_few, option
from mlp_select.gemm.kernels import Kernel, match
from mlp_select.gemm.sizes import find_rows
from mlp_select.inference.selector import Selector
from mlp_select.surrogate.teacher import Teacher
from mlp_select.training import pruning
from mlp_select.training.architecture import affordable_kernels
from mlp_select.training.config import Config
from mlp_select.training.distillation import distilled

FEW_SIZES = 100  # below this there is little to learn from
_MOST_KERNELS, _MOST_FOR_FEW_SIZES = 128, 32  # by default; more only fit the noise
# These bound the time and the memory.
_MOST_TAUGHT_CELLS = 6_000_000
_MOST_PROBES, _PROBES_FOR_A_SIZE, _MOST_PROBED_CELLS = 2000, 20, 1_000_000


def _is_timed(benchmarks: Benchmarks) -> np.ndarray:
    return np.fmax.reduce(benchmarks.speed, axis=0) > 0


def candidates(benchmarks: Benchmarks, config: Config) -> np.ndarray:
    """The columns that may be kept: if any kernel has parameters, only such kernels."""
    timed = _is_timed(benchmarks)
    if benchmarks.pickable:
        timed &= np.isin(benchmarks.kernels, benchmarks.pickable)
    described = timed & np.array([x.parameters is not None for x in benchmarks.solutions])
    return np.flatnonzero(described if config.require_parameters and described.any() else timed)


def _too_many(kernels: int) -> InputError:
    return InputError(
        f"{option('keep_kernels')} keeps {kernels} kernels, above {option('max_kernels')}"
    )


def with_kernels_of(old: Selector, benchmarks: Benchmarks, config: Config) -> Benchmarks:
    """The benchmarks with exactly the kernels of `old` as their first columns, timed or not."""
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

    others = np.setdiff1d(np.arange(len(benchmarks.solutions)), columns)
    kernels = (*map(described, old.solutions, columns), *(benchmarks.solutions[i] for i in others))
    order = np.concatenate([columns, others])
    speed = np.where(order < 0, UNTRIED, benchmarks.speed[:, order])
    return replace(benchmarks, speed=speed, solutions=kernels, failed=None)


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


def _inherited(benchmarks: Benchmarks, columns: np.ndarray, old: Selector | None) -> list[int]:
    """The positions in `columns` of the kernels that `old` has too. They may serve its sizes."""
    if old is None:
        return []
    kernels = [benchmarks.solutions[i] for i in columns]
    return np.flatnonzero(match(kernels, old.solutions) >= 0).tolist()


def taught_columns(benchmarks: Benchmarks, config: Config, old: Selector | None) -> np.ndarray:
    """The columns that the teacher learns from: every timed one, unless the table is huge.

    A huge table has timings enough in the kernels that could be kept.
    """
    rows, kernels = benchmarks.speed.shape
    kept = np.arange(len(old.solutions) if old is not None and config.keep_kernels else 0)
    if rows * kernels <= _MOST_TAUGHT_CELLS and benchmarks.kind == "timings":
        return np.union1d(kept, np.flatnonzero(_is_timed(benchmarks)))
    columns = candidates(benchmarks, config)
    if config.keep_kernels:
        return columns if old is None else kept
    efficiency, weights = pruning.efficiency_table(benchmarks, columns)
    first = pruning.fallbacks(efficiency, weights, benchmarks.general[columns])
    required = list(dict.fromkeys([*first, *_inherited(benchmarks, columns, old)]))
    most = max(_most_kernels(benchmarks, config), len(required))
    if benchmarks.kind == "timings":  # another kernel's wins would teach nothing
        most = max(most, _MOST_TAUGHT_CELLS // rows)
    return np.sort(columns[pruning.greedy(efficiency, weights, required, most)])


def _most_kernels(benchmarks: Benchmarks, config: Config) -> int:
    if config.max_kernels is not None:
        return config.max_kernels
    few = benchmarks.kind == "timings" and len(benchmarks.sizes) < FEW_SIZES
    return min(affordable_kernels(config), _MOST_FOR_FEW_SIZES if few else _MOST_KERNELS)


def _evidence(
    benchmarks: Benchmarks,
    taught: np.ndarray,
    positions: np.ndarray,
    teacher: Teacher | None,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The efficiency `[rows, positions]` that kernels are chosen by, and the rows' weights.

    The teacher's view counts too, or the choice would follow the noise and the gaps of the table.
    """
    if teacher is None or teacher.model is None:
        return pruning.efficiency_table(benchmarks, taught[positions])
    probes = min(_MOST_PROBES, _PROBES_FOR_A_SIZE * len(benchmarks.sizes))
    probes = max(min(probes, _MOST_PROBED_CELLS // len(positions)), 1)
    sizes, efficiency, weights = distilled(teacher, positions, probes, rng)
    # A kernel that is poor at every measured size earns no place by an extrapolation.
    at_best = efficiency[find_rows(benchmarks.sizes, sizes)].max(axis=0)
    return np.minimum(efficiency, at_best), weights.astype(np.float32)


def choose_kernels(
    benchmarks: Benchmarks,
    taught: np.ndarray,
    teacher: Teacher | None,
    config: Config,
    old: Selector | None,
    rng: np.random.Generator,
) -> tuple[np.ndarray, int]:
    """Positions in `taught`, in logit order, and how many at the front stay even if unpicked."""
    if old is not None and config.keep_kernels:
        return np.arange(len(old.solutions)), len(old.solutions)
    positions = np.flatnonzero(np.isin(taught, candidates(benchmarks, config)))
    efficiency, weights = _evidence(benchmarks, taught, positions, teacher, rng)
    first = pruning.fallbacks(efficiency, weights, benchmarks.general[taught[positions]])
    if config.keep_kernels:
        if config.max_kernels is not None and config.max_kernels < len(positions):
            raise _too_many(len(positions))
        return positions[list(dict.fromkeys([*first, *range(len(positions))]))], len(positions)
    most, required = _most_kernels(benchmarks, config), first
    if config.max_kernels is None and old is not None:
        required = list(dict.fromkeys([*first, *_inherited(benchmarks, taught[positions], old)]))
        most = max(most, len(required))
    chosen = pruning.best_subset(efficiency, weights, required, most)
    # The teacher may favour a kernel that the measurements show to be of no use.
    speed = benchmarks.speed[:, taught[positions[chosen]]]
    is_kept = ~pruning.outclassed(speed, efficiency[:, chosen] > 0) | np.isin(chosen, required)
    return positions[chosen][is_kept], min(len(first), len(chosen))
