"""Unmeasured sizes that resemble the measured ones."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from mlp_select.gemm.sizes import CLAMP, INT32_MAX

# Chosen on the A100 and the simulated tables.
_NEIGHBOURS = 30
_SWAPS = 0.5  # the share of dimensions that come from another measured size
_FAR_SWAPS = 0.1  # the share of swaps that take from any size, not from a neighbour
_NUDGES = 0.4  # the share of dimensions that move off the measured values
_NUDGE_OCTAVES = 0.25
# Set by judgement, for sizes that need not resemble the measured ones.
_USUAL_MULTIPLES = (1, 8, 64)
_REDRAWN = (0.7, 0.7, 0.3, 0.7)  # how often each of (M, N, batch, K) is
_LIMIT_OCTAVES = (-1, 2)  # mostly past a limit, since the measured sizes teach the other side


def alignment(sizes: np.ndarray) -> np.ndarray:
    """The largest power of two, up to 256, that divides each dimension."""
    return np.minimum(sizes & -sizes, 256)


def near(
    sizes: np.ndarray, weights: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Each starts as a measured size, and swaps half of its dimensions for its neighbours'.

    Some dimensions are then nudged. That keeps their alignment and stays in the measured range.
    """
    logs, shape = np.log2(sizes), (count, 4)
    own = rng.choice(len(sizes), (count, 1), p=weights / weights.sum())
    used, position = np.unique(own, return_inverse=True)
    ranks = [*range(1, min(_NEIGHBOURS, len(sizes)) + 1)]
    neighbours = KDTree(logs).query(logs[used], ranks)[1]
    other = neighbours[position.reshape(count, 1), rng.integers(len(ranks), size=shape)]
    other = np.where(rng.random(shape) < _FAR_SWAPS, rng.integers(len(sizes), size=shape), other)
    drawn = np.take_along_axis(sizes, np.where(rng.random(shape) < _SWAPS, other, own), axis=0)
    step = alignment(drawn)
    multiples = np.round(drawn * 2 ** rng.normal(0, _NUDGE_OCTAVES, shape) / step).clip(1, 2**53)
    nudged = (multiples * step).clip(max=2**62).astype(np.int64)
    inside = (nudged >= sizes.min(axis=0)) & (nudged <= sizes.max(axis=0))
    return np.where(inside & (rng.random(shape) < _NUDGES), nudged, drawn)


def _usual_multiples(count: int, rng: np.random.Generator) -> np.ndarray:
    step = rng.choice(_USUAL_MULTIPLES, (count, 4))
    step[:, 2] = 1
    return step


def realigned(like: np.ndarray, measured: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The sizes `like`, nudged to any alignment within the range of the `measured` ones."""
    step = _usual_multiples(len(like), rng)
    moved = np.ceil(like * 2 ** rng.normal(0, _NUDGE_OCTAVES, like.shape) / step) * step
    moved = moved.clip(max=2**62).astype(np.int64).clip(measured.min(axis=0), measured.max(axis=0))
    return np.where(rng.random(like.shape) < _REDRAWN, moved, like)


def anywhere(like: np.ndarray, varying: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The sizes `like`, with most of their `varying` dimensions drawn from the whole range."""
    step = _usual_multiples(len(like), rng)
    top = np.maximum(CLAMP, like.max(axis=0, initial=1)).clip(max=INT32_MAX)
    spread = 2 ** rng.uniform(-0.5, np.log2(top) + 0.5, like.shape)
    drawn = (np.ceil(spread / step) * step).astype(np.int64)
    return np.where(varying & (rng.random(like.shape) < _REDRAWN), drawn, like)


def around_limits(like: np.ndarray, outputs: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """The sizes `like`, with M and N scaled so that M * N * batch is near one of `outputs`."""
    wanted = rng.choice(outputs, len(like)) * 2 ** rng.uniform(*_LIMIT_OCTAVES, len(like))
    growth, share = wanted / like[:, :3].prod(axis=1, dtype=float), rng.random(len(like))
    scaled = like.astype(float)
    scaled[:, 0] *= growth**share
    scaled[:, 1] *= growth ** (1 - share)
    step = np.minimum(alignment(like), np.ceil(scaled))  # the alignment stays where there is room
    return (np.ceil(scaled / step) * step).clip(1, INT32_MAX).astype(np.int64)


def distance(sizes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From each size to the nearest of `others`, in octaves."""
    return KDTree(np.log2(others)).query(np.log2(sizes))[0]


def distinct(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct size's first row, and each row's position among those.

    `np.unique(axis=0)` gives the same, in five times the time.
    """
    order = np.lexsort(sizes.T[::-1])
    is_first = np.append(True, np.diff(sizes[order], axis=0).any(axis=1))
    inverse = np.empty(len(sizes), np.int64)
    inverse[order] = np.cumsum(is_first) - 1
    return order[is_first], inverse
