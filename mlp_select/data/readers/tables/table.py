"""A table whose columns list each distinct cell once, so that it is parsed only once."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from mlp_select import limits
from mlp_select.data.readers.csv_text import NumberFormat, key
from mlp_select.errors import InputError, quote
from mlp_select.gemm.sizes import INT64_MAX

T = TypeVar("T")

_FIRST_TABLE_SIZE = 1024  # pandas would start with a hash table that has a place for every row


class Column(Protocol):
    def encoded(self) -> "TextColumn": ...

    def floats(self) -> "Numbers | None":
        """None if the cells are text, which has to be parsed."""

    def varies(self) -> bool: ...

    def first(self) -> str: ...


class Numbers(NamedTuple):
    values: np.ndarray  # NaN where blank
    blank: np.ndarray


@dataclass(frozen=True)
class TextColumn:
    codes: np.ndarray  # for each row a position in `cells`
    cells: Sequence[str]  # stripped; each is some row's

    def encoded(self) -> "TextColumn":
        return self

    def floats(self) -> None:
        return None

    def varies(self) -> bool:
        return len(set(self.cells)) > 1

    def first(self) -> str:
        return self.cells[self.codes[0]]


@dataclass(frozen=True)
class Table:
    """It has at least one row."""

    header: Sequence[str]
    columns: Sequence[Column]
    lines: np.ndarray | range  # where each row stands
    place_of_header: str = "the header"
    line_word: str = "row"
    number_format: NumberFormat = NumberFormat()  # noqa: RUF009 (it is frozen)
    written_as: Mapping[str, str] = field(default_factory=dict)  # the names before `renamed`
    is_ended: bool = True  # the last row has its line end, so no cell of it can be cut

    @property
    def keys(self) -> list[str]:
        return [key(name) for name in self.header]

    def __len__(self) -> int:
        return len(self.lines)

    def line(self, mask: np.ndarray) -> int:
        """Of the first row in `mask`."""
        return int(self.lines[int(mask.argmax())])

    def fault(self, row: int, error: object) -> InputError:
        return InputError(f"{self.line_word} {self.lines[row]}: {error}")

    def parsed(self, column: int, parse: Callable[[str], T]) -> tuple[np.ndarray, list[T]]:
        """For each row a position among the results of `parse`, and those."""
        text, results = self.columns[column].encoded(), []
        for code, cell in enumerate(text.cells):
            try:
                results.append(parse(cell))
            except InputError as error:
                row = int((text.codes == code).argmax())
                name = self.written_as.get(self.header[column], self.header[column])
                raise self.fault(row, f"{error} (column {quote(name)})") from None
        return text.codes, results

    def numbers(self, column: int) -> Numbers:
        if (numbers := self.columns[column].floats()) is not None:
            return numbers
        codes, values = self.parsed(column, self.number_format.number)
        blank = np.array([value is None for value in values])
        return Numbers(np.array(values, np.float64)[codes], blank[codes])

    def described(
        self, columns: Sequence[int], describe: Callable[[dict[int, str]], T]
    ) -> tuple[np.ndarray, list[T]]:
        """As `parsed`, for each combination of these columns' cells."""
        texts = [self.columns[i].encoded() for i in columns]
        codes, firsts = combinations([(x.codes, len(x.cells)) for x in texts], len(self))
        limits.check(len(firsts), limits.KERNELS, "kernels or problem types")
        results = []
        for row in firsts.tolist():
            cells = {i: x.cells[x.codes[row]] for i, x in zip(columns, texts, strict=True)}
            try:
                results.append(describe(cells))
            except InputError as error:
                raise self.fault(row, error) from None
        return codes, results

    def rows(self, columns: Sequence[int]) -> Iterator[tuple[str, ...]]:
        texts = [self.columns[i].encoded() for i in columns]
        cells = [map(x.cells.__getitem__, x.codes.tolist()) for x in texts]
        return zip(*cells, strict=True) if cells else iter([()] * len(self))

    def renamed(self, names: Mapping[str, str]) -> "Table":
        """`names` are by key."""
        header = [names.get(key(name), name) for name in self.header]
        return replace(self, header=header, written_as=dict(zip(header, self.header, strict=True)))

    def without(self, keys: Collection[str]) -> "Table":
        kept = [i for i, own in enumerate(self.keys) if own not in keys]
        header, columns = [self.header[i] for i in kept], [self.columns[i] for i in kept]
        return replace(self, header=header, columns=columns)

    def with_column(self, name: str, column: Column) -> "Table":
        return replace(self, header=[*self.header, name], columns=[*self.columns, column])

    def rewritten(
        self, keys: Collection[str], rewrite: Callable[[dict[str, str]], dict[str, str]]
    ) -> "Table":
        """With the columns that `rewrite` makes of the cells under `keys`, in their place."""
        own = self.keys
        columns = [i for i, name in enumerate(own) if name in keys]
        codes, rows = self.described(columns, lambda x: rewrite({own[i]: x[i] for i in x}))
        table = self.without(keys)
        for name in dict.fromkeys(name for row in rows for name in row):
            table = table.with_column(name, TextColumn(codes, [x.get(name, "") for x in rows]))
        return table


def combinations(
    encoded: Sequence[tuple[np.ndarray, int]], rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each row the number of its combination of codes, and the first row of each of those.

    `encoded` has each column's codes, and how many there are.
    """
    varying = [(codes, count) for codes, count in encoded if count > 1]
    if not varying:
        return np.zeros(rows, np.int32), np.zeros(1, np.int64)
    if len(varying) == 1 and (firsts := _firsts(varying[0][0])) is not None:
        return varying[0][0], firsts
    starts_run = np.zeros(rows, bool)  # the rows of one size or one kernel mostly stand together
    starts_run[0] = True
    for codes, _ in varying:
        starts_run[1:] |= codes[1:] != codes[:-1]
    if 2 * np.count_nonzero(starts_run) > rows:
        return _numbered(varying)
    starts = np.flatnonzero(starts_run)
    numbers, firsts = _numbered([(codes[starts], count) for codes, count in varying])
    return np.repeat(numbers, np.diff(starts, append=rows)), starts[firsts]


def _firsts(codes: np.ndarray) -> np.ndarray | None:
    """Where each code first appears, if they do so in their order."""
    highest = np.maximum.accumulate(codes[: codes.argmax() + 1])
    expected = np.arange(highest[-1] + 1, dtype=codes.dtype)
    firsts = np.searchsorted(highest, expected)
    return firsts if (codes[firsts] == expected).all() else None


def _numbered(encoded: Sequence[tuple[np.ndarray, int]]) -> tuple[np.ndarray, np.ndarray]:
    import pandas as pd

    combined, possible = np.zeros(len(encoded[0][0]), np.int64), 1
    for codes, count in encoded:
        if possible * count > INT64_MAX:
            combined, distinct = pd.factorize(combined)
            possible = len(distinct)
        combined *= count
        combined += codes
        possible *= count
    numbers = pd.factorize(combined, size_hint=_FIRST_TABLE_SIZE)[0].astype(np.int32)
    firsts = _firsts(numbers)
    assert firsts is not None  # pandas numbers values as they appear
    return numbers, firsts
