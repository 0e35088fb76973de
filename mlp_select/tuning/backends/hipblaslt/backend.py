"""The `Backend` for an installed hipBLASLt."""

import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.library import with_library
from mlp_select.data.timings import Changed, Pair, Timing
from mlp_select.errors import InputError, option
from mlp_select.exporters.deploy.folder import replaceable_files
from mlp_select.exporters.deploy.job import deploy_selectors
from mlp_select.limits import MIB
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.rocm.stock.conditions import Switches, parse_problem
from mlp_select.rocm.stock.folder import (
    StockLibrary,
    completed,
    find_library,
    open_library,
    staleness,
)
from mlp_select.rocm.stock.lookup import Lookup
from mlp_select.rocm.stock.shard import too_old
from mlp_select.tuning.backends.backend import Deployed, Logged, Setup, Timer, Unsupported
from mlp_select.tuning.backends.gpus import Gpus, side_by_side
from mlp_select.tuning.backends.hipblaslt.entries import BenchSettings, Entries
from mlp_select.tuning.backends.hipblaslt.program import TIMEOUT, Bench, find_bench
from mlp_select.tuning.backends.hipblaslt.runner import BenchRunner, Subject
from mlp_select.tuning.backends.hipblaslt.trial import run_trial
from mlp_select.tuning.backends.isolation import ProgramFails
from mlp_select.tuning.backends.options import TIMED_WITH, BackendOptions
from mlp_select.tuning.backends.spreading import Spreading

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
            tuple(kernel for name in lookup.open_shards for kernel in lookup.shards[name]),
            Spreading(self._gpus, runners, subject.crashes),
            rivals=(None,),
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
