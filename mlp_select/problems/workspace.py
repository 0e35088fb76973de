"""The workspace is scratch memory for a kernel's partial sums, which its caller must provide."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from mlp_select.errors import InputError, option, quote
from mlp_select.limits import MIB
from mlp_select.problems.kernel import KernelShape
from mlp_select.problems.predicates import Number

LEAST_WORKSPACE = 32 * MIB  # This is the least that common callers give, such as older PyTorch.
PYTORCH_WORKSPACE = 76 * MIB  # PyTorch gives hipBLASLt this much by default.
BENCH_WORKSPACE = 128 * MIB  # hipblaslt-bench gives this much by default.
WORKSPACE_ENTRY = "workspace_bytes"  # A selector's metadata has what its callers give by this name.
_UNITS = {"": 1, "k": 1 << 10, "m": MIB, "g": 1 << 30}


class Workspace(NamedTuple):
    """What a kernel needs: `fixed` bytes, and `per_tile` for each output tile of the whole batch.

    >>> workspace_of(KernelShape(64, 32, split=4)).needed([100, 32, 1, 512])
    65536.0
    """

    tile: tuple[int, int] = (1, 1)
    per_tile: float = 0  # It is infinite if no bound is known.
    fixed: float = 0

    @property
    def is_bounded(self) -> bool:
        """Whether the need is known."""
        return math.isfinite(self.per_tile)

    def needed(self, size: Sequence[Number]) -> Number:
        """Return the bytes for one size, or for four arrays of dimensions."""
        m, n, batch, _ = size
        tiles_m, tiles_n = (m - 1) // self.tile[0] + 1, (n - 1) // self.tile[1] + 1
        return float(self.per_tile) * tiles_m * tiles_n * batch + self.fixed


UNBOUNDED = Workspace(per_tile=math.inf)


def workspace_of(shape: KernelShape, *, element_bytes: float = 4) -> Workspace:
    """Return the workspace without which a kernel cannot run.

    A kernel that splits K keeps each partial tile there. What a Stream-K kernel needs depends on
    the GPU and the build, so it is not counted here. `Lookup.most_workspace` adds it.
    """
    if shape.stream_k or shape.split == 1:
        return Workspace()
    if not (shape.tile_m and shape.tile_n and shape.split):
        return UNBOUNDED
    tile_bytes = shape.tile_m * shape.tile_n * element_bytes
    return Workspace((shape.tile_m, shape.tile_n), tile_bytes * shape.split)


def as_bytes(workspace: int | str) -> int:
    """Return the bytes that a number or a text such as `32MiB` means. K is 1024.

    >>> as_bytes("32 MiB"), as_bytes("1.5k"), as_bytes(0)
    (33554432, 1536, 0)
    """
    text = str(workspace).strip().lower()
    if not (found := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([kmg])i?)?b?", text)):
        raise InputError(
            f"{option('workspace')} must be bytes, or a size such as 32MiB, "
            f"found {quote(workspace)}"
        )
    return int(float(found[1]) * _UNITS[found[2] or ""])
