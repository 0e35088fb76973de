"""How the teacher's predictions are mixed, and how held-out scores choose the mix."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_SMALL_LEAD = 0.01  # Of mean efficiency. A smaller lead over the best single kernel must be clear.


class Blend(NamedTuple):
    """The share of each of the `Parts`."""

    model: float
    local: float
    overall: float
    prior: float = 0


# Where cross-validation cannot tell two blends apart, the earlier and more cautious one is taken.
BLENDS = (
    Blend(0, 0, 1),
    Blend(0, 0.2, 0.8),
    Blend(0.5, 0, 0.5),
    Blend(0.7, 0.3, 0),
    Blend(1, 0, 0),
    Blend(0.4, 0.6, 0),
    Blend(0, 0.4, 0.6),
    Blend(0, 0.7, 0.3),
    Blend(0, 1, 0),
)
LOCAL_ONLY = Blend(0, 1, 0)
_WITH_PRIOR = (Blend(0.7, 0, 0, 0.3), Blend(0.4, 0.3, 0, 0.3), Blend(0.3, 0, 0, 0.7))


class Parts(NamedTuple):
    """Predictions of the efficiency of kernels that run, `[problems, kernels]` each."""

    model: np.ndarray  # From the kernel model.
    local: np.ndarray  # The mean over similar measured problems.
    overall: np.ndarray  # The mean over all measured problems.
    prior: np.ndarray  # What another GPU or build says.

    def mean(self, blend: Blend) -> np.ndarray:
        """Return the blended prediction."""
        return np.sum([share * x for share, x in zip(blend, self, strict=True) if share], axis=0)

    def spread(self, blend: Blend) -> np.ndarray:
        """Return how far the parts that count disagree, as a share of their mean."""
        mean = self.mean(blend)
        squares = (share * (x - mean) ** 2 for share, x in zip(blend, self, strict=True) if share)
        return np.sqrt(sum(squares)) / mean.clip(min=1e-3)


def blends_to_try(*, is_gemm: bool, has_model: bool, has_prior: bool) -> list[Blend]:
    """Return the blends among which cross-validation chooses, in order of preference."""
    cautious, others = BLENDS[:2], list(BLENDS[2:])
    with_prior = _WITH_PRIOR if has_prior else ()
    blends = [*cautious, *with_prior, *others]
    if not is_gemm:
        # Without tiles and waves to count, the forest comes first. Preferring the best single
        # kernel lost 0.01 of efficiency on 150 problems of attention.
        others.sort(key=lambda x: (x.overall, x.model))
        blends = [*with_prior, *others, *cautious]
    if has_model:
        return blends
    return [x._replace(model=0, local=x.local + x.model) for x in blends]


def preferred(scores: np.ndarray, blends: Sequence[Blend] = BLENDS) -> Blend:
    """Return the first blend within half a standard error of the best.

    `scores` is the efficiency of each blend's picks, `[blends, problems]`. The best of many blends
    leads by luck alone, so if the best single kernel comes first, a lead over it must be large or
    clear.
    """
    behind = scores[scores.mean(axis=1).argmax()] - scores
    lead, error = behind.mean(axis=1), behind.std(axis=1) / behind.shape[1] ** 0.5
    if blends[0] == BLENDS[0] and lead[0] < min(_SMALL_LEAD, 2 * error[0]):
        return blends[0]
    return blends[(lead <= 0.5 * error).argmax()]
