"""The selector folder: a card, a network, and perhaps a logic file and a report.

The network of a GEMM selector is in Tensile's `library.yaml`, and any other in `weights.npz`.
"""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from mlp_select.errors import InputError, first_few, option, within
from mlp_select.files.atomic import check_folder, is_first_process, write_folder
from mlp_select.files.text import PathLike, read_bytes, read_text
from mlp_select.files.yaml_reader import parse_yaml, read_yaml
from mlp_select.files.yaml_writer import dump_yaml
from mlp_select.gemm.kernels import Kernel, Source, match
from mlp_select.inference.selector import Selector
from mlp_select.network.weights import Network
from mlp_select.space.features import feature_count
from mlp_select.store.card import decode_card, encode_card, selector_of
from mlp_select.store.card_schema import Card
from mlp_select.store.weights_file import decode_weights, encode_weights
from mlp_select.tensile.library import decode_node, encode_node
from mlp_select.tensile.logic_reader import is_mlp_logic, mlp_logic_kernels
from mlp_select.tensile.target import Target

log = logging.getLogger(__name__)

LIBRARY, WEIGHTS = "library.yaml", "weights.npz"
CARD, LOGIC, REPORT = "card.yaml", "logic.yaml", "report.html"
_NAMES = (LIBRARY, WEIGHTS, CARD, LOGIC, REPORT)
_CHANGED = (
    f"does not match the hash in {CARD}: it was changed after it was written, so the card's names "
    "and scores may not hold"
)


def is_selector_folder(path: Path) -> bool:
    """Return whether a folder holds a selector, whole or in part."""
    return (path / CARD).exists() or (path / LIBRARY).exists()


def read_card(folder: Path) -> Card:
    """Read and check the card of a selector folder."""
    with within(folder / CARD):
        return decode_card(read_yaml(folder / CARD))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def matches_card(folder: Path) -> bool:
    """Return whether the file that holds the network is as it was when the card was written."""
    card = read_card(folder)
    if card.space.is_gemm:
        with within(folder / LIBRARY):
            return _digest(read_text(folder / LIBRARY).encode()) == card.library_sha256
    with within(folder / WEIGHTS):
        return _digest(read_bytes(folder / WEIGHTS)) == card.weights_sha256


def _read_library(folder: Path, card: Card) -> Network:
    with within(folder / LIBRARY):
        text = read_text(folder / LIBRARY)  # As text, so that other line ends are no change.
        node = decode_node(parse_yaml(text), known=set(card.table))
        if _digest(text.encode()) != card.library_sha256:
            raise InputError(f"{_CHANGED}. To use it anyway, give the file's own path")
    if node.table != card.table:
        raise InputError(f"{folder / CARD}: solutions does not list the indices of {LIBRARY}")
    return node.network


def _read_weights(folder: Path, card: Card) -> Network:
    with within(folder / WEIGHTS):
        if _digest(content := read_bytes(folder / WEIGHTS)) != card.weights_sha256:
            raise InputError(_CHANGED)
        return decode_weights(content, feature_count(card.space), len(card.table))


def _described(kernel: Kernel, in_logic: Kernel) -> Kernel:
    """Add what the logic file knows of a kernel. A card of format 1 has no source or shape."""
    if kernel.source == Source():
        kernel = replace(kernel, source=in_logic.source, shape=in_logic.shape)
    return replace(kernel, parameters=in_logic.parameters)


def _with_parameters(kernels: tuple[Kernel, ...], logic: Path) -> tuple[Kernel, ...]:
    """Add the parameters from a logic file. Picks do not need them, so a fault only warns."""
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
    """Read a selector folder. Picks need no `parameters`, which come from the slow logic file."""
    if not is_selector_folder(folder):
        raise InputError(f"{folder}: not a selector folder, since it has no {LIBRARY}")
    card = read_card(folder)
    network = _read_library(folder, card) if card.space.is_gemm else _read_weights(folder, card)
    with within(folder / CARD):
        selector = selector_of(card, network)
    if parameters and LOGIC in card.files and (folder / LOGIC).exists():
        kernels = _with_parameters(selector.solutions, folder / LOGIC)
        problem = Target().problem(selector.problem, kernels)
        return selector.replace(solutions=kernels, problem=problem)
    return selector


def replaceable_files(folder: Path, *, force: bool) -> set[str]:
    """Return the files that a new selector replaces, or raise `InputError` if none may go here."""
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

    The folder also gets a `logic.yaml` if the kernels' parameters allow one. In a job of several
    processes, only the first one writes.

    Args:
        selector: The selector to store.
        folder: Where to write it.
        force: Whether to replace a selector that is there. Every other file is kept.
        report: The text of `report.html`, as `render_report` gives it.

    Raises:
        InputError: The folder holds something else, or the network is not valid.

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
    if selector.space.is_gemm:
        files = {LIBRARY: (network := dump_yaml(encode_node(selector)))}
        if not export_errors(selector):
            files[LOGIC] = encode_logic(selector)
    else:
        files = {WEIGHTS: (network := encode_weights(selector))}
    if report is not None:
        files[REPORT] = report.encode()
    files[CARD] = encode_card(selector, _digest(network), sorted([*files, CARD]))
    write_folder(Path(folder), files, replaces=replaces)
