"""Find the kernels of a log or of a selector among a library's solutions."""

from collections.abc import Sequence
from typing import NamedTuple

from mlp_select.gemm.kernels import Kernel, match, with_distinct_names
from mlp_select.tensile.stock.lookup import Lookup


class Found(NamedTuple):
    """Which solutions of a library some kernels are."""

    indices: list[int | None]  # Each kernel's solution index in this library, or None.
    renumbered: int  # How many kernels came from another build and were found by their names.
    by_index_alone: int  # How many kernels were taken on trust, having no solution's name.


def is_named(kernel: Kernel) -> bool:
    """Return whether a kernel has a solution's name, and not just that of its code or index."""
    return "Cij" in kernel.name


def _by_name(kernels: Sequence[Kernel], solutions: dict[int, str]) -> list[int | None]:
    """Return for each kernel the only solution that has its name, or None."""
    wanted = {kernel.plain_name for kernel in kernels}
    among = with_distinct_names([Kernel(x, index=i) for i, x in solutions.items() if x in wanted])
    positions = match([Kernel(kernel.plain_name) for kernel in kernels], among).tolist()
    return [among[position].index if position >= 0 else None for position in positions]


def find_kernels(kernels: Sequence[Kernel], lookup: Lookup, *, trust_indices: bool) -> Found:
    """Return the solution that each kernel is.

    Indices count only if they all fit this library. If one kernel's name stands at another index
    here, the kernels are from another build, and each is found only by a name that a single
    solution has. A kernel that was launched with settings of its own is never a library's solution.

    Args:
        kernels: Kernels that all come from one build.
        lookup: The library, for their problem type.
        trust_indices: Whether the caller vouches for the build, so that a kernel may be found by
            its index although it has no name.
    """
    names, code_names = {}, {}
    for shard in map(lookup.shard, lookup.shard_names):
        for index, solution in shard.solutions.items():
            names[index], code_names[index] = shard.name_of(index), solution.get("kernelName")
    known = {*names.values(), *code_names.values()}

    def is_at_its_index(kernel: Kernel) -> bool:
        index = kernel.index
        return index in names and kernel.plain_name in (names[index], code_names[index])

    is_other_build = any(
        kernel.plain_name in known and kernel.index is not None and not is_at_its_index(kernel)
        for kernel in kernels
    )
    indices: list[int | None] = []
    renumbered = by_index_alone = 0
    for kernel, namesake in zip(kernels, _by_name(kernels, names), strict=True):
        found = None
        if kernel.launch:
            pass
        elif is_at_its_index(kernel) and not is_other_build:
            found = kernel.index
        elif namesake is not None:
            found = namesake
            renumbered += kernel.index not in (None, namesake)
        elif (
            trust_indices and not is_other_build and kernel.index in names and not is_named(kernel)
        ):
            found = kernel.index
            by_index_alone += 1
        indices.append(found if found is not None and lookup.serves(found) is not False else None)
    return Found(indices, renumbered, by_index_alone)
