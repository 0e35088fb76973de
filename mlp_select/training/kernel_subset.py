"""Choose the kernels of a new selector, in the order of its logits."""

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.coverage import SIZE_GAIN, best_subset, efficiency_table, greedy
from mlp_select.data.screening import is_excluded
from mlp_select.errors import InputError, option
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import match
from mlp_select.problems.kernel_list import KernelList
from mlp_select.problems.sampling import necessary
from mlp_select.problems.sizes import find_rows
from mlp_select.surrogate.teacher import Teacher
from mlp_select.training.config import Config
from mlp_select.training.distillation import distilled
from mlp_select.training.student import affordable_kernels

FEW_SIZES = 100  # A table with fewer problems has little to learn from.
# By default a selector keeps at most this many kernels. More only fit the noise.
_MOST_KERNELS = 128
_MOST_FOR_FEW_SIZES = 32
# Between few measurements, the best pick is often a kernel that is second best at those on both
# sides. It leads by little at any one problem, so this much is enough to keep it.
_GAIN_FOR_FEW_SIZES = 0.002
# These bound the time and the memory. A probe is an invented problem that helps choose kernels.
_MOST_TEACHER_CELLS = 6_000_000
_MOST_PROBES = 2000
_PROBES_FOR_A_SIZE = 80
_MOST_PROBED_CELLS = 1_000_000


def _is_usable(benchmarks: Benchmarks) -> np.ndarray:
    """Return whether each kernel has a timing, or is needed where the table has no problem."""
    usable = np.fmax.reduce(benchmarks.speed, axis=0) > 0
    if not benchmarks.constraints:
        return usable
    elsewhere = ~benchmarks.allowed.any(axis=0) & ~is_excluded(
        benchmarks.solutions, benchmarks.excluded
    )
    if elsewhere.any():
        columns = np.flatnonzero(usable | elsewhere)
        kernels, kept = (
            KernelList(benchmarks.solutions[i] for i in columns),
            np.flatnonzero(usable[columns]).tolist(),
        )
        needed = necessary(
            benchmarks.sizes, benchmarks.constraints, kernels, benchmarks.space, kept
        )
        usable[columns[needed]] = True
    return usable


def candidates(benchmarks: Benchmarks, config: Config) -> np.ndarray:
    """Return the columns that may be kept. If any kernel has parameters, only such kernels may."""
    timed = _is_usable(benchmarks)
    if benchmarks.pickable:
        timed &= np.isin(benchmarks.kernels, benchmarks.pickable)
    described = timed & np.array([x.parameters is not None for x in benchmarks.solutions])
    return np.flatnonzero(described if config.require_parameters and described.any() else timed)


def too_many_kernels(count: int) -> InputError:
    """Return the error for a config that both keeps `count` kernels and allows fewer."""
    return InputError(
        f"{option('keep_kernels')} keeps {count} kernels, above {option('max_kernels')}"
    )


def _first(
    benchmarks: Benchmarks,
    columns: np.ndarray,
    efficiency: np.ndarray,
    weights: np.ndarray,
    config: Config,
) -> list[int]:
    """Return the positions in `columns` that come first, and stay even if they are never picked.

    Those are a kernel to fall back to, or two for Tensile's runtime. Then come the kernels without
    which the constraints would leave some problem with none.
    """
    first = fallbacks(efficiency, weights, benchmarks.general[columns])
    first = first[: 2 if benchmarks.space.is_gemm else 1][: _most_kernels(benchmarks, config)]
    if not (constraints := benchmarks.constraints):
        return first
    ranked = np.argsort(-(weights @ efficiency), kind="stable").tolist()
    kernels = KernelList(benchmarks.solutions[columns[i]] for i in ranked)
    for kept in (first, []):
        needed = necessary(
            benchmarks.sizes, constraints, kernels, benchmarks.space, [*map(ranked.index, kept)]
        )
        if len(found := [*kept, *(ranked[i] for i in needed)]) <= (
            config.max_kernels or len(found)
        ):
            return found
    raise InputError(
        f"the constraints make {len(found)} kernels necessary, above {option('max_kernels')}"
    )


def _with_inherited(
    first: list[int], benchmarks: Benchmarks, columns: np.ndarray, old: Selector | None
) -> list[int]:
    """Add the positions in `columns` of the kernels of `old`, which may serve its problems."""
    if old is None:
        return first
    inherited = match([benchmarks.solutions[i] for i in columns], old.solutions) >= 0
    return list(dict.fromkeys([*first, *np.flatnonzero(inherited).tolist()]))


def _has_few_sizes(benchmarks: Benchmarks) -> bool:
    return benchmarks.kind == "timings" and len(benchmarks.sizes) < FEW_SIZES


def _most_kernels(benchmarks: Benchmarks, config: Config) -> int:
    if config.max_kernels is not None:
        return config.max_kernels
    affordable = affordable_kernels(config, benchmarks.space)
    return min(affordable, _MOST_FOR_FEW_SIZES if _has_few_sizes(benchmarks) else _MOST_KERNELS)


def teacher_columns(benchmarks: Benchmarks, config: Config, old: Selector | None) -> np.ndarray:
    """Return the columns that the teacher learns from: every timed one, unless the table is huge.

    A huge table has timings enough in the kernels that could be kept.
    """
    rows, kernels = benchmarks.speed.shape
    kept = np.arange(len(old.solutions) if old is not None and config.keep_kernels else 0)
    if rows * kernels <= _MOST_TEACHER_CELLS and benchmarks.kind == "timings":
        return np.union1d(kept, np.flatnonzero(_is_usable(benchmarks)))
    columns = candidates(benchmarks, config)
    if config.keep_kernels:
        return columns if old is None else kept
    efficiency, weights = efficiency_table(benchmarks, columns)
    first = _first(benchmarks, columns, efficiency, weights, config)
    required = _with_inherited(first, benchmarks, columns, old)
    most = max(_most_kernels(benchmarks, config), len(required))
    if benchmarks.kind == "timings":  # With winners alone, one kernel says nothing about another.
        most = max(most, _MOST_TEACHER_CELLS // rows)
    return np.sort(columns[greedy(efficiency, weights, required, most)])


def _evidence(
    teacher: Teacher, positions: np.ndarray, prior_sizes: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the efficiency `[rows, positions]` that kernels are chosen by, and the rows' weights.

    The teacher's labels count too, or the choice would follow the noise and the gaps of the table.
    """
    measured = teacher.targets.sizes
    probes = min(_MOST_PROBES, _PROBES_FOR_A_SIZE * (len(measured) + len(prior_sizes)))
    probes = max(min(probes, _MOST_PROBED_CELLS // len(positions)), 1)
    sizes, efficiency, weights = distilled(teacher, positions, probes, prior_sizes, rng)
    if not len(prior_sizes):
        # A kernel that is poor on every measured problem earns no place by an extrapolation.
        efficiency = np.minimum(efficiency, efficiency[find_rows(measured, sizes)].max(axis=0))
    return efficiency, weights.astype(np.float32)


def choose_kernels(
    benchmarks: Benchmarks,
    columns: np.ndarray,
    teacher: Teacher | None,
    prior_sizes: np.ndarray,
    config: Config,
    old: Selector | None,
    rng: np.random.Generator,
) -> tuple[np.ndarray, int]:
    """Choose among the teacher's `columns`.

    Returns:
        Positions in `columns`, in the order of the logits. And how many at the front must stay
        even if they are never picked.
    """
    if old is not None and config.keep_kernels:
        return np.arange(len(old.solutions)), len(old.solutions)
    positions = np.flatnonzero(np.isin(columns, candidates(benchmarks, config)))
    columns = columns[positions]
    if teacher is None or (teacher.model is None and not _has_few_sizes(benchmarks)):
        efficiency, weights = efficiency_table(benchmarks, columns)
    else:
        efficiency, weights = _evidence(teacher, positions, prior_sizes, rng)
    first = _first(benchmarks, columns, efficiency, weights, config)
    if config.keep_kernels:
        if config.max_kernels is not None and config.max_kernels < len(positions):
            raise too_many_kernels(len(positions))
        return positions[list(dict.fromkeys([*first, *range(len(positions))]))], len(positions)
    most, required = max(_most_kernels(benchmarks, config), len(first)), first
    if config.max_kernels is None:
        required = _with_inherited(first, benchmarks, columns, old)
        most = max(most, len(required)) if old is not None else most
    gain = _GAIN_FOR_FEW_SIZES if teacher and _has_few_sizes(benchmarks) else SIZE_GAIN
    chosen = best_subset(efficiency, weights, required, most, gain)
    # The teacher may favour a kernel that the measurements show to be of no use.
    is_beaten = dominated(benchmarks.speed[:, columns[chosen]], efficiency[:, chosen] > 0)
    return positions[chosen][~is_beaten | np.isin(chosen, required)], min(len(first), len(chosen))


def fallbacks(efficiency: np.ndarray, weights: np.ndarray, general: np.ndarray) -> list[int]:
    """Return the two best kernels that run every size, or else the best kernel.

    The runtime falls back to whichever of the first two scored lower, so each must be good alone.
    """
    ranked = np.lexsort((-(weights @ efficiency), ~general))
    return ranked[: np.clip(general.sum(), 1, 2)].tolist()


def dominated(speed: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """Return whether each kernel was tried at every size, and always lost to the same rival.

    `speed` is `[measured sizes, kernels]`. The rival must also run wherever the kernel does, by
    `runs`, which is `[any sizes, kernels]`.
    """
    verdicts = np.zeros(speed.shape[1], bool)
    for kernel in np.flatnonzero(~np.isnan(speed).any(axis=0)):
        timed = speed[speed[:, kernel] > 0]
        is_faster = (timed > timed[:, kernel, None]).all(axis=0)
        verdicts[kernel] = len(timed) and (is_faster & runs[runs[:, kernel]].all(axis=0)).any()
    return verdicts
