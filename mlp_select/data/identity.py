"""Which kernels of several tables are the same kernel."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from mlp_select.gemm.kernels import Kernel, launched, with_distinct_names

K = TypeVar("K")
V = TypeVar("V")


def _sole(pairs: Iterable[tuple[K, V]]) -> dict[K, V]:
    """The keys that come with only one value."""
    values = defaultdict(set)
    for key, value in pairs:
        values[key].add(value)
    return {key: found.pop() for key, found in values.items() if len(found) == 1}


def _completed(kernels: Sequence[Kernel]) -> list[Kernel]:
    """One that lacks a name, an index or a config gets it, if the others leave no choice."""
    indexed = [x for x in kernels if x.index is not None]
    name_of = _sole((x.index, x.plain_name) for x in indexed if not x.is_known_by_index_only)
    index_of = _sole((x.name, x.index) for x in indexed)
    config_of = _sole((x.name, x.config) for x in kernels if x.config)

    def completed(kernel: Kernel) -> Kernel:
        if kernel.is_known_by_index_only and kernel.index in name_of:
            kernel = replace(kernel, name=launched(name_of[kernel.index], kernel.launch))
        if kernel.index is None and kernel.name in index_of:
            kernel = replace(kernel, index=index_of[kernel.name])
        if not kernel.config and kernel.name in config_of:
            kernel = replace(kernel, config=config_of[kernel.name])
        return kernel

    return list(map(completed, kernels)) if indexed or config_of else list(kernels)


def _with_parameters(kernels: Sequence[Kernel], known: Iterable[Kernel]) -> list[Kernel]:
    """One without parameters gets those of its name, if that is one kernel's on both sides."""
    solutions: dict[str, dict[str, Kernel]] = defaultdict(dict)
    for kernel in (*known, *kernels):
        if kernel.identity:
            solutions[kernel.name].setdefault(kernel.identity, kernel)
    if not solutions:
        return list(kernels)
    unique = _sole((x.name, (x.index, x.config)) for x in kernels if not x.identity)

    def lent(kernel: Kernel) -> Kernel:
        if kernel.identity or kernel.name not in unique or len(solutions.get(kernel.name, ())) != 1:
            return kernel
        (solution,) = solutions[kernel.name].values()
        return solution if kernel.index is None else replace(solution, index=kernel.index)

    return list(map(lent, kernels))


def _twins(kernels: Sequence[Kernel]) -> set[str]:
    """The identities that one file lists under several names. They stay as many kernels."""
    names = {(kernel.identity, kernel.name) for kernel in kernels if kernel.identity}
    return {identity for identity, uses in Counter(x for x, _ in names).items() if uses > 1}


def distinct_kernels(
    lists: Sequence[Sequence[Kernel]], known: Iterable[Kernel]
) -> tuple[tuple[Kernel, ...], list[np.ndarray]]:
    """The distinct kernels, and the positions of each list's kernels among them.

    A kernel is its parameters. Without them it is its name, its index and its config.
    `known` are kernels with parameters, which lend them to kernels of the same name.
    """
    twins = set().union(*map(_twins, lists))
    position_of: dict[tuple[object, ...], int] = {}
    kernels: list[Kernel] = []

    def position(kernel: Kernel) -> int:
        if kernel.identity and kernel.identity not in twins:
            key: tuple[object, ...] = (kernel.identity,)
        else:
            key = (kernel.identity, kernel.name, kernel.index, kernel.config)
        found = position_of.setdefault(key, len(kernels))
        if found == len(kernels):
            kernels.append(kernel)
        elif kernel.name < kernels[found].name:  # whatever the order of the files
            kernels[found] = kernel
        return found

    listed = _with_parameters(_completed([x for own in lists for x in own]), known)
    positions = np.array(list(map(position, listed)), np.int64)
    return with_distinct_names(kernels), np.split(positions, np.cumsum(list(map(len, lists)))[:-1])
