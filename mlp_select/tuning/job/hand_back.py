"""Which sizes go back to the stock pick, and how a selector is made to keep them there."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from mlp_select.exporters.deploy.placement import Overrides, with_overrides
from mlp_select.model.network import Box
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import DIMENSIONS, INT32_MAX, Size
from mlp_select.problems.workspace import workspace_of
from mlp_select.tuning.campaign import Campaign, as_size
from mlp_select.tuning.candidates import Calls, Row
from mlp_select.tuning.job.budget import operands
from mlp_select.tuning.job.fitting import FittedType, sound_kernels
from mlp_select.tuning.paired import Compared

# A loss counts if it exceeds two standard errors. That margin stays within these bounds, so that a
# noisy GPU does not excuse a real loss.
_MARGINS = (0.01, 0.03)
_CLEAR_LOSS = 0.05  # A size that loses more than this share casts doubt on its neighbours.
_NEAR = 1.5  # Those differ from it by up to this factor in each dimension.

Key = tuple[Problem, Row]


def margin(rows: Sequence[Compared]) -> float:
    """Return the share by which noise alone may make a size look slower."""
    errors = [
        np.log(row.times[:, 0] / row.times[:, 1]).std(ddof=1) / len(row.times) ** 0.5
        for row in rows
        if len(row.times) > 1
    ]
    return float(np.clip(2 * np.median(errors or [0]), *_MARGINS))


def loses(row: Compared, margin: float) -> bool:
    """Return whether a size no longer runs, or another kernel is slower by more than `margin`."""
    if row.before.ran and not row.after.ran:
        return True
    if not row.changed:
        return False
    fails = row.after.has_fault or row.after.refusals > row.before.refusals
    return fails or row.speedup is None or row.speedup * (1 + margin) < 1


def network_loses(unseen: Sequence[Compared], margin: float) -> bool:
    """Return whether the unseen sizes lose on the whole, or one of them no longer runs.

    Handing single sizes back would not mend that, since they stand for all that were not timed.
    The mean is of the times, so that it takes several gains to make up for one size at half speed.
    """
    if any(row.before.ran and loses(row, np.inf) for row in unseen):
        return True
    slowdowns = [1 / row.speedup for row in unseen if row.changed and row.speedup]
    return bool(slowdowns and np.mean(slowdowns) > 1 + margin / len(slowdowns) ** 0.5)


def _unbounded_winners(campaign: Campaign) -> dict[Size, Kernel]:
    """Return the covered sizes' winners whose need for workspace nothing but a timing tells.

    `deploy` would pass over such a kernel. Here the check is about to prove that it runs.
    """
    table, covered = campaign.benchmarks(), set(campaign.covered)
    winners = zip(map(as_size, table.sizes), table.winners, table.best, strict=True)
    kernels = {
        size: table.solutions[i] for size, i, best in winners if best > 0 and size in covered
    }
    sound = sound_kernels(campaign)
    return {
        cast(Size, size): x
        for size, x in kernels.items()
        if x.key in sound and not workspace_of(x.shape).is_bounded
    }


def _stock_picks(campaign: Campaign) -> dict[Size, Kernel]:
    """Return the kernel that the stock library was last seen to pick at each covered size."""
    covered = set(campaign.covered)
    seen = (x for x in campaign.timings if x.stage in ("stock", "before") and x.seconds)
    return {cast(Size, x.size): x.kernel for x in seen if x.kernel and x.size in covered}


def _around(size: Row, dimension: str | None, passed: Iterable[Row]) -> Box:
    """Return the sizes near one that has lost.

    Along `dimension` they reach up to the nearest sizes of its shape that have `passed`, since
    nothing tells where the loss ends between them.
    """
    low, high = np.ceil(np.array(size) / _NEAR), np.floor(np.array(size) * _NEAR)
    if dimension is not None:
        axis = DIMENSIONS.index(dimension)
        line = [x[axis] for x in passed if np.delete(np.subtract(x, size) == 0, axis).all()]
        below = max((x for x in line if x < size[axis]), default=0)
        above = min((x for x in line if x > size[axis]), default=INT32_MAX + 1)
        low[axis], high[axis] = min(low[axis], below + 1), max(high[axis], above - 1)
    return Box(*(cast(Size, as_size(x.clip(1, INT32_MAX).astype(np.int64))) for x in (low, high)))


class HandBacks:
    """The sizes that must keep the stock pick, for each problem type that has a selector."""

    def __init__(self, types: Sequence[FittedType], untimed: Sequence[Calls]) -> None:
        self._types = {x.campaign.problem: x for x in types if x.selector is not None}
        self._overrides = {
            problem: Overrides(
                cast(set[Size], x.keep_stock),
                exact=_unbounded_winners(x.campaign),
                stock_picks=_stock_picks(x.campaign),
            )
            for problem, x in self._types.items()
        }
        self.lost: dict[Key, Compared] = {}
        for campaign, *_ in types:  # The check cannot afford these sizes, so they may not change.
            self._keep_stock(
                self._sharing(campaign.problem), campaign.calls.by_size.keys() - {*campaign.covered}
            )
        for calls in untimed:  # Nor may these, unless they are checked for another problem type.
            for problem in self._sharing(calls.problem):
                covered = self._types[problem].campaign.covered
                self._keep_stock([problem], calls.by_size.keys() - {*covered})

    def _sharing(self, problem: Problem) -> list[Problem]:
        """Return the problem types whose rows in a library may answer this one's calls."""
        return [other for other in self._types if operands(other) == operands(problem)]

    def _keep_stock(self, problems: Iterable[Problem], sizes: set[Row]) -> None:
        for problem in problems:
            own = self._overrides[problem]
            self._overrides[problem] = replace(
                own, keep_stock={*own.keep_stock, *cast(set[Size], sizes)}
            )

    def add(self, rows: Iterable[Compared], timed: Sequence[Compared]) -> None:
        """Hand sizes back. If a size's own selector is not to blame, all that may be give it up.

        The sizes around a clear loss go too, and those around any loss of an unseen size, which
        stands for them. `timed` are all the sizes that were timed beside these.
        """
        for row in rows:
            is_own = row.problem in self._types and row.key not in self.lost
            self._keep_stock([row.problem] if is_own else self._sharing(row.problem), {row.size})
            self.lost.setdefault(row.key, row)
            if row.before.ran and (row.role == "unseen" or loses(row, _CLEAR_LOSS)):
                self._take_out_around(row, timed)

    def _take_out_around(self, row: Compared, timed: Sequence[Compared]) -> None:
        unseen = (x for x in timed if x.problem == row.problem and x.role == "unseen")
        passed = [x.size for x in unseen if x.speedup and not loses(x, _CLEAR_LOSS)]
        reaches_far = row.role == "unseen" and loses(row, _CLEAR_LOSS)
        for problem in self._sharing(row.problem):
            campaign, own = self._types[problem].campaign, self._overrides[problem]
            box = _around(row.size, campaign.candidates.dimension if reaches_far else None, passed)
            self._overrides[problem] = replace(own, no_network=[*own.no_network, box])
            self._keep_stock(
                [problem], set(filter(box.holds, campaign.searched - {*campaign.covered}))
            )

    def drop_network(self, problem: Problem) -> None:
        """Let only the sizes that the check times change, for this type and those it meets."""
        for other in self._sharing(problem):
            campaign = self._types[other].campaign
            self._keep_stock([other], campaign.searched - {*campaign.covered})
            self._overrides[other] = replace(self._overrides[other], exact_only=True)

    def is_untouched(self, row: Compared) -> bool:
        """Return whether nothing that was handed back or taken out bears on a size."""
        overrides = (self._overrides[other] for other in self._sharing(row.problem))
        return row.key not in self.lost and not any(
            x.exact_only or any(box.holds(row.size) for box in x.no_network) for x in overrides
        )

    def selectors(self) -> dict[Problem, Selector]:
        return {
            problem: with_overrides(x.selector, self._overrides[problem])
            for problem, x in self._types.items()
            if x.selector is not None
        }
