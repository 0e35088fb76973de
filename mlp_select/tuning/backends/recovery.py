"""Find the "cannot run" rows of an earlier run that came from a broken program, not a kernel."""

import itertools
from collections.abc import Sequence

from mlp_select.data.timings import Pair, Stage, Timing
from mlp_select.tuning.backends.backend import Timer

# A broken program leaves an unbroken streak of refusals, up to the end of a batch or of the run.
# A shorter streak in the middle of the file costs the search next to nothing.
_SHORTEST_STREAK = 8
# If a third of a streak's pairs can run, this many samples miss them all once in 17,000 times.
_SAMPLES = 24


def _streaks(timings: Sequence[Timing]) -> list[list[Timing]]:
    """Return the suspicious streaks of refusals, the longest first."""
    groups = [list(x) for _, x in itertools.groupby(timings, lambda x: x.status == "cannot_run")]
    streaks = [
        group
        for group in groups
        if group[0].status == "cannot_run"
        and (len(group) >= _SHORTEST_STREAK or group is groups[-1])
    ]
    return sorted(streaks, key=len, reverse=True)


def _samples(streaks: Sequence[Sequence[Pair]]) -> list[Pair]:
    """Return pairs from all over each streak, with the streaks taking turns."""
    spread = (streak[:: max(len(streak) // _SAMPLES, 1)] for streak in streaks)
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*spread))
    return list(dict.fromkeys(pair for pair in in_turns if pair))[:_SAMPLES]


def refuted(timer: Timer, timings: Sequence[Timing]) -> list[Timing]:
    """Return the "cannot run" rows to forget, since some of their pairs run now.

    `timings` are those of one problem type, in the order in which they were taken.
    """
    streaks = _streaks([x for x in timings if x.stage != "retried"])
    kernels = {kernel.key: kernel for kernel in timer.kernels}
    named = [
        [
            Pair(x.size, kernels[x.kernel.key])
            for x in streak
            if x.kernel and x.kernel.key in kernels
        ]
        for streak in streaks
    ]
    stock = [[Pair(x.size) for x in streak if x.stage == "stock"] for streak in streaks]
    trials: list[tuple[Stage, list[Pair]]] = [("search", _samples(named))]
    if timer.has_stock:
        trials.append(("stock", _samples(stock)))
    run = timer.crashes.noting(timer.run)
    if any(x.seconds for stage, pairs in trials if pairs for x in list(run(pairs, stage))):
        return list(itertools.chain.from_iterable(streaks))
    return []
