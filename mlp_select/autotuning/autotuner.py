"""Triton's autotuner, with a `Tuner` in place of its exhaustive search."""

import inspect
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import triton

from mlp_select.autotuning.identity import (
    compiler_switches,
    current_device,
    layers_of,
    timings_folder,
)
from mlp_select.autotuning.key_search import KeySearch
from mlp_select.autotuning.learner import Learner, kernels_of
from mlp_select.exporters.triton_keys import DTYPES, dimension_value, dtypes_of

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

    def __init__(self, fn: Any, configs: Any, *arguments: Any, **options: Any) -> None:
        self._of_thread = threading.local()
        function = next(filter(inspect.isfunction, layers_of(fn)), _unnamed_kernel)
        super().__init__(function, fn.arg_names, list(configs or ()), *arguments, **options)
        self.fn = fn
        self.timings_folder: Path | None = None
        self._learners: dict[object, Learner] = {}
        self._lock = threading.RLock()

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
        if len(self.configs) == 1:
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

    def _learner_for(self, problem: Mapping[str, object]) -> Learner:
        """Return the learner for this GPU and compiler, and keys with numbers in these places."""
        device = current_device()
        dimensions = tuple((name, type(value) is int) for name, value in problem.items())
        setting = dimensions, compiler_switches()
        if (device, setting) not in self._learners:
            folder = None
            if self.cache_results:
                folder = timings_folder(self.fn, self.base_fn.__name__, device, setting)
            self._learners[device, setting] = Learner([*problem], device, folder)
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
        problem = {name: dimension_value(named.get(name)) for name in self.keys}
        problem[DTYPES] = dtypes_of(named)
        every = {id(config): config for config in (*self.configs, *pruned)}  # Pruning may invent.
        kernel_of = dict(zip(every, kernels_of(every.values()), strict=True))
        learner = self._learner_for(problem)
        learner.add(kernel_of.values())
        configs = {kernel_of[id(config)].name: config for config in pruned}
        search = KeySearch(learner, problem, configs)

        while True:
            name = search.choose(lambda config: self._time(config, named, args, kwargs))
            config = configs[name]
            self.pre_hook({**named, **config.all_kwargs()}, reset_only=True)
            try:
                result = self._launch(config, args, kwargs)
                break
            except Exception as error:  # The pick may never have been compiled or timed.
                search.fail(name, error)
        search.record_failures()
        self.cache[key], self.timings_folder = config, learner.folder
        self._report(key, search)
        return result

    def _report(self, key: tuple[Any, ...], search: KeySearch) -> None:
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
                fn=next((x for x in layers_of(self.fn) if hasattr(x, "src")), self.fn),
                key=key,
                best_config=self.cache[key],
                configs_timings=search.timings,
                duration=search.seconds if search.timings else None,
                cache_hit=not search.timings,
            )
