"""The timings that the online model has been told, in arrays that grow as they arrive."""

import math
from typing import NamedTuple

import numpy as np

from mlp_select.problems.space import Space
from mlp_select.surrogate.features import coordinates

Row = tuple[int, ...]  # An encoded problem.

_NEAREST_TIMINGS = 4000  # A prediction looks at no more, which bounds its cost.


class Nearby(NamedTuple):
    """Timings of other problems, ordered by kernel. Each array has a row for each timing."""

    rows: np.ndarray
    columns: np.ndarray
    seconds: np.ndarray  # Infinite where the kernel cannot run.
    distance: np.ndarray  # Squared, in octaves.

    def take(self, which: np.ndarray) -> "Nearby":
        return Nearby(*(values[which] for values in self))


def _with_room(array: np.ndarray, used: int) -> np.ndarray:
    """Return the array, doubled in length if all its rows are used."""
    return array if used < len(array) else np.concatenate([array, array])


class History:
    """Problems are numbered by `row` in the order of their arrival, and kernels by `column`."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self.row_of: dict[Row, int] = {}
        self.sizes = np.ones((1, len(space.names)), np.int64)
        self.points = coordinates(self.sizes, space)
        self.least = np.zeros(1)  # The shortest time of each problem.
        self.ran = np.zeros(1, np.int64)  # How many kernels ran it.
        self._positions: list[dict[int, int]] = []  # Of each problem's timings, by column.
        self._pairs, self._seconds = np.zeros((1, 2), np.int64), np.zeros(1)
        self.count = 0

    def row(self, size: Row) -> int:
        """Return a problem's number, and add the problem if it is new."""
        if size not in self.row_of:
            row = self.row_of[size] = len(self.row_of)
            arrays = self.sizes, self.points, self.least, self.ran
            self.sizes, self.points, self.least, self.ran = (_with_room(x, row) for x in arrays)
            self.sizes[row], self.least[row], self.ran[row] = size, math.inf, 0
            self.points[row] = coordinates(self.sizes[[row]], self._space)[0]
            self._positions.append({})
        return self.row_of[size]

    def add(self, row: int, column: int, seconds: float) -> None:
        """Record a timing, in place of any earlier one of that pair."""
        position = self._positions[row].setdefault(column, self.count)
        if position == self.count:
            self._pairs = _with_room(self._pairs, self.count)
            self._seconds = _with_room(self._seconds, self.count)
            self._pairs[position], self._seconds[position] = (row, column), seconds
            self.count += 1
            self.least[row] = min(self.least[row], seconds)
            self.ran[row] += seconds < math.inf
        elif seconds != self._seconds[position]:
            self._seconds[position] = seconds
            times = self.at(row)[1]
            self.least[row], self.ran[row] = times.min(), np.isfinite(times).sum()

    def at(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns that were tried on a problem, and their seconds."""
        positions = list(self._positions[row].values())
        return self._pairs[positions, 1], self._seconds[positions]

    def everything(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row, the column and the seconds of every timing."""
        rows, columns = self._pairs[: self.count].T
        return rows, columns, self._seconds[: self.count]

    def distances(self, row: int, weights: np.ndarray | None = None) -> np.ndarray:
        """Return the squared distance from one problem to each."""
        apart = np.square(self.points[: len(self.row_of)] - self.points[row])
        return apart.sum(axis=1) if weights is None else apart @ weights

    def nearby(self, row: int, *, with_own: bool = False) -> Nearby:
        """Return the timings that are nearest to a problem, by default without its own."""
        rows, columns, seconds = self.everything()
        distance = self.distances(row)[rows]
        kept = np.flatnonzero((rows != row) | with_own)
        if len(kept) > _NEAREST_TIMINGS:
            kept = kept[np.argpartition(distance[kept], _NEAREST_TIMINGS)[:_NEAREST_TIMINGS]]
        kept = kept[np.argsort(columns[kept], kind="stable")]
        return Nearby(rows[kept], columns[kept], seconds[kept], distance[kept])
