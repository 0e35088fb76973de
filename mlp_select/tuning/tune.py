"""`ms.tune`: the search, confirming and the fit, for kernels that a Python function can time."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.errors import InputError, option, quote, within
from mlp_select.files.text import PathLike
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import as_sizes
from mlp_select.problems.space import GEMM, Space
from mlp_select.training.config import Config
from mlp_select.training.fit import fit
from mlp_select.tuning.backends.function import FunctionBackend
from mlp_select.tuning.backends.task import Measure
from mlp_select.tuning.campaign import Budget, Campaign
from mlp_select.tuning.candidates import Calls, Candidates
from mlp_select.tuning.finalists import confirm_finalists
from mlp_select.tuning.job.options import check_max_timings
from mlp_select.tuning.search import most_wanted, search
from mlp_select.tuning.timings_file import open_timings
from mlp_select.tuning.tuner import as_kernels

_CONFIRM_SHARE = 0.25  # With `confirm`, the search leaves this share of the timings to it.


@dataclass(frozen=True)
class Tuned:
    """The result of `tune`.

    Attributes:
        selector: The selector, fitted to all the timings.
        benchmarks: Those timings, with -1 where a kernel cannot run and NaN where it was not tried.
    """

    selector: Selector
    benchmarks: Benchmarks


def _encoded(problems: Any, dims: Sequence[str] | None) -> tuple[Space, np.ndarray]:
    if dims is None and not hasattr(problems, "columns"):
        return GEMM, np.asarray(as_sizes(problems)).reshape(-1, 4)
    if not len(problems):
        raise InputError(f"{option('sizes')} is empty")
    space = GEMM if dims is None else Space.of(dims, problems)
    return space, space.rows(problems).reshape(-1, len(space.names))


def tune(
    measure: Measure,
    sizes: Any,
    kernels: Sequence[str | Kernel],
    *,
    max_timings: int = 2000,
    calls: ArrayLike | None = None,
    config: Config | None = None,
    device: Device | None = None,
    timings: PathLike | None = None,
    progress: Callable[[float], None] | None = None,
    dims: Sequence[str] | None = None,
    prior: Benchmarks | None = None,
    executor: Executor | None = None,
    confirm: bool = False,
) -> Tuned:
    """Time the pairs of problem and kernel that teach the most, and fit a selector to them.

    Args:
        measure: Takes a problem as a tuple, and a kernel's name. It returns the seconds of one
            call, or None if the kernel cannot run that problem. Unless `confirm` is set, it is
            never called twice for one pair.
        sizes: The problems to choose among, each `(M, N, batch, K)`. With `dims`, each has a whole
            number or a category for every name; a DataFrame will do too.
        kernels: Names or `Kernel`s. A name that states settings, such as `BLOCK_M=64,BLOCK_N=32`
            or `MT64x32x16`, lets a timing speak for similar kernels.
        max_timings: The most calls of `measure`, those of earlier runs in `timings` included.
        calls: How much each of the `sizes` matters.
        config: The settings of `fit`. Its seed also settles what is timed.
        device: The GPU, which is recorded. Its `cu_count` helps to predict speed.
        timings: A CSV file to which each timing is appended at once. The same call goes on from it.
        progress: Is called with the share of the timings that have been taken.
        dims: The names of the dimensions, for problems that are not GEMMs.
        prior: Timings or winners from another GPU or build. They guide the search and the fit as
            far as the new timings bear them out, and never appear among the new timings.
        executor: Runs `measure` on its workers, such as those of a Dask cluster.
        confirm: Whether to spend a quarter of `max_timings` on timing the best kernels again. That
            keeps a lucky timing from winning, where `measure` is noisy.

    Returns:
        The selector, and the timings that it was fitted to.

    Raises:
        InputError: An argument or an answer of `measure` is not valid, no kernel runs any problem,
            or `timings` holds those of another `device`.

    >>> import mlp_select as ms
    >>> def measure(size, kernel):
    ...     m, n, batch, k = size
    ...     return {"small": 1e-6 + m * 1e-8, "large": 5e-6 + m * 1e-9}[kernel]
    >>> sizes = [[2**i, 64, 1, 64] for i in range(3, 15)]
    >>> config = ms.Config(steps=100, samples=500, trees=6, max_macs=3000)
    >>> tuned = ms.tune(measure, sizes, ["small", "large"], max_timings=20, config=config)
    >>> tuned.selector.select(10, 64, 64), tuned.selector.select(10_000, 64, 64)
    ('small', 'large')
    """
    config, solutions = config or Config(), as_kernels(kernels)
    check_max_timings(max_timings)
    if not isinstance(prior, Benchmarks | None):
        raise InputError(
            f"{option('prior')} must be Benchmarks, as from read_benchmarks; found {quote(prior)}"
        )
    if dims is None and prior is not None and not prior.space.is_gemm:
        dims = prior.space.names
    space, rows = _encoded(sizes, dims)
    backend = FunctionBackend(measure, solutions, space=space, device=device, executor=executor)
    candidates, demand = most_wanted(rows, calls, np.random.default_rng(config.seed), space=space)
    if not len(candidates):
        raise InputError(f"{option('sizes')} is empty")
    report = progress or (lambda _: None)
    with open_timings(None if timings is None else Path(timings), space) as file:
        with within(timings):
            backend.start(file.on_device)
        timer = backend.timer(Problem(), {}, file.of(Problem()))
        given = Candidates(candidates, demand)
        campaign = Campaign(Calls(Problem(), {}), timer, file, prior, seed=config.seed, given=given)
        search(
            campaign,
            Budget(timings=math.ceil(max_timings * (1 - _CONFIRM_SHARE * confirm))),
            workers=backend.workers,
            on_round=lambda: report(min(campaign.count("search") / max_timings, 1)),
        )
        if confirm:
            left = max_timings - campaign.count("search") - campaign.count("confirm")
            everywhere = replace(campaign, given=given._replace(called=len(candidates)))
            confirm_finalists(everywhere, Budget(timings=left))
            report(1)
    benchmarks = campaign.benchmarks()
    if not len(benchmarks.sizes):
        raise InputError(f"no kernel could run any size: {option('measure')} always returned None")
    return Tuned(fit(benchmarks, config, prior=prior), benchmarks)
