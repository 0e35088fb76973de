"""Find AMD's `hipblaslt-bench`, and run it on a list of entries."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from mlp_select.errors import InputError, option
from mlp_select.files.text import PathLike
from mlp_select.problems.problem_type import Device
from mlp_select.rocm.bench_output import banner_device
from mlp_select.rocm.call import Entry
from mlp_select.rocm.stock.folder import LIBPATH
from mlp_select.tuning.backends.hipblaslt.entries import SMALL_GEMM, as_yaml
from mlp_select.tuning.backends.isolation import ProgramFails
from mlp_select.tuning.backends.process import Fault, Process, Watchdog

PROGRAM = "hipblaslt-bench"
TIMEOUT = 120.0  # The seconds for one result, until the program has shown its pace.

# The bench turns YAML into binary records with this script and template from its own folder.
_GENERATOR, _TEMPLATE = "hipblaslt_gentest.py", "hipblaslt_template.yaml"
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
