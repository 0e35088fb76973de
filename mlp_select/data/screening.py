"""Removing what must not be believed before anything learns from it.

That is excluded kernels, the timings of faulty kernels, and impossible times.
"""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, with_note
from mlp_select.data.long_table import with_failed_apart
from mlp_select.data.notes import SUSPECT_LEAD
from mlp_select.data.sources import Paths, as_list
from mlp_select.data.timings import Timing
from mlp_select.errors import InputError, first_few, quote, within
from mlp_select.files.text import read_text
from mlp_select.problems.kernel import Kernel, KernelKey
from mlp_select.problems.predicates import ANY_SIZE, can_run_table
from mlp_select.problems.space import GEMM, Space

# No launch of a real kernel is shorter or longer than this, and no GPU is nearly this fast.
_PLAUSIBLE_SECONDS = (1e-7, 3600)
IMPOSSIBLE_GFLOPS = 1e8
# A time outside those bounds may only be in another unit, as from a formula or a simulator. So it
# is rejected only if it is also this many times shorter or longer than its size's usual time.
_CONTRADICTION = 10
_STORABLE_SPEED = (1e-18, 1e18)  # The square of a speed must still fit in float32.


def faulty(timings: Sequence[Timing]) -> dict[KernelKey, Timing]:
    """Return the kernels that hung, crashed or gave a wrong result, each with that timing.

    A kernel is blamed only if something has succeeded at the same size. For a check of the result,
    the success must be such a check too: if every kernel fails it, the check itself is broken. One
    crash that did not recur at once may have been the program's, so it takes two of those.
    """
    succeeded = {(x.size, x.stage == "verify") for x in timings if x.status == "ok"}
    found: dict[KernelKey, Timing] = {}
    crashed_once = set()
    for x in timings:
        if not (x.is_fault and x.kernel):
            continue
        key = x.kernel.key
        if x.stage != "retried":
            if (x.size, x.stage == "verify") in succeeded:
                found[key] = x
        elif not succeeded.isdisjoint([(x.size, False), (x.size, True)]):
            if key in crashed_once:
                found.setdefault(key, x)
            crashed_once.add(key)
    return found


def impossible(timings: Sequence[Timing], space: Space = GEMM) -> np.ndarray:
    """Return for each timing whether its time cannot be true.

    That is a time that no real kernel has, and that the other timings of its size contradict. Once
    a kernel has been contradicted, none of its implausible times is believed.
    """
    if not timings:
        return np.zeros(0, bool)
    seconds = np.array([np.nan if x.seconds is None else x.seconds for x in timings])
    with np.errstate(divide="ignore", over="ignore"):
        speed = space.work(np.array([x.size for x in timings])) / seconds
    rejected = (speed < _STORABLE_SPEED[0]) | (speed > _STORABLE_SPEED[1])
    doubtful = (seconds < _PLAUSIBLE_SECONDS[0]) | (seconds > _PLAUSIBLE_SECONDS[1])
    doubtful |= space.is_gemm & (speed > IMPOSSIBLE_GFLOPS)
    if not doubtful.any():
        return rejected

    plausible = defaultdict(list)
    for i in np.flatnonzero(~doubtful & (seconds > 0)).tolist():
        plausible[timings[i].size].append(seconds[i])
    usual = {size: median(times) for size, times in plausible.items()}
    doubted = {i: timings[i] for i in np.flatnonzero(doubtful & ~rejected).tolist()}
    contradicted = {
        x.kernel
        for i, x in doubted.items()
        if x.size in usual and abs(np.log(seconds[i] / usual[x.size])) > np.log(_CONTRADICTION)
    }
    for i, timing in doubted.items():
        rejected[i] = timing.kernel in contradicted
    return rejected


# A timing is impossible if it is this many times as fast as the good kernels get at any size, in a
# table of at least this many sizes.
_IMPOSSIBLE_LEAD = 10
_SIZES_TO_JUDGE_BY = 10
_MANY_KERNELS = 8  # Among so many kernels, two that are too fast must not vouch for each other.
_CHUNK = 4096  # This many rows are sorted at once, to bound the memory.


def _matches(kernels: Sequence[Kernel], pattern: str) -> np.ndarray:
    """Return which kernels a name matches. `*` and `?` are wildcards."""
    if "*" not in pattern and "?" not in pattern:
        return np.array([pattern in (x.name, x.plain_name) for x in kernels], bool)
    fits = re.compile(fnmatch.translate(pattern.replace("[", "[[]"))).match
    return np.array([bool(fits(x.name) or fits(x.plain_name)) for x in kernels], bool)


def is_excluded(kernels: Sequence[Kernel], patterns: Sequence[str]) -> np.ndarray:
    """Return for each kernel whether any of the patterns matches it."""
    return np.any([np.zeros(len(kernels), bool), *(_matches(kernels, x) for x in patterns)], axis=0)


def exclude(benchmarks: Benchmarks, patterns: Sequence[str]) -> Benchmarks:
    """Return the table without the kernels that the patterns match."""
    if not patterns:
        return benchmarks
    hits = np.array([_matches(benchmarks.solutions, pattern) for pattern in patterns])
    keep = ~hits.any(axis=0)
    unused = [quote(x) for x, hit in zip(patterns, hits, strict=True) if not hit.any()]
    kernels = tuple(benchmarks.solutions[i] for i in np.flatnonzero(keep))
    benchmarks = replace(
        benchmarks, speed=benchmarks.speed[:, keep], solutions=kernels, excluded=tuple(patterns)
    )
    benchmarks = with_note(benchmarks, "excluded", (~keep).sum())
    return with_note(benchmarks, "not_excluded", len(unused), first_few(unused))


def _peer_speed(speed: np.ndarray) -> np.ndarray:
    """Return each size's second-best speed, or among many kernels its third-best, or NaN."""
    timed = np.pad(np.where(speed > 0, speed, 0), ((0, 0), (2, 0)))
    top = np.sort(np.partition(timed, -3, axis=1)[:, -3:], axis=1)
    peer = np.where(np.count_nonzero(timed, axis=1) >= _MANY_KERNELS, top[:, 0], top[:, 1])
    return np.where(peer > 0, peer, np.nan).astype(np.float64)


def screen_too_fast(benchmarks: Benchmarks) -> Benchmarks:
    """Drop timings that the rest of the table rules out, and point out those it makes unlikely.

    Only GEMMs are judged. Other problems have no known work, and their algorithms can really be a
    hundred times apart.
    """
    if not benchmarks.space.is_gemm:
        return benchmarks
    speed = benchmarks.speed
    peer = np.concatenate(
        [_peer_speed(speed[i : i + _CHUNK]) for i in range(0, len(speed), _CHUNK)]
    )
    rows, columns = np.nonzero(speed > SUSPECT_LEAD * peer[:, None])
    judged = np.count_nonzero(peer > 0) >= _SIZES_TO_JUDGE_BY
    impossible = speed[rows, columns] > (_IMPOSSIBLE_LEAD * np.nanmax(peer) if judged else np.inf)
    dropped = np.isin(columns, columns[impossible])  # Such a kernel is not believed elsewhere.
    if dropped.any():
        speed = speed.copy()
        speed[rows[dropped], columns[dropped]] = np.nan
        benchmarks = replace(benchmarks, speed=speed)
    for kind, mask in (("impossibly_fast", dropped), ("suspiciously_fast", ~dropped)):
        names = first_few(benchmarks.kernels[i] for i in np.unique(columns[mask]))
        benchmarks = with_note(benchmarks, kind, mask.sum(), names)
    beyond = np.count_nonzero(benchmarks.best > IMPOSSIBLE_GFLOPS)
    return with_note(benchmarks, "faster_than_any_gpu", beyond)


def set_aside_unrun_sizes(benchmarks: Benchmarks) -> Benchmarks:
    """Move the sizes that have no timing to `failed`, with a note."""
    unrun = np.count_nonzero(benchmarks.best <= 0)
    return with_note(with_failed_apart(benchmarks), "no_kernel_ran", unrun)


def trust_measurements(benchmarks: Benchmarks) -> Benchmarks:
    """Lift Tensile's limit on split-K tiles from kernels timed past it, as it varies by version."""
    kernels, lifted = list(benchmarks.solutions), 0
    for i, kernel in enumerate(kernels):
        if most := kernel.rule.max_synchronised_tiles:
            limit = ANY_SIZE._replace(tile=kernel.rule.tile, max_synchronised_tiles=most)
            if not can_run_table([limit], benchmarks.sizes[benchmarks.speed[:, i] > 0]).all():
                kernels[i] = replace(kernel, rule=kernel.rule._replace(max_synchronised_tiles=0))
                lifted += 1
    return with_note(replace(benchmarks, solutions=tuple(kernels)), "limit_lifted", lifted)


def exclusion_patterns(exclude: str | Paths) -> list[str]:
    """Return the patterns. Each item is a name, a pattern, or a file with one on each line."""
    patterns = []
    for item in as_list(exclude):
        if os.path.isfile(item):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            with within(item):
                lines = (line.strip().strip('",;') for line in read_text(Path(item)).splitlines())
            patterns += [re.sub(r"\s+#.*", "", x) for x in lines if x and not x.startswith("#")]
        elif isinstance(item, os.PathLike) or re.search(r"\.(txt|csv|list)$", item):
            raise InputError(f"{item}: no such file of kernels to exclude")
        else:
            patterns.append(item)
    return patterns
