"""The end of `tune`: deploy on trial, hand back the sizes that lose, and measure what is left.

A size that is handed back keeps the stock pick. Dropping the losers of a measurement makes the rest
of it look better than it is. So the timings that decide what is handed back are never the ones that
are reported.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from mlp_select.data.timings import SELECTORS
from mlp_select.errors import InputError, first_few
from mlp_select.exporters.deploy.job import Deployment
from mlp_select.exporters.deploy.placement import Overrides, with_overrides
from mlp_select.model.network import Box
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import DIMENSIONS, INT32_MAX, Size, label
from mlp_select.problems.workspace import workspace_of
from mlp_select.tuning.backends.backend import Backend, Deployed
from mlp_select.tuning.campaign import Campaign, as_size
from mlp_select.tuning.candidates import Calls, Row
from mlp_select.tuning.job.budget import REPORTED_ROUNDS, SCREENING_ROUNDS, Pace, operands
from mlp_select.tuning.job.campaigns import Say
from mlp_select.tuning.job.fitting import FittedType, restricted, sound_kernels
from mlp_select.tuning.job.folder import TRIAL
from mlp_select.tuning.job.measuring import Stopwatch, rows_of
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


_ATTEMPTS = 3  # A library is measured this often before the run gives up on it.


class _Unsound(Exception):
    """A kernel that the selectors on trial may pick has failed."""


class Checked(NamedTuple):
    """Selectors that have passed the check, and what was measured."""

    selectors: Mapping[Problem, Selector]  # Their hand-backs are stored in them.
    deployment: Deployment | None
    rows: Sequence[Compared]
    handed_back: Mapping[Key, Compared] = {}  # These are the timings that each size lost with.


def named(selectors: Mapping[Problem, Selector], folder: Path) -> list[tuple[str, Selector]]:
    """Return each selector with the path that it is saved to in the tuned `folder`."""
    return [(str(folder / SELECTORS / problem.key), x) for problem, x in selectors.items()]


def _screen(rows: Sequence[Compared], watch: Stopwatch, hand_backs: HandBacks) -> list[Compared]:
    """Hand back the sizes that show no gain, and return the timings of the unseen sizes.

    One round tells which sizes have another kernel, and only those need the further rounds.
    """
    rows = watch.rounds(rows, 1)
    due = [row for row in rows if row.changed or row.role == "unseen" or not row.speedup]
    rows = watch.rounds(due, SCREENING_ROUNDS - 1)
    unseen, noise = [row for row in rows if row.role == "unseen"], margin(rows)
    for problem in dict.fromkeys(row.problem for row in unseen):
        if network_loses([row for row in unseen if row.problem == problem], noise):
            hand_backs.drop_network(problem)
    losers = [row for row in unseen if loses(row, noise)]
    losers += [row for row in rows if row.role != "unseen" and (loses(row, 0) or not row.speedup)]
    hand_backs.add(losers, rows)
    return unseen


def _losers(rows: Sequence[Compared], watch: Stopwatch, hand_backs: HandBacks) -> list[Compared]:
    """Return the rows that lose, and lose again when they are timed once more.

    Among hundreds of sizes, some look slower by chance. Those stay in the report as they are.
    With no time to tell, all that look slower count as losers.
    """
    noise = margin(rows)

    def is_suspect(row: Compared) -> bool:
        is_unchecked = not row.speedup and row.role != "unseen" and row.key not in hand_backs.lost
        return loses(row, noise) or is_unchecked

    suspects = [row for row in rows if is_suspect(row)]
    if watch.affords(suspects, REPORTED_ROUNDS):
        suspects = watch.rounds([row.afresh() for row in suspects], REPORTED_ROUNDS)
    return list({x.key: x for x in (*watch.unproven(rows), *filter(is_suspect, suspects))}.values())


def _still_valid(
    rows: Sequence[Compared], losers: Sequence[Compared], watch: Stopwatch
) -> list[Compared] | None:
    """Time one round after the losers were handed back, and return the rows that kept their kernel.

    The others must have the stock pick now, and so count as no faster. If not, return None.
    """
    lost, now = {row.key for row in losers}, watch.rounds([row.afresh() for row in rows], 1)
    kept = {
        old.key: old
        for old, new in zip(rows, now, strict=True)
        if old.key not in lost and old.after.key == new.after.key
    }
    return None if any(x.changed and x.key not in kept for x in now) else list(kept.values())


def _against_stock(
    rows: Sequence[Compared],
    hand_backs: HandBacks,
    deploy: Callable[[], Deployed],
    watch: Stopwatch,
    say: Say,
) -> Checked:
    """Screen the rows through the library on trial, hand back the losers, and measure the rest."""
    screened = _screen(rows, watch, hand_backs)
    for attempt in range(_ATTEMPTS):
        if hand_backs.lost:
            say(f"handing {len(hand_backs.lost):,} sizes back to stock")
        deployed = deploy()
        say("timing both libraries for the report")
        as_screened = {row.key: row for row in screened if hand_backs.is_untouched(row)}
        measured = watch.measure([row for row in rows if row.key not in as_screened])
        passed: list[Compared] | None = [*measured, *as_screened.values()]
        if losers := _losers(measured, watch, hand_backs):
            hand_backs.add(losers, [*screened, *measured])
            passed = None
            if not watch.affords(measured, REPORTED_ROUNDS):
                deployed = deploy()
                passed = _still_valid([*measured, *as_screened.values()], losers, watch)
        if passed is not None:
            return Checked(hand_backs.selectors(), deployed.deployment, passed, hand_backs.lost)
        if attempt:  # The GPU is too unsteady for close calls, so only clear gains stay.
            hand_backs.add([x for x in measured if x.changed and (x.interval or [0])[0] < 1], ())
    raise InputError(
        "the new library did not pass the check, so it was not written: "
        f"{first_few(label(row.size) for row in losers)} stayed slower than with the stock "
        "library, or did not run. Make sure that nothing else uses the GPU, and run the same "
        "command again"
    )


def _check(
    types: Sequence[FittedType],
    untimed: Sequence[Calls],
    deploy: Callable[[Mapping[Problem, Selector]], Deployed],
    unseen: int,
    watch: Stopwatch,
    say: Say,
) -> Checked:
    selectors = {x.campaign.problem: x.selector for x in types if x.selector is not None}
    if not selectors:
        return Checked({}, None, ())
    tuned = {operands(problem) for problem in selectors}
    # A problem type with no selector can still meet the rows that a library has for another.
    affected = [
        x for x in types if x.campaign.timer.has_stock and operands(x.campaign.problem) in tuned
    ]
    if not affected:  # There is no stock pick to hand a size back to.
        deployed = deploy(selectors)
        rows = [
            row for x in types if x.rival for row in rows_of(x.campaign, deployed, x.rival, unseen)
        ]
        return Checked(selectors, deployed.deployment, watch.measure(rows))
    hand_backs = HandBacks(types, untimed)
    deployed = deploy(hand_backs.selectors())
    rows = [row for x in affected for row in rows_of(x.campaign, deployed, unseen=unseen)]
    return _against_stock(rows, hand_backs, lambda: deploy(hand_backs.selectors()), watch, say)


def check(
    types: Sequence[FittedType],
    untimed: Sequence[Calls],
    backend: Backend,
    folder: Path,
    pace: Pace,
    budget: float,
    deadline: float,
    say: Say,
) -> Checked:
    """Put the selectors on trial, hand back what loses, and time the workload for the report.

    `untimed` are the workload's problem types that the backend cannot time. No optional round runs
    past the monotonic `deadline`. If a kernel proves unsound, the check starts again without it.

    Raises:
        InputError: Sizes stay slower than with the stock library, though they were handed back.
    """
    campaigns = [x.campaign for x in types]
    watch = Stopwatch(campaigns, pace, say, deadline)
    unseen = pace.unseen(budget, sum(x.selector is not None for x in types) or 1)

    def deploy(selectors: Mapping[Problem, Selector]) -> Deployed:
        require_sound()
        return backend.deploy(named(selectors, folder), folder / TRIAL)

    def require_sound() -> None:
        if any(
            own - sound_kernels(campaign) for campaign, own in zip(campaigns, sound, strict=True)
        ):
            raise _Unsound

    say(f"timing the picks beside {backend.rival}")
    while True:
        sound = list(map(sound_kernels, campaigns))
        try:
            checked = _check([*map(restricted, types, sound)], untimed, deploy, unseen, watch, say)
            require_sound()
            return checked
        except _Unsound:
            say("a kernel has failed, so the check starts again without it")
