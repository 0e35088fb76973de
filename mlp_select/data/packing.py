"""The timings that a selector carries in its card, so that it can be deployed without its data.

Deploying needs each measured size's best kernels, kept in the network or not, and the speed of
whichever kernel the stock library turns out to pick there. The exports that list calls need the
measured winners, so that they never replace one by a prediction.
"""

import zlib
from typing import NamedTuple

import msgpack
import numpy as np

from mlp_select import limits
from mlp_select.data.benchmarks import UNTRIED, Benchmarks, StridedWinner, check_extent
from mlp_select.errors import InputError
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.space import GEMM, Space

# This many cells make about a megabyte of card. Past it, each size keeps its fastest kernels.
_MOST_CELLS = 250_000
_LEAST_CELLS_IN_ROW = 3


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
    except (zlib.error, ValueError, TypeError, LookupError):
        raise InputError("the timings in the selector's card are damaged") from None
