"""What to expect of pairs of size and kernel that were not timed, and how unsure that is.

The teacher of `fit` answers "which kernel is best here". Choosing timings needs more: a doubt for
every pair, kernels that were never timed at all, and a refit in about a second. So two small
forests learn from single pairs, one how fast a kernel is and one whether it runs. They see the
kernel's shape, which lets a timing speak for similar kernels, and the kernel's own record at other
sizes, which is all there is when names tell nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.ensemble import ExtraTreesRegressor

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.cells import CANNOT_RUN
from mlp_select.gemm.kernels import Kernel
from mlp_select.surrogate.features import coordinates as places

_TREES = 24
_SHARPNESS = 3  # trees learn efficiency to this power, so they separate the good kernels
_MOST_PAIRS = 12_000  # that one forest learns from, which keeps a refit near a second
_NEAR = 1.0  # octaves at which another size's timing counts a quarter
_PRIOR_WEIGHT = 0.01  # of a guess, against 1 for a timing at the same size


class Forecast(NamedTuple):
    """`[sizes, kernels]` each."""

    efficiency: np.ndarray  # if the kernel runs
    spread: np.ndarray  # of that, among the trees
    runs: np.ndarray  # the chance that it does
    tries: np.ndarray  # how often the kernel was tried nearby

    @property
    def worth(self) -> np.ndarray:
        """As the pick. A failure is worse than any slow kernel, so its chance counts twice."""
        return self.efficiency * self.runs**2


def _shapes(kernels: Sequence[Kernel]) -> np.ndarray:
    """`[kernels, fields of KernelShape]`, with 1 for what is unknown, and for no stream-K."""
    shapes = [x.shape._replace(stream_k=2 if x.shape.stream_k else 1) for x in kernels]
    return np.array([[value or 1 for value in shape] for shape in shapes], np.float32)


def _geometry(sizes: np.ndarray, shapes: np.ndarray, cu_count: int | None) -> list[np.ndarray]:
    """How each kernel divides its size, for pairs `[pairs, 4]` and `[pairs, fields]`."""
    m, n, batch, k = sizes.T.astype(np.float32)
    tile_m, tile_n, depth, split = shapes.T[:4]
    across, down, steps = m / tile_m, n / tile_n, k / split / depth
    groups = np.ceil(across) * np.ceil(down) * batch * split
    fill = across / np.ceil(across) * down / np.ceil(down)
    counts = (m * n * batch, tile_m * tile_n, across, down, steps, groups, *shapes.T)
    inputs = [*places(sizes).T, *np.log2(counts), fill, steps / np.ceil(steps)]
    if cu_count:
        inputs.append(fill * groups / cu_count / np.ceil(groups / cu_count))
    return inputs


def _records(table: Benchmarks, sizes: np.ndarray) -> list[np.ndarray]:
    """Each kernel's record at the *other* sizes, `[sizes, kernels]` each. The first is `tries`.

    Leaving a size's own timings out makes a timed pair look to the forests like an untimed one.
    """
    apart = cdist(places(sizes), places(table.sizes), "sqeuclidean")
    other = (sizes[:, None] != table.sizes[None]).any(axis=2).astype(np.float32)
    near = other / (1 + apart.astype(np.float32) / _NEAR**2) ** 2
    timed, tried = table.speed > 0, (table.speed > 0) | (table.speed == CANNOT_RUN)
    efficiency = table.efficiency

    def mean(weights: np.ndarray, values: np.ndarray, among: np.ndarray) -> np.ndarray:
        prior = _PRIOR_WEIGHT * weights.max(axis=1, keepdims=True) + 1e-20
        return (weights @ values + prior / 2) / (weights @ among + prior)

    return [
        near @ tried,
        mean(near**2, efficiency, timed),
        mean(other, efficiency, timed),
        mean(near**2, timed, tried),
        mean(other, timed, tried),
    ]


def forecast(
    table: Benchmarks, sizes: np.ndarray, columns: np.ndarray, rng: np.random.Generator
) -> Forecast:
    """For these `columns` of `table`, at `sizes`. The table may be nearly or wholly empty."""
    table = table.take(~np.isnan(table.speed).all(axis=1))
    extent = (len(sizes), len(columns))
    timed, failed = table.speed > 0, table.speed == CANNOT_RUN
    if not timed.any():
        tries = np.broadcast_to(failed.sum(axis=0)[columns], extent)
        return Forecast(np.ones(extent), np.zeros(extent), 1 / (1 + tries), tries)
    shapes = _shapes(table.solutions)

    def inputs(at: np.ndarray, records: list[np.ndarray], pairs: np.ndarray) -> np.ndarray:
        geometry = _geometry(at[pairs[:, 0]], shapes[pairs[:, 1]], table.device.cu_count)
        own = [record[tuple(pairs.T)] for record in records[1:]]
        return np.stack([*geometry, *own], axis=1, dtype=np.float32)

    known, records = _records(table, table.sizes), _records(table, sizes)
    grid = np.stack(np.meshgrid(np.arange(len(sizes)), columns, indexing="ij"), axis=-1)
    asked = inputs(sizes, records, grid.reshape(-1, 2))

    def answers(values: np.ndarray, where: np.ndarray) -> np.ndarray:
        """Each tree's, `[trees, sizes, columns]`."""
        pairs = rng.permutation(np.argwhere(where))[:_MOST_PAIRS]
        forest = ExtraTreesRegressor(
            _TREES, max_features=0.5, min_samples_leaf=2, random_state=rng.integers(2**31)
        )
        forest.fit(inputs(table.sizes, known, pairs), values[tuple(pairs.T)])
        return np.array([tree.predict(asked).reshape(extent) for tree in forest])

    efficiency = answers(table.efficiency**_SHARPNESS, timed) ** (1 / _SHARPNESS)
    runs = answers(timed, timed | failed).mean(axis=0) if failed.any() else np.ones(extent)
    return Forecast(efficiency.mean(axis=0), efficiency.std(axis=0), runs, records[0][:, columns])
