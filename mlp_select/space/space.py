"""`Space`: the dimensions that describe a problem. Tensile's (M, N, batch, K) is one space.

Inside the package a problem is an encoded row: one whole number for each dimension, in which a
category stands as its position among the dimension's categories.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mlp_select import limits
from mlp_select.errors import InputError, quote
from mlp_select.gemm.sizes import as_int32, as_sizes, flops, label
from mlp_select.space.columns import columns_of, is_one_problem, values_of
from mlp_select.space.dimension import Dimension, Value

_GEMM_DEFAULTS = {"batch": 1}


@dataclass(frozen=True)
class Space:
    """The named dimensions of the problems that a family of kernels solves.

    `read_benchmarks(dims=...)` finds the space of a table, and a selector keeps it as `space`.

    Args:
        dimensions: The dimensions, in the order of an encoded row.
        is_gemm: Whether this is Tensile's space of (M, N, batch, K). Only that space has Tensile's
            features and clamp, and only its selectors can be exported to Tensile.

    Raises:
        InputError: There are no dimensions or too many, or two have the same name.

    >>> space = Space.of(["seq_len", "dtype"], [(512, "float16"), (64, "bfloat16")])
    >>> space.encode([{"seq_len": 128, "dtype": "float16"}]).tolist()
    [[128, 1]]
    >>> space.decode([128, 1])
    (128, 'float16')
    """

    dimensions: tuple[Dimension, ...]
    is_gemm: bool = False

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
        columns = columns_of(problems, self.names, _GEMM_DEFAULTS if self.is_gemm else {})
        if self.is_gemm:
            return as_sizes(np.array([x.tolist() for x in columns]).T).astype(np.int64)
        return np.stack(list(map(_encode_column, self.dimensions, columns)), axis=1)

    def row(self, problem: Mapping[str, object] | Sequence[object]) -> tuple[int, ...]:
        """Encode one problem, given as a mapping or in the order of `names`."""
        values = values_of(problem, self.names, _GEMM_DEFAULTS if self.is_gemm else {})
        if self.is_gemm:
            return tuple(as_sizes(np.array(values)).tolist())
        return tuple(map(Dimension.encode, self.dimensions, values))

    def has(self, problem: Sequence[object]) -> bool:
        """Return whether `row` can encode this problem."""
        try:
            self.row(problem)
        except InputError:
            return False
        return True

    def checked(self, rows: ArrayLike) -> np.ndarray:
        """Return encoded rows `[..., dimensions]` as an integer array, or name what is wrong."""
        if self.is_gemm:
            return as_sizes(rows)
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
            valid &= (column >= int(self.is_gemm)) & (column <= dimension.largest)
            if rows.dtype.kind == "f":
                valid &= column % 1 == 0
        return valid

    def decode(self, row: ArrayLike) -> tuple[Value, ...]:
        """Return the values of one encoded row, in the order of `names`."""
        return tuple(map(Dimension.decode, self.dimensions, np.asarray(row).tolist()))

    def label(self, row: ArrayLike, separator: str = ",") -> str:
        """Return one encoded row as messages and reports show it."""
        if self.is_gemm:
            return label(row)
        pairs = zip(self.names, self.decode(row), strict=True)
        return separator.join(f"{name}={value}" for name, value in pairs)

    def work(self, rows: np.ndarray) -> np.ndarray:
        """Return each problem's work, so that a speed is `work / seconds`.

        A GEMM's work is in GFLOP. Any other problem counts as 1, so its speed is calls a second.
        """
        return flops(rows) / 1e9 if self.is_gemm else np.ones(np.shape(rows)[:-1])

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
        return Space(tuple(dimensions), self.is_gemm)

    def __str__(self) -> str:
        return "(M, N, batch, K)" if self.is_gemm else f"({', '.join(self.names)})"


def _encode_column(dimension: Dimension, column: np.ndarray) -> np.ndarray:
    """Encode each distinct value of a column once."""
    if column.dtype == object:
        values = column.tolist()
        code_of = {value: dimension.encode(value) for value in dict.fromkeys(values)}
        return np.array([code_of[value] for value in values], np.int64)
    distinct, positions = np.unique(column, return_inverse=True)
    return np.array(list(map(dimension.encode, distinct.tolist())), np.int64)[positions]


GEMM = Space(tuple(map(Dimension, ("m", "n", "batch", "k"))), is_gemm=True)
