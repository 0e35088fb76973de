"""A base class for frozen dataclasses that are JAX pytrees, without importing JAX.

A program that only loads a selector and calls `select` should not wait for JAX. But it may import
JAX later and pass the selector straight to `jax.jit`, which leaves no moment to register a class.
JAX needs no registration for a named tuple, so a `Pytree` is one underneath. It has a single item,
since `"%s" % value` takes a longer tuple for several values. That item is another named tuple, of
the array fields and then a dict whose only key holds the other fields: JAX treats keys as static.
"""

import dataclasses
import sys
from abc import ABCMeta
from collections import namedtuple
from typing import TYPE_CHECKING, Any, ClassVar


class _Static:
    """The fields of a pytree that are not arrays.

    JAX reuses a trace when these compare equal. Annotations are compared only once they have
    mattered, which is when a trace has read them or JAX has copied them into a result.
    """

    def __init__(self, fields: dict[str, Any], annotations: dict[str, Any]) -> None:
        self.fields, self.annotations = fields, annotations
        self.annotations_matter = False

    def read_annotations(self) -> dict[str, Any]:
        self.annotations_matter = True
        return self.annotations

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Static) or self.fields != other.fields:
            return False
        matter = self.annotations_matter or other.annotations_matter
        return not matter or self.annotations == other.annotations

    def __hash__(self) -> int:
        return 0  # Each instance is alone in its dict, so a real hash would only cost time.


def is_traced(tree: object) -> bool:
    """Return whether a JAX transformation, such as `jit`, stands in for any of these arrays."""
    jax = sys.modules.get("jax")
    return jax is not None and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def _holds_results(arrays: object) -> bool:
    """Return whether the leaves are computed arrays, and not the stand-ins of a trace."""
    import jax

    leaves = jax.tree.leaves(arrays)
    return any(hasattr(x, "shape") and not isinstance(x, jax.core.Tracer) for x in leaves)


class _Contents:
    """The base of a pytree's only item, which prints as the pytree does."""

    owner: ClassVar[type["Pytree"]]

    def __repr__(self) -> str:
        return repr(self.owner._from_contents(self))


class _PytreeType(ABCMeta):
    def __call__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        # JAX rebuilds a named tuple by calling its class with the items.
        if len(args) == 1 and isinstance(args[0], _Contents):
            return cls._from_contents(args[0])
        draft = tuple.__new__(cls)  # A tuple's items are fixed before `__init__` can run.
        draft.__init__(*args, **kwargs)
        return cls._from_fields(vars(draft))


class Pytree(tuple, metaclass=_PytreeType):
    """A frozen dataclass whose leaves are the fields named in `_arrays`.

    A change in any other field makes `jax.jit` trace again, except in those named in
    `_annotations`, which no computation needs. Such a field must not have a class-level default.
    """

    _arrays: ClassVar[tuple[str, ...]]
    _annotations: ClassVar[tuple[str, ...]] = ()
    _fields = ("contents",)  # JAX recognises a named tuple by this attribute.
    _contents_type: ClassVar[type]
    contents: Any

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    def __init_subclass__(cls) -> None:
        items = namedtuple("items", (*cls._arrays, "static"))  # type: ignore[misc]
        cls._contents_type = type(f"{cls.__name__}Contents", (_Contents, items), {"owner": cls})

    @classmethod
    def _new(cls, fields: dict[str, Any], static: _Static) -> Any:
        contents = cls._contents_type(*(fields[name] for name in cls._arrays), {static: None})
        self = tuple.__new__(cls, [contents])
        vars(self).update(fields, contents=contents)
        return self

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Any:
        static = {x: y for x, y in fields.items() if x not in (*cls._arrays, *cls._annotations)}
        return cls._new(fields, _Static(static, {x: fields[x] for x in cls._annotations}))

    @classmethod
    def _from_contents(cls, contents: Any) -> Any:
        *arrays, (static,) = contents
        fields = dict(zip(cls._arrays, arrays, strict=True)) | static.fields
        if _holds_results(arrays):
            return cls._from_fields(fields | static.read_annotations())
        return cls._new(fields, static)

    if not TYPE_CHECKING:  # A type checker would take this for leave to read any attribute.

        def __getattr__(self, name: str) -> Any:
            """Give a traced pytree its annotations on request, and record that they matter."""
            if name not in self._annotations:
                return object.__getattribute__(self, name)
            (static,) = self.contents.static
            return static.read_annotations()[name]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the fields, because a cached value could make unpickling import JAX."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return type(self), tuple(getattr(self, field.name) for field in fields)
