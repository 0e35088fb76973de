"""A workload as plain data, with a rough estimate of each size's share of the work."""

from typing import Any

import numpy as np

from mlp_select.problems.sizes import flops
from mlp_select.rocm.call import computation
from mlp_select.workloads.tokens import is_decode
from mlp_select.workloads.workload import Workload

# These are roughly an MI300X's figures for 16-bit types. Only their ratios matter.
_LAUNCH_SECONDS = 5e-6
_FLOPS = 5e14
_ELEMENTS_PER_SECOND = 1.5e12


def guessed_seconds(sizes: np.ndarray) -> np.ndarray:
    """Return a roofline estimate: a launch, plus the longer of the arithmetic and the traffic."""
    m, n, batch, k = sizes.astype(np.float64).T
    elements = batch * (m * k + n * k + m * n)
    return _LAUNCH_SECONDS + np.maximum(flops(sizes) / _FLOPS, elements / _ELEMENTS_PER_SECOND)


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
