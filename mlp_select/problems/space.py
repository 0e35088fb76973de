"""`Space`: the dimensions that describe a problem, and all that follows from them.

A dimension is a whole number, such as a length, or a category, such as a dtype. Callers give
problems as a table, as a mapping, or as a list. Inside the package a problem is an encoded row: one
whole number for each dimension, in which a category stands as its position among the categories.

`GemmSpace` overrides what is different for Tensile's (M, N, batch, K), so other code seldom has to
ask which space it has.
"""

import math
import numbers
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import and_
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from mlp_select import limits
from mlp_select.errors import InputError, first_few, quote
from mlp_select.problems.predicates import Number
from mlp_select.problems.sizes import CLAMP, INT32_MAX, as_int32, as_sizes, flops, label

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


FEATURES = 12  # The number of Tensile's features.
SIZE_FEATURES = (0, 1, 3, 2)  # The positions of M, N, batch and K among Tensile's features.
REMAINDER_FEATURES = (5, 6, 7)  # The positions of M, N and K modulo `MODULUS`.
MODULUS = 256
# With this as `xp`, the formulas work on the plain numbers of a single problem.
PYTHON = SimpleNamespace(
    float32=float,
    int32=int,
    floor=math.floor,
    log=math.log,
    log2=math.log2,
    minimum=lambda x, y: x if x < y else y,  # This takes half the time of the built-in `min`.
    maximum=lambda x, y: x if x > y else y,
)

_WIDEST_LOAD = 16  # Elements in the widest vector load. A larger alignment makes no difference.
_LEAST_VALUES = 8  # A dimension with fewer measured values, such as a stride, has none in between.


def alignment(numbers: np.ndarray) -> np.ndarray:
    """Return the largest power of two, up to 256, that divides each number. For 0 it is 1."""
    return np.clip(numbers & -numbers, 1, MODULUS)


@dataclass(frozen=True)
class Space:
    """The named dimensions of the problems that a family of kernels solves.

    `read_benchmarks(dims=...)` finds the space of a table, and a selector keeps it as `space`.

    Args:
        dimensions: The dimensions, in the order of an encoded row.

    Raises:
        InputError: There are no dimensions or too many, or two have the same name.

    >>> space = Space.of(["seq_len", "dtype"], [(512, "float16"), (64, "bfloat16")])
    >>> space.encode([{"seq_len": 128, "dtype": "float16"}]).tolist()
    [[128, 1]]
    >>> space.decode([128, 1])
    (128, 'float16')
    """

    dimensions: tuple[Dimension, ...]

    is_gemm: ClassVar[bool] = False  # Only selectors of Tensile's space can be exported to Tensile.
    lowest: ClassVar[int] = 0  # This is the least value of a dimension.
    defaults: ClassVar[Mapping[str, int]] = {}  # These stand in for dimensions that are left out.

    def __post_init__(self) -> None:
        object.__setattr__(self, "dimensions", tuple(self.dimensions))
        limits.check(len(self.dimensions), limits.DIMENSIONS, "dimensions")
        if not self.dimensions:
            raise InputError("a space needs at least one dimension")
        for name in self.names:
            if self.names.count(name) > 1:
                raise InputError(f"the dimension {quote(name)} is named twice")

    @classmethod
    def of(cls, names: Sequence[str], problems: Any) -> "Space":
        """Return the space of these problems. A dimension that holds any text is a category."""
        if isinstance(names, str):
            raise InputError(f"the dimensions must be a list of names, found {quote(names)}")
        names = cls(tuple(map(Dimension, names))).names
        columns = columns_of(problems, names)
        return cls(tuple(map(Dimension.of, names, (column.tolist() for column in columns))))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of the dimensions."""
        return tuple(dimension.name for dimension in self.dimensions)

    def encode(self, problems: Any) -> np.ndarray:
        """Encode problems for `Selector.pick`, also under `jax.jit`.

        Args:
            problems: A DataFrame, an Arrow table or a mapping of columns, whose other columns are
                ignored; or a list of problems, each a mapping or a tuple in the order of `names`.

        Returns:
            An int32 array `[rows, dimensions]`.

        Raises:
            InputError: A dimension is missing, or a value is not allowed.
        """
        return as_int32(self.rows(problems))

    def rows(self, problems: Any) -> np.ndarray:
        """Encode problems as `encode` does, but in int64. An array of numbers is only checked."""
        if isinstance(problems, np.ndarray) and problems.dtype.kind in "iuf":
            return self.checked(problems).astype(np.int64, copy=False)
        if is_one_problem(problems):
            return np.array(self.row(problems), np.int64)
        return self._encode_columns(columns_of(problems, self.names, self.defaults))

    def _encode_columns(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(list(map(_encode_column, self.dimensions, columns)), axis=1)

    def row(self, problem: Mapping[str, object] | Sequence[object]) -> tuple[int, ...]:
        """Encode one problem, given as a mapping or in the order of `names`."""
        return tuple(map(Dimension.encode, self.dimensions, values_of(problem, self.names)))

    def has(self, problem: Sequence[object]) -> bool:
        """Return whether `row` can encode this problem."""
        try:
            self.row(problem)
        except InputError:
            return False
        return True

    def checked(self, rows: ArrayLike) -> np.ndarray:
        """Return encoded rows `[..., dimensions]` as an integer array, or name what is wrong."""
        try:
            given = np.asarray(rows)
        except ValueError:
            raise InputError(f"every problem must have one value for each of {self}") from None
        self.check_shape(given.shape)
        if given.dtype.kind not in "iuf":
            raise InputError("problems must be numbers; `selector.space.encode` encodes them")
        for dimension, column in zip(self.dimensions, np.moveaxis(given, -1, 0), strict=True):
            valid = (column >= 0) & (column <= dimension.largest) & (column == np.floor(column))
            if not valid.all():
                position = "the position of " if dimension.categories else ""
                raise InputError(
                    f"the dimension {quote(dimension.name)} must be {position}{dimension.allowed}, "
                    f"found {np.asarray(column)[~valid][0]}"
                )
        return given if given.dtype.kind == "i" else given.astype(np.int64)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse an array whose last axis is not this space's dimensions."""
        if shape[-1:] != (len(self.dimensions),):
            raise InputError(f"problems must have the shape [..., {self}], found {list(shape)}")

    def is_valid(self, rows: Any) -> Any:
        """Return whether each encoded row is a problem of this space, in NumPy or in JAX."""
        valid = True
        for i, dimension in enumerate(self.dimensions):
            column = rows[..., i]
            valid &= (column >= self.lowest) & (column <= dimension.largest)
            if rows.dtype.kind == "f":
                valid &= column % 1 == 0
        return valid

    def decode(self, row: ArrayLike) -> tuple[Value, ...]:
        """Return the values of one encoded row, in the order of `names`."""
        return tuple(map(Dimension.decode, self.dimensions, np.asarray(row).tolist()))

    def label(self, row: ArrayLike, separator: str = ",") -> str:
        """Return one encoded row as messages and reports show it."""
        pairs = zip(self.names, self.decode(row), strict=True)
        return separator.join(f"{name}={value}" for name, value in pairs)

    def work(self, rows: np.ndarray) -> np.ndarray:
        """Return each problem's work, so that a speed is `work / seconds`.

        A GEMM's work is in GFLOP. Any other problem counts as 1, so its speed is calls a second.
        """
        return np.ones(np.shape(rows)[:-1])

    def split(self, rows: Any, xp: Any = np) -> list[Number]:
        """Return one array for each dimension of the encoded problems `[..., dimensions]`."""
        rows = xp.asarray(rows)
        self.check_shape(rows.shape)
        return [rows[..., i] for i in range(len(self.dimensions))]

    def features(self, problem: Sequence[Number], xp: Any) -> list[Number]:
        """Return the inputs of the network, given the value or the array of each dimension.

        A number gives `log2(1 + x)` and the log2 of its alignment, and a category gives one flag
        for each value. The formulas use only operators and the functions of the namespace `xp`, so
        one definition serves plain Python, NumPy, JAX and ONNX. The C templates repeat them.
        """
        features = []
        for dimension, x in zip(self.dimensions, problem, strict=True):
            if dimension.categories:
                features += [xp.float32(x == i) for i in range(len(dimension.categories))]
            else:
                whole = xp.int32(x)
                divisor = xp.float32(whole & -whole)  # This is the largest power of two in x.
                features += [xp.log2(xp.float32(x) + 1), xp.log2(xp.maximum(divisor, 1))]
        return features

    def feature_rows(self, rows: Any, xp: Any = np) -> Any:
        """Return the float32 features `[..., features]` of encoded problems `[..., dimensions]`."""
        return xp.stack(self.features(self.split(rows, xp), xp), axis=-1)

    @cached_property
    def feature_count(self) -> int:
        """The number of features, which is the width of the network's input."""
        return len(self.features([1] * len(self.dimensions), PYTHON))

    @property
    def is_number(self) -> np.ndarray:
        """For each dimension, whether it is a number and not a category."""
        return np.array([not dimension.categories for dimension in self.dimensions])

    @property
    def is_length(self) -> np.ndarray:
        """For each dimension, whether it is a number whose alignment can affect a kernel."""
        return self.is_number

    def has_values_between(self, rows: np.ndarray) -> np.ndarray:
        """Return for each dimension whether values between those of `rows` are likely."""
        values = np.array([len(np.unique(column)) for column in rows.T])
        return self.is_number & (values >= _LEAST_VALUES)

    def log_numbers(self, rows: np.ndarray) -> np.ndarray:
        """Return log2 of the dimensions that are numbers. A 0 counts as one octave below 1."""
        return np.log2(np.maximum(rows[:, self.is_number], 0.5))

    def log_products(self, rows: np.ndarray) -> np.ndarray:
        """Return log2 of the products that stand for the work and for the sizes of operands."""
        logs = self.log_numbers(rows)
        total = logs.sum(axis=1)
        return np.column_stack([total, *(total - logs.T)])

    def log_alignments(self, rows: np.ndarray) -> np.ndarray:
        """Return log2 of the alignment of each length."""
        return np.log2(alignment(rows[:, self.is_length]))

    def category_flags(self, rows: np.ndarray) -> np.ndarray:
        """Return a 0 or a 1 for each value of each dimension that is a category."""
        dimensions = enumerate(self.dimensions)
        flags = [rows[:, [i]] == np.arange(len(x.categories)) for i, x in dimensions]
        return np.hstack(flags, dtype=np.float32)

    def points(self, rows: np.ndarray) -> np.ndarray:
        """Return problems as points `[rows, n]`, whose distances are in octaves.

        >>> GEMM.points(np.array([[1024, 2, 1, 4]])).tolist()
        [[10.0, 1.0, 0.0, 2.0]]
        """
        return np.hstack([self.log_numbers(rows), self.category_flags(rows)])

    def aligned_points(self, rows: np.ndarray) -> np.ndarray:
        """Return `points` that also tell alignments apart. An octave of alignment counts half.

        >>> GEMM.aligned_points(np.array([[1024, 2, 1, 4]])).tolist()
        [[10.0, 1.0, 0.0, 2.0, 2.0, 0.5, 1.0]]
        """
        aligned = np.minimum(self.log_alignments(rows), np.log2(_WIDEST_LOAD)) / 2
        parts = [self.log_numbers(rows), aligned, self.category_flags(rows)]
        return np.hstack(parts, dtype=np.float32)

    def recode(self, rows: np.ndarray, source: "Space") -> np.ndarray:
        """Return rows that are encoded for the space `source`, encoded for this one."""
        if source == self:
            return rows
        columns = []
        for dimension, i in zip(self.dimensions, self._positions_in(source), strict=True):
            codes, positions = np.unique(rows[:, i], return_inverse=True)
            values = map(source.dimensions[i].decode, codes.tolist())
            columns.append(np.array(list(map(dimension.encode, values)), np.int64)[positions])
        return np.stack(columns, axis=1)

    def _positions_in(self, other: "Space") -> list[int]:
        """Return where `other` has each of these dimensions. It must have the same ones."""
        names = [name.casefold() for name in other.names]
        if self.is_gemm != other.is_gemm or sorted(names) != sorted(map(str.casefold, self.names)):
            raise InputError(f"problems with the dimensions {other} are not those of {self}")
        return [
            other.names.index(name) if name in other.names else names.index(name.casefold())
            for name in self.names
        ]

    def __or__(self, other: "Space") -> "Space":
        """Return this space with the categories of `other` added, so that its codes stay valid."""
        dimensions = []
        for own, i in zip(self.dimensions, self._positions_in(other), strict=True):
            theirs = other.dimensions[i].categories
            if theirs and not own.categories:
                raise InputError(
                    f"the dimension {quote(own.name)} is a number here and a category there"
                )
            known = {category.casefold() for category in own.categories}
            added = (category for category in theirs if category.casefold() not in known)
            dimensions.append(Dimension(own.name, (*own.categories, *added)))
        return type(self)(tuple(dimensions))

    def __str__(self) -> str:
        return f"({', '.join(self.names)})"


def _encode_column(dimension: Dimension, column: np.ndarray) -> np.ndarray:
    """Encode each distinct value of a column once."""
    if column.dtype == object:
        values = column.tolist()
        code_of = {value: dimension.encode(value) for value in dict.fromkeys(values)}
        return np.array([code_of[value] for value in values], np.int64)
    distinct, positions = np.unique(column, return_inverse=True)
    return np.array(list(map(dimension.encode, distinct.tolist())), np.int64)[positions]


class GemmSpace(Space):
    """Tensile's space of (M, N, batch, K). Its one instance is `GEMM`."""

    is_gemm = True
    lowest = 1
    defaults: ClassVar[Mapping[str, int]] = {"batch": 1}

    def _encode_columns(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        return as_sizes(np.array([x.tolist() for x in columns]).T).astype(np.int64)

    def row(self, problem: Mapping[str, object] | Sequence[object]) -> tuple[int, ...]:
        return tuple(as_sizes(np.array(values_of(problem, self.names, self.defaults))).tolist())

    def checked(self, rows: ArrayLike) -> np.ndarray:
        return as_sizes(rows)

    def is_valid(self, rows: Any) -> Any:
        """Return whether each size is positive. There is no upper limit, because it is clamped."""
        return reduce(and_, (rows[..., i] >= 1 for i in range(len(self.dimensions))))

    def label(self, row: ArrayLike, separator: str = ",") -> str:
        return label(row)

    def work(self, rows: np.ndarray) -> np.ndarray:
        return flops(rows) / 1e9

    def features(self, problem: Sequence[Number], xp: Any) -> list[Number]:
        """Return the 12 features that are fixed in Tensile's C++ code."""
        # Every whole number up to the clamp is exact in float32.
        m, n, batch, k = map(xp.minimum, map(xp.float32, problem), CLAMP)
        area = m * n
        work = area * k / 1e9
        traffic = (area + m * k + k * n) / 1e6
        intensity = work / traffic
        # These are the remainders. XLA does not vectorise `%` on a CPU.
        rest_m = m - xp.floor(m / MODULUS) * MODULUS
        rest_n = n - xp.floor(n / MODULUS) * MODULUS
        rest_k = k - xp.floor(k / MODULUS) * MODULUS
        log_area = xp.log(area)
        return [m, n, k, batch, log_area, rest_m, rest_n, rest_k, batch, work, traffic, intensity]

    @property
    def is_length(self) -> np.ndarray:
        return np.array([True, True, False, True])  # The alignment of the batch has no effect.

    def has_values_between(self, rows: np.ndarray) -> np.ndarray:
        return self.is_number

    def log_products(self, rows: np.ndarray) -> np.ndarray:
        m, n, batch, k = self.log_numbers(rows).T
        ratios = [m - n, m - k, n - k]
        return np.column_stack([*ratios, m + n + batch, m + k, n + k, m + n + k + batch])

    def __str__(self) -> str:
        return "(M, N, batch, K)"


GEMM: Space = GemmSpace(tuple(map(Dimension, ("m", "n", "batch", "k"))))
