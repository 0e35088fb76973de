"""Where a selector goes in a library: its shard, and the solutions that its kernels are."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlp_select.data.packing import Timings, unpack_timings
from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.gemm.sizes import Size
from mlp_select.inference import numpy_pick
from mlp_select.inference.selector import Selector
from mlp_select.tensile.matching import Pick
from mlp_select.tensile.stock import Lookup
from mlp_select.tensile.stock.naming import find_kernels

# The share of its picks that a network may lose to kernels that are not found. A few names are
# never certain, since solutions can share one; many are the sign of an unrelated build.
_MOST_PICKS_LOST = 0.1


@dataclass(frozen=True, eq=False)
class Placement:
    selector: Selector
    lookup: Lookup
    shard: str  # a network can pick only within one
    logit_of: dict[int, int]  # the selector's logit for each solution of that shard that it has
    timings: Timings | None
    index_of: list[int | None]  # the solution that each timed kernel is
    notes: tuple[str, ...]

    @cached_property
    def measured(self) -> np.ndarray:
        timings = self.timings
        return self.selector.provenance.sizes if timings is None else timings.benchmarks.sizes

    @cached_property
    def stock_picks(self) -> list[Pick]:
        """At each of `measured`."""
        return [self.lookup.pick(size) for size in self.measured.tolist()]

    def speed_of(self, picks: list[Pick]) -> np.ndarray:
        """The measured speed of a pick at each of `measured`, or NaN."""
        column_of = {index: column for column, index in enumerate(self.index_of)}
        speed = np.full(len(picks), np.nan)
        for row, pick in enumerate(picks):
            if self.timings is not None and pick is not None and pick in column_of:
                speed[row] = self.timings.benchmarks.speed[row, column_of[pick]]
        return speed

    def best_solutions(self, shards: tuple[str, ...]) -> dict[Size, tuple[int, float]]:
        """For each measured size the fastest solution of `shards` that may run, and its speed."""
        if self.timings is None:
            return {}
        benchmarks, best = self.timings.benchmarks, {}
        usable = [x is not None and self.lookup.shard_of(x) in shards for x in self.index_of]
        for size, speed in zip(benchmarks.sizes.tolist(), benchmarks.speed, strict=True):
            columns = np.flatnonzero((speed > 0) & usable)
            for column in columns[np.argsort(-speed[columns], kind="stable")].tolist():
                index = self.index_of[column]
                if index is not None and self.lookup.can_run(index, size):
                    best[tuple(size)] = index, float(speed[column])
                    break
        return best


def _demand(selector: Selector) -> np.ndarray:
    """The share of the measured sizes at which each logit is the highest."""
    top = numpy_pick.logits(selector, selector.provenance.sizes).argmax(axis=1)
    return np.bincount(top, minlength=len(selector.solutions)) / len(top)


def place(selector: Selector, lookup: Lookup) -> Placement:
    """Raises `InputError` if the selector is not for this library."""
    if not len(selector.provenance.sizes):
        raise InputError(
            "it records no measured sizes, so nothing says where its network can be trusted; "
            "deploy the folder that `train` wrote"
        )
    kernels, demand = selector.solutions, _demand(selector)
    found = find_kernels(kernels, lookup, trust_indices=False)
    missing = [i for i, x in enumerate(found.indices) if x is None and not kernels[i].launch]
    shards = [
        None
        if index is None or kernel.name in selector.provenance.masked
        else lookup.shard_of(index)
        for kernel, index in zip(kernels, found.indices, strict=True)
    ]
    shares = {
        x: demand[[own == x for own in shards]].sum() for x in lookup.open_shards if x in shards
    }
    if demand[missing].sum() > _MOST_PICKS_LOST:
        names = first_few((quote(kernels[i].name, 100) for i in missing), 1)
        raise InputError(
            f"{len(missing)} of its {len(kernels)} kernels are not in the library by index and "
            f"name, nor by a name that only one solution has ({names}). It is from another "
            f"build, or its log names no solutions; time this build, and train with "
            f"{option('library')}"
        )
    if not shares:
        raise InputError(
            "none of its kernels is one that the library can be made to launch; "
            f"train with {option('library')}"
        )
    shard = max(shares, key=shares.__getitem__)
    logit_of = {x: i for i, x in enumerate(found.indices) if x is not None and shards[i] == shard}

    notes = []
    if found.renumbered:
        notes.append(
            f"it is from another build: {found.renumbered} kernels have another index here, "
            "and were matched by their names"
        )
    if shares[shard] < 1 - 1e-9:
        notes.append(
            f"{1 - shares[shard]:.0%} of the network's picks are kernels that its shard cannot "
            f"launch, so it does without them; train with {option('library')} to avoid that"
        )
    timings = unpack_timings(selector.provenance.packed_timings)
    if timings is None:
        notes.append("it carries no timings, so there are no exact entries; train it again")
    timed = timings.benchmarks.solutions if timings else ()
    index_of = find_kernels(timed, lookup, trust_indices=False).indices
    return Placement(selector, lookup, shard, logit_of, timings, index_of, tuple(notes))
