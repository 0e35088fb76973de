"""Plain checks of a parsed document, for the files that a pick has to read.

pydantic checks the settings of a fit, but importing it takes longer than loading a selector.
A check takes a value and its key path. It gives the value back in the form that we keep, or raises
an `InputError` with the path, what was expected and what was found.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn, TypeVar

from mlp_select.errors import InputError, quote

T = TypeVar("T")
Check = Callable[[object, str], T]


def _refuse(value: object, path: str, expected: str) -> NoReturn:
    raise InputError(f"{path} must be {expected}, found {quote(value)}")


def anything(value: object, path: str) -> object:
    return value


def text(value: object, path: str) -> str:
    return value if isinstance(value, str) else _refuse(value, path, "text")


def boolean(value: object, path: str) -> bool:
    return value if isinstance(value, bool) else _refuse(value, path, "true or false")


def whole(low: int, high: int) -> Check[int]:
    def check(value: object, path: str) -> int:
        if type(value) is not int or not low <= value <= high:
            _refuse(value, path, f"a whole number from {low} to {high}")
        return value

    return check


def number(value: object, path: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        _refuse(value, path, "a number")
    return float(value)


def real(low: float, high: float) -> Check[float]:
    def check(value: object, path: str) -> float:
        if not low <= number(value, path) <= high:
            _refuse(value, path, f"a number from {low:g} to {high:g}")
        return number(value, path)

    return check


def optional(inner: Check[T]) -> Check[T | None]:
    return lambda value, path: None if value is None else inner(value, path)


def items(inner: Check[T], length: int | None = None) -> Check[tuple[T, ...]]:
    """A list, of any length or of exactly `length`."""

    def check(value: object, path: str) -> tuple[T, ...]:
        if not isinstance(value, list | tuple) or length not in (None, len(value)):
            _refuse(value, path, "a list" if length is None else f"a list of {length}")
        return tuple([inner(item, f"{path}[{i}]") for i, item in enumerate(value)])

    return check


def values(inner: Check[T]) -> Check[dict[str, T]]:
    """A mapping from any text."""

    def check(value: object, path: str) -> dict[str, T]:
        if not isinstance(value, dict):
            _refuse(value, path, "a mapping")
        return {
            text(key, f"a key of {path}"): inner(x, f"{path}.{key}") for key, x in value.items()
        }

    return check


def record(
    make: Callable[..., T],
    fields: Mapping[str, Check[Any]],
    *,
    required: Collection[str] = (),
    closed: bool = False,
) -> Check[T]:
    """A mapping whose `fields` are passed to `make`. Other keys are faults only if `closed`."""

    def check(value: object, path: str) -> T:
        if not isinstance(value, dict):
            _refuse(value, path, "a mapping")
        start = f"{path}." if path else ""
        if missing := [key for key in required if key not in value]:
            raise InputError(f"{start}{missing[0]} is missing")
        if closed and (unknown := [key for key in value if key not in fields]):
            raise InputError(f"unknown key {start}{unknown[0]}")
        return make(**{x: fields[x](value[x], start + x) for x in value if x in fields})

    return check
