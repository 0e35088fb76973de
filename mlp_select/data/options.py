"""`ReadOptions`: everything that a user can say about how benchmark data is read."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mlp_select.data.discovery import Frame, Paths
from mlp_select.data.readers.tables.units import UNITS
from mlp_select.errors import InputError, names_flags, option, within
from mlp_select.files.text import PathLike, key
from mlp_select.problems.dimensions import Dimension
from mlp_select.problems.space import Space

Names = str | Sequence[str]


def names_in(given: Names | None) -> list[str]:
    """Return the names in a list, in a text with commas, or in a list of such texts."""
    items = [given] if isinstance(given, str) else given or ()
    return [name.strip() for item in items for name in str(item).split(",") if name.strip()]


def names_option(name: str, names: Sequence[str]) -> str:
    """Return an option with a list of names, as this caller would write it."""
    is_flag = names_flags()
    return f"{option(name)} {shlex.quote(','.join(names))}" if is_flag else option(name, [*names])


@dataclass(frozen=True, eq=False)
class ReadOptions:
    """The options of `read_benchmarks`, which explains each. They are also the commands' flags."""

    unit: str | None = None
    problem_type: str | None = None
    gpu: str | None = None
    exclude: str | Paths = ()
    solutions: Paths = ()
    workload: PathLike | Frame | None = None
    library: PathLike | None = None
    kernel_columns: Names = ()
    triton_key: Names = ()
    dims: Names | Space | None = None
    pool: Names = ()

    def __post_init__(self) -> None:
        unit = self.unit and self.unit.lower()
        if unit is not None and unit not in UNITS:
            raise InputError(f"{option('unit')} must be one of {', '.join(UNITS)}, found {unit!r}")
        object.__setattr__(self, "unit", unit)
        if self.dimensions:
            with within(option("dims")):
                Space(tuple(map(Dimension, self.dimensions)))  # This refuses too many, or twins.

    @cached_property
    def dimensions(self) -> tuple[str, ...]:
        """The names in `dims`. There are none if the problems are GEMM sizes."""
        if isinstance(self.dims, Space):
            return () if self.dims.is_gemm else self.dims.names
        if isinstance(self.dims, str):
            return tuple(names_in(self.dims))
        return tuple(str(name).strip() for name in (() if self.dims is None else self.dims))

    def pools(self, column: str) -> bool:
        """Return whether the user asked to pool the rows that differ only in this column."""
        return key(column) in map(key, names_in(self.pool))
