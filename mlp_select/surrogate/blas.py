"""Run BLAS on one thread while a surrogate works.

The matrices are small. With two threads the online model took ten times as long, and the order of
the sums, and so the result, would depend on the number of cores.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache

import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, which must be loaded to be found.
from threadpoolctl import ThreadpoolController

_libraries = cache(ThreadpoolController)  # Finding them takes milliseconds.
_lock = threading.Lock()
_shared = ExitStack()
_users = 0


def _limit() -> AbstractContextManager[object]:
    return _libraries().limit(limits=1, user_api="blas")


@contextmanager
def _limit_held_by_own_thread() -> Iterator[None]:
    """Set the limit from a thread that outlasts all users, since only that thread can lift it."""
    limit = ExitStack()
    with ThreadPoolExecutor(1) as holder:
        holder.submit(lambda: limit.enter_context(_limit())).result()
        try:
            yield
        finally:
            holder.submit(limit.close).result()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS within the block, also while other threads enter and leave such blocks."""
    global _users
    with _lock:
        if not _users:
            _shared.enter_context(_limit_held_by_own_thread())
        _users += 1
    try:
        with _limit():  # Some builds of BLAS have a limit for each thread.
            yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _shared.close()
