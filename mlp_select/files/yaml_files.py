"""Reading and writing YAML.

The reader builds plain data from the events of libyaml's parser. That is what makes limits on
nesting and aliases possible, and it is several times faster than PyYAML's constructors. No tag can
run code. Scalars are typed as Tensile types them: `1e-05` is a number, and `on` and dates are text.

What is written reads back with the same types in PyYAML, in Tensile's loader and in our own.
"""

import json
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from mlp_select import limits
from mlp_select.errors import InputError, quote
from mlp_select.files.text import read_text

_WORDS = {"true": True, "yes": True, "false": False, "no": False, "null": None, "~": None, "": None}
_WORDS_FOR_FLOATS = {".nan": "nan", ".inf": "inf", "+.inf": "inf", "-.inf": "-inf"}
_NUMBER = re.compile(r"[-+]?(?:([0-9]{1,40})|(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)")
_STR_TAG = "tag:yaml.org,2002:str"
_TAGS = {f"tag:yaml.org,2002:{x}" for x in ("str", "int", "float", "bool", "null", "seq", "map")}
# Weights are long lists of numbers, which `json` reads ten times as fast as libyaml's events come.
_LONG_NUMBER_LIST = re.compile(r"\[[-+0-9.eE, \n]{200,}+\]")
_LIST_TAG = "!mlp-select-numbers"


@lru_cache(maxsize=4096)
def plain_scalar(text: str) -> Any:
    """Return the value of an unquoted scalar."""
    if number := _NUMBER.fullmatch(text):
        return int(text) if number[1] else float(text)
    word = text.lower()
    return float(_WORDS_FOR_FLOATS[word]) if word in _WORDS_FOR_FLOATS else _WORDS.get(word, text)


@dataclass(slots=True)
class _Open:
    """A collection whose end has not come yet. A mapping's keys and values alternate."""

    anchor: str | None
    items: list[Any] = field(default_factory=list)
    nested_values: int = 0
    height: int = 0


@dataclass
class Aliases:
    """The anchors of one file so far, and how many values its aliases have stood for.

    Each anchor has its value, the number of values inside that, and its depth of nesting.
    """

    anchors: dict[str, tuple[Any, int, int]] = field(default_factory=dict)
    expanded: int = 0


def _mapping(items: list[Any]) -> dict[Any, Any]:
    keys = items[::2]
    try:
        mapping = dict(zip(keys, items[1::2], strict=True))
    except TypeError:
        raise InputError("a mapping key must be a plain value") from None
    if len(mapping) < len(keys):
        first_use = (key for key, kept in zip(keys, [*mapping, ...], strict=False) if key != kept)
        raise InputError(f"the key {quote(next(first_use, keys[-1]))} appears twice in a mapping")
    return mapping


def _build(parser: Any, aliases: Aliases, lists: deque[list[float]]) -> Any:
    """Build the document. Each empty list that has `_LIST_TAG` takes its items from `lists`."""
    stack = [_Open(None)]
    items = stack[0].items
    anchors = aliases.anchors
    try:
        while event := parser.get_event():
            kind = type(event)
            tag = getattr(event, "tag", None)
            if tag and tag not in _TAGS and not (tag == _LIST_TAG and lists):
                raise InputError(f"the tag {quote(tag)} is not allowed")
            if kind is yaml.ScalarEvent:
                is_text = event.style or tag == _STR_TAG
                items.append(event.value if is_text else plain_scalar(event.value))
                if event.anchor:
                    anchors[event.anchor] = (items[-1], 0, 0)
            elif kind is yaml.SequenceStartEvent or kind is yaml.MappingStartEvent:
                limits.check(len(stack), limits.NESTING, "levels of nesting")
                stack.append(_Open(event.anchor, lists.popleft() if tag == _LIST_TAG else []))
                items = stack[-1].items
            elif isinstance(event, yaml.CollectionEndEvent | yaml.AliasEvent):
                if isinstance(event, yaml.AliasEvent):
                    if event.anchor not in anchors:
                        raise InputError(f"the alias *{event.anchor} has no anchor before it")
                    value, count, height = anchors[event.anchor]
                    aliases.expanded += count + 1
                    limits.check(aliases.expanded, limits.ALIASED_VALUES, "values behind aliases")
                    limits.check(len(stack) - 1 + height, limits.NESTING, "levels of nesting")
                else:
                    done = stack.pop()
                    value = items if kind is yaml.SequenceEndEvent else _mapping(items)
                    count, height = done.nested_values + len(items), done.height + 1
                    if done.anchor:
                        anchors[done.anchor] = (value, count, height)
                parent = stack[-1]
                parent.nested_values += count
                parent.height = max(parent.height, height)
                items = parent.items
                items.append(value)
            elif kind is yaml.DocumentStartEvent and items:
                raise InputError("a second YAML document starts here; a file may hold only one")
            if len(items) > limits.WEIGHTS:
                limits.check(len(items), limits.WEIGHTS, "items in one list")
    except InputError as error:
        raise InputError(f"line {event.start_mark.line + 1}: {error}") from None
    return items[0] if items else None


def _parse_with_number_lists(text: str) -> Any:
    """Parse YAML, but read each long list of numbers apart, with a tagged `[]` in its place.

    Raises `ValueError` or `YAMLError` wherever the result might differ, as when such a list turns
    out to be part of a comment or a string.
    """
    lists: deque[list[float]] = deque()

    def set_aside(match: re.Match[str]) -> str:
        limits.check(match[0].count(","), limits.WEIGHTS, "items in one list")
        lists.append(json.loads(match[0], parse_int=plain_scalar))
        return f"{_LIST_TAG} []"

    document = _build(yaml.CBaseLoader(_LONG_NUMBER_LIST.sub(set_aside, text)), Aliases(), lists)
    if lists:
        raise ValueError("a list was not a node of the document")
    return document


def parse_yaml(text: str, aliases: Aliases | None = None) -> Any:
    """Parse YAML. If a file is parsed in pieces, `aliases` carries its anchors between them."""
    if aliases is None and _LONG_NUMBER_LIST.search(text) and _LIST_TAG not in text:
        with suppress(ValueError, yaml.YAMLError):  # The plain parse gives a fault's line.
            return _parse_with_number_lists(text)
    try:
        return _build(yaml.CBaseLoader(text), aliases or Aliases(), deque())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = " ".join(filter(None, (error.problem, error.context)))
        raise InputError(f"line {line}: not valid YAML: {cause}") from None
    except yaml.YAMLError as error:
        raise InputError(f"not valid YAML: {str(error).splitlines()[0]}") from None


def read_yaml(path: Path, *, limit: int = limits.DOCUMENT_BYTES) -> Any:
    """Read a YAML file of at most `limit` bytes."""
    return parse_yaml(read_text(path, limit=limit))


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # An alias is fatal to Tensile's loader.


def _represent_text(dumper: Any, text: str) -> yaml.Node:
    looks_typed = not isinstance(plain_scalar(text), str)
    style = "|" if "\n" in text else "'" if looks_typed else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)


def _represent_list(dumper: Any, items: list[Any]) -> yaml.Node:
    inline = not any(isinstance(item, dict | list | str) for item in items)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=inline)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, _represent_list)
_Dumper.add_representer(tuple, lambda dumper, items: _represent_list(dumper, list(items)))


def dump_yaml(value: Any) -> bytes:
    """Return YAML. Floats look like `1.0e-05`, the one form that every loader takes as a number."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, width=100, encoding="utf-8")
