"""The features of a problem, which are the inputs of the network.

Tensile's space has the 12 features that are fixed in its C++ code. In any other space a number
gives `log2(1 + x)` and the log2 of its alignment, and a category gives one flag for each value.

The formulas use only operators and the functions of a namespace `xp`, so one definition serves
plain Python, NumPy, JAX and ONNX. `exporters/c_header.h.jinja` repeats them in C.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from mlp_select.gemm.predicates import Number
from mlp_select.gemm.sizes import CLAMP
from mlp_select.space.space import Space

FEATURES = 12  # The number of Tensile's features.
SIZE_FEATURES = (0, 1, 3, 2)  # The positions of M, N, batch and K among Tensile's features.
REMAINDER_FEATURES = (5, 6, 7)  # The positions of M, N and K modulo `MODULUS`.
MODULUS = 256

# With this as `xp`, the formulas work on the plain numbers of a single problem.
PYTHON = SimpleNamespace(
    float32=float,
    floor=math.floor,
    log=math.log,
    log2=math.log2,
    minimum=lambda x, y: x if x < y else y,  # This takes half the time of the built-in `min`.
    maximum=lambda x, y: x if x > y else y,
)


def _gemm_features(size: Sequence[Number], xp: Any) -> list[Number]:
    # Every whole number up to the clamp is exact in float32.
    m, n, batch, k = map(xp.minimum, map(xp.float32, size), CLAMP)
    area = m * n
    work = area * k / 1e9
    traffic = (area + m * k + k * n) / 1e6
    # These are the remainders. XLA does not vectorise `%` on a CPU.
    rest_m = m - xp.floor(m / MODULUS) * MODULUS
    rest_n = n - xp.floor(n / MODULUS) * MODULUS
    rest_k = k - xp.floor(k / MODULUS) * MODULUS
    return [
        m,
        n,
        k,
        batch,
        xp.log(area),
        rest_m,
        rest_n,
        rest_k,
        batch,
        work,
        traffic,
        work / traffic,
    ]


def _number_features(x: Number, xp: Any) -> list[Number]:
    alignment = x & -x  # This is the largest power of two that divides x, or 0 for 0.
    return [xp.log2(xp.float32(x) + 1), xp.log2(xp.maximum(xp.float32(alignment), 1))]


def feature_columns(space: Space, problem: Sequence[Number], xp: Any) -> list[Number]:
    """Return each feature apart, given the encoded value or array of values of each dimension."""
    if space.is_gemm:
        return _gemm_features(problem, xp)
    columns = []
    for dimension, x in zip(space.dimensions, problem, strict=True):
        if dimension.categories:
            columns += [xp.float32(x == i) for i in range(len(dimension.categories))]
        else:
            columns += _number_features(x, xp)
    return columns


def feature_count(space: Space) -> int:
    """Return the number of features, which is the width of the network's input."""
    return len(feature_columns(space, [1] * len(space.dimensions), PYTHON))


def split_dimensions(space: Space, problems: Any, xp: Any = np) -> list[Number]:
    """Return one array for each dimension of the encoded problems `[..., dimensions]`."""
    problems = xp.asarray(problems)
    space.check_shape(problems.shape)
    if problems.dtype.kind == "f" and not space.is_gemm:  # An alignment needs whole numbers.
        problems = problems.astype(np.int32)
    return [problems[..., i] for i in range(len(space.dimensions))]


def features_of(space: Space, problems: Any, xp: Any = np) -> Any:
    """Return the float32 features `[..., features]` of encoded problems `[..., dimensions]`.

    `xp` is `numpy` or `jax.numpy`.
    """
    return xp.stack(feature_columns(space, split_dimensions(space, problems, xp), xp), axis=-1)
