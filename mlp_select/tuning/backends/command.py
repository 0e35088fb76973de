"""The backend that takes its timings from a program of the user's.

The program reads lines from its standard input. Each has a problem's values and a kernel's name,
as in `M N batch K KERNEL`. It prints each line again with the seconds of one call after it, or -1
if the kernel cannot run the problem. It may print `gpu: NAME` and `build: NAME` first. Any other
line is passed over.
"""

import re
import shlex
import shutil
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from mlp_select import limits
from mlp_select.data.timings import Pair, Runner, Timing
from mlp_select.errors import InputError, option, quote, within
from mlp_select.files.text import ending, read_lines
from mlp_select.files.yaml_files import read_yaml
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.kernel_list import KernelList, as_kernels
from mlp_select.problems.problem_type import Device
from mlp_select.problems.space import GEMM, Space
from mlp_select.rocm.stock.conditions import parse_problem
from mlp_select.tuning.backends.backend import Crashes, OwnKernels, Setup, timing_of
from mlp_select.tuning.backends.gpus import Gpus, Spreading
from mlp_select.tuning.backends.options import BackendOptions
from mlp_select.tuning.backends.process import Controls, Isolating, Process, TimingRequest, Watchdog

TIMEOUT = 60.0  # The seconds for one answer, which include the time to compile the kernel.

_IDENTITY = re.compile(r"(gpu|build):\s*(\w.*)", re.IGNORECASE)
_GRID_LINE = re.compile(r"\w+: \[.*\]")
_PLAIN_WORD = re.compile(r"""[^\s'"\\]+""")


def request_line(pair: Pair, space: Space = GEMM) -> str:
    """Return the line that asks for a pair. A value that is not one word is quoted as for a shell.

    >>> space = Space.of(["n", "mask"], [(8, "sliding window")])
    >>> request_line(Pair((8, 0), Kernel("BLOCK=64")), space)
    "8 'sliding window' BLOCK=64"
    """
    assert pair.kernel is not None  # Only a library has a pick of its own.
    values = map(str, space.decode(pair.size))
    words = (x if _PLAIN_WORD.fullmatch(x) else shlex.quote(x) for x in values)
    return " ".join([*words, pair.kernel.name])


def split_command(command: str) -> list[str]:
    """Return the words of `command`, which is quoted as for a shell, though no shell runs it."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"{option('command')}: {str(error).lower()}") from None
    if not words or shutil.which(words[0]) is None:
        raise InputError(f"{option('command')}: found no program {quote(''.join(words[:1]))}")
    return words


def _read_configs(path: Path) -> KernelList:
    stated = read_yaml(path)
    if not stated or not isinstance(stated, dict | list):
        raise InputError(
            "expected a list of values for each setting, as in `block: [16, 64]`, or a list of "
            f"configs or names; found {quote(stated)}"
        )
    return as_kernels(stated)


def read_kernels(path: Path) -> KernelList:
    """Read a grid or a list from YAML or JSON, or from any other file a name on each line.

    Empty lines are passed over, as are those that start with #.
    """
    with within(path):
        if ending(path) in (".yaml", ".yml", ".json"):
            return _read_configs(path)
        names: dict[str, None] = {}
        for line in read_lines(path):
            if (name := " ".join(line.split())) and not name.startswith("#"):
                names[name] = None
                limits.check(len(names), limits.KERNELS, "kernels")
        if not names:
            raise InputError("no kernels found; expected one name on each line")
        if all(map(_GRID_LINE.fullmatch, names)):
            raise InputError("this is a grid of settings, so the file's name must end in .yaml")
    return KernelList(map(Kernel, names))


class CommandBackend(OwnKernels):
    """Timings from `options.command`, for the kernels in the file `options.kernels`."""

    def __init__(self, options: BackendOptions) -> None:
        assert options.command is not None
        assert options.kernels is not None
        super().__init__(read_kernels(options.kernels), options.space, options.constraints)
        self._command, self._timeout = options.command, options.timeout or TIMEOUT
        self._stated = parse_problem(None, options.gpu).device
        self._gpus = Gpus(options.devices)
        self.notes = self._gpus.notes

    @property
    def workers(self) -> int:
        return len(self._gpus.in_use)

    @property
    def settings(self) -> Mapping[str, Any]:
        return {"command": self._command, **self._gpus.settings}

    def setup(self) -> Setup:
        try:
            return Setup(split_command(self._command)[0])
        except InputError as error:
            return Setup(missing=(str(error),))

    def start(self, on_device: Callable[[Device], None]) -> None:
        self._words = split_command(self._command)
        self._gpus.on_device = on_device

    def _runner(self, earlier: Sequence[Timing], crashes: Crashes) -> Runner:
        controls = Controls(earlier)
        runners = {
            x: Isolating(partial(self._attempt, x), controls, crashes) for x in self._gpus.in_use
        }
        return Spreading(self._gpus, runners, crashes)

    def _attempt(
        self, gpu: str, requests: Sequence[TimingRequest]
    ) -> Generator[tuple[TimingRequest, Timing], None, str]:
        lines = [request_line(request.pair, self._space) for request in requests]
        waiting = {" ".join(x.split()): y for x, y in zip(lines, requests, strict=True)}
        said = {"gpu": "", "build": ""}
        watchdog, text = Watchdog(self._timeout), "".join(f"{line}\n" for line in lines)
        process = Process(self._words, watchdog, text=text, environment=self._gpus.environment(gpu))
        with closing(process):
            for output in process:
                line = output.rpartition("\r")[2]  # A progress bar leaves its text before this.
                asked, _, answer = " ".join(line.split()).rpartition(" ")
                if (request := waiting.pop(asked, None)) is not None:
                    device = Device(model=said["gpu"], revision=said["build"])
                    self._gpus.identify(gpu, device | self._stated)
                    seconds = None if answer == "None" else answer
                    yield request, timing_of(*request, seconds, self._space)
                    watchdog.restart()
                elif found := _IDENTITY.fullmatch(line.strip()):
                    said[found[1].lower()] = found[2]
        if len(waiting) < len(requests):
            return f"{self._words[0]} gave no time. Its output ended with:{process.last_words}"
        return (
            f"{self._words[0]} answered no pair. It must print each line of its input again with "
            f"the seconds after it, as {quote(lines[0] + ' 0.0012', 200)}. "
            f"Its output ended with:{process.last_words or ' nothing'}"
        )
