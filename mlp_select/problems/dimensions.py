"""The dimensions of a problem, and how they are found in whatever a caller gives.

A dimension is a whole number, such as a length, or a category, such as a dtype. Callers give
problems as a table, as a mapping, or as a list.
"""

import numbers
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mlp_select import limits
from mlp_select.errors import InputError, first_few, quote
from mlp_select.problems.sizes import INT32_MAX

Value = int | bool | str

_TRUTH_VALUES = {"False": False, "True": True}
_LISTED_CATEGORIES = 20  # An error message lists no more than this many.


def _as_number(value: object) -> int | float | None:
    """Return the number that a value is or spells. A truth value or other text gives None."""
    if isinstance(value, bool | np.bool_) or not isinstance(value, numbers.Real | str):
        return None
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, str) and "_" in value:  # Python would read 1_2 as twelve.
        return None
    try:
        number = float(value)
    except ValueError:
        return None
    return int(number) if number.is_integer() else number


def _spelled_number(value: object) -> object:
    is_plain = isinstance(value, str) and re.fullmatch(r"0|[1-9]\d{0,30}", value.strip(), re.ASCII)
    return int(str(value)) if is_plain else value


def _as_text(value: object) -> str:
    """Return a category's name. A spreadsheet's TRUE and 3.0 are the same as True and 3."""
    if isinstance(value, float | np.floating):
        value = _as_number(value)
    text = str(value).strip()
    return text.title() if text.title() in _TRUTH_VALUES else text


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


@dataclass(frozen=True)
class Dimension:
    """A named dimension of a problem.

    Args:
        name: The name of the dimension, as in a table's header.
        categories: The values that it can take. With none, it is a whole number from 0 up.

    >>> Dimension("dtype", ("bfloat16", "float16")).encode("float16")
    1
    """

    name: str
    categories: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise InputError(f"a dimension needs a name, found {quote(self.name)}")
        limits.check(len(self.categories), limits.CATEGORIES, f"categories of {quote(self.name)}")
        object.__setattr__(self, "categories", tuple(map(_as_text, self.categories)))
        if len(set(self.categories)) < len(self.categories):
            raise InputError(f"the dimension {quote(self.name)} lists a category twice")

    @classmethod
    def of(cls, name: str, values: Iterable[object]) -> "Dimension":
        """Return the dimension that has these values: a number if all are, or else a category.

        Text counts as a number only if it is the plain spelling of a whole one, unlike "007".
        """
        return cls.typed(name, (_spelled_number(value) for value in values))

    @classmethod
    def typed(cls, name: str, values: Iterable[object]) -> "Dimension":
        """Return the dimension that has these values, of which any text is a category."""
        distinct = {(type(value), value) for value in values}  # True and 1 must stay apart.
        if not any(isinstance(x, str) or _as_number(x) is None for _, x in distinct):
            return cls(name)
        return cls(name, tuple(sorted({_as_text(value) for _, value in distinct})))

    @property
    def largest(self) -> int:
        """The largest value that `encode` can give."""
        return len(self.categories) - 1 if self.categories else INT32_MAX

    @property
    def allowed(self) -> str:
        """The allowed values, in words for an error message."""
        if self.categories:
            return f"one of {first_few(map(quote, self.categories), _LISTED_CATEGORIES)}"
        return f"a whole number from 0 to {INT32_MAX}"

    @cached_property
    def _positions(self) -> dict[str, int]:
        exact = {category: i for i, category in enumerate(self.categories)}
        return {category.casefold(): i for category, i in exact.items()} | exact

    def encode(self, value: object) -> int:
        """Return a whole number as it is, and a category as its position among the categories."""
        if self.categories:
            text = _as_text(value)
            code: float | None = self._positions.get(text, self._positions.get(text.casefold()))
        else:
            code = value if type(value) is int else _as_number(value)
        if not isinstance(code, int) or not 0 <= code <= INT32_MAX:
            raise InputError(
                f"the dimension {quote(self.name)} must be {self.allowed}, "
                f"found {quote(_plain(value))}"
            )
        return code

    def decode(self, code: int) -> Value:
        """Return the value that `encode` turned into `code`."""
        if not self.categories:
            return code
        return _TRUTH_VALUES.get(self.categories[code], self.categories[code])


_NO_DEFAULTS: Mapping[str, int] = {}
_LISTED_KEYS = 10  # An error message lists no more unknown names than this.


def _is_collection(value: object) -> bool:
    is_scalar = isinstance(value, str) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not is_scalar


def is_one_problem(given: object) -> bool:
    """Return whether `given` is a single problem, and not a table or a list of problems."""
    if isinstance(given, Mapping):
        return not any(map(_is_collection, given.values()))
    if isinstance(given, tuple | list) and given:
        return not (isinstance(given[0], Mapping | tuple | list) or _is_collection(given[0]))
    return False


def _keys_for(names: Sequence[str], keys: Sequence[Any], defaults: Mapping[str, int]) -> list[Any]:
    """Return the key for each name, in any letter case, or None where a default stands in."""
    by_name = {str(key).strip().casefold(): key for key in keys if key not in names}
    found = [name if name in keys else by_name.get(name.casefold()) for name in names]
    for name, key in zip(names, found, strict=True):
        if key is None and name not in defaults:
            unknown = first_few((quote(x) for x in keys if x not in found), _LISTED_KEYS)
            instead = f", but there is {unknown}" if unknown else ""
            raise InputError(
                f"the dimension {quote(name)} is missing{instead}; "
                f"the dimensions are {', '.join(names)}"
            )
    return found


def values_of(
    problem: Any,
    names: Sequence[str],
    defaults: Mapping[str, int] = _NO_DEFAULTS,
    *,
    allow_others: bool = False,
) -> list[object]:
    """Return the values of one problem in the order of `names`."""
    if isinstance(problem, Mapping):
        keys = _keys_for(names, list(problem), defaults)
        if not allow_others and (others := [key for key in problem if key not in keys]):
            raise InputError(
                f"there is no dimension {quote(others[0])}; the dimensions are {', '.join(names)}"
            )
        values = [
            defaults[x] if y is None else problem[y] for x, y in zip(names, keys, strict=True)
        ]
    else:
        values = list(problem) if isinstance(problem, Iterable) else [problem]
    if len(values) != len(names) or not all(isinstance(x, Hashable) for x in values):
        raise InputError(
            f"a problem must have one value for each of {', '.join(names)}, "
            f"found {quote(tuple(values))}"
        )
    return values


def columns_of(
    problems: Any, names: Sequence[str], defaults: Mapping[str, int] = _NO_DEFAULTS
) -> list[np.ndarray]:
    """Return one array for each name, with the values of all the problems."""
    if hasattr(problems, "column_names"):  # An Arrow table has no keys.
        problems = problems.to_pydict()
    if hasattr(problems, "keys"):
        keys = _keys_for(names, list(problems.keys()), defaults)
        given = {key: np.asarray(problems[key]) for key in keys if key is not None}
        shapes = {column.shape for column in given.values()}
        if len(shapes) > 1 or len(shape := shapes.pop()) != 1:
            raise InputError("each dimension must be one column, and all must have one length")
        return [
            np.full(shape, defaults[name]) if key is None else given[key]
            for name, key in zip(names, keys, strict=True)
        ]
    if isinstance(problems, str) or not isinstance(problems, Iterable):
        raise InputError(f"problems must be a table or a list of rows, found {quote(problems)}")
    rows = [values_of(problem, names, defaults, allow_others=True) for problem in problems]
    return [np.fromiter((row[i] for row in rows), object, len(rows)) for i in range(len(names))]
