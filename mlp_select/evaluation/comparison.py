"""A new selector against the one that it replaces, size by size."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.notes import ReadLog
from mlp_select.data.readers.formats import YAML_ENDINGS, winners_table
from mlp_select.errors import InputError, within
from mlp_select.evaluation.evaluate import evaluate
from mlp_select.evaluation.outcomes import Outcomes, outcomes, require_shared_kernels
from mlp_select.evaluation.result import SELECTOR
from mlp_select.files.text import PathLike, ending
from mlp_select.files.yaml_reader import read_yaml
from mlp_select.inference.selector import Selector
from mlp_select.store.loading import load
from mlp_select.tensile.gridbased import gridbased_picks
from mlp_select.tensile.logic_reader import is_list_logic, read_logic


@dataclass(frozen=True)
class Comparison:
    """With winner-only data, "slower" means that the old pick was the winner and the new is not."""

    old_mean: float  # efficiency, on the sizes where the old pick's speed is known
    new_mean: float
    faster: int
    unknown: int  # sizes where the old pick was never tried, which cannot be compared
    slower: tuple[dict[str, Any], ...]  # the worst first

    @property
    def worst_slowdown(self) -> float:
        """The share of its old speed that the worst size lost; 1 if its new pick has no timing."""
        return self.slower[0]["slowdown"] if self.slower else 0.0


def _grid_outcomes(document: list[Any], benchmarks: Benchmarks) -> Outcomes:
    table = read_logic(document)
    if table.kind not in ("GridBased", "") or not table.sizes:
        raise InputError(
            f"only a GridBased table answers for every size, and this is {table.kind or 'empty'}"
        )
    part = winners_table(table, ReadLog())
    require_shared_kernels(part.kernels, benchmarks, "this logic file")
    grid = Benchmarks(part.sizes, part.speed, part.kernels)
    picks = gridbased_picks(grid.sizes, grid.winners, grid.solutions, benchmarks.sizes)
    return outcomes(benchmarks, grid.solutions, picks)


def _old_outcomes(old: Selector | PathLike, benchmarks: Benchmarks) -> Outcomes:
    if isinstance(old, Selector):
        return evaluate(old, benchmarks, baselines=False).outcomes[SELECTOR]
    if Path(old).is_file() and ending(Path(old)) in YAML_ENDINGS:
        with within(old):
            if is_list_logic(document := read_yaml(Path(old))):
                return _grid_outcomes(document, benchmarks)
    selector = load(old)
    with within(old):
        return _old_outcomes(selector, benchmarks)


def compare(selector: Selector, old: Selector | PathLike, benchmarks: Benchmarks) -> Comparison:
    """`old` is a selector, or the path of one or of a GridBased logic file."""
    new = evaluate(selector, benchmarks, baselines=False).outcomes[SELECTOR]
    before = _old_outcomes(old, benchmarks)
    known = ~np.isnan(before.speed) | (benchmarks.kind == "winners")
    if not known.any():
        raise InputError("none of the old picks was measured, so there is nothing to compare")
    rows = np.flatnonzero(new.efficiency < before.efficiency)
    slowdowns = 1 - new.efficiency[rows] / before.efficiency[rows]
    slower = [
        {
            "size": benchmarks.sizes[row].tolist(),
            "slowdown": float(slowdown),
            "status": str(status),
            "old": before.kernel[row],
            "new": new.kernel[row],
        }
        for row, slowdown, status in zip(rows, slowdowns, new.status[rows], strict=True)
    ]
    return Comparison(
        old_mean=float(before.efficiency[known].mean()),
        new_mean=float(new.efficiency[known].mean()),
        faster=int((known & (new.efficiency > before.efficiency)).sum()),
        unknown=int((~known).sum()),
        slower=tuple(sorted(slower, key=lambda x: -x["slowdown"])),
    )
