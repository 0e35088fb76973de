"""Spread timings over several GPUs of one machine, with one process on each.

Timings that are compared with each other stay on one GPU.
"""

import logging
import math
import os
import queue
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from statistics import median, median_low
from threading import Event
from typing import TypeVar

from mlp_select.data.timings import Pair, Runner, Stage, Timing
from mlp_select.errors import InputError, option, quote
from mlp_select.problems.problem_type import Device
from mlp_select.tuning.backends.backend import Crashes
from mlp_select.tuning.backends.process import ProgramFails, cancellation

log = logging.getLogger(__name__)

T = TypeVar("T")

# HIP reads the first that is set, and CUDA the second.
_VISIBLE = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_MOST_GPUS = 64  # Eight GPUs in eight partitions each.


def parse_devices(devices: str | Iterable[int | str]) -> tuple[str, ...]:
    """Return the numbers in a list of GPUs.

    >>> parse_devices("0, 1,4-6"), parse_devices([2, 3])
    (('0', '1', '4', '5', '6'), ('2', '3'))
    """
    text = devices if isinstance(devices, str) else ",".join(map(str, devices))
    numbers: list[int] = []
    for word in re.split(r"[\s,]+", text.strip(" ,")):
        found = re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", word, re.ASCII)
        if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise InputError(
                f"{option('devices')} must be numbers of GPUs, such as 0,1,2,3; found {quote(text)}"
            )
        numbers += span
    if len(set(numbers)) < len(numbers):
        raise InputError(f"{option('devices')} names a GPU twice: {quote(text)}")
    if len(numbers) > _MOST_GPUS:
        raise InputError(f"{option('devices')} names more than {_MOST_GPUS} GPUs")
    return tuple(map(str, numbers))


def _visible_as(devices: Sequence[str]) -> dict[str, str]:
    """Return what makes each GPU visible. A scheduler's own choice of GPUs is never exceeded."""
    variable = next((name for name in _VISIBLE if os.environ.get(name)), None)
    allowed = [x.strip() for x in os.environ[variable].split(",")] if variable else devices
    if set(devices) <= set(allowed):
        return {gpu: gpu for gpu in devices}
    if max(map(int, devices)) >= len(allowed):
        raise InputError(
            f"{option('devices', ','.join(devices))}: {variable} allows only {','.join(allowed)}"
        )
    return {gpu: allowed[int(gpu)] for gpu in devices}


def side_by_side(
    jobs: Mapping[str, Generator[T, None, None]],
) -> Generator[tuple[str, T | ProgramFails], None, None]:
    """Run a generator for each GPU in a thread, and yield their items as they come.

    `ProgramFails` ends only its own GPU's job, and comes as an item. Any other error ends them all,
    and is raised after the items that came before it. Closing this kills their programs.
    """
    if len(jobs) == 1:  # With no thread, Ctrl-C and a deadline reach the program at once.
        ((gpu, job),) = jobs.items()
        try:
            with closing(job):
                yield from ((gpu, item) for item in job)
        except ProgramFails as error:
            yield gpu, error
        return
    items: queue.SimpleQueue[tuple[str, T | BaseException] | None] = queue.SimpleQueue()
    cancelled = Event()

    def work(gpu: str) -> None:
        cancellation.set(cancelled)
        try:
            with closing(jobs[gpu]) as job:
                for item in job:
                    items.put((gpu, item))
                    if cancelled.is_set():
                        break
        except BaseException as error:
            items.put((gpu, error))
        finally:
            items.put(None)

    errors: list[BaseException] = []
    with ThreadPoolExecutor(max(len(jobs), 1)) as pool:
        try:
            for gpu in jobs:
                pool.submit(copy_context().run, work, gpu)
            for _ in jobs:
                for gpu, item in iter(items.get, None):
                    if isinstance(item, ProgramFails) or not isinstance(item, BaseException):
                        yield gpu, item
                    else:
                        errors.append(item)
                        cancelled.set()
        finally:
            cancelled.set()
    if errors:
        raise errors[0]


class Gpus:
    """The GPUs of a run. With no `devices` there is one, named "", which the program chooses."""

    def __init__(self, devices: Sequence[str] = ()) -> None:
        self._visible = _visible_as(devices) if devices else {}
        self._identities: dict[str, Device] = {}
        self.in_use = list(devices) or [""]
        self.notes: list[str] = []
        self.on_device: Callable[[Device], None] = lambda device: None

    @property
    def settings(self) -> dict[str, str]:
        """Return the GPUs that are still in use, for the report, if the user named any."""
        return {"devices": ",".join(self.in_use)} if self._visible else {}

    def environment(self, gpu: str) -> dict[str, str]:
        """Return the environment in which a program sees only this GPU."""
        return dict(os.environ) | (dict.fromkeys(_VISIBLE, self._visible[gpu]) if gpu else {})

    def identify(self, gpu: str, device: Device) -> None:
        """Record what a program says of its GPU. Any thread may call this."""
        self._identities[gpu] = device

    def announce(self) -> None:
        """Tell `on_device` what the GPUs are, after making sure that they are alike."""
        known = {gpu: self._identities[gpu] for gpu in self.in_use if gpu in self._identities}
        if len(set(known.values())) > 1:
            lines = (f"\n  GPU {x}: {y.label} {y.revision}".rstrip() for x, y in known.items())
            raise InputError(
                f"{option('devices')} must be GPUs of one kind, since their timings are pooled. "
                f"Name only those that are alike:{''.join(lines)}"
            )
        for device in set(known.values()):
            self.on_device(device)

    def drop(self, gpu: str, reason: str) -> None:
        """Go on without a GPU. If it is the last one, raise `ProgramFails` instead."""
        if self.in_use == [gpu]:
            raise ProgramFails(f"GPU {gpu}: {reason}" if gpu else reason)
        self.in_use.remove(gpu)
        self.notes.append(f"GPU {gpu} was dropped: {' '.join(reason.split())}")
        log.warning("%s", self.notes[-1])


_PROBES = 3  # To compare the GPUs, each times the same few pairs.
_ROUNDS = 3  # A suspect must stand out in every round.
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
