"""`Picker`: what a trained selector and a stock library have in common."""

from typing import Any, Protocol, SupportsInt

import numpy as np
from numpy.typing import ArrayLike

from mlp_select.errors import InputError, option
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.inference.pick_rule import NONE
from mlp_select.space.space import Space


class Picker(Protocol):
    """Anything that picks kernels: a `Selector`, or a `Library`, which has no network."""

    @property
    def solutions(self) -> tuple[Kernel, ...]:
        """The kernels that it picks among."""

    @property
    def table(self) -> tuple[int, ...]:
        """The solution index of each kernel."""

    @property
    def problem(self) -> Problem:
        """The problem type and the GPU that it serves."""

    @property
    def space(self) -> Space:
        """The dimensions of its problems."""

    def pick(self, sizes: ArrayLike) -> Any:
        """Return a solution index for each problem, or -1 where there is none."""

    def name(self, index: SupportsInt) -> str:
        """Return the name of the kernel with this solution index."""


def logit_positions(picker: Picker, indices: ArrayLike) -> np.ndarray:
    """Return the position of each solution index in `picker.table`, or -1 if it is not there."""
    table, indices = np.array(picker.table), np.asarray(indices)
    order = np.argsort(table)
    positions = order[np.searchsorted(table[order], indices).clip(max=len(table) - 1)]
    return np.where(table[positions] == indices, positions, NONE)


def require_gemm(picker: Picker, target: str) -> None:
    """Refuse a selector of another space for `target`, which is something of Tensile's."""
    if not picker.space.is_gemm:
        raise InputError(
            f"{target} needs a selector of GEMM sizes, because Tensile and hipBLASLt know a "
            f"problem only by (M, N, batch, K) and compute their own features from it. This "
            f"selector has the dimensions {picker.space}. Call it from Python, or export it with "
            f"{option('to', 'c')} or {option('to', 'onnx')}"
        )
