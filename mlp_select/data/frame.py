"""Cells as a pandas DataFrame, in the columns that a long table is read from."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mlp_select.data.cells import Cells
from mlp_select.gemm.problem import Problem


def _rows(cells: Cells, is_winners: bool) -> pd.DataFrame:
    rows, columns = np.nonzero(cells.speed > 0 if is_winners else ~np.isnan(cells.speed))
    kernels = pd.DataFrame(
        {
            "kernel": [kernel.name for kernel in cells.kernels],
            "solution_index": pd.array([kernel.index for kernel in cells.kernels], "Int64"),
            "launch": [kernel.launch or None for kernel in cells.kernels],
        }
    )
    frame = pd.DataFrame(cells.sizes[rows], columns=["m", "n", "batch", "k"])
    frame = frame.join(kernels.take(columns).reset_index(drop=True))
    frame.insert(frame.columns.get_loc("kernel") + 1, "gflops", cells.speed[rows, columns])
    return frame


def long_frame(tables: Sequence[Cells], problem: Problem, is_winners: bool) -> pd.DataFrame:
    frame = pd.concat([_rows(cells, is_winners) for cells in tables], ignore_index=True)
    frame = frame.drop(columns=[x for x in ("solution_index", "launch") if frame[x].isna().all()])
    if is_winners:
        frame = frame.drop(columns="gflops").rename(columns={"kernel": "winner"})
    elif problem.unit == "per-CU":
        frame = frame.rename(columns={"gflops": "gflops_per_cu"})
    device = problem.device
    known = {
        "transposes": problem.transposes,
        "types": problem.types,
        "epilogue": problem.epilogue,
        "gpu": device.architecture,
        "gpu_model": device.model,
        "cu_count": device.cu_count,
        "revision": device.revision,
    }
    return frame.assign(**{name: value for name, value in known.items() if value})
