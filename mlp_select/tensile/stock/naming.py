"""Finding the kernels of a log or of a selector in a library."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mlp_select.gemm.kernels import Kernel
from mlp_select.tensile.stock.lookup import Lookup


class Found(NamedTuple):
    indices: list[int | None]  # each kernel's solution index, or None
    renumbered: int  # how many had another index, and were found by a name that only one has
    by_index_alone: int


def is_named(kernel: Kernel) -> bool:
    """Whether it has the name of a solution, not just of its code or of its index."""
    return "Cij" in kernel.name


def find_kernels(kernels: Sequence[Kernel], lookup: Lookup, *, trust_indices: bool) -> Found:
    """By index and name; or, as for another build, by a name that only one solution has.

    A kernel that has an index and no name is found only if the caller vouches for the build.
    One that was launched with settings of its own is not the library's solution.
    """
    names: dict[int, tuple[str, str]] = {}
    namesakes = defaultdict(list)
    for shard in map(lookup.shard, lookup.shard_names):
        for index, solution in shard.solutions.items():
            names[index] = shard.name_of(index), str(solution.get("kernelName"))
            namesakes[shard.name_of(index)].append(index)

    indices: list[int | None] = []
    renumbered = by_index_alone = 0
    for kernel in kernels:
        found = None
        if kernel.launch:
            pass
        elif kernel.index in names and kernel.plain_name in names[kernel.index]:
            found = kernel.index
        elif len(same_name := namesakes.get(kernel.plain_name, [])) == 1:
            (found,) = same_name
            renumbered += kernel.index is not None
        elif trust_indices and kernel.index in names and not is_named(kernel):
            found = kernel.index
            by_index_alone += 1
        indices.append(found if found is not None and lookup.serves(found) is not False else None)
    return Found(indices, renumbered, by_index_alone)
