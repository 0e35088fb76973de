"""A rough estimate of how long a GEMM takes, for ranking sizes before any has been timed."""

import numpy as np

from mlp_select.gemm.sizes import flops

# These are roughly an MI300X's figures for 16-bit types. Only their ratios matter.
_LAUNCH_SECONDS = 5e-6
_FLOPS = 5e14
_ELEMENTS_PER_SECOND = 1.5e12


def guessed_seconds(sizes: np.ndarray) -> np.ndarray:
    """Return a roofline estimate: a launch, plus the longer of the arithmetic and the traffic."""
    m, n, batch, k = sizes.astype(np.float64).T
    elements = batch * (m * k + n * k + m * n)
    return _LAUNCH_SECONDS + np.maximum(flops(sizes) / _FLOPS, elements / _ELEMENTS_PER_SECOND)
