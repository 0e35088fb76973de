"""Add what an installed library knows about its kernels to their timings."""

from dataclasses import replace

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, efficiency_of, with_note
from mlp_select.data.long_table import LongTable, pivot
from mlp_select.errors import InputError, first_few, quote
from mlp_select.problems.kernel import Kernel
from mlp_select.rocm.stock.folder import StockLibrary, completed
from mlp_select.rocm.stock.lookup import Lookup, find_kernels

# A network hides all later shards from the exact entries. So an earlier shard gets the network only
# if its kernels reach a mean efficiency that is higher by this much.
_LEAD_OF_AN_EARLIER_SHARD = 0.01


def _described(benchmarks: Benchmarks, lookup: Lookup, indices: list[int | None]) -> Benchmarks:
    """Give the kernels the library's names, shapes and rules, and merge any that are the same."""
    in_library = {kernel.index: kernel for kernel in lookup.kernels}

    def described(kernel: Kernel, index: int | None) -> Kernel:
        if index is None:  # Any index that it has may be another solution's here.
            return replace(kernel, index=None)
        own = in_library[index]
        return replace(kernel, name=own.name, rule=own.rule, shape=own.shape, index=index)

    kernels = tuple(map(described, benchmarks.solutions, indices))
    renamed = replace(LongTable.of(benchmarks), kernels=kernels)
    merged = pivot([renamed], benchmarks.problem, benchmarks.kind)
    return replace(benchmarks, speed=merged.speed, solutions=merged.solutions)


def _in_one_shard(benchmarks: Benchmarks, lookup: Lookup) -> Benchmarks:
    """Allow only the kernels of the best shard to be picked, since a network has one shard."""
    names, reach = {}, {}
    for shard in lookup.open_shards:
        own = np.isin(benchmarks.kernels, [kernel.name for kernel in lookup.shards[shard]])
        best = np.fmax.reduce(benchmarks.speed[:, own], axis=1, initial=0)
        if best.any():
            names[shard] = tuple(np.array(benchmarks.kernels)[own].tolist())
            reach[shard] = float(efficiency_of(best, benchmarks.best).mean())
    if not reach:
        raise InputError("none of the timed kernels is in a shard that the runtime reaches")
    enough = max(reach.values()) - _LEAD_OF_AN_EARLIER_SHARD
    shard = [name for name in reach if reach[name] >= enough][-1]
    text = f"{shard}, where the mean efficiency can reach {reach[shard]:.3f}"
    others = len(benchmarks.kernels) - len(names[shard])
    return with_note(replace(benchmarks, pickable=names[shard]), "other_shards", others, text)


def _with_stock_picks(benchmarks: Benchmarks, lookup: Lookup) -> Benchmarks:
    """Add the stock picks' speed as the baseline, where no log of them has given it already."""
    if benchmarks.kind != "timings":
        return benchmarks
    names = {kernel.index: kernel.name for kernel in lookup.kernels}
    column_of = {name: column for column, name in enumerate(benchmarks.kernels)}
    baseline = np.full(len(benchmarks.sizes), np.nan)
    for row, size in enumerate(benchmarks.sizes.tolist()):
        if (name := names.get(lookup.pick(size))) in column_of:
            baseline[row] = benchmarks.speed[row, column_of[name]]
    baseline[baseline <= 0] = np.nan
    if benchmarks.baseline is not None:
        baseline = np.where(np.isnan(benchmarks.baseline), baseline, benchmarks.baseline)
    return benchmarks if np.isnan(baseline).all() else replace(benchmarks, baseline=baseline)


def with_library(benchmarks: Benchmarks, library: StockLibrary) -> Benchmarks:
    """Add the kernels' shapes and rules and the stock baseline, and limit picks to one shard."""
    library = library.source
    problem = completed(benchmarks.problem, library)
    lookup = library.lookup(problem)
    found = find_kernels(benchmarks.solutions, lookup, trust_indices=True)
    pairs = zip(benchmarks.solutions, found.indices, strict=True)
    missing = [x.name for x, index in pairs if index is None and not x.launch]
    if set(found.indices) == {None}:
        raise InputError(
            f"{library.root} has none of the data's kernels for the {problem} "
            f"({first_few((quote(x, 100) for x in benchmarks.kernels), 1)}); is it another build?"
        )
    problem = problem.on(architecture=lookup.call.device.architecture)
    if found.renumbered:  # The indices are now this library's, whose revision is unknown.
        problem = problem.on(revision="")
    benchmarks = _described(replace(benchmarks, problem=problem), lookup, found.indices)
    benchmarks = with_note(benchmarks, "not_in_library", len(missing), first_few(missing, 1))
    benchmarks = with_note(benchmarks, "renumbered", found.renumbered)
    benchmarks = with_note(benchmarks, "by_index", found.by_index_alone)
    return _with_stock_picks(_in_one_shard(benchmarks, lookup), lookup)
