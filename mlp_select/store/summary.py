"""A folder of selector folders, one for each problem type and device, and its summary."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from mlp_select.errors import InputError, option
from mlp_select.files.atomic import resolved
from mlp_select.files.text import read_text
from mlp_select.store.folder import LOGIC, REPORT, is_selector_folder, matches_card, read_card

SUMMARY, INDEX = "summary.json", "index.html"
KIND = "selectors"  # The summary's `kind`, which marks it as ours.
# These are the names of two entries in a card's metadata.
DIGEST, VERDICT = "training_digest", "verdict"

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
