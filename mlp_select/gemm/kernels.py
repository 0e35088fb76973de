"""A kernel, and how one is recognised in another file or selector."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlp_select.gemm.device import Device
from mlp_select.gemm.predicates import ANY_SIZE, Rule
from mlp_select.gemm.shape import UNKNOWN_SHAPE, KernelShape, shape_in_name


@dataclass(frozen=True)
class Source:
    """What the file that held a kernel's parameters says about them. Empty is unknown."""

    version: str = ""  # of Tensile
    schedule: str = ""
    device: Device = field(default_factory=Device)


@dataclass(frozen=True)
class Kernel:
    """What Tensile calls a solution: compiled code plus launch parameters.

    A `shape` that is not given is read from the name, as far as that tells it.

    >>> Kernel("gemm_MT128x64x32_GSU2", index=4321).shape.split
    2
    """

    name: str
    identity: str = ""  # a digest of the parameters, if they were ever known
    rule: Rule = ANY_SIZE
    parameters: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    source: Source = field(default=Source(), repr=False)
    shape: KernelShape = field(default=UNKNOWN_SHAPE, repr=False)
    index: int | None = None  # its solution index in the build that `Device.revision` names
    launch: str = ""  # what a caller set beside the index, as "splitK=4"; a library cannot
    # `identity` leaves this part of the parameters out. JAX takes equal kernels for each other.
    problem_type: Mapping[str, Any] | None = field(init=False, hash=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "problem_type", (self.parameters or {}).get("ProblemType"))
        if self.shape == UNKNOWN_SHAPE:
            object.__setattr__(self, "shape", shape_in_name(self.name))

    @property
    def plain_name(self) -> str:
        """The name without the suffix that tells namesakes apart."""
        return re.sub(r"#[0-9a-f]+$", "", self.name) if "#" in self.name else self.name


def with_distinct_names(kernels: Sequence[Kernel]) -> tuple[Kernel, ...]:
    """Where kernels share a name, each gets the start of its identity, or its index, added."""
    uses = Counter(kernel.name for kernel in kernels)

    def renamed(kernel: Kernel) -> Kernel:
        suffix = kernel.identity[:8] or kernel.index
        if uses[kernel.name] == 1 or suffix is None:
            return kernel
        return replace(kernel, name=f"{kernel.name}#{suffix}")

    return tuple(map(renamed, kernels))


def match(wanted: Sequence[Kernel], among: Sequence[Kernel]) -> np.ndarray:
    """For each wanted kernel the position of the same kernel in `among`, or -1.

    Parameters decide where both sides have them. Otherwise the name does, and among namesakes
    the index. An index alone never decides, since it means nothing in another build.
    """
    by_identity = {kernel.identity: i for i, kernel in enumerate(among) if kernel.identity}
    by_index = {(x.plain_name, x.index): i for i, x in enumerate(among) if x.index is not None}
    by_name = {kernel.name: i for i, kernel in enumerate(among)}

    def position(kernel: Kernel) -> int:
        namesake = by_name.get(kernel.name, -1)
        if kernel.index is not None:
            namesake = by_index.get((kernel.plain_name, kernel.index), namesake)
        other = among[namesake].identity if namesake >= 0 else ""
        if kernel.identity and other != kernel.identity:
            return by_identity.get(kernel.identity, -1 if other else namesake)
        return namesake

    return np.array([position(kernel) for kernel in wanted], dtype=np.int64)
