"""`load`, which reads a selector or a stock library from any folder or file that holds one."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from mlp_select.data.timings import SELECTORS, TIMINGS, was_restarted
from mlp_select.errors import InputError, within
from mlp_select.files.packed import is_packed, read_packed
from mlp_select.files.text import PathLike, ending
from mlp_select.files.yaml_files import read_yaml
from mlp_select.model.selector import Selector, require_network
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.workspace import BENCH_WORKSPACE, as_bytes
from mlp_select.rocm.logic_file import (
    Logic,
    LogicLookup,
    decode_logic,
    is_logic,
    is_mlp_logic,
    read_logic,
)
from mlp_select.rocm.mlp_classification import decode_node
from mlp_select.rocm.runtime_file import decode_runtime, is_runtime, require_plain
from mlp_select.rocm.stock.conditions import parse_problem
from mlp_select.rocm.stock.folder import is_library_folder, open_library
from mlp_select.storage.folder import (
    CARD,
    LIBRARY,
    WEIGHTS,
    is_selector_folder,
    load_folder,
    matches_card,
    read_card,
)
from mlp_select.storage.library import (
    Library,
    fitting,
    installed,
    only_problem,
    shipped,
    warn_if_stale,
)

log = logging.getLogger(__name__)

Selectors = Selector | PathLike | Iterable[Selector | PathLike]


def read_document(path: Path) -> Any:
    """Parse a YAML or MessagePack file."""
    if not is_packed(path):
        return read_yaml(path)
    document = read_packed(path)
    require_plain(document)
    return document


def _logics_below(folder: Path) -> list[Logic]:
    """Read the logic files below a folder, but for networks, which the runtime skips by default."""
    logics = []
    for path in sorted(folder.rglob("[!.]*")):
        if path.is_file() and ending(path) in (".yaml", ".yml"):
            with within(path):
                if is_logic(document := read_yaml(path)) and not is_mlp_logic(document):
                    logics.append(read_logic(document))
    return logics


def selector_folders(folder: Path) -> list[Path]:
    """Return the selector folders in a folder that `train --all` or `tune` has written."""
    if is_selector_folder(folder):
        return []
    if (folder / TIMINGS).exists() and (folder / SELECTORS).is_dir():
        folder = folder / SELECTORS
    found = [card.parent for card in sorted(folder.glob(f"[!.]*/{CARD}"))]
    tuned = folder.absolute().parent
    if folder.absolute().name != SELECTORS or not (
        was_restarted(tuned) and (tuned / TIMINGS).exists()
    ):
        return found
    # A restart by an earlier release left the selectors of problem types that it did not tune.
    from mlp_select.data.timings import parse_file

    with within(tuned / TIMINGS):
        problems = {record.problem for record in parse_file(tuned / TIMINGS).records}
    timed = {replace(problem, device=Device()).key for problem in problems}
    return [path for path in found if path.name in timed]


def _from_folder(folder: Path, wanted: Problem, problem_type: str | None) -> Selector | Library:
    if below := selector_folders(folder):
        problems = [replace(x.problem, device=x.device) for x in map(read_card, below)]
        with within(folder):
            chosen = only_problem(fitting(problems, wanted, problem_type))
        return load_folder(below[problems.index(chosen)])
    if not (logics := _logics_below(folder)):
        raise InputError(
            f"{folder}: not a selector folder, since it has no {LIBRARY}; nor does it hold "
            "an installed library or logic files"
        )
    with within(folder):
        return shipped(str(folder), logics, wanted, problem_type)


def _from_file(path: Path, problem_type: str | None, gpu: str | None) -> Selector | Library:
    document = read_document(path)
    if is_runtime(document):
        return decode_runtime(document, problem_type, gpu)
    if is_mlp_logic(document):
        return decode_logic(document)
    if is_logic(document):
        logic = read_logic(document)
        return Library(str(path), logic.problem, LogicLookup([logic]))
    if not isinstance(document, dict):
        raise InputError("not a selector: expected a library node, a logic file or a runtime file")
    return decode_node(document)


def load_for(
    path: PathLike,
    like: Problem | None,
    *,
    problem_type: str | None = None,
    gpu: str | None = None,
    workspace: int | str = BENCH_WORKSPACE,
) -> Selector | Library:
    """Load as `load` does. The problem `like`, of some data, settles what the rest leaves open."""
    path = Path(path)
    if path.is_dir() and is_selector_folder(path):
        return load_folder(path)
    if is_library_folder(path):
        warn_if_stale(stock := open_library(path))
        wanted = parse_problem(None if like else problem_type, gpu) | (like or Problem())
        return installed(stock, wanted, as_bytes(workspace))
    if path.is_dir():
        return _from_folder(path, parse_problem(None, gpu) | (like or Problem()), problem_type)
    if path.name in (LIBRARY, WEIGHTS, CARD) and (path.parent / CARD).exists():
        if path.name != LIBRARY:
            return load_folder(path.parent)
        if matches_card(path.parent):  # Tensile lacks the card's size ranges and constraints.
            return load_folder(path.parent).replace(ranges=None, constraints=(), alignments=())
        log.warning("%s does not match the hash in its %s, so the card is ignored", path, CARD)
    if path.name == WEIGHTS and path.exists():
        raise InputError(f"{path}: cannot be used without the {CARD} that was written beside it")
    with within(path):
        return _from_file(path, problem_type, gpu)


def load(
    path: PathLike,
    *,
    problem_type: str | None = None,
    gpu: str | None = None,
    workspace: int | str = BENCH_WORKSPACE,
) -> Selector:
    """Read a selector, or a stock library. This does not import JAX.

    Args:
        path: A selector folder or one of its files; a library, logic or runtime file (`.yaml` or
            `.dat`); an installed library's folder; or a folder of logic files or of selectors.
        problem_type: Which problem type to take, if there are several, such as "TN bf16".
        gpu: Which GPU to take, if there are several, such as "gfx942".
        workspace: The workspace that callers give an installed library.

    Returns:
        A `Selector`; or a `Library`, for an installed library and for shipped logic files.

    Raises:
        InputError: The path holds nothing that picks kernels, is damaged, or needs a choice.

    >>> import tempfile
    >>> import mlp_select as ms
    >>> selector = ms.fit(ms.simulate(40, 4), ms.load_config("fast").replace(steps=20))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ms.save(selector, f"{folder}/selector")
    ...     ms.load(f"{folder}/selector").kernels == selector.kernels
    True
    """
    loaded = load_for(path, None, problem_type=problem_type, gpu=gpu, workspace=workspace)
    # Nearly every caller loads a selector, and should not have to prove that to a type checker.
    return cast(Selector, loaded)


def load_all(selectors: Selectors) -> list[tuple[str, Selector]]:
    """Return each selector with a name for it. A folder of selector folders gives them all."""
    is_several = isinstance(selectors, Iterable) and not isinstance(selectors, Selector | str)
    given = list(cast(Iterable[Any], selectors)) if is_several else [selectors]
    loaded = []
    for position, item in enumerate(given):
        if not isinstance(item, str | os.PathLike):
            loaded.append((f"selector {position}", require_network(item)))
        elif is_library_folder(Path(item)):
            raise InputError(f"{item} is an installed library, and this needs a trained selector")
        else:
            paths = selector_folders(Path(item)) or [Path(item)]
            loaded += [(str(path), require_network(load(path))) for path in paths]
    if not loaded:
        raise InputError("no selector was given")
    return loaded
