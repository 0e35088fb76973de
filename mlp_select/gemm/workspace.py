"""The scratch memory that a kernel needs for partial sums, and which its caller must provide."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from mlp_select.errors import InputError, option, quote
from mlp_select.gemm.predicates import Number
from mlp_select.gemm.shape import KernelShape
from mlp_select.limits import MIB

LEAST_WORKSPACE = 32 * MIB  # the least that common callers give, such as older PyTorch
BENCH_WORKSPACE = 128 * MIB  # hipblaslt-bench's default
_MOST_COMPUTE_UNITS = 304  # of any GPU that hipBLASLt serves
_UNITS = {"": 1, "k": 1 << 10, "m": MIB, "g": 1 << 30}


class Workspace(NamedTuple):
    """At most `fixed + per_tile * tiles * batch` bytes.

    >>> workspace_of(KernelShape(64, 32, split=4)).needed([100, 32, 1, 512])
    65536.0
    """

    tile: tuple[int, int] = (1, 1)
    per_tile: float = 0
    fixed: float = 0  # infinite if no bound is known

    def needed(self, size: Sequence[Number]) -> Number:
        """The bytes for one size, or for four arrays."""
        m, n, batch, _ = size
        tiles_m, tiles_n = (m - 1) // self.tile[0] + 1, (n - 1) // self.tile[1] + 1
        return self.fixed + float(self.per_tile) * tiles_m * tiles_n * batch


UNBOUNDED = Workspace(fixed=math.inf)


def workspace_of(
    shape: KernelShape, *, element_bytes: float = 4, workgroups: int | None = None
) -> Workspace:
    """A split of K keeps each partial tile. Stream-K keeps one for each of its `workgroups`."""
    if shape.split == 1 and not shape.stream_k:
        return Workspace()
    if not (shape.tile_m and shape.tile_n and (shape.split or shape.stream_k)):
        return UNBOUNDED
    tile_bytes = shape.tile_m * shape.tile_n * element_bytes
    split = shape.split or 1
    return Workspace(
        (shape.tile_m, shape.tile_n),
        tile_bytes * split if split > 1 else 0,
        tile_bytes * (workgroups or _MOST_COMPUTE_UNITS) if shape.stream_k else 0,
    )


def as_bytes(workspace: int | str) -> int:
    """A number of bytes, or text such as `32MiB`. K, M and G are powers of 1024.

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
