"""`Layout`: what each column of one table is for, given its header and the user's options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mlp_select.data.options import ReadOptions, names_in, names_option
from mlp_select.data.readers.tables.header import (
    NAME_KEYS,
    SIZE_KEYS,
    Role,
    column,
    has_sizes,
    role_of,
)
from mlp_select.data.readers.tables.units import is_main_measurement, is_measurement
from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.files.text import key

_LISTED_COLUMNS = 40  # A message lists no more columns than this.


@dataclass(frozen=True)
class Layout:
    """The role of each column, and the columns of the problem's dimensions in their order."""

    roles: tuple[Role, ...]
    size: tuple[int | None, ...]  # A GEMM's batch may have no column.
    dims: tuple[str, ...] = ()  # These are the names of the dimensions, unless they are a GEMM's.

    def of(self, *roles: Role) -> list[int]:
        """Return the columns that have one of these roles."""
        return [i for i, role in enumerate(self.roles) if role in roles]

    def with_role(self, columns: Sequence[int], role: Role) -> "Layout":
        """Return the layout in which these columns have another role."""
        return replace(
            self, roles=tuple(role if i in columns else x for i, x in enumerate(self.roles))
        )


def named_column(header: Sequence[str], name: str) -> int:
    """Return the column that a user names, exactly or else in any letter case and punctuation."""
    found = column(header, [name]) if name in header else column([*map(key, header)], [key(name)])
    if found is None:
        listed = first_few(map(quote, header), _LISTED_COLUMNS)
        raise InputError(f"no column {quote(name)} among {listed}")
    return found


def _flagged_columns(header: Sequence[str], flag: str, names: Sequence[str]) -> list[int]:
    try:
        columns = [named_column(header, name) for name in names]
    except InputError as error:
        raise InputError(f"{option(flag)}: {error}") from None
    if flag == "dims" and len(set(columns)) < len(columns):
        raise InputError(f"{option(flag)}: a column is named twice")
    return columns


def _no_sizes(header: Sequence[str]) -> InputError:
    """Return the error for a table without m, n and k, with the `dims` that it seems to have."""
    message = f"expected the columns m, n and k, found {first_few(map(quote, header), 20)}"
    if not any(map(is_measurement, header)):
        return InputError(message)
    roles = (Role.SIZE, Role.PROBLEM, Role.UNKNOWN)
    likely = [
        name for name in header if role_of(name) in roles and key(name) not in ("gpu", "arch")
    ]
    return InputError(
        f"{message}. If these are timings of other kernels than GEMMs, name the columns that "
        f"describe the problem, as in {names_option('dims', likely or ['length', 'dtype'])}. The "
        "other columns then identify the kernel"
    )


def layout_of(
    header: Sequence[str], options: ReadOptions, holds_types: Callable[[int], bool]
) -> Layout:
    """Find the roles by name. A column that holds nothing but data types is part of the problem."""
    keys, roles = list(map(key, header)), list(map(role_of, header))
    size: Sequence[int | None]
    if dims := options.dimensions:
        size = _flagged_columns(header, "dims", dims)
    elif has_sizes(keys):
        size = [column(keys, names) for names in SIZE_KEYS]
    else:
        raise _no_sizes(header)
    for name in NAME_KEYS:
        column(keys, [name])  # This refuses two columns of that name.
    has_time = any(is_main_measurement(x) for i, x in enumerate(header) if i not in size)
    for i, role in enumerate(roles):
        if i in size:
            roles[i] = Role.SIZE
        elif options.pools(header[i]) and role is not Role.MEASUREMENT:
            roles[i] = Role.IGNORED
        elif role is Role.SIZE:
            roles[i] = Role.UNKNOWN
        elif role is Role.MEASUREMENT and has_time and keys[i].endswith("rate"):
            roles[i] = role if is_main_measurement(header[i]) else Role.UNKNOWN  # A dilation rate.
        elif role is Role.UNKNOWN and holds_types(i):
            roles[i] = Role.PROBLEM
    for i in _flagged_columns(header, "kernel_columns", names_in(options.kernel_columns)):
        if roles[i] is Role.SIZE:
            raise InputError(f"{option('kernel_columns')}: {quote(header[i])} is part of the size")
        if roles[i] not in (Role.NAME, Role.INDEX):
            roles[i] = Role.SETTING
    return Layout(tuple(roles), tuple(size), dims)
