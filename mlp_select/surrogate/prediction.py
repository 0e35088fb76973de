"""The interface that the teacher of `fit` and the online model of `Tuner` share."""

from typing import NamedTuple, Protocol

import numpy as np


class Prediction(NamedTuple):
    """What a surrogate expects of each kernel on each problem. Arrays are `[problems, kernels]`."""

    efficiency: np.ndarray  # The kernel's speed over the best kernel's, if it runs.
    spread: np.ndarray  # The standard deviation of that speed, as a share of it.
    runs: np.ndarray  # The chance that the kernel can run the problem.


class Surrogate(Protocol):
    """A model of speed that was fitted to timings."""

    def predict(self, sizes: np.ndarray) -> Prediction:
        """Return what to expect of every kernel on the encoded problems `[rows, dimensions]`."""
        ...
