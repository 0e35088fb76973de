"""Dataclasses that are pytrees, without importing JAX for it.

A program that only loads a selector and calls `select` should not wait for JAX. One that imports
JAX later may hand the selector straight to `jax.jit`, with no call to us in between. So a class is
registered at once if JAX is there, and otherwise at the end of JAX's own import.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

_waiting: list[tuple[type, tuple[str, ...]]] = []  # a class, and its fields that hold arrays


def _register_waiting() -> None:
    import jax

    while _waiting:
        cls, arrays = _waiting.pop()
        static = [field.name for field in dataclasses.fields(cls) if field.name not in arrays]
        jax.tree_util.register_dataclass(cls, data_fields=arrays, meta_fields=static)


class _AfterJax:
    """An entry of `sys.meta_path`. It leaves finding and running JAX to the other entries."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "jax" or not _waiting:
            return None
        specs = (x.find_spec(name, path, target) for x in sys.meta_path if x is not self)
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        run = spec.loader.exec_module

        def run_and_register(module: ModuleType) -> None:
            run(module)
            _register_waiting()

        loader: Any = copy.copy(spec.loader)  # some loaders serve many modules
        loader.exec_module = run_and_register
        spec.loader = loader
        return spec


_AFTER_JAX = _AfterJax()


def pytree(*arrays: str) -> Callable[[type[T]], type[T]]:
    """Make a dataclass a pytree whose children are the fields `arrays`. The rest is static."""

    def decorate(cls: type[T]) -> type[T]:
        _waiting.append((cls, arrays))
        if sys.modules.get("jax") is not None:
            _register_waiting()
        elif _AFTER_JAX not in sys.meta_path:
            sys.meta_path.insert(0, _AFTER_JAX)
        return cls

    return decorate
