"""Reading priors, which are the timings or winners of another GPU or build, and choosing one.

They can come from data files, from a tuned folder, or from selectors.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlp_select.data.benchmarks import UNTRIED, Benchmarks
from mlp_select.data.packing import unpack_timings
from mlp_select.data.read import Dataset
from mlp_select.data.sources import Data, ReadOptions
from mlp_select.data.timings import TIMINGS
from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.model.selector import Selector
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.space import GEMM, Space
from mlp_select.storage.folder import is_selector_folder
from mlp_select.storage.loading import load, selector_folders


def _type_alone(problem: Problem) -> Problem:
    return replace(problem, device=Device(), build="", unit="")


def prior_for(priors: Sequence[Benchmarks], problem: Problem) -> Benchmarks | None:
    """Return the prior that suits `problem` best, or None if all are of other problem types.

    The same epilogue counts first, then the same architecture and model, then the number of sizes.
    """
    own = _type_alone(replace(problem, epilogue=""))
    fitting = [x for x in priors if own.is_compatible(_type_alone(x.problem))]

    def fitness(prior: Benchmarks) -> tuple[int, ...]:
        other = prior.problem
        is_same_type = _type_alone(problem).is_compatible(_type_alone(other))
        return (
            is_same_type,
            other.device.architecture == problem.device.architecture,
            other.device.model == problem.device.model,
            len(prior.sizes),
        )

    return max(fitting, key=fitness, default=None)


def _of_selector(selector: Selector) -> Benchmarks:
    """Return the timings that a selector carries, or else its picks at the sizes that it saw."""
    if (timings := unpack_timings(selector.provenance.packed_timings, selector.space)) is not None:
        return replace(timings.benchmarks, problem=selector.problem)
    sizes = selector.provenance.sizes
    picked = selector.in_numpy.pick(sizes)[:, None] == np.array(selector.table)
    return Benchmarks(
        sizes,
        np.where(picked, 1, UNTRIED),
        selector.solutions,
        problem=selector.problem,
        kind="winners",
        space=selector.space,
    )


def _read(old: Data, options: ReadOptions) -> list[Benchmarks]:
    if isinstance(old, str | Path) and (folder := Path(old)).is_dir():
        if (folder / TIMINGS).is_file():
            old = folder / TIMINGS
        elif folders := [folder] if is_selector_folder(folder) else selector_folders(folder):
            return [_of_selector(load(x)) for x in folders]
    dataset = Dataset(old, options)
    if not (problems := dataset.problems()):
        raise dataset.no_measurements()
    return list(map(dataset.table, problems))


def read_priors(
    old: Data | Benchmarks, space: Space = GEMM, like: ReadOptions | None = None
) -> list[Benchmarks]:
    """Return a table for each problem type and GPU in `old`, whose problems are of `space`.

    A table in `old` is read with the unit and the columns that `like` states for the new data.
    """
    like = like or ReadOptions()
    options = ReadOptions(
        unit=like.unit,
        kernel_columns=like.kernel_columns,
        triton_key=like.triton_key,
        pool=like.pool,
        time_column=like.time_column,
        dims=() if space.is_gemm else space.names,
    )
    tables = [old] if isinstance(old, Benchmarks) else _read(old, options)
    if not (priors := [x for x in tables if x.kind != "baseline" and (x.best > 0).any()]):
        raise InputError(f"{option('from')} names no timings of rival kernels, and no winners")
    return priors


def read_prior(old: Data, benchmarks: Benchmarks, like: ReadOptions) -> Benchmarks:
    """Return the table in `old` that is of the same problem type as `benchmarks`."""
    priors = read_priors(old, benchmarks.space, like)
    if (prior := prior_for(priors, benchmarks.problem)) is None:
        types = first_few(dict.fromkeys(quote(x.problem.type_label) for x in priors))
        raise InputError(
            f"{option('from')} has only {types}, but the data is of {benchmarks.problem}"
        )
    return prior


def prior_remark(is_used: bool) -> str:
    """Return the words that tell a user whether the prior counted."""
    if is_used:
        return "The prior was used: the timings here bear it out"
    return "The prior was not used: the timings here do not bear it out, or do as well without it"
