"""A kernel, and how one is recognised in another file or selector."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlp_select.gemm.device import Device
from mlp_select.gemm.predicates import ANY_SIZE, Rule
from mlp_select.gemm.shape import UNKNOWN_SHAPE, KernelShape, shape_in_name

_SUFFIXES = re.compile(r"(?:#(?:[0-9a-f]+|[^#=]+=[^#]*))+$")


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
    config: str = field(default="", repr=False)  # a table's columns, as "BLOCK_M=64,num_warps=4"
    # `identity` leaves this part of the parameters out. JAX takes equal kernels for each other.
    problem_type: Mapping[str, Any] | None = field(init=False, hash=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "problem_type", (self.parameters or {}).get("ProblemType"))
        if self.shape == UNKNOWN_SHAPE:
            object.__setattr__(self, "shape", shape_in_name(self.name))

    @property
    def plain_name(self) -> str:
        """The name without the suffixes that tell namesakes and launches apart."""
        return _SUFFIXES.sub("", self.name) if "#" in self.name else self.name

    @property
    def is_known_by_index_only(self) -> bool:
        return self.index is not None and self.name.startswith(index_name(self.index))


def index_name(index: int, build: str = "") -> str:
    """The name of a kernel that has only an index, which means something only within its build."""
    return f"solution {index} of build {build}" if build else f"solution {index}"


def launched(name: str, launch: str) -> str:
    """The name of a kernel with what a caller set to launch it."""
    return f"{name}#{launch}" if launch else name


def with_distinct_names(kernels: Sequence[Kernel]) -> tuple[Kernel, ...]:
    """Where kernels share a name, each gets what tells it from the others added.

    That is the start of its identity, or else its config and its index.
    """
    namesakes = defaultdict(list)
    for kernel in kernels:
        namesakes[kernel.name].append(kernel)
    indexed = {name for name, x in namesakes.items() if len({y.index for y in x}) > 1}

    def renamed(kernel: Kernel) -> Kernel:
        if len(namesakes[kernel.name]) == 1:
            return kernel
        index = str(kernel.index) if kernel.name in indexed and kernel.index is not None else ""
        suffixes = [kernel.identity[:8]] if kernel.identity else [kernel.config, index]
        return replace(kernel, name="#".join([kernel.name, *filter(None, suffixes)]))

    return tuple(map(renamed, kernels))


def _full_name(kernel: Kernel) -> str:
    """The name that it has beside namesakes with other configs."""
    if not kernel.config or kernel.config in kernel.name:
        return kernel.name
    return f"{kernel.name}#{kernel.config}"


def match(wanted: Sequence[Kernel], among: Sequence[Kernel]) -> np.ndarray:
    """For each wanted kernel the position of the same kernel in `among`, or -1.

    Parameters decide where both sides have them. Otherwise the name does, and among namesakes
    the config or the index. An index alone never decides, since it means nothing in another build.
    """
    by_identity = {kernel.identity: i for i, kernel in enumerate(among) if kernel.identity}
    by_index = {
        (x.plain_name, x.index, x.launch): i for i, x in enumerate(among) if x.index is not None
    }
    by_name = {name: i for i, x in enumerate(among) for name in (_full_name(x), x.name)}
    uses = Counter(x.plain_name for x in among)
    only_launch = {
        x.plain_name: i for i, x in enumerate(among) if x.launch and uses[x.plain_name] == 1
    }

    def position(kernel: Kernel) -> int:
        namesake = by_name.get(_full_name(kernel), by_name.get(kernel.name, -1))
        if kernel.index is not None:
            namesake = by_index.get((kernel.plain_name, kernel.index, kernel.launch), namesake)
        elif namesake < 0:  # a card of format 1 records no launch
            namesake = only_launch.get(kernel.name, -1)
        other = among[namesake].identity if namesake >= 0 else ""
        if kernel.identity and other != kernel.identity:
            return by_identity.get(kernel.identity, -1 if other else namesake)
        return namesake

    return np.array([position(kernel) for kernel in wanted], dtype=np.int64)
