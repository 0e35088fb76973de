"""The columns of one table, by what they are for."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlp_select.data.readers.csv_text import key
from mlp_select.data.readers.tables.header import SIZE_KEYS, Role, column, has_sizes, role_of
from mlp_select.data.readers.tables.table import Table
from mlp_select.errors import InputError, first_few, option, quote, within
from mlp_select.gemm.elements import is_known

_COLUMNS_IN_ERROR = 20


@dataclass(frozen=True)
class Layout:
    roles: tuple[Role, ...]
    size: tuple[int | None, ...]  # the columns of M, N, batch and K

    def of(self, *roles: Role) -> list[int]:
        return [i for i, role in enumerate(self.roles) if role in roles]


def _holds_types(table: Table, i: int) -> bool:
    own = table.columns[i]
    return is_known(own.first()) and all(is_known(cell) for cell in own.encoded().cells if cell)


def _named_columns(table: Table, names: Sequence[str]) -> list[int]:
    keys, found = table.keys, []
    for name in names:
        if (i := column(keys, [key(name)])) is None:
            listed = first_few(map(quote, table.header), _COLUMNS_IN_ERROR)
            raise InputError(f"{option('kernel_columns')}: no column {quote(name)} among {listed}")
        if role_of(table.header[i]) is Role.SIZE:
            raise InputError(f"{option('kernel_columns')}: {quote(name)} is part of the size")
        found.append(i)
    return found


def layout_of(table: Table, kernel_columns: Sequence[str] = ()) -> Layout:
    """By their names; and a column that holds nothing but data types is part of the problem."""
    keys, roles = table.keys, list(map(role_of, table.header))
    with within(table.place_of_header):
        if not has_sizes(keys):
            found = first_few(map(quote, table.header), _COLUMNS_IN_ERROR)
            raise InputError(f"expected the columns m, n and k, found {found}")
        size = tuple(column(keys, names) for names in SIZE_KEYS)
        for i, role in enumerate(roles):
            if role is Role.SIZE and i not in size:
                roles[i] = Role.UNKNOWN
            if roles[i] is Role.UNKNOWN and _holds_types(table, i):
                roles[i] = Role.PROBLEM
        for i in _named_columns(table, kernel_columns):
            if roles[i] not in (Role.NAME, Role.INDEX):
                roles[i] = Role.CONFIG
    return Layout(tuple(roles), size)
