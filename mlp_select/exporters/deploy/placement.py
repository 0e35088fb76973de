"""Find where a selector goes in a library: its shard, and the solutions that its kernels are.

`tune` times a deployed library against the stock one, and then fixes some picks. The decisions are
stored with the selector, so every later `deploy` of that selector makes the same ones.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from mlp_select.data.benchmarks import fastest_runnable
from mlp_select.data.packing import Timings, unpack_timings
from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.model.network import Box
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.sizes import Size
from mlp_select.problems.workspace import WORKSPACE_ENTRY
from mlp_select.rocm.matching import Pick
from mlp_select.rocm.stock.lookup import Lookup, find_kernels


@dataclass(frozen=True)
class Overrides:
    """Picks that take the place of those that `deploy` would work out from the timings.

    Attributes:
        keep_stock: Sizes that must get the stock pick. This outranks `exact`.
        exact_only: Whether to deploy exact entries alone, without the network.
        exact: The kernel for each of these sizes. A size whose kernel cannot be deployed gets the
            stock pick, never an unchecked one.
        no_network: Boxes of sizes at which the network must not answer.
        stock_picks: The kernel that the stock library was seen to pick at each of these sizes.
    """

    keep_stock: Collection[Size] = ()
    exact_only: bool = False
    exact: Mapping[Size, Kernel] = field(default_factory=dict)
    no_network: Collection[Box] = ()
    stock_picks: Mapping[Size, Kernel] = field(default_factory=dict)


def _size(values: Iterable[int]) -> Size:
    m, n, batch, k = map(int, values)
    return m, n, batch, k


def _encode_picks(picks: Mapping[Size, Kernel]) -> list[dict[str, Any]]:
    sizes_of: dict[tuple[str, int | None], list[list[int]]] = {}
    for size, kernel in sorted(picks.items()):
        sizes_of.setdefault((kernel.plain_name, kernel.index), []).append([*_size(size)])
    return [{"name": name, "index": index, "sizes": x} for (name, index), x in sizes_of.items()]


def _decode_picks(entries: Iterable[Mapping[str, Any]]) -> dict[Size, Kernel]:
    return {
        _size(size): Kernel(entry["name"], index=entry["index"])
        for entry in entries
        for size in entry["sizes"]
    }


def with_overrides(selector: Selector, overrides: Overrides) -> Selector:
    """Return the selector with these overrides in place of any that it had."""
    stored = {
        "keep_stock": sorted([*_size(size)] for size in overrides.keep_stock),
        "exact_only": bool(overrides.exact_only),
        "exact": _encode_picks(overrides.exact),
        "no_network": sorted([[*_size(low)], [*_size(high)]] for low, high in overrides.no_network),
        "stock_picks": _encode_picks(overrides.stock_picks),
    }
    return selector.replace(provenance=replace(selector.provenance, overrides=stored))


def callers_workspace(selectors: Iterable[Selector]) -> list[int]:
    """Return the workspace that the callers give, for each of the selectors that records it."""
    entries = (selector.metadata.get(WORKSPACE_ENTRY) for selector in selectors)
    return [entry.value for entry in entries if entry and entry.type == "s64" and entry.value >= 0]


def overrides_of(selector: Selector) -> Overrides:
    """Return the overrides that are stored with a selector."""
    if not (stored := selector.provenance.overrides):
        return Overrides()
    try:
        return Overrides(
            {*map(_size, stored["keep_stock"])},
            bool(stored["exact_only"]),
            _decode_picks(stored["exact"]),
            [Box(_size(low), _size(high)) for low, high in stored.get("no_network", ())],
            _decode_picks(stored.get("stock_picks", ())),
        )
    except (LookupError, TypeError, ValueError):
        raise InputError("the overrides in the selector's card are damaged") from None


# A network may lose this share of its picks to kernels that are not found. A few are expected,
# since solutions can share a name. Many are the sign of an unrelated build.
_MOST_PICKS_LOST = 0.1


@dataclass(frozen=True, eq=False)
class Placement:
    """A selector, with its kernels found in a library."""

    selector: Selector
    lookup: Lookup
    shard: str  # The network's shard. It cannot pick a solution of another.
    logit_of: dict[int, int]  # The selector's logit for each solution of that shard that it has.
    timings: Timings | None
    index_of: list[int | None]  # The solution that each timed kernel is.
    overrides: Overrides
    chosen: dict[Size, int | None]  # The solution that each kernel of `overrides.exact` is.
    network_workspace: int  # The network's rows hold only where their kernels need no more.
    notes: tuple[str, ...]

    @cached_property
    def measured(self) -> np.ndarray:
        """The sizes that were timed, `[rows, 4]`."""
        timings = self.timings
        return self.selector.provenance.sizes if timings is None else timings.benchmarks.sizes

    @cached_property
    def stock_picks(self) -> list[Pick]:
        """The stock pick at each measured size."""
        return [self.lookup.pick(size) for size in self.measured.tolist()]

    @cached_property
    def knows_stock_picks(self) -> bool:
        """Whether `lookup` gives the stock picks that were seen, wherever it gives one at all."""
        seen = self.overrides.stock_picks
        return all(self.lookup.pick(size) in (None, x.index) for size, x in seen.items())

    @cached_property
    def answered_earlier(self) -> np.ndarray:
        """Whether an earlier shard answers before the network, at each measured size."""
        earlier = self.lookup.shards_before(self.shard)
        shards = (None if x is None else self.lookup.shard_of(x) for x in self.stock_picks)
        return np.array([shard in earlier for shard in shards], bool)

    @cached_property
    def _row_of(self) -> dict[Size, int]:
        return {tuple(size): row for row, size in enumerate(self.measured.tolist())}

    @cached_property
    def _column_of(self) -> dict[Pick, int]:
        return {index: column for column, index in enumerate(self.index_of) if index is not None}

    def speed_of(self, picks: list[Pick]) -> np.ndarray:
        """Return the speed of one pick at each measured size, or NaN where it was not timed."""
        speed = np.full(len(picks), np.nan)
        for row, pick in enumerate(picks):
            if self.timings is not None and pick in self._column_of:
                speed[row] = self.timings.benchmarks.speed[row, self._column_of[pick]]
        return speed

    def speed_at(self, size: Size, index: int) -> float:
        """Return the speed of a solution at a size, or 0 if it was not timed there."""
        if self.timings is None or size not in self._row_of or index not in self._column_of:
            return 0.0
        speed = self.timings.benchmarks.speed[self._row_of[size], self._column_of[index]]
        return float(np.fmax(speed, 0))

    def best_solutions(self, shards: tuple[str, ...]) -> dict[Size, tuple[int, float]]:
        """Return for each timed size the fastest solution of `shards` that runs, and its speed."""
        if self.timings is None:
            return {}
        usable = {
            column: index
            for column, index in enumerate(self.index_of)
            if index is not None and self.lookup.shard_of(index) in shards
        }

        def may_run(size: Size, column: int) -> bool:
            return column in usable and self.lookup.can_run_timed(usable[column], size)

        best = {}
        for size, row in self._row_of.items():
            speed = self.timings.benchmarks.speed[row]
            if (column := fastest_runnable(speed, partial(may_run, size))) is not None:
                best[size] = usable[column], float(speed[column])
        return best


def _demand(selector: Selector) -> np.ndarray:
    """Return the share of the measured sizes at which each logit is the highest."""
    top = selector.in_numpy.logits(selector.provenance.sizes).argmax(axis=1)
    return np.bincount(top, minlength=len(selector.solutions)) / len(top)


def place(selector: Selector, lookup: Lookup, network_workspace: int) -> Placement:
    """Find a selector's kernels in a library, and choose the shard for its network.

    Raises:
        InputError: The selector is not for this library.
    """
    if not len(selector.provenance.sizes):
        raise InputError(
            "it records no measured sizes, so nothing says where its network can be trusted; "
            "deploy the folder that `train` wrote"
        )
    kernels, demand = selector.solutions, _demand(selector)
    timings, overrides = unpack_timings(selector.provenance.packed_timings), overrides_of(selector)
    timed = timings.benchmarks.solutions if timings else ()
    # All are looked up together, since any one of them can show that they are from another build.
    found = find_kernels([*kernels, *timed, *overrides.exact.values()], lookup, trust_indices=False)
    indices, rest = found.indices[: len(kernels)], found.indices[len(kernels) :]
    missing = [i for i, x in enumerate(indices) if x is None and not kernels[i].launch]
    shards = [
        None
        if index is None or kernel.name in selector.provenance.masked
        else lookup.shard_of(index)
        for kernel, index in zip(kernels, indices, strict=True)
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
    if not shares and (settings := lookup.call.switches.settings) and any(shards):
        raise InputError(
            f"with {first_few(settings)} the library never reaches its kernels; unset that here "
            "and in the program, or time the kernels with it"
        )
    if not shares:
        raise InputError(
            "none of its kernels is one that the library can be made to launch; "
            f"train with {option('library')}"
        )
    shard = max(shares, key=shares.__getitem__)
    logit_of = {x: i for i, x in enumerate(indices) if x is not None and shards[i] == shard}

    notes = []
    if found.renumbered:
        notes.append("it is from another build, so its kernels were matched by their names")
    if shares[shard] < 1 - 1e-9:
        notes.append(
            f"{1 - shares[shard]:.0%} of the network's picks are kernels that its shard cannot "
            f"launch, so it does without them; train with {option('library')} to avoid that"
        )
    if timings is None:
        notes.append("it carries no timings, so there are no exact entries; train it again")
    return Placement(
        selector,
        lookup,
        shard,
        logit_of,
        timings,
        index_of=rest[: len(timed)],
        overrides=overrides,
        chosen=dict(zip(overrides.exact, rest[len(timed) :], strict=True)),
        network_workspace=network_workspace,
        notes=tuple(notes),
    )
