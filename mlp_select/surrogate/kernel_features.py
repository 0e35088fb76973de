"""What both surrogates see of a kernel: the words of its name, and its settings."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from mlp_select.problems.kernel import Kernel

_MOST_WORDS = 64  # Each word is an input, and so costs time in every training step.
_SURVEYED_NAMES = 500  # The words are chosen from this many names.
_WORD_BREAK = re.compile(r"[_,;\s]+(?![\s\d])")  # A number stays with its word, as in MIWT4_4.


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
