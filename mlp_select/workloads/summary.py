"""A workload as plain data, with each size's estimated share of the work."""

from typing import Any

import numpy as np

from mlp_select.hipblaslt.labels import computation
from mlp_select.workloads.tokens import is_decode
from mlp_select.workloads.work import guessed_seconds
from mlp_select.workloads.workload import Workload


def _shares(workload: Workload) -> np.ndarray:
    seconds = workload.calls * guessed_seconds(workload.sizes)
    return seconds / (seconds.sum() or 1)


def heaviest_first(workload: Workload) -> Workload:
    """Return the workload with its rows in order of their share of the work."""
    return workload.in_order(np.argsort(-_shares(workload), kind="stable"))


def summary_of(workload: Workload) -> dict[str, Any]:
    """Return what `mlp-select workload --json` prints."""
    shares, sizes = _shares(workload).tolist(), workload.sizes.tolist()
    rows = [
        {
            "problem_type": computation(workload.problems[row]).type_label,
            **dict(zip(("m", "n", "batch", "k"), size, strict=True)),
            "calls": int(workload.calls[row]),
            "share": shares[row],
            "layer": workload.layers[row] or None,
            "calls_per_step": int(workload.calls_per_step[row]) or None,
        }
        for row, size in enumerate(sizes)
    ]
    return {
        "sizes": len(rows),
        "calls": int(workload.calls.sum()),
        "decode_share": sum(x for x, size in zip(shares, sizes, strict=True) if is_decode(size)),
        "rows": rows,
        "notes": [note._asdict() for note in workload.notes],
    }
