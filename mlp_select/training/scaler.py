"""Scaling: Tensile's StandardScaler, and the whitening of the trained blocks' inputs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.preprocessing import StandardScaler

from mlp_select.model.network import Layer
from mlp_select.problems.space import GEMM, REMAINDER_FEATURES, SIZE_FEATURES, Space

# These were chosen on the simulated tables, where whitening is worth about twice the steps.
_LEAST_SPREAD = 0.5  # Standardising must not blow up a rare flag.
_RIDGE = 0.01  # Whitening must not blow up a direction in which the inputs hardly vary.


def fit_scaler(sizes: ArrayLike, space: Space = GEMM) -> tuple[np.ndarray, np.ndarray]:
    """Fit scikit-learn's `StandardScaler` to the features of some problems.

    For those of Tensile's features that are whole numbers, the mean is rounded to a whole number
    and the scale to a power of two. Scaling is then exact in float32, and an encoder can undo it.

    Args:
        sizes: Encoded problems `[rows, dimensions]`.
        space: The space of the problems.

    Returns:
        The mean and the scale of each feature.

    Raises:
        InputError: A problem is not one of the space.

    >>> mean, scale = fit_scaler([[100, 64, 1, 64], [300, 64, 1, 64]])
    >>> mean[0].item(), scale[0].item()
    (200.0, 128.0)
    """
    features = space.feature_rows(space.checked(sizes).reshape(-1, len(space.dimensions)))
    scaler = StandardScaler().fit(features.astype(np.float64))
    mean, scale = scaler.mean_, scaler.scale_
    whole = [*SIZE_FEATURES, *REMAINDER_FEATURES] if space.is_gemm else []
    mean[whole], scale[whole] = np.round(mean[whole]), 2 ** np.round(np.log2(scale[whole]))
    return mean.astype(np.float32), scale.astype(np.float32)


class Whitening(NamedTuple):
    """The map `(x - mean) @ matrix`, whose results are about uncorrelated and of spread 1.

    An encoder's outputs are much alike, and what matters is their differences: a tile count against
    the size, say. Gradient descent finds those far sooner in whitened inputs.
    """

    mean: np.ndarray
    matrix: np.ndarray
    varies: np.ndarray  # A constant input is 0 after whitening, and so gets no gradient.

    def apply(self, x: np.ndarray) -> np.ndarray:
        """Return the whitened inputs."""
        return (x - self.mean.astype(np.float32)) @ self.matrix.astype(np.float32)

    def fold(self, layer: Layer) -> Layer:
        """Return the layer that computes from x what this one computes from whitened x."""
        kernel = self.matrix @ np.asarray(layer.kernel, np.float64)
        return Layer(
            kernel.astype(np.float32), (layer.bias - self.mean @ kernel).astype(np.float32)
        )

    def unfold(self, layer: Layer) -> Layer:
        """Undo `fold`."""
        kernel = np.asarray(layer.kernel, np.float64)
        whitened = np.linalg.solve(self.matrix, kernel).astype(np.float32)
        return Layer(whitened, (layer.bias + self.mean @ kernel).astype(np.float32))


def fit_whitening(inputs: np.ndarray) -> Whitening:
    """Fit a whitening to the inputs `[rows, width]`."""
    varies = inputs.min(axis=0) < inputs.max(axis=0)
    mean = np.where(varies, inputs.mean(axis=0, dtype=np.float64), inputs[0]).astype(np.float32)
    centred = inputs[:, varies] - mean[varies]
    covariance = (centred.T @ centred).astype(np.float64) / len(inputs)
    spread = np.maximum(np.sqrt(np.diag(covariance)), _LEAST_SPREAD)
    variances, axes = np.linalg.eigh(covariance / np.outer(spread, spread))
    matrix = np.eye(len(mean))
    matrix[np.ix_(varies, varies)] = (axes / np.sqrt(variances + _RIDGE)) @ axes.T / spread[:, None]
    return Whitening(mean.astype(np.float64), matrix, varies)
