"""The loss: lost speed, not agreement with the winner."""

from collections.abc import Callable

import jax
import optax
from jax.typing import ArrayLike

# (logits [rows, kernels], efficiency [rows, kernels], progress from 0 to 1) -> [rows]
Loss = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def lost_speed(
    logits: jax.Array,
    efficiency: jax.Array,
    progress: jax.Array,
    *,
    temperature: ArrayLike,
    regret_weight: ArrayLike,
) -> jax.Array:
    """`CE(softmax(efficiency / temperature), p) + progress * regret_weight * sum(p * (d + d^2))`.

    `p` is `softmax(logits)`, and `d` is how far a kernel's efficiency is below the row's best.
    The first term finds the good kernels, and treats near-ties as ties. The second is the expected
    loss of a pick. Its square makes one bad pick cost more than several small ones, and a kernel
    that cannot run, whose efficiency is 0, costs the most.

    >>> import jax.numpy as jnp
    >>> right, wrong = jnp.array([[9.0, 0.0]]), jnp.array([[0.0, 9.0]])
    >>> efficiency, options = jnp.array([[1.0, 0.5]]), dict(temperature=0.02, regret_weight=20)
    >>> [round(lost_speed(x, efficiency, 1.0, **options).item()) for x in (right, wrong)]
    [0, 24]
    """
    gap = efficiency.max(axis=-1, keepdims=True) - efficiency
    cross_entropy = optax.softmax_cross_entropy(logits, jax.nn.softmax(-gap / temperature))
    regret = (jax.nn.softmax(logits) * gap * (1 + gap)).sum(axis=-1)
    return cross_entropy + progress * regret_weight * regret
