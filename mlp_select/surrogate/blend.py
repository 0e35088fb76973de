"""How the teacher's three predictions are mixed, and how held-out scores choose the mix."""

from typing import NamedTuple

import numpy as np

_SMALL_LEAD = 0.01  # Of mean efficiency. A smaller lead over the best single kernel must be clear.


class Blend(NamedTuple):
    """The share of each of the three `Parts`."""

    model: float
    local: float
    overall: float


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


class Parts(NamedTuple):
    """Three predictions of the efficiency of kernels that run, `[problems, kernels]` each."""

    model: np.ndarray  # From the kernel model.
    local: np.ndarray  # The mean over similar measured problems.
    overall: np.ndarray  # The mean over all measured problems.

    def mean(self, blend: Blend) -> np.ndarray:
        """Return the blended prediction."""
        return blend.model * self.model + blend.local * self.local + blend.overall * self.overall

    def spread(self, blend: Blend) -> np.ndarray:
        """Return how far the parts that count disagree, as a share of their mean."""
        mean = self.mean(blend)
        squares = (share * (x - mean) ** 2 for share, x in zip(blend, self, strict=True) if share)
        return np.sqrt(sum(squares)) / mean.clip(min=1e-3)


def preferred(scores: np.ndarray) -> Blend:
    """Return the first blend within half a standard error of the best.

    `scores` is the efficiency of each blend's picks, `[blends, problems]`. The best of many blends
    leads by luck alone, so the first blend is kept unless the lead over it is large or clear.
    """
    behind = scores[scores.mean(axis=1).argmax()] - scores
    lead, error = behind.mean(axis=1), behind.std(axis=1) / behind.shape[1] ** 0.5
    if lead[0] < min(_SMALL_LEAD, 2 * error[0]):
        return BLENDS[0]
    return BLENDS[(lead <= 0.5 * error).argmax()]
