"""Finding the pair that crashed or hung a process, so that the others still get their timings."""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress

from mlp_select.data.timings.timing import Pair, Stage, Timing
from mlp_select.tuning.backends.isolation import ProgramFails
from mlp_select.tuning.backends.process import Fault, Process

# One process for these pairs. It yields those that it answers, and raises `Fault` if it fails.
Attempt = Callable[[Sequence[Pair], Stage], Generator[tuple[Pair, Timing], None, None]]

_MOST_FAULTS_AT_A_SIZE = 2  # with no timing there; then it is the size, such as for lack of memory
_MOST_FAULTS_AT_FIRST = 6  # before anything has run; then it is the program


def output_lines(*arguments, **options):
    with closing(Process(*arguments, **options)) as process:
        yield from process


def _parts(batch: Sequence[Pair], answered: set[Pair]) -> list[list[Pair]]:
    """What to run after a fault: alone the pair after the last answer, and then the rest.

    With no answer to go by, the rest is halved.
    """
    after = max((i + 1 for i, pair in enumerate(batch) if pair in answered), default=0)
    suspect = list(batch[after : after + 1])
    rest = [pair for pair in batch if pair not in answered and pair not in suspect]
    half = 0 if answered else len(rest) // 2
    return [suspect, rest[:half], rest[half:]]


class OldIsolating:
    """A `Runner` over a program that may crash, hang, or pass over a pair without a word.

    A pair is blamed only if it fails alone, while a pair that ran before still runs. So a GPU that
    has stopped working ends the run, and is not recorded as a fault of every kernel.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._good: tuple[Pair, Stage] | None = None

    def _still_works(self) -> bool:
        assert self._good is not None
        pair, stage = self._good
        with suppress(Fault):
            return bool(list(self._attempt([pair], stage)))
        return False

    def __call__(self, pairs: Sequence[Pair], stage: Stage) -> Generator[Timing, None, None]:
        queue = [list(dict.fromkeys(pairs))]
        faults: list[Timing] = []
        held: list[Timing] = []  # faults from before anything has run
        timed, message = set(), ""
        while queue:
            blamed = {x.kernel for x in faults if x.size in timed} - {None}
            strikes = Counter(x.size for x in faults if x.size not in timed)
            batch = [
                pair
                for pair in queue.pop(0)
                if pair.kernel not in blamed and strikes[pair.size] < _MOST_FAULTS_AT_A_SIZE
            ]
            if not batch:
                continue
            answered: set[Pair] = set()
            try:
                with closing(self._attempt(batch, stage)) as answers:
                    for pair, timing in answers:
                        answered.add(pair)
                        if timing.status == "ok":
                            timed.add(pair.size)
                            if stage != "after":  # the new library may itself be at fault
                                self._good = pair, stage
                        yield timing
                yield from (Timing(*x, stage, "cannot_run") for x in batch if x not in answered)
            except Fault as fault:
                message = str(fault)
                if len(batch) > 1:
                    queue[:0] = _parts(batch, answered)
                elif not answered:
                    faults.append(Timing(*batch[0], stage, fault.status))
                    held.append(faults[-1])
            if held and self._good is not None:
                if not self._still_works():
                    raise ProgramFails(f"what ran before no longer does; check the GPU. {message}")
                yield from held
                held.clear()
            if len(held) >= _MOST_FAULTS_AT_FIRST:
                break
        if held:
            raise ProgramFails(f"nothing could be timed: {message}")
