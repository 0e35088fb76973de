"""The lines with which `hipblaslt-bench` names its build and its GPU."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import reduce

from mlp_select.files.text import without_colours
from mlp_select.gemm.device import Device
from mlp_select.tensile.stock.devices import device_named

_BUILD = re.compile(r"hipBLASLt (git )?version: (\S+)")
_TARGET = re.compile(r"Target device ID is (\d+)")
# Such as "Device ID 0 : AMD Instinct MI300X VF gfx942:sramecc+:xnack- (PCI Chip ID: 0x74b5)".
_DEVICE = re.compile(r"Device ID (\d+) : (.{0,200}?) ?(gfx\w+(?:-\w+)*)")
_CHIP = re.compile(r"PCI Chip ID: 0x([0-9a-fA-F]{1,4})\b")


@dataclass(frozen=True)
class Banner:
    """What the banner has said so far."""

    device: Device = field(default_factory=Device)
    build: str = ""  # The git revision, or else the version number.
    target: str = ""  # The number of the device in use. Older releases list every device.

    def after(self, line: str) -> "Banner":
        """Return the banner with what this line adds, or this very object if it adds nothing."""
        if found := _BUILD.search(line):
            device = replace(self.device, revision=found[2] if found[1] else "")
            return replace(self, device=device, build=found[2])
        if found := _TARGET.search(line):
            return replace(self, target=found[1])
        if (found := _DEVICE.search(line)) and self.target in ("", found[1]):
            names = tuple(f"Device {chip.lower():0>4}" for chip in _CHIP.findall(line))
            device = device_named(found[2], found[3])
            return replace(self, device=replace(device, names=names, revision=self.device.revision))
        return self


def banner_device(lines: Iterable[str]) -> Device:
    """Return the GPU and the build that the bench's output names, even if it has no row."""
    return reduce(Banner.after, map(without_colours, lines), Banner()).device
