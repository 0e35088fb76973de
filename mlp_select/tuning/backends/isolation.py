"""Tell a kernel that fails from a benchmark program that fails.

A program may crash, hang, pass over a pair, or refuse everything once its GPU is gone. So nothing
bad is recorded about a pair without a control: a pair that ran before, and that must still run.
"""

from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from mlp_select.data.timings.timing import Pair, Stage, Status, Timing
from mlp_select.errors import InputError
from mlp_select.tuning.backends.process import Fault

# After this many faults at a size that nothing ran, the size is the cause, as for lack of memory.
_MOST_FAULTS_AT_A_SIZE = 2
# After this many faults before anything has run, the program is the cause.
_MOST_FAULTS_AT_FIRST = 6


class ProgramFails(InputError):
    """The benchmark program fails whatever it is asked."""


class TimingRequest(NamedTuple):
    pair: Pair
    stage: Stage


# Runs one process. It yields the requests that are answered, and raises `Fault` if the program
# fails. Otherwise it returns a sentence on what the program said, for when answers are missing.
Attempt = Callable[[Sequence[TimingRequest]], Generator[tuple[TimingRequest, Timing], None, str]]


class Controls:
    """The latest requests that ran, and that are `suitable`. Several GPUs share them."""

    def __init__(
        self, earlier: Iterable[Timing] = (), suitable: Callable[[Pair], bool] = lambda pair: True
    ) -> None:
        self._suitable = suitable
        self._latest: dict[bool, TimingRequest] = {}
        for timing in earlier:
            self.add(TimingRequest(Pair(timing.size, timing.kernel), timing.stage), timing)

    def add(self, request: TimingRequest, timing: Timing) -> None:
        """Keep a request that ran, unless it needs a tuned library or a slow check on the CPU."""
        is_plain = request.stage not in ("after", "verify")
        if timing.status == "ok" and is_plain and self._suitable(request.pair):
            self._latest[request.pair.kernel is None] = request

    def like(self, pair: Pair) -> TimingRequest | None:
        """Return a control, if possible one that also names its kernel, or also does not."""
        return self._latest.get(pair.kernel is None) or self._latest.get(pair.kernel is not None)


class _Batch(NamedTuple):
    pairs: list[Pair]
    controlled: bool = False  # Whether a control follows the pairs in their process.
    last_chance: bool = False  # Whether its one pair has failed alone already.


@dataclass
class _Result:
    """What one process has shown about its pairs."""

    settled: dict[Pair, Timing] = field(default_factory=dict)
    refused: dict[Pair, Timing] = field(default_factory=dict)  # No success has followed these yet.
    control_ran: bool = False
    fault: Fault | None = None
    words: str = ""


def _parts(batch: _Batch, settled: Collection[Pair]) -> list[_Batch]:
    """Return what to run after a fault: alone the pair after the last answer, and then the rest.

    With no answer to go by, the rest is halved.
    """
    after = max((i + 1 for i, pair in enumerate(batch.pairs) if pair in settled), default=0)
    suspect = batch.pairs[after : after + 1]
    rest = [pair for pair in batch.pairs if pair not in settled and pair not in suspect]
    half = 0 if settled else len(rest) // 2
    return [_Batch(part, batch.controlled) for part in (suspect, rest[:half], rest[half:])]


class Isolating:
    """A `Runner` over a program that may crash, hang or fall silent.

    A pair "cannot run" only if a success follows its refusal in the same process. It is blamed for
    a fault only if it fails alone while the control runs. Otherwise `ProgramFails` is raised.
    """

    def __init__(self, attempt: Attempt, controls: Controls | None = None) -> None:
        self._attempt = attempt
        self._controls = controls or Controls()

    def _run(self, batch: _Batch, stage: Stage) -> Generator[Timing, None, _Result]:
        """Run one process, and yield the timings that need no further proof."""
        requests, result = [TimingRequest(pair, stage) for pair in batch.pairs], _Result()
        control = self._controls.like(batch.pairs[0]) if batch.controlled else None
        if control is not None:
            if control.pair in batch.pairs:  # A program answers a pair only once.
                control = requests.pop(batch.pairs.index(control.pair))
            requests.append(control)
        asked = set(batch.pairs)
        with closing(self._attempt(requests)) as answers:
            while True:
                try:
                    request, timing = next(answers)
                except StopIteration as end:
                    result.words = end.value
                    return result
                except Fault as fault:
                    result.fault, result.words = fault, str(fault)
                    return result
                self._controls.add(request, timing)
                if request.pair in asked:
                    result.refused[request.pair] = timing
                if timing.status != "cannot_run":
                    result.control_ran |= request == control
                    proven, result.refused = result.refused, {}
                    result.settled.update(proven)
                    yield from proven.values()

    def _require_working(self, control: TimingRequest, words: str) -> None:
        with suppress(Fault):
            if any(timing.status == "ok" for _, timing in list(self._attempt([control]))):
                return
        raise ProgramFails(
            "what ran before no longer does; check the GPU and the program. The same command then "
            f"goes on, and no timing is lost. {words}"
        )

    def _follow_up(self, batch: _Batch, result: _Result) -> list[_Batch] | Status:
        """Return the batches that will settle the pairs that are left, or else their status."""
        left = [pair for pair in batch.pairs if pair not in result.settled]
        control = self._controls.like(batch.pairs[0])
        if result.control_ran or not left:
            return "cannot_run"
        if not (result.fault or batch.controlled):
            if control is None and (result.settled or result.refused):
                return "cannot_run"  # Until something has run, an answer must be believed.
            if control is None:
                raise ProgramFails(f"nothing could be timed: {result.words}")
            if left[-1] == batch.pairs[-1]:
                self._require_working(control, result.words)
            return [_Batch(left, controlled=True)]
        if len(batch.pairs) > 1:
            return _parts(batch, result.settled)
        status = result.fault.status if result.fault else "crashed"
        if control is not None:
            self._require_working(control, result.words)
            if status == "crashed" and not batch.last_chance:  # The program may have been down.
                return [batch._replace(last_chance=True)]
        return status

    def __call__(self, pairs: Sequence[Pair], stage: Stage) -> Generator[Timing, None, None]:
        queue = [_Batch(list(dict.fromkeys(pairs)))]
        faults: list[Timing] = []
        held: list[Timing] = []  # These wait for the first control.
        timed: set[tuple[int, ...]] = set()
        words = ""
        while queue and len(held) < _MOST_FAULTS_AT_FIRST:
            blamed = {x.kernel for x in faults if x.size in timed} - {None}
            strikes = Counter(x.size for x in faults if x.size not in timed)
            batch = queue.pop(0)
            wanted = [x for x in batch.pairs if x.kernel not in blamed]
            wanted = [x for x in wanted if strikes[x.size] < _MOST_FAULTS_AT_A_SIZE]
            if not wanted:
                continue
            batch = batch._replace(pairs=wanted)
            result = yield from self._run(batch, stage)
            timed.update(x.size for x in result.settled.values() if x.seconds)
            verdict = self._follow_up(batch, result)
            left = (pair for pair in wanted if pair not in result.settled)
            if isinstance(verdict, list):
                queue[:0] = verdict
            elif verdict == "cannot_run":
                yield from (Timing(*pair, stage, verdict) for pair in left)
            else:
                faults.append(Timing(*next(left), stage, verdict))
                held, words = [*held, faults[-1]], result.words
            if self._controls.like(wanted[0]) is not None:
                yield from held
                held = []
        if held:
            raise ProgramFails(f"nothing could be timed: {words}")
