"""Scaling: Tensile's StandardScaler, and the whitening of the trained blocks' inputs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.preprocessing import StandardScaler

from mlp_select.gemm.sizes import as_sizes
from mlp_select.network.weights import Layer
from mlp_select.space.features import REMAINDER_FEATURES, SIZE_FEATURES, features_in_numpy

# Chosen on the simulated tables, where whitening is worth about twice the steps.
_LEAST_SPREAD = 0.5  # a rare flag is not blown up by standardising it
_RIDGE = 0.01  # nor is a direction in which the inputs hardly vary


def fit_scaler(sizes: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the scale of Tensile's 12 features, by scikit-learn's `StandardScaler`.

    For the features that are whole numbers, the mean is rounded to a whole number and the scale to
    a power of two. Scaling is then exact in float32, and an encoder can undo it.

    >>> mean, scale = fit_scaler([[100, 64, 1, 64], [300, 64, 1, 64]])
    >>> mean[0].item(), scale[0].item()
    (200.0, 128.0)
    """
    features = features_in_numpy(as_sizes(sizes).reshape(-1, 4))
    scaler = StandardScaler().fit(features.astype(np.float64))
    mean, scale = scaler.mean_, scaler.scale_
    whole = [*SIZE_FEATURES, *REMAINDER_FEATURES]
    mean[whole], scale[whole] = np.round(mean[whole]), 2 ** np.round(np.log2(scale[whole]))
    return mean.astype(np.float32), scale.astype(np.float32)


class Whitening(NamedTuple):
    """`(x - mean) @ matrix`, whose results are about uncorrelated and of spread 1.

    An encoder's outputs are much alike, and what matters is their differences: a tile count against
    the size, say. Gradient descent finds those far sooner in whitened inputs.
    """

    mean: np.ndarray
    matrix: np.ndarray
    varies: np.ndarray  # an input that does not is 0 after whitening, and gets no gradient

    def apply(self, x: np.ndarray) -> np.ndarray:
        return (x - self.mean.astype(np.float32)) @ self.matrix.astype(np.float32)

    def fold(self, layer: Layer) -> Layer:
        """The layer that computes from x what this one computes from whitened x."""
        kernel = self.matrix @ np.asarray(layer.kernel, np.float64)
        return Layer(
            kernel.astype(np.float32), (layer.bias - self.mean @ kernel).astype(np.float32)
        )

    def unfold(self, layer: Layer) -> Layer:
        """The inverse of `fold`."""
        kernel = np.asarray(layer.kernel, np.float64)
        whitened = np.linalg.solve(self.matrix, kernel).astype(np.float32)
        return Layer(whitened, (layer.bias + self.mean @ kernel).astype(np.float32))


def fit_whitening(inputs: np.ndarray) -> Whitening:
    varies = inputs.min(axis=0) < inputs.max(axis=0)
    mean = np.where(varies, inputs.mean(axis=0, dtype=np.float64), inputs[0]).astype(np.float32)
    centred = inputs[:, varies] - mean[varies]
    covariance = (centred.T @ centred).astype(np.float64) / len(inputs)
    spread = np.maximum(np.sqrt(np.diag(covariance)), _LEAST_SPREAD)
    variances, axes = np.linalg.eigh(covariance / np.outer(spread, spread))
    matrix = np.eye(len(mean))
    matrix[np.ix_(varies, varies)] = (axes / np.sqrt(variances + _RIDGE)) @ axes.T / spread[:, None]
    return Whitening(mean.astype(np.float64), matrix, varies)
