"""What a selector remembers of its training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Provenance:
    """The settings, data and scores of a fit. All are empty for a network that we did not train.

    Attributes:
        config: The settings of the fit.
        scores: The scores that `train` measured.
        curve: The efficiency that was lost on the training batches, from first to last.
        packed_sizes: `sizes` as bytes, which compare and hash where an array does not.
        packed_failed_sizes: `failed_sizes` as bytes.
        packed_timings: The measurements, as `data/packing.py` packs them.
        loss: The name of the user's own loss function, if there was one.
        encoder_blocks: How many of the first blocks were constructed, and not trained.
        masked: The excluded kernels that stay in the table but never win.
        overrides: What `deploy` must do at particular sizes. See `exporters/deploy/overrides.py`.
        dimensions: The length of a row of `sizes`. A selector sets it from its space.
    """

    config: Mapping[str, Any] = field(default_factory=dict, hash=False)
    scores: Mapping[str, Any] = field(default_factory=dict, hash=False)
    curve: tuple[float, ...] = ()
    packed_sizes: bytes = field(default=b"", repr=False)
    packed_failed_sizes: bytes = field(default=b"", repr=False)
    packed_timings: bytes = field(default=b"", repr=False)
    loss: str = ""
    encoder_blocks: int | None = None
    masked: tuple[str, ...] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False, repr=False)
    dimensions: int = 4

    @property
    def sizes(self) -> np.ndarray:
        """The measured problems that the network was trained on, `[rows, dimensions]`."""
        return np.frombuffer(self.packed_sizes, np.int64).reshape(-1, self.dimensions)

    @property
    def failed_sizes(self) -> np.ndarray:
        """The problems that were tried, but at which no kernel got a timing."""
        return np.frombuffer(self.packed_failed_sizes, np.int64).reshape(-1, self.dimensions)


def pack_sizes(sizes: np.ndarray) -> bytes:
    """Return encoded problems as the bytes that a `Provenance` holds."""
    return np.asarray(sizes, np.int64).tobytes()
