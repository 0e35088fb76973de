"""A workload as problem types, each with the sizes to search and the sizes to keep unseen.

Beside a workload's own sizes, the search takes those that it is likely to call on another day. A
model's token counts vary from call to call, and the dimensions of its weights do not.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import BATCH, DIMENSIONS, K, M, N, find_rows
from mlp_select.problems.space import GEMM, Space, alignment
from mlp_select.workloads.workload import Workload, guessed_seconds

# A sign that a dimension counts tokens is worth this many distinct values of it, because a layer
# has about four shapes of weights.
_HINT = 4
_WEIGHT_MULTIPLE = 64  # The dimensions of weights are nearly always multiples of this.
# Invented token counts lie between these multiples of the workload's least and most.
_FEWEST_TOKENS_SHARE = 1 / 16
_MOST_TOKENS_SHARE = 2
_LEAST_MOST_TOKENS = 64  # They reach at least this, since a log of decoding has one or two tokens.


def token_dimension(sizes: np.ndarray, transposes: str) -> str:
    """Return the dimension that counts tokens: it takes many values while the others stay.

    In doubt it is N, as hipBLASLt is called, or K in the gradient of the weights, which is NT.

    >>> layer = [[m, 512, 1, 4096] for m in (4096, 6144, 28672, 128256)]
    >>> token_dimension(np.array(layer), "TN"), token_dimension(np.array(layer), "NT")
    ('N', 'K')
    >>> token_dimension(np.array([[m, 4096, 1, 4096] for m in (1, 7, 200)]), "")
    'M'
    """
    usual = K if transposes == "NT" else N

    def evidence(dimension: int) -> int:
        others = Counter(map(tuple, np.delete(sizes, dimension, axis=1).tolist()))
        values = np.unique(sizes[:, dimension])
        varies = max(others.values())
        irregular = varies > 1 and np.mean(values % _WEIGHT_MULTIPLE != 0) >= 0.5
        return varies + _HINT * (dimension == usual) + _HINT * irregular

    return DIMENSIONS[max((usual, M, N, K, BATCH), key=evidence)]


def around(
    sizes: np.ndarray, demand: np.ndarray, dimension: str, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return up to `count` distinct sizes, each one of `sizes` with another value in `dimension`.

    Half of the values lie near the size's own, and half anywhere in the workload's range or a
    little beyond. Half keep its alignment. In a batch, as in attention, a dimension that equals
    the token count changes with it.
    """
    column, draws = DIMENSIONS.index(dimension), 4 * count
    weights = np.sqrt(demand / demand.max()) + 1e-6  # Light sizes get some neighbours too.
    drawn = sizes[rng.choice(len(sizes), draws, p=weights / weights.sum())]
    own = drawn[:, column]
    least = max(sizes[:, column].min() * _FEWEST_TOKENS_SHARE, 1)
    most = min(max(float(sizes[:, column].max()) * _MOST_TOKENS_SHARE, _LEAST_MOST_TOKENS), 2**62)
    anywhere = 2 ** rng.uniform(np.log2(least), np.log2(most), draws)
    tokens = np.where(rng.random(draws) < 0.5, own * 2 ** rng.normal(size=draws), anywhere)
    tokens = tokens.clip(least, most)
    coarsest = np.minimum(alignment(own), 2 ** np.floor(np.log2(tokens)))
    step = np.minimum(rng.choice([1, 8, 256, 256], draws), coarsest)
    tokens = (np.round(tokens / step) * step).astype(np.int64)

    tied = (drawn == own[:, None]) & (drawn[:, [BATCH]] > 1) & (column != BATCH)
    tied[:, BATCH], tied[:, column] = False, True
    drawn = np.where(tied, tokens[:, None], drawn)
    drawn = drawn[np.sort(np.unique(drawn, axis=0, return_index=True)[1])]
    return drawn[find_rows(drawn, sizes) < 0][:count]


AROUND = 400  # This many sizes are invented for the search, so that the network generalises.
UNSEEN = 24  # This many more are invented for the final check alone.
# The search holds the distances between all its sizes in memory, so their number is limited.
MOST_SEARCHED = 2000  # It takes at most this many of the workload's own sizes.
_MOST_KNOWN = 1000  # It takes at most this many that earlier runs have searched.
_OWN_SHARE = 0.7  # The workload's sizes get this share of the demand, and invented ones the rest.

Row = tuple[int, ...]


class CalledSize(NamedTuple):
    """How a workload calls one size."""

    calls: float
    seconds: float  # The time of one call. It is a guess until the stock pick has been timed.
    arguments: Mapping[str, str] = {}  # These are the arguments of the logged call, if any.
    layer: str = ""
    calls_per_step: int = 0  # It is 0 if the workload does not tell a model's steps apart.
    # False marks a size of another workload, which the same library must go on serving.
    is_counted: bool = True

    @property
    def work(self) -> float:
        """The time that this run's workload spends on the size."""
        return self.calls * self.seconds * self.is_counted


@dataclass(frozen=True)
class Calls:
    """The distinct sizes of one problem type, those that take the most time first."""

    problem: Problem
    by_size: Mapping[Row, CalledSize]

    @classmethod
    def of(cls, problem: Problem, sizes: Iterable[tuple[Row, CalledSize]]) -> "Calls":
        """Gather sizes. Repeats add up, but a counted size replaces one that is not counted."""
        by_size: dict[Row, CalledSize] = {}
        for size, new in sizes:
            old = by_size.setdefault(size, new._replace(calls=0))
            if old.is_counted == new.is_counted:
                usual = old if old.calls >= new.calls else new
                by_size[size] = usual._replace(calls=old.calls + new.calls)
            elif new.is_counted:
                by_size[size] = new
        return cls(problem, dict(sorted(by_size.items(), key=lambda item: -item[1].work)))

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.array(list(self.by_size), np.int64)

    @cached_property
    def work(self) -> np.ndarray:
        return np.array([x.work for x in self.by_size.values()])

    @property
    def counted(self) -> dict[Row, CalledSize]:
        """The sizes of this run's workload."""
        return {size: x for size, x in self.by_size.items() if x.is_counted}

    def with_seconds(self, measured: Mapping[Row, float]) -> "Calls":
        """Put measured times in. Any other size's time is scaled as that of its nearest one is."""
        rows = [i for i, size in enumerate(self.by_size) if size in measured]
        if not rows:
            return self
        old = np.array([x.seconds for x in self.by_size.values()])
        factors = (
            np.array([measured[size] for size in self.by_size if size in measured]) / old[rows]
        )
        octaves = np.log2(self.sizes + 1.0)
        new = old * factors[KDTree(octaves[rows]).query(octaves)[1]]
        timed = (
            x._replace(seconds=y) for x, y in zip(self.by_size.values(), new.tolist(), strict=True)
        )
        return Calls.of(self.problem, zip(self.by_size, timed, strict=True))


def by_problem(workload: Workload, *, is_counted: bool = True) -> list[Calls]:
    """Return the problem types that are called at all, those that take the most time first."""
    found = defaultdict(list)
    seconds = guessed_seconds(workload.sizes)
    for row in np.flatnonzero(workload.calls > 0).tolist():
        own = workload.problems[row]
        size = CalledSize(
            float(workload.calls[row]),
            float(seconds[row]),
            workload.arguments[row],
            workload.layers[row],
            int(workload.calls_per_step[row]),
            is_counted,
        )
        problem = Problem(own.transposes, own.types, epilogue=own.epilogue)
        found[problem].append((tuple(workload.sizes[row].tolist()), size))
    return heaviest_first(Calls.of(problem, sizes) for problem, sizes in found.items())


def heaviest_first(types: Iterable[Calls]) -> list[Calls]:
    return sorted(types, key=lambda calls: -calls.work.sum())


def as_workload(types: Iterable[Calls]) -> Workload:
    """Return all the calls of these problem types as one workload. This undoes `by_problem`."""
    rows = [(calls.problem, *item) for calls in types for item in calls.by_size.items()]
    return Workload(
        np.array([size for _, size, _ in rows], np.int64),
        np.array([x.calls for *_, x in rows], np.float64),
        tuple(problem for problem, *_ in rows),
        arguments=tuple(x.arguments for *_, x in rows),
        layers=tuple(x.layer for *_, x in rows),
        calls_per_step=np.array([x.calls_per_step for *_, x in rows], np.int64),
    )


class Candidates(NamedTuple):
    """The sizes among which a search chooses."""

    sizes: np.ndarray  # The workload's own come first, and then those around them.
    demand: np.ndarray  # This is how much each size matters.
    called: int = 0  # This many of the sizes are the workload's own, the heaviest first.
    # These lie around them too, but are not timed until the selector is done.
    unseen: np.ndarray = np.zeros((0, 0), np.int64)
    dimension: str | None = None  # This one is taken for the token count.


def candidates_for(
    calls: Calls,
    dimension: str | None = None,
    seed: int = 0,
    *,
    known: Collection[Row] = (),
    space: Space = GEMM,
) -> Candidates:
    """Return the workload's sizes, and for a GEMM others that differ only in the token count.

    The invented sizes do not depend on any timing, so they are the same when a run resumes.
    `known` are the sizes that earlier runs have searched. They stay in, and are never unseen.
    """
    own = calls.sizes[:MOST_SEARCHED]
    invented = calls.sizes[:0]
    if space.is_gemm and (counted := dict(sorted(calls.counted.items(), key=lambda x: x[0][::-1]))):
        sizes = np.array(list(counted), np.int64)
        dimension = dimension or token_dimension(sizes, calls.problem.transposes)
        weights = guessed_seconds(sizes) * [x.calls for x in counted.values()]
        rng = np.random.default_rng(seed)
        invented = around(sizes, weights, dimension, AROUND + UNSEEN, rng)
        invented = invented[np.argsort(rng.permutation(len(invented)))]
    rows = [row for row in map(tuple, invented.tolist()) if row not in calls.by_size]
    unseen = [row for row in rows if row not in known][: min(UNSEEN, len(rows) // 4)]
    others = [row for row in rows if row not in unseen]
    others += sorted(set(known) - set(others) - calls.by_size.keys())[:_MOST_KNOWN]

    each_other = (1 - _OWN_SHARE) / max(len(others), AROUND // 4)
    # Other problems have no guess at their time, so for them the calls alone say what matters.
    counts = [x.calls * x.is_counted for x in calls.by_size.values()]
    work = (calls.work if space.is_gemm else np.array(counts))[:MOST_SEARCHED]
    demand = np.where(work > 0, _OWN_SHARE * work / (work.sum() or 1), each_other)
    return Candidates(
        np.array([*own, *others], np.int64),
        np.concatenate([demand, np.full(len(others), each_other)]),
        len(own),
        np.array(unseen, np.int64).reshape(-1, own.shape[1]),
        dimension,
    )
