"""Sizes as people type them, alone or in a list."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlp_select.errors import InputError, quote, within
from mlp_select.files.text import read_lines
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import Size
from mlp_select.rocm.call import Call, call_size

SIZE_FORMS = "M,N,K or M,N,batch,K"

_EXACT = re.compile(r"-\s*Exact:\s*\[(.*)\]", re.IGNORECASE)
_STARTS_AS_SIZE = re.compile(
    r'[\s"(\[,;]*[-+]?[\d.]+[\s",;x\u00d7*|]+-?\d|[mnk] *[=:]', re.IGNORECASE
)
_QUOTED_THOUSANDS = re.compile(
    r'"([1-9]\d{0,2}(?:,\d{3})+)"(?=\s*[,;\t])|(?<=[,;\t]) *"([1-9]\d{0,2}(?:,\d{3})+)"'
)
_BATCH_NAMES = ("b", "batch", "batch_count")
_ORDERS = {3: ("m", "n", "k"), 4: ("m", "n", "batch", "k")}


def _by_name(pairs: Sequence[tuple[str, str]]) -> Size:
    names = dict.fromkeys(_BATCH_NAMES, "batch_count")
    if unknown := {name for name, _ in pairs} - {*"mnk", *names}:
        raise InputError(f"a size has m, n, k and batch, found {quote(min(unknown))}")
    return call_size({names.get(name, name): value for name, value in pairs})


def parse_size(text: str, order: Sequence[str] = ()) -> Size:
    """Parse `MxNxK`, `MxNxBATCHxK` in Tensile's order, or names as in `m=64,n=64,k=128`.

    `order` names the numbers, where a heading has given another order.
    """
    text = _QUOTED_THOUSANDS.sub(lambda found: (found[1] or found[2]).replace(",", ""), text)
    if named := re.findall(r"(?<![a-z])([a-z_]+) *[=:] *([^\s,;]+)", text.lower()):
        return _by_name(named)
    fields = re.split(r"\s*[,;xX\u00d7*|]\s*|\s+", text.replace('"', "").strip("()[] \t\n,;|"))
    if re.search(r"\d,\d{3}\b", text) and re.search(r"\d\s*[\sxX;]\s*\d", text):
        raise InputError(f"{quote(text.strip())} seems to have thousands separators; remove them")
    if order and len(fields) != len(order):
        raise InputError(f"expected {' '.join(order)}, found {quote(text.strip())}")
    if not order and len(fields) not in _ORDERS:
        raise InputError(f"a size is {SIZE_FORMS}, found {quote(text.strip())}")
    return _by_name(list(zip(order or _ORDERS[len(fields)], fields, strict=True)))


def _heading(line: str) -> list[str]:
    words = re.findall(r"[a-wyz_0-9]+", line[:200].lower())  # An x separates words, as in MxNxK.
    return words if {*"mnk"} <= set(words) <= {*"mnk", *_BATCH_NAMES} else []


def _entry(line: str) -> tuple[str, bool]:
    """Return the line without its comment, and whether it is Tensile's `- Exact: [...]`."""
    text = line.partition("#")[0].strip()
    exact = _EXACT.match(text)
    return (",".join(exact[1].split(",")[:4]), True) if exact else (text, False)


def starts_as_size(line: str) -> bool:
    return bool(_STARTS_AS_SIZE.match(_entry(line)[0]))


def _margin(text: str) -> int:
    """Count the empty cells that start a row. Every row of a sheet with a margin has as many."""
    return len(re.findall("[,;]", text[: len(text) - len(text.lstrip(',; "'))]))


def listed_calls(path: Path) -> Iterator[Call]:
    """Yield a call for each line that holds a size, below any title."""
    order: list[str] = []
    margin = None
    for number, line in enumerate(read_lines(path), start=1):
        if heading := _heading(line):
            order = heading
            continue
        text, is_exact = _entry(line)
        if not text.strip(',;|\t" ') or (margin is None and not starts_as_size(line)):
            continue
        margin = _margin(text) if margin is None else margin
        with within(f"line {number}"):
            if _margin(text) != margin:
                raise InputError("a row starts with an empty cell, so a dimension is missing")
            yield Call(Problem(), parse_size(text, () if is_exact else order), line=number)
