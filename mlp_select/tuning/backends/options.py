"""The options that say where timings come from, and how they are taken."""

import re
from dataclasses import dataclass
from pathlib import Path

from mlp_select.errors import InputError, option, quote
from mlp_select.problems.space import GEMM, Space
from mlp_select.tuning.backends.gpus import parse_devices

# The initial values that hipblaslt-bench knows. The last two came after ROCm 6.4.
INITIALIZATIONS = ("trig_float", "hpl", "rand_int", "special", "zero", "norm_dist", "uniform_01")
_INT32_MAX = 2**31 - 1  # The bench keeps its counts in 32 bits.
_BENCH_ONLY = ("bench", "library", "rotating", "iterations", "initialization")
# A tuned library records these options, so that `check` times it in the same way.
TIMED_WITH = ("rotating", "iterations", "initialization", "gpu")


@dataclass(frozen=True)
class BackendOptions:
    """docs/tuning.md explains each of these, under the flag of the same name."""

    bench: Path | None = None
    library: Path | None = None
    workspace: int | None = None  # In bytes.
    callers_workspace: int | None = None  # The least that logs state. It is not a flag.
    command: str | None = None
    kernels: Path | None = None
    constraints: tuple[str, ...] = ()
    space: Space = GEMM
    problem_type: str | None = None
    gpu: str | None = None
    devices: tuple[str, ...] = ()
    timeout: float | None = None  # In seconds.
    rotating: int | None = None  # In MiB.
    iterations: int | None = None
    initialization: str | None = None
    match_log: bool = True

    @property
    def known_workspace(self) -> int | None:
        """The workspace that the user has given, or else the least that logs state."""
        return self.callers_workspace if self.workspace is None else self.workspace

    def __post_init__(self) -> None:
        if (self.command is None) != (self.kernels is None):
            raise InputError(f"{option('command')} and {option('kernels')} go together")
        given = [name for name in _BENCH_ONLY if getattr(self, name) is not None]
        if self.command is not None and given:
            raise InputError(
                f"{option('command')} times your own kernels, so it takes neither "
                f"{option('bench')} nor {option('library')}, nor the settings of hipblaslt-bench; "
                f"found {option(given[0])}"
            )
        if self.command is None and not self.space.is_gemm:
            raise InputError(
                f"hipBLASLt times only GEMMs, so {option('dims')} needs {option('command')}"
            )
        if self.command is None and self.constraints:
            raise InputError(
                "hipBLASLt's kernels have their own conditions, and its runtime can check no "
                f"others, so {option('constraint')} needs {option('command')}"
            )
        if self.devices not in (None, ()):
            object.__setattr__(self, "devices", parse_devices(self.devices))
        for name, least in (("rotating", 0), ("iterations", 1)):
            value = getattr(self, name)
            if value is not None and not (type(value) is int and least <= value <= _INT32_MAX):
                raise InputError(
                    f"{option(name)} must be a whole number from {least} up, found {quote(value)}"
                )
        if self.initialization is not None:
            name = re.sub(r"[\s-]", "_", str(self.initialization).strip().lower())
            if name not in INITIALIZATIONS:
                raise InputError(
                    f"{option('initialization')} must be one of {', '.join(INITIALIZATIONS)}; "
                    f"found {quote(self.initialization)}"
                )
            object.__setattr__(self, "initialization", name)
