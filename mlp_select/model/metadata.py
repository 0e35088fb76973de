"""Typed entries that are stored with a selector: where it came from, and the user's own."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mlp_select.errors import InputError, quote, within
from mlp_select.files.checks import anything, record, text, values
from mlp_select.problems.sizes import INT64_MAX

# A value whose type is not given gets the first of these that it fits.
_TYPES = ("bool", "string", "s64", "f32", "s64[]", "f32[]")
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "bool": (bool, np.bool_),
    "string": (str,),
    "s64": (int, np.integer),
    "f32": (int, float, np.integer, np.floating),
}
_FLOAT32_LIMIT = 2.0**128 - 2.0**103  # From here up, a number rounds to infinity.


class Entry(NamedTuple):
    """A value of the metadata, with the name of its type. A list is held as a tuple."""

    type: str
    value: Any


def _has_type(value: object, type: str) -> bool:
    if type.endswith("[]"):
        items = value.tolist() if isinstance(value, np.ndarray) else value
        return isinstance(items, list | tuple) and all(_has_type(x, type[:-2]) for x in items)
    if isinstance(value, _PYTHON_TYPES["bool"]):  # Python would count it as an int too.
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
    """Return a value in Python's own immutable types, rounded to what `type` holds."""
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

    The types are s64, s64[], f32, f32[], string and bool.

    Args:
        values: The first entries. Each gets the type that its value has.

    Raises:
        TypeError: A value has none of the types, or an entry is read or set as another type than
            it has.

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
        self._entries = {
            name: _entry(name, *_value_and_type(given)) for name, given in (values or {}).items()
        }

    def set(self, name: str, value: object, type: str | None = None) -> "Metadata":
        """Return a copy with this entry. Without `type`, a new entry takes that of its value."""
        if name in self:
            type = type or self[name].type
            self.read(name, type)
        return Metadata({**self, name: _entry(name, value, type)})

    def update(self, values: Mapping[str, object]) -> "Metadata":
        """Return a copy in which each of these plain values or entries is set."""
        metadata = self
        for name, value in values.items():
            metadata = metadata.set(name, *_value_and_type(value))
        return metadata

    def read(self, name: str, type: str) -> Any:
        """Return the value of an entry, which must have this type."""
        if self[name].type != type:
            raise TypeError(f"{name} is {self[name].type}, not {type}")
        return self[name].value

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Return `{"type": ..., "value": ...}` for each name."""
        return {
            name: {"type": type, "value": list(value) if isinstance(value, tuple) else value}
            for name, (type, value) in self.items()
        }

    @classmethod
    def from_dict(cls, stored: object) -> "Metadata":
        """Read what `to_dict` gave. Anything else raises `InputError`."""
        return cls(check_metadata(stored, "metadata"))

    def to_json(self) -> str:
        """Return `to_dict` as JSON."""
        return json.dumps(self.to_dict(), indent=2)

    @classmethod
    def from_json(cls, text: str) -> "Metadata":
        """Read what `to_json` wrote. Anything else raises `InputError`."""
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


_KEYS = {"type": text, "value": anything}
_stored_entries = values(record(Entry, _KEYS, required=_KEYS, closed=True))


def check_metadata(value: object, path: str) -> Metadata:
    """Check stored metadata, in the manner of `files/checks.py`."""
    try:
        return Metadata(_stored_entries(value, path))
    except TypeError as error:
        raise InputError(f"{path}.{error}") from None
