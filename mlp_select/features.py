"""The 12 features that Tensile computes from a size. They are fixed in its C++ code."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mlp_select.sizes import CLAMP

FEATURES = 12
# The feature that holds each of (M, N, batch, K), and the ones that hold M, N and K mod 256.
SIZE_FEATURES = (0, 1, 3, 2)
REMAINDER_FEATURES = (5, 6, 7)


def _formulas(m: Any, n: Any, b: Any, k: Any, log: Callable[[Any], Any]) -> tuple[Any, ...]:
    work = m * n * k / 1e9
    traffic = (m * n + m * k + k * n) / 1e6
    return m, n, k, b, log(m * n), m % 256, n % 256, k % 256, b, work, traffic, work / traffic


def features(sizes: ArrayLike) -> jax.Array:
    """`[..., (M, N, batch, K)] -> [..., 12]`, in float32, from the clamped size."""
    exact = jnp.asarray(sizes).astype(jnp.float32)  # every value below the clamp is
    m, n, b, k = (jnp.minimum(exact[..., i], cap) for i, cap in enumerate(CLAMP))
    return jnp.stack(_formulas(m, n, b, k, jnp.log), axis=-1)


def features_of_one(m: int, n: int, batch: int, k: int) -> tuple[float, ...]:
    """The same for one size, in plain Python."""
    cap_m, cap_n, cap_b, cap_k = CLAMP
    return _formulas(min(m, cap_m), min(n, cap_n), min(batch, cap_b), min(k, cap_k), math.log)
