"""What is taken out of a merged table, or pointed out in it, before anything learns from it."""

import fnmatch
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, with_failed_apart, with_note
from mlp_select.data.discovery import Paths, as_list
from mlp_select.data.notes import SUSPECT_LEAD
from mlp_select.errors import InputError, first_few, quote, within
from mlp_select.files.text import read_text
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.predicates import ANY_SIZE, can_run_table

_IMPOSSIBLE_LEAD = 10  # times the speed of the other good kernels at any size
_SIZES_TO_JUDGE_BY = 10
_IMPOSSIBLE_GFLOPS = 1e8  # several times what any GPU reaches in any type
_MANY_KERNELS = 8  # among so many, two that are too fast must not vouch for each other
_CHUNK = 4096


def _matches(kernels: Sequence[Kernel], pattern: str) -> np.ndarray:
    """By name, or with `*` and `?` as wildcards."""
    if "*" not in pattern and "?" not in pattern:
        return np.array([pattern in (x.name, x.plain_name) for x in kernels], bool)
    fits = re.compile(fnmatch.translate(pattern.replace("[", "[[]"))).match
    return np.array([bool(fits(x.name) or fits(x.plain_name)) for x in kernels], bool)


def is_excluded(kernels: Sequence[Kernel], patterns: Sequence[str]) -> np.ndarray:
    return np.any([np.zeros(len(kernels), bool), *(_matches(kernels, x) for x in patterns)], axis=0)


def exclude(benchmarks: Benchmarks, patterns: Sequence[str]) -> Benchmarks:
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
    """Each size's second-best timing or, among many, its third-best; NaN if there is none."""
    timed = np.pad(np.where(speed > 0, speed, 0), ((0, 0), (2, 0)))
    top = np.sort(np.partition(timed, -3, axis=1)[:, -3:], axis=1)
    peer = np.where(np.count_nonzero(timed, axis=1) >= _MANY_KERNELS, top[:, 0], top[:, 1])
    return np.where(peer > 0, peer, np.nan).astype(np.float64)


def screen_too_fast(benchmarks: Benchmarks) -> Benchmarks:
    """Drop timings that the rest of the table rules out, and point out those it makes unlikely."""
    speed = benchmarks.speed
    peer = np.concatenate(
        [_peer_speed(speed[i : i + _CHUNK]) for i in range(0, len(speed), _CHUNK)]
    )
    rows, columns = np.nonzero(speed > SUSPECT_LEAD * peer[:, None])
    judged = np.count_nonzero(peer > 0) >= _SIZES_TO_JUDGE_BY
    impossible = speed[rows, columns] > (_IMPOSSIBLE_LEAD * np.nanmax(peer) if judged else np.inf)
    dropped = np.isin(columns, columns[impossible])  # a kernel that does it once is not believed
    if dropped.any():
        speed = speed.copy()
        speed[rows[dropped], columns[dropped]] = np.nan
        benchmarks = replace(benchmarks, speed=speed)
    for kind, mask in (("impossibly_fast", dropped), ("suspiciously_fast", ~dropped)):
        names = first_few(benchmarks.kernels[i] for i in np.unique(columns[mask]))
        benchmarks = with_note(benchmarks, kind, mask.sum(), names)
    beyond = np.count_nonzero(benchmarks.best > _IMPOSSIBLE_GFLOPS)
    return with_note(benchmarks, "faster_than_any_gpu", beyond)


def set_aside_unrun_sizes(benchmarks: Benchmarks) -> Benchmarks:
    unrun = np.count_nonzero(benchmarks.best <= 0)
    return with_note(with_failed_apart(benchmarks), "no_kernel_ran", unrun)


def trust_measurements(benchmarks: Benchmarks) -> Benchmarks:
    """Lift the synchroniser limit from kernels that were timed past it: it varies by version."""
    kernels, lifted = list(benchmarks.solutions), 0
    for i, kernel in enumerate(kernels):
        if most := kernel.rule.max_synchronised_tiles:
            limit = ANY_SIZE._replace(tile=kernel.rule.tile, max_synchronised_tiles=most)
            if not can_run_table([limit], benchmarks.sizes[benchmarks.speed[:, i] > 0]).all():
                kernels[i] = replace(kernel, rule=kernel.rule._replace(max_synchronised_tiles=0))
                lifted += 1
    return with_note(replace(benchmarks, solutions=tuple(kernels)), "limit_lifted", lifted)


def exclusion_patterns(exclude: str | Paths) -> list[str]:
    """Each item is a kernel name or pattern, or a file with one on each line."""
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
