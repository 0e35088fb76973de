"""Spread timings over several GPUs of one machine, with one process on each."""

import logging
import os
import queue
import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from threading import Event
from typing import TypeVar

from mlp_select.errors import InputError, option, quote
from mlp_select.problems.problem_type import Device
from mlp_select.tuning.backends.isolation import ProgramFails
from mlp_select.tuning.backends.process import cancellation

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
