"""Which pairs of size and kernel are worth timing next.

Every function takes a table of all candidate sizes, tried or not, whose `calls` say how much each
matters. The constants were chosen on replays of the A100 tables and of a simulated one.
"""

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.gemm.predicates import can_run_table
from mlp_select.surrogate.forecast import Forecast, forecast

_LEAST_WIDTH = 3
_CURIOSITY = 0.15  # the efficiency credited to a kernel that was never tried nearby
_HIGHEST_HOPE = 1.1  # so that wild guesses do not crowd out known favourites
_TEMPERATURE = 0.03  # this much less hope makes a pair e times less likely to be chosen
_LEAST_CHANCE = 0.03  # of running, so that a fast kernel's limits still get probed
_LEADING = 0.98  # efficiency
_MOST_SCORED = 150_000  # pairs in one round, which bounds its time on a library of any size


def width(kernels: int, total: float) -> int:
    """How many kernels to time at a new size, if `total` timings are taken in all.

    Many sizes with few kernels each teach more than the reverse.

    >>> width(54, 5000), width(10_000, 5000), width(10_000, 100)
    (5, 35, 5)
    """
    return min(kernels, max(int(min(0.7 * kernels**0.5, total**0.5 / 2)), _LEAST_WIDTH))


def _promise(expected: Forecast, rng: np.random.Generator) -> np.ndarray:
    """Log odds that a pair is worth timing, with noise: taking the highest is then a draw."""
    hope = expected.efficiency + expected.spread + _CURIOSITY / np.sqrt(1 + 10 * expected.tries)
    odds = np.minimum(hope, _HIGHEST_HOPE) / _TEMPERATURE
    return odds + 2 * np.log(expected.runs + _LEAST_CHANCE) + rng.gumbel(size=hope.shape)


def _shortlist(table: Benchmarks, most: int, rng: np.random.Generator) -> np.ndarray:
    """Of too many kernels: those that came closest to winning, and as many others."""
    if len(table.solutions) <= most:
        return np.arange(len(table.solutions))
    reach = table.take(table.best > 0).efficiency.max(axis=0, initial=0)
    ranked = np.lexsort((rng.random(len(reach)), -reach))
    others = rng.choice(ranked[most // 2 :], most - most // 2, replace=False)
    return np.concatenate([ranked[: most // 2], others])


def choose_pairs(
    table: Benchmarks,
    new: np.ndarray,
    count: int,
    each: int,
    rng: np.random.Generator,
    *,
    wanted: np.ndarray | None = None,
    leaders_bonus: float = 0,
) -> list[tuple[int, int]]:
    """Up to `count` untried cells `(row, column)` that the kernels' rules and `wanted` allow.

    Each of the rows `new` gets `each` of them, the first being the kernel that is expected to win.
    The rest go to rows that have a timing, where a better kernel is most likely and matters most.
    Kernels that lead at some size are credited with `leaders_bonus` more efficiency.
    """
    demand = np.ones(len(table.sizes)) if table.calls is None else table.calls
    urge = np.log(demand + 1e-9 * demand.max() + 1e-300)
    old = np.setdiff1d(np.flatnonzero((table.best > 0) & np.isnan(table.speed).any(axis=1)), new)
    most_old = max(_MOST_SCORED // len(table.solutions) - len(new), count // each)
    old = old[np.argsort(-urge[old] - rng.gumbel(size=len(old)))[:most_old]]
    rows = np.concatenate([new, old]).astype(np.int64)
    if not len(rows):
        return []
    columns = _shortlist(table, max(_MOST_SCORED // len(rows), 4 * each), rng)
    expected = forecast(table, table.sizes[rows], columns, rng)
    rules = [table.solutions[column].rule for column in columns]
    untried = np.isnan(table.speed[np.ix_(rows, columns)]) & can_run_table(rules, table.sizes[rows])
    if wanted is not None:
        untried &= wanted[np.ix_(rows, columns)]
    bonus = leaders_bonus * (table.efficiency[:, columns] >= _LEADING).any(axis=0)
    promise = np.where(untried, _promise(expected, rng) + bonus / _TEMPERATURE, -np.inf)

    if (table.best > 0).any():
        favourites = np.where(untried, expected.worth, -1).argmax(axis=1)
        promise[np.arange(len(new)), favourites[: len(new)]] = np.inf
    ranked = np.argsort(-promise[: len(new)], axis=1)
    cells = [(i, j) for i in range(len(new)) for j in ranked[i, :each] if untried[i, j]][:count]
    again = promise[len(new) :] + urge[old, None]
    best = np.sort(np.argsort(-again, axis=None)[: count - len(cells)])
    cells += [(len(new) + i, j) for i, j in zip(*np.divmod(best, len(columns)), strict=True)]
    cells += [
        (i, j) for rank in ranked.T[each:count] for i, j in enumerate(rank)
    ]  # if room is left
    return [(int(rows[i]), int(columns[j])) for i, j in cells if untried[i, j]][:count]
