"""Running a jitted function of sizes over any number of them.

Sizes on the host are checked, cut into chunks and padded to one of a few lengths. So memory does
not grow with rows times kernels, and the number of compiles is bounded. Large batches are split
over the local devices.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from mlp_select.gemm.sizes import as_int32, as_sizes, check_shape

RowFunction = Callable[[Any, jax.Array], jax.Array]  # (arrays, sizes [rows, 4]) -> [rows, ...]

_LENGTHS = (16, 128, 1024, 4096, 32768)  # rows for each device in one call
_ROWS = "rows"


def _step_rows() -> int:
    """Rows in one pass of the network. On a CPU its activations should stay in the cache."""
    return 1024 if jax.default_backend() == "cpu" else _LENGTHS[-1]


def _in_steps(function: RowFunction, arrays: Any, sizes: jax.Array) -> jax.Array:
    rows, step = sizes.shape[0], _step_rows()
    if not isinstance(rows, int) or rows <= step:  # jax.export's shapes can be symbolic
        return function(arrays, sizes)
    steps = jnp.pad(sizes, ((0, -rows % step), (0, 0)), constant_values=1).reshape(-1, step, 4)
    results = jax.lax.map(lambda part: function(arrays, part), steps)
    return results.reshape(-1, *results.shape[2:])[:rows]


@cache
def _compiled(function: RowFunction, mesh: Mesh | None) -> RowFunction:
    def run(arrays: Any, sizes: jax.Array) -> jax.Array:
        return _in_steps(function, arrays, sizes)

    if mesh is None:
        return jax.jit(run)
    whole, split = PartitionSpec(), PartitionSpec(_ROWS)
    return jax.jit(jax.shard_map(run, mesh=mesh, in_specs=(whole, split), out_specs=split))


def _start(function: RowFunction, arrays: Any, sizes: np.ndarray) -> jax.Array:
    """Dispatch one chunk. The result has the padding's rows too."""
    devices = jax.local_devices() if len(sizes) > _LENGTHS[2] else []
    shares = max(len(devices), 1)
    length = shares * next(x for x in _LENGTHS if x * shares >= len(sizes))
    padded: Any = np.ones((length, 4), np.int32)
    padded[: len(sizes)] = as_int32(sizes)
    if shares == 1:
        return _compiled(function, None)(arrays, padded)
    mesh = Mesh(np.array(devices), (_ROWS,))
    arrays = jax.device_put(arrays, NamedSharding(mesh, PartitionSpec()))
    padded = jax.device_put(padded, NamedSharding(mesh, PartitionSpec(_ROWS)))
    return _compiled(function, mesh)(arrays, padded)


def _on_host(function: RowFunction, arrays: Any, sizes: np.ndarray) -> np.ndarray:
    def run(part: np.ndarray) -> np.ndarray:
        with jax.core.eval_context():  # all is known, so compute it even inside a caller's `jit`
            return np.asarray(_start(function, arrays, part))[: len(part)]

    chunk = _LENGTHS[-1] * jax.local_device_count()
    first = run(sizes[:chunk])  # it compiles before any thread starts
    if len(sizes) <= chunk:
        return first
    # XLA cannot spread products this small over the cores, but it runs whole chunks side by side.
    # Several devices are busy with one chunk already.
    with ThreadPoolExecutor(os.cpu_count() if jax.local_device_count() == 1 else 1) as pool:
        rest = pool.map(
            run, (sizes[start : start + chunk] for start in range(chunk, len(sizes), chunk))
        )
        return np.concatenate([first, *rest])


def is_traced(tree: object) -> bool:
    """Whether a JAX transformation stands in for any of these arrays."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def over_sizes(function: RowFunction, arrays: Any, sizes: ArrayLike) -> jax.Array:
    """`function` for sizes `[..., 4]`, called directly or under a JAX transformation."""
    result: np.ndarray | jax.Array
    given = jnp.asarray(sizes) if is_traced(sizes) else as_sizes(sizes)
    check_shape(given.shape)
    rows = given.reshape(-1, 4)
    if not isinstance(rows, np.ndarray):
        result = _compiled(function, None)(arrays, rows)
    elif is_traced(arrays):
        result = _compiled(function, None)(arrays, jnp.asarray(as_int32(rows)))
    else:
        result = _on_host(function, arrays, rows)
    return jax.device_put(result.reshape((*given.shape[:-1], *result.shape[1:])))
