"""Estimate what a plan gains over the stock picks, from the selector's own timings."""

from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, efficiency_of
from mlp_select.data.cells import CANNOT_RUN, SKIPPED
from mlp_select.exporters.deploy.patch import Plan
from mlp_select.exporters.deploy.placement import Placement
from mlp_select.exporters.deploy.tiers import tier_picks
from mlp_select.gemm.sizes import flops
from mlp_select.inference import numpy_pick
from mlp_select.tensile.matching import NO_SOLUTION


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
    own = numpy_pick.pick(placement.selector, benchmarks.sizes).tolist()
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
