"""The backend that takes its timings from a Python function, here or through an executor."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from typing import Any

from mlp_select.data.timings import Pair, Runner, Stage, Timing
from mlp_select.errors import InputError, option, quote
from mlp_select.problems.constraints import Constraints
from mlp_select.problems.kernel_list import Kernels
from mlp_select.problems.problem_type import Device
from mlp_select.problems.space import GEMM, Space
from mlp_select.tuning.backends.backend import Crashes, OwnKernels, Setup, timing_of
from mlp_select.tuning.backends.task import Measure, measure_all

# An executor does not tell its size. The search makes rounds for this many, a common node's GPUs.
_ASSUMED_WORKERS = 8


class FunctionBackend(OwnKernels):
    """Timings from `measure(problem, name)`. A problem is a tuple, with categories as text.

    With an `executor`, each task times one problem's kernels, so that they share a worker's GPU.
    """

    settings: Mapping[str, Any] = {}
    notes: Sequence[str] = ()

    def __init__(
        self,
        measure: Measure,
        kernels: Kernels,
        *,
        space: Space = GEMM,
        constraints: Constraints = (),
        device: Device | None = None,
        executor: Executor | None = None,
    ) -> None:
        if not callable(measure):
            raise InputError(f"{option('measure')} must be a function, found {quote(measure)}")
        if not isinstance(executor, Executor | None):
            raise InputError(
                f"{option('executor')} must be a concurrent.futures.Executor, such as Dask's "
                f"client.get_executor(); found {quote(executor)}"
            )
        super().__init__(kernels, space, constraints)
        self._measure, self._device, self._executor = measure, device or Device(), executor
        self.workers = 1 if executor is None else _ASSUMED_WORKERS

    def setup(self) -> Setup:
        return Setup()

    def start(self, on_device: Callable[[Device], None]) -> None:
        on_device(self._device)

    def _runner(self, earlier: Sequence[Timing], crashes: Crashes) -> Runner:
        return self._run_here if self._executor is None else self._run_on_workers

    def _run_here(self, pairs: Sequence[Pair], stage: Stage) -> Generator[Timing, None, None]:
        for pair in dict.fromkeys(pairs):
            assert pair.kernel is not None  # Only a library has a pick of its own.
            answer = self._measure(self._space.decode(pair.size), pair.kernel.name)
            yield timing_of(pair, stage, answer, self._space)

    def _run_on_workers(self, pairs: Sequence[Pair], stage: Stage) -> Generator[Timing, None, None]:
        """Yield each task's timings once, however often the executor had to run it.

        After an error, the tasks that have started still deliver, so that their timings are kept.
        """
        assert self._executor is not None
        groups = defaultdict(list)
        for pair in dict.fromkeys(pairs):
            groups[pair.size].append(pair)
        futures = {}
        errors: list[Exception] = []
        try:
            for size, group in groups.items():
                names = tuple(pair.kernel.name for pair in group if pair.kernel)
                task = self._measure, self._space.decode(size), names, uuid.uuid4().hex
                futures[self._executor.submit(measure_all, *task)] = group
            while futures:
                for future in as_completed(list(futures)):
                    group = futures.pop(future)
                    try:
                        answers, error = future.result()
                        for pair, answer in zip(group, answers, strict=False):
                            yield timing_of(pair, stage, answer, self._space)
                    except Exception as own:
                        error = own
                    if error is not None:
                        errors.append(error)
                        futures = {x: y for x, y in futures.items() if not x.cancel()}
                        break
        finally:
            for future in futures:
                future.cancel()
        if errors:
            raise errors[0]
