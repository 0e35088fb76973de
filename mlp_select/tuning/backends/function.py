"""Timings from a Python function."""

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any

from mlp_select.data.timings.timing import Pair, Runner, Stage, Timing
from mlp_select.errors import InputError, quote
from mlp_select.gemm.sizes import Size, label

Measure = Callable[[Size, str], float | None]


def timing_of(pair: Pair, stage: Stage, answer: Any) -> Timing:
    """From a user's answer in seconds. None, -1, infinity and NaN all say "cannot run"."""
    try:
        seconds = math.nan if answer is None else float(answer)
    except (TypeError, ValueError):
        seconds = 0
    if seconds == -1 or not math.isfinite(seconds):
        return Timing(*pair, stage, "cannot_run")
    if seconds <= 0 or isinstance(answer, bool):
        raise InputError(
            f"the time of {quote(pair.kernel and pair.kernel.name)} at {label(pair.size)} must be "
            f"seconds above 0, or None or -1 if it cannot run; found {quote(answer)}"
        )
    return Timing(*pair, stage, "ok", seconds)


def function_runner(measure: Measure) -> Runner:
    def run(pairs: Sequence[Pair], stage: Stage) -> Generator[Timing, None, None]:
        for pair in pairs:
            assert pair.kernel is not None  # only a library has a pick of its own
            yield timing_of(pair, stage, measure(pair.size, pair.kernel.name))

    return run
