"""Worker processes. A small fit is mostly Python, so threads cannot spread it over the cores."""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from typing import TypeVar

import joblib

from mlp_select.errors import TrainingError, names_flags, naming_flags, option

Task = TypeVar("Task")
Result = TypeVar("Result")

_MOST_WORKERS = 8  # Each worker takes up to a gigabyte of memory.
_TASKS_FOR_A_WORKER = 2  # With fewer, a worker's imports and compiling cost more than it saves.
_LOOK_SECONDS = 0.5


def worker_count(tasks: int) -> int:
    """Return how many processes are worth starting. An accelerator is left to this process."""
    import jax  # A worker imports this module before it has chosen JAX's platform.

    if jax.default_backend() != "cpu" or jax.device_count() > 1:
        return 1
    return max(min(joblib.cpu_count(), tasks // _TASKS_FOR_A_WORKER, _MOST_WORKERS), 1)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_LOOK_SECONDS)
    os._exit(1)


def _start_worker(parent: int) -> None:
    """Prepare a worker, so that it leaves Ctrl-C to its parent and does not outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    os.environ["JAX_PLATFORMS"] = "cpu"
    gc.set_threshold(50_000)  # The command line sets the same, and says why.


def _work(job: Callable[[Task], Result], task: Task, as_flags: bool) -> Result:
    with naming_flags() if as_flags else nullcontext():
        return job(task)


def in_workers(
    job: Callable[[Task], Result], tasks: Iterable[Task], workers: int
) -> Generator[Result, None, None]:
    """Yield each task's result as it is ready. Tasks are drawn only a few ahead."""
    as_flags = names_flags()
    parallel = joblib.Parallel(
        workers,
        backend="loky",
        return_as="generator_unordered",
        batch_size=1,
        max_nbytes=None,
        initializer=_start_worker,
        initargs=(os.getpid(),),
    )
    try:
        yield from parallel(joblib.delayed(_work)(job, task, as_flags) for task in tasks)
    except BrokenProcessPool:
        raise TrainingError(
            "a training process was killed, perhaps for lack of memory; "
            f"run again with {option('jobs', 1)}, which keeps what is done"
        ) from None
