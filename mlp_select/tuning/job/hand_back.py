"""Which sizes go back to the stock pick, and how a selector is made to keep them there."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from mlp_select.exporters.deploy.overrides import Overrides, with_overrides
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import Size
from mlp_select.gemm.workspace import workspace_of
from mlp_select.inference.selector import Selector
from mlp_select.tuning.campaign import as_size
from mlp_select.tuning.candidates import Calls, Row
from mlp_select.tuning.job.budget import operands
from mlp_select.tuning.job.fitting import FittedType
from mlp_select.tuning.job.tasks import TypeTask
from mlp_select.tuning.paired import Compared

# A loss counts if it exceeds two standard errors. That margin stays within these bounds, so that a
# noisy GPU does not excuse a real loss.
_MARGINS = (0.01, 0.03)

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


def _unbounded_winners(task: TypeTask) -> dict[Size, Kernel]:
    """Return the covered sizes' winners whose need for workspace nothing but a timing tells.

    `deploy` would pass over such a kernel. Here the check is about to prove that it runs.
    """
    table, covered = task.campaign.benchmarks(), set(task.covered)
    winners = zip(map(as_size, table.sizes), table.winners, table.best, strict=True)
    kernels = {
        size: table.solutions[i] for size, i, best in winners if best > 0 and size in covered
    }
    return {
        cast(Size, size): x for size, x in kernels.items() if not workspace_of(x.shape).is_bounded
    }


class HandBacks:
    """The sizes that must keep the stock pick, for each problem type that has a selector."""

    def __init__(self, types: Sequence[FittedType], untimed: Sequence[Calls]) -> None:
        self._types = {x.task.problem: x for x in types if x.selector is not None}
        self._overrides = {
            x: Overrides(exact=_unbounded_winners(y.task)) for x, y in self._types.items()
        }
        self.lost: dict[Key, Compared] = {}
        for task, *_ in types:  # The check cannot afford these sizes, so they may not change.
            self._keep_stock(
                self._sharing(task.problem), task.calls.by_size.keys() - {*task.covered}
            )
        for calls in untimed:  # Nor may these, unless they are checked for another problem type.
            for problem in self._sharing(calls.problem):
                covered = self._types[problem].task.covered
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

    def add(self, rows: Iterable[Compared]) -> None:
        """Hand sizes back. If a size's own selector is not to blame, all that may be give it up."""
        for row in rows:
            is_own = row.problem in self._types and row.key not in self.lost
            self._keep_stock([row.problem] if is_own else self._sharing(row.problem), {row.size})
            self.lost.setdefault(row.key, row)

    def drop_network(self, problem: Problem) -> None:
        """Let only the sizes that the check times change, for this type and those it meets."""
        for other in self._sharing(problem):
            task = self._types[other].task
            self._keep_stock([other], task.searched - {*task.covered})
            self._overrides[other] = replace(self._overrides[other], exact_only=True)

    def has_network(self, problem: Problem) -> bool:
        return not any(self._overrides[other].exact_only for other in self._sharing(problem))

    def selectors(self) -> dict[Problem, Selector]:
        return {
            problem: with_overrides(x.selector, self._overrides[problem])
            for problem, x in self._types.items()
            if x.selector is not None
        }
