"""The 12 features that Tensile computes from a size. They are fixed in its C++ code."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from mlp_select.gemm.predicates import Number
from mlp_select.gemm.sizes import CLAMP

if TYPE_CHECKING:
    import jax
    from jax.typing import ArrayLike

FEATURES = 12
# The feature that holds each of (M, N, batch, K), and the ones that hold M, N and K mod 256.
SIZE_FEATURES = (0, 1, 3, 2)
REMAINDER_FEATURES = (5, 6, 7)
MODULUS = 256


def formulas(m: Number, n: Number, b: Number, k: Number, xp: Any) -> tuple[Number, ...]:
    """The features of a clamped size. `xp` has `floor` and `log` for these numbers or arrays."""
    work = m * n * k / 1e9
    traffic = (m * n + m * k + k * n) / 1e6
    remainders = (x - xp.floor(x / MODULUS) * MODULUS for x in (m, n, k))  # `%` is not vectorised
    return m, n, k, b, xp.log(m * n), *remainders, b, work, traffic, work / traffic


def features(sizes: ArrayLike, *, axis: int = -1) -> jax.Array:
    """`[..., (M, N, batch, K)] -> [..., 12]`, in float32, from the clamped size."""
    import jax.numpy as jnp

    exact = jnp.asarray(sizes).astype(jnp.float32)  # every value below the clamp is
    m, n, b, k = (jnp.minimum(exact[..., i], cap) for i, cap in enumerate(CLAMP))
    return jnp.stack(formulas(m, n, b, k, jnp), axis=axis)


def features_in_numpy(sizes: np.ndarray) -> np.ndarray:
    """The same without JAX."""
    m, n, b, k = np.moveaxis(np.minimum(sizes, CLAMP).astype(np.float32), -1, 0)
    return np.stack(formulas(m, n, b, k, np), axis=-1)


def features_of_one(m: int, n: int, batch: int, k: int) -> tuple[float, ...]:
    """The same for one size, in plain Python."""
    cap_m, cap_n, cap_b, cap_k = CLAMP
    return formulas(min(m, cap_m), min(n, cap_n), min(batch, cap_b), min(k, cap_k), math)
