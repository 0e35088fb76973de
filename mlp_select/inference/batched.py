"""Running a jitted function over any number of problems.

Problems on the host are cut into chunks and padded to one of a few lengths. So memory does not grow
with problems times kernels, and the number of compiles is bounded. Large batches are split over the
local devices.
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

from mlp_select.gemm.sizes import as_int32
from mlp_select.network.weights import Array

# This takes a pytree of arrays and problems `[rows, dimensions]`, and returns `[rows, ...]`.
RowFunction = Callable[[Any, jax.Array], jax.Array]

# A CPU takes this many rows through the network at once, so the activations stay in its cache.
# With a quarter as many, a small network took 1.4 times as long. It is not a power of two, because
# 512 took a quarter longer than 496.
_CPU_STEP = 2032
_LENGTHS = (16, 128, 1008, 2 * _CPU_STEP, 16 * _CPU_STEP)  # Rows in one device's call.
_MOST_ON_ONE_DEVICE = _LENGTHS[2]
_ROWS = "rows"


def _in_steps(function: RowFunction, arrays: object, sizes: jax.Array) -> jax.Array:
    rows = sizes.shape[0]
    step = _CPU_STEP if jax.default_backend() == "cpu" else _LENGTHS[-1]
    if not isinstance(rows, int) or rows <= step:  # Under `jax.export`, a shape can be symbolic.
        return function(arrays, sizes)
    padded = jnp.pad(sizes, ((0, -rows % step), (0, 0)), constant_values=1)
    steps = padded.reshape(-1, step, sizes.shape[1])
    results = jax.lax.map(lambda part: function(arrays, part), steps)
    return results.reshape(-1, *results.shape[2:])[:rows]


@cache
def _compiled(function: RowFunction, mesh: Mesh | None) -> Callable[[object, Array], jax.Array]:
    def run(arrays: object, sizes: jax.Array) -> jax.Array:
        return _in_steps(function, arrays, sizes)

    if mesh is None:
        return jax.jit(run)
    whole, split = PartitionSpec(), PartitionSpec(_ROWS)
    return jax.jit(jax.shard_map(run, mesh=mesh, in_specs=(whole, split), out_specs=split))


def _start(
    function: RowFunction, arrays: object, sizes: np.ndarray, length: int, shares: int
) -> jax.Array:
    """Dispatch one chunk, padded to `length` and split over `shares` devices."""
    padded = np.ones((length, sizes.shape[1]), np.int32)
    padded[: len(sizes)] = as_int32(sizes)
    if shares == 1:
        return _compiled(function, None)(arrays, padded)
    mesh = Mesh(np.array(jax.local_devices()), (_ROWS,))
    whole = jax.device_put(arrays, NamedSharding(mesh, PartitionSpec()))
    split = jax.device_put(padded, NamedSharding(mesh, PartitionSpec(_ROWS)))
    return _compiled(function, mesh)(whole, split)


def _on_host(function: RowFunction, arrays: object, sizes: np.ndarray) -> np.ndarray:
    shares = jax.local_device_count() if len(sizes) > _MOST_ON_ONE_DEVICE else 1
    length = shares * next((x for x in _LENGTHS if x * shares >= len(sizes)), _LENGTHS[-1])

    def run(start: int) -> np.ndarray:
        part = sizes[start : start + length]
        with jax.core.eval_context():  # All is known, so compute it even inside a caller's `jit`.
            return np.asarray(_start(function, arrays, part, length, shares))[: len(part)]

    if len(sizes) <= length:
        return run(0)
    # XLA cannot spread products this small over the cores, but it runs whole chunks side by side.
    # With several devices, one chunk keeps them all busy.
    with ThreadPoolExecutor(os.cpu_count() if shares == 1 else 1) as pool:
        return np.concatenate(list(pool.map(run, range(0, len(sizes), length))))


def is_traced(tree: object) -> bool:
    """Return whether a JAX transformation stands in for any of these arrays."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def over_sizes(function: RowFunction, arrays: object, sizes: Array) -> jax.Array:
    """Apply `function` to problems `[..., dimensions]`: checked NumPy arrays, or traced ones."""
    result: Array
    rows = sizes.reshape(-1, sizes.shape[-1])
    if not isinstance(rows, np.ndarray):
        result = _compiled(function, None)(arrays, rows)
    elif is_traced(arrays):
        result = _compiled(function, None)(arrays, jnp.asarray(as_int32(rows)))
    else:
        result = _on_host(function, arrays, rows)
    return jax.device_put(result.reshape((*sizes.shape[:-1], *result.shape[1:])))
