"""Find out whether an install can load a network, which ROCm can from version 7.0."""

import re
from collections.abc import Iterator
from pathlib import Path

from mlp_select.tensile.predicates import problem_terms
from mlp_select.tensile.stock.shard import Shard, reading

_FIRST_ROCM = 7
_LEVELS = 4  # The root of an install is at most this far above library/<gfx>.


def _in_install(folder: Path) -> Iterator[str]:
    for parent in folder.resolve().parents[:_LEVELS]:
        stamp = parent / ".info/version"
        text = f"rocm-{stamp.read_text(errors='replace')}" if stamp.is_file() else parent.name
        if version := re.match(r"rocm-(\d+)\.\d+", text):
            if int(version[1]) < _FIRST_ROCM:
                yield f"it is ROCm {version[0].removeprefix('rocm-')}"
            return


def _in_shard(shard: Shard) -> Iterator[str]:
    for solution in shard.solutions.values():
        if "libraryLogicIndex" not in solution:
            yield "its solutions have no libraryLogicIndex"
        for term in problem_terms(solution):
            if term["type"] == "SynchronizerSizeCheck" and len(term["value"]) == 5:
                yield "its predicates are those of ROCm 6"


def too_old(shard: Shard) -> str | None:
    """Return the sign that this shard's install cannot load a network, or None if there is none."""
    with reading(shard.path):
        return next(_in_install(shard.path.parent), None) or next(_in_shard(shard), None)
