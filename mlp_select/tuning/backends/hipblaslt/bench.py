"""Timings from AMD's `hipblaslt-bench`, by solution index or through a library's own pick."""

import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mlp_select.data.timings.timing import Pair, Stage, Timing
from mlp_select.errors import InputError, option, quote
from mlp_select.files.text import PathLike
from mlp_select.gemm.device import Device
from mlp_select.gemm.sizes import Size
from mlp_select.hipblaslt.bench_output import BenchRow, parse_bench
from mlp_select.tensile.stock import Lookup
from mlp_select.tensile.stock.folder import LIBPATH
from mlp_select.tuning.backends.hipblaslt.bench_yaml import Entry, as_yaml, timing_entry
from mlp_select.tuning.backends.isolation import ProgramFails
from mlp_select.tuning.backends.legacy import OldIsolating as Isolating
from mlp_select.tuning.backends.legacy import output_lines
from mlp_select.tuning.backends.process import Fault, Watchdog
from mlp_select.tuning.timings_file import Changed

PROGRAM = "hipblaslt-bench"
TIMEOUT = 120.0  # seconds for a result, until the program has shown its pace

_LEAST_TIMEOUT, _PATIENCE = 5.0, 4  # after that, this many times the longest wait so far,
_SLOW_FLOPS = 1e12  # and one call's work at this speed: five runs of a kernel at 1% of a GPU's peak
# They would turn a timing by index into one of all solutions, replace the library's pick, or
# write our calls into the user's log.
_UNWANTED = ("HIPBLASLT_TUNING_", "HIPBLASLT_LOG_")
_PLAIN_PATH = re.compile(r"[\w/.+-]+", re.ASCII)
_ANY_ROW = ("transA,transB,m,n,k,us", "N,N,1,1,1,1")


def find_bench(given: PathLike | None) -> Path:
    """The program that is named, or else the one on PATH or below ROCM_PATH."""
    root = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    for name in (
        (PROGRAM, root / "bin" / PROGRAM) if given is None else (Path(given).absolute(), given)
    ):
        if found := shutil.which(str(name)):
            return Path(found).absolute()
    if given is not None:
        raise InputError(f"{option('bench')}: {given} is not a program that can be run")
    raise InputError(
        f"found no {PROGRAM} on PATH or in {root / 'bin'}. Install hipBLASLt's clients (the "
        f"package hipblaslt-benchmarks, or `./install.sh -c` in its source), or name the program "
        f"with {option('bench')}. For other kernels there is {option('command')}, and "
        f"{option('dry_run', True)} needs neither"
    )


@dataclass(frozen=True)
class Bench:
    program: Path
    workspace: int
    timeout: float | None = None  # None adapts to the program's pace

    def lines(
        self, entries: list[Entry], libpath: Path, watchdog: Watchdog
    ) -> Generator[str, None, None]:
        """The program gives the file's name to a shell unquoted, for a script that needs PyYAML."""
        environment = {x: y for x, y in os.environ.items() if not x.startswith(_UNWANTED)}
        path = [str(Path(sys.executable).parent), environment.get("PATH", os.defpath)]
        environment |= {LIBPATH: str(libpath.absolute()), "PATH": os.pathsep.join(path)}
        parent = None if _PLAIN_PATH.fullmatch(tempfile.gettempdir()) else "/tmp"
        with tempfile.TemporaryDirectory(prefix="mlp-select-", dir=parent) as folder:
            (file := Path(folder, "pairs.yaml")).write_text(as_yaml(entries))
            arguments = [str(self.program), "--yaml", str(file)]
            yield from output_lines(arguments, watchdog, environment=environment)

    def device(self, libpath: Path) -> Device:
        """The GPU and the build, from the banner. The run itself may well fail."""
        types = dict.fromkeys(("a_type", "b_type", "c_type", "d_type"), "f16_r")
        entry: Entry = {"function": "matmul", "transA": "N", "transB": "N", **types}
        entry |= {"scale_type": "f32_r", "compute_type": "c_f32_r"}
        entry |= timing_entry(Pair((128, 128, 1, 128)), "stock", self.workspace)
        lines: list[str] = []
        try:
            lines.extend(self.lines([entry], libpath, Watchdog(max(self.timeout or 0, TIMEOUT))))
            words = f"its last line was {quote(lines[-1] if lines else '')}"
        except Fault as fault:
            words = str(fault)
        *_, row = parse_bench([*lines, *_ANY_ROW])  # the parser tells the device with each row
        if not row.problem.gpu:
            raise ProgramFails(f"{self.program} names no GPU; {words}")
        return row.problem.device


@dataclass
class BenchRunner:
    """The `Runner` for one problem type. The stage "after" goes through the library `tuned`."""

    bench: Bench
    lookup: Lookup
    call: Entry  # at a size that was not logged
    logged: Mapping[Size, Entry]
    stock: Path
    tuned: Path
    on_device: Callable[[Device], None]

    def __post_init__(self) -> None:
        self._isolating = Isolating(self._attempt)
        self._kernels = {kernel.index: kernel for kernel in self.lookup.kernels}
        self._longest_wait = 0.0

    def _timeout(self, pairs: Sequence[Pair], stage: Stage) -> float:
        """A pair that runs alone is about to be blamed, so it gets longer."""
        if self.bench.timeout is not None:
            return self.bench.timeout
        work = max(2 * math.prod(pair.size) for pair in pairs) / _SLOW_FLOPS
        if stage not in ("search", "confirm") or not self._longest_wait:
            return TIMEOUT + work
        usual = max(_PATIENCE * self._longest_wait, _LEAST_TIMEOUT)
        return usual * (2 if len(pairs) == 1 else 1) + work

    def _timing(self, row: BenchRow, stage: Stage) -> Timing:
        self.on_device(row.problem.device)
        if row.kernel.index is None:
            raise ProgramFails(f"{self.bench.program} prints no solution index; it needs ROCm 6.4")
        kernel = self._kernels.get(row.kernel.index, row.kernel)
        if row.kernel.name.startswith("Cij") and row.kernel.plain_name != kernel.plain_name:
            raise Changed(
                f"solution {kernel.index} has another name in {self.bench.program} than in "
                f"{self.stock}, so they are of two builds"
            )
        if row.failed:
            return Timing(row.size, kernel, stage, "wrong")
        if not row.microseconds > 0:
            return Timing(row.size, kernel, stage, "cannot_run")
        return Timing(row.size, kernel, stage, "ok", row.microseconds / 1e6)

    def _attempt(
        self, pairs: Sequence[Pair], stage: Stage
    ) -> Generator[tuple[Pair, Timing], None, None]:
        """An unsupported pair leaves no trace in the output, so rows go by size and index."""
        waiting = {(x.size, x.kernel and x.kernel.index): x for x in pairs}
        entries = [
            {**self.logged.get(x.size, self.call), **timing_entry(x, stage, self.bench.workspace)}
            for x in pairs
        ]
        watchdog = Watchdog(self._timeout(pairs, stage))
        libpath = self.tuned if stage == "after" else self.stock
        with closing(self.bench.lines(entries, libpath, watchdog)) as lines:
            for row in parse_bench(lines):
                key = row.size, row.kernel.index
                if not row.skipped and (
                    pair := waiting.pop(key, None) or waiting.pop((row.size, None), None)
                ):
                    yield pair, self._timing(row, stage)
                    self._longest_wait = max(self._longest_wait, watchdog.restart())

    def __call__(self, pairs: Sequence[Pair], stage: Stage) -> Generator[Timing, None, None]:
        """What the library's predicates or the workspace rule out is never launched."""
        launched = []
        for pair in pairs:
            index = pair.kernel and pair.kernel.index
            if isinstance(index, int) and self.lookup.can_run(index, pair.size) is False:
                yield Timing(*pair, stage, "cannot_run")
            else:
                launched.append(pair)
        yield from self._isolating(launched, stage)
