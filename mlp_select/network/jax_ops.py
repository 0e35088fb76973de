"""The operations of the forward pass in JAX, in two layouts.

Products use the highest precision, because the default of GPUs and TPUs changes picks.
"""

from functools import partial

import jax
import jax.numpy as jnp

from mlp_select.network.forward import Ops

# Activations are `[..., units]`, as in Flax.
JAX = Ops(
    jnp,
    stack=partial(jnp.stack, axis=-1),
    matmul=partial(jnp.matmul, precision="highest"),
    broadcast=lambda vector, x: jnp.broadcast_to(vector, x.shape),
    relu=jax.nn.relu,
)

# Activations are `[units, ...]`. The layers are narrow and the problems many, so this layout fills
# a CPU's vector lanes whatever the widths.
JAX_UNITS_FIRST = Ops(
    jnp,
    stack=jnp.stack,
    matmul=lambda x, kernel: jnp.tensordot(kernel.T, x, axes=1, precision="highest"),
    broadcast=lambda vector, x: jax.lax.broadcast_in_dim(vector, x.shape, (0,)),
    relu=lambda x: jnp.where(x > 0, x, 0),  # One instruction, where `maximum` also tests for NaN.
)
