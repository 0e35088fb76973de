"""A workload as problem types, each with the sizes to time and the sizes to keep unseen."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import flops
from mlp_select.tuning.around import around, token_dimension
from mlp_select.workloads.workload import Workload

_AROUND, _UNSEEN = 400, 24  # sizes invented for the search, and for the check alone
_MOST_OWN = 2000
_OWN_SHARE = 0.7  # of the demand; the rest is for sizes that the log happens not to have

# Roughly an MI300X on 16-bit types. Only the order of the sizes follows from these.
_LAUNCH_SECONDS, _FLOPS, _ELEMENTS_PER_SECOND = 5e-6, 5e14, 1.5e12


class Calls(NamedTuple):
    """One problem type's distinct sizes, those that take the most time first."""

    problem: Problem
    sizes: np.ndarray
    counts: np.ndarray
    seconds: np.ndarray  # for all of a size's calls: a guess, until the stock pick is timed
    arguments: tuple[Mapping[str, str], ...]  # as logged for each size; empty if they were not

    def take(self, rows: np.ndarray) -> "Calls":
        arguments = tuple(self.arguments[row] for row in rows)
        return Calls(
            self.problem, self.sizes[rows], self.counts[rows], self.seconds[rows], arguments
        )


class Candidates(NamedTuple):
    sizes: np.ndarray  # the workload's own, and then those around them
    demand: np.ndarray
    unseen: np.ndarray  # around them too, but never timed before the selector is done
    dimension: str  # the one that was taken for the token count


def guessed_seconds(sizes: np.ndarray) -> np.ndarray:
    m, n, batch, k = sizes.astype(np.float64).T
    elements = batch * (m * k + n * k + m * n)
    return _LAUNCH_SECONDS + np.maximum(flops(sizes) / _FLOPS, elements / _ELEMENTS_PER_SECOND)


def by_problem(workload: Workload) -> list[Calls]:
    """The problem types that are called at all, those that take the most time first."""
    rows_of: dict[Problem, dict[tuple[int, ...], list[int]]] = defaultdict(dict)
    for row in np.flatnonzero(workload.calls > 0).tolist():
        own = workload.problems[row]
        problem = Problem(own.transposes, own.types, epilogue=own.epilogue)
        rows_of[problem].setdefault(tuple(workload.sizes[row]), []).append(row)
    found = []
    for problem, rows in rows_of.items():
        sizes = np.array(list(rows), np.int64)
        counts = np.array([workload.calls[x].sum() for x in rows.values()])
        arguments = tuple(workload.arguments[x[workload.calls[x].argmax()]] for x in rows.values())
        calls = Calls(problem, sizes, counts, counts * guessed_seconds(sizes), arguments)
        found.append(calls.take(np.argsort(-calls.seconds, kind="stable")[:_MOST_OWN]))
    return sorted(found, key=lambda calls: -calls.seconds.sum())


def candidates_for(calls: Calls, dimension: str | None = None, seed: int = 0) -> Candidates:
    """The invented sizes do not depend on any timing, so they are the same when a run resumes."""
    dimension = dimension or token_dimension(calls.sizes, calls.problem.transposes)
    order = np.lexsort(calls.sizes.T)
    sizes, weights = calls.sizes[order], (calls.counts * guessed_seconds(calls.sizes))[order]
    rng = np.random.default_rng(seed)
    invented = around(sizes, weights, dimension, _AROUND + _UNSEEN, rng)
    is_unseen = rng.permutation(len(invented)) < min(_UNSEEN, len(invented) // 4)
    others = invented[~is_unseen]
    demand = [
        _OWN_SHARE * calls.seconds / calls.seconds.sum(),
        np.full(len(others), (1 - _OWN_SHARE) / max(len(others), 1)),
    ]
    return Candidates(
        np.concatenate([calls.sizes, others]),
        np.concatenate(demand),
        invented[is_unseen],
        dimension,
    )
