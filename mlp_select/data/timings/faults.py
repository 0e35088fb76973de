"""The timings that must not be believed: those of faulty kernels, and impossible times."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

import numpy as np

from mlp_select.data.timings.timing import Timing
from mlp_select.gemm.kernels import KernelKey
from mlp_select.space.space import GEMM, Space

# No launch of a real kernel is shorter or longer than this, and no GPU is nearly this fast.
_PLAUSIBLE_SECONDS = (1e-7, 3600)
IMPOSSIBLE_GFLOPS = 1e8
# A time outside those bounds may only be in another unit, as from a formula or a simulator. So it
# is rejected only if it is also this many times shorter or longer than its size's usual time.
_CONTRADICTION = 10
_STORABLE_SPEED = (1e-18, 1e18)  # The square of a speed must still fit in float32.


def faulty(timings: Sequence[Timing]) -> dict[KernelKey, Timing]:
    """Return the kernels that hung, crashed or gave a wrong result, each with that timing.

    A kernel is blamed only if something has succeeded at the same size. For a check of the result,
    the success must be such a check too: if every kernel fails it, the check itself is broken. One
    crash that did not recur at once may have been the program's, so it takes two of those.
    """
    succeeded = {(x.size, x.stage == "verify") for x in timings if x.status == "ok"}
    found: dict[KernelKey, Timing] = {}
    crashed_once = set()
    for x in timings:
        if not (x.is_fault and x.kernel):
            continue
        key = x.kernel.key
        if x.stage != "retried":
            if (x.size, x.stage == "verify") in succeeded:
                found[key] = x
        elif not succeeded.isdisjoint([(x.size, False), (x.size, True)]):
            if key in crashed_once:
                found.setdefault(key, x)
            crashed_once.add(key)
    return found


def impossible(timings: Sequence[Timing], space: Space = GEMM) -> np.ndarray:
    """Return for each timing whether its time cannot be true.

    That is a time that no real kernel has, and that the other timings of its size contradict. Once
    a kernel has been contradicted, none of its implausible times is believed.
    """
    if not timings:
        return np.zeros(0, bool)
    seconds = np.array([np.nan if x.seconds is None else x.seconds for x in timings])
    with np.errstate(divide="ignore", over="ignore"):
        speed = space.work(np.array([x.size for x in timings])) / seconds
    rejected = (speed < _STORABLE_SPEED[0]) | (speed > _STORABLE_SPEED[1])
    doubtful = (seconds < _PLAUSIBLE_SECONDS[0]) | (seconds > _PLAUSIBLE_SECONDS[1])
    doubtful |= space.is_gemm & (speed > IMPOSSIBLE_GFLOPS)
    if not doubtful.any():
        return rejected

    plausible = defaultdict(list)
    for i in np.flatnonzero(~doubtful & (seconds > 0)).tolist():
        plausible[timings[i].size].append(seconds[i])
    usual = {size: median(times) for size, times in plausible.items()}
    doubted = {i: timings[i] for i in np.flatnonzero(doubtful & ~rejected).tolist()}
    contradicted = {
        x.kernel
        for i, x in doubted.items()
        if x.size in usual and abs(np.log(seconds[i] / usual[x.size])) > np.log(_CONTRADICTION)
    }
    for i, timing in doubted.items():
        rejected[i] = timing.kernel in contradicted
    return rejected
