"""Invent unmeasured problems that resemble given ones.

Training labels such problems, `suggest` and `tune` choose among them, and `deploy` tries a library
on them. No other module invents problems.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from mlp_select.problems.constraints import may_run, numbers_in
from mlp_select.problems.kernel_list import KernelList
from mlp_select.problems.sizes import CLAMP, INT32_MAX
from mlp_select.problems.space import GEMM, Space, alignment

# These were chosen by the held-out quality of fits on the A100 and the simulated tables.
_NEIGHBOURS = 30
_SWAPPED_DIMENSIONS = 2  # On average this many come from another measured problem.
_FAR_SWAP_SHARE = 0.1  # Share of swaps that take from any problem and not from a neighbour.
_NUDGE_SHARE = 0.4  # Share of numbers that move off the measured values.
_NUDGE_OCTAVES = 0.25
_ADJACENT = 3  # `between` moves towards one of this many nearest problems.

_FEW_DIMENSIONS = 4  # With more than a GEMM has, each dimension changes less often.
_USUAL_MULTIPLES = (1, 8, 64)
_REDRAWN_SHARES = (0.7, 0.7, 0.3, 0.7)  # How often M, N, batch and K get a new value.
_MISALIGNED_SHARE = 0.5  # Share of clamped numbers that may get another measured size's alignment.
_LIMIT_OCTAVES = (-1, 2)  # Mostly past a limit, because the measured sizes teach the other side.
_MOVED_SHARE = 0.6  # Share of numbers that `moved` changes.
_ALIGNED_SHARE = 0.9  # Share of those that keep their alignment, as a model's weights do.
_MOST_HALVINGS = 10  # `less_aligned` halves an alignment up to this many times.
# These bound the time and the memory of `necessary`.
_MOST_PROBES = 5000
_PROBED_CELLS = 5_000_000


def _neighbours(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the nearest points to each of `rows`. In many dimensions an exact search is slow."""
    ranks = [*range(1, min(_NEIGHBOURS, len(points)) + 1)]
    return KDTree(points).query(
        points[rows], ranks, eps=0 if points.shape[1] <= _FEW_DIMENSIONS else 1
    )[1]


def near(
    sizes: np.ndarray,
    weights: np.ndarray,
    count: int,
    rng: np.random.Generator,
    space: Space = GEMM,
) -> np.ndarray:
    """Return `count` problems among the measured `sizes`, which are drawn by their `weights`.

    Each starts as a measured problem, and swaps a few dimensions for those of its neighbours. Some
    numbers are then nudged, which keeps their alignment and stays within the measured range.
    """
    shape = (count, sizes.shape[1])
    varying = max(int(np.count_nonzero(np.ptp(sizes, axis=0))), _FEW_DIMENSIONS)

    def chance(share: float) -> np.ndarray:
        return rng.random(shape) < share

    own = rng.choice(len(sizes), (count, 1), p=weights / weights.sum())
    used, position = np.unique(own, return_inverse=True)
    neighbours = _neighbours(space.points(sizes), used)
    other = neighbours[position.reshape(count, 1), rng.integers(neighbours.shape[1], size=shape)]
    other = np.where(chance(_FAR_SWAP_SHARE), rng.integers(len(sizes), size=shape), other)
    sources = np.where(chance(_SWAPPED_DIMENSIONS / varying), other, own)
    drawn = np.take_along_axis(sizes, sources, axis=0)

    step, factor = alignment(drawn), 2 ** rng.normal(0, _NUDGE_OCTAVES, shape)
    multiples = np.round(drawn * factor / step).clip(np.minimum(drawn, 1), 2**53)
    nudged = (multiples * step).clip(max=2**62).astype(np.int64)
    inside = (nudged >= sizes.min(axis=0)) & (nudged <= sizes.max(axis=0))
    is_nudged = chance(_NUDGE_SHARE * _FEW_DIMENSIONS / varying) & space.has_values_between(sizes)
    return np.where(inside & is_nudged, nudged, drawn)


def between(
    like: np.ndarray, sizes: np.ndarray, rng: np.random.Generator, space: Space
) -> np.ndarray:
    """Return the problems `like`, each moved part of the way to one of the nearest of `sizes`.

    A nudge keeps a number's alignment, so it never leaves a power of two. This fills those gaps.
    """
    ranks = [*range(1, min(_ADJACENT + 1, len(sizes)) + 1)]
    nearest = KDTree(space.points(sizes)).query(space.points(like), ranks, eps=1)[1]
    other = sizes[nearest[np.arange(len(like)), rng.integers(len(ranks), size=len(like))]]
    share = rng.random((len(like), 1)) / 2
    step = np.maximum(
        np.minimum(alignment(like), alignment(other)) >> rng.integers(3, size=like.shape), 1
    )
    mixed = np.maximum(like, 1) ** (1 - share) * np.maximum(other, 1) ** share
    rounded = (np.maximum(np.round(mixed / step), 1) * step).clip(max=INT32_MAX).astype(np.int64)
    return np.where(space.has_values_between(sizes) & (like != other), rounded, like)


def moved(
    sizes: np.ndarray, octaves: float, rng: np.random.Generator, space: Space = GEMM
) -> np.ndarray:
    """Return `sizes` with most numbers moved by up to `octaves`, also past the range of `sizes`.

    Categories, zeros and a GEMM's batch stay as they are.
    """
    sizes = np.minimum(sizes, INT32_MAX).astype(np.int64)
    step = np.where(rng.random(sizes.shape) < _ALIGNED_SHARE, np.minimum(alignment(sizes), 64), 1)
    factor = 2 ** rng.uniform(-octaves, octaves, sizes.shape)
    scaled = np.maximum(np.round(sizes * factor / step), 1) * step
    moves = (rng.random(sizes.shape) < _MOVED_SHARE) & space.is_length & (sizes > 0)
    return np.where(moves, scaled, sizes).clip(max=INT32_MAX).astype(np.int64)


def less_aligned(sizes: np.ndarray, rng: np.random.Generator, space: Space) -> np.ndarray:
    """Return each problem with one of its numbers a little larger, and so divisible by less."""
    steps = alignment(np.maximum(sizes, 1)) >> rng.integers(1, _MOST_HALVINGS + 1, sizes.shape)
    chosen = (rng.random(sizes.shape) * space.is_number).argmax(axis=1, keepdims=True)
    moves = (np.arange(sizes.shape[1])[None] == chosen) & space.is_number
    return (sizes + moves * steps).clip(max=INT32_MAX)


def _probes(
    sizes: np.ndarray,
    constraints: Sequence[str],
    kernels: KernelList,
    rng: np.random.Generator,
    space: Space,
) -> np.ndarray:
    """Return some of `sizes`, and problems of every sort that constraints could tell apart.

    Their numbers are those that the constraints and the settings state, with their neighbours and
    multiples, and others of any magnitude and alignment.
    """
    count = int(np.clip(_PROBED_CELLS // len(kernels), 1, _MOST_PROBES))
    settings = (x for own in kernels.settings.values() for x in own.values if type(x) is int)
    stated = np.array([min(abs(x), INT32_MAX) for x in {1, *numbers_in(constraints), *settings}])
    shape = (count, sizes.shape[1])
    anything = (2 ** rng.uniform(0, 31, shape) ** rng.uniform(0.5, 1, shape)).astype(np.int64)
    one, other = rng.choice(stated, (2, *shape))
    options = [
        rng.choice(sizes, count),
        anything,
        one + rng.integers(-1, 2, shape),
        one * other + rng.integers(-1, 2, shape),
        one * (anything // np.maximum(one, 1) | 1),
    ]
    drawn = np.choose(rng.integers(len(options), size=shape), options).clip(space.lowest, INT32_MAX)
    categories = rng.integers([x.largest + 1 for x in space.dimensions], size=shape)
    return np.concatenate(
        [rng.permutation(sizes)[:count], np.where(space.is_number, drawn, categories)]
    )


def necessary(
    sizes: np.ndarray,
    constraints: Sequence[str],
    kernels: KernelList,
    space: Space,
    kept: Sequence[int] = (),
) -> list[int]:
    """Return few kernels that, with those `kept`, serve every problem that any of them serves.

    Kernels go by their positions. Of two that are valid equally often, the earlier is taken. The
    problems that are looked at are some of `sizes`, and thousands of every other sort.
    """
    probes = _probes(sizes, constraints, kernels, np.random.default_rng(0), space)
    valid, added = may_run(constraints, space, kernels, probes), []
    valid = valid[valid.any(axis=1) & ~valid[:, list(kept)].any(axis=1)]
    while len(valid):
        added.append(int(valid.sum(axis=0).argmax()))
        valid = valid[~valid[:, added[-1]]]
    return added


def _usual_multiples(count: int, rng: np.random.Generator) -> np.ndarray:
    step = rng.choice(_USUAL_MULTIPLES, (count, 4))
    step[:, 2] = 1
    return step


def realigned(like: np.ndarray, measured: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the GEMM sizes `like`, nudged to any alignment within the range of `measured`."""
    step = _usual_multiples(len(like), rng)
    nudged = np.ceil(like * 2 ** rng.normal(0, _NUDGE_OCTAVES, like.shape) / step) * step
    nudged = nudged.clip(max=2**62).astype(np.int64)
    inside = nudged.clip(measured.min(axis=0), measured.max(axis=0))
    return np.where(rng.random(like.shape) < _REDRAWN_SHARES, inside, like)


def misaligned_past_clamp(
    sizes: np.ndarray, measured: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return GEMM sizes in which some clamped M, N and K get a measured size's lower alignment.

    A network cannot see the alignment of a clamped number. If all samples in a size range happened
    to be aligned, it would pick a kernel there that cannot run the other sizes of the range.
    """
    wanted = alignment(rng.choice(measured, len(sizes)))
    is_hidden = (sizes > np.array(CLAMP)) & GEMM.is_length
    moves = is_hidden & (wanted < alignment(sizes)) & (rng.random(sizes.shape) < _MISALIGNED_SHARE)
    return np.where(moves, sizes - wanted, sizes)  # Rounding up could add a tile.


def anywhere(like: np.ndarray, varying: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the GEMM sizes `like`, with most `varying` dimensions drawn from the whole range."""
    step = _usual_multiples(len(like), rng)
    top = np.maximum(CLAMP, like.max(axis=0, initial=1)).clip(max=INT32_MAX)
    spread = 2 ** rng.uniform(-0.5, np.log2(top) + 0.5, like.shape)
    drawn = (np.ceil(spread / step) * step).astype(np.int64)
    return np.where(varying & (rng.random(like.shape) < _REDRAWN_SHARES), drawn, like)


def around_limits(like: np.ndarray, outputs: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """Scale M and N of the GEMM sizes `like`, so that M * N * batch is near one of `outputs`."""
    wanted = rng.choice(outputs, len(like)) * 2 ** rng.uniform(*_LIMIT_OCTAVES, len(like))
    growth, share = wanted / like[:, :3].prod(axis=1, dtype=float), rng.random(len(like))
    scaled = like.astype(float)
    scaled[:, 0] *= growth**share
    scaled[:, 1] *= growth ** (1 - share)
    step = np.minimum(alignment(like), np.ceil(scaled))  # The alignment stays where there is room.
    return (np.ceil(scaled / step) * step).clip(1, INT32_MAX).astype(np.int64)


def distance(sizes: np.ndarray, others: np.ndarray, space: Space = GEMM) -> np.ndarray:
    """Return the distance in octaves from each problem to the nearest of `others`."""
    return KDTree(space.points(others)).query(space.points(sizes))[0]


def distinct(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row of each distinct problem, and each row's position among those.

    `np.unique(axis=0)` gives the same, but takes five times as long.
    """
    order = np.lexsort(sizes.T[::-1])
    is_first = np.append(True, np.diff(sizes[order], axis=0).any(axis=1))
    inverse = np.empty(len(sizes), np.int64)
    inverse[order] = np.cumsum(is_first) - 1
    return order[is_first], inverse
