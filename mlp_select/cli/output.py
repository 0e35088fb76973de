"""Printing for all commands. Text from files is never taken as markup."""

from __future__ import annotations

import csv
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlp_select.data.benchmarks import Benchmarks
    from mlp_select.data.sources import ReadOptions
    from mlp_select.evaluation.tables import ScoreTable

log = logging.getLogger(__name__)

HOW_TO_ENABLE = """\
To switch it on: copy {path} into a folder named Experimental in hipBLASLt's logic tree,
rebuild with --experimental, and run with TENSILE_SOLUTION_SELECTION_METHOD=1."""


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def _csv_cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")):
        return f"'{value}"
    return "" if value is None else value


def print_csv(rows: Iterable[Sequence[object]]) -> None:
    """Print rows as CSV. Text that a spreadsheet would run as a formula gets a ' in front."""
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(_csv_cell, row) for row in rows)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, left: Sequence[int] = (0,)
) -> None:
    """Print a table. It is never wrapped or cut, so that a kernel's name can be copied."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for i, title in enumerate(header):
        table.add_column(title, justify="left" if i in left else "right")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console(width=100_000, safe_box=True)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_scores(tables: Iterable[ScoreTable]) -> None:
    for table in tables:
        print(f"{table.title}:")
        print_table(table.header, table.rows)
        print(f"{table.footer}\n" if table.footer else "")


def size_label(size: Sequence[int]) -> str:
    return "x".join(map(str, size))


def read_and_warn(data: Sequence[str], options: ReadOptions) -> Benchmarks:
    """Read the table that the command's DATA names, and print its notes as warnings."""
    from mlp_select.data.notes import warn_about
    from mlp_select.data.read import read_benchmarks

    benchmarks = read_benchmarks(data, **asdict(options))
    if benchmarks.simulated:
        log.warning("this data is simulated, and describes no real GPU")
    warn_about(benchmarks.notes)
    return benchmarks


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Show a bar on stderr, and yield a function that takes the share of the work done."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task(title, total=1)
        yield lambda share: bar.update(task, completed=share)
