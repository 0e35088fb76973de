"""Sizes that a workload is likely to call on another day: token counts vary, and weights do not."""

from collections import Counter

import numpy as np

from mlp_select.gemm.sizes import DIMENSIONS, find_rows
from mlp_select.surrogate.sampling import alignment

_M, _N, _BATCH, _K = range(4)
_HINT = 4  # a sign of tokens is worth this many values; a layer has about four shapes of weights
_WEIGHT_MULTIPLE = 64
_FEWEST_TOKENS_SHARE, _MOST_TOKENS_SHARE = 1 / 16, 2  # of the workload's own least and most
_LEAST_MOST_TOKENS = 64  # a log of decoding alone has one or two tokens


def token_dimension(sizes: np.ndarray, transposes: str) -> str:
    """The dimension that takes the most values while the others stay, given what is usual.

    For hipBLASLt that is N, and K in the gradient of the weights, which is NT.

    >>> layer = [[m, 512, 1, 4096] for m in (4096, 6144, 28672, 128256)]
    >>> token_dimension(np.array(layer), "TN"), token_dimension(np.array(layer), "NT")
    ('N', 'K')
    >>> token_dimension(np.array([[m, 4096, 1, 4096] for m in (1, 7, 200)]), "")
    'M'
    """
    usual = _K if transposes == "NT" else _N

    def evidence(dimension: int) -> int:
        others = Counter(map(tuple, np.delete(sizes, dimension, axis=1).tolist()))
        values = np.unique(sizes[:, dimension])
        varies = max(others.values())
        irregular = varies > 1 and np.mean(values % _WEIGHT_MULTIPLE != 0) >= 0.5
        return varies + _HINT * (dimension == usual) + _HINT * irregular

    return DIMENSIONS[max((usual, _M, _N, _K, _BATCH), key=evidence)]


def around(
    sizes: np.ndarray, demand: np.ndarray, dimension: str, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Up to `count` distinct sizes, each one of `sizes` with another value in `dimension`.

    Half of the values lie near the size's own, and half anywhere in the workload's range or a
    little beyond. Half keep its alignment. In a batch, as in attention, a dimension that equals
    the token count changes with it.
    """
    column, draws = DIMENSIONS.index(dimension), 4 * count
    weights = np.sqrt(demand / demand.max()) + 1e-6  # so that light sizes get some neighbours too
    drawn = sizes[rng.choice(len(sizes), draws, p=weights / weights.sum())]
    own = drawn[:, column]
    least = max(sizes[:, column].min() * _FEWEST_TOKENS_SHARE, 1)
    most = min(max(float(sizes[:, column].max()) * _MOST_TOKENS_SHARE, _LEAST_MOST_TOKENS), 2**62)
    anywhere = 2 ** rng.uniform(np.log2(least), np.log2(most), draws)
    tokens = np.where(rng.random(draws) < 0.5, own * 2 ** rng.normal(size=draws), anywhere)
    tokens = tokens.clip(least, most)
    coarsest = np.minimum(alignment(own), 2 ** np.floor(np.log2(tokens)))
    step = np.minimum(rng.choice([1, 8, 256, 256], draws), coarsest)
    tokens = (np.round(tokens / step) * step).astype(np.int64)

    tied = (drawn == own[:, None]) & (drawn[:, [_BATCH]] > 1) & (column != _BATCH)
    tied[:, _BATCH], tied[:, column] = False, True
    drawn = np.where(tied, tokens[:, None], drawn)
    drawn = drawn[np.sort(np.unique(drawn, axis=0, return_index=True)[1])]
    return drawn[find_rows(drawn, sizes) < 0][:count]
