"""Invent the sizes that a workload is likely to call on another day.

A model's token counts vary from call to call, and the dimensions of its weights do not.
"""

from collections import Counter

import numpy as np

from mlp_select.problems.sizes import DIMENSIONS, find_rows
from mlp_select.problems.space import alignment

_M, _N, _BATCH, _K = range(4)
# A sign that a dimension counts tokens is worth this many distinct values of it, because a layer
# has about four shapes of weights.
_HINT = 4
_WEIGHT_MULTIPLE = 64  # The dimensions of weights are nearly always multiples of this.
# Invented token counts lie between these multiples of the workload's least and most.
_FEWEST_TOKENS_SHARE, _MOST_TOKENS_SHARE = 1 / 16, 2
_LEAST_MOST_TOKENS = 64  # They reach at least this, since a log of decoding has one or two tokens.


def token_dimension(sizes: np.ndarray, transposes: str) -> str:
    """Return the dimension that counts tokens: it takes many values while the others stay.

    In doubt it is N, as hipBLASLt is called, or K in the gradient of the weights, which is NT.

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
    """Return up to `count` distinct sizes, each one of `sizes` with another value in `dimension`.

    Half of the values lie near the size's own, and half anywhere in the workload's range or a
    little beyond. Half keep its alignment. In a batch, as in attention, a dimension that equals
    the token count changes with it.
    """
    column, draws = DIMENSIONS.index(dimension), 4 * count
    weights = np.sqrt(demand / demand.max()) + 1e-6  # Light sizes get some neighbours too.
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
