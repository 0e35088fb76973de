"""Timing a workload before and after tuning, as `tune` and `check` both do at their end."""

import math
from collections import defaultdict
from collections.abc import Sequence

from mlp_select.data.timings.faults import impossible
from mlp_select.data.timings.timing import Pair, Stage, Timing
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.tuning.backends.backend import Deployed
from mlp_select.tuning.candidates import Row
from mlp_select.tuning.job.budget import REPORTED_ROUNDS, Pace
from mlp_select.tuning.job.tasks import Say, TypeTask
from mlp_select.tuning.paired import Compared, Role, Side, time_rounds, total

# While the interval's ends are further apart than this factor, that many more rounds are timed, up
# to twice. Four more rounds let the interval ignore one more disturbed round at each end.
_WIDE, _MORE_ROUNDS, _MOST_EXTENSIONS = 1.05, 4, 2
_TOO_FAST = 10  # A time is not believed if it beats the same pair's earlier ones by this factor.


def rows_of(
    task: TypeTask, deployed: Deployed, rival: Kernel | None = None, unseen: int = 0
) -> list[Compared]:
    """Return the comparisons for a task's covered sizes and some `unseen` ones, with no timings."""
    roles: dict[Row, tuple[Role, float]] = {}
    for size in task.covered:
        called = task.calls.by_size[size]
        roles[size] = "workload" if called.is_counted else "other", called.calls
    if unseen:
        roles |= {tuple(x): ("unseen", 1) for x in task.candidates.unseen[:unseen].tolist()}
    picks = deployed.picks(task.problem, list(roles))
    return [
        Compared(task.problem, size, *roles[size], Side(rival), Side(pick.kernel))
        for size, pick in zip(roles, picks, strict=True)
    ]


class Stopwatch:
    """Times comparisons of any of these tasks, and records every timing in their file."""

    def __init__(self, tasks: Sequence[TypeTask], pace: Pace, say: Say) -> None:
        self._tasks, self._pace, self._say = {x.problem: x for x in tasks}, pace, say
        self._earlier: dict[tuple[Problem, Row], list[Timing]] = defaultdict(list)
        for task in tasks:
            for timing in task.campaign.timings:
                if timing.seconds and timing.stage not in ("after", "verify"):
                    self._earlier[task.problem, timing.size].append(timing)

    def _is_too_fast(self, problem: Problem, timing: Timing) -> bool:
        earlier = self._earlier[problem, timing.size]
        own = [x.seconds for x in earlier if x.seconds and x.kernel == timing.kernel]
        return (timing.seconds or math.inf) * _TOO_FAST < min(own, default=0)

    def _time(self, problem: Problem, pairs: Sequence[Pair], stage: Stage) -> list[Timing]:
        """Return the timings of these pairs, less those that cannot be true."""
        campaign = self._tasks[problem].campaign
        taken = campaign.time(pairs, stage)
        context = [x for pair in pairs for x in self._earlier[problem, pair.size][:3]]
        verdicts = impossible([*taken, *context], campaign.space)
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
        return time_rounds(rows, count, self._time, self._pace.block)

    def measure(self, rows: Sequence[Compared]) -> list[Compared]:
        """Time the rows afresh for the report, with more rounds if the GPU is unsteady."""
        rows = self.rounds([row.afresh() for row in rows], REPORTED_ROUNDS)
        for _ in range(_MOST_EXTENSIONS):
            whole = total([row for row in rows if row.role == "workload"])
            if whole is None or whole.interval[1] < _WIDE * whole.interval[0]:
                break
            self._say("the timings vary, so the check takes more of them")
            rows = self.rounds(rows, _MORE_ROUNDS)
        return rows
