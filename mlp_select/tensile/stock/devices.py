"""AMD's GPU models, as their marketing names and chip ids tell them."""

import re
from dataclasses import replace

from mlp_select.errors import InputError, option, quote
from mlp_select.gemm.device import Device

# hipblaslt-bench prints the model, but not its compute units. A partitioned GPU has fewer.
_CU_COUNTS = {"MI300X": 304, "MI325X": 304, "MI300A": 228, "MI308X": 80, "MI250X": 110}
_CU_COUNTS |= {"MI250": 104, "MI210": 104, "MI350X": 256, "MI355X": 256}
# PCI chip ids, from libdrm's amdgpu.ids. The first of each model is the plain, physical GPU.
_CHIPS = {
    "MI210": (0x740F,),
    "MI300A": (0x74A0,),
    "MI300X": (0x74A1, 0x74A9, 0x74B5, 0x74BD),
    "MI308X": (0x74A2, 0x74A8, 0x74B6, 0x74BC),
    "MI325X": (0x74A5,),
    "MI350X": (0x75A0, 0x75B0),
    "MI355X": (0x75A3, 0x75B3),
}
_MODEL_OF_CHIP = {chip: model for model, chips in _CHIPS.items() for chip in chips}
_FALLBACK_CHIP = 0x75A0  # Every gfx950 chip also runs the kernels of this one.

_INSTINCT = r"MI\d{2,3}[A-Z]?"
_RADEON = r"RX ?\d{4}[A-Z]?(?: ?(?:XTX|XT|GRE))?|[RVW]\d{3,4}[A-Z]?|\d{4}S"
_MODEL = re.compile(rf"(?<![A-Z\d])(?:{_INSTINCT}|{_RADEON})(?![A-Z\d])", re.IGNORECASE)
_CHIP = re.compile(r"\b(?:0x)?([0-9a-f]{4})\b", re.IGNORECASE)
# Words of a marketing name that say nothing about which kernels the GPU gets.
_BRANDING = frozenset("amd instinct radeon pro ai graphics device vf hf oam".split())  # noqa: SIM905


def device_named(name: str, architecture: str = "") -> Device:
    """Return the device with this marketing name. The model may stand anywhere in the name.

    A name that gives no model, or a choice of two, leaves the model unknown.

    >>> [device_named(x).model for x in ("AMD Instinct MI300X VF", "AMD Radeon Graphics")]
    ['MI300X', '']
    """
    models = {found.upper().replace(" ", "") for found in _MODEL.findall(name)}
    model = models.pop() if len(models) == 1 else ""
    if model not in _CU_COUNTS and f"{model}X" in _CU_COUNTS:  # As in "AMD Instinct MI355 OAM".
        model += "X"
    return Device(architecture, model)


def parse_device(gpu: str) -> Device:
    """Return the device that a user's words name, such as `gfx942 304cu` or `MI300X VF`."""
    device = device_named(gpu)
    for word in re.findall(r"[^\s,/]+", _MODEL.sub(" ", gpu).lower()):
        if word.startswith("gfx"):
            device = replace(device, architecture=word.partition(":")[0])
        elif re.fullmatch(r"[1-9]\d{0,3}cus?", word):
            device = replace(device, cu_count=int(word.rstrip("cus")))
        elif chip := _CHIP.fullmatch(word):
            device = replace(device, names=(f"Device {chip[1]}",))
        elif word not in _BRANDING:
            raise InputError(
                f"{option('gpu')}: expected words such as gfx942, 304cu, MI300X or a chip id, "
                f"found {quote(word)}"
            )
    return device


def _stated_chips(device: Device) -> list[int]:
    return [int(chip, 16) for chip in _CHIP.findall(" ".join(device.names))]


def cu_count_of(device: Device) -> int | None:
    """Return the device's compute units: as stated, or else by its model or its chip id."""
    models = [device_named(device.model).model, *map(_MODEL_OF_CHIP.get, _stated_chips(device))]
    return device.cu_count or next((_CU_COUNTS[x] for x in models if x in _CU_COUNTS), None)


def chips_of(device: Device) -> set[int]:
    """Return the chip ids whose rows this device meets. Only gfx950 libraries have such rows."""
    stated = [chip for chip in _stated_chips(device) if chip >> 8 == _FALLBACK_CHIP >> 8]
    return {_FALLBACK_CHIP, *(stated or _CHIPS.get(device.model.upper(), ())[:1])}
