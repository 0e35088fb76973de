"""Notes on what a reader dropped or doubts. docs/inputs.md lists the kinds."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, SupportsInt

from mlp_select.errors import option
from mlp_select.problems.sizes import INT64_MAX
from mlp_select.rocm.bench_output import MOST_ERROR

log = logging.getLogger(__name__)

SUSPECT_LEAD = 5  # A timing this many times as fast as its size's other good ones is suspect.

# Each text follows a count. `{}` is a detail, and a word in backticks is an argument.
NOTES = {
    "empty_file": "empty, so skipped",
    "skipped_file": "skipped: {}",
    "cut_row": "rows are cut short, so dropped",
    "short_row": "rows leave out their last columns, which are read as empty",
    "cut_number": "last number has no line end and looks cut short, so dropped",
    "no_line_end": "last line has no line end; it looks whole, so it is kept",
    "repeated_header": "headers are repeated, as by appended runs; the rows after them are read",
    "repeated_name": "kernels share a name with another; they are kept apart, as {}",
    "odd_spaces": "names have a no-break or invisible space, which is read as a plain one or none",
    "text_column": "columns hold only text, so they are not kernels",
    "unused_column": (
        "columns vary but are not used: {}. Name those of a table that tell kernels apart in "
        "`kernel_columns`, and those that describe the problem in `dims`"
    ),
    "changes_winner": "columns are not used but change the winner, so training is refused: {}",
    "other_kernels": "functions or operators have other dimensions, so are left out: {}",
    "predicted": "entries are predictions of an earlier export, not measurements, so are left out",
    "mixed_dimension": "dimensions have words among their numbers, so each is a category: {}",
    "not_times": "columns hold indices, counts or ratios, so they are not kernels: {}",
    "other_precision": (
        "kernels compute at a lower precision than the others, so they are a problem type of their "
        "own: {}"
    ),
    "other_type": (
        "types of operands are stated by the names of files or kernels, so each is a problem type "
        "of its own: {}"
    ),
    "files_disagree": (
        "folders or files disagree about the same problems, as two versions or GPUs do, so each is "
        "a problem type of its own: {}"
    ),
    "statistics": "columns are statistics of another, so they are not kernels: {}",
    "other_unit": "rows are in a unit that is no time or rate, so dropped: {}",
    "pooled_argument": "arguments vary between timings that are pooled: {}",
    "bad_dimension": "rows have a zero or negative dimension, so dropped",
    "too_large": "rows have M*N*K*batch past 2^63, so dropped",
    "negative": "values are negative but not -1, so taken as not measured",
    "not_finite": "values are NaN or infinite, so taken as not measured",
    "wrong_result": (
        f"rows failed their check or have an error above {MOST_ERROR}, so the kernel counts as "
        "unable to run that size"
    ),
    "faulty_kernel": (
        "timings are of kernels that once crashed, hung or gave a wrong result, so those count as "
        "unable to run"
    ),
    "unnamed_kernel": "rows name no kernel; they can serve only as a baseline",
    "unnamed_skip": "solutions were skipped as slow, but the log does not tell which",
    "winner_repeat": "Winner blocks repeat a row, and are not counted again",
    "only_winners": "sizes have one kernel each, which is taken as the winner of a tuning run",
    "swapped": "rows are aiter's, which is row-major, so M and N are swapped",
    "key_assumed": "key is taken to be M, N, K; if it is not, pass `triton_key`",
    "ranges_unused": "ranges are not sizes, so only the file's solutions are used",
    "repeats": "cells were timed more than once; the median is used",
    "conflict": "cells have both a timing and a -1; the -1 counts",
    "several_builds": "library builds are pooled by kernel name; solution indices are those of {}",
    "gpu_assumed": "tables name no GPU, and are taken to be for {}",
    "short_names": "tables are joined by short kernel names, which different kernels can share",
    "winners_unused": "winner-only rows are left out, since there are timings",
    "baseline": "log rows timed one kernel for their size: a baseline, not training data",
    "baseline_unmatched": (
        "kernels of the baseline log match none of the data's, so it may be from another build; "
        "only its speeds are compared"
    ),
    "excluded": "kernels are excluded",
    "not_excluded": "names to exclude match no kernel: {}",
    "impossibly_fast": "timings are impossibly fast, so taken as not measured: {}",
    "suspiciously_fast": (
        f"timings beat the other kernels by over {SUSPECT_LEAD} times; they are kept, so check "
        "the results or leave the kernel out with `exclude`: {}"
    ),
    "faster_than_any_gpu": "sizes are faster than any GPU; check the unit",
    "no_kernel_ran": "sizes have no timing from any kernel, so they are not trained on",
    "limit_lifted": "kernels ran past the split-K synchroniser limit, so it is not applied to them",
    "not_in_library": "kernels are not in the library: {}",
    "renumbered": "kernels are from another build, and matched by name",
    "by_index": "kernels have no name, so their index is taken on trust",
    "other_shards": (
        "kernels are outside the one shard within which a network picks; exact entries still use "
        "them. The shard is {}"
    ),
    "other_problem_calls": "calls are of another problem type, and weight nothing",
    "not_called": "problem type has no measured size in the workload, so no size is weighted",
    "other_epilogue_calls": "calls have another epilogue, but weight the sizes since no others do",
    "unmeasured_calls": "calls are of unmeasured sizes, and weight nothing",
    "no_shapes": "GEMMs have no recorded shapes, so dropped",
    "no_strides": (
        "GEMMs have no recorded strides, so their transposes are unknown; record with a newer "
        "PyTorch"
    ),
    "left_out": "{}",
    "decode_understated": "{}",
    "type_assumed": "{}",
    "quantized": "{}",
    "mostly_elsewhere": "{}",
    "own_kernels": "{}",
    "replayed_graphs": "{}",
}
# These notes are about a whole file, so they are shown without a count.
_WHOLE_FILE_NOTES = ("empty_file", "skipped_file", *(x for x in NOTES if NOTES[x] == "{}"))


class Note(NamedTuple):
    """Something that a reader dropped or doubts, and how often."""

    file: str  # It is empty if the note is about the merged table.
    kind: str  # This is a key of `NOTES`, which scripts can rely on.
    number: int
    text: str

    def __str__(self) -> str:
        count = "" if self.kind in _WHOLE_FILE_NOTES else f"{self.number:,} "
        return f"{self.file}: {count}{self.text}" if self.file else f"{count}{self.text}"


def note(kind: str, number: int, *, file: str = "", detail: str = "", place: str = "") -> Note:
    """Make a note of a kind in `NOTES`, with arguments spelled as this caller writes them."""
    text = re.sub(r"`(\w+)`", lambda found: option(found[1]), NOTES[kind]).format(detail)
    return Note(file, kind, number, f"{text} (from {place})" if place else text)


@dataclass
class ReadLog:
    """The notes on one file while it is read, each with the first line where it happened."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, tuple[int, str]] = field(default_factory=dict)  # The line and the detail.
    line_word: str = "line"  # A table in memory has rows instead.

    def add(self, kind: str, line: int = 0, count: SupportsInt = 1, detail: str = "") -> None:
        """Count `count` more cases of a kind. A count of zero or false does nothing."""
        if count:
            self.counts[kind] += int(count)
            self.first.setdefault(kind, (line, detail))

    def admits(self, size: Sequence[int], line: int = 0, rows: SupportsInt = 1) -> bool:
        """Return whether rows with this GEMM size are kept, and count them if they are not."""
        m, n, batch, k = size
        if min(size) < 1:
            self.add("bad_dimension", line, rows)
        elif m * n * batch * k > INT64_MAX:
            self.add("too_large", line, rows)
        else:
            return True
        return False

    def notes(self, file: str) -> list[Note]:
        notes = []
        for kind, (line, detail) in self.first.items():
            place = f"{self.line_word} {line}" if line else ""
            notes.append(note(kind, self.counts[kind], file=file, detail=detail, place=place))
        return notes


def warn_about(notes: Iterable[Note]) -> None:
    """Log one warning for each kind of note. `inspect` lists them all."""
    by_kind = defaultdict(list)
    for found in notes:
        by_kind[found.kind].append(found)
    for first, *rest in by_kind.values():
        more = f" (and likewise in {len(rest)} more; see inspect)" if rest else ""
        log.warning("%s%s", first, more)
