"""Timing a workload before and after tuning, as `tune` and `check` both do at their end."""

import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from mlp_select.data.screening import impossible
from mlp_select.data.timings import Pair, Stage, Timing
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem
from mlp_select.tuning.backends.backend import Deployed
from mlp_select.tuning.campaign import Campaign
from mlp_select.tuning.candidates import Row
from mlp_select.tuning.job.budget import REPORTED_ROUNDS, Pace
from mlp_select.tuning.job.campaigns import Say
from mlp_select.tuning.job.fitting import sound_kernels
from mlp_select.tuning.paired import Compared, Role, Side, time_rounds, total
from mlp_select.tuning.verify import verify

_WIDE = 1.05  # If the interval's ends are further apart than this factor, more rounds are timed.
_MORE_ROUNDS = 6  # These let the interval ignore two disturbed rounds at each end.
_TOO_FAST = 10  # A time is not believed if it beats the same pair's earlier ones by this factor.


def rows_of(
    campaign: Campaign, deployed: Deployed, rival: Kernel | None = None, unseen: int = 0
) -> list[Compared]:
    """Return the comparisons, not yet timed, for the covered sizes and some `unseen` ones."""
    roles: dict[Row, tuple[Role, float]] = {}
    for size in campaign.covered:
        called = campaign.calls.by_size[size]
        roles[size] = "workload" if called.is_counted else "other", called.calls
    if unseen:
        roles |= {tuple(x): ("unseen", 1) for x in campaign.candidates.unseen[:unseen].tolist()}
    picks = deployed.picks(campaign.problem, list(roles))
    return [
        Compared(campaign.problem, size, *roles[size], Side(rival), Side(pick.kernel))
        for size, pick in zip(roles, picks, strict=True)
    ]


class Stopwatch:
    """Times comparisons of any of these campaigns, and records every timing in their file.

    It adds rounds of its own accord only if they end before the monotonic `deadline`.
    """

    def __init__(
        self, campaigns: Sequence[Campaign], pace: Pace, say: Say, deadline: float = math.inf
    ) -> None:
        self._deadline = deadline
        self._rng = random.Random(time.monotonic())  # An order that misled one run is not repeated.
        self._campaigns, self._pace, self._say = {x.problem: x for x in campaigns}, pace, say
        self._earlier: dict[tuple[Problem, Row], list[Timing]] = defaultdict(list)
        for campaign in campaigns:
            for timing in campaign.timings:
                if timing.seconds and timing.stage not in ("after", "verify"):
                    self._earlier[campaign.problem, timing.size].append(timing)

    def _is_too_fast(self, problem: Problem, timing: Timing) -> bool:
        earlier = self._earlier[problem, timing.size]
        own = [x.seconds for x in earlier if x.seconds and x.kernel == timing.kernel]
        return (timing.seconds or math.inf) * _TOO_FAST < min(own, default=0)

    def _time(self, problem: Problem, pairs: Sequence[Pair], stage: Stage) -> list[Timing]:
        """Return the timings of these pairs, less those that cannot be true."""
        campaign = self._campaigns[problem]
        taken = campaign.time(pairs, stage)
        context = [x for pair in pairs for x in self._earlier[problem, pair.size][:3]]
        verdicts = impossible([*taken, *context], campaign.file.space)
        believed = [
            timing
            for timing, is_impossible in zip(taken, verdicts, strict=False)
            if not (is_impossible or self._is_too_fast(problem, timing))
        ]
        for timing in believed:
            if timing.seconds and stage == "before":
                self._earlier[problem, timing.size].append(timing)
        return believed

    def rounds(self, rows: Sequence[Compared], count: int) -> list[Compared]:
        """Return the rows with `count` more rounds."""
        return time_rounds(rows, count, self._time, self._pace.block, self._rng)

    def affords(self, rows: Sequence[Compared], count: int) -> bool:
        """Return whether there is time for `count` rounds of these rows."""
        seconds = count * self._pace.round_seconds(Counter(x.problem for x in rows).values())
        return time.monotonic() + seconds <= self._deadline

    def unproven(self, rows: Sequence[Compared]) -> list[Compared]:
        """Check the results of the rows' new kernels, and return the rows whose kernel fails."""
        failed = []
        for problem, campaign in self._campaigns.items():
            new = [(x, x.after.kernel) for x in rows if x.problem == problem and x.changed]
            kernels = [(row, kernel) for row, kernel in new if kernel and row.after.ran]
            verify(campaign, (kernel for _, kernel in kernels))
            sound = sound_kernels(campaign)
            failed += [row for row, kernel in kernels if kernel.key not in sound]
        return failed

    def measure(self, rows: Sequence[Compared]) -> list[Compared]:
        """Time the rows afresh for the report, with more rounds if the GPU is unsteady."""
        rows = self.rounds([row.afresh() for row in rows], REPORTED_ROUNDS)
        whole = total([row for row in rows if row.role == "workload"])
        is_wide = whole is not None and whole.interval[1] >= _WIDE * whole.interval[0]
        if not (is_wide and self.affords(rows, _MORE_ROUNDS)):
            return rows
        self._say("the timings vary, so the check takes more of them")
        return self.rounds(rows, _MORE_ROUNDS)
