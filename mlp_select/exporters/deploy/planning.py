"""From placements to plans. Selectors that meet in a shard must be planned together."""

from collections.abc import Mapping
from functools import cache

from mlp_select.errors import option
from mlp_select.exporters.deploy.overrides import Overrides, overrides_of
from mlp_select.exporters.deploy.patch import Plan, guards_against
from mlp_select.exporters.deploy.placement import Placement
from mlp_select.exporters.deploy.tiers import choose_tiers, order_solutions
from mlp_select.gemm.sizes import Size
from mlp_select.limits import MIB
from mlp_select.tensile.matching import NO_SOLUTION
from mlp_select.tensile.stock.naming import find_kernels

Wishes = Overrides


def _meet(first: Placement, second: Placement) -> bool:
    return not set(first.lookup.open_shards).isdisjoint(second.lookup.open_shards)


def rival_of(placement: Placement, other: Placement) -> bool:
    """Whether the two would answer the very same calls."""
    apart = guards_against(placement, [other]) or guards_against(other, [placement])
    return _meet(placement, other) and not apart


def _notes(placement: Placement, exact: Mapping[Size, tuple[int, float]]) -> tuple[str, ...]:
    lookup, notes = placement.lookup, []
    limit = f"{option('workspace')}, {lookup.workspace / MIB:g} MiB"
    if unsure := sum(lookup.workspace_of(x).fixed > lookup.workspace for x in placement.logit_of):
        notes.append(f"{unsure} of its kernels may need more than {limit}, so they are left out")
    if placement.timings is not None:
        benchmarks = placement.timings.benchmarks
        speeds = (exact.get(tuple(size), (0, 0))[1] for size in benchmarks.sizes.tolist())
        if slower := sum(
            x < best for x, best in zip(speeds, benchmarks.best.tolist(), strict=True)
        ):
            notes.append(
                f"at {slower} measured sizes the best kernel needs more than {limit}, or is not "
                "one that the library can be made to launch; the next best is used"
            )
    return tuple(notes)


def _plan(placement: Placement, order: list[int], others: list[Placement], wishes: Wishes) -> Plan:
    lookup = placement.lookup
    tiers = [] if wishes.exact_only else choose_tiers(placement, order)
    shards = lookup.open_shards
    if tiers:  # the network would answer before the entries of any later shard
        shards = shards[: shards.index(placement.shard) + 1]
    exact = placement.best_solutions(shards)
    notes, left_out = _notes(placement, exact), []
    keep_stock = set(wishes.keep_stock)
    chosen = find_kernels(list(wishes.exact.values()), lookup, trust_indices=False).indices
    for size, index in zip(wishes.exact, chosen, strict=True):
        if index is not None and lookup.shard_of(index) in shards and lookup.can_run(index, size):
            exact[size] = index, 0.0
        else:
            keep_stock.add(size)
    for size in sorted(keep_stock):
        exact.pop(size, None)
        pick = lookup.pick(size)
        holder = None if pick in (None, NO_SOLUTION) else lookup.shard_of(pick or 0)
        if pick is not None and holder == placement.shard:
            exact[size] = pick, 0.0
        elif holder not in shards:
            left_out.append(size)
    return Plan(placement, order, tiers, exact, left_out, guards_against(placement, others), notes)


def plan_all(placements: Mapping[int, Placement], wishes: Mapping[int, Wishes]) -> dict[int, Plan]:
    @cache
    def order(shard: str) -> list[int]:
        return order_solutions([x for x in placements.values() if x.shard == shard])

    plans = {}
    for i, placement in placements.items():
        others = [x for x in placements.values() if x is not placement and _meet(placement, x)]
        plans[i] = _plan(
            placement,
            order(placement.shard),
            others,
            wishes.get(i) or overrides_of(placement.selector),
        )
    return plans
