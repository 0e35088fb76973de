"""Finding the dimensions in whatever a caller gives: a table, a mapping, or a list of problems."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mlp_select.errors import InputError, first_few, quote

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
