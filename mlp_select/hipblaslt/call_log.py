"""Read hipBLASLt's call logs and profiles, and benchmark commands that people write.

No line is ever run. Profiles look like YAML, but real ones are not valid, so patterns read them.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from mlp_select.errors import InputError, within
from mlp_select.files.fields import key, split, whole
from mlp_select.files.text import read_lines, without_colours
from mlp_select.hipblaslt import trace_log
from mlp_select.hipblaslt.arguments import WORKSPACE, call_problem, call_size
from mlp_select.hipblaslt.call import COUNT_KEYS, Call

_MOST_REMEMBERED = 100_000  # Distinct lines whose calls are kept, to save parsing them again.
_PROGRAM = "hipblaslt-bench"
_SIZE_FLAG = re.compile(r"(?<!\S)(?:-[mnk]|--(?:size)?[mnk])[\s=]")
_ENTRY = re.compile(r"\{[^{}]*?function['\"]?: *['\"]?matmul[^{}]*\}?")
_FLAG = re.compile(r"(?<!\S)--?([A-Za-z]\w*)(?:[\s=]+(?!--?[A-Za-z])(\S+))?")
_PAIR = re.compile(r"(?<!\w)(\w+)['\"]?:[ :]*([^,}\s]*)")  # One release doubles some colons.
_END_OF_COMMAND = re.compile(r"[;|&]|\s\d?>|\s#|,")
_LEADING_COUNT = re.compile(rf'\s*(\d{{1,9}})(?: +|[,;])"?(?:[\w./-]*{_PROGRAM}|- *\{{)')
_UNIQ_COUNT = re.compile(r"(?=[ \d]{7} ) +(\d+) ")  # `uniq -c` pads its count to seven characters.
_TRAILING_COUNT = re.compile(r"[,;] *(\d+)[\s,;]*$")
_ALIASES = {"sizem": "m", "sizen": "n", "sizek": "k", "r": "precision", "batch": "batch_count"}
_ALIASES |= {"transposea": "transa", "transposeb": "transb", "user_allocated_workspace": WORKSPACE}


def _commands(line: str) -> list[str]:
    """Return the flags of each command on a line. Threads that log at once share a line."""
    before, *commands = line.split(_PROGRAM)
    if before.lstrip().startswith("#"):
        return []
    flags = (_END_OF_COMMAND.split(command, maxsplit=1)[0] for command in commands)
    return [text for text in flags if _SIZE_FLAG.search(text)]


def _argument_lists(line: str) -> list[list[tuple[str, str]]]:
    if _PROGRAM in line:
        return [_FLAG.findall(command) for command in _commands(line)]
    if "matmul" not in line or line.lstrip().startswith("#"):
        return []
    return [_PAIR.findall(entry) for entry in _ENTRY.findall(line)]


def joined_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. Lines that a backslash continues are joined."""
    parts: list[str] = []
    for number, line in enumerate(map(without_colours, read_lines(path)), start=1):
        parts.append(line.rstrip().removesuffix("\\"))
        if not line.rstrip().endswith("\\"):
            yield number - len(parts) + 1, " ".join(parts)
            parts = []
    if parts:
        yield number - len(parts) + 1, " ".join(parts)


def has_call(line: str) -> bool:
    """Return whether a line records a call, in any of hipBLASLt's logs."""
    return bool(_argument_lists(line)) or trace_log.is_call(line)


def _arguments(pairs: list[tuple[str, str]]) -> dict[str, str]:
    call = {}
    for name, value in pairs:
        call[_ALIASES.get(name.lower(), name.lower())] = value.strip("'\"") or "true"
    if precision := call.pop("precision", ""):
        return {f"{operand}_type": precision for operand in "abcd"} | call
    return call


def _count_column(line: str) -> tuple[str, int] | None:
    """Return the separator and the column of counts, if this heads a table of commands."""
    for separator in ",;\t":
        keys = [key(cell) for cell in line[:1000].split(separator)]
        if len(keys) > 1 and (found := [i for i, x in enumerate(keys) if x in COUNT_KEYS]):
            return separator, found[0]
    return None


def _count(line: str, column: tuple[str, int] | None) -> int:
    """Return how often the line's calls were made: 1, unless a count stands beside them."""
    if column is not None and _PROGRAM in line:
        cells = next(split(iter([line]), column[0])).cells
        if column[1] >= len(cells):
            raise InputError("the row has no call count")
        with within("the call count"):
            return whole(re.sub(r"(?<=\d)[, ](?=\d{3}\b)", "", cells[column[1]].strip()))
    found = _LEADING_COUNT.match(line) or _UNIQ_COUNT.match(line) or _TRAILING_COUNT.search(line)
    return whole(found[1]) if found else 1


def logged_calls(path: Path) -> Iterator[Call]:
    """Yield the calls of a log.

    A log with several masks on has each call in several forms. Its `[Trace]` lines tell the
    least, so they are read only if it has nothing else. But only they state the workspace, so the
    least that they state counts for the calls in the other forms.
    """
    traced = filter(None, map(trace_log.stated_workspace, read_lines(path)))
    workspace = min(traced, key=int, default=None)
    stated = [] if workspace is None else [(WORKSPACE, workspace)]
    column = None
    parsed: dict[str, list[Call]] = {}
    for number, line in joined_lines(path):
        if line not in parsed:
            if not (lists := _argument_lists(line)):
                column = column or (None if parsed else _count_column(line))
                continue
            if len(parsed) > _MOST_REMEMBERED:
                parsed.clear()
            with within(f"line {number}"):
                count, parsed[line] = _count(line, column), []
                for call in (_arguments([*stated, *pairs]) for pairs in lists):
                    calls = count * whole(call.pop("call_count", "1"))
                    parsed[line].append(
                        Call(call_problem(call), call_size(call), calls, call, number)
                    )
        yield from parsed[line]
    if not parsed:
        yield from trace_log.traced_calls(joined_lines(path))
