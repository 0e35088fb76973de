"""A short trial of what tuning assumes of this machine, before the budget is spent on it."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from mlp_select.data.timings import Pair, Runner, Timing
from mlp_select.errors import InputError, option
from mlp_select.limits import MIB
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import label
from mlp_select.problems.workspace import BENCH_WORKSPACE, LEAST_WORKSPACE, PYTORCH_WORKSPACE
from mlp_select.rocm.bench_output import BenchRow
from mlp_select.rocm.call import call_problem, logged_index
from mlp_select.rocm.stock.folder import LIBPATH, StockLibrary, installs
from mlp_select.tuning.backends.backend import Logged, Unsupported
from mlp_select.tuning.backends.hipblaslt.entries import is_block_scaled, layout_of
from mlp_select.tuning.backends.hipblaslt.runner import BenchRunner, Size, Subject
from mlp_select.tuning.backends.isolation import ProgramFails
from mlp_select.tuning.verify import small_size

_SIZES = 6  # The trial times this many of the heaviest sizes.
_KERNELS = 12  # It tries this many kernels before it gives up on finding one that runs.
_COPIES = 2  # One kernel may fail in a library, but if a second does, the copy is the cause.
# The logged program may have given any of these: none, those of PyTorch's releases, the bench's.
_WORKSPACES = (0, MIB, LEAST_WORKSPACE, PYTORCH_WORKSPACE, BENCH_WORKSPACE)
_TOLERANCE = 1e-3  # The bench prints alpha and beta with few digits.


def _trial_sizes(logged: Logged) -> list[Size]:
    """Return the heaviest sizes, and the heaviest batch, since only a batch has strides."""
    batches = [size for size in logged if size[2] > 1]
    return list(dict.fromkeys([*list(logged)[:_SIZES], *batches[:1]]))


def _differences(entry: Mapping[str, Any], row: BenchRow) -> Iterator[str]:
    """Yield each argument that the bench's row shows with another value than it was given."""
    numbers = {"alpha": entry.get("alpha", 1), "beta": entry.get("beta", 0), **layout_of(entry)}
    for name, value in numbers.items():
        if name in row.arguments and (entry["batch_count"] > 1 or "stride" not in name):
            tolerance = _TOLERANCE if name in ("alpha", "beta") else 0
            with suppress(ValueError):  # A complex number is printed in another way.
                if not math.isclose(float(row.arguments[name]), value, rel_tol=tolerance):
                    yield f"{name} {row.arguments[name]} instead of {value}"
    given = {name.lower(): str(value) for name, value in entry.items()}
    operands = ("transa", "transb", "a_type", "b_type", "c_type", "d_type")
    for name in (*operands, "activation_type", "bias_vector"):
        if name in given and name in row.arguments:
            shown = {**given, name: row.arguments[name]}
            if call_problem(shown) != call_problem(given):
                yield f"{name} {shown[name]} instead of {given[name]}"


def _require_the_logged_call(subject: Subject, rows: Mapping[Size, BenchRow]) -> None:
    for size, row in rows.items():
        if differences := list(_differences(subject.entries.call(size), row)):
            raise Unsupported(
                f"{subject.bench.program} does not reproduce the call of {label(size)}: it timed "
                f"{', '.join(differences)}. Name the bench of the program's own ROCm with "
                f"{option('bench')}, or give a list of sizes in place of the log"
            )


def _picks(library: StockLibrary, problem: Problem, size: Size) -> set[int | None]:
    """Return what a library picks at a size with any usual workspace."""
    try:
        return {library.lookup(problem, workspace=x).pick(size) for x in _WORKSPACES}
    except InputError:
        return set()


def _require_the_logged_picks(
    subject: Subject,
    problem: Problem,
    indices: Mapping[Size, int],
    rows: Mapping[Size, BenchRow],
    tuned: Sequence[StockLibrary],
) -> str | None:
    """Stop if most of the log's solutions are not this library's picks. Return a note if few are.

    A solution index belongs to one build, so such a log is from another copy of hipBLASLt.
    """
    picks = {size: rows[size].kernel.index if size in rows else None for size in indices}
    other = [
        size
        for size, index in indices.items()
        if index != picks[size]
        and not any(index in _picks(x, problem, size) for x in (subject.install, *tuned))
    ]
    if not other:
        return None
    example = (
        f"at {label(other[0])} the log has solution {indices[other[0]]}, but {subject.stock} picks "
        f"{picks[other[0]] or 'none'}"
    )
    if 2 * len(other) <= len(indices):
        return f"{problem.type_label}: {example}. The program may choose some solutions itself"
    copies = (x for x in installs() if all(indices[y] in _picks(x, problem, y) for y in other))
    remedy = (
        "PyTorch's wheels carry their own copy, in torch/lib/hipblaslt/library. Name the program's "
        f"copy with {option('library')}"
    )
    if (copy := next(copies, None)) is not None:
        folder = str(copy.folders[subject.lookup.call.device.architecture])
        remedy = f"The log matches another copy, so pass {option('library', folder)}"
    raise InputError(
        f"the stock picks do not match the log at {len(other)} of {len(indices)} sizes: {example}. "
        f"The program seems to use another build of hipBLASLt. {remedy}, and a bench of that ROCm "
        f"with {option('bench')}. If the log is from an earlier ROCm, or the program chose its own "
        f"solutions as TunableOp does, pass {option('match_log', False)}"
    )


def _require_known_picks(subject: Subject, rows: Mapping[Size, BenchRow]) -> None:
    """Stop if the bench's pick is not among the kernels that we take this GPU to reach."""
    for size, row in rows.items():
        if row.kernel.index in subject.lookup.by_index:
            continue
        fact = (
            f"at {label(size)} the stock pick is solution {row.kernel.index}, which is not among "
            f"the kernels that {subject.stock} has for {subject.lookup.call.device.label}"
        )
        if is_block_scaled(subject.entries.call(size)):
            raise Unsupported(f"{fact}. Kernels that rocRoller generates cannot be tuned")
        raise InputError(
            f"{fact}. State the model or the number of compute units, as in "
            f"{option('gpu', 'MI308X')} or {option('gpu', '80cu')}; `rocminfo` shows both. Also "
            f"check that {option('library')} is the one that the bench loads"
        )


def _other_kernels(subject: Subject, stock: Sequence[Timing]) -> list[Pair]:
    """Return a few pairs that should run, and whose kernel is not the stock pick."""
    lookup = subject.lookup
    pairs = (
        Pair(timing.size, kernel)
        for timing in stock
        for name in reversed(lookup.open_shards)
        for kernel in lookup.shards[name]
        if kernel != timing.kernel
        and kernel.index is not None
        and lookup.can_run(kernel.index, timing.size) is not False
    )
    return list(itertools.islice(pairs, _KERNELS))


def _that_run(run: Runner, pairs: list[Pair]) -> Iterator[Pair]:
    """Yield those of `pairs` that run. The bench is stopped after each, so that the GPU is idle."""
    while pairs:
        with closing(run(pairs, "search")) as timings:
            timing = next((x for x in timings if x.seconds), None)
        if timing is None:
            return
        pairs = [pair for pair in pairs if pair != (timing.size, timing.kernel)]
        yield Pair(timing.size, timing.kernel)


def _require_a_copy_to_load(subject: Subject, runner: BenchRunner, pairs: Iterable[Pair]) -> bool:
    """Stop unless the bench follows a copy of the library that picks the kernel of a pair.

    Return False if there is no pair to try that with.
    """
    fact = None
    for size, kernel in itertools.islice(pairs, _COPIES):
        assert kernel is not None
        assert kernel.index is not None
        with subject.pinning({size: kernel.index}) as libpath:
            run = subject.crashes.noting(partial(runner.through, libpath))
            timings = list(run([Pair(size)], "after"))
        picked = next((x.kernel.index for x in timings if x.kernel and not x.is_crash), "none")
        if picked == kernel.index:
            return True
        fact = f"it names solution {kernel.index} for {label(size)}, but the bench ran {picked}"
    if fact is None:
        return False
    raise InputError(
        f"a patched copy of the library has no effect: {fact}. Check that no wrapper script, sudo "
        f"or container changes {LIBPATH} on its way to the bench, and that {option('gpu')} "
        "describes this GPU"
    )


def run_trial(
    subject: Subject,
    gpu: str,
    problem: Problem,
    logged: Logged,
    *,
    match_log: bool,
    tuned: Sequence[StockLibrary],
) -> str | None:
    """Try one problem type on one GPU, and return a note if there is one.

    The log may have been taken with one of the `tuned` libraries.
    """
    runner, sizes = BenchRunner(subject, gpu), _trial_sizes(logged)
    run, failure = subject.crashes.noting(runner), None
    try:
        timings = list(run([Pair(size) for size in sizes], "stock"))
    except ProgramFails as error:  # A library of exact entries alone has no pick at most sizes.
        timings, failure = [Timing(size, None, "stock", "cannot_run") for size in sizes], error
    _require_the_logged_call(subject, runner.rows)
    _require_known_picks(subject, runner.rows)
    others = _that_run(run, _other_kernels(subject, timings))
    if not _require_a_copy_to_load(subject, runner, others):
        own = [Pair(x.size, x.kernel) for x in timings if x.seconds]
        if not any(_that_run(run, own)):
            raise failure or ProgramFails(f"{subject.bench.program} times no solution by its index")
    with suppress(ProgramFails):  # A bench that does not check results raises `Unsupported`.
        list(run([Pair(small_size(sizes[0]))], "verify"))
    indices = {x: y for x in sizes if (y := logged_index(logged[x])) is not None and match_log}
    return _require_the_logged_picks(subject, problem, indices, runner.rows, tuned)
