"""The rows of a table whose kernel did not run, or gave a wrong result."""

import re
from functools import partial

import numpy as np

from mlp_select.data.cells import CANNOT_RUN, SKIPPED
from mlp_select.data.notes import ReadLog
from mlp_select.data.readers.csv_text import is_blank
from mlp_select.data.readers.tables.header import FAIL_KEYS, Role
from mlp_select.data.readers.tables.layout import Layout
from mlp_select.data.readers.tables.table import InputTable
from mlp_select.files.text import key
from mlp_select.problems.epilogue import OFF, ON
from mlp_select.rocm.bench_output import MOST_ERROR

_GOOD, _BAD, _SKIP, _UNKNOWN = range(4)
_GOOD_WORDS = re.compile(
    "ok|pass(ed)?|success(ful)?|correct|valid|verified|done|completed?|converged|good|noerror"
    "|nocheck|notverified|unverified|unchecked"
)
_BAD_WORDS = re.compile(
    "fail|error|incorrect|wrong|crash|timed?out|cannot|unsupported|notsupported|invalid|mismatch"
    "|^oom|outof|didnotsatisfy|^bad|^nan$"
    "|^(not?|un)(ok|pass(ed)?|success(ful)?|correct|valid|good)$"
)
_FAULT = "(error|fail(ure|ed)?|crash|timeout|mismatch)(e?s)?"
# These phrases name a fault only to deny it, as in "no errors", "0 failed" and "error-free".
_DENIALS = re.compile(
    rf"(?<![a-z\d.])(not?|0|zero|without)[\s_-]*{_FAULT}(\s+(or|and)\s+{_FAULT})*"
    rf"|{_FAULT}([\s_-]*(free|less|safe)|\s*[:=]\s*(0|none|no|false)(?![\w.]))"
)


def _verdict(column: str, cell: str) -> int:
    """Read one cell. A number under `status` tells nothing, since 0 may be success or false."""
    word = key(cell)
    if is_blank(cell) or _GOOD_WORDS.fullmatch(word):
        return _GOOD
    rest, denials = _DENIALS.subn(" ", cell.lower())
    if _BAD_WORDS.search(key(rest)):
        return _BAD
    if word.startswith("skip") or word == "notrun":
        return _SKIP
    if denials:
        return _GOOD
    if cell.lower() in ON | OFF and not (column == "status" and word.isdigit()):
        return _GOOD if (cell.lower() in ON) != (column in FAIL_KEYS) else _BAD
    is_message = column in FAIL_KEYS and cell[0].isalpha()
    return _BAD if is_message else _UNKNOWN


def apply_verdicts(table: InputTable, layout: Layout, speed: np.ndarray, log: ReadLog) -> list[int]:
    """Overwrite the speeds of such rows, and return the columns that were not fully understood."""
    failed, unclear = np.zeros(len(table), bool), []
    for i in layout.of(Role.VERDICT):
        codes, verdicts = table.parsed(i, partial(_verdict, key(table.header[i])))
        failed |= (np.array(verdicts) == _BAD)[codes]
        speed[(np.array(verdicts) == _SKIP)[codes] & ~(speed > 0)] = SKIPPED
        if _UNKNOWN in verdicts:
            unclear.append(i)
    for i in layout.of(Role.ERROR):
        error, blank = table.numbers(i)
        failed |= ~(np.abs(error) <= MOST_ERROR) & ~blank
    wrong = failed & (speed > 0)
    log.add("wrong_result", table.line(wrong), np.count_nonzero(wrong))
    speed[failed] = CANNOT_RUN
    return unclear
