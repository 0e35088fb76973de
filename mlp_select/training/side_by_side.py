"""Run a few fits at once. While XLA takes the gradient steps of one, Python prepares another."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import copy_context

import jax

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.inference.selector import Selector
from mlp_select.surrogate.blas import one_blas_thread

Progress = Callable[[float], None]

_THREADS = 2  # More threads would only wait for the interpreter's lock.
_MOST_CELLS = 1_000_000  # With a larger table, two fits at once take too much memory.


def _can_overlap(benchmarks: Benchmarks) -> bool:
    # Devices that share a batch must all take the same fit's steps, in the same order.
    return jax.device_count() == 1 and benchmarks.speed.size <= _MOST_CELLS


@one_blas_thread()  # If the caller has set a limit of its own, only its thread can change that.
def side_by_side(
    fit: Callable[[int, Progress], Selector],
    count: int,
    benchmarks: Benchmarks,
    progress: Progress | None,
) -> list[Selector]:
    """Call `fit(number, progress)` `count` times, and report the joint progress of those fits.

    The results do not depend on which runs first. An error or a Ctrl-C ends the other fits too.
    """
    shares, lock, ended = [0.0] * count, threading.Lock(), threading.Event()

    def one(number: int) -> Selector:
        def report(share: float) -> None:
            if ended.is_set():
                raise CancelledError
            with lock:
                shares[number] = share
                if progress is not None:
                    progress(sum(shares) / count)

        return fit(number, report)

    if not _can_overlap(benchmarks):
        return [one(number) for number in range(count)]
    pool = ThreadPoolExecutor(_THREADS)
    try:
        futures = [pool.submit(copy_context().run, one, number) for number in range(count)]
        return [future.result() for future in futures]
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)
