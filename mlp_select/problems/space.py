"""`Space`: the dimensions that describe a problem, and all that follows from them.

Inside the package a problem is an encoded row: one whole number for each dimension, in which a
category stands as its position among the dimension's categories. `GemmSpace` overrides what is
different for Tensile's (M, N, batch, K), so other code seldom has to ask which space it has.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import and_
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from mlp_select import limits
from mlp_select.errors import InputError, quote
from mlp_select.problems.dimensions import Dimension, Value, columns_of, is_one_problem, values_of
from mlp_select.problems.predicates import Number
from mlp_select.problems.sizes import CLAMP, as_int32, as_sizes, flops, label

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
