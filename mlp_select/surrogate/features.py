"""What a surrogate sees of a problem, of a kernel, and of the two together.

The teacher of `fit` and the online model of `Tuner` both build their inputs from these functions.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from mlp_select.problems.kernel import Kernel
from mlp_select.problems.space import GEMM, Space
from mlp_select.surrogate.cost_model import CostModel
from mlp_select.surrogate.tiling import Shapes, dimensions, tiling

_MOST_WORDS = 64  # Each word is an input, and so costs time in every training step.
_SURVEYED_NAMES = 500  # The words are chosen from this many names.
_WORD_BREAK = re.compile(r"[_,;\s]+(?![\s\d])")  # A number stays with its word, as in MIWT4_4.
_WIDEST_LOAD = 16  # Elements in the widest vector load. A larger alignment makes no difference.
_RESIDENT = (2, 3, 4)  # Numbers of workgroups that a compute unit may hold at once.


def alignment(sizes: np.ndarray) -> np.ndarray:
    """Return the largest power of two, up to 256, that divides each number. For 0 it is 1."""
    return np.clip(sizes & -sizes, 1, 256)


def is_number(space: Space) -> np.ndarray:
    """Return for each dimension whether it is a number, as opposed to a category."""
    return np.array([not dimension.categories for dimension in space.dimensions])


def log_numbers(sizes: np.ndarray, space: Space = GEMM) -> np.ndarray:
    """Return log2 of the dimensions that are numbers. A 0 counts as one octave below 1."""
    return np.log2(np.maximum(sizes[:, is_number(space)], 0.5))


def log_alignments(sizes: np.ndarray, space: Space = GEMM) -> np.ndarray:
    """Return log2 of each number's alignment. That of a GEMM's batch has no effect on speed."""
    return np.log2(alignment(sizes[:, [0, 1, 3] if space.is_gemm else is_number(space)]))


def category_flags(sizes: np.ndarray, space: Space = GEMM) -> np.ndarray:
    """Return a 0 or a 1 for each value of each dimension that is a category."""
    dimensions = enumerate(space.dimensions)
    flags = [sizes[:, [i]] == np.arange(len(x.categories)) for i, x in dimensions]
    return np.hstack(flags, dtype=np.float32)


def coordinates(sizes: np.ndarray, space: Space = GEMM) -> np.ndarray:
    """Return problems as points `[rows, n]` whose distances are in octaves.

    An octave of alignment counts half as much as an octave of size.

    >>> coordinates(np.array([[1024, 2, 1, 4]])).tolist()
    [[10.0, 1.0, 0.0, 2.0, 2.0, 0.5, 1.0]]
    """
    aligned = np.minimum(log_alignments(sizes, space), np.log2(_WIDEST_LOAD)) / 2
    parts = [log_numbers(sizes, space), aligned, category_flags(sizes, space)]
    return np.hstack(parts, dtype=np.float32)


@lru_cache(maxsize=2)  # The fits of one `train` share this, and there can be 30,000 long names.
def _word_flags(names: tuple[str, ...]) -> np.ndarray:
    surveyed = names[:: 1 + len(names) // _SURVEYED_NAMES]
    counts = Counter(word for name in surveyed for word in set(_WORD_BREAK.split(name)))
    shared = (word for word, count in counts.items() if 1 < count < len(surveyed))
    words = sorted(shared, key=lambda x: (abs(2 * counts[x] - len(surveyed)), x))[:_MOST_WORDS]
    owned = (set(_WORD_BREAK.split(name)) for name in names)
    return np.array([[word in own for word in words] for own in owned], np.float32)


def name_features(kernels: Sequence[Kernel]) -> np.ndarray:
    """Return whether each kernel has each of the words that divide the kernels most evenly.

    Words such as `PGR2` or `num_warps=4` let kernels share what is learnt about a setting.
    """
    return _word_flags(tuple(f"{x.name},{x.unnamed_settings}".rstrip(",") for x in kernels))


def setting_features(kernels: Sequence[Kernel]) -> np.ndarray:
    """Return the standardised log2 of each numeric setting that varies, `[kernels, settings]`.

    A kernel without settings has the fields of its shape instead. A missing value becomes 0.
    """
    stated = [kernel.settings or kernel.shape._asdict() for kernel in kernels]
    numbers = [
        {name.lower(): x for name, x in own.items() if isinstance(x, int | float) and 0 <= x < 1e9}
        for own in stated
    ]
    names = sorted({name for own in numbers for name in own})
    values = np.array([[own.get(name, np.nan) for name in names] for own in numbers], float)
    logs = np.log2(np.maximum(values, 0.5))
    logs = logs[:, np.fmin.reduce(logs) < np.fmax.reduce(logs)]
    standardised = (logs - np.nanmean(logs, axis=0)) / np.nanstd(logs, axis=0)
    return np.nan_to_num(standardised).astype(np.float32)


def pair_features(
    sizes: np.ndarray, shapes: Shapes, cost_model: CostModel
) -> tuple[np.ndarray, np.ndarray]:
    """Describe how kernels divide GEMMs, for sizes `[..., 4]` and shapes that broadcast to `[...]`.

    Returns:
        The features `[features, ...]`, and the logarithm of the cost model's time `[...]`.
    """
    m, n, _, k = size = dimensions(sizes)
    aligned = dimensions(np.minimum(alignment(sizes), 64))
    counts = tiles_m, tiles_n, load, waves, steps = tiling(sizes, shapes, cost_model.cu_count)
    launch, memory, time = cost_model.times(sizes, shapes, counts)
    # A last wave that is nearly empty leaves most of the GPU idle, and is a kernel's worst case.
    last_wave = np.maximum(load - waves + 1, 1 / cost_model.cu_count)
    magnitudes = [*size, *aligned[[0, 1, 3]], *shapes[:4], *counts, last_wave, time]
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
