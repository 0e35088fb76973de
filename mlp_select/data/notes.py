"""What a reader dropped or doubts."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

log = logging.getLogger(__name__)

_WHOLE_FILE_NOTES = ("empty_file", "skipped_file")  # these count nothing


class Note(NamedTuple):
    """Something that a reader dropped or doubts, and how often."""

    file: str  # empty if it is about the merged table
    kind: str  # a fixed word, for scripts
    number: int
    text: str

    def __str__(self) -> str:
        count = "" if self.kind in _WHOLE_FILE_NOTES else f"{self.number:,} "
        return f"{self.file}: {count}{self.text}" if self.file else f"{count}{self.text}"


def warn_about(notes: Iterable[Note]) -> None:
    """One line for each kind of note. `inspect` lists them all."""
    by_kind = defaultdict(list)
    for note in notes:
        by_kind[note.kind].append(note)
    for first, *rest in by_kind.values():
        more = f" (and likewise in {len(rest)} more files; see inspect)" if rest else ""
        log.warning("%s%s", first, more)
