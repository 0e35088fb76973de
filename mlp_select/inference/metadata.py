"""Typed entries that travel with a selector: its provenance, and the user's own."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mlp_select.errors import InputError, quote, within


def _s64(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError
    return int(np.int64(int(value)))


def _f32(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError
    with np.errstate(over="ignore"):
        rounded = float(np.float32(value))
    if not math.isfinite(rounded):
        raise OverflowError
    return rounded


def _exactly(*kinds: type) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if not isinstance(value, kinds):
            raise TypeError
        return kinds[0](value)

    return convert


def _array_of(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda values: tuple(map(convert, _exactly(list, tuple, np.ndarray)(values)))


# In the order in which they are tried for a value whose type is not given.
_TYPES: dict[str, Callable[[Any], Any]] = {
    "bool": _exactly(bool, np.bool_),
    "string": _exactly(str),
    "s64": _s64,
    "f32": _f32,
    "s64[]": _array_of(_s64),
    "f32[]": _array_of(_f32),
}


class Entry(NamedTuple):
    type: str
    value: Any


def _entry(name: str, value: Any, type: str | None) -> Entry:
    if not isinstance(name, str) or not name:
        raise TypeError(f"a metadata name must be text, found {quote(name)}")
    if type is not None and (not isinstance(type, str) or type not in _TYPES):
        raise TypeError(f"{name}: the type must be one of {', '.join(_TYPES)}, found {quote(type)}")
    for candidate in [type] if type else _TYPES:
        try:
            return Entry(candidate, _TYPES[candidate](value))
        except TypeError:
            continue
        except OverflowError:
            raise TypeError(f"{name}: {quote(value)} is out of range for {candidate}") from None
    raise TypeError(f"{name}: {quote(value)} is not {type or 'of a metadata type'}")


class Metadata(Mapping[str, Entry]):
    """An immutable mapping from names to `(type, value)`.

    The types are s64, s64[], f32, f32[], string and bool. Reading or setting an entry as another
    type than it has raises `TypeError`.

    >>> metadata = Metadata().set("cu_count", 304).set("clock_ghz", 2, "f32")
    >>> metadata.read("clock_ghz", "f32")
    2.0
    """

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        """Entries for plain values, each with the type that it has."""
        self._entries = {
            name: _entry(name, *((v.value, v.type) if isinstance(v, Entry) else (v, None)))
            for name, v in (values or {}).items()
        }

    def set(self, name: str, value: Any, type: str | None = None) -> "Metadata":
        """A copy with this entry. A new entry without `type` takes that of its value."""
        if name in self:
            type = type or self[name].type
            self.read(name, type)
        return Metadata({**self, name: _entry(name, value, type)})

    def update(self, values: Mapping[str, Any]) -> "Metadata":
        """A copy with each of these plain values or entries `set`."""
        metadata = self
        for name, value in values.items():
            typed = (value.value, value.type) if isinstance(value, Entry) else (value,)
            metadata = metadata.set(name, *typed)
        return metadata

    def read(self, name: str, type: str) -> Any:
        """The value of an entry, which must have this type."""
        if self[name].type != type:
            raise TypeError(f"{name} is {self[name].type}, not {type}")
        return self[name].value

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"type": type, "value": list(value) if isinstance(value, tuple) else value}
            for name, (type, value) in self.items()
        }

    @classmethod
    def from_dict(cls, stored: Any) -> "Metadata":
        """The inverse of `to_dict`. Raises `InputError` for anything else."""
        if not isinstance(stored, dict):
            raise InputError(f"metadata must be a mapping, found {quote(stored)}")
        entries = {}
        for name, entry in stored.items():
            if not isinstance(entry, dict) or set(entry) != {"type", "value"}:
                raise InputError(f"metadata.{name} must have exactly the keys type and value")
            try:
                entries[name] = _entry(name, entry["value"], str(entry["type"]))
            except TypeError as error:
                raise InputError(f"metadata.{error}") from None
        return cls(entries)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    @classmethod
    def from_json(cls, text: str) -> "Metadata":
        with within("metadata JSON"):
            try:
                stored = json.loads(text)
            except ValueError as error:
                raise InputError(str(error)) from None
        return cls.from_dict(stored)

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        entries = (f"{name}: {type} = {value!r}" for name, (type, value) in self.items())
        return f"Metadata({', '.join(entries)})"
