"""The loss, which measures lost speed and not agreement with the winner."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

# A loss takes logits and efficiencies `[rows, kernels]` and the progress from 0 to 1. It returns a
# value for each row.
Loss = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def lost_speed(
    logits: jax.Array,
    efficiency: jax.Array,
    progress: jax.Array,
    *,
    temperature: ArrayLike,
    regret_weight: ArrayLike,
    ranking_weight: ArrayLike = 0.0,
) -> jax.Array:
    """Return each row's loss: a cross-entropy, plus the expected loss of speed of a pick.

        CE(softmax(efficiency / temperature), p) + progress * regret_weight * sum(p * (d + d^2))

    `p` is `softmax(logits)`, and `d` is how far a kernel's efficiency is below the row's best.
    The first term finds the good kernels, and treats near-ties as ties. The second is the expected
    loss of a pick. Its square makes one bad pick cost more than several small ones, and a kernel
    that cannot run, whose efficiency is 0, costs the most.

    A `ranking_weight` adds that much of a target in proportion to `efficiency`. This keeps the slow
    kernels in order, and ahead of those that cannot run, for callers who fall back along the list.

    >>> right, wrong = jnp.array([[9.0, 0.0]]), jnp.array([[0.0, 9.0]])
    >>> efficiency, options = jnp.array([[1.0, 0.5]]), dict(temperature=0.02, regret_weight=20)
    >>> [round(lost_speed(x, efficiency, 1.0, **options).item()) for x in (right, wrong)]
    [0, 24]
    """
    gap = efficiency.max(axis=-1, keepdims=True) - efficiency
    shares = efficiency / (efficiency.sum(axis=-1, keepdims=True) + 1e-9)
    target = jax.nn.softmax(-gap / temperature) + ranking_weight * shares
    log_p = jax.nn.log_softmax(logits)
    cross_entropy = -(target * log_p).sum(axis=-1)
    regret = (jnp.exp(log_p) * gap * (1 + gap)).sum(axis=-1)
    return cross_entropy + progress * regret_weight * regret
