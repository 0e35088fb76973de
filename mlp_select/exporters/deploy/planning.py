"""Turn placements into plans, and estimate what a plan gains over the stock picks.

Selectors that meet in a shard are planned together. The estimate rests on their own timings.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import CANNOT_RUN, SKIPPED, Benchmarks, efficiency_of
from mlp_select.errors import first_few, option
from mlp_select.exporters.deploy.patch import ExactEntries, Plan, guards_against
from mlp_select.exporters.deploy.placement import Placement
from mlp_select.exporters.deploy.tiers import choose_tiers, order_solutions, tier_picks
from mlp_select.limits import MIB
from mlp_select.model.network import Box
from mlp_select.problems.sizes import Size, flops
from mlp_select.rocm.matching import NO_SOLUTION
from mlp_select.rocm.stock.lookup import is_ranges, leaves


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


class Gain(NamedTuple):
    """The expected change against stock. Only sizes at which the stock pick was timed count.

    None means unknown. With data that has only winners, efficiency is agreement with the winner.
    """

    measured_sizes: int = 0
    measured_speedup: float | None = None  # Their total time with stock, over that with our picks.
    held_out_sizes: int = 0
    held_out_efficiency: float | None = None
    stock_efficiency: float | None = None  # This is at the same held-out sizes.

    @property
    def is_no_better(self) -> bool:
        """Whether the network is known not to beat stock at the held-out sizes."""
        ours, stock = self.held_out_efficiency, self.stock_efficiency
        return ours is not None and stock is not None and ours <= stock


def _stock_speed(placement: Placement, benchmarks: Benchmarks) -> np.ndarray:
    """Return the stock pick's speed at each size, from the timings or a log of stock picks."""
    speed = placement.speed_of(placement.stock_picks)
    speed[[pick == NO_SOLUTION for pick in placement.stock_picks]] = CANNOT_RUN
    if benchmarks.kind == "winners":  # Any pick but the winner is known to have lost.
        known = np.array([pick is not None for pick in placement.stock_picks])
        return np.where(known & np.isnan(speed), SKIPPED, speed)
    if benchmarks.baseline is not None:
        speed = np.where(np.isnan(speed) | (speed == SKIPPED), benchmarks.baseline, speed)
    return np.where(speed == SKIPPED, np.nan, speed)


def _held_out(
    plan: Plan, benchmarks: Benchmarks, scored: np.ndarray, stock: np.ndarray
) -> np.ndarray:
    """Return the held-out efficiency, lowered where the rows cannot give the network's pick."""
    placement = plan.placement
    picks = tier_picks(placement, plan.order, plan.tiers, benchmarks.sizes)
    own = placement.selector.in_numpy.pick(benchmarks.sizes).tolist()
    table = placement.selector.table
    index_of = {table[logit]: index for index, logit in placement.logit_of.items()}
    differs = np.array([index_of.get(x) != pick for x, pick in zip(own, picks, strict=True)])
    speed = placement.speed_of(picks)
    instead = np.minimum(efficiency_of(speed, benchmarks.best), scored)
    efficiency = np.where(differs & ~np.isnan(speed), instead, scored)
    is_stock = (np.array(picks) == NO_SOLUTION) | placement.answered_earlier
    return np.where(is_stock, stock, efficiency)


def _from_scores(placement: Placement) -> Gain:
    """Return the gain that a selector without timings has from being scored beside stock."""
    match placement.selector.provenance.scores.get("held_out"):
        case {
            "sizes": int(sizes),
            "scores": {
                "selector": {"mean": float(ours)},
                "library_default": {"mean": float(stock)},
            },
        }:
            return Gain(held_out_sizes=sizes, held_out_efficiency=ours, stock_efficiency=stock)
    return Gain()


def expected_gain(plan: Plan) -> Gain:
    """Return what the plan is expected to gain, at measured and at held-out sizes."""
    if plan.placement.timings is None:
        return _from_scores(plan.placement)
    benchmarks, scored = plan.placement.timings
    stock, gain = _stock_speed(plan.placement, benchmarks), Gain()

    is_starved = plan.placement.lookup.is_starved
    as_timed = {x: speed for x, (index, speed) in plan.exact.items() if not is_starved(index, x)}
    ours = np.array([as_timed.get(tuple(size), np.nan) for size in benchmarks.sizes.tolist()])
    timed = (stock > 0) & (benchmarks.kind == "timings")
    if timed.any():
        work = flops(benchmarks.sizes) * (1 if benchmarks.calls is None else benchmarks.calls)
        work = work[timed] if work[timed].any() else flops(benchmarks.sizes[timed])
        before, after = stock[timed], np.where(ours > 0, ours, stock)[timed]
        gain = Gain(int(timed.sum()), float((work / before).sum() / (work / after).sum()))

    compared = ~np.isnan(scored) & ~np.isnan(stock)
    if not compared.any() or not plan.tiers:
        return gain
    stock = efficiency_of(stock, benchmarks.best)
    return gain._replace(
        held_out_sizes=int(compared.sum()),
        held_out_efficiency=float(_held_out(plan, benchmarks, scored, stock)[compared].mean()),
        stock_efficiency=float(stock[compared].mean()),
    )
