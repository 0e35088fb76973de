"""One call of a JAX function: its arrays and static values, its key, and inputs to time it on."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from mlp_select import limits
from mlp_select.errors import InputError, option, quote
from mlp_select.exporters.triton_prune import DTYPES, dimension_value
from mlp_select.problems.space import Value
from mlp_select.tuning.autotuning.core import digest
from mlp_select.tuning.autotuning.identity import describe

T = TypeVar("T")

ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray, np.generic)
# JAX keeps these settings for each thread.
_OF_A_THREAD = (
    "default_device",
    "default_matmul_precision",
    "enable_x64",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
)


def _is_at_hand(leaf: Any) -> bool:
    """Return whether this process has all of an array's values."""
    return not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "is_fully_addressable", True)


def _static_value(value: Any) -> Value:
    """Return a static value as a dimension's. An object goes by a digest of what it is."""
    if value is None or isinstance(value, bool | int | float | str | np.number | np.dtype):
        return dimension_value(value)
    if jax.export.is_symbolic_dim(value):
        raise InputError(
            f"the size {value} is symbolic, and a config can only be chosen for a known one; "
            f"export with fixed shapes, or leave it out of {option('key')} and use a selector"
        )
    return f"{getattr(value, '__name__', type(value).__name__)} {digest(describe(value))[:8]}"


def _random(like: Any, rng: np.random.Generator, *, positive: bool) -> Any:
    """Return random values on the host. Wide integers are 0 or 1, since they may be indices."""
    shape, dtype = like.shape, like.dtype
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        keys = jax.random.split(jax.random.key(0, impl=dtype._impl), math.prod(shape))
        return keys.reshape(shape)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return rng.integers(
            8 if dtype.itemsize == 1 and dtype.kind != "b" else 2, size=shape
        ).astype(dtype)
    values = np.asarray(rng.standard_normal(shape, np.float32))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * rng.standard_normal(shape, np.float32)
    return (np.abs(values) if positive else values).astype(dtype)


def _is_constant(array: Any) -> bool:
    """Return whether all of many floats are the same, as a warm-up's are. Those hide errors."""
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return is_float and array.size > 1 and bool(array.min() == array.max())


@dataclass(frozen=True)
class Call:
    """The arguments of one call, flattened."""

    signature: inspect.Signature
    tree: Any  # The structure of `(args, kwargs)`.
    leaves: Sequence[Any]
    dynamic: Sequence[int]  # The positions of the leaves that a compiled program takes.

    def arguments(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments with these values in place of the dynamic leaves."""
        leaves = list(self.leaves)
        for position, value in zip(self.dynamic, values, strict=True):
            leaves[position] = value
        return self.tree.unflatten(leaves)

    def without_arrays(self) -> "Call":
        """Return this call with only its static values, so that it keeps no array alive."""
        leaves = [None if i in self.dynamic else x for i, x in enumerate(self.leaves)]
        return Call(self.signature, self.tree, leaves, self.dynamic)

    @cached_property
    def types(self) -> list[Any]:
        """The shape, the type and any explicit sharding of each dynamic leaf."""
        return [jax.typeof(self.leaves[position]) for position in self.dynamic]

    @property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in self.types]

    @property
    def is_traced(self) -> bool:
        return any(isinstance(leaf, jax.core.Tracer) for leaf in self.leaves)

    def _named_leaves(self, only: Collection[str] | None) -> Iterator[tuple[str, Any]]:
        """Yield each leaf with a name from its path. A dynamic one is only its shape and type."""
        args, kwargs = self.arguments(self.shapes)
        (bound := self.signature.bind(*args, **kwargs)).apply_defaults()
        for name, argument in bound.arguments.items():
            leaves = jax.tree.leaves_with_path(argument, is_leaf=lambda x: x is None)
            for path, leaf in leaves if only is None or name in only else ():
                words = re.findall(r"[A-Za-z0-9]+", jax.tree_util.keystr(path))
                yield "_".join([name, *words]), leaf

    def dimensions(self, only: Collection[str] | None = None) -> list[tuple[str, Value]]:
        """Return the size of each axis, the static values and the types, of these arguments."""
        found, dtypes = [], []
        for name, leaf in self._named_leaves(only):
            if isinstance(leaf, (jax.ShapeDtypeStruct, *ARRAYS)):
                found += [(f"{name}_{i}", _static_value(x)) for i, x in enumerate(leaf.shape)]
                dtypes.append(str(leaf.dtype))
            else:
                found.append((name, _static_value(leaf)))
        return [
            *found,
            (DTYPES, "/".join(dtypes if len(set(dtypes)) > 1 else dtypes[:1]) or "none"),
        ]

    def key(self, stated: Any) -> dict[str, Value]:
        """Return the problem that this call is, by the argument `key` of `autotune`."""
        if callable(stated):
            args, kwargs = self.tree.unflatten(self.leaves)
            if not isinstance(key := stated(*args, **kwargs), Mapping) or not key:
                raise InputError(
                    f"{option('key')} must return a dict such as {{'length': x.shape[0]}}, "
                    f"found {quote(key)}"
                )
            if arrays := [x for x, y in key.items() if isinstance(y, ARRAYS[:3])]:
                raise InputError(
                    f"{option('key')} gives an array for {arrays[0]}; it may use shapes, types and "
                    "static values"
                )
            return {name: _static_value(value) for name, value in key.items()}
        found = self.dimensions(stated)
        if len(found) <= limits.DIMENSIONS and len({x.casefold() for x, _ in found}) == len(found):
            return dict(found)
        # A large pytree has too many axes to learn from, so only its size is a number.
        elements = dimension_value(sum(x.size for x in self.types))
        return {"elements": elements, "arguments": f"digest {digest(found)}"}

    @cached_property
    def _mesh(self) -> Any:
        """The abstract mesh of the caller or of the arrays. It is empty if there is none."""
        meshes = (jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in self.types))
        return next((mesh for mesh in meshes if not mesh.empty), meshes[0])

    @cached_property
    def _own_shardings(self) -> list[Any]:
        arrays = (x for x in self.leaves if isinstance(x, jax.Array) and _is_at_hand(x))
        return [array.sharding for array in arrays if array.committed]

    @cached_property
    def device(self) -> Any:
        """The device of the arrays, or else the default one. A tracer does not tell its own."""
        if self._own_shardings:
            return min(self._own_shardings[0].device_set, key=lambda device: device.id)
        default = jax.config.values["jax_default_device"]
        return jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default

    @cached_property
    def _local_mesh(self) -> Any:
        """A mesh like the caller's, of this host's devices. With too few, each axis has one."""
        if (mesh := self._mesh).empty:
            return None
        own = [x.mesh for x in self._own_shardings if isinstance(x, NamedSharding)]
        if own and not mesh.manual_axes:
            return own[0]
        devices = jax.local_devices(backend=self.device.platform)
        sizes = mesh.axis_sizes if mesh.size <= len(devices) else (1,) * len(mesh.axis_sizes)
        types = tuple(AxisType.Auto if x == AxisType.Manual else x for x in mesh.axis_types)
        return jax.make_mesh(sizes, mesh.axis_names, types, devices=devices[: math.prod(sizes)])

    def outside_the_trace(self, job: Callable[[], T]) -> T:
        """Return what `job` does, where JAX computes at once even if the caller is being traced."""
        if self._mesh.empty:
            with jax.core.eval_context():
                return job()
        settings = {name: jax.config.values[f"jax_{name}"] for name in _OF_A_THREAD}

        def in_a_thread() -> T:  # Only another thread can leave the caller's mesh behind.
            with ExitStack() as stack:
                for name, value in settings.items():
                    stack.enter_context(getattr(jax, name)(value))
                stack.enter_context(jax.set_mesh(self._local_mesh))
                return job()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(in_a_thread).result()

    def of_values(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        """Return `function` as one of the dynamic leaves alone."""
        bare = self.without_arrays()

        def flat(*values: Any) -> Any:
            args, kwargs = bare.arguments(values)
            return function(*args, **kwargs)

        flat.__name__ = name  # A profile shows the program by this.
        return flat

    def on_each_shard(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Put a function under a `shard_map` like the caller's. Each device gets the same shard."""
        if not (axes := set(self._mesh.manual_axes)):
            return function
        whole = PartitionSpec()
        return jax.shard_map(
            function, in_specs=whole, out_specs=whole, axis_names=axes, check_vma=False
        )

    def inputs(self, stated: Any, *, positive: bool = False) -> list[Any]:
        """Return a value for each dynamic leaf: the caller's if that will do, or a random one.

        `stated` is the argument `inputs` of `autotune`. Call this outside the trace.
        """
        rng, mesh, values = np.random.default_rng(0), self._local_mesh, []

        def placed(value: Any, like: Any, leaf: Any) -> Any:
            value = value if isinstance(value, ARRAYS) else np.asarray(value, like.dtype)
            if like.weak_type and not like.shape:
                return value.item()
            if isinstance(leaf, jax.Array) and _is_at_hand(leaf):
                return jax.device_put(value, leaf.sharding if leaf.committed else None)
            if mesh is not None:
                return jax.device_put(
                    value, NamedSharding(mesh, PartitionSpec(*like.sharding.spec))
                )
            return jax.device_put(value, self.device if self._own_shardings else None)

        leaves = [self.leaves[position] for position in self.dynamic]
        for leaf, like in zip(leaves, self.types, strict=True):
            will_do = _is_at_hand(leaf) and not (isinstance(leaf, ARRAYS) and _is_constant(leaf))
            values.append(
                placed(leaf if will_do else _random(like, rng, positive=positive), like, leaf)
            )
        if stated is None:
            return values
        return list(map(placed, self._with_stated(values, stated), self.types, leaves))

    def _with_stated(self, values: Sequence[Any], stated: Any) -> list[Any]:
        args, kwargs = self.arguments(values)
        given = stated(*args, **kwargs) if callable(stated) else stated
        bound = self.signature.bind(*args, **kwargs)
        if not isinstance(given, Mapping):
            listed = given if isinstance(given, tuple | list) else [given]
            given = dict(zip(self.signature.parameters, listed, strict=False))
        if unknown := given.keys() - bound.arguments.keys():
            raise InputError(f"{option('inputs')} gives {min(unknown)}, which the call does not")
        by_position = [given.get(x, y) for x, y in zip(bound.arguments, args, strict=False)]
        by_name = {name: given.get(name, value) for name, value in kwargs.items()}
        leaves, tree = jax.tree.flatten(((*by_position, *args[len(by_position) :]), by_name))
        found = [leaves[i] for i in self.dynamic] if tree == self.tree else []
        made, wanted = (
            [f"{x.dtype}{list(x.shape)}" for x in y] for y in (map(jax.typeof, found), self.types)
        )
        if made != wanted:
            raise InputError(
                f"{option('inputs')} must give arrays like the call's, which are "
                f"{', '.join(wanted)}; found {', '.join(made) or 'another structure'}"
            )
        return found
