"""What a logic file is built for: a device, a schedule and a version of Tensile."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from mlp_select.errors import InputError, option, quote
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel, Source
from mlp_select.gemm.problem import Problem

T = TypeVar("T")

_SCHEDULES = {
    "gfx906": "vega20",
    "gfx908": "arcturus",
    "gfx90a": "aldebaran",
    "gfx942": "aquavanjaram",
}
# These are the names in hipBLASLt's own logic files. They matter only on gfx950. There, rows
# with a chip id are tried first, so a file with another name would never answer.
_DEVICE_NAMES = {"gfx950": ("Device 75a0",)}
_ANY_DEVICE = ("Device 0049", "Device 0050")
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")
_ARCHITECTURE = re.compile(r"gfx[0-9a-f]{3,4}(?:-strict)?")


def _agreed(values: Iterable[T], unknown: T) -> T:
    known = set(values) - {unknown}
    return known.pop() if len(known) == 1 else unknown


def _device_of(kernels: Sequence[Kernel]) -> Device:
    """Return the device, as far as the kernels' files agree on it."""
    devices = {kernel.source.device for kernel in kernels}
    return Device(
        _agreed((x.architecture for x in devices), ""),
        cu_count=_agreed((x.cu_count for x in devices), None),
        names=_agreed((x.names for x in devices), ()),
    )


def build_target(device: Device, kernels: Sequence[Kernel]) -> Source:
    """Complete `device` from the kernels' files, and take the latest of their Tensile versions."""
    if not _ARCHITECTURE.fullmatch(device.architecture):  # A table may call its GPU anything.
        device = replace(device, architecture="")
    device |= _device_of(kernels)
    versions = [x.source.version for x in kernels if _VERSION.fullmatch(x.source.version)]
    latest = max(versions, key=lambda version: [int(x) for x in version.split(".")], default="")
    schedule = _agreed((kernel.source.schedule for kernel in kernels), "")
    usual = _SCHEDULES.get(device.architecture, device.architecture)
    return Source(latest, schedule or usual, device)


def device_names(device: Device) -> tuple[str, ...]:
    """Return the `DeviceNames` to write. Newer builds refuse a logic file without them."""
    return device.names or _DEVICE_NAMES.get(device.architecture, _ANY_DEVICE)


@dataclass(frozen=True)
class Target:
    """What a user says about the device and the build. None leaves it to the data."""

    architecture: str | None = None
    cu_count: int | None = None
    device_names: Sequence[str] | None = None
    tensile_version: str | None = None

    def __post_init__(self) -> None:
        if self.cu_count is not None and self.cu_count < 1:
            raise InputError(f"{option('cu_count')} must be at least 1, found {self.cu_count}")
        for name, pattern, example in (
            ("architecture", _ARCHITECTURE, "gfx942"),
            ("tensile_version", _VERSION, "4.33.0"),
        ):
            if (text := getattr(self, name)) is not None and not pattern.fullmatch(text):
                raise InputError(f"{option(name)} must look like {example}, found {quote(text)}")

    def problem(self, problem: Problem, kernels: Sequence[Kernel]) -> Problem:
        """Return `problem` on the target's device, which these kernels must be for."""
        device = problem.device | _device_of(kernels)
        found = build_target(device, kernels).device.architecture
        if found and self.architecture not in (None, found):
            raise InputError(
                f"{option('architecture')} is {self.architecture}, "
                f"but the solutions are for {found}"
            )
        names = self.device_names or ()
        names = (names,) if isinstance(names, str) else tuple(names)
        given = Device(self.architecture or "", cu_count=self.cu_count, names=names)
        return replace(problem, device=given | device)

    def kernels(self, kernels: Sequence[Kernel]) -> tuple[Kernel, ...]:
        """Return the kernels as if written by the target's version of Tensile."""
        if (version := self.tensile_version) is None:
            return tuple(kernels)
        return tuple(replace(x, source=replace(x.source, version=version)) for x in kernels)
