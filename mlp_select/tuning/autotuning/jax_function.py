"""A JAX function that `autotune` has decorated. It picks a config when it meets new arguments.

Under a trace it then calls the function with that config, so nothing of ours is compiled.
"""

import inspect
import os
import platform
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial, update_wrapper
from pathlib import Path
from types import MethodType
from typing import Any, NamedTuple

import jax
import numpy as np

from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.exporters.triton_prune import meets_constraints
from mlp_select.files.cache import cache_folder
from mlp_select.problems.constraints import possible
from mlp_select.problems.kernel_list import Grid, Kernels, as_kernels
from mlp_select.problems.problem_type import Device
from mlp_select.problems.space import Space
from mlp_select.tuning.autotuning.core import (
    Key,
    KeySearch,
    Learner,
    Options,
    digest,
    folder_name,
)
from mlp_select.tuning.autotuning.identity import describe
from mlp_select.tuning.autotuning.jax_call import ARRAYS, Call
from mlp_select.tuning.autotuning.jax_trial import Checks, Trial
from mlp_select.tuning.timings_file import OwnFile

_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_COMPILER_SETTINGS = ("jax_default_matmul_precision", "jax_enable_x64")
_MOST_KNOWN = 4096  # Past this many kinds of call, the oldest is forgotten and chosen again.
_flatten = jax.tree_util.default_registry.flatten


@cache
def _processor() -> str:
    """Return the model of this machine's CPU, of which JAX says only that it is one."""
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(x for x in lines if x.startswith("model name")).partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _described(device: Any) -> Device:
    if device.platform == "cpu":
        return Device("cpu", _processor(), os.cpu_count())
    return Device(device.platform, device.device_kind, getattr(device, "core_count", None))


def _compiler(device: Any) -> tuple[object, ...]:
    """Return the versions and the settings of this moment that change the machine code."""
    versions = jax.__version__, jax.lib.__version__, device.client.platform_version
    variables = [sorted(os.environ.get(name, "").split()) for name in _COMPILER_VARIABLES]
    return versions, variables, [jax.config.values[name] for name in _COMPILER_SETTINGS]


def _agreed(question: str, choose: Callable[[], str]) -> str:
    """Return the answer of whichever host of the job has one first.

    No host waits for another, so they may meet their keys in any order, or only some of them.
    """
    from jax._src.distributed import global_state  # JAX has no public name for its job's store.

    store: Any = global_state.client
    entry = f"mlp-select/{question}"
    with suppress(jax.errors.JaxRuntimeError):  # There is no answer yet.
        return store.key_value_try_get(entry)
    own = choose()
    with suppress(jax.errors.JaxRuntimeError):  # Another host has answered meanwhile.
        store.key_value_set(entry, own)
    return store.key_value_try_get(entry)


class _Checked:
    """The pairs of call and config that have given a right result, in this run or an earlier one.

    The tuner may pick a config without timing it, and one key may stand for many calls.
    """

    def __init__(self, folder: Path | None) -> None:
        self._digests: set[str] = set()
        self._folder = folder and folder / "checked"
        self._file = self._folder and OwnFile(self._folder, "{}.txt")
        with suppress(OSError):
            for path in self._folder.glob("*.txt") if self._folder else ():
                self._digests.update(path.read_text(errors="replace").split())

    def has(self, call: Call, name: str) -> bool:
        return digest((call.dimensions(), name)) in self._digests

    def add(self, call: Call, name: str) -> None:
        if (entry := digest((call.dimensions(), name))) not in self._digests:
            self._digests.add(entry)
            with suppress(OSError):  # The next run then checks again.
                if self._folder and self._file:
                    self._folder.mkdir(parents=True, exist_ok=True)
                    self._file.append(f"{entry}\n".encode())


class _Known(NamedTuple):
    """How to serve calls with one structure, and the same shapes, types and static values."""

    config: dict[str, Any]
    program: Callable[..., Any] | None  # It takes the dynamic leaves. None calls the function.
    dynamic: Sequence[int] | None  # The positions of those leaves, or None if all are.


def _has_state(arguments: object) -> bool:
    """Return whether arguments hold Flax variables, whose updates a plain `jit` would lose."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return False
    leaves = jax.tree.leaves(arguments, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return any(isinstance(leaf, nnx.Variable) for leaf in leaves)


def _without(signature: inspect.Signature, grid: Grid, name: str) -> inspect.Signature:
    """Return a function's signature without the parameters that a config sets."""
    parameters = signature.parameters
    by_name = [
        x
        for x, own in parameters.items()
        if own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY)
    ]
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    if not takes_any and (unknown := [x for x in grid.settings if x not in by_name]):
        raise InputError(
            f"{name} has no keyword argument {unknown[0]}, which its configs set; "
            f"it takes {first_few(by_name, 30) or 'none'}"
        )
    return signature.replace(
        parameters=[y for x, y in parameters.items() if x not in grid.settings]
    )


class TunedFunction:
    """A JAX function whose keyword arguments are chosen for each call.

    Attributes:
        fn: The function itself, which takes a config as keyword arguments.
        best_config: The config of the latest call, or None before the first.
        timings_folder: Where the timings of the latest new key are kept, or None.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        configs: Kernels,
        key: Any,
        options: Options,
        checks: Checks,
        *,
        cache_results: bool,
    ) -> None:
        update_wrapper(self, fn, updated=())
        self._name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
        self.__name__ = self._name
        if not isinstance(grid := as_kernels(configs), Grid):
            raise InputError(
                f"the configs of {self._name} must be a dict with a list of values for each "
                f"keyword argument, or a list of dicts; found the name {quote(grid[0].name)}"
            )
        # `jax.jit` and `inspect` find the static arguments by name, through this signature.
        self.__signature__ = _without(inspect.signature(fn), grid, self._name)
        if key is not None and not callable(key):
            key = [key] if isinstance(key, str) else key
            if not isinstance(key, Sequence) or not set(key) <= set(self.__signature__.parameters):
                raise InputError(
                    f"{option('key')} must be a function that returns the dimensions, or some of "
                    f"the arguments {', '.join(self.__signature__.parameters)}; found {key!r}"
                )
        self.fn, self._grid, self._key = fn, grid, key
        self._options, self._checks, self._cache_results = options, checks, cache_results
        # What `jax.jit` was told, if it has wrapped the function and can take its configs.
        self._jit = getattr(fn, "_jit_info", None)
        is_static = self._jit is not None and set(grid.settings) <= set(self._jit.static_argnames)
        self._body = fn if self._jit is None or is_static else fn.__wrapped__  # type: ignore[attr-defined]
        self.best_config: dict[str, Any] | None = None
        self.timings_folder: Path | None = None
        self._known: dict[object, _Known] = {}
        self._learners: dict[object, tuple[Learner, _Checked]] = {}
        self._lock = threading.RLock()

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = _flatten((args, kwargs))
        try:  # This is the usual call outside `jit`, with only JAX's arrays.
            known = self._known.get((tree, *[(x.shape, x.dtype, x.sharding) for x in leaves]))
        except (AttributeError, TypeError):
            known = None
        known = known or self._find(tree, leaves)
        self.best_config = known.config
        if known.program is None:
            return self._body(*args, **kwargs, **known.config)
        return known.program(
            *(leaves if known.dynamic is None else [leaves[i] for i in known.dynamic])
        )

    def _dynamic(self, tree: Any, leaves: Sequence[Any]) -> list[int]:
        """Return the positions of the arrays, and of the numbers that its own `jit` traces."""
        if self._jit is None or all(isinstance(x, ARRAYS) for x in leaves):
            return [i for i, leaf in enumerate(leaves) if isinstance(leaf, ARRAYS)]
        args, kwargs = tree.unflatten(range(len(leaves)))
        static = [x for i, x in enumerate(args) if {i, i - len(args)} & {*self._jit.static_argnums}]
        static += [x for name, x in kwargs.items() if name in self._jit.static_argnames]
        traced = set(range(len(leaves))) - set(jax.tree.leaves(static))
        return [i for i in sorted(traced) if isinstance(leaves[i], (*ARRAYS, int, float, complex))]

    def _find(self, tree: Any, leaves: Sequence[Any]) -> _Known:
        dynamic, parts = self._dynamic(tree, leaves), []
        for position, leaf in enumerate(leaves):
            if position not in dynamic:
                parts.append((type(leaf), leaf))
            elif isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
                parts.append((leaf.shape, leaf.dtype, leaf.sharding))  # type: ignore[arg-type]
            else:
                where = jax.config.jax_default_device  # type: ignore[attr-defined]
                parts.append((jax.typeof(leaf), isinstance(leaf, jax.core.Tracer), where, None))  # type: ignore[arg-type]
        try:
            if (known := self._known.get(kind := (tree, *parts))) is not None:
                return known
        except TypeError as error:
            raise InputError(
                f"{self._name} takes arrays, pytrees of them, and static values that can be "
                f"hashed; found an {error}"
            ) from None
        with self._lock:
            if kind not in self._known:  # Another thread may have chosen meanwhile.
                known = self._choose(Call(self.__signature__, tree, leaves, dynamic))
                if len(self._known) >= _MOST_KNOWN:
                    del self._known[next(iter(self._known))]
                self._known[kind] = known
            return self._known[kind]

    @cached_property
    def _source(self) -> tuple[object, ...]:
        """What decides which configs are right and fast, beside the device and the compiler."""
        return describe(self.fn), describe(self._checks.reference), self._checks.rtol

    def _learner_for(self, key: Key, call: Call) -> tuple[Learner, _Checked]:
        """Return what is known on this device, of keys with numbers in these places."""
        device = _described(call.device)
        dimensions = [(name, type(value) is int) for name, value in key.items()]
        facts = [*self._source, device.label, dimensions, _compiler(call.device)]
        if (name := folder_name(self._name, device, facts)) not in self._learners:
            root = cache_folder() if self._cache_results else None
            folder = root and root / "timings" / name
            learner = Learner(self._name, self._grid, [*key], device, folder, self._options)
            self._learners[name] = learner, _Checked(folder)
        return self._learners[name]

    def _valid(self, key: Key) -> np.ndarray:
        """Return the positions of the configs that meet the constraints at a key."""
        space, constraints = Space.of([*key], [(*key.values(),)]), self._options.constraints
        possible(constraints, space, self._grid)
        return np.flatnonzero(meets_constraints(constraints, key, self._grid))

    def _check_arguments(self, call: Call) -> None:
        args, kwargs = call.tree.unflatten(call.leaves)
        if given := [name for name in kwargs if name in self._grid.settings]:
            raise InputError(
                f"{given[0]} is set by the configs of {self._name}; to choose it yourself, call "
                f"{self._name}.fn"
            )
        self.__signature__.bind(*args, **kwargs)
        if any(isinstance(leaf, jax.Ref) for leaf in call.leaves):
            raise InputError(f"{self._name} takes arrays, and no `Ref`, which timing would change")

    def _choose(self, call: Call) -> _Known:
        self._check_arguments(call)
        key, programs = call.key(self._key), dict[int, Any]()
        valid, (learner, checked) = self._valid(key), self._learner_for(key, call)

        def program_of(name: str) -> Any:
            if (position := self._grid.position(name)) not in programs:
                configured = partial(self._body, **self._grid.config(position))
                programs[position] = jax.jit(
                    call.on_each_shard(call.of_values(configured, self._name))
                )
            return programs[position]

        def by_trial() -> str:
            if len(valid) == 1 and self._checks.reference is None:
                return self._grid[valid[0]].name
            search = KeySearch(learner, key, lambda name: self._grid.position(name) in valid)
            trial = Trial(self._name, program_of, self._grid, valid, call, self._checks, search)
            name = call.outside_the_trace(partial(trial.choose, partial(checked.has, call)))
            if trial.has_checked(name):
                checked.add(call, name)
            trial.record_failures()
            self.timings_folder = learner.folder
            return name

        name = (
            _agreed(self._question(call, key), by_trial)
            if jax.distributed.is_initialized()
            else by_trial()
        )
        config = self._grid.config(self._grid.position(name))
        is_jitted = self._jit is not None and self._body is self.fn
        if call.is_traced or is_jitted or _has_state(call.tree.unflatten(call.leaves)):
            return _Known(config, None, None)
        dynamic = None if len(call.dynamic) == len(call.leaves) else call.dynamic
        return _Known(config, program_of(name), dynamic)

    def _question(self, call: Call, key: Key) -> str:
        """Return a text that is the same on every host that makes this call."""
        columns = [(x, y.values, digest(y.codes.tobytes())) for x, y in self._grid.settings.items()]
        # The source is left out, since it may name a constant such as the host's rank.
        name = getattr(self, "__module__", ""), getattr(self, "__qualname__", self._name)
        return digest((name, columns, self._options.constraints, key, call.dimensions()))
