"""What the command and function backends share: the user's own kernels, with no library."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.timings import Pair, Runner, Stage, Timing
from mlp_select.errors import InputError, option, quote
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem, listing
from mlp_select.problems.space import Space
from mlp_select.tuning.backends.backend import Crashes, Deployed, Logged, Timer


def timing_of(pair: Pair, stage: Stage, answer: Any, space: Space) -> Timing:
    """Return the timing for an answer in seconds. None, -1, infinity and NaN say "cannot run"."""
    try:
        seconds = math.nan if answer is None else float(answer)
    except (TypeError, ValueError):
        seconds = 0
    if seconds == -1 or not math.isfinite(seconds):
        return Timing(*pair, stage, "cannot_run")
    if seconds <= 0 or isinstance(answer, bool):
        raise InputError(
            f"the time of {quote(pair.kernel and pair.kernel.name)} at {space.label(pair.size)} "
            f"must be seconds above 0, or None or -1 if it cannot run; found {quote(answer)}"
        )
    return Timing(*pair, stage, "ok", seconds)


class OwnKernels(ABC):
    """The part of a `Backend` that follows from a fixed list of kernels and no stock pick."""

    rival = "the best single kernel"

    def __init__(self, kernels: Sequence[Kernel], space: Space) -> None:
        self._kernels, self._space = tuple(kernels), space

    @abstractmethod
    def _runner(self, earlier: Sequence[Timing], crashes: Crashes) -> Runner:
        """Return the runner, given the earlier timings of kernels that are still in the list."""

    def problems(self, found: Sequence[Problem]) -> list[Problem]:
        if len(found) > 1:
            raise InputError(
                f"the workload has several problem types, and {option('command')} times one. "
                f"Choose with one of:\n{listing(found)}"
            )
        return list(found)

    def kernels(self, problem: Problem) -> tuple[Problem, tuple[Kernel, ...]]:
        return problem, self._kernels

    def check_output(self, folder: Path) -> None:  # noqa: B027 (there is no library to write)
        pass

    def timer(self, problem: Problem, logged: Logged, earlier: Sequence[Timing] = ()) -> Timer:
        own = {kernel.key: kernel for kernel in self._kernels}
        known = [
            x._replace(kernel=own[x.kernel.key])
            for x in earlier
            if x.kernel and x.kernel.key in own
        ]
        crashes = Crashes()
        return Timer(problem, self._kernels, self._runner(known, crashes), self._kernels, crashes)

    def describe(self, benchmarks: Benchmarks) -> Benchmarks:
        return benchmarks

    def deploy(
        self, selectors: Sequence[tuple[str, Selector]], folder: Path, *, final: bool = False
    ) -> Deployed:
        ((_, selector),) = selectors

        def picks(problem: Problem, sizes: Sequence[tuple[int, ...]]) -> list[Pair]:
            columns = np.asarray(selector.pick(np.array(sizes))) if sizes else ()
            return [Pair(x, selector.solutions[i]) for x, i in zip(sizes, columns, strict=True)]

        return Deployed(picks)

    def load(self, folder: Path) -> Deployed:
        raise InputError(f"{folder}: kernels of your own have a selector, but no library to time")
