"""Timings from a user's program.

It reads lines `M N batch K KERNEL` from its standard input, and prints each again with the
seconds of one call after it, or -1 if the kernel cannot run the size. It may print `gpu: NAME`
and `build: NAME` first. Any other line is passed over.
"""

import re
import shlex
import shutil
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path

from mlp_select import limits
from mlp_select.data.timings.timing import Pair, Runner, Stage, Timing
from mlp_select.errors import InputError, option, quote, within
from mlp_select.files.text import read_lines
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel
from mlp_select.tuning.backends.function import timing_of
from mlp_select.tuning.backends.isolation import Isolating, ProgramFails
from mlp_select.tuning.backends.process import Watchdog, output_lines

TIMEOUT = 60.0  # seconds for one pair, which may have to be compiled first

_IDENTITY = re.compile(r"(gpu|build):\s*(\w.*)", re.IGNORECASE)


def request_line(pair: Pair) -> str:
    assert pair.kernel is not None  # only a library has a pick of its own
    return " ".join([*map(str, pair.size), pair.kernel.name])


def split_command(command: str) -> list[str]:
    """The words of `command`, quoted as for a shell, though none will see them."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"{option('command')}: {str(error).lower()}") from None
    if not words or shutil.which(words[0]) is None:
        raise InputError(f"{option('command')}: found no program {quote(''.join(words[:1]))}")
    return words


def read_kernels(path: Path) -> tuple[Kernel, ...]:
    """A kernel's name on each line. Empty lines, and lines that start with #, are passed over."""
    with within(path):
        names = dict.fromkeys(" ".join(line.split()) for line in read_lines(path))
        limits.check(len(names), limits.KERNELS, "kernels")
        if kernels := tuple(Kernel(x) for x in names if x and not x.startswith("#")):
            return kernels
        raise InputError("no kernels found; expected one name on each line")


def command_runner(
    words: Sequence[str], *, timeout: float | None, on_device: Callable[[Device], None]
) -> Runner:
    """`on_device` is told what the program says of its GPU and build, before any timing."""
    understood = False

    def attempt(pairs: Sequence[Pair], stage: Stage) -> Generator[tuple[Pair, Timing], None, None]:
        nonlocal understood
        waiting = {request_line(pair): pair for pair in pairs}
        text = "".join(f"{line}\n" for line in waiting)
        watchdog = Watchdog(timeout or TIMEOUT)
        said = {"gpu": "", "build": ""}
        line = ""
        with closing(output_lines(words, watchdog, text=text)) as lines:
            for line in lines:
                request, _, answer = " ".join(line.split()).rpartition(" ")
                if found := _IDENTITY.fullmatch(line.strip()):
                    said[found[1].lower()] = found[2]
                elif (pair := waiting.pop(request, None)) is not None:
                    understood = True
                    on_device(Device(model=said["gpu"], revision=said["build"]))
                    yield pair, timing_of(pair, stage, None if answer == "None" else answer)
                    watchdog.restart()
        if not understood:
            raise ProgramFails(
                f"{words[0]} answered no pair. It must print each line of its input again with "
                f"the seconds after it, as {quote(request_line(pairs[0]) + ' 0.0012', 200)}; "
                f"its last line was {quote(line)}"
            )

    return Isolating(attempt)
