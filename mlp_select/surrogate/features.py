"""What both surrogates see of a kernel: the words of its name, its settings, and its tiles.

A workgroup computes one tile of a GEMM's output. A wave is one workgroup on every compute unit. The
cost model is a sum of costs that are counted from these, each with a fitted price.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from mlp_select.problems.kernel import Kernel
from mlp_select.problems.kernel_list import Column, Grid, KernelList
from mlp_select.problems.space import Space, alignment
from mlp_select.surrogate.history import History

_MOST_WORDS = 64  # Each word is an input, and so costs time in every training step.
_SURVEYED_NAMES = 500  # The words are chosen from this many names.
_WORD_BREAK = re.compile(r"[_,;\s]+(?![\s\d])")  # A number stays with its word, as in MIWT4_4.


@lru_cache(maxsize=2)  # The fits of one `train` share this, and there can be 30,000 long names.
def _word_flags(names: tuple[str, ...]) -> np.ndarray:
    surveyed = names[:: 1 + len(names) // _SURVEYED_NAMES]
    counts = Counter(word for name in surveyed for word in set(_WORD_BREAK.split(name)))
    shared = (word for word, count in counts.items() if 1 < count < len(surveyed))
    words = sorted(shared, key=lambda x: (abs(2 * counts[x] - len(surveyed)), x))[:_MOST_WORDS]
    owned = (set(_WORD_BREAK.split(name)) for name in names)
    return np.array([[word in own for word in words] for own in owned], np.float32)


def name_features(kernels: Sequence[Kernel]) -> np.ndarray:
    """Return whether each kernel has each of the words that divide the kernels most evenly.

    Words such as `PGR2` or `num_warps=4` let kernels share what is learnt about a setting.
    """
    return _word_flags(tuple(f"{x.name},{x.unnamed_settings}".rstrip(",") for x in kernels))


def _logs(column: Column) -> np.ndarray:
    """Return the log2 of each kernel's value, or NaN if that is not a number of usual size."""
    numbers = [x if isinstance(x, int | float) and 0 <= x < 1e9 else np.nan for x in column.values]
    return column.look_up(np.log2(np.maximum(np.array(numbers, float), 0.5)), np.nan)


def _standardised(features: Iterable[np.ndarray], kernels: int) -> np.ndarray:
    """Return the features that vary as `[kernels, features]`. A missing value becomes 0."""
    varying = (x for x in features if np.fmin.reduce(x) < np.fmax.reduce(x))
    scaled = [np.nan_to_num((x - np.nanmean(x)) / np.nanstd(x)).astype("f") for x in varying]
    return np.array(scaled, np.float32).reshape(-1, kernels).T


def setting_features(kernels: KernelList) -> np.ndarray:
    """Return the standardised log2 of each numeric setting that varies, `[kernels, settings]`."""
    names = sorted(kernels.settings, key=str.lower)
    return _standardised((_logs(kernels.settings[name]) for name in names), len(kernels))


def search_features(kernels: KernelList) -> np.ndarray:
    """Return what the online model compares kernels by, as `[kernels, features]`.

    Beside `setting_features`, it is whether each number is a power of two, a flag for each value
    that is no number, and the words of the names. A flag for each number as well would hide their
    order, which cost a tenth of the speed that 50 timings found on the convolution.
    """
    logs = map(_logs, kernels.settings.values())
    is_power = (np.where(np.isnan(x), np.nan, x % 1 == 0) for x in logs)
    flags = (
        column.codes == code
        for column in kernels.settings.values()
        for code, value in enumerate(column.values)
        if not isinstance(value, int | float) and (column.codes != code).any()
    )
    parts = [setting_features(kernels), _standardised(is_power, len(kernels))]
    parts += [flag[:, None] for flag in islice(flags, _MOST_WORDS)]
    if not isinstance(kernels, Grid):
        parts.append(_word_flags(tuple(kernel.key.name for kernel in kernels)))
    return np.hstack(parts, dtype=np.float32)


# These stand in for a shape that is not known. Any middling values serve, because the models also
# learn each kernel's own speed.
_USUAL_TILE = 64
_USUAL_DEPTH = 32


class Shapes(NamedTuple):
    """The shapes of several kernels, with one array for each field."""

    tile_m: np.ndarray
    tile_n: np.ndarray
    depth: np.ndarray
    split: np.ndarray
    stream_k: np.ndarray  # It is 1 if the work is spread evenly over the compute units, else 0.
    known: np.ndarray  # It is 1 if the tile is known, else 0.

    def take(self, columns: np.ndarray) -> "Shapes":
        """Return the shapes of the kernels in `columns`, which may have any shape."""
        return Shapes(*(values[columns] for values in self))


def shapes_of(kernels: Sequence[Kernel]) -> Shapes:
    """Return the shapes of `kernels`, with usual values for what is not known."""
    shapes = (kernels if isinstance(kernels, KernelList) else KernelList(kernels)).shapes
    tile_m, tile_n, depth, split, stream_k, *_ = shapes.T
    stated, usual = [tile_m, tile_n, depth, split], [_USUAL_TILE, _USUAL_TILE, _USUAL_DEPTH, 1]
    fields = [np.where(x > 0, x, y) for x, y in zip(stated, usual, strict=True)]
    return Shapes(*np.array([*fields, stream_k > 0, (tile_m > 0) & (tile_n > 0)], np.float32))


class Tiling(NamedTuple):
    """The counts of tiles, waves and steps for pairs of size and kernel."""

    tiles_m: np.ndarray
    tiles_n: np.ndarray
    load: np.ndarray  # The number of workgroups for each compute unit.
    waves: np.ndarray
    steps: np.ndarray  # The steps of the main loop, over one workgroup's share of K.


def dimensions(sizes: np.ndarray) -> np.ndarray:
    """Return sizes `[..., 4]` as floats `[4, ...]`, whose products cannot overflow."""
    return np.moveaxis(sizes, -1, 0).astype(np.float32)


def tiling(sizes: np.ndarray, shapes: Shapes, cu_count: int) -> Tiling:
    """Return the counts for sizes `[..., 4]` and shapes that broadcast against `[...]`.

    >>> shapes = shapes_of([Kernel("a_MT128x64x32_GSU2")])
    >>> [x.item() for x in tiling(np.array([[1000, 512, 1, 100]]), shapes, cu_count=64)]
    [8.0, 8.0, 2.0, 2.0, 2.0]
    """
    m, n, batch, k = dimensions(sizes)
    tiles_m, tiles_n = np.ceil(m / shapes.tile_m), np.ceil(n / shapes.tile_n)
    load = tiles_m * tiles_n * batch * shapes.split / cu_count
    waves = np.where(shapes.stream_k > 0, load, np.ceil(load))
    return Tiling(tiles_m, tiles_n, load, waves, np.ceil(k / (shapes.split * shapes.depth)))


USUAL_CU_COUNT = 108  # A middling number of compute units, for tables that say nothing about it.
_CU_COUNTS = range(4, 321, 2)  # GPUs have an even number of compute units, today at most 304.


class TimedPairs(NamedTuple):
    """Pairs of size and kernel, in groups that share a size."""

    sizes: np.ndarray  # [groups, 1, 4]
    shapes: Shapes  # [groups, members]
    time: np.ndarray  # [groups, members], in any unit.


def costs(sizes: np.ndarray, shapes: Shapes, counts: Tiling) -> list[np.ndarray]:
    """Count what takes time: two costs of launching, three of memory, then the work on tiles."""
    m, n, batch, k = dimensions(sizes)
    is_split = (shapes.split > 1).astype(np.float32)
    area = shapes.tile_m * shapes.tile_n
    products, loads = area * shapes.depth, (shapes.tile_m + shapes.tile_n) * shapes.depth
    in_waves, in_all = counts.waves * counts.steps, counts.load * counts.steps
    launch = [np.ones_like(is_split), is_split]
    memory = [batch * k * (m + n), batch * m * n, batch * m * n * (shapes.split * is_split)]
    each_wave = [counts.waves, counts.waves * area]
    each_step = [in_waves, in_waves * products, in_waves * loads]
    shared_units = [in_all * products, in_all * loads]  # A unit can hold several workgroups.
    latency = [counts.steps, counts.steps * loads]
    return [*launch, *memory, *each_wave, *each_step, *shared_units, *latency]


class CostModel(NamedTuple):
    """The number of compute units, and the time that one unit of each of `costs` takes."""

    cu_count: int
    prices: np.ndarray

    def times(self, sizes: np.ndarray, shapes: Shapes, counts: Tiling) -> list[np.ndarray]:
        """Return the time of launching, the time of memory traffic, and the total time."""
        zeros = np.zeros_like(counts.load)
        parts = [
            price * cost if price else zeros
            for price, cost in zip(self.prices, costs(sizes, shapes, counts), strict=True)
        ]
        launch, memory = sum(parts[:2], zeros), sum(parts[2:5], zeros)
        return [launch, memory, sum(parts[5:], launch + memory)]


def _fit_prices(timings: TimedPairs, cu_count: int, passes: int = 2) -> tuple[CostModel, float]:
    """Fit prices by non-negative least squares. Also return the error left within the groups."""
    sizes, shapes, time = timings
    columns = np.broadcast_arrays(*costs(sizes, shapes, tiling(sizes, shapes, cu_count)))
    relative = (np.stack(columns, axis=-1, dtype=float) / time[..., None]).reshape(time.size, -1)
    ratio = np.ones(time.size)
    for _ in range(passes):  # Reweighting makes too fast and too slow count alike.
        weight = ratio**-0.5
        weighted = relative * weight[:, None]
        norms = np.maximum(np.linalg.norm(weighted, axis=0), np.finfo(float).tiny)
        prices = nnls(weighted / norms, weight, maxiter=1000)[0] / norms
        ratio = np.maximum(relative @ prices, 1e-3)
    error = np.log(ratio).reshape(time.shape).var(axis=1).mean()
    prices[0] = max(prices[0], 1e-3 * time.min())  # No predicted time may be 0.
    return CostModel(cu_count, prices.astype(np.float32)), float(error)


def fit_cost_model(timings: TimedPairs, cu_count: int | None) -> CostModel:
    """Fit the model. Without a `cu_count`, search for the one that explains the timings best."""
    if cu_count is None:
        cu_count = min(_CU_COUNTS, key=lambda count: _fit_prices(timings, count, passes=1)[1])
    return _fit_prices(timings, cu_count)[0]


TILE_FEATURES = 10  # How many `describe` gives.
_COMPARISONS = 256  # The cost model is fitted to this many pairs of timings.
_MOST_WINNERS = 32  # Kernels whose predicted times stand for a problem's best time.


def has_tiles(kernels: KernelList, space: Space) -> bool:
    """Return whether the problems have the numbers M, N and K, and any kernel states its tile."""
    numbers = {x.name.lower() for x in space.dimensions if not x.categories}
    return numbers >= {*"mnk"} and bool(shapes_of(kernels).known.any())


class TileModel:
    """The kernels' tiles, with a cost model once there are timings to fit one to."""

    def __init__(self, kernels: Sequence[Kernel], space: Space, cu_count: int | None) -> None:
        self._shapes, self._cu_count = shapes_of(kernels), cu_count
        numbers = {x.name.lower(): i for i, x in enumerate(space.dimensions) if not x.categories}
        self._positions = np.array([numbers.get(x, -1) for x in ("m", "n", "batch", "k")])
        self._cost: CostModel | None = None
        self._winners = np.zeros(0, np.int64)

    def _as_gemm(self, sizes: np.ndarray) -> np.ndarray:
        return np.where(self._positions < 0, 1, np.maximum(sizes[..., self._positions], 1))

    def describe(self, sizes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return `[pairs, FEATURES]`, each scaled so that a difference of 1 is a large one."""
        sizes, shapes = self._as_gemm(sizes), self._shapes.take(columns)
        cu_count = self._cost.cu_count if self._cost else self._cu_count or USUAL_CU_COUNT
        counts = tiling(sizes, shapes, cu_count)
        m, n, _, k = dimensions(sizes)
        features = (
            np.log2(counts.load) / 2,
            np.minimum(counts.load, 4) / 2,
            np.log2(counts.steps) / 3,
            np.log2(m / (counts.tiles_m * shapes.tile_m)),
            np.log2(n / (counts.tiles_n * shapes.tile_n)),
            3 * counts.load / counts.waves,
            np.log2(shapes.tile_m * shapes.tile_n) / 2,
            np.log2(shapes.split),
            k % shapes.depth == 0,
            3 * shapes.known,
        )
        return np.column_stack(features)

    def slowdown(self, sizes: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
        """Return the log of the predicted time of each pair over that of the usual winners.

        `sizes` is `[pairs, dimensions]`, or one problem. Without a cost model there is no answer.
        """
        if (cost := self._cost) is None:
            return None

        def time(at: np.ndarray, of: np.ndarray) -> np.ndarray:
            shapes = self._shapes.take(of)
            return cost.times(at, shapes, tiling(at, shapes, cost.cu_count))[2]

        sizes = self._as_gemm(sizes)
        least = time(sizes[..., None, :], self._winners).min(axis=-1)
        # A kernel without a tile is often a library, which picks a fitting tile for each size.
        return np.log(time(sizes, columns) / least) * self._shapes.known[columns]

    def fit(self, history: History, rows: np.ndarray, rng: np.random.Generator) -> None:
        """Fit the cost model to the winners of the problems `rows`, each against another kernel."""
        rows = np.resize(rows, min(_COMPARISONS, 3 * len(rows)))
        columns, seconds = np.zeros((len(rows), 2), np.int64), np.zeros((len(rows), 2))
        for i, row in enumerate(rows):
            tried, times = history.at(row)
            two = np.argsort(times)[[0, rng.integers(1, history.ran[row])]]
            columns[i], seconds[i] = tried[two], times[two]
        sizes = self._as_gemm(history.sizes[rows])[:, None]
        timings = TimedPairs(sizes, self._shapes.take(columns), seconds / np.median(seconds))
        self._cost = fit_cost_model(timings, self._cu_count)
        winners, wins = np.unique(columns[:, 0], return_counts=True)
        self._winners = winners[np.argsort(-wins, kind="stable")[:_MOST_WINNERS]]


_RESIDENT = (2, 3, 4)  # Numbers of workgroups that a compute unit may hold at once.


def pair_features(
    sizes: np.ndarray, shapes: Shapes, cost_model: CostModel
) -> tuple[np.ndarray, np.ndarray]:
    """Describe how kernels divide GEMMs, for sizes `[..., 4]` and shapes that broadcast to `[...]`.

    Returns:
        The features `[features, ...]`, and the logarithm of the cost model's time `[...]`.
    """
    m, n, _, k = size = dimensions(sizes)
    aligned = dimensions(np.minimum(alignment(sizes), 64))
    counts = tiles_m, tiles_n, load, waves, steps = tiling(sizes, shapes, cost_model.cu_count)
    launch, memory, time = cost_model.times(sizes, shapes, counts)
    # A last wave that is nearly empty leaves most of the GPU idle, and is a kernel's worst case.
    last_wave = np.maximum(load - waves + 1, 1 / cost_model.cu_count)
    magnitudes = [*size, *aligned[[0, 1, 3]], *shapes[:4], *counts, last_wave, time]
    kinds = [shapes.split > 1, shapes.stream_k, shapes.known]
    fills = [
        m / (tiles_m * shapes.tile_m),
        n / (tiles_n * shapes.tile_n),
        k / (steps * (shapes.depth * shapes.split)),
        np.ceil(k / shapes.depth) * shapes.depth == k,
        load / waves,
        *(load / (np.ceil(load / resident) * resident) for resident in _RESIDENT),
    ]
    first_waves = [np.minimum(load, 2), *(load > count for count in (1, *_RESIDENT))]
    bounds = [launch / time, memory / time, np.log(time / (launch + memory))]
    features = [*map(np.log2, magnitudes), *kinds, *fills, *first_waves, *bounds]
    return np.stack(np.broadcast_arrays(*features), dtype=np.float32), np.log(time)
