"""Unmeasured sizes that resemble the measured ones."""

import numpy as np
from scipy.spatial import KDTree

from mlp_select.gemm.sizes import CLAMP

_NEIGHBOURS = 30
_FAR_SWAPS = 0.1  # the share of swaps that take from any size, not from a neighbour
_NUDGES = 0.15  # the share of dimensions that move off the measured values
_NUDGE_OCTAVES = 0.25


def alignment(sizes: np.ndarray) -> np.ndarray:
    """The largest power of two, up to 256, that divides each dimension."""
    return np.minimum(sizes & -sizes, 256)


def near(
    sizes: np.ndarray, weights: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Each starts as a measured size, and swaps half of its dimensions for its neighbours'.

    A few dimensions are then nudged. That keeps their alignment and stays in the measured range.
    """
    logs = np.log2(sizes)
    neighbours = KDTree(logs).query(logs, [*range(1, min(_NEIGHBOURS, len(sizes)) + 1)])[1]
    shape = (count, 4)
    own = rng.choice(len(sizes), (count, 1), p=weights / weights.sum())
    other = neighbours[own, rng.integers(neighbours.shape[1], size=shape)]
    other = np.where(rng.random(shape) < _FAR_SWAPS, rng.integers(len(sizes), size=shape), other)
    drawn = np.take_along_axis(sizes, np.where(rng.random(shape) < 0.5, other, own), axis=0)
    step = alignment(drawn)
    nudged = (
        np.round(drawn * 2 ** rng.normal(0, _NUDGE_OCTAVES, shape) / step).clip(1, 2**53) * step
    )
    nudged = nudged.clip(sizes.min(axis=0), sizes.max(axis=0).clip(max=2**62)).astype(np.int64)
    return np.where(rng.random(shape) < _NUDGES, nudged, drawn)


def anywhere(like: np.ndarray, varying: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The sizes `like`, with most of their `varying` dimensions drawn from the whole range."""
    step = rng.choice([1, 8, 64], like.shape)
    step[:, 2] = 1
    spread = 2 ** (rng.random(like.shape) * (np.log2(CLAMP) + 1) - 0.5)
    drawn = (np.ceil(spread / step) * step).astype(np.int64)
    return np.where(varying & (rng.random(like.shape) < [0.7, 0.7, 0.3, 0.7]), drawn, like)


def distance(sizes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From each size to the nearest of `others`, in octaves."""
    return KDTree(np.log2(others)).query(np.log2(sizes))[0]
