"""The search for the best config at one new key."""

import math
import time
from collections.abc import Callable, Mapping
from operator import methodcaller
from typing import Any

import numpy as np
import triton
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure

from mlp_select.autotuning.learner import Learner

_LEAST_SECONDS = 1e-9  # A coarse timer can give 0, which the tuner would refuse.
_FAILED = [math.inf] * 3  # Triton lists this for a config that failed.
# The compiler, the driver and PyTorch's allocator raise these. Any other is a mistake in the call.
_OF_A_CONFIG = (triton.TritonError, RuntimeError, MemoryError, OSError)
_UNLIKE_CONFIGS = 3  # If this many get one complaint about the source, the kernel is at fault.


def _must_recur(error: Exception | None) -> bool:
    """Return whether an error is the compiler's. One such as a lack of memory may pass."""
    return isinstance(error, triton.TritonError) or "PassManager::run failed" in str(error)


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

    @property
    def _complaint(self) -> Exception | None:
        """The error in the kernel's source that all configs so far have met, if there is one."""
        errors = list(self._errors.values())
        if len(errors) < len(self.timings) or len(set(map(str, errors))) != 1:
            return None
        is_assertion = isinstance(errors[0], CompileTimeAssertionFailure)
        return errors[0] if isinstance(errors[0], CompilationError) and not is_assertion else None

    def _least_like_the_failed(self) -> str:
        """Return the config that has the most settings with a value that none has failed with."""
        failed = [self._configs[name].all_kwargs() for name in self._errors]

        def novelty(name: str) -> int:
            settings = self._configs[name].all_kwargs().items()
            return sum(all(other.get(x) != value for other in failed) for x, value in settings)

        return max(reversed(self._remaining), key=novelty)

    def _next(self) -> list[str]:
        if not self._remaining:
            return []
        if (complaint := self._complaint) is None:
            return self._call("ask", self._remaining)
        if len(self._errors) >= _UNLIKE_CONFIGS:
            raise complaint
        return [self._least_like_the_failed()]

    def _take(self, name: str, measured: Any) -> None:
        """Take in what timing a config gave: milliseconds, the median first, or an error."""
        if isinstance(measured, Exception):
            self.fail(name, measured)
            return
        self.timings[self._configs[name]] = measured
        if math.isfinite(milliseconds := float(np.ravel(measured)[0])):
            self._call("tell", name, max(milliseconds / 1e3, _LEAST_SECONDS))
        else:
            self._errors[name] = None

    def choose(self, measure: Callable[[Any], Any]) -> str:
        """Time the configs that are worth it with `measure`, and name the one to launch.

        Raises:
            Exception: The kernel or the call has a mistake, or every config has failed.
        """
        start = time.perf_counter()
        while names := self._next():
            for name in names:
                self._take(name, measure(self._configs[name]))
        best = self._call("best", self._remaining) if self._remaining else None
        self.seconds += time.perf_counter() - start
        # What is left may have failed only in an earlier run or in the timer, so it gets a launch.
        best = best or next((name for name in self._configs if not self._errors.get(name)), None)
        if best is None:
            raise next(filter(None, self._errors.values()))
        return best

    def fail(self, name: str, error: Exception) -> None:
        """Note that a config did not launch. An error that is no config's fault is raised."""
        if not isinstance(error, _OF_A_CONFIG):
            raise error
        self._errors[name], self.timings[self._configs[name]] = error, _FAILED

    def record_failures(self) -> None:
        """Tell the tuner which configs will always fail, now that another has launched.

        The others were not among those that the search ended with, so the next run tries them.
        """
        for name, error in self._errors.items():
            if _must_recur(error):
                self._call("tell", name, None)
