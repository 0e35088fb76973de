"""Rows for a network, each of which holds only where every one of its kernels can run.

The runtime's network node checks neither the workspace nor the end of its list, so a row may name
only kernels that accept all of its sizes. And a solution has one logit in all the networks of its
shard. So the shard's kernels are put in one order, the least demanding first, and a row is a box
of sizes with some number of the first kernels: a tier. The runtime tries the longer tiers first.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.exporters.deploy.placement import Placement
from mlp_select.exporters.deploy.trust import likely_sizes, trusted_boxes
from mlp_select.gemm.predicates import can_run_table
from mlp_select.gemm.sizes import as_int32
from mlp_select.gemm.workspace import BENCH_WORKSPACE, Workspace
from mlp_select.inference import numpy_pick
from mlp_select.inference.selector import Selector
from mlp_select.network.ranges import Box
from mlp_select.tensile.matching import NO_SOLUTION, Pick

_SAMPLES = 3000
_MOST_ROWS = 32  # for one selector; each is a copy of the network, of about 270 kB
_LEAST_GAIN = 2e-4  # in mean efficiency, for one more row
_STOCK_EFFICIENCY = 0.8  # a guess at a stock pick; a tier that is thought worse is not added
_USUAL_TEMPERATURE = 0.02


class Tier(NamedTuple):
    box: Box
    kernels: int  # how many of the shard's order
    range: int | None  # which of the selector's ranges has the biases; None for the plain network

    @property
    def priority(self) -> tuple[bool, int]:
        return self.range is not None, self.kernels


class _Sampled(NamedTuple):
    """Likely sizes against solutions, `[sizes, solutions]`."""

    sizes: np.ndarray
    accepts: np.ndarray  # by the solution's predicates
    fits: np.ndarray  # in the workspace
    logits: np.ndarray
    efficiency: np.ndarray  # as the logits imply it, against the best solution that can run


def _limit(placement: Placement) -> int:
    """The stock rows allow a split of K no more than this, whatever the caller gives."""
    return min(placement.lookup.workspace, BENCH_WORKSPACE)


def _logits(
    placement: Placement, selector: Selector, order: Sequence[int], sizes: np.ndarray
) -> np.ndarray:
    """-inf for the solutions that only another selector of the shard has."""
    columns = np.array([placement.logit_of.get(index, -1) for index in order])
    return np.where(columns[None] < 0, -np.inf, numpy_pick.logits(selector, sizes)[:, columns])


def _accepts(placement: Placement, order: Sequence[int], sizes: np.ndarray) -> np.ndarray:
    lookup = placement.lookup
    served = np.array([[lookup.serves(index) is not False for index in order]])
    return can_run_table([lookup.kernel(index).rule for index in order], sizes) & served


def _sampled(placement: Placement, order: Sequence[int]) -> _Sampled:
    sizes = likely_sizes(placement.measured, _SAMPLES)
    accepts = _accepts(placement, order, sizes)
    needs = [placement.lookup.workspace_of(index).needed(tuple(sizes.T)) for index in order]
    fits = np.column_stack(needs) <= _limit(placement)
    logits = _logits(placement, placement.selector, order, sizes)
    best = np.where(accepts & fits, logits, -np.inf).max(axis=1, keepdims=True, initial=-1e30)
    # Training aims the logits at efficiency over the temperature.
    temperature = placement.selector.provenance.config.get("temperature", _USUAL_TEMPERATURE)
    return _Sampled(sizes, accepts, fits, logits, (1 + temperature * (logits - best)).clip(0, 1))


def order_solutions(placements: Sequence[Placement]) -> list[int]:
    """The solutions of one shard's networks, so that few stand before one that they would block."""
    solutions = sorted({index for placement in placements for index in placement.logit_of})
    # blocks[a, b]: the sizes at which b is the best that can run, and a cannot run
    blocks, refusals = np.zeros((len(solutions),) * 2), np.zeros(len(solutions))
    for placement in placements:
        sampled = _sampled(placement, solutions)
        runs = sampled.accepts & sampled.fits
        wanted = np.where(runs, sampled.logits, -np.inf).argmax(axis=1)
        np.add.at(blocks.T, wanted[runs.any(axis=1)], ~runs[runs.any(axis=1)])
        refusals += (~runs).mean(axis=0) / len(placements)
    order, rest = [], list(range(len(solutions)))
    while rest:
        among = blocks[np.ix_(rest, rest)]
        blocked, blocked_by = among.sum(axis=1), among.sum(axis=0)
        cost = np.where(blocked == 0, -np.inf, blocked - blocked_by)
        order.append(rest.pop(np.lexsort((refusals[rest], cost))[0]))
    return [solutions[i] for i in order]


def _ladder(low: int, high: int) -> list[int]:
    """The powers of two, and the values halfway between them, within the bounds; and `high`."""
    steps = (factor << power for power in range(31) for factor in (1, 3))
    return sorted({step for step in steps if low <= step < high} | {high})


def _boxes_within_workspace(region: Box, needs: Sequence[Workspace], limit: int) -> Iterator[Box]:
    """The region, or corners of it, in which all of `needs` stay within `limit`."""
    if all(need.needed(region.high) <= limit for need in needs):
        yield region
        return
    if any(need.fixed > limit for need in needs):
        return
    split = {need for need in needs if need.per_tile}
    (m_low, n_low, batch_low, _), (m_high, n_high, batch_high, k_high) = region
    for batch in _ladder(batch_low, batch_high):
        for m in _ladder(m_low, m_high):
            columns = (
                (limit - x.fixed) // (x.needed((m, 1, batch, 1)) - x.fixed) * x.tile[1]
                for x in split
            )
            if (n := int(min(n_high, *columns))) >= n_low:
                yield Box(region.low, (m, n, batch, k_high))


class _Offer(NamedTuple):
    """Tiers that differ only in their boxes."""

    tiers: list[Tier]
    rows: np.ndarray  # the samples that their kernels accept
    covers: np.ndarray  # [tiers, rows]
    efficiency: np.ndarray  # [rows], of their picks


def _regions(placement: Placement) -> Iterator[tuple[Box, int | None]]:
    ranges = placement.selector.ranges
    for trusted in trusted_boxes(placement.measured):
        yield trusted, None
        for number, box in enumerate(() if ranges is None else ranges.boxes):
            if both := trusted.intersection(box):
                yield both, number


def _offers(placement: Placement, order: Sequence[int], sampled: _Sampled) -> Iterator[_Offer]:
    needs = [placement.lookup.workspace_of(index) for index in order]
    plain = _logits(placement, placement.selector.replace(ranges=None), order, sampled.sizes)
    accepted = np.logical_and.accumulate(sampled.accepts, axis=1)
    running = np.logical_and.accumulate(sampled.accepts & sampled.fits, axis=1)
    for region, number in _regions(placement):
        inside = region.holds(tuple(sampled.sizes.T))
        # A tier ends where one more kernel would turn sizes away, or make its box smaller.
        served = np.append(running[inside].sum(axis=0), 0)
        ends = {*(np.flatnonzero(np.diff(served)) + 1).tolist()}
        whole = [need.needed(region.high) <= _limit(placement) for need in needs]
        for count in sorted(ends | {[*whole, False].index(False)} - {0}):
            boxes = list(_boxes_within_workspace(region, needs[:count], _limit(placement)))
            rows = np.flatnonzero(inside & accepted[:, count - 1])
            if boxes and len(rows) and not placement.logit_of.keys().isdisjoint(order[:count]):
                logits = plain if number is None else sampled.logits
                efficiency = sampled.efficiency[rows, logits[rows, :count].argmax(axis=1)]
                covers = np.array([box.holds(tuple(sampled.sizes[rows].T)) for box in boxes])
                tiers = [Tier(box, count, number) for box in boxes]
                yield _Offer(tiers, rows, covers, efficiency)


def choose_tiers(placement: Placement, order: Sequence[int]) -> list[Tier]:
    """Greedily, the rows that add the most efficiency at likely sizes, in the runtime's order."""
    sampled = _sampled(placement, order)
    offers = list(_offers(placement, order, sampled))
    reached = np.full(len(sampled.sizes), _STOCK_EFFICIENCY)
    held_by = np.zeros(len(sampled.sizes), np.int64)  # the rank of the row that answers

    def rank(offer: _Offer) -> int:
        ranged, kernels = offer.tiers[0].priority
        return ranged * len(order) + kernels

    def gains(offer: _Offer) -> np.ndarray:
        changes = (offer.efficiency - reached[offer.rows]) * (held_by[offer.rows] < rank(offer))
        return offer.covers @ changes

    chosen: list[Tier] = []
    while offers and len(chosen) < _MOST_ROWS:
        offer = max(offers, key=lambda x: gains(x).max())
        best = int(gains(offer).argmax())
        if gains(offer)[best] < _LEAST_GAIN * len(reached):
            break
        taken = offer.covers[best] & (held_by[offer.rows] < rank(offer))
        reached[offer.rows[taken]] = offer.efficiency[taken]
        held_by[offer.rows[taken]] = rank(offer)
        chosen.append(offer.tiers[best])
    return sorted(chosen, key=lambda tier: tier.priority, reverse=True)


def tier_picks(
    placement: Placement, order: Sequence[int], tiers: Sequence[Tier], sizes: np.ndarray
) -> list[Pick]:
    """What the rows answer for each size. -1 where it falls through to the stock rows."""
    accepted = np.logical_and.accumulate(_accepts(placement, order, sizes), axis=1)
    ranged = _logits(placement, placement.selector, order, sizes)
    plain = _logits(placement, placement.selector.replace(ranges=None), order, sizes)
    picks = np.full(len(sizes), NO_SOLUTION)
    for tier in reversed(tiers):
        holds = tier.box.holds(tuple(as_int32(sizes).T)) & accepted[:, tier.kernels - 1]
        logits = plain if tier.range is None else ranged
        picks[holds] = np.array(order)[logits[holds, : tier.kernels].argmax(axis=1)]
    return picks.tolist()
