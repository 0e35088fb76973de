"""`ms.tune`: the search, confirming and the fit, for kernels that a Python function can time."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.packing import kept_prior
from mlp_select.errors import InputError, option, quote, within
from mlp_select.files.text import PathLike
from mlp_select.model.selector import Selector
from mlp_select.problems.constraints import Constraints
from mlp_select.problems.kernel_list import Kernels
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import as_sizes
from mlp_select.problems.space import GEMM, Space
from mlp_select.training.config import Config
from mlp_select.training.cross_validation import Progress
from mlp_select.training.fit import fit
from mlp_select.tuning.backends.function import FunctionBackend
from mlp_select.tuning.backends.task import Measure
from mlp_select.tuning.campaign import Budget, Campaign
from mlp_select.tuning.candidates import Calls, Candidates
from mlp_select.tuning.finalists import confirm_finalists
from mlp_select.tuning.gain import Gain, gain_in_search, held_out_gain, hold_out
from mlp_select.tuning.job.options import as_seconds
from mlp_select.tuning.search import most_wanted, search
from mlp_select.tuning.timings_file import open_timings
from mlp_select.tuning.tuner import check_count

_CONFIRM_SHARE = 0.25  # With `confirm`, the search leaves this share of the timings to it.
_MOST_BEFORE_THE_SCORE = 0.95  # At most this much of the search comes before the score is taken.
_USUAL_TIMINGS = 2000


@dataclass(frozen=True)
class Tuned:
    """The result of `tune`.

    Attributes:
        selector: The selector, fitted to all the timings.
        benchmarks: Those timings, with -1 where a kernel cannot run and NaN where it was not tried.
        score: How much faster the picks are than the best single kernel, as `speedup` and
            `interval`. It says in `held_out` whether that is from problems that were unseen.
    """

    selector: Selector
    benchmarks: Benchmarks
    score: Gain


def _encoded(problems: Any, dims: Sequence[str] | None) -> tuple[Space, np.ndarray]:
    if dims is None and not hasattr(problems, "columns"):
        return GEMM, np.asarray(as_sizes(problems)).reshape(-1, 4)
    if not len(problems):
        raise InputError(f"{option('sizes')} is empty")
    space = GEMM if dims is None else Space.of(dims, problems)
    return space, space.rows(problems).reshape(-1, len(space.names))


class _Run:
    """The stages of one call, which share its timings and its seconds."""

    def __init__(
        self, campaign: Campaign, timings: float, seconds: float, workers: int, report: Progress
    ) -> None:
        self._campaign, self._timings, self._seconds = campaign, timings, seconds
        self._workers, self._report, self._start = workers, report, time.monotonic()

    def up_to(self, share: float) -> Budget:
        """Return what is left of this share of the whole."""
        timings = np.ceil(share * self._timings) - len(self._campaign.timings)
        return Budget(self._start + share * self._seconds, timings)

    def _on_round(self) -> None:
        by_time = (time.monotonic() - self._start) / self._seconds
        self._report(min(max(len(self._campaign.timings) / self._timings, by_time), 1))

    def search(self, campaign: Campaign, share: float) -> None:
        """Search until this share of the whole is used."""
        budget = self.up_to(share)
        budget = budget._replace(timings=budget.timings + campaign.count("search"))
        search(campaign, budget, workers=self._workers, sure_rounds=0, on_round=self._on_round)

    def score(self, share: float, fit_to: Callable[[Benchmarks], Selector]) -> Gain | None:
        """Search without some problems for most of this share, and score a selector on those."""
        campaign = self._campaign
        rows, until = hold_out(campaign, self.up_to(1).timings)
        sizes, demand, *_ = campaign.candidates
        if not len(rows):
            return None
        if until is None:
            rest = Candidates(np.delete(sizes, rows, axis=0), np.delete(demand, rows))
            # The held-out problems keep their share of the search, and two timings each.
            before = 1 - len(rows) / len(sizes) - 2 * len(rows) / self._timings
            self.search(replace(campaign, given=rest), share * min(before, _MOST_BEFORE_THE_SCORE))
        if not len((known := replace(campaign, until=until).benchmarks()).sizes):
            return None
        paused = time.monotonic()
        selector = fit_to(known)
        self._start += time.monotonic() - paused  # The budget is for timings.
        gain = held_out_gain(campaign, selector, sizes[rows], self.up_to(1))
        return gain if gain.problems or gain.failures or gain.single_failures else None


def _why_nothing_ran(campaign: Campaign) -> str:
    if campaign.timings:
        return f"no kernel could run any size: {option('measure')} always returned None"
    if not campaign.table(to_search=True).benchmarks.allowed.any():
        return "no kernel meets the constraints, or its own size conditions, at any of the sizes"
    return f"{option('budget')} is too short for one timing"


def tune(
    measure: Measure,
    sizes: Any,
    kernels: Kernels,
    *,
    constraints: Constraints = (),
    max_timings: int | None = None,
    budget: str | float | None = None,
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
        kernels: A dict with a list of values for each setting, a list of dicts, or a list of names
            or `Kernel`s. A config's name is like "block=64,warps=4", and `Kernel(name).settings`
            has its values. Settings let a timing speak for similar kernels.
        constraints: Expressions over the dimensions and the settings, such as "n % block == 0".
            `measure` is never called for a pair that breaks one, and the selector picks none.
        max_timings: The most calls of `measure`, those of earlier runs in `timings` included. It
            is 2,000 by default, or unlimited with a `budget`.
        budget: How long this call may take timings, as seconds or as a text such as "5m". The
            fits take some seconds more.
        calls: How much each of the `sizes` matters.
        config: The settings of `fit`. Its seed also settles what is timed.
        device: The GPU, which is recorded. Its `cu_count` helps to predict speed.
        timings: A CSV file to which each timing is appended at once. The same call goes on from it.
        progress: Is called with the share of the timings that have been taken.
        dims: The names of the dimensions, for problems that are not GEMMs.
        prior: Timings or winners from another GPU or build. They guide the search and the fit as
            far as the new timings bear them out, and never appear among the new timings. They are
            kept beside those, since a later fit needs them too.
        executor: Runs `measure` on its workers, such as those of a Dask cluster.
        confirm: Whether to spend a quarter of the timings on timing the best kernels again. That
            keeps a lucky timing from winning, where `measure` is noisy.

    Returns:
        The selector, the timings that it was fitted to, and its score.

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
    config = config or Config()
    if max_timings is not None:
        check_count("max_timings", max_timings)
    seconds = math.inf if budget is None else as_seconds("budget", budget)
    most = max_timings or (_USUAL_TIMINGS if budget is None else math.inf)
    if not isinstance(prior, Benchmarks | None):
        raise InputError(
            f"{option('prior')} must be Benchmarks, as from read_benchmarks; found {quote(prior)}"
        )
    if dims is None and prior is not None and not prior.space.is_gemm:
        dims = prior.space.names
    space, rows = _encoded(sizes, dims)
    backend = FunctionBackend(
        measure, kernels, space=space, constraints=constraints, device=device, executor=executor
    )
    every = Candidates(*most_wanted(rows, calls, np.random.default_rng(config.seed), space=space))
    if not len(every.sizes):
        raise InputError(f"{option('sizes')} is empty")
    report = progress or (lambda _: None)
    with open_timings(None if timings is None else Path(timings), space) as file:
        with within(timings):
            backend.start(file.on_device)
        if timings is not None:
            prior = kept_prior(Path(timings), Problem(), space, prior)
        fit_to = partial(fit, config=config, prior=prior)
        timer = backend.timer(Problem(), {}, file.of(Problem()))
        campaign = Campaign(Calls(Problem(), {}), timer, file, prior, seed=config.seed, given=every)
        run, share = (
            _Run(campaign, most, seconds, backend.workers, report),
            1 - _CONFIRM_SHARE * confirm,
        )
        score = run.score(share, fit_to)
        run.search(campaign, share)
        if confirm:
            everywhere = replace(campaign, given=every._replace(called=len(every.sizes)))
            confirm_finalists(everywhere, run.up_to(1))
    report(1)
    if not len((benchmarks := campaign.benchmarks()).sizes):
        raise InputError(_why_nothing_ran(campaign))
    selector = fit_to(benchmarks)
    return Tuned(
        selector, replace(benchmarks, prior=prior), score or gain_in_search(campaign, selector)
    )
