"""Describing a Python function or value in a way that is the same in the next run, if it is.

A function is its code, with the functions and the constants that it names. Line numbers and
comments do not count. Nor do the contents of a list, a dict or an array that it names, since those
are more often a program's state than its source.
"""

import dataclasses
import enum
import functools
import inspect
import numbers
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

# What is in these packages goes by its name. Their versions are recorded apart, or do not matter.
_KNOWN_PACKAGES = {"jax", "jaxlib", "flax", "numpy", "mlp_select", *sys.stdlib_module_names}
_KNOWN_PACKAGES -= {"__main__"}
_PLAIN = (type(None), numbers.Number, str, bytes, np.dtype, np.generic, enum.Enum, range)


def _is_known(module: object) -> bool:
    return str(module).partition(".")[0] in _KNOWN_PACKAGES


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _named_by(function: FunctionType) -> Iterator[object]:
    """Yield the outside values that a function names, also as attributes of a module."""
    names = list(dict.fromkeys(x for code in _codes(function.__code__) for x in code.co_names))
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            continue
    opened = set()
    for value in found:
        if not isinstance(value, ModuleType):
            yield value
        elif value not in opened and not _is_known(value.__name__):
            opened.add(value)
            found += [vars(value)[name] for name in names if name in vars(value)]


def _parts(value: Any) -> Iterator[object]:
    """Yield the values that make up one which is not plain."""
    if isinstance(value, tuple):
        yield from value
    elif isinstance(value, frozenset):
        yield from sorted(value, key=describe)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, tuple(sorted(value.keywords.items())))
    elif inspect.ismethod(value):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, FunctionType | type):
        yield f"{value.__module__}.{value.__qualname__}" if _is_known(value.__module__) else ""
        if isinstance(value, type) and not _is_known(value.__module__):
            yield from (x for x in (*value.__bases__, *vars(value).values()) if callable(x))
        elif isinstance(value, FunctionType):
            yield from _function_parts(value)
    elif (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
        yield wrapped  # This is a jitted function, or one with its own derivative.
    else:
        yield type(value)
        if dataclasses.is_dataclass(value):
            yield from (getattr(value, field.name, None) for field in dataclasses.fields(value))


def _function_parts(function: FunctionType) -> Iterator[object]:
    yield getattr(function, "__wrapped__", None)
    if _is_known(function.__globals__.get("__name__")):
        return
    for code in _codes(function.__code__):
        constants = tuple(x for x in code.co_consts if not isinstance(x, CodeType))
        yield code.co_code, code.co_names, constants
    yield function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
    yield from _named_by(function)


def _words(value: object, seen: dict[int, object]) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif id(value) not in seen:
        seen[id(value)] = value  # While it is held, no other object can get its id.
        for part in _parts(value):
            yield from _words(part, seen)
        if isinstance(value, tuple):  # Whether two equal tuples are one object is chance.
            del seen[id(value)]


def describe(value: object) -> str:
    """Return a text that tells a value from others. It holds no address.

    >>> one, same, other = (functools.partial(max, x) for x in (1, 1, 2))
    >>> describe(one) == describe(same) != describe(other)
    True
    """
    return " ".join(_words(value, {}))
