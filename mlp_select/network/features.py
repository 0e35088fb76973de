"""The 12 features that Tensile computes from a size. They are fixed in its C++ code."""

import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mlp_select.gemm.sizes import CLAMP

FEATURES = 12
# The feature that holds each of (M, N, batch, K), and the ones that hold M, N and K mod 256.
SIZE_FEATURES = (0, 1, 3, 2)
REMAINDER_FEATURES = (5, 6, 7)


def _formulas(m: Any, n: Any, b: Any, k: Any, xp: ModuleType) -> tuple[Any, ...]:
    work = m * n * k / 1e9
    traffic = (m * n + m * k + k * n) / 1e6
    remainders = (x - xp.floor(x / 256) * 256 for x in (m, n, k))  # `%` on floats is not vectorised
    return m, n, k, b, xp.log(m * n), *remainders, b, work, traffic, work / traffic


def features(sizes: ArrayLike, *, axis: int = -1) -> jax.Array:
    """`[..., (M, N, batch, K)] -> [..., 12]`, in float32, from the clamped size."""
    exact = jnp.asarray(sizes).astype(jnp.float32)  # every value below the clamp is
    m, n, b, k = (jnp.minimum(exact[..., i], cap) for i, cap in enumerate(CLAMP))
    return jnp.stack(_formulas(m, n, b, k, jnp), axis=axis)


def features_of_one(m: int, n: int, batch: int, k: int) -> tuple[float, ...]:
    """The same for one size, in plain Python."""
    cap_m, cap_n, cap_b, cap_k = CLAMP
    return _formulas(min(m, cap_m), min(n, cap_n), min(batch, cap_b), min(k, cap_k), math)
