"""`load`: a selector from a folder, a library node, a logic file or a runtime file."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mlp_select.errors import InputError, within
from mlp_select.files.packed import is_packed, read_packed
from mlp_select.files.text import PathLike
from mlp_select.files.yaml_reader import read_yaml
from mlp_select.inference.selector import Selector
from mlp_select.store.folder import CARD, LIBRARY, is_selector_folder, load_folder, matches_card
from mlp_select.tensile import runtime
from mlp_select.tensile.library import decode_node
from mlp_select.tensile.logic_reader import decode_logic, is_list_logic, is_mlp_logic

log = logging.getLogger(__name__)


def read_document(path: Path) -> Any:
    if not is_packed(path):
        return read_yaml(path)
    document = read_packed(path)
    runtime.require_plain(document)
    return document


def _decode(document: Any, problem_type: str | None, gpu: str | None) -> Selector:
    if runtime.is_runtime(document):
        return runtime.decode_runtime(document, problem_type, gpu)
    if is_mlp_logic(document):
        return decode_logic(document)
    if is_list_logic(document):
        raise InputError("this logic file holds a table of sizes, not a network; train on it")
    if not isinstance(document, dict):
        raise InputError("not a selector: expected a library node, a logic file or a runtime file")
    return decode_node(document)


def load(path: PathLike, *, problem_type: str | None = None, gpu: str | None = None) -> Selector:
    """Read a selector folder, or a library, logic or runtime file (`.yaml` or `.dat`).

    A `library.yaml` or `card.yaml` in a selector folder stands for the folder. `problem_type` and
    `gpu` choose among the networks of a runtime file that has several.
    """
    path = Path(path)
    if path.is_dir():
        return load_folder(path)
    if path.name in (LIBRARY, CARD) and (path.parent / CARD).exists():
        if path.name == CARD or matches_card(path.parent):
            return load_folder(path.parent)
        log.warning("%s does not match the hash in its %s, so the card is ignored", path, CARD)
    with within(path):
        return _decode(read_document(path), problem_type, gpu)


def load_all(
    selectors: Selector | PathLike | Iterable[Selector | PathLike],
) -> list[tuple[str, Selector]]:
    """Each selector with a name for it. A folder of selector folders stands for all of those."""
    given = [selectors] if isinstance(selectors, Selector | str | os.PathLike) else selectors
    loaded = []
    for position, item in enumerate(given):
        if isinstance(item, Selector):
            loaded.append((f"selector {position}", item))
            continue
        cards = () if is_selector_folder(Path(item)) else sorted(Path(item).glob(f"[!.]*/{CARD}"))
        paths = [card.parent for card in cards] or [Path(item)]
        loaded += [(str(path), load(path)) for path in paths]
    if not loaded:
        raise InputError("no selector was given")
    return loaded
