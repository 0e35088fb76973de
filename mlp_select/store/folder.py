"""The selector folder: `library.yaml` and `card.yaml`, and maybe `logic.yaml` and `report.html`."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from mlp_select.errors import InputError, first_few, option, within
from mlp_select.files.atomic import check_folder, is_first_process, write_folder
from mlp_select.files.text import PathLike, read_text
from mlp_select.files.yaml_reader import parse_yaml, read_yaml
from mlp_select.files.yaml_writer import dump_yaml
from mlp_select.gemm.kernels import Kernel, Source, match
from mlp_select.inference.selector import Selector
from mlp_select.store.card import decode_card, encode_card, with_card
from mlp_select.store.card_schema import Card
from mlp_select.tensile.library import decode_node, encode_node
from mlp_select.tensile.logic_reader import is_mlp_logic, mlp_logic_kernels
from mlp_select.tensile.target import Target

log = logging.getLogger(__name__)

LIBRARY, CARD, LOGIC, REPORT = "library.yaml", "card.yaml", "logic.yaml", "report.html"
_NAMES = (LIBRARY, CARD, LOGIC, REPORT)


def is_selector_folder(path: Path) -> bool:
    return (path / CARD).exists() or (path / LIBRARY).exists()


def read_card(folder: Path) -> Card:
    with within(folder / CARD):
        return decode_card(read_yaml(folder / CARD))


def _digest(library_text: str) -> str:
    return hashlib.sha256(library_text.encode()).hexdigest()


def matches_card(folder: Path) -> bool:
    with within(folder / LIBRARY):
        library = read_text(folder / LIBRARY)
    return _digest(library) == read_card(folder).library_sha256


def _described(kernel: Kernel, in_logic: Kernel) -> Kernel:
    """A card of version 1 has neither source nor shape."""
    if kernel.source == Source():
        kernel = replace(kernel, source=in_logic.source, shape=in_logic.shape)
    return replace(kernel, parameters=in_logic.parameters)


def _with_parameters(kernels: tuple[Kernel, ...], logic: Path) -> tuple[Kernel, ...]:
    """The picks do not need the logic file, so a damaged one costs only the parameters."""
    try:
        document = read_yaml(logic)
        known = mlp_logic_kernels(document) if is_mlp_logic(document) else ()
        if (positions := match(kernels, known)).min() < 0:
            raise InputError(f"does not hold the kernels that {CARD} lists")
    except InputError as error:
        log.warning("%s: %s. It is ignored", logic, error)
        return kernels
    return tuple(_described(x, known[i]) for x, i in zip(kernels, positions, strict=True))


def load_folder(folder: Path, *, parameters: bool = True) -> Selector:
    """Picks need no `parameters` of the kernels, and `logic.yaml` is the slowest file to read."""
    if not is_selector_folder(folder):
        raise InputError(f"{folder}: not a selector folder, since it has no {LIBRARY}")
    card = read_card(folder)
    with within(folder / LIBRARY):
        text = read_text(folder / LIBRARY)
        selector = decode_node(parse_yaml(text), known=set(card.table))
        if _digest(text) != card.library_sha256:
            raise InputError(
                f"does not match the hash in {CARD}: it was changed after it was written, so the "
                "card's names and scores may not hold. To use it anyway, give the file's own path"
            )
    with within(folder / CARD):
        selector = with_card(selector, card)
    if parameters and LOGIC in card.files and (folder / LOGIC).exists():
        kernels = _with_parameters(selector.solutions, folder / LOGIC)
        problem = Target().problem(selector.problem, kernels)
        return selector.replace(solutions=kernels, problem=problem)
    return selector


def replaceable_files(folder: Path, *, force: bool) -> set[str]:
    """The files that a new selector replaces. Raises `InputError` if it may not be saved here."""
    check_folder(folder)
    if not folder.exists():
        return set()
    if not force and any(folder.iterdir()):
        what = "replace the selector in it" if is_selector_folder(folder) else "add one to it"
        state = "exists already" if is_selector_folder(folder) else "holds other files, no selector"
        raise InputError(f"{folder}: {state}; pass {option('force', True)} to {what}")
    try:
        ours = set(read_card(folder).files) & set(_NAMES)
    except InputError:
        ours = set()
    if foreign := [name for name in _NAMES if name not in ours and (folder / name).exists()]:
        raise InputError(
            f"{folder}: holds {first_few(foreign, 4)}, which no readable card lists as written by "
            "mlp-select; move that away, or name another folder"
        )
    return ours


def save(
    selector: Selector, folder: PathLike, *, force: bool = False, report: str | None = None
) -> None:
    """Write a selector folder, whole or not at all.

    It gets a `logic.yaml` if the kernels' parameters allow one, and `report` as `report.html`.
    `force` replaces a selector that is there, and keeps every other file. In a job of several
    processes, only the first one writes.

    >>> import tempfile
    >>> import mlp_select as ms
    >>> network = ms.MLPNet.create(blocks=[(8, 6)], kernels=2).weights()
    >>> selector = ms.Selector(network, (ms.Kernel("small"), ms.Kernel("large")))
    >>> with tempfile.TemporaryDirectory() as scratch:
    ...     ms.save(selector, folder := Path(scratch, "selector"))
    ...     sorted(path.name for path in folder.iterdir()), ms.load(folder).kernels
    (['card.yaml', 'library.yaml'], ('small', 'large'))
    """
    from mlp_select.tensile.logic_writer import encode_logic, export_errors

    if not is_first_process():
        return
    replaces = replaceable_files(Path(folder), force=force)
    files = {LIBRARY: dump_yaml(encode_node(selector))}
    if not export_errors(selector):
        files[LOGIC] = encode_logic(selector)
    if report is not None:
        files[REPORT] = report.encode()
    files[CARD] = encode_card(selector, _digest(files[LIBRARY].decode()), sorted([*files, CARD]))
    write_folder(Path(folder), files, replaces=replaces)
