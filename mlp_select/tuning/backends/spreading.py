"""One `Runner` over several GPUs, which keeps the timings that are compared on one of them."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from statistics import median, median_low

from mlp_select.data.timings import Pair, Runner, Stage, Timing
from mlp_select.tuning.backends.backend import Crashes
from mlp_select.tuning.backends.gpus import Gpus, side_by_side
from mlp_select.tuning.backends.isolation import ProgramFails

# To compare the GPUs, each times the same few pairs. A suspect must stand out in every round.
_PROBES, _ROUNDS = 3, 3
# Healthy cards of one model differ by a few percent, so a GPU is an outlier from this ratio on.
_OUTLIER = 1.1
# Noise alone leaves some of a GPU's ratios under this one.
_CONSISTENT = 1.03
# The GPUs are compared again after this many times as long as the comparison takes.
_PAUSE = 50
_CHECK = ("before", "after")

Size = tuple[int, ...]


def _is_outlier(ratios: Sequence[float]) -> bool:
    """Return whether a GPU's times, over the usual ones, are all too high or all too low."""
    if median(ratios) < 1:
        ratios = [1 / ratio for ratio in ratios]
    return median(ratios) > _OUTLIER and min(ratios) > _CONSISTENT


def _dealt(
    counts: Mapping[Size, int], loads: Mapping[str, int], liked: Mapping[Size, str]
) -> dict[Size, str]:
    """Return a GPU for each size, given its pairs, the most first, and the pairs of each GPU.

    Each GPU gets about as many sizes, since a size brings later timings too. Swaps between the
    busiest GPU and the others then even out the pairs.
    """
    loads, gpu_of, dealt = dict(loads), {}, Counter[str]()
    usual = sum(counts.values()) // max(len(counts), 1)
    for size, count in counts.items():
        gpu = min(loads, key=lambda x: (loads[x] + usual * dealt[x], x != liked.get(size)))
        gpu_of[size], loads[gpu], dealt[gpu] = gpu, loads[gpu] + count, dealt[gpu] + 1
    while True:
        busiest = max(loads, key=loads.__getitem__)
        examples = {(gpu, counts[size]): size for size, gpu in gpu_of.items()}
        swaps = [
            (max(loads[busiest] - more + fewer, loads[other] + more - fewer), given, taken)
            for (gpu, more), given in examples.items()
            for (other, fewer), taken in examples.items()
            if gpu == busiest != other
        ]
        if not swaps or min(swaps)[0] >= loads[busiest]:
            return gpu_of
        _, given, taken = min(swaps)
        loads[busiest] -= counts[given] - counts[taken]
        loads[gpu_of[taken]] += counts[given] - counts[taken]
        gpu_of[given], gpu_of[taken] = gpu_of[taken], busiest


class Spreading:
    """A `Runner` that gives each size to one GPU, and keeps it there.

    The final check divides the sizes anew, since it has other sizes than the search.
    """

    def __init__(self, gpus: Gpus, runners: Mapping[str, Runner], crashes: Crashes) -> None:
        self._gpus, self._runners, self._crashes = gpus, runners, crashes
        self._homes: dict[tuple[bool, Size], str] = {}
        self._stock_homes: dict[Size, str] = {}
        self._probes: list[Pair] = []
        self._next_comparison = -math.inf
        self._was_check = False

    def _time_on_all(self, pairs: Sequence[Pair]) -> dict[str, dict[Pair, float]]:
        """Time the same pairs on every GPU, and return the seconds of those that ran."""
        stage: Stage = "stock" if pairs[0].kernel is None else "search"
        jobs = {x: self._crashes.noting(self._runners[x])(pairs, stage) for x in self._gpus.in_use}
        seconds: dict[str, dict[Pair, float]] = defaultdict(dict)
        errors = {}
        for gpu, item in side_by_side(jobs):
            if isinstance(item, ProgramFails):
                errors[gpu] = str(item)
            elif item.seconds:
                seconds[gpu][Pair(item.size, item.kernel)] = item.seconds
        if seconds:  # Otherwise the pairs may be at fault, and not the GPUs.
            for gpu in (x for x in jobs if x in errors or x not in seconds):
                self._gpus.drop(gpu, errors.get(gpu, "it ran nothing of what the other GPUs ran"))
        self._gpus.announce()
        return {gpu: seconds[gpu] for gpu in self._gpus.in_use if gpu in seconds}

    def _drop_outliers(self, pairs: Sequence[Pair]) -> None:
        """Time a few pairs on every GPU, and drop those that fail or stand out."""
        start, probes = time.monotonic(), self._probes or pairs[:_PROBES]
        ratios: dict[str, list[float]] = defaultdict(list)
        for _ in range(_ROUNDS):
            seconds = self._time_on_all(probes)
            if not seconds:
                return
            first, *others = seconds.values()
            self._probes = [pair for pair in first if all(pair in own for own in others)]
            for pair in self._probes:
                usual = median_low(own[pair] for own in seconds.values())
                for gpu, own in seconds.items():
                    ratios[gpu].append(own[pair] / usual)
            outliers = [gpu for gpu in seconds if ratios[gpu] and _is_outlier(ratios[gpu])]
            if not outliers:
                break
        for gpu in outliers:
            ratio = median(ratios[gpu])
            self._gpus.drop(gpu, f"its times are {ratio:.2f} times those of the other GPUs")
        self._next_comparison = time.monotonic() + _PAUSE * (time.monotonic() - start)

    def _divide(self, pairs: Sequence[Pair], stage: Stage) -> dict[str, list[Pair]]:
        """Return each GPU's pairs. A size that has no GPU yet gets one now."""
        gpus = self._gpus.in_use
        if stage == "verify":  # These times are not compared.
            return {gpu: list(pairs[i :: len(gpus)]) for i, gpu in enumerate(gpus[: len(pairs)])}
        counts, is_check = Counter(pair.size for pair in pairs), stage in _CHECK
        loads = dict.fromkeys(gpus, 0)
        gpu_of = {x: y for x in counts if (y := self._homes.get((is_check, x))) in loads}
        for size, gpu in gpu_of.items():
            loads[gpu] += counts[size]
        new = {size: count for size, count in counts.most_common() if size not in gpu_of}
        gpu_of |= _dealt(new, loads, self._stock_homes)
        # The stock picks are timed long before the search, whose rounds a binding would unbalance.
        # Confirming times each of them again, beside its rivals.
        if stage == "stock":
            self._stock_homes.update(gpu_of)
        else:
            self._homes.update(((is_check, size), gpu) for size, gpu in gpu_of.items())
        shares = defaultdict(list)
        for pair in pairs:
            shares[gpu_of[pair.size]].append(pair)
        return shares

    def __call__(self, pairs: Sequence[Pair], stage: Stage) -> Generator[Timing, None, None]:
        is_check = stage in _CHECK
        # A GPU that was dropped between the two sides of the check would put them on two GPUs.
        is_due = not self._was_check if is_check else time.monotonic() > self._next_comparison
        if pairs and is_due and len(self._gpus.in_use) > 1 and stage != "verify":
            self._drop_outliers(pairs)
        self._was_check = is_check
        while pairs:
            shares = self._divide(pairs, stage)
            jobs = {gpu: self._runners[gpu](share, stage) for gpu, share in shares.items()}
            done: set[Pair] = set()
            errors = {}
            with closing(side_by_side(jobs)) as items:
                for gpu, item in items:
                    if isinstance(item, ProgramFails):
                        errors[gpu] = str(item)
                    else:
                        self._gpus.announce()
                        done.update((Pair(item.size, item.kernel), Pair(item.size)))
                        yield item
            for gpu, error in errors.items():
                self._gpus.drop(gpu, error)
            # In the check, another GPU's time would be compared with the dropped one's.
            pairs = [] if is_check else [x for y in errors for x in shares[y] if x not in done]
