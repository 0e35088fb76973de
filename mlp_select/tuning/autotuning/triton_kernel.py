"""Triton's autotuner, with our search in place of its exhaustive one."""

import inspect
import math
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from numbers import Number
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import triton
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure

from mlp_select.exporters.triton_prune import (
    DTYPES,
    dimension_value,
    dtypes_of,
    valid_configs,
    with_settings,
)
from mlp_select.problems.constraints import possible
from mlp_select.problems.kernel import Kernel, KernelKey
from mlp_select.problems.kernel_list import KernelList, as_kernels, spelled
from mlp_select.problems.problem_type import Device
from mlp_select.problems.space import Dimension, Space
from mlp_select.tuning.autotuning.core import Key, KeySearch, Learner, Options, folder_name


def wrappers_of(kernel: Any) -> Iterator[Any]:
    """Yield a kernel and what it wraps: any heuristics, the jitted function, the Python one."""
    while kernel is not None:
        yield kernel
        kernel = None if inspect.isfunction(kernel) else getattr(kernel, "fn", None)


def _referenced(function: Any) -> Iterator[tuple[str, Any]]:
    """Yield the outside values that a Python function names, also as attributes of a module."""
    found = inspect.getclosurevars(function)
    for name, value in sorted({**found.globals, **found.nonlocals}.items()):
        if not isinstance(value, ModuleType):
            yield name, value
        elif value.__name__.partition(".")[0] != "triton":
            yield from ((x, vars(value)[x]) for x in function.__code__.co_names if x in vars(value))


def _sources(kernel: Any, seen: set[int]) -> Iterator[str]:
    """Yield the source of a kernel, of the jitted functions that it calls, and of its constants.

    Triton's own `cache_key` is not used, since it changes when the kernel moves to another line.
    """
    seen.add(id(kernel))
    *_, function = layers = list(wrappers_of(kernel))
    source = next((x.src for x in layers if hasattr(x, "src")), None)
    if source is None:
        with suppress(OSError, TypeError):
            source = inspect.getsource(function if inspect.isfunction(function) else type(function))
    yield str(source)
    for name, value in _referenced(function) if inspect.isfunction(function) else ():
        if isinstance(value, triton.language.constexpr):
            yield f"{name} = {value.value}"
        elif isinstance(value, triton.KernelInterface) and id(value) not in seen:
            yield from _sources(value, seen)


def current_device() -> Device:
    """Return the GPU that Triton would launch on, as far as its driver tells."""
    architecture, model, cu_count = "", "", None
    with suppress(RuntimeError, AttributeError, ImportError):  # Not every driver has all of these.
        driver = triton.runtime.autotuner.driver.active
        target = driver.get_current_target()
        architecture = f"sm{target.arch}" if target.backend == "cuda" else str(target.arch)
        index = driver.get_current_device()
        cu_count = driver.utils.get_device_properties(index).get("multiprocessor_count")
        model = driver.get_device_interface().get_device_name(index)
    return Device(architecture, model, cu_count)


def compiler_switches() -> tuple[object, ...]:
    """Return the settings of this moment that change the machine code of every kernel."""
    variables = import_module("triton._C.libtriton").get_cache_invalidating_env_vars()
    knobs = triton.knobs
    return *sorted(variables.items()), knobs.runtime.debug, knobs.language.default_fp_fusion


def _build() -> Iterator[str]:
    """Yield what tells builds of Triton apart, as in the key of its own cache."""
    yield triton.__version__
    # The function has moved between versions.
    homes = map(import_module, ("triton.runtime.cache", "triton.compiler.compiler"))
    yield next(home for home in homes if hasattr(home, "triton_key")).triton_key()
    with suppress(RuntimeError, AttributeError, ImportError):  # This has the assembler's version.
        target = triton.runtime.autotuner.driver.active.get_current_target()
        yield triton.compiler.make_backend(target).hash()


def timings_folder(kernel: Any, name: str, device: Device, setting: object) -> Path:
    """Return the folder in Triton's cache for this kernel on this GPU, in some further setting."""
    facts = [*_sources(kernel, set()), *_build(), device.label, setting]
    return Path(triton.knobs.cache.dir, "mlp-select", folder_name(name, device, facts))


def as_configs(given: Any) -> list[Any]:
    """Return Triton's configs as they are, and those that a grid or a list of dicts stands for."""
    listed = given if isinstance(given, Mapping) else list(given or ())
    if not isinstance(given, Mapping) and not any(isinstance(x, Mapping) for x in listed):
        return list(listed)
    grid, options = as_kernels(listed), inspect.signature(triton.Config).parameters

    def config(settings: Mapping[str, Any]) -> Any:
        arguments = {name: x for name, x in settings.items() if name not in options}
        return triton.Config(arguments, **{x: y for x, y in settings.items() if x in options})

    return [config(grid.config(i)) for i in range(len(grid))]


def _hook_name(hook: Any) -> str:
    """Return a name for a config's hook that is the same in the next run, if its code is."""
    name = getattr(hook, "__name__", type(hook).__name__)
    if name != "<lambda>":
        return name
    code = hook.__code__
    constants = [x for x in code.co_consts if isinstance(x, Number | str)]
    return f"lambda_{zlib.crc32(repr((code.co_code, code.co_names, constants)).encode()):x}"


def kernels_of(configs: Iterable[Any]) -> list[Kernel]:
    """Return each `triton.Config` as a kernel. Unequal ones that read alike are numbered."""
    namesakes: dict[KernelKey, list[Any]] = defaultdict(list)
    kernels = []
    for config in configs:
        settings = {name: spelled(x) for name, x in config.all_kwargs().items()}
        if config.pre_hook is not None:
            settings["pre_hook"] = _hook_name(config.pre_hook)
        alike = namesakes[(kernel := Kernel(settings=settings)).key]
        if (content := (config.all_kwargs(), config.pre_hook)) not in alike:
            alike.append(content)
        number = alike.index(content)
        kernels.append(Kernel(settings={**settings, "namesake": number}) if number else kernel)
    return kernels


_FAILED = [math.inf] * 3  # Triton lists this for a config that failed.
# The compiler, the driver and PyTorch's allocator raise these. Any other is a mistake in the call.
_OF_A_CONFIG = (triton.TritonError, RuntimeError, MemoryError, OSError)
_UNLIKE_CONFIGS = 3  # If this many get one complaint about the source, the kernel is at fault.


def _must_recur(error: Exception) -> bool:
    """Return whether an error is the compiler's. One such as a lack of memory may pass."""
    return isinstance(error, triton.TritonError) or "PassManager::run failed" in str(error)


class _Search(KeySearch):
    """The search at one key, over the configs that pruning has left.

    Attributes:
        timings: What `do_bench` returned for each config that was tried.
        seconds: How long the search has taken.
    """

    def __init__(self, learner: Learner, key: Key, configs: Mapping[str, Any]) -> None:
        super().__init__(learner, key, configs.__contains__, list(configs))
        self._configs = configs
        self.timings: dict[Any, Any] = {}
        self.seconds = 0.0

    @property
    def _remaining(self) -> list[str]:
        return [name for name in self._configs if name not in self.errors]

    @property
    def _complaint(self) -> Exception | None:
        """The error in the kernel's source that all configs so far have met, if there is one."""
        errors = list(self.errors.values())
        if len(errors) < len(self.timings) or len(set(map(str, errors))) != 1:
            return None
        is_assertion = isinstance(errors[0], CompileTimeAssertionFailure)
        return errors[0] if isinstance(errors[0], CompilationError) and not is_assertion else None

    def _least_like_the_failed(self) -> str:
        """Return the config that has the most settings with a value that none has failed with."""
        failed = [self._configs[name].all_kwargs() for name in self.errors]

        def novelty(name: str) -> int:
            settings = self._configs[name].all_kwargs().items()
            return sum(all(other.get(x) != value for other in failed) for x, value in settings)

        return max(reversed(self._remaining), key=novelty)

    def _next(self) -> list[str]:
        if not self._remaining:
            return []
        if (complaint := self._complaint) is None:
            return self.next()
        if len(self.errors) >= _UNLIKE_CONFIGS:
            raise complaint
        return [self._least_like_the_failed()]

    def _take(self, name: str, measured: Any) -> None:
        """Take in what timing a config gave: milliseconds, the median first, or an error."""
        if isinstance(measured, Exception):
            self.fail(name, measured)
            return
        self.timings[self._configs[name]] = measured
        if math.isfinite(milliseconds := float(np.ravel(measured)[0])):
            self.tell(name, milliseconds / 1e3)
        else:
            super().fail(name, None)

    def choose(self, measure: Callable[[Any], Any]) -> str:
        """Time the configs that are worth it with `measure`, and name the one to launch.

        Raises:
            Exception: The kernel or the call has a mistake, or every config has failed.
        """
        start = time.perf_counter()
        while names := self._next():
            for name in names:
                self._take(name, measure(self._configs[name]))
        best = self.best() if self._remaining else None
        self.seconds += time.perf_counter() - start
        # What is left may have failed only in an earlier run or in the timer, so it gets a launch.
        best = best or next((name for name in self._configs if not self.errors.get(name)), None)
        if best is None:
            raise next(filter(None, self.errors.values()))
        return best

    def fail(self, name: str, error: Exception | None) -> None:
        """Note that a config did not launch. An error that is no config's fault is raised."""
        if error is not None and not isinstance(error, _OF_A_CONFIG):
            raise error
        super().fail(name, error)
        self.timings[self._configs[name]] = _FAILED


_QUANTILES = (0.5, 0.2, 0.8)  # Triton asks `do_bench` for these, and goes by the first.

_Arguments = Mapping[str, Any]


_TRITONS_FILE = triton.runtime.autotuner.__file__


def _unnamed_kernel() -> None:
    """Stand in for the Python function that Triton expects at the bottom of every kernel."""


class LearningAutotuner(triton.runtime.Autotuner):
    """A Triton kernel that `autotune` has decorated.

    Hooks, pruning and `warmup` are inherited, so they behave just as in the installed Triton.

    Attributes:
        timings_folder: Where the timings of the latest new key are kept, or None.
    """

    def __init__(
        self, fn: Any, configs: Any, ours: Options, *arguments: Any, **options: Any
    ) -> None:
        self._of_thread = threading.local()
        function = next(filter(inspect.isfunction, wrappers_of(fn)), _unnamed_kernel)
        super().__init__(function, fn.arg_names, as_configs(configs), *arguments, **options)
        self.fn = fn
        self.timings_folder: Path | None = None
        self._learners: dict[object, Learner] = {}
        self._lock = threading.RLock()
        self._options, self._constraints = ours, ours.constraints
        if self._constraints:
            space = Space(tuple(map(Dimension, (*self.keys, DTYPES))))
            possible(self._constraints, space, with_settings(self.configs))
            # Triton prunes by this first, so `perf_model` and `warmup` see only valid configs.
            users: Any = vars(self)["early_config_prune"]
            self.early_config_prune = partial(self._valid_configs, users)

    def _problem(self, named: _Arguments) -> dict[str, Any]:
        problem = {name: dimension_value(named.get(name)) for name in self.keys}
        return problem | {DTYPES: dtypes_of(named)}

    def _valid_configs(
        self, prune: Any, configs: Sequence[Any], positional: _Arguments, /, **kwargs: Any
    ) -> list[Any]:
        """Return the configs that meet the constraints, after any `prune` of the user's."""
        configs = list(prune(configs, positional, **kwargs) if prune else configs)
        return valid_configs(self._constraints, self._problem({**positional, **kwargs}), configs)

    @property
    def nargs(self) -> _Arguments | None:
        """The positional arguments, by name, of this thread's launch while it lasts."""
        return getattr(self._of_thread, "nargs", None)

    @nargs.setter
    def nargs(self, arguments: _Arguments | None) -> None:
        self._of_thread.nargs = arguments

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Launch the kernel with the config for these arguments, choosing it first if need be."""
        # A program may put its own choice in place of Triton's, as vLLM can, and that then holds.
        inherited = triton.runtime.Autotuner.run
        if not hasattr(inherited, "__code__") or inherited.__code__.co_filename != _TRITONS_FILE:
            return super().run(*args, **kwargs)
        positional = self._of_thread.nargs = dict(zip(self.arg_names, args))  # noqa: B905 (Some come by keyword.)
        try:
            return self._run(positional | kwargs, args, kwargs)
        finally:
            self._of_thread.nargs = None

    def _run(self, named: _Arguments, args: Sequence[Any], kwargs: _Arguments) -> Any:
        if len(self.configs) == 1 and not self._constraints:
            return self._launch(self.configs[0], args, kwargs)
        key = (
            *[named[name] for name in self.keys if name in named],
            *[str(x.dtype) for x in named.values() if hasattr(x, "dtype")],
        )
        if (config := self.cache.get(key)) is not None:
            return self._launch(config, args, kwargs)
        with self._lock:
            if key in self.cache:  # Another thread has chosen meanwhile.
                return self._launch(self.cache[key], args, kwargs)
            return self._run_new_key(key, named, args, kwargs)

    def _launch(self, config: Any, args: Sequence[Any], kwargs: _Arguments) -> Any:
        self.best_config, settings = config, config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook(dict(zip(self.arg_names, args, strict=False), **kwargs, **settings))
        return self.fn.run(*args, **kwargs, **settings)

    def _pruned(self, kwargs: _Arguments) -> list[Any]:
        configs = list(self.prune_configs(kwargs))
        if twice := {name for config in configs for name in config.kwargs if name in kwargs}:
            raise ValueError(
                f"Conflicting meta-parameters: the call and the configs both set {sorted(twice)}"
            )
        return configs

    def _learner_for(self, problem: Key, kernels: KernelList) -> Learner:
        """Return the learner for this GPU and compiler, and keys with numbers in these places."""
        device = current_device()
        dimensions = tuple((name, type(value) is int) for name, value in problem.items())
        setting = dimensions, compiler_switches()
        if (device, setting) not in self._learners:
            folder = None
            if self.cache_results:
                folder = timings_folder(self.fn, self.base_fn.__name__, device, setting)
            own = Learner(
                self.base_fn.__name__, KernelList(()), [*problem], device, folder, self._options
            )
            self._learners[device, setting] = own
        self._learners[device, setting].extend(kernels)
        return self._learners[device, setting]

    def _time(self, config: Any, named: _Arguments, args: Sequence[Any], kwargs: _Arguments) -> Any:
        """Return what `do_bench` measures for a config, or the error that it fails with."""
        everything = {**named, **config.all_kwargs()}
        failures: list[Exception] = []

        def launch() -> None:
            if config.pre_hook is not None:
                config.pre_hook(everything)
            self.pre_hook(everything)
            failure = None
            try:
                self.fn.run(*args, **kwargs, **config.all_kwargs())
            except Exception as error:
                failures.append(failure := error)
                raise
            finally:
                self.post_hook(everything, exception=failure)

        try:
            return self.do_bench(launch, quantiles=_QUANTILES)
        except Exception as error:
            if error in failures or isinstance(error, triton.TritonError):
                return error
            raise  # The timer or a hook has failed, which says nothing about the config.

    def _run_new_key(
        self, key: tuple[Any, ...], named: _Arguments, args: Sequence[Any], kwargs: _Arguments
    ) -> Any:
        pruned = self._pruned(kwargs)
        if len(pruned) == 1 or kwargs.get("warmup"):  # A warm-up launches nothing to time.
            if len(pruned) == 1:
                self.cache[key] = pruned[0]
            return self._launch(pruned[0], args, kwargs)
        problem = self._problem(named)
        every = {id(config): config for config in (*self.configs, *pruned)}  # Pruning may invent.
        kernel_of = dict(zip(every, kernels_of(every.values()), strict=True))
        learner = self._learner_for(problem, KernelList(kernel_of.values()))
        configs = {kernel_of[id(config)].name: config for config in pruned}
        search = _Search(learner, problem, configs)

        while True:
            name = search.choose(lambda config: self._time(config, named, args, kwargs))
            config = configs[name]
            self.pre_hook({**named, **config.all_kwargs()}, reset_only=True)
            try:
                result = self._launch(config, args, kwargs)
                break
            except Exception as error:  # The pick may never have been compiled or timed.
                search.fail(name, error)
        search.record_failures(_must_recur)
        self.cache[key], self.timings_folder = config, learner.folder
        self._report(key, search)
        return result

    def _report(self, key: tuple[Any, ...], search: _Search) -> None:
        """Tell those who watch Triton's autotuner what was timed."""
        self.configs_timings, self.bench_time = search.timings, search.seconds
        knobs = triton.knobs.autotuning
        if knobs.print:
            print(
                f"mlp-select timed {len(search.timings)} of {len(self.configs)} configs of "
                f"{self.base_fn.__name__} at {key} in {search.seconds:.2f} s, and chose "
                f"{self.cache[key]}"
            )
        if listener := getattr(knobs, "listener", None):
            listener(
                fn=next((x for x in wrappers_of(self.fn) if hasattr(x, "src")), self.fn),
                key=key,
                best_config=self.cache[key],
                configs_timings=search.timings,
                duration=search.seconds if search.timings else None,
                cache_hit=not search.timings,
            )
