"""`tune` for any family of kernels that a Python function can time."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mlp_select import limits
from mlp_select.data.benchmarks import Benchmarks
from mlp_select.errors import InputError, option, quote, within
from mlp_select.files.text import PathLike
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.problem import Problem
from mlp_select.inference.selector import Selector
from mlp_select.training.config import Config
from mlp_select.training.fit import fit
from mlp_select.tuning.backends.function import Measure, function_runner
from mlp_select.tuning.campaign import Campaign
from mlp_select.tuning.search import search
from mlp_select.tuning.sizes import most_wanted
from mlp_select.tuning.timings_file import check_names, open_timings


@dataclass(frozen=True)
class Tuned:
    """The result of `tune`."""

    selector: Selector  # fitted to all the timings
    benchmarks: Benchmarks  # those timings: -1 where a kernel cannot run, NaN where never tried


def _as_kernels(kernels: Sequence[str | Kernel]) -> tuple[Kernel, ...]:
    given = [] if isinstance(kernels, str) else list(kernels)
    if not given or not all(isinstance(x, Kernel) or (isinstance(x, str) and x) for x in given):
        raise InputError(f"{option('kernels')} must be a list of names, found {quote(kernels)}")
    limits.check(len(given), limits.KERNELS, "kernels")
    by_name = {x.name: x for x in (Kernel(str(x)) if isinstance(x, str) else x for x in given)}
    return tuple(by_name.values())


def tune(
    measure: Measure,
    sizes: ArrayLike,
    kernels: Sequence[str | Kernel],
    *,
    max_timings: int = 2000,
    calls: ArrayLike | None = None,
    config: Config | None = None,
    device: Device | None = None,
    timings: PathLike | None = None,
    progress: Callable[[float], None] | None = None,
) -> Tuned:
    """Time the pairs of size and kernel that teach the most, and fit a selector to them.

    `measure(size, kernel)` takes `(M, N, batch, K)` and a name. It returns the seconds of one
    call, or None if the kernel cannot run that size. It is called at most `max_timings` times, and
    never twice for one pair. Names that state a tile, such as `BLOCK_M=64,BLOCK_N=32` or
    `MT64x32x16`, or a `Kernel` with a `shape`, let a timing speak for similar kernels.

    `sizes` `[rows, 4]` are the candidates, and `calls` `[rows]` say how much each one matters.
    `config` is that of `fit`, and its seed also settles what is timed. `device` is recorded, and
    its `cu_count` helps to predict speed. `progress` is called with the share of timings taken.

    `timings` names a CSV file to which each timing is appended at once. The same call then goes
    on from there, and refuses the file if `device` has changed.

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
    if not callable(measure):
        raise InputError(f"{option('measure')} must be a function, found {quote(measure)}")
    if not isinstance(max_timings, numbers.Integral) or max_timings < 1:
        raise InputError(
            f"{option('max_timings')} must be a whole number from 1 up, found {quote(max_timings)}"
        )
    config, solutions = config or Config(), _as_kernels(kernels)
    candidates, demand = most_wanted(sizes, calls, np.random.default_rng(config.seed))
    if not len(candidates):
        raise InputError(f"{option('sizes')} is empty")
    if timings is not None:
        check_names(solutions)
    report = progress or (lambda _: None)
    with open_timings(None if timings is None else Path(timings)) as file:
        with within(timings):
            file.on_device(device or Device())
        runner = function_runner(measure)
        campaign = Campaign(Problem(), solutions, candidates, demand, runner, file)
        search(
            campaign,
            max_timings=max_timings,
            seed=config.seed,
            on_round=lambda used: report(min(used / max_timings, 1)),
        )
    benchmarks = campaign.benchmarks()
    if not len(benchmarks.sizes):
        raise InputError(f"no kernel could run any size: {option('measure')} always returned None")
    return Tuned(fit(benchmarks, config), benchmarks)
