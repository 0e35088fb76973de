"""The task that an executor's worker runs. It imports nothing heavy, so workers start quickly."""

from collections.abc import Callable, Sequence
from typing import Any

# Takes a problem and a kernel's name. Returns the seconds of one call, or None if it cannot run.
Measure = Callable[[Any, str], float | None]


def measure_all(
    measure: Measure, problem: tuple[Any, ...], names: Sequence[str], token: str
) -> tuple[list[float | None], Exception | None]:
    """Time kernels on a worker. Return the answers up to the first error, and that error.

    `token` is unique, since Dask answers a task that it has seen before from its cache.
    """
    answers = []
    try:
        for name in names:
            answers.append(measure(problem, name))
    except Exception as error:
        return answers, error
    return answers, None
