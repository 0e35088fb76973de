"""The crashes and hangs that no answer reports, on their way to the file of timings.

A pair that brings the program down is asked again, and may then run. A runner yields only that
last answer, so the crashes before it are collected here.
"""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

from mlp_select.data.timings.timing import Pair, Runner, Stage, Timing


class Crashes:
    """The crashes of one problem type that are not recorded yet. Any thread may add one."""

    def __init__(self) -> None:
        self._waiting: deque[Timing] = deque()
        self.count = 0  # This includes those that have been taken.

    def add(self, timing: Timing) -> None:
        self._waiting.append(timing._replace(stage="retried"))
        self.count += 1

    def take(self) -> Iterator[Timing]:
        while self._waiting:
            yield self._waiting.popleft()

    def noting(self, run: Runner) -> Runner:
        """Return a runner for answers that nobody records. It adds the crashes among them here."""

        def noted(pairs: Sequence[Pair], stage: Stage) -> Generator[Timing, None, None]:
            with closing(run(pairs, stage)) as timings:
                for timing in timings:
                    if timing.is_crash:
                        self.add(timing)
                    yield timing

        return noted
