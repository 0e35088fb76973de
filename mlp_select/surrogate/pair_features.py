"""What the kernel-aware teacher sees of a kernel, and of a pair of size and kernel."""

import re
from collections import Counter
from functools import lru_cache

import numpy as np

from mlp_select.surrogate.cost_model import CostModel
from mlp_select.surrogate.sampling import alignment
from mlp_select.surrogate.tiling import Shapes, dimensions, tiling

_MOST_WORDS, _MOST_IDENTITIES = 64, 96  # each is an input, and so costs time in every step
_SURVEYED_NAMES = 500  # the words are chosen from this many
_WORD_BREAK = re.compile(r"[_,;\s]+(?![\s\d])")  # a number stays with its word: MIWT4_4
_RESIDENT = (2, 3, 4)  # how many workgroups a compute unit may hold at once


@lru_cache(maxsize=2)  # the fits of one `train` share it, and there can be 30,000 long names
def _words(names: tuple[str, ...]) -> np.ndarray:
    """Which of the words that best divide the kernels each name has, `[kernels, words]`."""
    surveyed = names[:: 1 + len(names) // _SURVEYED_NAMES]
    counts = Counter(word for name in surveyed for word in set(_WORD_BREAK.split(name)))
    telling = (word for word, count in counts.items() if 1 < count < len(surveyed))
    words = sorted(telling, key=lambda x: (abs(2 * counts[x] - len(surveyed)), x))[:_MOST_WORDS]
    owned = (set(_WORD_BREAK.split(name)) for name in names)
    return np.array([[word in own for word in words] for own in owned], np.float32)


def kernel_features(names: tuple[str, ...], importance: np.ndarray) -> np.ndarray:
    """`[kernels, features]`: 1, the words of the name, and an identity for the important kernels.

    Words such as `PGR2` or `num_warps=4` let kernels share what is learnt about a setting.
    """
    important = np.argsort(-importance, kind="stable")[:_MOST_IDENTITIES]
    identity = np.arange(len(names))[:, None] == important
    words = _words(names)
    return np.hstack([np.ones((len(names), 1)), words - words.mean(axis=0), identity], dtype="f")


def pair_features(
    sizes: np.ndarray, shapes: Shapes, cost_model: CostModel
) -> tuple[np.ndarray, np.ndarray]:
    """`[features, ...]`, and the logarithm of the analytical time `[...]`."""
    m, n, _, k = size = dimensions(sizes)
    aligned = dimensions(np.minimum(alignment(sizes), 64))
    counts = tiles_m, tiles_n, load, waves, steps = tiling(sizes, shapes, cost_model.cu_count)
    launch, memory, time = cost_model.times(sizes, shapes, counts)
    magnitudes = [*size, *aligned[[0, 1, 3]], *shapes[:4], *counts, time]
    kinds = [shapes.split > 1, shapes.stream_k, shapes.known]
    fills = [
        m / (tiles_m * shapes.tile_m),
        n / (tiles_n * shapes.tile_n),
        k / (steps * (shapes.depth * shapes.split)),
        np.ceil(k / shapes.depth) * shapes.depth == k,
        load / waves,
        *(load / (np.ceil(load / resident) * resident) for resident in _RESIDENT),
    ]
    first_waves = [np.minimum(load, 2), *(load > count for count in (1, *_RESIDENT))]
    bounds = [launch / time, memory / time, np.log(time / (launch + memory))]
    features = [*map(np.log2, magnitudes), *kinds, *fills, *first_waves, *bounds]
    return np.stack(np.broadcast_arrays(*features), dtype=np.float32), np.log(time)
