"""Time one problem type on one GPU, by solution index or through a library's own pick."""

import itertools
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from mlp_select.data.timings import Pair, Stage, Timing
from mlp_select.errors import InputError, option
from mlp_select.exporters.deploy.patch import probe_copy
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem
from mlp_select.rocm.bench_output import BenchRow, parse_bench
from mlp_select.rocm.stock.folder import StockLibrary, open_library
from mlp_select.rocm.stock.lookup import Lookup
from mlp_select.tuning.backends.backend import Crashes, Unsupported
from mlp_select.tuning.backends.gpus import Gpus
from mlp_select.tuning.backends.hipblaslt.program import TIMEOUT, Bench, Entries
from mlp_select.tuning.backends.process import Controls, Isolating, TimingRequest, Watchdog

# Once the bench has shown its pace, a result may take this many times the longest wait so far.
_PATIENCE = 4
_LEAST_TIMEOUT = 5.0
# Each limit grows by one call's work at this speed: five calls at 1% of a GPU's peak.
_SLOW_FLOPS = 1e12
# These stages load more of the library, or compute on the CPU, so the pace says little of them.
_SLOW_STAGES = ("stock", "verify", "before", "after")

Size = tuple[int, ...]


@dataclass(frozen=True)
class Subject:
    """One problem type in one install, and what the runners of all GPUs share for it."""

    bench: Bench
    gpus: Gpus
    install: StockLibrary
    problem: Problem
    lookup: Lookup
    entries: Entries
    tuned: Callable[[], Path]  # Returns the library that the stage "after" goes through.
    timeout: float | None = None  # None adapts to the bench's pace.
    crashes: Crashes = field(default_factory=Crashes)

    @cached_property
    def controls(self) -> Controls:
        return Controls(suitable=lambda pair: self.starved_index(pair) is None)

    def starved_index(self, pair: Pair) -> int | None:
        """Return the pair's index if it is a Stream-K kernel that would use more workspace."""
        index = pair.kernel.index if pair.kernel else None
        return index if index is not None and self.lookup.is_starved(index, pair.size) else None

    @property
    def stock(self) -> Path:
        return self.install.folders[self.lookup.call.device.architecture]

    def pick(self, libpath: Path, size: Size) -> Kernel | None:
        """Return the kernel that the library in `libpath` picks, if that can be worked out."""
        lookup = self.lookup
        if libpath != self.stock:
            lookup = open_library(libpath).lookup(self.problem, workspace=lookup.workspace)
        index = lookup.pick(size)
        return None if index is None else self.lookup.by_index.get(index)

    @contextmanager
    def pinning(self, solutions: Mapping[Size, int]) -> Iterator[Path]:
        """Make a temporary copy of the library that picks these solutions at these sizes."""
        with tempfile.TemporaryDirectory(prefix="mlp-select-") as folder:
            entries = {(m, n, batch, k): x for (m, n, batch, k), x in solutions.items()}
            probe_copy(self.install, self.lookup, entries, Path(folder, "library"))
            yield Path(folder, "library")


class BenchRunner:
    """The `Runner` of one GPU."""

    def __init__(self, subject: Subject, gpu: str) -> None:
        self._subject, self._gpu = subject, gpu
        self._longest_wait = 0.0
        self.rows: dict[Size, BenchRow] = {}  # The latest row of each size's stock pick.

    def _timeout(self, requests: Sequence[TimingRequest]) -> float:
        """Return the limit for one result. A lone pair is about to be blamed, so it gets longer."""
        if self._subject.timeout is not None:
            return self._subject.timeout
        work = max(2 * math.prod(x.pair.size) for x in requests) / _SLOW_FLOPS
        if not self._longest_wait or any(x.stage in _SLOW_STAGES for x in requests):
            return TIMEOUT + work
        usual = max(_PATIENCE * self._longest_wait, _LEAST_TIMEOUT)
        return usual * (2 if len(requests) == 1 else 1) + work

    def _timing(self, row: BenchRow, request: TimingRequest) -> Timing:
        program, stage = self._subject.bench.program, request.stage
        self._subject.gpus.identify(self._gpu, row.problem.device)
        assert row.kernel.index is not None
        kernel = self._subject.lookup.by_index.get(row.kernel.index, row.kernel)
        if row.kernel.name.startswith("Cij") and row.kernel.plain_name != kernel.plain_name:
            raise InputError(
                f"solution {kernel.index} has another name in {program} than in "
                f"{self._subject.stock}, so they are of two builds. Name both of one ROCm, with "
                f"{option('bench')} and {option('library')}"
            )
        kernel = request.pair.kernel or kernel
        if stage == "stock":
            self.rows[row.size] = row
        if stage == "verify" and not row.is_checked:
            raise Unsupported(
                f"{program} prints no norm_error when it is asked to check a result, so no kernel "
                f"can be shown to be right. Name another with {option('bench')}"
            )
        if row.failed:
            return Timing(row.size, kernel, stage, "wrong")
        if not 0 < row.microseconds < math.inf:
            return Timing(row.size, kernel, stage, "cannot_run")
        return Timing(row.size, kernel, stage, "ok", row.microseconds / 1e6)

    def _attempt(
        self, requests: Sequence[TimingRequest], libpath: Path, pinned: Mapping[Size, int]
    ) -> Generator[tuple[TimingRequest, Timing], None, str]:
        """Run one process. An unsupported pair leaves no row, so rows go by size and index."""
        subject = self._subject
        waiting = {(x.pair.size, x.pair.kernel and x.pair.kernel.index): x for x in requests}
        entries = [
            subject.entries.timing(Pair(size) if pinned.get(size, -1) == index else x.pair, x.stage)
            for (size, index), x in waiting.items()
        ]
        watchdog = Watchdog(self._timeout(requests))
        environment = subject.gpus.environment(self._gpu)
        with subject.bench.running(entries, libpath, environment, watchdog) as process:
            for row in parse_bench(process):
                keys = ((row.size, row.kernel.index), (row.size, None))
                if row.kernel.index is None and not row.skipped:
                    raise InputError(
                        f"{subject.bench.program} prints no solution index; name one of ROCm 7.0 "
                        f"or later with {option('bench')}"
                    )
                if not row.skipped and (key := next((x for x in keys if x in waiting), None)):
                    request = waiting.pop(key)
                    yield request, self._timing(row, request)
                    self._longest_wait = max(self._longest_wait, watchdog.restart())
        ending = process.last_words or " nothing"
        return f"{subject.bench.program} found no solution. Its output ended with:{ending}"

    def through(
        self, libpath: Path, pairs: Sequence[Pair], stage: Stage, pinned: Mapping[Size, int] = {}
    ) -> Generator[Timing, None, None]:
        """Time pairs with the library in `libpath`, which picks the `pinned` solutions itself."""

        def is_asked(request: TimingRequest) -> bool:
            return request.stage == stage and request.pair in asked

        def attempt(
            requests: Sequence[TimingRequest],
        ) -> Generator[tuple[TimingRequest, Timing], None, str]:
            # A control alone asks whether the bench works, whatever is wrong with that library.
            if not is_asked(requests[0]):
                return self._attempt(requests, subject.stock, {})
            return self._attempt(requests, libpath, pinned)

        def kernel_of(request: TimingRequest) -> Kernel | None:
            size, kernel = request.pair
            return kernel or subject.pick(libpath if is_asked(request) else subject.stock, size)

        subject, asked = self._subject, set(pairs)
        return Isolating(attempt, subject.controls, subject.crashes, kernel_of)(pairs, stage)

    def __call__(self, pairs: Sequence[Pair], stage: Stage) -> Generator[Timing, None, None]:
        """Time `pairs`. What the library's predicates or the workspace rule out is not launched.

        By index, the bench drops a Stream-K kernel that would use more workspace than it has, or
        gives it more. A library runs that kernel without Stream-K, so it is timed through one.
        """
        subject, plain = self._subject, []
        starved: dict[Size, list[tuple[Pair, int]]] = defaultdict(list)
        for pair in dict.fromkeys(pairs):
            index = pair.kernel.index if pair.kernel else None
            if index is not None and subject.lookup.can_run(index, pair.size) is False:
                yield Timing(*pair, stage, "cannot_run")
            elif (index := subject.starved_index(pair)) is not None:
                starved[pair.size].append((pair, index))
            else:
                plain.append(pair)
        library = subject.tuned() if stage == "after" else subject.stock
        yield from self.through(library, plain, stage)
        for turn in itertools.zip_longest(*starved.values()):  # A library has one pick at a size.
            own = dict(filter(None, turn))
            pinned = {pair.size: index for pair, index in own.items()}
            with subject.pinning(pinned) as libpath:
                yield from self.through(libpath, list(own), stage, pinned)
