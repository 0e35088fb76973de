"""The kernels that a search chooses among: a list of names or `Kernel`s, or a grid of configs.

A config is one value for each setting of a kernel. There can be a million, so a `Grid` holds them
as columns of small numbers, and makes a `Kernel` only for a config that is asked for.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple, overload
from urllib.parse import quote as percent_encoded

import numpy as np

from mlp_select import limits
from mlp_select.errors import InputError, option, quote
from mlp_select.problems.kernel import (
    Kernel,
    KernelKey,
    KernelShape,
    Setting,
    match,
    plain_setting,
    shape_of,
    split_name,
    typed,
    with_distinct_names,
    without_indices,
)
from mlp_select.problems.predicates import ANY_SIZE, Rule, stack

# A list of names, of `Kernel`s or of configs, or a list of values for each setting.
Kernels = Sequence[str | Kernel] | Sequence[Mapping[str, Any]] | Mapping[str, Iterable[Any]]

ABSENT = -1  # This stands for a setting that a kernel lacks, and for a kernel that a list lacks.
_FLAT_TUPLE = re.compile(r"\([\w ,.-]*\)")


class Column(NamedTuple):
    """One setting of many kernels."""

    values: tuple[Setting, ...]
    codes: np.ndarray  # For each kernel, the position of its value, or `ABSENT`.

    def look_up(self, table: Any, absent: object = 0) -> np.ndarray:
        """Return for each kernel the entry of `table` that belongs to its value."""
        return np.array([*table, absent])[self.codes]


def _column(values: Iterable[Setting], rows: Sequence[int], length: int) -> Column:
    """Return the column in which the kernels `rows` have these values."""
    code_of: dict[tuple[type, Setting], int] = {}  # The type keeps True and 1 apart.
    codes = np.full(length, ABSENT, np.int32)
    codes[rows] = [code_of.setdefault((type(x), x), len(code_of)) for x in values]
    return Column(tuple(value for _, value in code_of), codes)


def _by_setting(configs: Iterable[Mapping[str, Any]]) -> dict[str, tuple[list[Any], list[int]]]:
    """Return the values of each setting, and the positions of the configs that have it."""
    found: dict[str, tuple[list[Any], list[int]]] = {}
    for row, config in enumerate(configs):
        for name, value in config.items():
            values, rows = found.get(name) or found.setdefault(name, ([], []))
            values.append(value)
            rows.append(row)
    return found


class KernelList(Sequence[Kernel]):
    """Kernels with distinct names, and what a search needs to know of them all at once."""

    def __init__(self, kernels: Iterable[Kernel]) -> None:
        self._kernels = tuple(kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    @overload
    def __getitem__(self, position: int) -> Kernel: ...
    @overload
    def __getitem__(self, position: slice) -> tuple[Kernel, ...]: ...
    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return tuple(map(self._kernel, range(len(self))[position]))
        return self._kernel(range(len(self))[position])

    def _kernel(self, position: int) -> Kernel:
        return self._kernels[position]

    def config(self, position: int) -> dict[str, Any]:
        """Return the settings of one kernel, as the user gave them."""
        return self[position].known_settings

    def names(self) -> list[str]:
        """Return the name of each kernel."""
        return [kernel.name for kernel in self._kernels]

    @cached_property
    def settings(self) -> dict[str, Column]:
        """Each setting that any kernel has."""
        found = _by_setting(kernel.known_settings for kernel in self._kernels)
        return {name: _column(*own, len(self)) for name, own in found.items()}

    @cached_property
    def shapes(self) -> np.ndarray:
        """The fields of each kernel's shape as `[kernels, fields]`, with 0 where one is unknown."""
        return np.array([[x or 0 for x in kernel.shape] for kernel in self._kernels], np.int32)

    @cached_property
    def rules(self) -> Rule | None:
        """The kernels' size conditions as arrays, or None if no kernel has any."""
        rules = [kernel.rule for kernel in self._kernels]
        return None if set(rules) <= {ANY_SIZE} else stack(rules)

    def differences(self, position: int) -> np.ndarray:
        """Return in how many settings each kernel differs from one of them."""
        counts = np.zeros(len(self), np.int16)
        for _, codes in self.settings.values():
            counts += codes != codes[position]
        return counts

    @cached_property
    def _position_of(self) -> dict[Any, int]:
        by_key = {(x.key, x.identity): i for i, x in enumerate(self._kernels)}
        return by_key | {kernel.name: i for i, kernel in enumerate(self._kernels)}

    def position(self, name: str) -> int:
        """Return the position of the kernel with this name, or `ABSENT`."""
        return self._position_of.get(name, ABSENT)

    def find(self, kernels: Sequence[Kernel]) -> np.ndarray:
        """Return the position of each of these kernels of the same build, or `ABSENT`."""
        exact = (self._position_of.get((x.key, x.identity), ABSENT) for x in kernels)
        found = np.fromiter(exact, np.int64, len(kernels))
        if len(rest := np.flatnonzero(found == ABSENT)):
            found[rest] = match([kernels[i] for i in rest.tolist()], self._kernels)
        return found

    def own(self, kernels: Iterable[Kernel | None]) -> dict[KernelKey, Kernel]:
        """Return this list's version of each of these kernels that it has, by their keys."""
        wanted = list({x.key: x for x in kernels if x}.values())
        found = (self[i] for i in self.find(wanted).tolist() if i != ABSENT)
        return {kernel.key: kernel for kernel in found}

    def counterparts(self, others: Sequence[Kernel], build: str) -> np.ndarray:
        """Return for each kernel its position among the kernels of another build, or `ABSENT`."""
        own, theirs = without_indices(self._kernels, "in use"), without_indices(others, build)
        return match(own, theirs, renamed=True)


def spelled(value: object) -> object:
    """Return a setting's value in a form that comes back unchanged from a kernel's name."""
    value = getattr(value, "value", value)  # This unwraps a `tl.constexpr` or an enum.
    if value is None or isinstance(value, Number) or _FLAT_TUPLE.fullmatch(str(value)):
        return value
    return percent_encoded(str(value), safe="<>/")


def _stored(value: object) -> Setting:
    """Return a value as it is stored. A type or a function goes by its name, not its address."""
    return plain_setting(getattr(value, "__name__", getattr(value, "value", value)))


def _reading(value: Setting) -> str:
    """Return a text that is the same for a value and for what a name or a table makes of it."""
    return str(typed(str(value)))


def _is_same(first: object, second: object) -> bool:
    return first is second or bool(np.all(first == second))


class _Setting(NamedTuple):
    """One setting of a grid."""

    given: tuple[Any, ...]  # Its values, as the user gave them.
    words: tuple[str, ...]  # What each of them adds to a name, such as "block=64".
    code_of: Mapping[str, int]  # The position of each, by its `_reading`.
    column: Column


def _setting(name: object, values: Iterable[Any]) -> _Setting:
    """Return a setting whose column has one code for each of `values`."""
    if not isinstance(name, str) or not (name.isidentifier() and name.isascii()):
        raise InputError(f"a setting needs a name such as block_size, found {quote(name)}")
    values, given, code_of = list(values), list[Any](), dict[str, int]()
    code_by_id = {}  # A long list of configs holds the same few objects again and again.
    for key, value in {id(x): x for x in values}.items():
        code = code_by_id[key] = code_of.setdefault(_reading(_stored(value)), len(given))
        if code == len(given):
            given.append(value)
        elif not _is_same(given[code], value):
            raise InputError(
                f"the setting {name} has the values {quote(given[code])} and {quote(value)}, "
                "which a config's name cannot tell apart"
            )
    stored = tuple(map(_stored, given))
    codes = np.array([code_by_id[id(x)] for x in values], np.min_scalar_type(-len(given) - 1))
    words = tuple(f"{name}={spelled(value)}" for value in stored)
    code_of |= {_reading(word.partition("=")[2]): code for code, word in enumerate(words)}
    return _Setting(tuple(given), words, code_of, Column(stored, codes))


def _with_codes(setting: _Setting, codes: np.ndarray) -> _Setting:
    narrow = codes.astype(setting.column.codes.dtype)
    return setting._replace(column=setting.column._replace(codes=narrow))


def _rows(codes: Sequence[Any]) -> np.ndarray:
    """Return one value for each config, which can be sorted and searched."""
    table = np.ascontiguousarray(np.transpose(codes) + 1, ">u4")
    return table.view(f"S{4 * len(codes)}").ravel()


class Grid(KernelList):
    """Configs, each of which is a kernel whose name spells out its settings.

    >>> grid = as_kernels({"block": [16, 64], "unroll": [False, True]})
    >>> len(grid), grid[1].name, grid.config(1), grid.position("unroll=False,block=64")
    (4, 'block=16,unroll=True', {'block': 16, 'unroll': True}, 2)
    """

    rules = None

    def __init__(self, settings: Mapping[str, _Setting]) -> None:
        rows = _rows([x.column.codes for x in settings.values()])
        self._sorted, first = np.unique(rows, return_index=True)
        kept = np.sort(first)
        self._positions = np.searchsorted(kept, first)
        self._settings = {x: _with_codes(y, y.column.codes[kept]) for x, y in settings.items()}
        self.settings = {name: x.column for name, x in self._settings.items()}
        self._made: dict[int, Kernel] = {}
        self._named: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._sorted)

    def _codes(self, position: int) -> list[tuple[str, _Setting, int]]:
        codes = ((x, y, int(y.column.codes[position])) for x, y in self._settings.items())
        return [(name, setting, code) for name, setting, code in codes if code != ABSENT]

    def _kernel(self, position: int) -> Kernel:
        if position not in self._made:
            codes = self._codes(position)
            name = ",".join(setting.words[code] for _, setting, code in codes)
            settings = {x: setting.column.values[code] for x, setting, code in codes}
            self._made[position] = Kernel(name, settings=settings)
        return self._made[position]

    def config(self, position: int) -> dict[str, Any]:
        return {name: setting.given[code] for name, setting, code in self._codes(position)}

    def names(self) -> list[str]:
        words = (np.array([*x.words, ""], object)[x.column.codes] for x in self._settings.values())
        return [",".join(filter(None, own)) for own in zip(*words, strict=True)]

    @cached_property
    def shapes(self) -> np.ndarray:
        shapes = np.zeros((len(self), len(KernelShape._fields)), np.int32)
        for name, column in self.settings.items():
            table = [[x or 0 for x in shape_of({name: value})] for value in column.values]
            if np.any(table):
                shapes = np.maximum(shapes, column.look_up(table, [0] * shapes.shape[1]))
        return shapes

    def _find(self, configs: Iterable[Mapping[str, Setting]]) -> np.ndarray:
        """Return the position of each config, or `ABSENT`. Letter case in names does not count."""
        number_of = {name.lower(): i for i, name in enumerate(self._settings)}
        number_of |= {name: i for i, name in enumerate(self._settings)}
        code_of, unknown = [x.code_of for x in self._settings.values()], limits.KERNELS
        table = []
        for config in configs:
            codes = [ABSENT] * len(code_of)
            for name, value in config.items():
                if (i := number_of.get(name, number_of.get(name.lower()))) is None:
                    codes = [unknown] * len(code_of)
                    break
                codes[i] = code_of[i].get(_reading(value), unknown)
            table.append(codes)
        wanted = _rows(np.array(table, np.int64).reshape(-1, len(code_of)).T)  # type: ignore[arg-type]
        places = np.searchsorted(self._sorted, wanted).clip(max=len(self) - 1)
        return np.where(self._sorted[places] == wanted, self._positions[places], ABSENT)

    def position(self, name: str) -> int:
        if name not in self._named:
            rest, settings = split_name(name)
            self._named[name] = ABSENT if rest else int(self._find([settings])[0])
        return self._named[name]

    def find(self, kernels: Sequence[Kernel]) -> np.ndarray:
        return self._find(kernel.settings for kernel in kernels)

    def counterparts(self, others: Sequence[Kernel], build: str) -> np.ndarray:
        found = np.full(len(self) + 1, ABSENT)  # The spare entry takes those that are absent.
        found[self.find(others)] = np.arange(len(others))
        return found[:-1]


def _product(lists: Mapping[str, Any]) -> Grid:
    """Return every combination of the values. A value that is not in a list is the only one."""
    settings = {}
    for name, values in lists.items():
        is_one = isinstance(values, str) or not np.iterable(values)
        if isinstance(values, Mapping):
            raise InputError(f"the setting {quote(name)} needs a list of values, found a mapping")
        if isinstance(values, range):
            limits.check(len(values), limits.KERNELS, "configs")
        is_unordered = isinstance(values, set | frozenset)
        listed = [values] if is_one else sorted(values, key=str) if is_unordered else values
        settings[name] = _setting(name, listed)
        if not settings[name].given:
            raise InputError(f"the setting {name} has no values")
    counts = [len(setting.given) for setting in settings.values()]
    limits.check(total := math.prod(counts), limits.KERNELS, "configs")
    numbers, stride = np.arange(total), total
    for (name, setting), count in zip(settings.items(), counts, strict=True):
        stride //= count
        settings[name] = _with_codes(setting, numbers // stride % count)
    return Grid(settings)


def _listed(configs: Sequence[Mapping[str, Any]]) -> Grid:
    settings = {}
    for name, (values, rows) in _by_setting(configs).items():
        setting, codes = _setting(name, values), np.full(len(configs), ABSENT)
        codes[rows] = setting.column.codes
        settings[name] = _with_codes(setting, codes)
    return Grid(settings)


def as_kernels(kernels: Kernels) -> KernelList:
    """Return each distinct kernel or config once, with names that tell them apart."""
    if isinstance(kernels, KernelList):
        return kernels
    if isinstance(kernels, Mapping) and kernels:
        return _product(kernels)
    given: list[Any] = [] if isinstance(kernels, str) or not np.iterable(kernels) else [*kernels]
    limits.check(len(given), limits.KERNELS, "kernels")
    if given and all(isinstance(x, Mapping) and x for x in given):
        return _listed(given)
    if not given or not all(isinstance(x, Kernel) or (isinstance(x, str) and x) for x in given):
        raise InputError(
            f"{option('kernels')} must be a list of names, a list of dicts of settings, or a dict "
            f"with a list of values for each setting; found {quote(kernels)}"
        )
    built = (Kernel(str(x)) if isinstance(x, str) else x for x in given)
    return KernelList(with_distinct_names(list({(x.key, x.identity): x for x in built}.values())))
