"""Merging the kernel lists of several tables, which may each know a kernel only in part."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from mlp_select.problems.kernel import Kernel, launched, with_distinct_names

K = TypeVar("K")
V = TypeVar("V")


def _sole(pairs: Iterable[tuple[K, V]]) -> dict[K, V]:
    """Return the keys that come with only one value, each with that value."""
    values = defaultdict(set)
    for key, value in pairs:
        values[key].add(value)
    return {key: found.pop() for key, found in values.items() if len(found) == 1}


def _with_gaps_filled(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Give a kernel the name, index or settings that it lacks, if the others leave no choice."""
    indexed = [x for x in kernels if x.index is not None]
    name_of = _sole((x.index, x.plain_name) for x in indexed if not x.is_known_by_index_only)
    index_of = _sole((x.name, x.index) for x in indexed)
    settings_of = _sole((x.name, x.settings) for x in kernels if x.unnamed_settings)

    def filled(kernel: Kernel) -> Kernel:
        if kernel.is_known_by_index_only and kernel.index in name_of:
            kernel = replace(kernel, name=launched(name_of[kernel.index], kernel.launch))
        if kernel.index is None and kernel.name in index_of:
            kernel = replace(kernel, index=index_of[kernel.name])
        if kernel.name in settings_of and not kernel.unnamed_settings:
            kernel = replace(kernel, settings=settings_of[kernel.name])
        return kernel

    return list(map(filled, kernels)) if indexed or settings_of else list(kernels)


def _with_parameters(kernels: Sequence[Kernel], known: Iterable[Kernel]) -> list[Kernel]:
    """Give a kernel the parameters of its namesake, if the name is unique on both sides."""
    solutions: dict[str, dict[str, Kernel]] = defaultdict(dict)
    for kernel in (*known, *kernels):
        if kernel.identity:
            solutions[kernel.name].setdefault(kernel.identity, kernel)
    if not solutions:
        return list(kernels)
    unique = _sole((x.name, x.key) for x in kernels if not x.identity)

    def described(kernel: Kernel) -> Kernel:
        if kernel.identity or kernel.name not in unique or len(solutions.get(kernel.name, ())) != 1:
            return kernel
        (solution,) = solutions[kernel.name].values()
        return solution if kernel.index is None else replace(solution, index=kernel.index)

    return list(map(described, kernels))


def _repeated_identities(kernels: Sequence[Kernel]) -> set[str]:
    """Return the identities that one file lists under several names. Those stay apart."""
    names = {(kernel.identity, kernel.name) for kernel in kernels if kernel.identity}
    return {identity for identity, uses in Counter(x for x, _ in names).items() if uses > 1}


def distinct_kernels(
    lists: Sequence[Sequence[Kernel]], known: Iterable[Kernel]
) -> tuple[tuple[Kernel, ...], list[np.ndarray]]:
    """Return the distinct kernels, and the positions of each list's kernels among them.

    Tensile's parameters identify a kernel that has them, and its key identifies any other.
    `known` are further kernels with parameters, which lend them to kernels of the same name.
    """
    repeated = set().union(*map(_repeated_identities, lists))
    position_of: dict[Hashable, int] = {}
    kernels: list[Kernel] = []

    def position(kernel: Kernel) -> int:
        is_identified = kernel.identity and kernel.identity not in repeated
        key = kernel.identity if is_identified else (kernel.identity, kernel.key)
        found = position_of.setdefault(key, len(kernels))
        if found == len(kernels):
            kernels.append(kernel)
        elif kernel.name < kernels[found].name:  # The order of the files must not choose the name.
            kernels[found] = kernel
        return found

    listed = _with_parameters(_with_gaps_filled([x for own in lists for x in own]), known)
    positions = np.array(list(map(position, listed)), np.int64)
    return with_distinct_names(kernels), np.split(positions, np.cumsum(list(map(len, lists)))[:-1])
