"""A kernel, and how one is recognised in another file or selector."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlp_select.gemm.predicates import ANY_SIZE, Rule


@dataclass(frozen=True)
class Source:
    """What the file that held a kernel's parameters says about the build. Empty is unknown."""

    version: str = ""
    schedule: str = ""
    architecture: str = ""
    devices: tuple[str, ...] = ()
    cu_count: int | None = None


@dataclass(frozen=True)
class Kernel:
    """What Tensile calls a solution: compiled code plus launch parameters."""

    name: str
    identity: str = ""  # a digest of the parameters, if they were ever known
    rule: Rule = ANY_SIZE
    parameters: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    source: Source = field(default=Source(), compare=False, repr=False)

    @property
    def plain_name(self) -> str:
        """The name without the suffix that tells namesakes apart."""
        return re.sub(r"#[0-9a-f]+$", "", self.name) if "#" in self.name else self.name


def distinct_names(kernels: Sequence[Kernel]) -> list[str]:
    """The names, with the start of the identity added where different kernels share one."""
    uses = Counter(kernel.name for kernel in kernels)
    return [
        f"{kernel.name}#{kernel.identity[:8]}"
        if uses[kernel.name] > 1 and kernel.identity
        else kernel.name
        for kernel in kernels
    ]


def match(wanted: Sequence[Kernel], among: Sequence[Kernel]) -> np.ndarray:
    """For each wanted kernel its position in `among`, or -1.

    Parameters decide where both sides have them, and the name decides otherwise.
    """
    by_identity = {kernel.identity: i for i, kernel in enumerate(among) if kernel.identity}
    by_name = {kernel.name: i for i, kernel in enumerate(among)}

    def position(kernel: Kernel) -> int:
        namesake = by_name.get(kernel.name, -1)
        other = among[namesake].identity if namesake >= 0 else ""
        if kernel.identity and other != kernel.identity:
            return by_identity.get(kernel.identity, -1 if other else namesake)
        return namesake

    return np.array([position(kernel) for kernel in wanted], dtype=np.int64)
