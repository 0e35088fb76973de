"""The GPU, and the library build on it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """The GPU that kernels were timed on, or that a selector is for. Empty or None is unknown.

    >>> Device("gfx942", cu_count=304).label
    'gfx942 304cu'
    """

    architecture: str = ""  # such as gfx942
    model: str = ""  # such as MI300X
    cu_count: int | None = None
    names: tuple[str, ...] = ()  # a logic file's `DeviceNames`, such as "Device 75a0"
    revision: str = ""  # of the library build, within which a solution index has a meaning

    @property
    def label(self) -> str:
        cu_count = f"{self.cu_count}cu" if self.cu_count else ""
        return " ".join(filter(None, (self.architecture, self.model, cu_count))) or "unknown"

    def __or__(self, other: "Device") -> "Device":
        """This device, with what it leaves unknown taken from `other`."""
        return Device(
            self.architecture or other.architecture,
            self.model or other.model,
            self.cu_count or other.cu_count,
            self.names or other.names,
            self.revision or other.revision,
        )
