"""Printing for all commands. Text from files is never taken as markup."""

from __future__ import annotations

import csv
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from mlp_select.files.table import Table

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


def print_table(table: Table) -> None:
    """Print a table. It is never wrapped or cut, so that a kernel's name can be copied."""
    from rich import box
    from rich.console import Console
    from rich.table import Table as Grid
    from rich.text import Text

    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for i, title in enumerate(table.header):
        grid.add_column(title, justify="left" if i in table.left else "right")
    for row in table.rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    console = Console(width=100_000, safe_box=True)
    with console.capture() as captured:
        console.print(grid)
    if table.title:
        print(f"{table.title}:")
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    if table.footer:
        print(f"{table.footer}.")


def print_tables(tables: Iterable[Table]) -> None:
    """Print tables, with an empty line after each."""
    for table in tables:
        print_table(table)
        print()


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share of the work done. Its first call shows a bar."""
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True))
    task = bar.add_task(title, total=1)

    def show(share: float) -> None:
        bar.start()
        bar.update(task, completed=share)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
