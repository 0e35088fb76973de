"""The search for the best config at one new key."""

import math
import time
from collections.abc import Callable, Mapping
from operator import methodcaller
from typing import Any

import numpy as np

from mlp_select.autotuning.learner import Learner, kernel_of

_LEAST_SECONDS = 1e-9  # A coarse timer can give 0, which the tuner would refuse.
_FAILED = [math.inf] * 3  # Triton lists this for a config that failed.


class KeySearch:
    """The loop of `ask` and `tell` for one problem, over the configs that pruning has left.

    Failures are held back until some config has really launched. A wrong argument or a broken GPU
    makes every config fail, and must not be recorded against them for good.

    Attributes:
        timings: What `do_bench` returned for each config that was tried.
        seconds: How long the search has taken.
    """

    def __init__(
        self, learner: Learner, problem: Mapping[str, object], configs: Mapping[str, Any]
    ) -> None:
        self._learner, self._problem, self._configs = learner, problem, configs
        self._errors: dict[str, Exception | None] = {}
        self.timings: dict[Any, Any] = {}
        self.seconds = 0.0

    def _call(self, method: str, *arguments: object) -> Any:
        return self._learner.call(methodcaller(method, self._problem, *arguments))

    @property
    def _remaining(self) -> list[str]:
        return [name for name in self._configs if name not in self._errors]

    def _take(self, name: str, measured: Any) -> None:
        """Take in what timing a config gave: milliseconds, the median first, or an error."""
        error = measured if isinstance(measured, Exception) else None
        self.timings[self._configs[name]] = measured = _FAILED if error else measured
        if math.isfinite(milliseconds := float(np.ravel(measured)[0])):
            self._call("tell", name, max(milliseconds / 1e3, _LEAST_SECONDS))
        else:
            self._errors[name] = error

    def choose(self, measure: Callable[[Any], Any]) -> Any:
        """Time the configs that are worth it with `measure`, and return the one to launch.

        Raises:
            Exception: Every config has failed. The error is that of the first.
        """
        start = time.perf_counter()
        while self._remaining and (names := self._call("ask", self._remaining)):
            for name in names:
                self._take(name, measure(self._configs[name]))
        best = self._call("best", self._remaining) if self._remaining else None
        self.seconds += time.perf_counter() - start
        # What is left may have failed only in an earlier run or in the timer, so it gets a launch.
        best = best or next((name for name in self._configs if not self._errors.get(name)), None)
        if best is None:
            raise next(filter(None, self._errors.values()))
        return self._configs[best]

    def fail(self, config: Any, error: Exception) -> None:
        """Note that the config which `choose` returned did not launch."""
        self._errors[kernel_of(config).name], self.timings[config] = error, _FAILED

    def record_failures(self) -> None:
        """Tell the tuner which configs failed, now that another has launched."""
        for name in self._errors:
            self._call("tell", name, None)
