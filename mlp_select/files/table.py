"""`Table`: rows of text that the terminal and the HTML reports show alike."""

from collections.abc import Collection, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """A table to show. Its cells are never taken as markup."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    left: Collection[int] = (0,)  # These columns hold names, and are aligned to the left.
    title: str = ""
    footer: str = ""  # This has no full stop at its end.
