"""The selector folder: a card, a network, and perhaps a logic file and a report.

The network of a GEMM selector is in Tensile's `library.yaml`. Any other is in `weights.npz`, which
is NumPy's archive of plain arrays. Nothing in it is pickled, so reading it runs no code.

Several selector folders, one for each problem type and device, lie in a folder with a summary.
"""

import hashlib
import io
import json
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mlp_select import limits
from mlp_select.errors import InputError, first_few, option, raise_faults, within
from mlp_select.files.atomic import check_folder, is_first_process, resolved, write_folder
from mlp_select.files.text import PathLike, read_bytes, read_text
from mlp_select.files.yaml_files import dump_yaml, parse_yaml, read_yaml
from mlp_select.model.network import Network, checked_network, from_named_arrays, named_arrays
from mlp_select.model.selector import Selector, require_network
from mlp_select.problems.kernel import Kernel, Source, match
from mlp_select.problems.sizes import INT32_MAX
from mlp_select.rocm.logic_file import Target, is_mlp_logic, mlp_logic_kernels
from mlp_select.rocm.mlp_classification import decode_node, encode_node
from mlp_select.storage.card import Card, decode_card, encode_card, selector_of


def network_to_write(selector: Selector) -> Network:
    """Return a selector's network in NumPy, once it is checked to fit its space and its table."""
    network = require_network(selector).network
    with within("the selector cannot be written"):
        raise_faults(
            f"table must hold each solution index once, from 0 up; found {index!r}"
            for index, uses in Counter(selector.table).items()
            if uses > 1 or type(index) is not int or not 0 <= index <= INT32_MAX
        )
        if (ranges := selector.ranges) is not None:
            if not selector.space.is_gemm:
                raise InputError("it has ranges, which only a selector of GEMM sizes can have")
            if not np.isfinite(np.hstack([ranges.linear1, ranges.res])).all():
                raise InputError("its ranges have biases that are not finite")
        return checked_network(network, selector.space.feature_count, len(selector.table))


def encode_weights(selector: Selector) -> bytes:
    """Return the content of a selector's weights file."""
    np.savez(file := io.BytesIO(), **named_arrays(network_to_write(selector)))  # type: ignore[arg-type]
    return file.getvalue()


def decode_weights(content: bytes, inputs: int, outputs: int) -> Network:
    """Return the network in a weights file, which must have this many features and logits."""
    import zipfile  # A GEMM selector loads sooner without it.
    import zlib

    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as file:
            assert file.zip is not None
            unpacked = sum(entry.file_size for entry in file.zip.infolist())
            limits.check(unpacked, limits.DOCUMENT_BYTES, "bytes once decompressed")
            arrays = {name: np.asarray(file[name]) for name in file}
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"not an archive of plain NumPy arrays: {error}") from None
    raise_faults(
        f"{name} must be float32, found {array.dtype}"
        for name, array in arrays.items()
        if array.dtype.kind != "f"
    )
    try:
        return checked_network(from_named_arrays(arrays), inputs, outputs)
    except KeyError as error:
        raise InputError(f"the array {error} is missing") from None


log = logging.getLogger(__name__)

LIBRARY = "library.yaml"
WEIGHTS = "weights.npz"
CARD = "card.yaml"
LOGIC = "logic.yaml"
REPORT = "report.html"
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
        return decode_weights(content, card.space.feature_count, len(card.table))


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
    from mlp_select.rocm.logic_file import encode_logic, export_errors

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


SUMMARY = "summary.json"
INDEX = "index.html"
KIND = "selectors"  # The summary's `kind`, which marks it as ours.
# These are the names of two entries in a card's metadata.
DIGEST = "training_digest"
VERDICT = "verdict"

TypeStatus = Literal["trained", "unchanged", "too little data", "failed", "earlier"]


@dataclass(frozen=True)
class TypeResult:
    """What became of one problem type on one device. The scores are on held-out sizes.

    Attributes:
        key: The name of its folder.
        remark: Whether to deploy the selector, or why there is none.
        kernels: How many kernels the selector picks from, or None if there is no selector.
        mean: The mean efficiency. Data of winners has none, and no `p10` or `worst` either.
        has_indices: Whether its kernels have solution indices in a build, which `deploy` needs.
    """

    key: str
    problem_type: str
    gpu: str
    status: TypeStatus
    sizes: int
    remark: str = ""
    kernels: int | None = None
    mean: float | None = None
    p10: float | None = None
    worst: float | None = None
    agreement: float | None = None
    has_indices: bool = False
    has_logic: bool = False
    has_report: bool = False


def _figures(scores: Mapping[str, object]) -> dict[str, Any]:
    match scores:
        case {"held_out": {"scores": {"selector": dict(own)}}}:
            names = ("mean", "p10", "worst", "agreement")
            return {x: own[x] for x in names if isinstance(own.get(x), float)}
    return {}


def stored_result(folder: Path, status: TypeStatus) -> TypeResult:
    """Return the result that a selector folder's card records."""
    card = read_card(folder)
    problem = replace(card.problem, device=card.device)
    verdict = card.metadata.get(VERDICT)
    return TypeResult(
        folder.name,
        problem.type_label,
        problem.gpu_label,
        status,
        sizes=len(card.measured_sizes.splitlines()),
        remark=str(verdict.value) if verdict else "",
        kernels=len(card.kernels),
        has_indices=any("build_index" in solution for solution in card.solutions),
        has_logic=LOGIC in card.files,
        has_report=REPORT in card.files,
        **_figures(card.scores),
    )


def stored_digest(folder: Path) -> str | None:
    """Return the digest of the data and settings that a selector was trained from.

    It is empty if one of the folder's files is missing or changed, and None if `train_all` did not
    write the folder.
    """
    try:
        card = read_card(folder)
    except InputError:
        return None
    if (entry := card.metadata.get(DIGEST)) is None:
        return None
    is_whole = all((folder / name).is_file() for name in card.files) and matches_card(folder)
    return str(entry.value) if is_whole else ""


def is_summarised(folder: Path) -> bool:
    """Return whether `train_all` has written its summary in this folder."""
    try:
        document = json.loads(read_text(folder / SUMMARY))
    except (ValueError, RecursionError):
        return False
    return isinstance(document, dict) and document.get("kind") == KIND


def check_place(folder: Path, *, force: bool) -> None:
    """Refuse a folder in which the summary would replace something else."""
    blocker = next(x for x in (folder, *resolved(folder).parents) if x.exists())
    if not blocker.is_dir():
        raise InputError(f"{blocker}: exists and is not a folder")
    if is_selector_folder(folder):
        raise InputError(f"{folder}: holds one selector; name another folder for several")
    taken = [name for name in (SUMMARY, INDEX) if (folder / name).exists()]
    if taken and not force and not is_summarised(folder):
        raise InputError(
            f"{folder}: holds {taken[0]}, which mlp-select did not write; "
            f"pass {option('force', True)} to replace it"
        )
