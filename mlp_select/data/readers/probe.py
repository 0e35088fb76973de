"""What the reader of a format is given, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mlp_select.data.options import ReadOptions
from mlp_select.data.raw_table import RawTable
from mlp_select.data.readers import wide_csv
from mlp_select.data.readers.csv_text import CsvFile, find_header
from mlp_select.data.readers.tables.header import has_sizes
from mlp_select.files.text import ending, key, read_lines, read_text
from mlp_select.problems.kernel import Kernel

_START_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Probe:
    """A file whose format is sought. It keeps what several formats ask about it."""

    path: Path
    options: ReadOptions = field(default_factory=ReadOptions)

    @property
    def ending(self) -> str:
        return ending(self.path)

    @cached_property
    def start(self) -> str:
        """The first characters, which tell what kind of YAML or JSON document the file is."""
        return read_text(self.path, first=_START_CHARACTERS)

    @cached_property
    def table(self) -> CsvFile | None:
        """The file as a CSV, if it has a header with GEMM sizes or with the named dimensions."""
        dims = set(map(key, self.options.dimensions))

        def is_header(keys: list[str]) -> bool:
            return dims <= set(keys) if dims else has_sizes(keys) or wide_csv.is_header(keys)

        return find_header(self.path, is_header)

    def has_line(self, test: Callable[[str], object], *clues: str) -> bool:
        """Return whether some line passes `test`. Only lines with one of `clues` are tested."""
        return any(clue in line and test(line) for line in read_lines(self.path) for clue in clues)


class Contents(NamedTuple):
    """What one file holds."""

    raw_tables: Sequence[RawTable] = ()
    solutions: tuple[Kernel, ...] = ()  # These are the kernels whose parameters it has.
    format: str = ""  # A reader sets this if it can say more than the format's name.
