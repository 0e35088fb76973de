"""The fastest measured kernel that may run, which every export of exact picks writes."""

from collections.abc import Callable

import numpy as np


def fastest_runnable(speed: np.ndarray, may_run: Callable[[int], bool]) -> int | None:
    """Return the column of the fastest timed kernel that `may_run` allows, or None.

    >>> fastest_runnable(np.array([5.0, -1, 9.0, np.nan]), lambda column: column != 2)
    0
    """
    timed = np.flatnonzero(speed > 0)
    return next(filter(may_run, timed[np.argsort(-speed[timed], kind="stable")].tolist()), None)
