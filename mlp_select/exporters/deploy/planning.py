"""Turn placements into plans. Selectors that meet in a shard are planned together."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from mlp_select.errors import first_few, option
from mlp_select.exporters.deploy.patch import ExactEntries, Plan, guards_against
from mlp_select.exporters.deploy.placement import Placement
from mlp_select.exporters.deploy.tiers import choose_tiers, order_solutions
from mlp_select.gemm.sizes import Size
from mlp_select.limits import MIB
from mlp_select.network.ranges import Box
from mlp_select.tensile.stock.lookup import is_ranges, leaves


def _meet(first: Placement, second: Placement) -> bool:
    return not set(first.lookup.open_shards).isdisjoint(second.lookup.open_shards)


def rival_of(placement: Placement, other: Placement) -> bool:
    """Return whether two selectors would answer the very same calls."""
    apart = guards_against(placement, [other]) or guards_against(other, [placement])
    return _meet(placement, other) and not apart


def _why_not_the_best(placement: Placement, column: int, size: Size) -> str:
    """Return why the best measured kernel at a size got no exact entry."""
    lookup, index = placement.lookup, placement.index_of[column]
    if index is None:
        return "is not one that the library can be made to launch"
    if lookup.fits(index, size) is None:
        return "needs a workspace of unknown size"
    if not lookup.fits(index, size):
        return f"needs more than {option('workspace')}, {lookup.workspace / MIB:g} MiB"
    if lookup.can_run(index, size) is False:
        return "is one that the library refuses for that size"
    return "is in a shard that the size does not reach"


def _notes(placement: Placement, exact: ExactEntries) -> Iterator[str]:
    lookup, kernels = placement.lookup, placement.logit_of
    if unbounded := sum(not lookup.workspace_of(index).is_bounded for index in kernels):
        yield f"{unbounded} of its kernels may need more workspace than any given, and are left out"
    if unknown := sorted({name for index in kernels for name in lookup.unknown_predicates(index)}):
        yield (
            f"this release does not know the predicates {first_few(unknown)}. A kernel is taken to "
            "pass them where it was timed, and the library itself checks them at every call"
        )
    starved = sum(lookup.is_starved(index, size) for size, (index, _) in exact.items())
    if starved and not placement.selector.provenance.overrides:  # `tune` times them as they are.
        yield (
            f"at {starved} measured sizes the kernel is Stream-K, and could use more than "
            f"{option('workspace')}. Builds around ROCm 7.0 then pass over it, and in later ones "
            "it may be slower than it was timed, so no gain is counted there"
        )
    limit = placement.network_workspace
    if too_large := sum(lookup.most_workspace(index).fixed > limit for index in kernels):
        yield (
            f"{too_large} of its kernels are Stream-K and may need more than {limit / MIB:g} MiB "
            f"of workspace, so the network does without them. If every caller gives more, say so "
            f"with {option('workspace')}"
        )
    if placement.timings is None:
        return
    benchmarks, causes = placement.timings.benchmarks, Counter[str]()
    for size, speed in zip(map(tuple, benchmarks.sizes.tolist()), benchmarks.speed, strict=True):
        best = int(np.nan_to_num(speed).argmax())
        if speed[best] > exact.get(size, (0, 0))[1]:
            causes[_why_not_the_best(placement, best, size)] += 1
    for cause, count in causes.items():
        yield f"at {count} measured sizes the best kernel {cause}; the next best is used"


def _hiding_notes(plan: Plan) -> Iterator[str]:
    """Yield what may keep calls from reaching the plan's rows."""
    lookup, shard = plan.placement.lookup, plan.placement.shard
    used = {lookup.shard_of(index) for index, _ in plan.exact.values()} | {shard}
    settings = {x for name in used if name for x in lookup.switches_that_hide(name)}
    if settings:
        yield (
            f"with {' or '.join(sorted(settings))} the library answers from other tables first, so "
            "a program that runs with that gains nothing. 0 is the same as not set"
        )
    earlier = (lookup.shard(name).library for name in lookup.shards_before(shard))
    if plan.tiers and any(is_ranges(x) for tree in earlier for x in leaves(tree, lookup.call)):
        yield (
            "a stock table of ranges comes before the network, so within those ranges only the "
            "measured sizes change"
        )


def _stock_entry(placement: Placement, size: Size) -> int | None:
    """Return the stock pick, if it is certain and an entry in the network's shard can name it."""
    lookup = placement.lookup
    pick = lookup.pick(size) if placement.knows_stock_picks else None
    if pick is None or pick not in lookup.shard(placement.shard).solutions:
        return None
    return pick if pick == lookup.strict.pick(size) else None


def _handed_back(plan: Plan, sizes: Collection[Size], *, by_entry: bool) -> Plan:
    """Return the plan with none of our picks at these sizes.

    With `by_entry`, a size whose stock pick is known and in the network's shard gets an exact entry
    for it. That is far smaller than turning the size away in each of the network's rows.
    """
    exact, left_out = dict(plan.exact), set(plan.left_out)
    for size in sizes:
        pick = _stock_entry(plan.placement, size) if by_entry else None
        if pick is not None:
            exact[size] = pick, 0.0
        else:
            exact.pop(size, None)
            left_out.add(Box(size, size))
    return replace(plan, exact=exact, left_out=sorted(left_out))


def _plan(placement: Placement, order: list[int], others: list[Placement]) -> Plan:
    lookup, overrides = placement.lookup, placement.overrides
    tiers = [] if overrides.exact_only else choose_tiers(placement, order)
    shards = lookup.open_shards
    if tiers:  # The network would answer before the entries of any later shard.
        shards = shards[: shards.index(placement.shard) + 1]
    exact = placement.best_solutions(shards)
    notes, keep_stock = list(_notes(placement, exact)), set(overrides.keep_stock)
    for size, index in placement.chosen.items():
        is_reached = index is not None and lookup.shard_of(index) in shards
        if index is None or not is_reached or lookup.can_run(index, size) is False:
            keep_stock.add(size)
        else:
            exact[size] = index, placement.speed_at(size, index)
    if lost := len(keep_stock) - len(set(overrides.keep_stock)):
        notes.append(f"at {lost} sizes the kernel that tune chose cannot be used, so stock picks")
    guards = guards_against(placement, others)
    plan = Plan(placement, order, tiers, exact, overrides.no_network, guards, ())
    plan = _handed_back(plan, keep_stock, by_entry=True)
    return replace(plan, notes=(*_hiding_notes(plan), *notes))


def plan_all(placements: Mapping[int, Placement]) -> dict[int, Plan]:
    """Return a plan for each placement, under the same key."""

    @cache
    def order(shard: str) -> list[int]:
        return order_solutions([x for x in placements.values() if x.shard == shard])

    def others(placement: Placement) -> list[Placement]:
        return [x for x in placements.values() if x is not placement and _meet(placement, x)]

    def with_others_hand_backs(plan: Plan) -> Plan:
        """Keep the sizes that other selectors turn away from falling through to this one."""
        own = plan.placement
        passed_on = (
            x.left_out
            for x in plans.values()
            if x.placement in others(own) and not guards_against(own, [x.placement])
        )
        boxes = {box for x in passed_on for box in x}
        plan = replace(plan, left_out=[*plan.left_out, *boxes])
        return _handed_back(plan, [low for low, high in boxes if low == high], by_entry=False)

    plans = {i: _plan(x, order(x.shard), others(x)) for i, x in placements.items()}
    return {i: with_others_hand_backs(plan) for i, plan in plans.items()}
