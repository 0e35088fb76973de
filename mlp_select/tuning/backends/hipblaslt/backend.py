"""The `Backend` for an installed hipBLASLt.

It starts with a short trial of what tuning assumes of the machine, before the budget is spent.
"""

import itertools
import logging
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.library import with_library
from mlp_select.data.timings import Changed, Pair, Runner, Timing
from mlp_select.errors import InputError, option
from mlp_select.exporters.deploy.job import deploy_selectors
from mlp_select.exporters.deploy.patch import replaceable_files
from mlp_select.limits import MIB
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.kernel_list import KernelList
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import label
from mlp_select.problems.workspace import BENCH_WORKSPACE, LEAST_WORKSPACE, PYTORCH_WORKSPACE
from mlp_select.rocm.bench_output import BenchRow
from mlp_select.rocm.call import call_problem, logged_index
from mlp_select.rocm.stock.conditions import Switches, parse_problem
from mlp_select.rocm.stock.folder import (
    LIBPATH,
    StockLibrary,
    completed,
    find_library,
    installs,
    open_library,
    staleness,
)
from mlp_select.rocm.stock.lookup import Lookup
from mlp_select.rocm.stock.shard import too_old
from mlp_select.tuning.backends.backend import Deployed, Logged, Setup, Timer, Unsupported
from mlp_select.tuning.backends.gpus import Gpus, Spreading, side_by_side
from mlp_select.tuning.backends.hipblaslt.program import (
    TIMEOUT,
    Bench,
    BenchSettings,
    Entries,
    find_bench,
    is_block_scaled,
    layout_of,
)
from mlp_select.tuning.backends.hipblaslt.runner import BenchRunner, Size, Subject
from mlp_select.tuning.backends.options import TIMED_WITH, BackendOptions
from mlp_select.tuning.backends.process import ProgramFails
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


log = logging.getLogger(__name__)


def _own_picks(problem: Problem, sizes: Sequence[tuple[int, ...]]) -> list[Pair]:
    return [Pair(size) for size in sizes]


class HipblasltBackend:
    """Timings from `hipblaslt-bench`, and selectors deployed in a copy of the install's library."""

    rival = "the stock library"

    def __init__(self, options: BackendOptions) -> None:
        self._options = options
        given = {x: getattr(options, x) for x in ("rotating", "iterations", "initialization")}
        given["workspace"] = options.known_workspace
        self._settings = BenchSettings(**{x: y for x, y in given.items() if y is not None})
        self._stated = parse_problem(None, options.gpu).device
        self._device = self._stated
        self._gpus = Gpus(options.devices)
        self._libpath: Path | None = None  # The stage "after" goes through this library.
        self._tuned: list[StockLibrary] = []  # A log may have been taken with one of these.
        self.notes = self._gpus.notes

    @property
    def workers(self) -> int:
        return len(self._gpus.in_use)

    @property
    def settings(self) -> Mapping[str, Any]:
        return {**self._settings.to_dict(), **self._gpus.settings}

    @cached_property
    def _install(self) -> StockLibrary:
        """The stock library, also where the variable names a tuned copy from an earlier run."""
        library = self._options.library
        return (find_library() if library is None else open_library(library)).source

    @cached_property
    def _bench(self) -> Bench:
        return Bench(find_bench(self._options.bench))

    def setup(self) -> Setup:
        program, library, missing = None, None, []
        try:
            program = str(self._bench.program)
        except InputError as error:
            missing.append(str(error))
        try:
            library = str(self._install.root)
        except InputError as error:
            if self._options.library is not None:
                raise
            missing.append(str(error))
        return Setup(program, library, tuple(missing))

    def problems(self, found: Sequence[Problem]) -> list[Problem]:
        """A list of sizes gets the problem type that the options name."""
        named = replace(parse_problem(self._options.problem_type, None), device=Device())
        return [named] if list(found) == [Problem()] else list(found)

    def _lookup(self, problem: Problem) -> tuple[Problem, Lookup]:
        """Return the problem type in full, on the device, and the library as its calls meet it."""
        install = self._install
        try:
            problem = completed(replace(problem, device=self._device), install)
            problem = replace(problem, epilogue=problem.epilogue or "plain")
            lookup = install.lookup(problem, workspace=self._settings.workspace)
            if not lookup.kernels:
                raise InputError(f"{install.root} has no kernels for the {problem}")
            if sign := too_old(lookup.shard(lookup.open_shards[-1])):
                raise InputError(f"the install cannot load a network, which needs ROCm 7.0: {sign}")
        except InputError as error:
            raise Unsupported(str(error)) from None
        return problem, lookup

    def kernels(self, problem: Problem) -> tuple[Problem, tuple[Kernel, ...]]:
        if self.setup().library is None:
            return problem, ()
        problem, lookup = self._lookup(problem)
        return problem, lookup.kernels

    def check_output(self, folder: Path) -> None:
        replaceable_files(folder, self._install, force=False)
        with suppress(InputError):
            self._tuned.append(open_library(folder))

    def start(self, on_device: Callable[[Device], None]) -> str:
        def on_banner(device: Device) -> None:
            if self._stated.architecture not in ("", device.architecture):
                raise InputError(
                    f"{option('gpu')} is {self._stated.label}, but this GPU is {device.label}"
                )
            self._device = self._stated | device
            on_device(self._device)

        self._gpus.on_device = on_banner
        bench, libpath = self._bench, next(iter(self._install.folders.values()))
        timeout = max(self._options.timeout or 0, TIMEOUT)

        def identify(gpu: str) -> Generator[Device, None, None]:
            yield bench.device(libpath, self._gpus.environment(gpu), timeout)

        for gpu, found in list(side_by_side({gpu: identify(gpu) for gpu in self._gpus.in_use})):
            if isinstance(found, ProgramFails):
                self._gpus.drop(gpu, str(found))
            else:
                self._gpus.identify(gpu, found)
        self._gpus.announce()
        if switches := Switches.of_environment().settings:
            self._note(
                f"{' and '.join(switches)} makes the library pick from other tables. The figures "
                "hold only for a program that runs with the same setting"
            )
        stated, given = self._options.callers_workspace, self._options.workspace
        if stated is not None and given is not None and given > stated:
            self._note(
                f"{option('workspace')} is {given / MIB:g} MiB, but the workload has calls that "
                f"give {stated / MIB:g} MiB. Those may fail with the tuned library"
            )
        return self._install.fingerprint(self._install.architecture(self._device.architecture))

    def _note(self, text: str) -> None:
        self.notes.append(text)
        log.warning("%s", text)

    def _after(self) -> Path:
        assert self._libpath is not None, "the stage 'after' needs a call of deploy or load"
        return self._libpath

    def _try(self, subject: Subject, problem: Problem, logged: Logged) -> None:
        """Run the trial on the first GPU that can. Drop those before it, which have failed."""
        failures: dict[str, ProgramFails] = {}
        for gpu in list(self._gpus.in_use):
            try:
                match_log = self._options.match_log
                note = run_trial(
                    subject, gpu, problem, logged, match_log=match_log, tuned=self._tuned
                )
            except ProgramFails as error:
                failures[gpu] = error
                continue
            for failed, failure in failures.items():
                self._gpus.drop(failed, str(failure))
            if note is not None:
                self._note(note)
            return
        raise Unsupported(
            f"the bench runs none of its calls. Check the GPU, and that {option('bench')} and "
            f"{option('library')} are of one ROCm: {next(iter(failures.values()))}"
        )

    def timer(self, problem: Problem, logged: Logged, earlier: Sequence[Timing] = ()) -> Timer:
        problem, lookup = self._lookup(problem)
        names: Mapping[int | None, str] = {x.index: x.plain_name for x in lookup.kernels}
        for kernel in {x.kernel for x in earlier if x.kernel}:
            if names.get(kernel.index, kernel.plain_name) != kernel.plain_name:
                raise Changed(f"solution {kernel.index} had another name when it was timed")
        try:
            entries = Entries(problem, logged, self._settings)
        except InputError as error:
            raise Unsupported(str(error)) from None
        subject = Subject(
            *(self._bench, self._gpus, self._install, problem, lookup, entries),
            tuned=self._after,
            timeout=self._options.timeout,
        )
        self._try(subject, problem, logged)
        shards = {x.name: name for name in lookup.open_shards for x in lookup.shards[name]}
        runners = {gpu: BenchRunner(subject, gpu) for gpu in self._gpus.in_use}
        return Timer(
            replace(problem, device=Device()),
            KernelList(kernel for name in lookup.open_shards for kernel in lookup.shards[name]),
            Spreading(self._gpus, runners, subject.crashes),
            has_stock=True,
            crashes=subject.crashes,
            verifies=True,
            shards=shards,
        )

    def describe(self, benchmarks: Benchmarks) -> Benchmarks:
        return with_library(benchmarks, self._install)

    def deploy(
        self, selectors: Sequence[tuple[str, Selector]], folder: Path, *, final: bool = False
    ) -> Deployed:
        options = self._options
        deployment = deploy_selectors(
            selectors,
            folder,
            self._install,
            workspace=options.workspace,
            check=False,
            link=not final,
            timed_with={name: getattr(options, name) for name in TIMED_WITH},
        )
        self._libpath = folder
        return Deployed(_own_picks, deployment)

    def load(self, folder: Path) -> Deployed:
        library = open_library(folder)
        if library.manifest is None:
            raise InputError(f"{folder}: is not a library that tune or deploy wrote")
        if self._options.library is None:
            self._install = library.source
        if changes := staleness(library, self._install):
            raise InputError(f"{folder}: is stale, so tune again: {'; '.join(changes)}")
        self._libpath = folder
        self._tuned.append(library)
        return Deployed(_own_picks)
