"""Bound the sizes that a network is trusted with, by a few boxes around the measured ones."""

import numpy as np

from mlp_select.gemm.sizes import INT32_MAX, as_int32
from mlp_select.network.ranges import Box

# These are judgements, not fitted values. The margin is about how far training's samples stray
# from the measured sizes, and it keeps the next power of two out. The batch gets no margin.
_MARGIN = np.array([1.5, 1.5, 1, 1.5])
_FAR_OCTAVES = 2  # A size is far if it differs from every measured one by this in some dimension.
_MOST_FAR_SHARE = 0.1  # A box with a larger share of far sizes is split.
_LEAST_SAVING = 0.2  # A split must save this share of the box's volume to be worth its rows.
_MOST_BOXES = 6
_PROBES = 256  # The share of far sizes is estimated from this many random ones.


def _volumes(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the volumes of boxes in octaves, where each dimension counts at least one."""
    return np.prod(high - low + 1, axis=-1)


def _far_share(logs: np.ndarray) -> float:
    probes = np.random.default_rng(0).uniform(logs.min(axis=0), logs.max(axis=0), (_PROBES, 4))
    gaps = [np.abs(logs - probe[None]).max(axis=1).min() for probe in probes]
    return float(np.mean(np.array(gaps) > _FAR_OCTAVES))


def _prefix_volumes(logs: np.ndarray) -> np.ndarray:
    return _volumes(np.minimum.accumulate(logs), np.maximum.accumulate(logs))


def _best_split(sizes: np.ndarray) -> tuple[float, list[np.ndarray]]:
    """Return the volume that the best cut saves and its two sides, or 0 if the box may stay."""
    logs = np.log2(sizes)
    whole = _volumes(logs.min(axis=0), logs.max(axis=0))
    best: tuple[float, list[np.ndarray]] = 0, []
    if _far_share(logs) <= _MOST_FAR_SHARE:
        return best
    for dimension in range(4):
        order = np.argsort(logs[:, dimension], kind="stable")
        ordered = logs[order]
        volumes = _prefix_volumes(ordered)[:-1] + _prefix_volumes(ordered[::-1])[-2::-1]
        savings = np.where(np.diff(ordered[:, dimension]) > 0, whole - volumes, 0)
        if savings.max() > max(best[0], _LEAST_SAVING * whole):
            best = savings.max(), np.split(sizes[order], [savings.argmax() + 1])
    return best


def _around(sizes: np.ndarray) -> Box:
    low = np.ceil(sizes.min(axis=0) / _MARGIN).astype(np.int64)
    high = np.floor(sizes.max(axis=0) * _MARGIN).clip(max=INT32_MAX).astype(np.int64)
    return Box(tuple(low.tolist()), tuple(high.tolist()))


def trusted_boxes(measured: np.ndarray) -> list[Box]:
    """Return a box around all sizes, split for as long as much of it is far from all of them."""
    groups = [as_int32(measured)]
    splits = [_best_split(groups[0])]
    while len(groups) < _MOST_BOXES:
        worst = max(range(len(groups)), key=lambda i: splits[i][0])
        if not (sides := splits[worst][1]):
            break
        groups[worst : worst + 1] = sides
        splits[worst : worst + 1] = map(_best_split, sides)
    return list(map(_around, groups))
