"""What the teacher's and the student's training steps share: how JAX compiles and sums them."""

import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# Level 1 compiles in 0.6 of the default's time, and its code is as fast.
COMPILER_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}
# XLA's older code generator saves a quarter of a fit. Later releases no longer have it.
if jax.__version_info__ < (0, 11):
    COMPILER_OPTIONS["xla_cpu_use_fusion_emitters"] = False
COMPILING = threading.Lock()  # Fits in other threads wait for the code and do not compile it too.

# XLA on a CPU splits a longer sum over rows among its threads, so that the rounding would depend on
# the number of cores. Summing in parts of this size takes no longer.
_ROWS_IN_A_PART = 64


def count_parts(rows: int) -> int:
    """Return into how many equal parts `mean_over_parts` should cut a batch on one device."""
    if jax.default_backend() != "cpu":
        return 1
    least = math.ceil(rows / _ROWS_IN_A_PART)
    return next(count for count in range(least, rows + 1) if rows % count == 0)


def mean_over_parts(function: Callable[..., Any], batch: tuple[Any, ...], parts: int) -> Any:
    """Cut each array of `batch` into `parts`, and return the mean of `function` over them."""
    if parts == 1:
        return function(*batch)
    pieces = [x.reshape(parts, -1, *x.shape[1:]) for x in batch]
    function = jax.jit(function)  # It is traced once, for its shapes and for the loop.
    shapes = function.eval_shape(*(x[0] for x in pieces))

    def add(total: Any, piece: list[jax.Array]) -> tuple[Any, None]:
        return jax.tree.map(lambda a, b: a + b / parts, total, function(*piece)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), pieces)[0]
