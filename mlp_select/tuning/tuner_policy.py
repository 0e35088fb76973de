"""Decide whether one more timing of a problem is worth taking, for `Tuner.ask`."""

from collections.abc import Iterable

import numpy as np

from mlp_select.surrogate.belief import Belief
from mlp_select.surrogate.history import Row

# A timing is asked for if it is expected to gain this share of the problem's time. These were
# chosen on replays of five GPUs' tables.
_LEAST_GAIN = 0.002
_MANY_KERNELS = 200  # Past this, only a shortlist is weighed, so a smaller gain must be enough.
_SURE_TO_RUN = 0.995  # With this chance, a kernel may be picked without a timing.
# On hard tables, the least gain rises once the timings pass an allowance for each problem. The
# allowance is a tenth of the kernels within these bounds, and the first problems get an advance
# of so many allowances.
_ALLOWED_SHARE, _LEAST_ALLOWED, _MOST_ALLOWED, _ADVANCE = 0.1, 2, 40, 60
# The least gain doubles for every so many allowances of excess, up to this value.
_DOUBLING, _HIGHEST_LEAST_GAIN = 5, 0.02
_MOST_TIMINGS = 300  # Once a kernel has run, one problem gets no more timings than this.
_GAIN_TO_REOPEN = 0.1  # A problem that an earlier run has timed must promise this much.


class Policy:
    """Ask for a timing if its expected improvement is large enough, and bound the total."""

    def __init__(self, kernels: int, earlier: Iterable[Row]) -> None:
        """Start for this number of kernels. An earlier run has timed the problems `earlier`."""
        self._allowance = min(max(_ALLOWED_SHARE * kernels, _LEAST_ALLOWED), _MOST_ALLOWED)
        self._usual_gain = _LEAST_GAIN * min(_MANY_KERNELS / kernels, 1) ** 0.5
        self._earlier = set(earlier)
        self._problems: set[Row] = set()
        self._timings = 0

    def count_timing(self, size: Row) -> None:
        """Count a timing against the allowance, if its problem was asked about."""
        self._timings += size in self._problems

    def due(self, added: np.ndarray, tried: np.ndarray, ever_tried: np.ndarray) -> np.ndarray:
        """Return the `added` columns of which one must be timed, whatever the model expects.

        The model has grown sure of itself without them, so it is no judge until some are timed.
        `tried` are the columns that were tried on this problem, and `ever_tried` on any.
        """
        untried = np.setdiff1d(added, tried)
        done, unknown = len(added) - len(untried), np.setdiff1d(untried, ever_tried)
        if len(unknown) and done < _MOST_ALLOWED:
            return unknown
        return untried if done < self._allowance else untried[:0]

    def next_timing(self, size: Row, belief: Belief, tried: int, *, is_open: bool) -> int | None:
        """Return the position in `belief` of the kernel to time next, if any is worth it.

        `tried` is the number of kernels that were tried on the problem. `is_open` says that any
        earlier run's search of it was cut short, or lacked some of today's kernels.
        """
        if belief.tried.all():
            return None
        self._problems.add(size)
        gains = belief.improvements()
        if belief.fastest is None:
            # A problem at which something has failed is unusual, so its pick is always tried.
            will_run = belief.runs[belief.pick] >= _SURE_TO_RUN and not tried
            return None if will_run and gains.sum() < self._least_gain() else belief.pick
        least = _GAIN_TO_REOPEN if size in self._earlier and not is_open else self._least_gain()
        return None if gains.max() < least or tried >= _MOST_TIMINGS else int(gains.argmax())

    def _least_gain(self) -> float:
        excess = self._timings / self._allowance - len(self._problems) - _ADVANCE
        doublings = min(max(excess, 0) / _DOUBLING, 20)
        return min(self._usual_gain * 2**doublings, _HIGHEST_LEAST_GAIN)
