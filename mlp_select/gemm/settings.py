"""A kernel's settings, such as `BLOCK_M=64`: a typed mapping, and the one way to write it."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

Setting = bool | int | float | str | None

_WORDS: dict[str, Setting] = {"true": True, "false": False, "none": None}
_INTEGER = re.compile(r"(0|-?[1-9]\d{0,18})(?:[.,]0+)?", re.ASCII)
_FRACTION = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?", re.ASCII)
_PAIR = re.compile(r"(?<![\w:])([A-Za-z_]\w*)\s*(?:=|: )\s*(\([^()]*\)|\[[^\[\]]*\]|[^\s,;|#]+)")


def typed(text: str) -> Setting:
    """Return the value that the text of a setting spells.

    A table with a gap in a column saves 64 as 64.0, so both are the integer.

    >>> [typed(text) for text in ("64", "64.0", "0.5", "TRUE", "007", "row")]
    [64, 64, 0.5, True, '007', 'row']
    """
    if integer := _INTEGER.fullmatch(text):
        return int(integer[1])
    if _FRACTION.fullmatch(text) and not text.lstrip("-").isdigit() and math.isfinite(float(text)):
        return float(text)
    return _WORDS.get(text.lower(), text)


def _plain(value: object) -> Setting:
    """Return a value that JSON and YAML can hold. Any other object becomes its text."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, str):
        return value  # type: ignore[return-value]
    return value if type(value) is float and math.isfinite(value) else str(value)


class Settings(Mapping[str, Setting]):
    """An immutable mapping of settings. Its order is by name, whatever order it was given in.

    >>> str(Settings({"num_warps": 4, "BLOCK_M": 64}))
    'BLOCK_M=64,num_warps=4'
    """

    def __init__(self, values: Mapping[str, object] | None = None) -> None:
        items = sorted((values or {}).items(), key=lambda item: str(item[0]).lower())
        self._values = {str(name): _plain(value) for name, value in items}

    def __getitem__(self, name: str) -> Setting:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return repr(self._values)

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self._values.items())


def parse_settings(text: str) -> dict[str, Setting]:
    """Return the settings in a text that `str(Settings(...))` wrote."""
    pairs = (pair.partition("=") for pair in re.split(r",(?=[^,=]+=)", text))
    return {name: typed(value) for name, equals, value in pairs if equals}


def split_name(name: str) -> tuple[str, dict[str, Setting]]:
    """Return what is left of a kernel's name without the settings in it, and those settings.

    >>> split_name("gemm#splitK=4"), split_name("BLOCK_M: 64, num_warps: 4")
    (('gemm', {'splitK': 4}), ('', {'BLOCK_M': 64, 'num_warps': 4}))
    """
    if "=" not in name and ": " not in name:
        return name, {}
    pairs = _PAIR.findall(name)
    settings = {setting: typed(value) for setting, value in pairs}
    if len(settings) < len(pairs):  # A name that states a setting twice is only a name.
        return name, {}
    rest = re.sub(r"[\s,;|]*(#|$)", r"\1", _PAIR.sub("", name))
    return "#".join(filter(None, rest.split("#"))), settings
