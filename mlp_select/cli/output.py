"""Printing. Text from files is never taken as markup."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from mlp_select.data.benchmarks import Note

log = logging.getLogger(__name__)

HOW_TO_ENABLE = """\
To switch it on: copy {path} into hipBLASLt's logic tree, rebuild (with --experimental if it is
below a folder named Experimental), and run with TENSILE_SOLUTION_SELECTION_METHOD=1."""


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, left: Sequence[int] = (0,)
) -> None:
    """Never wrapped or cut, so that a kernel's name can be copied."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for i, title in enumerate(header):
        table.add_column(title, justify="left" if i in left else "right")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console(width=100_000, safe_box=True)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_scores(tables: Iterable[Any]) -> None:
    for table in tables:
        print(f"{table.title}:")
        print_table(table.header, table.rows)
        print(f"{table.footer}\n")


def warn_about(notes: Iterable[Note]) -> None:
    """One line for each kind of note. `inspect` lists them all."""
    by_kind = defaultdict(list)
    for note in notes:
        by_kind[note.kind].append(note)
    for first, *rest in by_kind.values():
        more = f" (and likewise in {len(rest)} more files; see inspect)" if rest else ""
        log.warning("%s%s", first, more)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task(title, total=1)
        yield lambda share: bar.update(task, completed=share)
