"""The GPU, and the library build on it."""

import re
from dataclasses import dataclass

_GIT_HASH = re.compile(r"([0-9a-f]{6,40})(?:-dirty)?")  # Anything shorter may be a build's number.


def is_same_revision(first: str, second: str) -> bool:
    """Return whether two revisions name one build. Git shortens a hash to different lengths.

    >>> is_same_revision("1a2b3c4", "1A2B3C4D"), is_same_revision("7.1", "7.1.1")
    (True, False)
    """
    one, other = (_GIT_HASH.fullmatch(x.lower()) for x in (first, second))
    if one and other:
        return one[1].startswith(other[1]) or other[1].startswith(one[1])
    return first.lower() == second.lower()


def revisions_agree(first: str, second: str) -> bool:
    """Return whether two revisions can name one build. An empty one is unknown."""
    return not (first and second) or is_same_revision(first, second)


@dataclass(frozen=True)
class Device:
    """The GPU that kernels were timed on, or that a selector is for. An empty field is unknown.

    Args:
        architecture: The instruction set, such as "gfx942".
        model: The product, such as "MI300X".
        cu_count: The number of compute units.
        names: The `DeviceNames` of a logic file, such as "Device 75a0".
        revision: The build of the kernel library. A solution index holds only within one build.

    >>> Device("gfx942", cu_count=304).label
    'gfx942 304cu'
    """

    architecture: str = ""
    model: str = ""
    cu_count: int | None = None
    names: tuple[str, ...] = ()
    revision: str = ""

    @property
    def label(self) -> str:
        """The GPU in words, as `--gpu` takes them."""
        cu_count = f"{self.cu_count}cu" if self.cu_count else ""
        return " ".join(filter(None, (self.architecture, self.model, cu_count))) or "unknown"

    def __or__(self, other: "Device") -> "Device":
        """Return this device, with what it leaves unknown taken from `other`."""
        return Device(
            self.architecture or other.architecture,
            self.model or other.model,
            self.cu_count or other.cu_count,
            self.names or other.names,
            self.revision or other.revision,
        )
