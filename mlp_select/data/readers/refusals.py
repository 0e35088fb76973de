"""The errors for a file that gives no measurements. Such a file is skipped if a folder holds it.

Any other `InputError` is a fault within real data, and stops the read.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from mlp_select.errors import InputError, option


class NotBenchmarks(InputError):
    """A file holds something else than measurements."""


class UnusableBenchmarks(NotBenchmarks):
    """A file seems to hold timings, but something is missing to read them."""


class OnlyCalls(NotBenchmarks):
    """A file is a workload."""

    def __init__(self, message: str = "") -> None:
        usual = f"a workload, which has no timings; pass it with {option('workload')}"
        super().__init__(message or usual)


@contextmanager
def refused_as(refusal: type[NotBenchmarks]) -> Iterator[None]:
    """Turn any other `InputError` in the block into `refusal`."""
    try:
        yield
    except NotBenchmarks:
        raise
    except InputError as error:
        raise refusal(str(error)) from None
