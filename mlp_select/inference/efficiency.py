"""What a network's logits say about each kernel's efficiency."""

import numpy as np


def implied_efficiency(logits: np.ndarray, runs: np.ndarray, temperature: float) -> np.ndarray:
    """Return each kernel's speed as a share of that of the best kernel that `runs`.

    The default loss trains the logits towards efficiency divided by `temperature`, and this undoes
    that. After another loss only the order of the kernels is meaningful.

    >>> implied_efficiency(np.array([[0.0, -10, 5]]), np.array([[True, True, False]]), 0.02)
    array([[1. , 0.8, 0. ]])
    """
    usable = runs & np.isfinite(logits)
    best = np.where(usable, logits, -np.inf).max(axis=1, keepdims=True)
    gaps = np.subtract(logits, best, out=np.full(logits.shape, -np.inf), where=usable)
    return (1 + temperature * gaps).clip(min=0)
