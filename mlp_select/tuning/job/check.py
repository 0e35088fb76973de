"""The end of `tune`: deploy, time the workload through both libraries, and hand back what lost."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlp_select.data.timings.timing import Pair
from mlp_select.exporters.deploy.planning import Wishes
from mlp_select.inference.selector import Selector
from mlp_select.surrogate.forecast import forecast
from mlp_select.tensile.stock import StockLibrary
from mlp_select.tuning.campaign import Campaign, as_size
from mlp_select.tuning.check import Compared, compare, noise, slower, unseen_got_slower
from mlp_select.tuning.job.result import Outcome
from mlp_select.workflows.deploy import Deployment, deploy_selectors

log = logging.getLogger(__name__)

_STILL_SLOWER = "sizes that were handed back were still slower than with the stock library"


class Fitted(NamedTuple):
    """One problem type, once its timings are taken."""

    campaign: Campaign
    calls: np.ndarray  # of the campaign's first sizes, which are the workload's own
    unseen: np.ndarray
    selector: Selector | None
    outcome: Outcome

    @property
    def checked(self) -> tuple[list[Pair], list[float]]:
        sizes = [*self.campaign.sizes[: len(self.calls)], *self.unseen]
        return [Pair(as_size(x)) for x in sizes], [*self.calls.tolist(), *[0] * len(self.unseen)]


def against_best_single(fitted: Fitted) -> Outcome:
    """For kernels of the user's own, "before" is the one that does best over all sizes."""
    campaign, selector = fitted.campaign, fitted.selector
    if selector is None:
        return fitted.outcome
    table = campaign.benchmarks()
    columns = np.arange(len(table.solutions))
    expected = forecast(table, table.sizes, columns, np.random.default_rng(0)).worth
    efficiency = np.where(np.isnan(table.speed), expected, table.efficiency)
    single = table.solutions[np.average(efficiency, axis=0, weights=table.calls).argmax()]
    pairs, calls = fitted.checked
    picks = np.asarray(selector.pick([pair.size for pair in pairs]))
    before = [Pair(pair.size, single) for pair in pairs]
    after = [Pair(x.size, selector.solutions[i]) for x, i in zip(pairs, picks, strict=True)]
    rows = compare(campaign, before, after, calls)
    return replace(fitted.outcome, network=True, rows=tuple(rows))


def _timed_again(
    campaign: Campaign, rows: Sequence[Compared], again: Sequence[Compared]
) -> list[Compared]:
    """`rows`, with new timings for those of them that went back to stock."""
    pairs = [Pair(row.size) for row in again]
    new = {x.size: x for x in compare(campaign, pairs, pairs, [row.calls for row in again])}
    return [
        new[x.size]._replace(handed_back=x.handed_back or x.after) if x.size in new else x
        for x in rows
    ]


def deploy_and_check(
    types: Sequence[Fitted],
    output: Path,
    install: StockLibrary,
    workspace: int,
    say: Callable[[str], None],
) -> tuple[list[Outcome], Deployment | None]:
    """The library in `output` has passed the check, size by size, if this returns one.

    Problem types with the same operands can share a shard, and so meet each other's rows. What
    one of them hands back, they all do.
    """
    selectors = {i: x.selector for i, x in enumerate(types) if x.selector is not None}
    reasons = {i: x.outcome.reason for i, x in enumerate(types)}
    if not selectors:
        return [x.outcome for x in types], None
    wishes = {i: Wishes() for i in selectors}
    operands = [(x.campaign.problem.transposes, x.campaign.problem.types) for x in types]

    def deploy() -> Deployment:
        named = [(str(types[i].outcome.selector), x) for i, x in selectors.items()]
        deployment = deploy_selectors(
            named,
            output,
            install,
            workspace=workspace,
            check=False,
            wishes=dict(enumerate(wishes[i] for i in selectors)),
        )
        for i, entry in zip(selectors, deployment.entries, strict=True):
            reasons[i] = reasons[i] or entry.reason
        return deployment

    deployment, rows = deploy(), {}
    for i, fitted in enumerate(types):
        if any(operands[j] == operands[i] for j in selectors):
            say(f"{fitted.campaign.problem.type_label}: timing through both libraries")
            pairs, calls = fitted.checked
            rows[i] = compare(fitted.campaign, pairs, pairs, calls)
    margins = {i: noise(own) for i, own in rows.items()}

    for is_last in (False, True):
        lost = {i: slower(own, margins[i]) for i, own in rows.items()}
        if not any(lost.values()):
            break
        say(f"handing {sum(map(len, lost.values()))} sizes back to stock")
        for i in (i for i in rows if lost[i]):
            no_network = is_last or unseen_got_slower(rows[i], margins[i])
            sizes = [x.size for x in lost[i]]
            for j in (j for j in selectors if operands[j] == operands[i]):
                if is_last:
                    sizes += map(as_size, types[j].campaign.sizes)
                    reasons[j] = _STILL_SLOWER
                kept = {*wishes[j].keep_stock, *sizes}
                wishes[j] = Wishes(kept, wishes[j].exact_only or no_network)
        deployment = deploy()
        for i, own in rows.items():
            group = [x for j, x in wishes.items() if operands[j] == operands[i]]
            again = [
                row
                for row in own
                if (row.changed or row in lost[i])
                and any(row.size in x.keep_stock or (x.exact_only and not row.calls) for x in group)
            ]
            rows[i] = _timed_again(types[i].campaign, own, again)

    if any(slower(own, margins[i]) for i, own in rows.items()):
        log.warning("%s is slower than the stock library even without our rows", output)
    entries = dict(zip(selectors, deployment.entries, strict=True))
    outcomes = [
        replace(
            fitted.outcome,
            reason=reasons[i],
            network=reasons[i] is None and entries[i].network_rows > 0,
            rows=tuple(rows.get(i, ())),
        )
        for i, fitted in enumerate(types)
    ]
    return outcomes, deployment if None in reasons.values() else None
