"""Split a network into rows, each of which holds only where every one of its kernels can run.

A network is trusted only within a few boxes around the measured sizes.

The runtime's network node checks neither the workspace nor the end of its list, so a row may name
only kernels that accept all of its sizes. Also, a solution has the same logit in all the networks
of its shard. So the shard's kernels are put in one order, the least demanding first. A tier is a
row with a box of sizes and the first few kernels of that order. The longer tiers are tried first.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.exporters.deploy.placement import Placement
from mlp_select.model.network import Box
from mlp_select.model.pick import implied_efficiency
from mlp_select.model.selector import Selector
from mlp_select.problems import sampling
from mlp_select.problems.predicates import can_run_table
from mlp_select.problems.sizes import INT32_MAX, as_int32
from mlp_select.problems.workspace import BENCH_WORKSPACE, Workspace
from mlp_select.rocm.matching import NO_SOLUTION, Pick

# These are judgements, not fitted values. The margin is about how far training's samples stray
# from the measured sizes, and it keeps the next power of two out. The batch gets no margin.
_MARGIN = np.array([1.5, 1.5, 1, 1.5])
_FAR_OCTAVES = 2  # A size is far if it differs from every measured one by this in some dimension.
_MOST_FAR_SHARE = 0.1  # A box with a larger share of far sizes is split.
_LEAST_SAVING = 0.2  # A split must save this share of the box's volume to be worth its rows.
_MOST_BOXES = 6
_PROBES = 256  # The share of far sizes is estimated from this many random ones.


def _volumes(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the volumes of boxes in octaves, where each dimension counts at least one."""
    return np.prod(high - low + 1, axis=-1)


def _far_share(logs: np.ndarray) -> float:
    probes = np.random.default_rng(0).uniform(logs.min(axis=0), logs.max(axis=0), (_PROBES, 4))
    gaps = [np.abs(logs - probe[None]).max(axis=1).min() for probe in probes]
    return float(np.mean(np.array(gaps) > _FAR_OCTAVES))


def _prefix_volumes(logs: np.ndarray) -> np.ndarray:
    return _volumes(np.minimum.accumulate(logs), np.maximum.accumulate(logs))


def _best_split(sizes: np.ndarray) -> tuple[float, list[np.ndarray]]:
    """Return the volume that the best cut saves and its two sides, or 0 if the box may stay."""
    logs = np.log2(sizes)
    whole = _volumes(logs.min(axis=0), logs.max(axis=0))
    best: tuple[float, list[np.ndarray]] = 0, []
    if _far_share(logs) <= _MOST_FAR_SHARE:
        return best
    for dimension in range(4):
        order = np.argsort(logs[:, dimension], kind="stable")
        ordered = logs[order]
        volumes = _prefix_volumes(ordered)[:-1] + _prefix_volumes(ordered[::-1])[-2::-1]
        savings = np.where(np.diff(ordered[:, dimension]) > 0, whole - volumes, 0)
        if savings.max() > max(best[0], _LEAST_SAVING * whole):
            best = savings.max(), np.split(sizes[order], [savings.argmax() + 1])
    return best


def _around(sizes: np.ndarray) -> Box:
    low = np.ceil(sizes.min(axis=0) / _MARGIN).astype(np.int64)
    high = np.floor(sizes.max(axis=0) * _MARGIN).clip(max=INT32_MAX).astype(np.int64)
    return Box(tuple(low.tolist()), tuple(high.tolist()))


def trusted_boxes(measured: np.ndarray) -> list[Box]:
    """Return a box around all sizes, split for as long as much of it is far from all of them."""
    groups = [as_int32(measured)]
    splits = [_best_split(groups[0])]
    while len(groups) < _MOST_BOXES:
        worst = max(range(len(groups)), key=lambda i: splits[i][0])
        if not (sides := splits[worst][1]):
            break
        groups[worst : worst + 1] = sides
        splits[worst : worst + 1] = map(_best_split, sides)
    return list(map(_around, groups))


_SAMPLES = 3000  # Tiers are compared at this many likely sizes.
_SAMPLE_OCTAVES = 1  # Those lie this near to measured sizes, which covers the trusted margin.
_MOST_ROWS = 32  # Each row is a copy of the network, of 100 to 270 kB, so they are limited.
_LEAST_GAIN = 2e-4  # One more row must add this much mean efficiency.
_STOCK_EFFICIENCY = 0.8  # This is a guess at the stock picks. A tier that seems worse is not added.
_USUAL_TEMPERATURE = 0.02  # This is training's default, for a selector that records none.


class Tier(NamedTuple):
    """One row of a network."""

    box: Box
    kernels: int  # The row has this many of the first kernels in the shard's order.
    range: int | None  # Which of the selector's ranges gives the biases. None is the plain network.

    @property
    def priority(self) -> tuple[bool, int]:
        """A key that is greater for the rows that must be tried first."""
        return self.range is not None, self.kernels


class _Sampled(NamedTuple):
    """Likely sizes, and arrays `[sizes, solutions]` about them."""

    sizes: np.ndarray
    accepts: np.ndarray  # Whether the solution's predicates pass.
    fits: np.ndarray  # Whether the workspace is enough in every build.
    logits: np.ndarray
    efficiency: np.ndarray  # As the logits imply it, against the best solution that can run.


def _limit(placement: Placement) -> int:
    """Return the workspace that rows may use. The stock rows never use more than the bench's."""
    return min(placement.network_workspace, BENCH_WORKSPACE)


def _logits(
    placement: Placement, selector: Selector, order: Sequence[int], sizes: np.ndarray
) -> np.ndarray:
    """Return the logits in the shard's order, with -inf for other selectors' solutions."""
    columns = np.array([placement.logit_of.get(index, -1) for index in order])
    return np.where(columns[None] < 0, -np.inf, selector.in_numpy.logits(sizes)[:, columns])


def multiples_of(placement: Placement, index: int) -> Sequence[tuple[int, int]]:
    """Return each dimension that the selector holds to a multiple for a solution, and that."""
    validity, logit = placement.selector.validity, placement.logit_of.get(index)
    return () if validity is None or logit is None else validity.multiples[logit]


def _accepts(placement: Placement, order: Sequence[int], sizes: np.ndarray) -> np.ndarray:
    lookup = placement.lookup
    served = np.array([[lookup.serves(index) is not False for index in order]])
    accepts = can_run_table([lookup.kernel(index).rule for index in order], sizes) & served
    for column, index in enumerate(order):
        for position, multiple in multiples_of(placement, index):
            accepts[:, column] &= sizes[:, position] % multiple == 0
    return accepts


def _sampled(placement: Placement, order: Sequence[int]) -> _Sampled:
    rng = np.random.default_rng(0)
    sizes = sampling.moved(rng.choice(placement.measured, _SAMPLES), _SAMPLE_OCTAVES, rng)
    accepts = _accepts(placement, order, sizes)
    lookup = placement.lookup

    def within_limit(need_of: Callable[[int], Workspace]) -> np.ndarray:
        needs = [need_of(index).needed(tuple(sizes.T)) for index in order]
        return np.column_stack(needs) <= _limit(placement)

    # A stock row may launch a Stream-K kernel that no row of ours may name, so it is the measure.
    rivals = accepts & within_limit(lookup.workspace_of)
    logits = _logits(placement, placement.selector, order, sizes)
    temperature = placement.selector.provenance.config.get("temperature", _USUAL_TEMPERATURE)
    efficiency = implied_efficiency(logits, rivals, temperature)
    return _Sampled(sizes, accepts, within_limit(lookup.most_workspace), logits, efficiency)


def order_solutions(placements: Sequence[Placement]) -> list[int]:
    """Order the solutions of a shard's networks, so that few stand before one that they block."""
    solutions = sorted({index for placement in placements for index in placement.logit_of})
    # blocks[a, b] counts the sizes at which a cannot run, and b is the best that can.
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
    """Return `high`, and the powers of two and their midpoints that lie within the bounds."""
    steps = (factor << power for power in range(31) for factor in (1, 3))
    return sorted({step for step in steps if low <= step < high} | {high})


def _boxes_within_workspace(region: Box, needs: Sequence[Workspace], limit: int) -> Iterator[Box]:
    """Yield the region, or corners of it, in which all of `needs` stay within `limit`."""
    if all(need.needed(region.high) <= limit for need in needs):
        yield region
        return
    if not all(need.is_bounded and need.fixed <= limit for need in needs):
        return
    split = {need for need in needs if need.per_tile}
    (m_low, n_low, batch_low, _), (m_high, n_high, batch_high, k_high) = region
    for batch in _ladder(batch_low, batch_high):
        for m in _ladder(m_low, m_high):
            columns = (limit // x.needed((m, 1, batch, 1)) * x.tile[1] for x in split)
            if (n := int(min(n_high, *columns))) >= n_low:
                yield Box(region.low, (m, n, batch, k_high))


class _TierGroup(NamedTuple):
    """Tiers that differ only in their boxes."""

    tiers: list[Tier]
    rows: np.ndarray  # The samples that their kernels accept.
    covers: np.ndarray  # Whether each tier's box holds each of those, `[tiers, rows]`.
    efficiency: np.ndarray  # The efficiency of their pick at each of those.


def _regions(placement: Placement) -> Iterator[tuple[Box, int | None]]:
    ranges = placement.selector.ranges
    for trusted in trusted_boxes(placement.measured):
        yield trusted, None
        for number, box in enumerate(() if ranges is None else ranges.boxes):
            if both := trusted.intersection(box):
                yield both, number


def _tier_groups(
    placement: Placement, order: Sequence[int], sampled: _Sampled
) -> Iterator[_TierGroup]:
    needs = [placement.lookup.most_workspace(index) for index in order]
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
                yield _TierGroup(tiers, rows, covers, efficiency)


def choose_tiers(placement: Placement, order: Sequence[int]) -> list[Tier]:
    """Choose greedily the rows that add the most efficiency, and return them in runtime order."""
    sampled = _sampled(placement, order)
    groups = list(_tier_groups(placement, order, sampled))
    reached = np.full(len(sampled.sizes), _STOCK_EFFICIENCY)
    held_by = np.zeros(len(sampled.sizes), np.int64)  # The rank of the row that answers.

    def rank(group: _TierGroup) -> int:
        ranged, kernels = group.tiers[0].priority
        return ranged * len(order) + kernels

    def gains(group: _TierGroup) -> np.ndarray:
        changes = (group.efficiency - reached[group.rows]) * (held_by[group.rows] < rank(group))
        return group.covers @ changes

    chosen: list[Tier] = []
    while groups and len(chosen) < _MOST_ROWS:
        group = max(groups, key=lambda x: gains(x).max())
        best = int(gains(group).argmax())
        if gains(group)[best] < _LEAST_GAIN * len(reached):
            break
        taken = group.covers[best] & (held_by[group.rows] < rank(group))
        reached[group.rows[taken]] = group.efficiency[taken]
        held_by[group.rows[taken]] = rank(group)
        chosen.append(group.tiers[best])
    return sorted(chosen, key=lambda tier: tier.priority, reverse=True)


def tier_picks(
    placement: Placement, order: Sequence[int], tiers: Sequence[Tier], sizes: np.ndarray
) -> list[Pick]:
    """Return the tiers' pick at each size, or -1 where it falls through to the stock rows."""
    accepted = np.logical_and.accumulate(_accepts(placement, order, sizes), axis=1)
    ranged = _logits(placement, placement.selector, order, sizes)
    plain = _logits(placement, placement.selector.replace(ranges=None), order, sizes)
    picks = np.full(len(sizes), NO_SOLUTION)
    for tier in reversed(tiers):
        holds = tier.box.holds(tuple(as_int32(sizes).T)) & accepted[:, tier.kernels - 1]
        logits = plain if tier.range is None else ranged
        picks[holds] = np.array(order)[logits[holds, : tier.kernels].argmax(axis=1)]
    return picks.tolist()
