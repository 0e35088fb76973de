"""Tables that are packed into other files: a selector's timings, and the prior of a search.

A selector carries timings in its card, so that it can be deployed without its data. Deploying needs
each measured size's best kernels, kept in the network or not, and the speed of whichever kernel the
stock library turns out to pick there. The exports that list calls need the measured winners, so
that they never replace one by a prediction.
"""

import re
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np

from mlp_select import limits
from mlp_select.data.benchmarks import UNTRIED, Benchmarks, StridedWinner, check_extent
from mlp_select.errors import InputError, within
from mlp_select.files.atomic import write_file
from mlp_select.files.packed import read_packed
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.space import GEMM, Dimension, Space

# This many cells make about a megabyte of card. Past it, each size keeps its fastest kernels.
_MOST_CELLS = 250_000
_LEAST_CELLS_IN_ROW = 3
_DAMAGE = (zlib.error, ValueError, TypeError, LookupError)


class Timings(NamedTuple):
    """The measurements in a selector's card."""

    benchmarks: Benchmarks
    held_out: np.ndarray  # Each size's efficiency under a selector that never saw it, or NaN.


def has_a_use(benchmarks: Benchmarks) -> bool:
    """Return whether an export needs these timings: hipBLASLt's, TunableOp's or vLLM's."""

    def is_exported(kernel: Kernel) -> bool:
        in_hipblaslt = kernel.index is not None or kernel.name.startswith(("Cij", "Custom_"))
        return in_hipblaslt or "block_size_m" in map(str.lower, kernel.settings)

    return "TunableOp" in benchmarks.problem.family or any(map(is_exported, benchmarks.solutions))


def _kept_cells(speed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    kept = ~np.isnan(speed)
    most = max(_MOST_CELLS // len(speed), _LEAST_CELLS_IN_ROW)
    if np.count_nonzero(kept) > _MOST_CELLS and most < speed.shape[1]:
        slowest_kept = -np.partition(-speed, most - 1, axis=1)[:, most - 1 : most]
        kept &= ~(speed < slowest_kept)
    rows, columns = np.nonzero(kept)
    return rows, columns


def pack_timings(benchmarks: Benchmarks, held_out: np.ndarray | None = None) -> bytes:
    """Return the timings as bytes."""
    rows, columns = _kept_cells(benchmarks.speed)
    used, positions = np.unique(columns, return_inverse=True)
    unknown = np.full(len(benchmarks.sizes), np.nan)
    baseline = unknown if benchmarks.baseline is None else benchmarks.baseline
    calls = np.zeros(len(unknown)) if benchmarks.calls is None else benchmarks.calls
    kernels = [benchmarks.solutions[i] for i in used]
    document = {
        "kind": benchmarks.kind,
        "revision": benchmarks.device.revision,
        "kernels": [[x.name, x.identity, x.index, x.launch] for x in kernels],
        "settings": [dict(kernel.settings) for kernel in kernels],
        "strided_winners": benchmarks.strided_winners,
        "sizes": benchmarks.sizes.astype("<i8").tobytes(),
        "rows": rows.astype("<i4").tobytes(),
        "columns": positions.astype("<i4").tobytes(),
        "speed": benchmarks.speed[rows, columns].astype("<f4").tobytes(),
        "baseline": baseline.astype("<f4").tobytes(),
        "calls": calls.astype("<f8").tobytes(),
        "held_out": (unknown if held_out is None else held_out).astype("<f4").tobytes(),
    }
    return zlib.compress(msgpack.packb(document))


def _unpack(packed: bytes, space: Space) -> Timings:
    document = msgpack.unpackb(zlib.decompressobj().decompress(packed, limits.DOCUMENT_BYTES))

    def array(name: str, dtype: str) -> np.ndarray:
        return np.frombuffer(document[name], dtype)

    # Cards of format 2 have no settings, revision or strided winners.
    settings = document.get("settings") or [{}] * len(document["kernels"])
    kernels = tuple(
        Kernel(name, identity=identity, index=index, launch=launch, settings=own)
        for (name, identity, index, launch), own in zip(document["kernels"], settings, strict=True)
    )
    strided = document.get("strided_winners", ())
    sizes = array("sizes", "<i8").reshape(-1, len(space.dimensions))
    check_extent(len(sizes), len(kernels))
    speed = np.full((len(sizes), len(kernels)), UNTRIED, np.float32)
    speed[array("rows", "<i4"), array("columns", "<i4")] = array("speed", "<f4")
    baseline, calls = array("baseline", "<f4"), array("calls", "<f8")
    benchmarks = Benchmarks(
        sizes,
        speed,
        kernels,
        problem=Problem().on(revision=document.get("revision", "")),
        kind=document["kind"],
        calls=calls if calls.any() else None,
        baseline=None if np.isnan(baseline).all() else baseline,
        space=space,
        strided_winners=tuple(StridedWinner(tuple(x), tuple(y), name) for x, y, name in strided),
    )
    return Timings(benchmarks, array("held_out", "<f4").reshape(len(sizes)))


def unpack_timings(packed: bytes, space: Space = GEMM) -> Timings | None:
    """Return what `pack_timings` packed for a selector of `space`, or None if that was nothing."""
    try:
        return _unpack(packed, space) if packed else None
    except _DAMAGE:
        raise InputError("the timings in the selector's card are damaged") from None


_LEAST_PRIOR_ROWS = 200


def prior_path(timings: Path) -> Path:
    """Return where the priors of a file of timings are kept. A `Tuner`'s files share that place."""
    return timings.with_name(re.sub(r"-[0-9a-f]{12}$", "", timings.stem) + ".prior")


def _stored_priors(path: Path) -> dict[str, Any]:
    with within(path):
        document = read_packed(path) if path.is_file() else {}
        if not isinstance(document, dict):
            raise InputError("the prior is damaged; delete this file")
    return document


def store_prior(timings: Path, problem: Problem, prior: Benchmarks) -> None:
    """Keep the prior of one problem type beside the timings that it has guided."""
    # Whole rows show where kernels fail, so a large prior gives up rows before it does cells.
    step = -(-np.count_nonzero(~np.isnan(prior.speed)) // _MOST_CELLS)
    part = prior.take(slice(None, None, max(min(step, len(prior.sizes) // _LEAST_PRIOR_ROWS), 1)))
    dimensions = [[x.name, list(x.categories)] for x in prior.space.dimensions]
    entry = {
        "dimensions": None if prior.space.is_gemm else dimensions,
        "cu_count": prior.device.cu_count,
        "timings": pack_timings(part),
    }
    path, stored = prior_path(timings), {}
    with suppress(InputError):  # A damaged file is replaced.
        stored = _stored_priors(path)
    if stored.get(problem.type_label) != entry:
        write_file(path, msgpack.packb(stored | {problem.type_label: entry}), force=True)


def stored_prior(timings: Path, problem: Problem, space: Space) -> Benchmarks | None:
    """Return what `store_prior` has kept for a problem type, if that is of these dimensions."""
    if (entry := _stored_priors(path := prior_path(timings)).get(problem.type_label)) is None:
        return None
    try:
        listed = entry["dimensions"]
        own = Space(tuple(Dimension(x, tuple(y)) for x, y in listed)) if listed else GEMM
        prior = _unpack(entry["timings"], own).benchmarks
        prior = replace(
            prior, problem=prior.problem.on(cu_count=int(entry["cu_count"] or 0) or None)
        )
    except _DAMAGE:
        raise InputError(f"{path}: the prior is damaged; delete this file") from None
    has_same_names = set(map(str.casefold, own.names)) == set(map(str.casefold, space.names))
    return prior if own.is_gemm == space.is_gemm and has_same_names else None


def kept_prior(
    timings: Path, problem: Problem, space: Space, given: Benchmarks | None
) -> Benchmarks | None:
    """Store and return the prior that is given, or else return that of an earlier run."""
    if given is None:
        return stored_prior(timings, problem, space)
    store_prior(timings, problem, given)
    return given
