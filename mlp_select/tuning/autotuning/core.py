"""What `autotune` does for any kind of kernel: choose configs to time, keep the timings, and pick.

Timings hold for one source of the kernel, one device and one compiler. Trouble with the stored
timings never stops the program that is being tuned.
"""

import hashlib
import logging
import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel_list import ABSENT, KernelList
from mlp_select.problems.problem_type import Device
from mlp_select.problems.space import Value
from mlp_select.tuning.tuner import Tuner

log = logging.getLogger(__name__)

T = TypeVar("T")
Key = Mapping[str, Value]  # One problem, as the value of each dimension.

_LEAST_SECONDS = 1e-9  # A coarse timer can give 0, which the tuner would refuse.
_QUIET_SECONDS = 2  # A line of progress is printed after this much tuning without one.


@dataclass(frozen=True)
class Options:
    """The arguments of `autotune` that mean the same for every kind of kernel."""

    constraints: tuple[str, ...] = ()
    selector: Selector | None = None
    max_timings: int | None = None
    tolerance: float | None = None


def digest(facts: object) -> str:
    """Return a short text that changes with any of the facts."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def folder_name(name: str, device: Device, facts: Iterable[object]) -> str:
    """Return the name of the folder for the timings of one kernel that hold under these facts."""
    words = re.sub(r"\W+", "-", f"{name[:100]} {device.architecture}", flags=re.ASCII).strip("-")
    return f"{words}-{digest(list(facts))}"


def label(key: Key) -> str:
    return ",".join(f"{name}={value}" for name, value in key.items())


class Learner:
    """The tuner of one kernel on one device.

    If its folder cannot be read or written, or a key has more categories than a space can hold, it
    warns and starts afresh in memory.
    """

    def __init__(
        self,
        name: str,
        kernels: KernelList,
        dims: Sequence[str],
        device: Device,
        folder: Path | None,
        options: Options,
    ) -> None:
        self.name, self.kernels, self.folder = name, kernels, folder
        self._dims, self._device, self._options = dims, device, options
        self._tuner: Tuner | None = None
        self._quiet_seconds = 0.0

    @property
    def has_selector(self) -> bool:
        return self._options.selector is not None

    def extend(self, kernels: KernelList) -> None:
        """Take in configs that were not known at first, such as those that pruning makes up."""
        if new := [x for x in kernels if self.kernels.position(x.name) == ABSENT]:
            self.kernels = KernelList([*self.kernels, *{x.name: x for x in new}.values()])
            self._tuner = None

    def _attempt(self, action: Callable[[Tuner], T]) -> T:
        if self._tuner is None:
            self._tuner = Tuner(
                self.kernels,
                dims=self._dims,
                constraints=self._options.constraints,
                max_timings=self._options.max_timings,
                tolerance=self._options.tolerance,
                timings=self.folder,
                device=self._device,
            )
        return action(self._tuner)

    def call(self, action: Callable[[Tuner], T]) -> T:
        """Return what `action` returns for the tuner."""
        try:
            return self._attempt(action)
        except (OSError, InputError) as error:
            log.warning("autotune goes on without its earlier timings, and keeps none: %s", error)
            self.folder = self._tuner = None
            return self._attempt(action)

    def ranking(self, key: Key) -> list[str]:
        """Return the names of the configs in the selector's order. Without one there are none."""
        if (selector := self._options.selector) is None:
            return []
        own = {name.casefold(): value for name, value in key.items()}
        own = {"batch": 1} | own if selector.space.is_gemm else own
        if lacking := [name for name in selector.space.names if name.casefold() not in own]:
            raise InputError(
                f"the selector picks by {first_few(lacking)}, but the key of {self.name} has "
                f"{', '.join(key)}; give the {option('key')} that its timings were taken with"
            )
        columns = dict(zip(selector.kernels, self.kernels.find(selector.solutions), strict=True))
        if set(columns.values()) == {ABSENT}:
            raise InputError(
                f"no config of {self.name} is a kernel of the selector, whose first is "
                f"{quote(selector.kernels[0], 200)}"
            )
        try:
            ranked = selector.ranking(**{x: own[x.casefold()] for x in selector.space.names})
        except InputError:  # It has never seen one of these categories.
            return []
        usable = (columns[name] for name in ranked if name not in selector.provenance.masked)
        return [self.kernels[column].name for column in usable if column != ABSENT]

    def report(self, seconds: float, text: str) -> None:
        """Count some time of tuning, and print the progress if there has been none for a while."""
        self._quiet_seconds += seconds
        if self._quiet_seconds >= _QUIET_SECONDS:
            self._quiet_seconds = 0
            print(f"mlp-select: tuning {self.name} {text}", file=sys.stderr, flush=True)


class KeySearch:
    """The choice of a config for one key: by the selector if it has a pick, or else by timing.

    Failures are held back until some config has really run. A wrong argument or a broken device
    makes every config fail, and must not be recorded against them for good.

    Attributes:
        errors: The error of each config that has failed, or None if it only gave no time.
        timed: The seconds of each config that was timed.
    """

    def __init__(
        self,
        learner: Learner,
        key: Key,
        is_valid: Callable[[str], bool],
        among: Sequence[str] | None = None,
    ) -> None:
        self._learner, self._key, self._among = learner, key, among
        self._ranked = list(filter(is_valid, learner.ranking(key)))
        self._has_warned, self._reported_at = False, time.monotonic()
        self.errors: dict[str, Exception | None] = {}
        self.timed: dict[str, float] = {}

    @property
    def by_selector(self) -> str | None:
        """The selector's best config that has not failed, if there is one."""
        return next((name for name in self._ranked if name not in self.errors), None)

    def _tuner(self, method: str, *arguments: object, **keywords: object) -> Any:
        return self._learner.call(lambda x: getattr(x, method)(self._key, *arguments, **keywords))

    def next(self, count: int = 1) -> list[str]:
        """Return up to `count` configs to time. There are none once the pick is sure enough."""
        if self.by_selector is not None:
            return []
        if self._learner.has_selector and not self._has_warned:
            self._has_warned = True
            name, where = self._learner.name, label(self._key)
            log.warning("the selector has no config for %s at %s, so that is tuned", name, where)
        return self._tuner("ask", self._among, count=count, without=self.errors)

    def best(self) -> str | None:
        """Return the config to use, or None if all have failed here or in an earlier run."""
        return self.by_selector or self._tuner("best", self._among, without=self.errors)

    def tell(self, name: str, seconds: float) -> None:
        """Record the time of a config."""
        self.timed[name] = max(seconds, _LEAST_SECONDS)
        self._tuner("tell", name, self.timed[name])
        self._report()

    def fail(self, name: str, error: Exception | None) -> None:
        """Note that a config is of no use at this key."""
        self.errors[name] = error
        self.timed.pop(name, None)
        self._report()

    def record_failures(
        self, must_recur: Callable[[Exception], bool], wrong: Collection[str] = ()
    ) -> None:
        """Tell the tuner which configs will always fail, now that another has run.

        The others were not among those that the search ended with, so the next run tries them.
        """
        for name, error in self.errors.items() if self.by_selector is None else ():
            if name in wrong or (error is not None and must_recur(error)):
                self._tuner("tell", name, None, wrong=name in wrong)

    def _report(self) -> None:
        earlier, self._reported_at = self._reported_at, time.monotonic()
        text = f"at {label(self._key)}: {len(self.timed)} timed, {len(self.errors)} failed"
        best = f", the best takes {1e3 * min(self.timed.values()):.3g} ms" if self.timed else ""
        self._learner.report(self._reported_at - earlier, text + best)
