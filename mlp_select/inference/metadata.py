"""Typed entries that travel with a selector: its provenance, and the user's own."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mlp_select.errors import InputError, quote, within
from mlp_select.gemm.sizes import INT64_MAX

# Checked by hand, since importing pydantic would take longer than loading a selector.
# In the order in which they are tried for a value whose type is not given.
_TYPES = ("bool", "string", "s64", "f32", "s64[]", "f32[]")
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "bool": (bool, np.bool_),
    "string": (str,),
    "s64": (int, np.integer),
    "f32": (int, float, np.integer, np.floating),
}
_FLOAT32_LIMIT = 2.0**128 - 2.0**103  # from here up, a number rounds to infinity


class Entry(NamedTuple):
    type: str
    value: Any  # a bool, str, int or float, or a tuple of ints or floats, as `type` says


def _has_type(value: object, type: str) -> bool:
    if type.endswith("[]"):
        items = value.tolist() if isinstance(value, np.ndarray) else value
        return isinstance(items, list | tuple) and all(_has_type(x, type[:-2]) for x in items)
    if isinstance(value, _PYTHON_TYPES["bool"]):  # which Python counts as an int
        return type == "bool"
    return isinstance(value, _PYTHON_TYPES[type])


def _in_range(value: Any, type: str) -> bool:
    if type.endswith("[]"):
        return all(_in_range(x, type[:-2]) for x in value)
    number = value.item() if isinstance(value, np.generic) else value
    if type == "s64":
        return -INT64_MAX - 1 <= number <= INT64_MAX
    return type != "f32" or abs(number) < _FLOAT32_LIMIT


def _plain(value: Any, type: str) -> object:
    """As Python's own immutable types, and rounded to what `type` holds."""
    if type.endswith("[]"):
        return tuple(_plain(x, type[:-2]) for x in value)
    return float(np.float32(value)) if type == "f32" else _PYTHON_TYPES[type][0](value)


def _entry(name: str, value: object, type: str | None) -> Entry:
    if not isinstance(name, str) or not name:
        raise TypeError(f"a metadata name must be text, found {quote(name)}")
    if type is not None and type not in _TYPES:
        raise TypeError(f"{name}: the type must be one of {', '.join(_TYPES)}, found {quote(type)}")
    found = next((x for x in ([type] if type else _TYPES) if _has_type(value, x)), None)
    if found is None:
        raise TypeError(f"{name}: {quote(value)} is not {type or 'of a metadata type'}")
    if not _in_range(value, found):
        raise TypeError(f"{name}: {quote(value)} is out of range for {found}")
    return Entry(found, _plain(value, found))


def _value_and_type(given: object) -> tuple[object, str | None]:
    return (given.value, given.type) if isinstance(given, Entry) else (given, None)


class Metadata(Mapping[str, Entry]):
    """An immutable mapping from names to `(type, value)`.

    The types are s64, s64[], f32, f32[], string and bool. Reading or setting an entry as another
    type than it has raises `TypeError`.

    >>> metadata = Metadata().set("cu_count", 304).set("clock_ghz", 2, "f32")
    >>> metadata.read("clock_ghz", "f32")
    2.0
    >>> metadata.read("cu_count", "string")
    Traceback (most recent call last):
    TypeError: cu_count is s64, not string
    >>> Metadata.from_json(metadata.to_json()) == metadata
    True
    """

    def __init__(self, values: Mapping[str, object] | None = None) -> None:
        """Entries for plain values, each with the type that it has."""
        self._entries = {
            name: _entry(name, *_value_and_type(given)) for name, given in (values or {}).items()
        }

    def set(self, name: str, value: object, type: str | None = None) -> "Metadata":
        """A copy with this entry. A new entry without `type` takes that of its value."""
        if name in self:
            type = type or self[name].type
            self.read(name, type)
        return Metadata({**self, name: _entry(name, value, type)})

    def update(self, values: Mapping[str, object]) -> "Metadata":
        """A copy with each of these plain values or entries `set`."""
        metadata = self
        for name, value in values.items():
            metadata = metadata.set(name, *_value_and_type(value))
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
    def from_dict(cls, stored: object) -> "Metadata":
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
        """An object with `{"type": ..., "value": ...}` for each name."""
        return json.dumps(self.to_dict(), indent=2)

    @classmethod
    def from_json(cls, text: str) -> "Metadata":
        """The inverse of `to_json`. Raises `InputError` for anything else."""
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
