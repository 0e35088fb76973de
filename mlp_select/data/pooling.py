"""Finding the columns that we do not understand, but that change which kernel wins.

Rows that differ only in such a column would be pooled as repeats of one timing. That is right for
a run number, and wrong for `num_experts`. Noise changes winners too, so each column is tested.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mlp_select.data.benchmarks import CANNOT_RUN
from mlp_select.data.formats.arrow_table import as_text
from mlp_select.data.long_table import LongTable
from mlp_select.files.text import key

_SAMPLED_SIZES = 400  # This many sizes settle the question, and bound the time that it takes.
_NEIGHBOURS = 4
# Knowing the value at neighbouring sizes must gain this much efficiency, and this many standard
# errors. Noise at one size says nothing about the next, so it gains nothing however large it is.
_LEAST_GAIN = 0.005
_STANDARD_ERRORS = 3
# Without that evidence, pooling must lose more efficiency than noise does. In simulations with ten
# equal kernels, noise of 2% lost under 0.03, and noise of 8% lost under 0.1.
_SMALL_LOSS = 0.03
_LARGE_LOSS = 0.1
_SIZES_FOR_NEIGHBOURS = 10  # With fewer sizes the first test is blind, so the small loss counts.
_OTHER_WORK = 1.5  # So it does if the value changes the best time by this factor.


def _repeated_sizes(tables: Sequence[LongTable]) -> np.ndarray:
    """Return a sample of the sizes at which a pair was timed again, or that several tables have."""
    again = [x.sizes[x.count_by_size() > np.count_nonzero(x.tried(), axis=1)] for x in tables]
    listed = np.concatenate([*(x.sizes for x in tables), *again])
    sizes, uses = np.unique(listed, axis=0, return_counts=True)
    repeated = sizes[uses > 1]
    return repeated[np.random.default_rng(0).permutation(len(repeated))[:_SAMPLED_SIZES]]


def _timings(tables: Sequence[LongTable], sizes: np.ndarray) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the timings at these sizes, and the text of their unknown columns."""
    place_of = {size: place for place, size in enumerate(map(tuple, sizes.tolist()))}
    number_of: dict[object, int] = {}
    name_of: dict[str, str] = {}
    timings, unknown = [], []
    for long in (x for x in tables if x.unknown is not None):
        size = np.array([place_of.get(tuple(x), -1) for x in long.sizes.tolist()])[long.rows]
        numbers = [number_of.setdefault(x.key, len(number_of)) for x in long.kernels]
        kernel = np.array(numbers)[long.columns]
        is_timed = (long.speed > 0) | (long.speed == CANNOT_RUN)
        rows = np.flatnonzero((size >= 0) & is_timed)
        speed = np.maximum(long.speed[rows], 0)
        timings.append(pd.DataFrame({"size": size[rows], "kernel": kernel[rows], "speed": speed}))
        names = [name_of.setdefault(key(name), name) for name in long.unknown.column_names]
        cells = (list(map(as_text, x.to_pylist())) for x in long.unknown.take(rows).columns)
        unknown.append(pd.DataFrame(dict(zip(names, cells, strict=True)), dtype=object))
    return pd.concat(timings, ignore_index=True), pd.concat(unknown, ignore_index=True).fillna("")


def _picked(cells: pd.DataFrame, score: pd.Series) -> pd.Series:
    """Return each size's mean efficiency if the top score is picked for each value."""
    top = cells.loc[score.groupby([cells["size"], cells["value"]]).idxmax()]
    return top.groupby("size")["efficiency"].mean()


def _changes_winner(timings: pd.DataFrame, neighbours: pd.DataFrame) -> bool:
    """Test the column `value` of the timings."""
    cells = timings.groupby(["size", "kernel", "value"], as_index=False)["speed"].median()
    cells = cells[cells.groupby(["size", "kernel"])["speed"].transform("size") > 1]
    contest = cells.groupby(["size", "value"])["speed"]
    cells = cells.assign(best=contest.transform("max"))[contest.transform("size") > 1]
    if (cells := cells[cells["best"] > 0].reset_index(drop=True)).empty:
        return False
    cells["efficiency"] = cells["speed"] / cells["best"]
    pooled = cells.groupby(["size", "kernel"])["efficiency"].transform("mean")
    effects = cells.assign(effect=cells["efficiency"] - pooled).rename(
        columns={"size": "neighbour"}
    )
    nearby = neighbours.merge(effects).groupby(["size", "kernel", "value"])["effect"].mean()
    expected = cells.join(nearby, on=["size", "kernel", "value"])["effect"].fillna(0)
    blind = _picked(cells, pooled)
    gain = _picked(cells, pooled + expected) - blind
    if gain.mean() > _LEAST_GAIN and gain.mean() > _STANDARD_ERRORS * gain.sem():
        return True
    best = cells.groupby("size")["best"]
    is_other_work = (best.max() / best.min()).median() > _OTHER_WORK
    is_doubtful = is_other_work or len(blind) < _SIZES_FOR_NEIGHBOURS
    return bool(1 - blind.mean() > (_SMALL_LOSS if is_doubtful else _LARGE_LOSS))


def deciding_columns(tables: Sequence[LongTable]) -> list[str]:
    """Return the unknown columns that change the winner by more than noise does.

    The tables are those of one problem type, and share a space.
    """
    if not len(sizes := _repeated_sizes(tables)):
        return []
    timings, unknown = _timings(tables, sizes)
    points = tables[0].space.points(sizes)
    distances = np.abs(points[:, None] - points[None]).sum(axis=-1)
    nearest = np.argsort(distances, axis=1, kind="stable")[:, 1 : 1 + _NEIGHBOURS]
    own = np.repeat(np.arange(len(sizes)), nearest.shape[1])
    neighbours = pd.DataFrame({"size": own, "neighbour": nearest.ravel()})
    varying = (name for name in unknown if unknown[name].nunique() > 1)
    return [x for x in varying if _changes_winner(timings.assign(value=unknown[x]), neighbours)]
