"""Writing cells as a pandas DataFrame, with the columns that the table reader expects."""

import numpy as np
import pandas as pd

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.problems.space import Space


def _problem_columns(sizes: np.ndarray, space: Space) -> pd.DataFrame:
    columns = {}
    for dimension, codes in zip(space.dimensions, sizes.T, strict=True):
        columns[dimension.name] = (
            np.take(dimension.categories, codes) if dimension.categories else codes
        )
    return pd.DataFrame(columns)


def _rows(cells: Benchmarks) -> pd.DataFrame:
    space, is_winners = cells.space, cells.kind == "winners"
    rows, columns = np.nonzero(cells.speed > 0 if is_winners else ~np.isnan(cells.speed))
    kernels = pd.DataFrame(
        {
            "kernel": [kernel.name for kernel in cells.solutions],
            "solution_index": pd.array([kernel.index for kernel in cells.solutions], "Int64"),
            "launch": [kernel.launch or None for kernel in cells.solutions],
        }
    )
    if not space.is_gemm:
        settings = [dict(kernel.unnamed_settings) for kernel in cells.solutions]
        kernels = kernels.join(pd.DataFrame(settings, dtype=object))
    frame = _problem_columns(cells.sizes[rows], space)
    frame = frame.join(kernels.take(columns).reset_index(drop=True))
    speed, place = cells.speed[rows, columns], frame.columns.get_loc("kernel") + 1
    if is_winners:
        return frame.rename(columns={"kernel": "winner"})
    if space.is_gemm or cells.is_rate:
        frame.insert(place, "gflops", speed)
    else:
        frame.insert(place, "time_us", np.divide(1e6, speed, out=speed.copy(), where=speed > 0))
    return frame


def long_frame(benchmarks: Benchmarks) -> pd.DataFrame:
    """Return a row for each measured cell, or for each winner."""
    problem, parts = benchmarks.problem, filter(None, (benchmarks, benchmarks.failed))
    frame = pd.concat(map(_rows, parts), ignore_index=True)
    frame = frame.drop(columns=[x for x in ("solution_index", "launch") if frame[x].isna().all()])
    if problem.unit == "per-CU":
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
