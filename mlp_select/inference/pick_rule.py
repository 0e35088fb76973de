"""From scores to a kernel, the way Tensile's runtime does it.

The runtime lists the kernels by ascending solution index. It brings the top score to the front by
swapping position 0 with every later position that beats it, and takes the first entry that accepts
the size. The rest of the list is not sorted.

So the top score wins if it accepts the size. Otherwise only the first two accepting kernels of the
original list matter. The first of them is taken, unless it still holds position 0 when the second
is reached: then it is swapped to a place behind the second, and the second is taken.
"""

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np

NONE = -1


def runtime_order(table: Sequence[int]) -> np.ndarray:
    """The logits in the order of the runtime's list."""
    return np.argsort(table).astype(np.int32)


def pick_one(logits: np.ndarray, order: np.ndarray, accepts: Callable[[int], bool]) -> int:
    """The logit that the runtime picks for one size, or `NONE`. `accepts` takes a logit too."""
    top = int(logits.argmax())
    if accepts(top):
        return top
    accepting = list(islice((i for i, x in enumerate(order.tolist()) if accepts(x)), 2))
    if not accepting:
        return NONE
    first, second = accepting[0], accepting[-1]
    still_leads = logits[order[: second + 1]].argmax() == first
    return int(order[second if still_leads else first])
