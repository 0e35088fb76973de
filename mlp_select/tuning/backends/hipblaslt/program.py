"""Find AMD's `hipblaslt-bench`, and run it on a list of entries.

The list is given with `--yaml`. The program's flags do not apply to its entries.
"""

import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mlp_select.data.timings import Pair, Stage
from mlp_select.errors import InputError, option
from mlp_select.files.text import PathLike
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.workspace import PYTORCH_WORKSPACE
from mlp_select.rocm.bench_output import banner_device
from mlp_select.rocm.call import Entry, bench_entry
from mlp_select.rocm.stock.folder import LIBPATH
from mlp_select.tuning.backends.backend import Logged
from mlp_select.tuning.backends.process import Fault, Process, ProgramFails, Watchdog

# Any GPU can be asked for this call, which makes the bench print its banner.
SMALL_GEMM: Entry = {"function": "matmul", "transA": "N", "transB": "N"}
SMALL_GEMM |= dict.fromkeys(("a_type", "b_type", "c_type", "d_type"), "f16_r")
SMALL_GEMM |= {"scale_type": "f32_r", "compute_type": "c_f32_r", "M": 128, "N": 128, "K": 128}

_QUICK_SECONDS = 0.01  # A timing lasts about this long, which is less than its set-up.
_CAREFUL_SECONDS = 0.03
_FLOPS = 3e14  # The number of iterations is chosen for a GPU of this speed.
_CAREFUL_STAGES = ("stock", "confirm", "before", "after")
_LEAST_ITERATIONS = 3
_MOST_ITERATIONS = 300
ROTATING_MIB = 512  # This is above any GPU's cache, and what hipBLASLt's own tuning uses.
INITIALIZATION = "trig_float"
_FIRST_BLOCK_SCALE = 3  # Scale modes from this one on have a scale for each block.


class BenchSettings(NamedTuple):
    """How the bench takes each timing."""

    workspace: int = PYTORCH_WORKSPACE  # In bytes.
    rotating: int = ROTATING_MIB
    iterations: int | None = None  # None suits them to the size.
    initialization: str = INITIALIZATION

    def to_dict(self) -> dict[str, Any]:
        by_size = f"{_LEAST_ITERATIONS} to {_MOST_ITERATIONS}, by size"
        return {
            "rotating_mib": self.rotating,
            "iterations": self.iterations or by_size,
            "initialization": self.initialization,
            "workspace_bytes": self.workspace,
        }


def is_block_scaled(entry: Mapping[str, Any]) -> bool:
    return max(entry.get("scaleA", 0), entry.get("scaleB", 0)) >= _FIRST_BLOCK_SCALE


def layout_of(entry: Mapping[str, Any]) -> dict[str, int]:
    """Return an entry's leading dimensions and strides. Those that it does not give are packed."""
    m, n, k = entry["M"], entry["N"], entry["K"]
    a = (m, k) if entry["transA"] == "N" else (k, m)
    b = (k, n) if entry["transB"] == "N" else (n, k)
    layout = {}
    for name, (rows, columns) in zip("abcd", (a, b, (m, n), (m, n)), strict=True):
        layout[f"ld{name}"] = leading = max(entry.get(f"ld{name}", 0), rows)
        stride = entry.get(f"stride_{name}") if entry["batch_count"] > 1 else None
        layout[f"stride_{name}"] = leading * columns if stride is None else stride
    return layout


class Entries:
    """The entries for one problem type. A logged size is timed as the program called it."""

    def __init__(self, problem: Problem, logged: Logged, settings: BenchSettings) -> None:
        self._settings = settings
        # A size that was not logged is called like the heaviest one, but with packed operands.
        self._usual = bench_entry(problem, next(iter(logged.values()), {}), layout=False)
        self._logged: Mapping[tuple[int, ...], Entry] = {
            size: bench_entry(problem, x, layout=True) for size, x in logged.items() if x
        }

    def call(self, size: tuple[int, ...]) -> Entry:
        """Return the keys that say what is computed at a size."""
        m, n, batch, k = size
        entry = {
            **self._logged.get(size, self._usual),
            "M": m,
            "N": n,
            "K": k,
            "batch_count": batch,
        }
        # Under --any_stride the bench no longer fills in the strides of a batch.
        return entry | layout_of(entry) if batch > 1 or size in self._logged else entry

    def timing(self, pair: Pair, stage: Stage) -> Entry:
        """Return the whole entry. A pair without a kernel asks for the library's own pick."""
        entry, settings = self.call(pair.size), self._settings
        if pair.kernel is None or pair.kernel.index is None:
            entry |= {"algo_method": 0, "requested_solution_num": 1}
        else:
            entry |= {"algo_method": 2, "solution_index": pair.kernel.index}
        seconds = _CAREFUL_SECONDS if stage in _CAREFUL_STAGES else _QUICK_SECONDS
        fitting = seconds * _FLOPS / (2 * math.prod(pair.size))
        count = settings.iterations or int(min(max(fitting, _LEAST_ITERATIONS), _MOST_ITERATIONS))
        entry |= {"print_kernel_info": True, "user_allocated_workspace": settings.workspace}
        entry |= {"iters": count, "cold_iters": count // 3 + 1, "rotating": settings.rotating}
        entry |= {"use_gpu_timer": True, "initialization": settings.initialization}
        if stage == "verify":
            # With small whole numbers the order of a sum does not matter, but some builds refuse
            # them for block-scaled types. The assert would end the bench at a wrong result.
            values = "hpl" if is_block_scaled(entry) else "rand_int"
            entry |= {"norm_check": 1, "allclose_check": 1, "norm_check_assert": False}
            entry |= {"initialization": values}
        return entry


def as_yaml(entries: Sequence[Entry]) -> str:
    """Return the list with one entry on each line, as in hipBLASLt's own profiles."""
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(
        list(entries), Dumper=dumper, default_flow_style=None, sort_keys=False, width=10_000
    )


PROGRAM = "hipblaslt-bench"
TIMEOUT = 120.0  # The seconds for one result, until the program has shown its pace.

# The bench turns YAML into binary records with this script and template from its own folder.
_GENERATOR = "hipblaslt_gentest.py"
_TEMPLATE = "hipblaslt_template.yaml"
# These variables would turn a timing by index into one of all solutions, replace the library's
# pick, or write our calls into the user's log.
_UNWANTED = ("HIPBLASLT_TUNING_", "HIPBLASLT_LOG_")
_PLAIN_PATH = re.compile(r"[\w/.+-]+", re.ASCII)


def find_bench(given: PathLike | None) -> Path:
    """Return the program that is named, or else the one on PATH or below ROCM_PATH."""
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


def _remedy(words: str) -> str:
    """Return what to do about a bench that ended with these words before it named its GPU."""
    if re.search(r"No module named '?yaml", words):
        return (
            f"Its script {_GENERATOR} needs PyYAML in the system's Python: install the package "
            "python3-yaml (python3-pyyaml on Red Hat and SUSE)"
        )
    if _GENERATOR in words and re.search("not found|No such file|Permission denied", words):
        return (
            f"It needs {_GENERATOR} and {_TEMPLATE} in its own folder, and /usr/bin/python3 with "
            "PyYAML: install the packages hipblaslt-benchmarks, hipblaslt-tests and python3-yaml"
        )
    if "shared libraries" in words:
        return "Add the lib folder of its ROCm to LD_LIBRARY_PATH"
    return (
        "Check that `rocminfo` lists the GPU, that this user may open /dev/kfd, and that "
        f"{option('bench')} and {option('library')} are of one ROCm"
    )


class Bench:
    """One `hipblaslt-bench`, and the way in which it takes a list on this machine."""

    def __init__(self, program: Path, *, runs_generator: bool = False) -> None:
        self.program = program
        self._runs_generator = runs_generator  # Whether we run its script, since the bench cannot.

    def _list_arguments(self, file: Path) -> list[str]:
        if not self._runs_generator:
            return ["--yaml", str(file)]
        folder, records = self.program.resolve().parent, file.with_suffix(".data")
        script = [sys.executable, folder / _GENERATOR, "--template", folder / _TEMPLATE]
        arguments = [*map(str, script), "-o", str(records), str(file)]
        list(Process(arguments, Watchdog(TIMEOUT)))
        return ["--data", str(records)]

    @contextmanager
    def running(
        self,
        entries: Sequence[Entry],
        libpath: Path,
        environment: Mapping[str, str],
        watchdog: Watchdog,
    ) -> Iterator[Process]:
        """Run the bench on `entries`, with the library in `libpath`."""
        own = {x: y for x, y in environment.items() if not x.startswith(_UNWANTED)}
        # Some releases start the script with `env python3`, and our Python has PyYAML.
        path = os.pathsep.join([str(Path(sys.executable).parent), own.get("PATH", os.defpath)])
        own |= {LIBPATH: str(libpath.absolute()), "PATH": path}
        # The bench gives the file's name to a shell without quoting it.
        parent = None if _PLAIN_PATH.fullmatch(tempfile.gettempdir()) else "/tmp"
        with tempfile.TemporaryDirectory(prefix="mlp-select-", dir=parent) as folder:
            (file := Path(folder, "pairs.yaml")).write_text(as_yaml(entries))
            # Without --any_stride, the bench raises a logged stride that is zero or overlaps.
            arguments = [str(self.program), *self._list_arguments(file), "--any_stride"]
            watchdog.restart()
            with closing(Process(arguments, watchdog, environment=own)) as process:
                yield process

    def _banner(
        self, libpath: Path, environment: Mapping[str, str], timeout: float
    ) -> tuple[Device, str]:
        """Return the GPU that the bench names, and how its run ended, which may be badly."""
        lines: list[str] = []
        try:
            with self.running([SMALL_GEMM], libpath, environment, Watchdog(timeout)) as process:
                lines.extend(process)
            words = f"Its output ended with:{process.last_words or ' nothing'}"
        except Fault as fault:
            words = str(fault)
        return banner_device(lines), words

    def device(self, libpath: Path, environment: Mapping[str, str], timeout: float) -> Device:
        """Return the GPU and the build. If the bench cannot run its script, run that for it."""
        device, words = self._banner(libpath, environment, timeout)
        if not device.architecture and (self.program.resolve().parent / _GENERATOR).is_file():
            helped = Bench(self.program, runs_generator=True)
            device, _ = helped._banner(libpath, environment, timeout)
            if device.architecture:
                self._runs_generator = True
        if not device.architecture:
            raise ProgramFails(f"{self.program} names no GPU. {_remedy(words)}. {words}")
        return device
