"""GEMM sizes as callers give them: rows of (M, N, batch, K)."""

import numpy as np
from numpy.typing import ArrayLike

from mlp_select.errors import InputError

Size = tuple[int, int, int, int]

DIMENSIONS = ("M", "N", "batch", "K")
M, N, BATCH, K = range(4)  # These are their positions in a size.
CLAMP: Size = (16384, 16384, 32, 16384)  # Tensile cuts each dimension to this for its network.
INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1


def check_shape(shape: tuple[int, ...]) -> None:
    """Refuse an array whose last axis is not (M, N, batch, K)."""
    if shape[-1:] != (4,):
        raise InputError(f"sizes must have the shape [..., (M, N, batch, K)], found {list(shape)}")


def as_sizes(sizes: ArrayLike) -> np.ndarray:
    """Return `sizes` as an integer array `[..., 4]`. They must be positive whole numbers."""
    try:
        given = np.asarray(sizes)
    except ValueError:
        raise InputError("every size must have four numbers: M, N, batch, K") from None
    check_shape(given.shape)
    if given.dtype.kind not in "iuf":
        raise InputError("sizes must be whole numbers below 2^63")
    if given.dtype.kind == "i" and given.min(initial=1) >= 1:
        return given
    valid = (given >= 1) & (given < 2.0**63) & (given == np.floor(given))
    if not valid.all():
        size = given[~valid.all(axis=-1)][0]
        raise InputError(f"size {label(size)}: every dimension must be a whole number from 1 up")
    return given.astype(np.int64)


def as_int32(sizes: np.ndarray) -> np.ndarray:
    """Return sizes in int32 for JAX, which has no int64 by default.

    A dimension past 2^31 becomes one just below it with the same low 16 bits. The features, the
    address limits and divisibility by powers of two all come out as for the true value.
    """
    if sizes.max(initial=1) > INT32_MAX:
        sizes = np.where(sizes > INT32_MAX, (INT32_MAX - 0xFFFF) | (sizes & 0xFFFF), sizes)
    return sizes.astype(np.int32, copy=False)


def clamp(sizes: np.ndarray) -> np.ndarray:
    """Return the sizes as Tensile's network sees them."""
    return np.minimum(sizes, np.array(CLAMP)[None])


def flops(sizes: np.ndarray) -> np.ndarray:
    """Return the floating-point operations of each size."""
    return 2.0 * np.prod(sizes, axis=-1, dtype=np.float64)


def find_rows(sizes: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return for each size its row in `among`, or -1."""
    row_of = {tuple(size): row for row, size in enumerate(among.tolist())}
    return np.array([row_of.get(tuple(size), -1) for size in sizes.tolist()], dtype=np.int64)


def label(size: ArrayLike) -> str:
    """Return a size as MxNxBATCHxK."""
    return "x".join(map(str, np.asarray(size).tolist()))
