"""What the benchmark scripts share: the tables, the forest that is our peer, and timing."""

import os
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

import mlp_select as ms

TABLES = {
    "a100-mixed": "autoheuristic-a100/a100-mixed.csv",
    "a100-timm": "autoheuristic-a100/a100-timm.csv",
    "h100-mixed": "autoheuristic-h100/h100-mixed.csv",
    "a100-waves": "simulated-waves/a100-waves.csv",
    "gfx906-NN": "tensile-gfx906-sgemm/Cijk_Ailk_Bljk_SB.csv",
    "gfx906-NT": "tensile-gfx906-sgemm/Cijk_Ailk_Bjlk_SB.csv",
    "gfx906-TN": "tensile-gfx906-sgemm/Cijk_Alik_Bljk_SB.csv",
    "mi250x-round1": "tensilelite-mi250x-hhs/*/Round1_*.csv",
    "gfx90a-logic": "hipblaslt-logic/gfx90a",
    "mi300x-convolutions": "named-dimensions/mi300x-convolutions.csv",
    "mi100-convolutions": "named-dimensions/mi100-convolutions.csv",
    "h100-experts": "large-spaces/h100-experts.csv",
    "amd-fp4-experts": "large-spaces/amd-fp4-experts.csv",
    "a100-attention": "named-dimensions/a100-attention.csv",
}
# The tables that are not of GEMMs have these dimensions.
_OF_A_CONVOLUTION = (
    "channels height width filters filter_h filter_w pad_h pad_w stride_h stride_w dilation groups "
    "batch dtype direction"
)
DIMENSIONS = {
    "mi300x-convolutions": _OF_A_CONVOLUTION,
    "mi100-convolutions": _OF_A_CONVOLUTION,
    "h100-experts": "num_tokens",
    "amd-fp4-experts": "token inter_dim",
    "a100-attention": "batch heads seq_len head_dim dtype score_mod",
}
MI350X_ARCHIVE = "tensilelite-mi350x-bf16/tn-bulk.tar.xz"
ALL_TABLES = (*TABLES, "mi350x", "simulated")


def shared_data() -> Path:
    """Return the folder of the public tables, or exit if it is not named."""
    if "MLP_SELECT_SHARED" not in os.environ:
        sys.exit("set MLP_SELECT_SHARED to the folder that holds data/")
    return Path(os.environ["MLP_SELECT_SHARED"]).resolve() / "data"


def read_table(name: str) -> ms.Benchmarks:
    """Read one of `ALL_TABLES`."""
    if name in DIMENSIONS:
        return ms.read_benchmarks(shared_data() / TABLES[name], dims=DIMENSIONS[name].split())
    if name == "simulated":
        return ms.simulate()
    if name == "mi350x":
        path = shared_data() / MI350X_ARCHIVE
        with tempfile.TemporaryDirectory() as folder, tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
            return ms.read_benchmarks(folder)
    return ms.read_benchmarks(shared_data() / TABLES[name])


def efficiency(benchmarks: ms.Benchmarks) -> np.ndarray:
    """Return each speed over the best for its problem, and 0 where there is no timing."""
    return np.fmax(benchmarks.speed, 0) / benchmarks.best[:, None].astype(float)


def _named_inputs(problems: np.ndarray, space: ms.Space) -> np.ndarray:
    categories = [len(dimension.categories) for dimension in space.dimensions]
    numbers = problems[:, np.equal(categories, 0)]
    logs, aligned = np.log2(1 + numbers), np.log2(np.maximum(numbers & -numbers, 1))
    flags = [
        column[:, None] == np.arange(n) for column, n in zip(problems.T, categories, strict=True)
    ]
    return np.column_stack([logs, aligned, logs.sum(axis=1), *flags])


def forest_inputs(sizes: np.ndarray, space: ms.Space, *, clamped: bool = False) -> np.ndarray:
    """Return the forest's inputs. If `clamped`, it sees a GEMM's size as Tensile's network does."""
    if not space.is_gemm:
        return _named_inputs(sizes, space)
    seen = np.minimum(sizes[:, [0, 1, 3]], 16384) if clamped else sizes[:, [0, 1, 3]]
    m, n, k = np.log2(seen).T
    aligned = np.log2(np.minimum(seen & -seen, 256))
    return np.column_stack([m, n, k, m - n, m - k, n - k, m + n, m + k, n + k, m + n + k, aligned])


def fit_forest(benchmarks: ms.Benchmarks, *, clamped: bool = True) -> ExtraTreesRegressor:
    """Fit 200 extremely randomised trees that predict every kernel's efficiency."""
    inputs = forest_inputs(benchmarks.sizes, benchmarks.space, clamped=clamped)
    return ExtraTreesRegressor(200, random_state=0).fit(inputs, efficiency(benchmarks))


def median_seconds(
    jobs: Mapping[str, Callable[[], object]], rounds: int, pause: float = 0
) -> dict[str, float]:
    """Return each job's median time. They take turns, so that a slow spell hits them all.

    BLAS's and ONNX Runtime's threads spin for a while after a job. `pause` waits that out.
    """
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            time.sleep(pause)
            start = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in seconds.items()}


def print_header(*titles: str) -> None:
    """Start a Markdown table."""
    print()
    print_row(titles)
    print_row(["---"] * len(titles))


def print_row(cells: Sequence[object]) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
