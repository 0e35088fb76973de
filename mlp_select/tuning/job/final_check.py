"""The end of `tune`: deploy on trial, hand back the sizes that lose, and measure what is left.

Dropping the losers of a measurement makes the rest of it look better than it is. So the timings
that decide what is handed back are never the ones that are reported.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mlp_select.data.timings import SELECTORS
from mlp_select.errors import InputError, first_few
from mlp_select.exporters.deploy.job import Deployment
from mlp_select.model.selector import Selector
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import label
from mlp_select.tuning.backends.backend import Backend, Deployed
from mlp_select.tuning.candidates import Calls
from mlp_select.tuning.job.budget import REPORTED_ROUNDS, SCREENING_ROUNDS, Pace, operands
from mlp_select.tuning.job.campaigns import Say
from mlp_select.tuning.job.fitting import FittedType, restricted, sound_kernels
from mlp_select.tuning.job.folder import TRIAL
from mlp_select.tuning.job.hand_back import HandBacks, Key, loses, margin, network_loses
from mlp_select.tuning.job.measuring import Stopwatch, rows_of
from mlp_select.tuning.paired import Compared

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
