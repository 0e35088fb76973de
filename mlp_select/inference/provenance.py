"""What a selector remembers of its training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Provenance:
    """All empty for a library that we did not train."""

    config: Mapping[str, Any] = field(default_factory=dict, hash=False)
    scores: Mapping[str, Any] = field(default_factory=dict, hash=False)
    curve: tuple[float, ...] = ()  # lost efficiency on training batches, from first to last
    packed_sizes: bytes = field(default=b"", repr=False)  # bytes compare and hash; arrays do not
    packed_failed_sizes: bytes = field(default=b"", repr=False)
    packed_timings: bytes = field(default=b"", repr=False)  # see data/packing.py
    loss: str = ""  # the name of the user's own loss function, if there was one
    encoder_blocks: int | None = None  # the first blocks that were constructed, not trained
    masked: tuple[str, ...] = ()  # excluded kernels that stay in the table, but never win

    @property
    def sizes(self) -> np.ndarray:
        """The measured sizes that it was trained on, `[rows, 4]`."""
        return np.frombuffer(self.packed_sizes, np.int64).reshape(-1, 4)

    @property
    def failed_sizes(self) -> np.ndarray:
        """The sizes that were tried, but at which no kernel got a timing."""
        return np.frombuffer(self.packed_failed_sizes, np.int64).reshape(-1, 4)


def pack_sizes(sizes: np.ndarray) -> bytes:
    return np.asarray(sizes, np.int64).tobytes()
